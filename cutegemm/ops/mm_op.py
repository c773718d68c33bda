"""`mm` as a `torch.library` op, with its gradients."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cutegemm.core.compat import OPERAND_TYPES
from cutegemm.dispatch.choice import Forced, KernelOption, as_forced
from cutegemm.dispatch.launch_cache import run_cached
from cutegemm.formats.numeric import FLOATS
from cutegemm.formats.quantized import Matrix
from cutegemm.formats.scaled import RawScale
from cutegemm.ops import sharded
from cutegemm.ops.arguments import check_out_format, check_residual, out_columns, usual_dtype
from cutegemm.ops.batches import leading_shape
from cutegemm.ops.checks import check_option, needs_gradient, refuse_backward
from cutegemm.ops.eager_mm import prepare_mm
from cutegemm.ops.library import (
    Arguments,
    Context,
    FlatOperand,
    Gradients,
    Output,
    addend_gradients,
    data_of,
    define_product,
    flatten_operand,
    split_output,
)
from cutegemm.ops.operands import ScaleLayout, layout_pair
from cutegemm.ops.quantize import values_of
from cutegemm.reference.activations import ACTIVATIONS, finish

SCALE_ARGUMENTS = {"scale_a", "global_a", "scale_b", "global_b"}


def product(
    a: Matrix, b: Matrix, scale_a: RawScale = None, scale_b: RawScale = None, *,
    scale_layout: ScaleLayout = None, bias: Tensor | None = None, activation: str | None = None,
    residual: Tensor | None = None, output: Output | None = None, accumulate: str = "fp32",
    batch_invariant: bool = False, kernel: KernelOption = None,
) -> Tensor:  # fmt: skip
    """`mm` through its op, so that it can be traced and differentiated."""
    if sharded.has_dtensor(a, b, scale_a, scale_b, bias, residual):
        local = partial(
            product, scale_layout=scale_layout, accumulate=accumulate,
            batch_invariant=batch_invariant, kernel=kernel,
        )  # fmt: skip
        return sharded.product(local, a, b, (scale_a, scale_b), bias, activation, residual, output)
    flat_a, flat_b = flatten_operand(a, scale_a), flatten_operand(b, scale_b)
    inputs = *flat_a, *flat_b, bias, *flatten_layout(scale_layout)
    options = accumulate, batch_invariant, *as_forced(kernel)
    return with_epilogue(
        lambda activation, output, residual: op(*inputs, activation, output, *options, residual),
        inputs, activation, residual, output or usual_dtype(data_of(a), flat_a.scale),
    )  # fmt: skip


def with_epilogue(
    run: Callable[[str | None, Output, Tensor | None], Tensor], inputs: tuple[object, ...],
    activation: str | None, residual: Tensor | None, output: Output,
) -> Tensor:  # fmt: skip
    """An activation's gradient needs the product before it, so there it is a step of its own."""
    check_option("activation", activation, tuple(ACTIVATIONS))
    if isinstance(output, str) or not (activation and needs_gradient(*inputs, residual)):
        return run(activation, output, residual)
    result = run(None, torch.float32, None)
    check_residual(residual, (*result.shape[:-1], out_columns(result.shape[-1], activation)))
    return finish(result, activation, residual).to(output)


def output_of(
    out: Tensor | None, out_dtype: torch.dtype | None, out_format: str | None
) -> Output | None:
    check_out_format(out_format, 0, out, out_dtype)
    return out_format or (out_dtype if out is None else out.dtype)


def flatten_layout(scale_layout: ScaleLayout) -> tuple[str | None, str | None, bool]:
    """The layouts of `a` and of `b`, and whether they were given as one."""
    return *layout_pair(scale_layout), not isinstance(scale_layout, tuple | list)


