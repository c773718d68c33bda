"""`linear` with FP8 block weights, quantising included, against BF16 cuBLAS."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from statistics import median
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from cutegemm.core import torch_private
from cutegemm.formats.quantized import Matrix
from cutegemm.models.quantize import quantize_model
from cutegemm.ops.gemm.grouped_mm import grouped_mm
from cutegemm.ops.gemm.linear import linear
from cutegemm.ops.quantize import quantize
from cutegemm.tools import compare, timing
from cutegemm.tools.cases import example, values
from cutegemm.tools.timing import Timing, Work, contest, random, require_close

SIZE = 7168
# Just past a multiple of 64 rows, tiles fit worst.
ROWS = [1, 4, 16, 32, 64, 96, 128, 136, 192, 200, 256, 264, 288, 320, 328, 384, 392, 448, 512]
ROWS += [520, 576, 640, 648, 768, 776, 896, 1024, 1032, 1280, 1536, 2048, 3072, 4096, 8192]


def block_fp8() -> Iterator[Timing]:
    for m in ROWS:
        x, b = example("bf16:fp8_block", m, SIZE, SIZE, "cuda")
        require_close(linear(x, b.T), values(x) @ values(b), 0.04)  # FP8 activations cost 0.027
        peer = compare.baseline("bf16", x, b)
        assert peer is not None
        calls = [partial(linear, x, b.T) for x, b in timing.input_sets(x, b)]
        ours, theirs = timing.race([calls, peer.calls])
        yield Timing(f"{m}x{SIZE}x{SIZE}", median(ours), {peer.name: timing.ratio(theirs, ours)})


N, K = 4096, 7168


def experts() -> Iterator[Timing]:
    for count, rows in ((8, 4096), (32, 64), (32, 4)):
        x, weights = random(count * rows, K), random(count, N, K)
        offsets = rows * torch.arange(1, count + 1, dtype=torch.int32, device="cuda")
        by_row = quantize(x, "fp8_row"), quantize(weights, "fp8_row")
        scaled = [
            by_row[0].data,
            by_row[1].data.mT,
            *(cast(Tensor, each.scale)[..., 0] for each in by_row),
        ]
        bf16 = {"torch's BF16": _fixed(torch_private.grouped_mm, x, weights.mT, offsets)}
        fp8 = {"torch's FP8 row": _fixed(torch_private.scaled_grouped_mm, *scaled, offsets)}
        cases: tuple[tuple[str, Matrix, Matrix, dict[str, Work]], ...] = (
            ("bf16", x, weights, bf16),
            ("fp8_row", *by_row, fp8),
            ("fp8_block", quantize(x, "fp8_group"), quantize(weights, "fp8_block"), fp8),
            ("bf16:mxfp4", x, quantize(weights, "mxfp4"), bf16),
        )
        for name, a, b, peers in cases:
            ours = partial(grouped_mm, offsets=offsets)
            require_close(ours(a, b.mT)[-rows:], values(a)[-rows:] @ values(b[-1]).T, 0.01)
            yield contest(f"{name}, {count} x {rows} rows", ours, peers, [a, b.mT])
    yield from experts_with_backward()


def experts_with_backward() -> Iterator[Timing]:
    count, rows, size = 8, 2048, 4096
    offsets = rows * torch.arange(1, count + 1, dtype=torch.int32, device="cuda")
    inputs = random(count * rows, size), random(count, size, size), random(count * rows, size)

    def step(
        multiply: Callable[..., Tensor], x: Tensor, weights: Tensor, dy: Tensor
    ) -> Sequence[Tensor]:
        x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
        return torch.autograd.grad(multiply(x, weights.mT, offsets), (x, weights), dy)

    ours, theirs = partial(step, grouped_mm), partial(step, torch_private.grouped_mm)
    for result, expected in zip(ours(*inputs), theirs(*inputs), strict=True):
        require_close(result, expected, 0.01)
    case = f"bf16, {count} x {rows} x {size} x {size}, forward and backward"
    yield contest(case, ours, {"torch's BF16": theirs}, inputs)


def _fixed(function: Work, *arguments: Tensor) -> Work:
    """The weights alone are several times L2, so one set of inputs will do."""
    return lambda *_: function(*arguments, out_dtype=torch.bfloat16)


HIDDEN, INNER, HEADS, KV_HEADS, HEAD_DIM, CONTEXT = 4096, 14336, 32, 8, 128, 2048
COPIES = 2  # of the weights, so that even 4-bit ones never stay in L2


class Block(torch.nn.Module):
    """All that is not a linear layer is eager torch. Rotary embeddings are left out."""

    def __init__(self) -> None:
        super().__init__()
        linear = partial(torch.nn.Linear, bias=False, device="cuda", dtype=torch.bfloat16)
        self.qkv = linear(HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD_DIM)
        self.out = linear(HIDDEN, HIDDEN)
        self.gate_up, self.down = linear(HIDDEN, 2 * INNER), linear(INNER, HIDDEN)

    def layers(self, x: Tensor, inner: Tensor, cache: Tensor) -> Tensor:
        self.qkv(x), self.out(x), self.gate_up(x)
        return self.down(inner)

    def forward(self, x: Tensor, inner: Tensor, cache: Tensor) -> Tensor:
        """One token attends to the cache, and several tokens attend to each other."""
        heads = self.qkv(rms_norm(x, [HIDDEN])).view(1, len(x), -1, HEAD_DIM).transpose(1, 2)
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
        k, v = (k, v) if len(x) > 1 else cache
        mixed = scaled_dot_product_attention(q, k, v, is_causal=len(x) > 1, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        gate, up = self.gate_up(rms_norm(x, [HIDDEN])).chunk(2, 1)
        return x + self.down(silu(gate) * up)


def block() -> Iterator[Timing]:
    plain = [Block().requires_grad_(False) for _ in range(COPIES)]
    cache = random(2, 1, KV_HEADS, CONTEXT, HEAD_DIM)
    for format in ("fp8_block", "nvfp4"):
        ours = [quantize_model(deepcopy(each), format) for each in plain]
        for rows in (1, 4096):
            inputs = random(rows, HIDDEN), random(rows, INNER), cache
            for part, run in (("linear layers", Block.layers), ("whole block", Block.forward)):
                require_close(run(ours[0], *inputs), run(plain[0], *inputs), 0.15)
                mine, theirs = timing.race(
                    [[partial(run, x, *inputs) for x in xs] for xs in (ours, plain)]
                )
                memory = _peak(partial(run, plain[0], *inputs), plain[0])
                memory /= _peak(partial(run, ours[0], *inputs), ours[0])
                ratios = {"BF16 torch": timing.ratio(theirs, mine), "its peak memory": memory}
                yield Timing(f"{format}, {part}, M={rows}", median(mine), ratios)


def _peak(run: Work, model: Block) -> float:
    """The weights' bytes, and the most that a call allocates."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    weights = sum(x.nbytes for x in model.state_dict().values())
    return float(weights + torch.cuda.max_memory_allocated() - before)
