"""Wall time of a whole Llama with Llama-3-8B's widths, through transformers and PEFT."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import peft
import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

import cutegemm
from bench.eager import Result
from bench.overhead import wall_times
from cutegemm.tools import timing
from cutegemm.tools.tables import markdown_table

WIDTHS = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 8192,
}
DEVICE = "cuda"
FORMATS = "bf16", "fp8_block", "nvfp4", "int4_group"
PROMPT, NEW_TOKENS = 64, 32
BATCH = 2, 2048  # of a training step
GUARDS = "TorchDynamo Cache Lookup"  # the profiler's name for them


def llama(layers: int, format: str | None = None) -> PreTrainedModel:
    """Every model has the same random weights."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        config = LlamaConfig(num_hidden_layers=layers, **WIDTHS)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return cutegemm.quantize_model(model, format) if format else model


def tokens(*shape: int) -> Tensor:
    return torch.randint(WIDTHS["vocab_size"], shape, device=DEVICE)


def generator(model: PreTrainedModel, count: int, **options: object) -> Callable[[], object]:
    prompt = tokens(1, PROMPT)
    return partial(
        model.generate,
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=count,
        min_new_tokens=count,
        do_sample=False,
        pad_token_id=0,
        **options,
    )


def milliseconds(calls: list[Callable[[], object]], rounds: int, count: int) -> list[list[float]]:
    return [[time / 1e3 for time in own] for own in wall_times(calls, rounds, count)]


def eager_generate() -> Iterator[Result]:
    models, prompt = [llama(4, format) for format in (None, *FORMATS)], tokens(1, PROMPT)
    with torch.no_grad():
        expected, *logits = (model(prompt).logits for model in models)
    plain, *times = milliseconds([generator(model, NEW_TOKENS) for model in models], 15, 1)
    for format, result, own in zip(FORMATS, logits, times, strict=True):
        timing.require_close(result, expected, 0.7)  # unrelated logits would be 1.4 apart
        yield Result(f"eager generate, 4 layers, {format}", "BF16", own, plain)


def busy_ms(trace: profile) -> float:
    """The time during which any kernel runs. Kernels may overlap."""
    spans = [
        x.time_range
        for x in trace.events()
        if x.device_type == torch.autograd.DeviceType.CUDA and not x.is_user_annotation
    ]
    total = end = 0.0
    for span in sorted(spans, key=lambda span: span.start):
        total, end = total + max(span.end - max(span.start, end), 0), max(end, span.end)
    return total / 1e3


def compiled_times(format: str | None) -> list[list[float]]:
    """The milliseconds of a token, of its kernels and of its guards.

    A static cache makes `generate` compile.
    """
    torch.compiler.reset()
    model = llama(16, format)
    long, short = (generator(model, x * NEW_TOKENS, cache_implementation="static") for x in (3, 1))
    slopes = [
        (x - y) / (2 * NEW_TOKENS) for x, y in zip(*milliseconds([long, short], 5, 1), strict=True)
    ]
    busy = []
    for call in (long, short):
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            call()
        busy.append(busy_ms(trace))
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        short()
    lookups = sorted(x.cpu_time_total / 1e3 for x in trace.events() if x.name == GUARDS)
    guards = median(lookups[1 - NEW_TOKENS :])  # the model has one for each later token
    return [slopes, [(busy[0] - busy[1]) / (2 * NEW_TOKENS)], [guards]]


def compiled_generate() -> Iterator[Result]:
    plain = compiled_times(None)
    for format in FORMATS:
        names = "a token of a compiled generate", "of which kernels", "of which Dynamo's guards"
        for name, own, theirs in zip(names, compiled_times(format), plain, strict=True):
            yield Result(f"{name}, 16 layers, {format}", "BF16", own, theirs)


@torch.no_grad()
def prefill() -> Iterator[Result]:
    models, prompt = [llama(4, format) for format in (None, *FORMATS)], tokens(1, 4096)
    calls = [partial(model, prompt, logits_to_keep=1) for model in models]
    plain, *times = milliseconds(calls, 9, 3)
    for format, call, own in zip(FORMATS, calls[1:], times, strict=True):
        timing.require_close(call().logits, calls[0]().logits, 0.7)
        yield Result(f"an eager prompt of 4096 tokens, 4 layers, {format}", "BF16", own, plain)


def trainer(format: str | None, is_fused: bool, batch: Tensor) -> Callable[[], Tensor]:
    """PEFT keeps its adapters in FP32."""
    config = peft.LoraConfig(r=16, lora_alpha=32, lora_dropout=0.1, target_modules="all-linear")
    model = peft.get_peft_model(llama(2, format), config).train()
    model = cutegemm.patch_peft(model) if is_fused else model
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], fused=True)

    def step() -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def peft_step() -> Iterator[Result]:
    batch, bases = tokens(*BATCH), (None, "nvfp4")
    steps = [trainer(None, False, batch), *(trainer(format, True, batch) for format in bases)]
    expected, *losses = (step() for step in steps)
    plain, *times = milliseconds(steps, 11, 4)
    for format, loss, own in zip(bases, losses, times, strict=True):
        timing.require_close(loss, expected, 0.02)
        yield Result(f"a PEFT step, 2 layers, {format or 'bf16'}", "plain PEFT, BF16", own, plain)


CASES = {case.__name__: case for case in (eager_generate, prefill, compiled_generate, peft_step)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.models", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES, help="default: all")
    rows = [result.row() for name in parser.parse_args().only for result in CASES[name]()]
    print(markdown_table(["work", "peer", "our ms", "its ms", "speed"], rows))


if __name__ == "__main__":
    main()
