"""`linear(..., fp8_training=True)`, in which all three products run in block-scaled FP8.

Each tensor is a factor of two products, along different dimensions. So it is quantised both ways
in one pass, and the backward pass keeps the transposes of `x` and of the weight in FP8.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from cutegemm.core.memory_bound import QuantizeBothWaysArgs
from cutegemm.core.torch_private import only_accumulates_gradient
from cutegemm.dispatch.choice import Forced
from cutegemm.dispatch.launch import lazy_launch
from cutegemm.dispatch.launch_cache import run_cached
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.numeric import ceil_div
from cutegemm.formats.scaled import Scaled
from cutegemm.ops.eager_mm import multiply
from cutegemm.ops.library import (
    Arguments,
    Context,
    Gradients,
    addend_gradients,
    define_op,
    flat_parts,
    from_flat,
)
from cutegemm.ops.mm import mm
from cutegemm.ops.quantize import quantize, quantized_parts

GROUPS, BLOCKS = FORMATS["fp8_group"], FORMATS["fp8_block"]
PITCH = 16  # the rows of a transpose are padded to a multiple of this, for TMA


def fp8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *options: object
) -> Tensor:
    """`options` are the last arguments of `_forward`."""
    return _forward_op(x, weight, bias, residual, x.requires_grad, weight.requires_grad, *options)[
        0
    ]


def _transposed_like(x: Tensor) -> Tensor:
    rows, columns = x.flatten(0, -2).shape
    return x.new_empty(()).expand(columns, PITCH * ceil_div(rows, PITCH))


def _both_ways(x: Tensor, name: str) -> list[Tensor]:
    """The data and scale of `x`, and then those of the transpose of all its rows."""
    return run_cached(_prepare_both_ways, (x.flatten(0, -2), None), name, x.shape)


def _prepare_both_ways(
    like: Tensor, _: None, name: str, shape: torch.Size
) -> Callable[..., list[Tensor]]:
    format, launch = FORMATS[name], lazy_launch()

    def call(x: Tensor, _: None) -> list[Tensor]:
        result, transposed = (Scaled.empty_like(each, format) for each in (x, _transposed_like(x)))
        if x.numel():
            launch(QuantizeBothWaysArgs(result, transposed, x))
        data, scale = flat_parts(result)
        return [data.view(shape), scale.view(format.scale_shape(shape)), *flat_parts(transposed)]

    return call


def _fake_both_ways(op: Arguments) -> list[Tensor]:
    likes = op.x, _transposed_like(op.x)
    return [part for x in likes for part in flat_parts(Scaled.empty_like(x, FORMATS[op.name]))]


def _quantized(x: Tensor, name: str, both_ways: bool) -> list[Tensor]:
    if both_ways:
        return _both_ways(x, name)
    return flat_parts(quantized_parts(x, name))


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, wants_dx: bool,
    wants_dw: bool, out_dtype: torch.dtype, accumulate: str, batch_invariant: bool,
    kernel_name: str | None, config: str | None,
) -> list[Tensor]:  # fmt: skip
    """The result, then the data and scale of each transpose that a gradient needs."""
    a, b = _quantized(x, GROUPS.name, wants_dw), _quantized(weight, BLOCKS.name, wants_dx)
    result = multiply(
        from_flat(a[:2], GROUPS), from_flat(b[:2], BLOCKS).T, bias, residual, out_dtype=out_dtype,
        accumulate=accumulate, batch_invariant=batch_invariant, kernel=Forced(kernel_name, config),
    )  # fmt: skip
    return [result, *a[2:], *b[2:]]


def _fake_forward(op: Arguments) -> list[Tensor]:
    kept = [(op.x, GROUPS)] * op.wants_dw + [(op.weight, BLOCKS)] * op.wants_dx
    transposes = [flat_parts(Scaled.empty_like(_transposed_like(x), format)) for x, format in kept]
    result = op.x.new_empty((*op.x.shape[:-1], op.weight.shape[0]), dtype=op.out_dtype)
    return [result, *(part for parts in transposes for part in parts)]


def _save(ctx: Context, op: Arguments, needed: set[str]) -> None:
    ctx.dtype, ctx.bias_shape = op.x.dtype, None if op.bias is None else op.bias.shape
    ctx.mark_non_differentiable(*op.output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(op.weight, *op.output[1:])


def _backward(ctx: Context, gradients: Tensor, needed: set[str]) -> Gradients:
    (weight, *kept), dy = ctx.saved_tensors, gradients[0]
    if dy is None:
        return {}
    found = addend_gradients(ctx, dy, needed)
    parts = _both_ways_op(dy.detach(), GROUPS.name) if "weight" in needed else []
    if "x" in needed and torch.is_grad_enabled():  # this gradient may be differentiated in turn
        found["x"] = fp8_linear(dy, weight.T, None, None, ctx.dtype, "fp32", False, None, None)
    elif "x" in needed:
        a = from_flat(parts[:2], GROUPS) if parts else quantize(dy, GROUPS.name)
        b = from_flat([kept[-2][:, : weight.shape[0]], kept[-1]], BLOCKS)
        found["x"] = mm(a, b.T, out_dtype=ctx.dtype)
    if "weight" in needed:
        a, b = from_flat(parts[2:], GROUPS), from_flat(kept[:2], GROUPS)
        if only_accumulates_gradient(weight):
            mm(a, b.T, residual=weight.grad, out=weight.grad)
        else:
            found["weight"] = mm(a, b.T, out_dtype=weight.dtype)
    return found


def _weight_gradient(dy: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """`dy.T @ x` in FP8. Each operand has a scale for every 128 rows of a column."""
    a, b = (from_flat(_both_ways(each, GROUPS.name)[2:], GROUPS) for each in (dy, x))
    return multiply(a, b.T, out_dtype=dtype)


def _fake_weight_gradient(op: Arguments) -> Tensor:
    return op.x.new_empty((op.dy.shape[1], op.x.shape[1]), dtype=op.dtype)


_both_ways_op = define_op("quantize_both_ways", _both_ways, _fake_both_ways)
_forward_op = define_op("fp8_linear", _forward, _fake_forward, _save, _backward)
# The `linear` op's own gradient, which programs that were exported with that op call.
weight_gradient = define_op("fp8_weight_gradient", _weight_gradient, _fake_weight_gradient)
