"""`mm` as a `torch.library` op, with its gradients."""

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
from cutegemm.ops.arguments import usual_dtype
from cutegemm.ops.checks import needs_gradient, refuse_backward
from cutegemm.ops.eager_mm import prepare_mm
from cutegemm.ops.library import (
    Arguments,
    Context,
    FlatOperand,
    Gradients,
    data_of,
    define_op,
    flatten_operand,
)
from cutegemm.ops.operands import ScaleLayout, layout_pair
from cutegemm.ops.quantize import values_of
from cutegemm.reference.gemm import ACTIVATIONS

SCALE_ARGUMENTS = {"scale_a", "global_a", "scale_b", "global_b"}


def product(
    a: Matrix, b: Matrix, scale_a: RawScale = None, scale_b: RawScale = None, *,
    scale_layout: ScaleLayout = None, bias: Tensor | None = None, activation: str | None = None,
    out_dtype: torch.dtype | None = None, accumulate: str = "fp32", batch_invariant: bool = False,
    kernel: KernelOption = None,
) -> Tensor:  # fmt: skip
    """`mm` through its op, so that it can be traced and differentiated."""
    if sharded.has_dtensor(a, b, scale_a, scale_b, bias):
        local = partial(
            product, scale_layout=scale_layout, accumulate=accumulate,
            batch_invariant=batch_invariant, kernel=kernel,
        )  # fmt: skip
        return sharded.product(local, a, b, (scale_a, scale_b), bias, activation, out_dtype)
    flat_a, flat_b = flatten_operand(a, scale_a), flatten_operand(b, scale_b)
    dtype = out_dtype or usual_dtype(data_of(a), flat_a.scale)
    inputs = *flat_a, *flat_b, bias, *flatten_layout(scale_layout)
    options = accumulate, batch_invariant, *as_forced(kernel)
    if activation and needs_gradient(*inputs):  # its gradient needs the product before it
        return ACTIVATIONS[activation](op(*inputs, None, torch.float32, *options)).to(dtype)
    return op(*inputs, activation, dtype, *options)


def flatten_layout(scale_layout: ScaleLayout) -> tuple[str | None, str | None, bool]:
    """The layouts of `a` and of `b`, and whether they were given as one."""
    return *layout_pair(scale_layout), not isinstance(scale_layout, tuple | list)


def _mm(
    a: Tensor, scale_a: Tensor | None, global_a: Tensor | None, label_a: str,
    b: Tensor, scale_b: Tensor | None, global_b: Tensor | None, label_b: str,
    bias: Tensor | None, layout_a: str | None, layout_b: str | None, one_layout: bool,
    activation: str | None, out_dtype: torch.dtype, accumulate: str, batch_invariant: bool,
    kernel: str | None, config: str | None,
) -> Tensor:  # fmt: skip
    layout, forced = layout_a if one_layout else (layout_a, layout_b), Forced(kernel, config)
    return run_cached(
        prepare_mm, (a, b, scale_a, scale_b, global_a, global_b, bias, None),
        OPERAND_TYPES.get(label_a), OPERAND_TYPES.get(label_b),
        (layout, activation, out_dtype, accumulate, batch_invariant, forced),
    )  # fmt: skip


# `grouped_mm` has the same names for its operands, and shares the rest of this module.


def operands_of(op: Arguments) -> tuple[FlatOperand, FlatOperand]:
    a = FlatOperand(op.a, op.scale_a, op.global_a, op.label_a)
    return a, FlatOperand(op.b, op.scale_b, op.global_b, op.label_b)


def fake_product(op: Arguments) -> Tensor:
    a, b = (operand.restore()[0] for operand in operands_of(op))
    return op.a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=op.out_dtype)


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
    ctx.b_is_k_major = b.data.stride(-1) != 1
    kept_a = (a.data, a.scale, a.global_scale) if "b" in needed else (None,) * 3
    kept_b = (b.data, b.scale, b.global_scale) if "a" in needed else (None,) * 3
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
    found: Gradients = {}
    if b is not None:
        found["a"] = product(dy, b.T)
    if a is not None:  # it gets the orientation of `b`, so that a weight's gradient needs no copy
        a, dy = a.flatten(0, -2), dy.flatten(0, -2)
        found["b"] = product(dy.T, a).T if ctx.b_is_k_major else product(a.T, dy)
    if "bias" in needed:
        found["bias"] = gradient.flatten(0, -2).sum(0, dtype=torch.float32).view(ctx.bias_shape)
    return found


op = define_op("mm", _mm, fake_product, save_operands, _backward, linear_in=("a", "b"))
