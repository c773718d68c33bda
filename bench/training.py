"""Wall time of FP8 training beside BF16: a layer of experts, and a whole step of a Llama."""

import argparse
import os
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn.functional import silu
from torch.profiler import ProfilerActivity, profile

import cutegemm
from bench.eager import Result
from bench.models import llama, milliseconds, tokens
from cutegemm.tools import timing
from cutegemm.tools.tables import markdown_table

EXPERTS, TOP_K, HIDDEN, INNER, TOKENS = 128, 8, 2048, 768, 16384  # Qwen3-30B-A3B's
BATCH = 4, 2048
Contest = tuple[str, Callable[[], object], Callable[[], object]]  # a name, ours, and the peer


class Permute(torch.autograd.Function):
    """The gradient of torch's own gathers adds atomically, which takes four times as long."""

    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.repeats = len(order) // len(x)
        return x.index_select(0, order // ctx.repeats)

    @staticmethod
    def backward(ctx: FunctionCtx, dy: Tensor) -> tuple[Tensor, None, None]:
        dx = dy.index_select(0, *ctx.saved_tensors)
        return dx if ctx.repeats == 1 else dx.unflatten(0, (-1, ctx.repeats)).sum(1), None, None


def on_grouped_mm(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The routing weights go into the hidden states, which are the narrowest tensor."""
    keys, order = ids.flatten().sort()
    ends = torch.searchsorted(keys, torch.arange(EXPERTS, device="cuda"), right=True).int()
    inverse = order.argsort()
    gate, up = torch._grouped_mm(Permute.apply(x, order, inverse), gate_up.mT, ends).chunk(2, -1)
    hidden = silu(gate) * up * Permute.apply(weights.view(-1, 1), order, inverse)
    results = Permute.apply(torch._grouped_mm(hidden, down.mT, ends), inverse, order)
    return results.view(-1, TOP_K, HIDDEN).sum(1)


def experts() -> Iterator[Contest]:
    x, dy = timing.random(2, TOKENS, HIDDEN)
    gate_up, down = (
        timing.random(EXPERTS, n, k) * k**-0.5 for n, k in ((2 * INNER, HIDDEN), (HIDDEN, INNER))
    )
    weights, ids = timing.random(TOKENS, EXPERTS).softmax(-1).topk(TOP_K)
    leaves = [each.detach().requires_grad_() for each in (x, gate_up, down, weights)]

    def step(layer: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        y = layer(*leaves[:3], ids, leaves[3])
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    ours, peer = (
        partial(step, partial(cutegemm.moe, fp8_training=True)),
        partial(step, on_grouped_mm),
    )
    for pair in zip(ours(), peer(), strict=True):
        timing.require_close(*pair, 0.1)
    yield f"Qwen3-30B-A3B's experts, {TOKENS} tokens, forward and backward", ours, peer


def trainer(is_fp8: bool, is_compiled: bool, batch: Tensor) -> Callable[[], Tensor]:
    model = llama(4).train()
    model = cutegemm.quantize_model(model, fp8_training=True) if is_fp8 else model
    for layer in model.model.layers if is_compiled else ():
        layer.compile()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> Tensor:
        (loss := model(batch, labels=batch, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def whole_step(is_compiled: bool) -> Iterator[Contest]:
    batch = tokens(*BATCH)
    ours, peer = (trainer(is_fp8, is_compiled, batch) for is_fp8 in (True, False))
    timing.require_close(ours(), peer(), 0.02)
    mode = "compiled" if is_compiled else "eager"
    yield f"a step with AdamW, 4 layers, {batch.numel()} tokens, {mode}", ours, peer


CASES = {
    "experts": experts,
    "eager": partial(whole_step, False),
    "compiled": partial(whole_step, True),
}


def print_profile(step: Callable[[], object]) -> None:
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        step()
        torch.cuda.synchronize()
    kernels = sorted(trace.key_averages(), key=lambda x: -x.device_time_total)
    rows = [(x.key.removeprefix("void ")[:70], x.count, x.device_time_total / 1e3) for x in kernels]
    total = ("all", sum(x[1] for x in rows), sum(x[2] for x in rows))
    print(markdown_table(["kernel", "launches", "ms"], [*rows[:14], total]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.training", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES, help="default: all")
    parser.add_argument("--profile", action="store_true", help="also list the longest kernels")
    options, os.environ["CUTEGEMM_STRICT"], rows = parser.parse_args(), "1", []
    for name, *steps in (contest for case in options.only for contest in CASES[case]()):
        rows.append(Result(name, "BF16", *milliseconds(steps, 7, 2)).row())
        for step in steps if options.profile else ():
            print_profile(step)
    print(markdown_table(["work", "peer", "our ms", "its ms", "speed"], rows))


if __name__ == "__main__":
    main()
