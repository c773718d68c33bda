"""`linear(..., fp8_training=True)`, in which all three products run in block-scaled FP8.

Each tensor is a factor of two products, along different dimensions. So it is quantised both ways
in one pass, and the backward pass keeps the transposes of `x` and of the weight in FP8.
"""

import torch
from torch import Tensor

from cutegemm.core.memory_bound import QuantizeBothWaysArgs
from cutegemm.core.torch_private import only_accumulates_gradient
from cutegemm.dispatch.choice import Forced
from cutegemm.dispatch.launch import run_step
from cutegemm.formats.descriptors import FORMATS, Format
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
# The format of each tensor, and that of its transpose. The second factor of each product is in
# blocks, because a scale for each of its rows would slow the GEMM by a fifth.
RECIPE = {"x": (GROUPS, BLOCKS), "weight": (BLOCKS, BLOCKS), "dy": (GROUPS, GROUPS)}
PITCH = 16  # the rows of a transpose are padded to a multiple of this, for TMA


def fp8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *options: object
) -> Tensor:
    """`options` are the last arguments of `_forward`."""
    wanted = x.requires_grad, weight.requires_grad
    return _forward_op(x, weight, bias, residual, *wanted, *options)[0]


def _allocate(x: Tensor, role: str) -> tuple[Scaled, Scaled]:
    (rows, columns), (format, other) = x.flatten(0, -2).shape, RECIPE[role]
    transposed = x.new_empty(()).expand(columns, PITCH * ceil_div(rows, PITCH))
    return Scaled.empty_like(x, format), Scaled.empty_like(transposed, other)


def _both_ways(x: Tensor, role: str) -> list[Tensor]:
    """The data and scale of `x`, and then those of the transpose of all its rows."""
    result, transposed = _allocate(x, role)
    if x.numel():
        parts = result.data.flatten(0, -2), result.scale, transposed.data, transposed.scale
        run_step(_both_ways_args, (x.flatten(0, -2), *parts), *RECIPE[role])
    return flat_parts(result) + flat_parts(transposed)


def _both_ways_args(
    x: Tensor, data: Tensor, scale: Tensor, data_t: Tensor, scale_t: Tensor, *formats: Format
) -> QuantizeBothWaysArgs:
    return QuantizeBothWaysArgs(
        Scaled(formats[0], data, scale), Scaled(formats[1], data_t, scale_t), x
    )


def _fake_both_ways(op: Arguments) -> list[Tensor]:
    return [part for result in _allocate(op.x, op.role) for part in flat_parts(result)]


def _quantized(x: Tensor, role: str, both_ways: bool) -> list[Tensor]:
    return (
        _both_ways(x, role) if both_ways else flat_parts(quantized_parts(x, RECIPE[role][0].name))
    )


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, wants_dx: bool,
    wants_dw: bool, out_dtype: torch.dtype, accumulate: str, batch_invariant: bool,
    kernel_name: str | None, config: str | None,
) -> list[Tensor]:  # fmt: skip
    """The result, then the data and scale of each transpose that a gradient needs."""
    a, b = _quantized(x, "x", wants_dw), _quantized(weight, "weight", wants_dx)
    result = multiply(
        from_flat(a[:2], GROUPS), from_flat(b[:2], BLOCKS).T, bias, residual, out_dtype=out_dtype,
        accumulate=accumulate, batch_invariant=batch_invariant, kernel=Forced(kernel_name, config),
    )  # fmt: skip
    return [result, *a[2:], *b[2:]]


def _fake_forward(op: Arguments) -> list[Tensor]:
    kept = [(op.x, "x")] * op.wants_dw + [(op.weight, "weight")] * op.wants_dx
    result = op.x.new_empty((*op.x.shape[:-1], op.weight.shape[0]), dtype=op.out_dtype)
    return [result, *(part for x, role in kept for part in flat_parts(_allocate(x, role)[1]))]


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
    parts = _both_ways_op(dy.detach(), "dy") if "weight" in needed else []
    if "x" in needed and torch.is_grad_enabled():  # this gradient may be differentiated in turn
        found["x"] = fp8_linear(dy, weight.T, None, None, ctx.dtype, "fp32", False, None, None)
    elif "x" in needed:
        a = from_flat(parts[:2], GROUPS) if parts else quantize(dy, GROUPS.name)
        b = from_flat([kept[-2][:, : weight.shape[0]], kept[-1]], BLOCKS)
        found["x"] = mm(a, b.T, out_dtype=ctx.dtype)
    if "weight" in needed:
        a, b = from_flat(parts[2:], GROUPS), from_flat(kept[:2], RECIPE["x"][1])
        if only_accumulates_gradient(weight):
            mm(a, b.T, residual=weight.grad, out=weight.grad)
        else:
            found["weight"] = mm(a, b.T, out_dtype=weight.dtype)
    return found


def _weight_gradient(dy: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """`dy.T @ x` in FP8. Each operand has a scale for every 128 rows of a column."""
    a, b = (from_flat(_both_ways(each, "dy")[2:], GROUPS) for each in (dy, x))
    return multiply(a, b.T, out_dtype=dtype)


def _fake_weight_gradient(op: Arguments) -> Tensor:
    return op.x.new_empty((op.dy.shape[1], op.x.shape[1]), dtype=op.dtype)


_both_ways_op = define_op("quantize_both_ways", _both_ways, _fake_both_ways)
_forward_op = define_op("fp8_linear", _forward, _fake_forward, _save, _backward)
# The `linear` op's own gradient, which programs that were exported with that op call.
weight_gradient = define_op("fp8_weight_gradient", _weight_gradient, _fake_weight_gradient)
