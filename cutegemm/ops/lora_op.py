"""LoRA's forward and backward passes as `torch.library` ops, on arguments that are checked."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from cutegemm.core.gemm import GemmArgs, LowRank, LowRankInputs
from cutegemm.core.lora import Batch, LoraDownArgs, LoraDownBackwardArgs, LoraUpBackwardArgs
from cutegemm.dispatch.choice import Forced, KernelOption
from cutegemm.dispatch.launch import cached_launch, run
from cutegemm.formats.numeric import ceil_div
from cutegemm.formats.quantized import Quantized
from cutegemm.ops import mm_op
from cutegemm.ops.arguments import check
from cutegemm.ops.checks import refuse_backward
from cutegemm.ops.eager_mm import multiply
from cutegemm.ops.library import Arguments, Context, FlatOperand, Gradients, define_op
from cutegemm.ops.linear import quantize_input
from cutegemm.ops.quantize import dequantize

# From this many rows on, dequantising the weight costs less than a second pass over the output.
MANY_ROWS = 512


def forward(
    x: Tensor, data: Tensor, scale: Tensor | None, global_scale: Tensor | None, label: str,
    bias: Tensor | None, a: list[Tensor], b: list[Tensor], scalings: list[float],
    dropouts: list[float], owners: list[int], rows: list[int], seed: Tensor | None,
    activations: str | None, kernel_name: str | None = None, config: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns the result, and what the backward pass keeps beside `x`: `s` and the mask."""
    weight, _ = FlatOperand(data, scale, global_scale, label).restore()
    batch = Batch.make([len(each) for each in a], scalings, dropouts, owners, rows)
    forced = Forced(kernel_name, config)
    s, mask = _allocate_s_and_mask(x, a, seed)
    if x.numel():
        run(LoraDownArgs(s, mask, x, _concatenate(a, 0, batch, x), seed, batch))
    else:
        s.zero_()
    up = _concatenate(b, 1, batch, x)
    if isinstance(weight, Quantized) and (activations or len(x) < MANY_ROWS):
        term, inputs = multiply(s, up.T), quantize_input(x, weight, activations)
        y = multiply(inputs, weight.T, bias=bias, out_dtype=x.dtype, kernel=forced)
        return cast(Tensor, y).add_(cast(Tensor, term)), s, mask
    y = _low_rank_mm(x, dequantize(weight, x.dtype).T, LowRankInputs(s, up, None), bias, forced)
    return y, s, mask


def _fake_forward(op: Arguments) -> tuple[Tensor, ...]:
    y = op.x.new_empty((op.x.shape[0], op.b[0].shape[0]))
    return y, *_allocate_s_and_mask(op.x, op.a, op.seed)


def _save(ctx: Context, op: Arguments, needed: set[str]) -> None:
    _, s, mask = op.output
    ctx.label, ctx.batch = op.label, (op.scalings, op.dropouts, op.owners, op.rows)
    ctx.mark_non_differentiable(s, mask)
    ctx.set_materialize_grads(False)
    mask = None if op.seed is None else mask
    ctx.save_for_backward(op.x, op.data, op.scale, op.global_scale, s, mask, *op.a, *op.b)


def _backward(ctx: Context, dy: Tensor, needed: set[str]) -> Gradients:
    x, data, scale, global_scale, s, mask, *adapters = ctx.saved_tensors
    a, b = adapters[: len(adapters) // 2], adapters[len(adapters) // 2 :]
    weight = FlatOperand(data, scale, global_scale, ctx.label)
    if not weight.is_plain and needed & {"data", "scale", "global_scale"}:
        refuse_backward("lora_linear", "quantised data or scales")
    dx, da, db = _gradients_op(dy, x, *weight, a, b, s, mask, *ctx.batch, "x" in needed)
    return {
        "x": dx if "x" in needed else None,
        "data": mm_op.product(dy.T, x) if "data" in needed else None,
        "bias": dy.sum(0) if "bias" in needed else None,
        "a": _split_like(da, a),
        "b": _split_like(db, b),
    }


def _gradients(
    dy: Tensor, x: Tensor, data: Tensor, scale: Tensor | None, global_scale: Tensor | None,
    label: str, a: list[Tensor], b: list[Tensor], s: Tensor, mask: Tensor | None,
    scalings: list[float], dropouts: list[float], owners: list[int], rows: list[int],
    wants_dx: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradient of `x`, then those of the A matrices and of the B matrices, flattened."""
    batch = Batch.make([len(each) for each in a], scalings, dropouts, owners, rows)
    dy, ds, da, db = dy.contiguous(), torch.empty_like(s), _allocate_flat(a), _allocate_flat(b)
    if dy.numel() and x.numel():
        run(LoraUpBackwardArgs(ds, db, dy, s, _concatenate(b, 1, batch, x), batch))
        run(LoraDownBackwardArgs(da, ds, x, mask, batch))
    else:
        ds, da, db = ds.zero_(), da.zero_(), db.zero_()
    if not wants_dx:
        return x.new_empty(0), da, db
    weight = dequantize(FlatOperand(data, scale, global_scale, label).restore()[0], x.dtype)
    return _low_rank_mm(dy, weight, LowRankInputs(ds, _concatenate(a, 0, batch, x).T, mask)), da, db


def _fake_gradients(op: Arguments) -> tuple[Tensor, ...]:
    return (
        op.x.new_empty(op.x.shape if op.wants_dx else 0),
        _allocate_flat(op.a),
        _allocate_flat(op.b),
    )


def _low_rank_mm(
    a: Tensor,
    b: Tensor,
    term: LowRankInputs,
    bias: Tensor | None = None,
    kernel: KernelOption = None,
) -> Tensor:
    """`a @ b + mask * (s @ up.T) + bias`, in one pass."""
    checked, (s, up, mask) = check(a, b, bias=bias), term
    problem = replace(checked.problem, low_rank=LowRank(s.shape[1], mask is not None))
    term = LowRankInputs(s, up.contiguous() if problem.b.is_k_major else up.T.contiguous().T, mask)
    out = a.new_empty(checked.shape)
    cached_launch(problem, a.device, kernel)(
        GemmArgs(out, checked.a, checked.b, checked.epilogue, term)
    )
    return out


def _allocate_s_and_mask(x: Tensor, a: list[Tensor], seed: Tensor | None) -> tuple[Tensor, Tensor]:
    width = 8 * ceil_div(sum(each.shape[0] for each in a), 8)
    words = 0 if seed is None else ceil_div(x.shape[1], 32)
    return x.new_empty((x.shape[0], width)), x.new_empty((x.shape[0], words), dtype=torch.int32)


def _concatenate(parts: list[Tensor], dim: int, batch: Batch, x: Tensor) -> Tensor:
    """Joins matrices along the rank. The result is contiguous, aligned and in the dtype of `x`."""
    whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
    padding = batch.width - whole.shape[dim]
    if padding or whole.data_ptr() % 16:
        whole = torch.nn.functional.pad(whole, (0, padding * dim, 0, padding * (1 - dim)))
    return whole.to(x.dtype).contiguous()


def _allocate_flat(parts: list[Tensor]) -> Tensor:
    dtype = parts[0].dtype if all(x.dtype == parts[0].dtype for x in parts) else torch.float32
    return parts[0].new_empty(sum(x.numel() for x in parts), dtype=dtype)


def _split_like(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    pieces = flat.split([x.numel() for x in like])
    return [piece.view(x.shape) for piece, x in zip(pieces, like, strict=True)]


op = define_op("lora", forward, _fake_forward, _save, _backward)
_gradients_op = define_op("lora_backward", _gradients, _fake_gradients)
