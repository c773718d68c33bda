"""LoRA's forward and backward passes as `torch.library` ops, on arguments that are checked."""

import torch
from torch import Tensor

from cutegemm.core.compat import OPERAND_TYPES
from cutegemm.core.lora import Batch
from cutegemm.dispatch.choice import Forced
from cutegemm.dispatch.launch_cache import find_call, run_cached
from cutegemm.formats.numeric import ceil_div
from cutegemm.ops import mm_op
from cutegemm.ops.checks import refuse_backward
from cutegemm.ops.library import Arguments, Context, FlatOperand, Gradients, define_op
from cutegemm.ops.lora_passes import (
    concatenate,
    gradient_dtype,
    prepare_backward,
    prepare_forward,
    split_like,
)


def forward(
    x: Tensor, data: Tensor, scale: Tensor | None, global_scale: Tensor | None, label: str,
    bias: Tensor | None, a: list[Tensor], b: list[Tensor], scalings: list[float],
    dropouts: list[float], owners: list[int], rows: list[int], seed: Tensor | None,
    activations: str | None, kernel_name: str | None = None, config: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns the result, and what the backward pass keeps beside `x`: `s` and the mask."""
    batch = Batch.make([len(each) for each in a], scalings, dropouts, owners, rows)
    options = len(b[0]), OPERAND_TYPES.get(label), batch, activations
    values = x, data, scale, global_scale, bias, seed
    call = find_call(prepare_forward, values, (*options, Forced(kernel_name, config)), True)
    assert call is not None
    return call(*values, a, b)[:3]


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
    dx, da, db = gradients_op(dy, x, *weight, a, b, s, mask, *ctx.batch, "x" in needed)
    return {
        "x": dx if "x" in needed else None,
        "data": mm_op.product(dy.T, x) if "data" in needed else None,
        "bias": dy.sum(0) if "bias" in needed else None,
        "a": split_like(da, [each.shape for each in a]),
        "b": split_like(db, [each.shape for each in b]),
    }


def _gradients(
    dy: Tensor, x: Tensor, data: Tensor, scale: Tensor | None, global_scale: Tensor | None,
    label: str, a: list[Tensor], b: list[Tensor], s: Tensor, mask: Tensor | None,
    scalings: list[float], dropouts: list[float], owners: list[int], rows: list[int],
    wants_dx: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradient of `x`, then those of the A matrices and of the B matrices, flattened."""
    batch = Batch.make([len(each) for each in a], scalings, dropouts, owners, rows)
    down, up = concatenate(a, 0, batch, x.dtype), concatenate(b, 1, batch, x.dtype)
    dx, da, db = run_cached(
        prepare_backward, (dy, x, data, scale, global_scale, s, mask, down, up),
        OPERAND_TYPES.get(label), batch, (gradient_dtype(a), gradient_dtype(b)), wants_dx,
    )  # fmt: skip
    return x.new_empty(0) if dx is None else dx, da, db


def _fake_gradients(op: Arguments) -> tuple[Tensor, ...]:
    return (
        op.x.new_empty(op.x.shape if op.wants_dx else 0),
        _allocate_flat(op.a),
        _allocate_flat(op.b),
    )


def _allocate_s_and_mask(x: Tensor, a: list[Tensor], seed: Tensor | None) -> tuple[Tensor, Tensor]:
    width = 8 * ceil_div(sum(each.shape[0] for each in a), 8)
    words = 0 if seed is None else ceil_div(x.shape[1], 32)
    return x.new_empty((x.shape[0], width)), x.new_empty((x.shape[0], words), dtype=torch.int32)


def _allocate_flat(parts: list[Tensor]) -> Tensor:
    return parts[0].new_empty(sum(x.numel() for x in parts), dtype=gradient_dtype(parts))


op = define_op("lora", forward, _fake_forward, _save, _backward)
gradients_op = define_op("lora_backward", _gradients, _fake_gradients)
