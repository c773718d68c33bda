"""Tokens a second through `cutegemm.generate`, on whole models with random weights."""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from itertools import pairwise, product
from statistics import median

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel, Qwen3MoeConfig

import cutegemm
from bench.overhead import wall_times
from cutegemm.tools.tables import markdown_table

MODELS = {
    "Llama-3-8B": partial(
        LlamaConfig, vocab_size=128256, intermediate_size=14336, num_key_value_heads=8
    ),
    "Qwen3-30B-A3B": partial(Qwen3MoeConfig, num_hidden_layers=48, head_dim=128),
}
FORMATS, BATCHES = ("bf16", "fp8_block", "int4_group"), (1, 8, 32)
PROMPT, NEW_TOKENS = 928, (32, 160)  # so the steps that are timed have about 1024 of context
BYTES_PER_SECOND = 3.12e12  # what a streaming read reaches on an H100 SXM


def make(name: str, format: str, head: bool = False) -> PreTrainedModel:
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = MODELS[name](max_position_embeddings=8192)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return cutegemm.quantize_model(model, format, head=head)


def generate(model: PreTrainedModel, prompt: torch.Tensor, count: int, **options: object) -> object:
    lengths = {"max_new_tokens": count, "min_new_tokens": count}
    mask = torch.ones_like(prompt)
    return cutegemm.generate(
        model, prompt, attention_mask=mask, pad_token_id=0, **lengths, **options
    )


def random_prompt(batch: int, length: int = PROMPT) -> torch.Tensor:
    return torch.randint(100_000, (batch, length), device="cuda")


@torch.no_grad()
def check(model: PreTrainedModel, prompt: torch.Tensor) -> None:
    """A step in the graph must agree with one pass over the same text."""
    output = generate(model, prompt, 5, return_dict_in_generate=True, output_logits=True)
    expected = model(output.sequences[:, :-1], logits_to_keep=1, use_cache=False).logits[:, 0]
    error = (output.logits[-1] - expected).norm() / expected.float().norm()
    assert error < 0.7, error  # unrelated logits would be 1.4 apart


def seconds_for_a_step(model: PreTrainedModel, batch: int, rounds: int) -> float:
    prompt = random_prompt(batch)
    short, long = wall_times([partial(generate, model, prompt, x) for x in NEW_TOKENS], rounds, 1)
    slopes = [(y - x) / (NEW_TOKENS[1] - NEW_TOKENS[0]) for x, y in zip(short, long, strict=True)]
    return median(slopes) / 1e6


def bytes_in_a_step(model: PreTrainedModel, batch: int) -> float:
    """The cache, and each weight that a token needs. Routing is taken to be uniform."""
    config, total = model.config, 0.0
    for entry in cutegemm.summary(model).entries:
        if "experts" in entry.name:
            unused = (1 - config.num_experts_per_tok / config.num_experts) ** batch
            total += entry.nbytes * (1 - unused)
        elif "embed" not in entry.name:
            total += entry.nbytes
    keys = batch * (PROMPT + sum(NEW_TOKENS) / 2) * config.num_hidden_layers
    return total + 4 * keys * config.num_key_value_heads * config.head_dim


def print_profile(model: PreTrainedModel, batch: int) -> None:
    """Kernels overlap, so each one is charged from the end of the one before it."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        generate(model, random_prompt(batch), 8)
    events = [x for x in trace.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda x: x.time_range.end)
    reports = [i for i, x in enumerate(events) if "DtoH" in x.name and "Pinned" in x.name]
    step = events[reports[-2] : reports[-1] + 1]
    names = [x.name.removeprefix("void ").replace("at::native::", "")[:60] for x in step[1:]]
    times = [y.time_range.end - x.time_range.end for x, y in pairwise(step)]
    totals: Counter[str] = Counter()
    for name, microseconds in zip(names, times, strict=True):
        totals[name] += microseconds
    rows = [(name, names.count(name), total) for name, total in totals.most_common(12)]
    print(markdown_table(["kernel", "launches", "µs"], [*rows, ("all", len(times), sum(times))]))
    middle = slice(len(times) // 2, len(times) // 2 + 18)
    print("In order:", ", ".join(f"{x:.1f}" for x in times[middle]), flush=True)


def first_token(name: str, format: str) -> None:
    """Prints the seconds for a first token, and then for one after a prompt of another length."""
    model = make(name, format)
    for length in (PROMPT, 77):
        torch.cuda.synchronize()
        start = time.perf_counter()
        generate(model, random_prompt(1, length), 1).tolist()
        print(time.perf_counter() - start)


def waits(name: str, format: str) -> list[float]:
    """With an empty kernel cache, with a filled one, and then for a new length of prompt."""
    program = f"from bench.generate import first_token; first_token({name!r}, {format!r})"
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"CUTEGEMM_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
        command = [sys.executable, "-c", program]
        empty, filled = (subprocess.check_output(command, env=environment).split() for _ in "ab")
    return [float(x) for x in (empty[0], *filled)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.generate", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--batches", nargs="+", type=int, default=BATCHES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--head", action="store_true", help="also quantise the output head")
    parser.add_argument("--profile", action="store_true", help="list the kernels of one step")
    parser.add_argument("--waits", action="store_true", help="time the first token instead")
    options, rows = parser.parse_args(), []
    for name, format in product(options.models, options.formats):
        if options.waits:
            rows.append((name, format, *waits(name, format)))
            continue
        model = make(name, format, options.head)
        check(model, random_prompt(2, 200))
        for batch in options.batches:
            seconds = seconds_for_a_step(model, batch, options.rounds)
            share = bytes_in_a_step(model, batch) / BYTES_PER_SECOND / seconds
            rows.append((name, format, batch, round(batch / seconds), f"{share:.0%}"))
            print(*rows[-1], file=sys.stderr, flush=True)
            if options.profile:
                print_profile(model, batch)
        del model
    titles = ["batch", "tokens a second", "share of the limit"]
    titles = ["empty cache, s", "filled cache, s", "a new length, s"] if options.waits else titles
    print(markdown_table(["model", "weights", *titles], rows))


if __name__ == "__main__":
    main()
