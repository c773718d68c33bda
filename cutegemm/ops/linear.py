"""`linear`: a product whose activations are quantised on the way in, and its gradients.

Rounding has no gradient of its own, so it counts as the identity.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core.compat import OPERAND_TYPES
from cutegemm.core.torch_private import is_any_autocast_enabled
from cutegemm.dispatch.choice import Forced, KernelOption, as_forced
from cutegemm.dispatch.launch import is_explaining
from cutegemm.dispatch.launch_cache import find_call, run_cached
from cutegemm.formats.numeric import FLOATS
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.ops import mm_op
from cutegemm.ops.arguments import out_columns
from cutegemm.ops.batches import Vectors
from cutegemm.ops.checks import copy_out, has_tangent, needs_gradient, refuse_backward, refuse_out
from cutegemm.ops.eager_linear import check_layer, prepare_linear
from cutegemm.ops.fp8_training import fp8_linear, weight_gradient
from cutegemm.ops.input_formats import activation_format
from cutegemm.ops.library import (
    PLAIN_LABELS,
    Arguments,
    Context,
    FlatOperand,
    Gradients,
    OperandKind,
    Output,
    addend_gradients,
    autocast,
    define_product,
    flatten_operand,
    split_operand,
)
from cutegemm.ops.mm import MmOptions, mm
from cutegemm.ops.operands import ScaleLayout
from cutegemm.ops.ordering import has_order, without_order
from cutegemm.ops.quantize import quantized_parts, values_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

NO_INPUTS = None, None
TENSOR_OPTIONS = "residual", "out"


def linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    activations: str | None = "auto",
    fp8_training: bool = False,
    **mm_options: "Unpack[MmOptions]",
) -> Tensor:
    """Computes `x @ weight.T + bias`, after quantising `x` to suit the weight.

    Args:
        x: `[..., K]`. A `Quantized` is used as it is.
        weight: `[N, K]`, a tensor or a `Quantized`.
        bias: `[N]`.
        activations: the format to quantise `x` to; None, to leave it as it is; or "auto", for the
            format that the checkpoint declares, or else FP8 if the weight and the GPU have it.
            INT4 and MXFP4 weights take FP8 where it is named, as in "fp8_row".
        fp8_training: whether to run an unquantised product, and its gradients, in block-scaled FP8.
        **mm_options: the keyword arguments of `mm`, such as `activation`, `residual` and
            `out_format`. `kernel` applies to the product.

    Returns:
        `[..., N]`, in the dtype of `x`.

    Example:
        >>> x = torch.randn(2, 16, 512, dtype=torch.bfloat16)
        >>> weight = cutegemm.quantize(torch.randn(256, 512), "fp8_block")
        >>> cutegemm.linear(x, weight, activations="fp8_group").shape
        torch.Size([2, 16, 256])
    """
    out, residual = mm_options.get("out"), mm_options.get("residual")
    if has_order(weight):
        x, weight = without_order(x, weight)
    if is_any_autocast_enabled() and out is None:
        x, weight = autocast(x), weight if fp8_training else autocast(weight)
    if not (is_compiling() or fp8_training or isinstance(x, Quantized)):
        kind, data, scale, aux = split_operand(weight)
        declared, amax = weight.inputs or NO_INPUTS if isinstance(weight, Quantized) else NO_INPUTS
        values = x, data, amax, scale, None, aux, bias, residual, out
        options = (
            tuple(x for x in mm_options.items() if x[0] not in TENSOR_OPTIONS) if mm_options else ()
        )
        if call := find_call(prepare_linear, values, (kind, declared, activations, options)):
            return call(*values)

    check_layer(x, weight)
    if isinstance(x, Tensor) and x.dim() == 1:
        row = Vectors(a=True)
        mm_options.update({"out": row.expand(out), "residual": row.expand(residual)})
        return row.squeeze(linear(
            x[None], weight, bias, activations=activations, fp8_training=fp8_training, **mm_options
        ))  # fmt: skip
    format = activation_format(weight, activations)
    if fp8_training:
        if not all(isinstance(each, Tensor) and each.dtype in FLOATS for each in (x, weight)):
            raise TypeError("fp8_training quantises x and weight itself. Pass both unquantised.")
    elif format is None or isinstance(x, Quantized):
        return mm(x, weight.T, bias=bias, **mm_options)
    assert isinstance(x, Tensor)
    refuse_out(out, x, weight, bias, residual)
    return _through_op(x, weight, bias, format, **mm_options)


def _amax(weight: Matrix, activations: str | None) -> Tensor | None:
    inputs = weight.inputs if isinstance(weight, Quantized) else None
    return inputs.amax if inputs is not None and inputs.format == activations else None


def _through_op(
    x: Tensor, weight: Matrix, bias: Tensor | None, activations: str | None, *,
    scale_layout: ScaleLayout = None, activation: str | None = None, residual: Tensor | None = None,
    out: Tensor | None = None, out_dtype: torch.dtype | None = None, out_format: str | None = None,
    accumulate: str = "fp32", batch_invariant: bool = False, kernel: KernelOption = None,
) -> Tensor:  # fmt: skip
    """This can be traced and differentiated. An unquantised weight is quantised to FP8 blocks."""
    if scale_layout not in (None, "linear"):
        raise ValueError(
            "linear quantises x itself here, so it takes no scale_layout. Leave it out."
        )
    inputs, (name, config) = (x, *flatten_operand(weight), bias, activations), as_forced(kernel)
    options = accumulate, batch_invariant, name, _amax(weight, activations), config
    trains = (
        isinstance(weight, Tensor)
        and needs_gradient(x, weight)
        and not has_tangent(*inputs, residual)
    )

    def run(activation: str | None, output: Output, residual: Tensor | None) -> Tensor:
        if trains and not isinstance(output, str):
            how = accumulate, batch_invariant, name, config
            return fp8_linear(x, cast(Tensor, weight), bias, residual, output, *how)
        call: Callable[..., Tensor] = _linear if is_explaining() else op
        return call(*inputs, activation, output, *options, residual)

    output = mm_op.output_of(out, out_dtype, out_format) or x.dtype
    return copy_out(mm_op.with_epilogue(run, inputs, activation, residual, output), out, out_dtype)


def _linear(
    x: Tensor, data: Tensor, scale: Tensor | None, global_scale: Tensor | None, label: str,
    bias: Tensor | None, activations: str | None, activation: str | None, out_dtype: torch.dtype,
    accumulate: str, batch_invariant: bool, kernel: str | None, amax: Tensor | None,
    config: str | None = None, residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    kind: OperandKind = OPERAND_TYPES.get(label)
    if label in PLAIN_LABELS:
        weight = Quantized.wrap(quantized_parts(data, "fp8_block"))
        (kind, data, block_scale, _), activations = split_operand(weight), "fp8_group"
        scale = cast(Tensor, block_scale)
    output = "out_format" if isinstance(out_dtype, str) else "out_dtype"
    options = (
        ("activation", activation), (output, out_dtype), ("accumulate", accumulate),
        ("batch_invariant", batch_invariant), ("kernel", Forced(kernel, config)),
    )  # fmt: skip
    values = x, data, amax, scale, None, global_scale, bias, residual, None
    declared = None if amax is None else activations
    return run_cached(prepare_linear, values, kind, declared, activations, options)


def _fake_linear(op: Arguments) -> Tensor:
    weight, _ = FlatOperand(op.data, op.scale, op.global_scale, op.label).restore()
    columns = out_columns(weight.shape[0], op.activation)
    return op.x.new_empty((*op.x.shape[:-1], columns), dtype=op.out_dtype)


def _save(ctx: Context, op: Arguments, needed: set[str]) -> None:
    ctx.label, ctx.dtype = op.label, op.x.dtype
    ctx.bias_shape = None if op.bias is None else op.bias.shape
    ctx.save_for_backward(op.x if "data" in needed else None, op.data, op.scale, op.global_scale)


def _backward(ctx: Context, dy: Tensor, needed: set[str]) -> Gradients:
    x, data, scale, global_scale = ctx.saved_tensors
    weight, rows = FlatOperand(data, scale, global_scale, ctx.label), dy.flatten(0, -2)
    if not weight.is_plain and needed & {"data", "scale", "global_scale"}:
        refuse_backward("linear", "quantised data or scales")
    found = addend_gradients(ctx, dy, needed)
    if "x" in needed and weight.is_plain:
        found["x"] = _through_op(dy, weight.data.T, None, None, out_dtype=ctx.dtype)
    elif "x" in needed:
        dtype = torch.bfloat16 if ctx.dtype == torch.float32 else ctx.dtype
        values = values_of(weight, None, "a", dtype)
        found["x"] = mm_op.product(dy.to(dtype).contiguous(), values, output=ctx.dtype)
    if "data" in needed:
        found["data"] = weight_gradient(rows, x.flatten(0, -2), weight.data.dtype)
    return found


op = define_product("linear", _linear, _fake_linear, _save, _backward, linear_in=("x", "data"))
