"""LoRA at 8192 x 4096 x 4096 and rank 16. The bare GEMM is the floor, and the rest are peers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import dropout, linear

from cutegemm.ops.lora.linear import LoRA, lora_linear, multi_lora_linear
from cutegemm.tools.timing import Timing, Work, contest, random, require_close

M, N, K, RANK, SCALING = 8192, 4096, 4096, 16, 2.0


def bare(p: float, x: Tensor, weight: Tensor, *adapters: Tensor) -> Tensor:
    return linear(x, weight)


def eager(p: float, x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return linear(x, weight) + linear(linear(dropout(x, p), a), b) * SCALING


def fused(p: float, x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return lora_linear(x, weight, a, b, SCALING, dropout=p)


def fused_four(p: float, x: Tensor, weight: Tensor, *matrices: Tensor) -> Tensor:
    adapters = [LoRA(a, b, SCALING, p) for a, b in zip(matrices[::2], matrices[1::2], strict=True)]
    return multi_lora_linear(x, weight, adapters, list(enumerate((1999, 2500, 1645, 2048))))


def step(
    layer: Callable[..., Tensor], p: float, count: int, back: bool, dy: Tensor, *inputs: Tensor
) -> Sequence[Tensor]:
    """With `count` adapters, and the gradients of all but the weight if `back`."""
    x, *matrices = (t.detach().requires_grad_(back) for t in (inputs[0], *inputs[2:][: 2 * count]))
    y = layer(p, x, inputs[1], *matrices)
    return torch.autograd.grad(y, [x, *matrices], dy, allow_unused=True) if back else [y]


def layers() -> Iterator[Timing]:
    matrices = [random(*shape) / 64 for shape in ((RANK, K), (N, RANK)) * 4]
    inputs = [random(M, N), random(M, K), random(N, K) / 64, *matrices]
    compiled = torch.compile(eager, dynamic=False)
    peers: dict[str, Callable[..., Tensor]] = {
        "the bare GEMM": bare,
        "eager LoRA": eager,
        "torch.compile": compiled,
    }
    for case, p, back in (
        ("forward", 0.0, False),
        ("forward, dropout 0.1", 0.1, False),
        ("forward and backward, dropout 0.1", 0.1, True),
    ):
        results = step(fused, 0.0, 1, back, *inputs), step(eager, 0.0, 1, back, *inputs)
        for result, expected in zip(*results, strict=True):
            require_close(result, expected, 0.01)
        ours = partial(step, fused, p, 1, back)
        others: dict[str, Work] = {k: partial(step, run, p, 1, back) for k, run in peers.items()}
        others["four adapters"] = partial(step, fused_four, p, 4, back)
        yield contest(case, ours, others, inputs)
