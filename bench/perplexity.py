"""A pretrained model's perplexity in each format. With no GPU, the CPU reference computes it."""

import argparse
from collections.abc import Callable
from functools import partial
from math import exp
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

import cutegemm
import cutegemm.hf
from cutegemm.formats.descriptors import FORMATS
from cutegemm.tools.cases import format_pair
from cutegemm.tools.tables import markdown_table

WINDOW = 1024


@torch.no_grad()
def perplexity(forward: Callable[..., CausalLMOutput], windows: torch.Tensor) -> float:
    return exp(sum(forward(x[None], labels=x[None]).loss.item() for x in windows) / len(windows))


def windows_of(model: str, text: Path, count: int, device: str) -> torch.Tensor:
    tokens = AutoTokenizer.from_pretrained(model)(text.read_text()).input_ids
    return torch.tensor(tokens[: count * WINDOW], device=device).view(-1, WINDOW)


def with_fp8_cache(model: PreTrainedModel, tokens: torch.Tensor, labels: torch.Tensor) -> object:
    cache = cutegemm.hf.Fp8Cache(model.config, WINDOW)
    return model(tokens, labels=labels, past_key_values=cache)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.perplexity", description=__doc__)
    add = parser.add_argument
    add("text", type=Path)
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--layers", type=int, default=210, help="how many must be swapped")
    add("--windows", type=int, default=4, help=f"of {WINDOW} tokens, from the start of the text")
    add("--formats", nargs="*", default=[name for name, x in FORMATS.items() if x.scale_dtypes])
    add("--group-size", type=int, help="as in cutegemm.quantize")
    add("--zero-points", action="store_true", help="for int4_group")
    add("--fp8-cache", action="store_true", help="also measure the BF16 model with Fp8Cache")
    add("--head", action="store_true", help="also quantise the output head")
    add("--fast", action="store_true", help='multiply with accumulate="fast", which needs a GPU')
    add("--checkpoints", nargs="*", default=[], help="quantised folders of the same model")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    windows = windows_of(options.model, options.text, options.windows, device)
    plain = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    base = perplexity(plain, windows)
    rows = [["bf16", f"{base:.2f}", None, None]]
    if options.fp8_cache:
        plain.set_attn_implementation("cutegemm")
        found = perplexity(partial(with_fp8_cache, plain), windows)
        rows.append(["bf16, FP8 KV cache", f"{found:.2f} ({found / base - 1:+.1%})", None, None])
    for folder in options.checkpoints:
        found = perplexity(cutegemm.from_pretrained(folder, dtype=torch.bfloat16), windows)
        rows.append([folder, f"{found:.2f} ({found / base - 1:+.1%})", None, None])
    for name in options.formats:
        rows.append([name])
        own = None if FORMATS[name].has_zero_point else format_pair(name)[0]
        for i, activations in enumerate(
            (None, own, "fp8_row" if FORMATS[name].takes_fp8 else None)
        ):
            if i and activations is None:
                rows[-1].append(None)
                continue
            model = cutegemm.from_pretrained(
                options.model,
                name,
                activations=activations,
                group_size=options.group_size,
                symmetric=not options.zero_points,
                head=options.head,
                fuse=not options.fast,
                dtype=torch.bfloat16,
            )
            layers = [x for x in model.modules() if isinstance(x, cutegemm.nn.Linear)]
            assert len(layers) == options.layers + options.head, f"{len(layers)} were swapped"
            for layer in layers if options.fast else ():
                how = {"bias": layer.bias, "activations": activations, "accumulate": "fast"}
                layer.forward = partial(cutegemm.linear, weight=layer.operand, **how)
            found = perplexity(model, windows)
            rows[-1].append(f"{found:.2f} ({found / base - 1:+.1%})")
        print(*rows[-1], flush=True)
    print(markdown_table(["format", "weights only", "activations too", "FP8 activations"], rows))


if __name__ == "__main__":
    main()