def _mm(
    a: Tensor, scale_a: Tensor | None, global_a: Tensor | None, label_a: str,
    b: Tensor, scale_b: Tensor | None, global_b: Tensor | None, label_b: str,
    bias: Tensor | None, layout_a: str | None, layout_b: str | None, one_layout: bool,
    activation: str | None, out_dtype: torch.dtype, accumulate: str, batch_invariant: bool,
    kernel: str | None, config: str | None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    layout, forced = layout_a if one_layout else (layout_a, layout_b), Forced(kernel, config)
    return run_cached(
        prepare_mm, (a, b, scale_a, scale_b, global_a, global_b, bias, residual, None),
        OPERAND_TYPES.get(label_a), OPERAND_TYPES.get(label_b),
        (layout, activation, *split_output(out_dtype), accumulate, batch_invariant, forced),
    )  # fmt: skip


# `grouped_mm` has the same names for its operands, and shares the rest of this module.


def operands_of(op: Arguments) -> tuple[FlatOperand, FlatOperand]:
    a = FlatOperand(op.a, op.scale_a, op.global_a, op.label_a)
    return a, FlatOperand(op.b, op.scale_b, op.global_b, op.label_b)


def fake_product(op: Arguments) -> Tensor:
    a, b = (operand.restore()[0] for operand in operands_of(op))
    leading = () if hasattr(op, "offsets") else leading_shape(a.shape, b.shape)
    shape = *leading, a.shape[-2], out_columns(b.shape[-1], op.activation)
    return op.a.new_empty(shape, dtype=op.out_dtype)


def save_operands(ctx: Context, op: Arguments, needed: set[str]) -> None:
    """Each operand is kept only for the other's gradient."""
    a, b = operands_of(op)
    ctx.label_a = a.label
    ctx.label_b = b.label
    ctx.layout_a = op.layout_a
    ctx.layout_b = op.layout_b
    ctx.frozen = SCALE_ARGUMENTS | {name for name, x in (("a", a), ("b", b)) if not x.is_plain}
    ctx.float_dtype = next((x.data.dtype for x in (a, b) if x.data.dtype in FLOATS), None)
    ctx.bias_shape = None if op.bias is None else op.bias.shape
    ctx.leading_shapes = a.data.shape[:-2], b.data.shape[:-2]
    ctx.b_is_k_major = b.data.stride(-1) != 1
    kept_a = (a.data, a.scale, a.aux) if "b" in needed else (None,) * 3
    kept_b = (b.data, b.scale, b.aux) if "a" in needed else (None,) * 3
    ctx.save_for_backward(*kept_a, *kept_b, getattr(op, "offsets", None))


class Saved(NamedTuple):
    """What the gradients are computed from, in one float dtype."""

    a: Tensor | None  # None if `b` needs no gradient
    b: Tensor | None  # None if `a` needs no gradient
    dy: Tensor
    offsets: Tensor


def saved_operands(ctx: Context, dy: Tensor, needed: set[str], name: str) -> Saved:
    if needed & ctx.frozen:
        refuse_backward(name, "quantised data or scales")
    a, scale_a, global_a, b, scale_b, global_b, offsets = ctx.saved_tensors
    dtype = ctx.float_dtype or dy.dtype
    if a is not None:
        a = values_of(FlatOperand(a, scale_a, global_a, ctx.label_a), ctx.layout_a, "a", dtype)
    if b is not None:
        b = values_of(FlatOperand(b, scale_b, global_b, ctx.label_b), ctx.layout_b, "b", dtype)
    return Saved(a, b, dy.to(dtype).contiguous(), offsets)


def _backward(ctx: Context, gradient: Tensor, needed: set[str]) -> Gradients:
    a, b, dy, _ = saved_operands(ctx, gradient, needed, "mm")
    found = addend_gradients(ctx, gradient, needed)
    if b is not None:
        found["a"] = _summed_product(dy, b.mT, ctx.leading_shapes[0])
    if a is not None:  # it gets the orientation of `b`, so that a weight's gradient needs no copy
        if not ctx.leading_shapes[1]:
            a, dy = a.flatten(0, -2), dy.flatten(0, -2)
        factors = (dy.mT, a) if ctx.b_is_k_major else (a.mT, dy)
        db = _summed_product(*factors, ctx.leading_shapes[1])
        found["b"] = db.mT if ctx.b_is_k_major else db
    return found


def _summed_product(a: Tensor, b: Tensor, leading: tuple[int, ...]) -> Tensor:
    """An operand that was broadcast gets the sum of its gradients, which is taken in FP32."""
    if leading_shape(a.shape, b.shape) == tuple(leading):
        return product(a, b)
    each = product(a, b, output=torch.float32)
    return each.sum_to_size(*leading, *each.shape[-2:]).to(a.dtype)


op = define_product("mm", _mm, fake_product, save_operands, _backward, linear_in=("a", "b"))
