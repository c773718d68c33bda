"""Tokens a second in vLLM, with cutegemm's kernels and with its own. It needs vLLM and a GPU."""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from math import isfinite
from multiprocessing import get_context
from statistics import median

import torch
from vllm import LLM, SamplingParams

from bench.generate import MODELS
from cutegemm.tools.tables import markdown_table

# What a checkpoint in each format declares. Real ones leave the routers in 16 bits.
SCHEMES = {
    "fp8_block": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "ignored_layers": [f"model.layers.{i}.mlp.gate" for i in range(48)],
    },
    "int4_group": {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 128,
        "sym": True,
        "desc_act": False,
        "dynamic": {r"-:.*mlp\.gate$": {}},
    },
}
BATCHES, PROMPT, NEW_TOKENS, LONG_PROMPT = (1, 32, 256), 64, (16, 80), 4096
ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
ENVIRONMENT |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "CUTEGEMM_STRICT": "1"}


def start(name: str, format: str, is_ours: bool, **options: object) -> LLM:
    config = MODELS[name](max_position_embeddings=8192, dtype="bfloat16")
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    if is_ours:
        options |= {
            "quantization": "cutegemm",
            "additional_config": {"cutegemm": {"format": format}},
        }
    else:
        config.quantization_config = SCHEMES[format]
    config.save_pretrained(folder := tempfile.mkdtemp())
    llm = LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=LONG_PROMPT + 1,
        max_num_batched_tokens=LONG_PROMPT,
        max_num_seqs=BATCHES[-1],
        kv_cache_memory_bytes=5 << 30,
        compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
        **options,
    )
    llm.apply_model(fill_codes)
    require_finite(llm)
    return llm


def fill_codes(model: torch.nn.Module) -> None:
    """vLLM's dummy weights have codes near zero, on which a GPU runs faster.

    Large embeddings let each token decide its own experts, alike on both sides.
    """
    for name, x in ((name, y.data) for name, y in model.named_parameters() if y.numel() > 2**18):
        if "embed" in name:
            x.normal_()
        elif x.dtype == torch.float8_e4m3fn:
            values = torch.randn(x.shape, dtype=torch.bfloat16, device=x.device) * 100
            x.copy_(values.clamp_(-448, 448))
        elif x.dtype in (torch.int32, torch.uint8) and type(x) is torch.Tensor:
            x.random_(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)


def require_finite(llm: LLM) -> None:
    """After a NaN, every token would go to the same experts."""
    options = SamplingParams(max_tokens=1, logprobs=0, detokenize=False)
    (result,) = llm.generate({"prompt_token_ids": [1, 2, 3]}, options, use_tqdm=False)
    if not isfinite(result.outputs[0].cumulative_logprob):
        raise ArithmeticError("the model's logits are not finite")


def seconds(llm: LLM, batch: int, length: int, count: int) -> float:
    """Sampling gives each request its own tokens, and so its own experts."""
    prompts = [{"prompt_token_ids": x} for x in torch.randint(100_000, (batch, length)).tolist()]
    options = SamplingParams(max_tokens=count, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    llm.generate(prompts, options, use_tqdm=False)
    return time.perf_counter() - start


def speeds(llm: LLM, rounds: int = 3) -> list[int]:
    """New tokens a second at each batch size, and then a prompt's."""
    (few, many), found = NEW_TOKENS, []
    for batch in BATCHES:
        seconds(llm, batch, PROMPT, 2)
        slopes = [
            seconds(llm, batch, PROMPT, many) - seconds(llm, batch, PROMPT, few)
            for _ in range(rounds)
        ]
        found.append(round(batch * (many - few) / median(slopes)))
    prompt = median(seconds(llm, 1, LONG_PROMPT, 1) for _ in range(rounds + 2))
    return [*found, round(LONG_PROMPT / prompt)]


def measure(name: str, format: str, is_ours: bool, backend: str) -> list[int]:
    return speeds(start(name, format, is_ours, linear_backend=backend))


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.serving", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--formats", nargs="+", choices=SCHEMES, default=SCHEMES)
    parser.add_argument("--linear-backend", default="auto", help="vLLM's own, such as marlin")
    options, rows = parser.parse_args(), []
    os.environ.update(ENVIRONMENT)
    works = [*(f"batch {x}" for x in BATCHES), f"a prompt of {LONG_PROMPT}"]
    for name, format in product(options.models, options.formats):
        found = []
        for is_ours in True, False:  # an engine keeps its memory until its process ends
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                job = pool.submit(measure, name, format, is_ours, options.linear_backend)
                found.append(job.result())
        rows += [
            (name, format, work, x, y, x / y) for work, x, y in zip(works, *found, strict=True)
        ]
    print(markdown_table(["model", "weights", "work", "ours", "vLLM's own", "ratio"], rows))


if __name__ == "__main__":
    main()
