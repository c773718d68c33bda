"""`linear`: a product whose activations are quantised on the way in, and its gradients.

Rounding has no gradient of its own, so it counts as the identity.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core.torch_private import untraced
from cutegemm.dispatch.choice import Forced, KernelOption, as_forced
from cutegemm.dispatch.launch import gpu_for, is_explaining
from cutegemm.formats.descriptors import FORMATS, find_format
from cutegemm.formats.numeric import FLOATS
from cutegemm.formats.quantized import Inputs, Matrix, Quantized
from cutegemm.ops import mm_op
from cutegemm.ops.checks import copy_out, needs_gradient, refuse_backward, refuse_out
from cutegemm.ops.eager_mm import multiply
from cutegemm.ops.library import (
    Arguments,
    Context,
    FlatOperand,
    Gradients,
    autocast,
    define_op,
    flatten_operand,
)
from cutegemm.ops.mm import MmOptions, mm
from cutegemm.ops.operands import ScaleLayout
from cutegemm.ops.quantize import check_input, quantized_parts, values_of
from cutegemm.reference.gemm import ACTIVATIONS

if TYPE_CHECKING:
    from typing_extensions import Unpack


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
        fp8_training: whether to run an unquantised product, and its gradients, in block-scaled FP8.
        **mm_options: the keyword arguments of `mm`. `kernel` applies to the product.

    Returns:
        `[..., N]`, in the dtype of `x`.

    Example:
        >>> x = torch.randn(2, 16, 512, dtype=torch.bfloat16)
        >>> weight = cutegemm.quantize(torch.randn(256, 512), "fp8_block")
        >>> cutegemm.linear(x, weight, activations="fp8_group").shape
        torch.Size([2, 16, 256])
    """
    check_layer(x, weight)
    if isinstance(x, Tensor) and x.dim() == 1:
        if isinstance(out := mm_options.get("out"), Tensor):
            mm_options["out"] = out[None]
        return linear(
            x[None], weight, bias, activations=activations, fp8_training=fp8_training, **mm_options
        )[0]

    format = activation_format(weight, activations)
    if fp8_training:
        if not all(isinstance(each, Tensor) and each.dtype in FLOATS for each in (x, weight)):
            raise TypeError("fp8_training quantises x and weight itself. Pass both unquantised.")
    elif format is None or isinstance(x, Quantized):
        return mm(x, weight.T, bias=bias, **mm_options)
    assert isinstance(x, Tensor)
    out = mm_options.get("out")
    refuse_out(out, x, weight, bias)
    if out is None:
        x = autocast(x)
        mm_options["out_dtype"] = mm_options.get("out_dtype") or x.dtype
    if not (fp8_training or is_compiling() or needs_gradient(x, bias)):
        a = quantize_input(x, cast(Quantized, weight), format)
        if (result := multiply(a, weight.T, bias=bias, **mm_options)) is not None:
            return result
    return _through_op(x, weight, bias, format, **mm_options)


def activation_format(weight: Matrix, activations: str | None) -> str | None:
    """`activations`, once it is known to pair with the weight; or None if it changes nothing."""
    stored = weight.parts.format if isinstance(weight, Quantized) else None
    if activations == "auto":  # INT8 and 4 bits cost accuracy, so they must be named or declared
        if isinstance(weight, Quantized) and weight.inputs is not None:
            return weight.inputs.format
        return "auto" if stored is not None and stored.auto_activations else None
    if activations is None:
        return None
    family = find_format(activations).family
    if stored is None or not stored.scale_dtypes or family != stored.family:
        given = "not quantised" if stored is None else stored.name
        raise ValueError(
            f"activations={activations!r} does not pair with a weight that is {given}. "
            "Quantise the weight to a format of that kind, or pass activations=None."
        )
    return activations


def check_layer(x: Matrix, weight: Matrix) -> None:
    for name, operand in (("x", x), ("weight", weight)):
        if not isinstance(operand, Tensor | Quantized):
            raise TypeError(f"{name} must be a tensor or Quantized, not {type(operand).__name__}.")
    if len(weight.shape) != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"x has shape {list(x.shape)} and weight {list(weight.shape)}, but they must be "
            "[..., K] and [N, K]. For a weight of [K, N], use mm."
        )


@untraced
def quantize_input(x: Tensor, weight: Quantized, activations: str | None) -> Matrix:
    """`x` in the format that `activations` stands for, with this weight on this GPU."""
    stored, gpu, name = weight.parts.format, gpu_for(x.device), activations
    if activations == "auto":
        has_mma = gpu.has_scaled_mma if stored.microscaled else gpu.has_fp8 or gpu.arch == "gfx942"
        name = stored.auto_activations if has_mma else None
    if name is None:
        return x
    # Activations in groups take the weight's group size, if they can.
    format = find_format(name, stored.group if stored.group in FORMATS[name].group_sizes else None)
    check_input(x, format)
    # tcgen05 takes swizzled scales 16 bytes at a time. Elsewhere they gain nothing.
    swizzled = format.microscaled and gpu.capability // 10 in (10, 11)
    return Quantized.wrap(quantized_parts(x.detach(), format, swizzled, _amax(weight, activations)))


def _amax(weight: Matrix, activations: str | None) -> Tensor | None:
    inputs = weight.inputs if isinstance(weight, Quantized) else None
    return inputs.amax if inputs is not None and inputs.format == activations else None


def _through_op(
    x: Tensor, weight: Matrix, bias: Tensor | None, activations: str | None, *,
    scale_layout: ScaleLayout = None, activation: str | None = None, out: Tensor | None = None,
    out_dtype: torch.dtype | None = None, accumulate: str = "fp32", batch_invariant: bool = False,
    kernel: KernelOption = None,
) -> Tensor:  # fmt: skip
    """This can be traced and differentiated. An unquantised weight is quantised to FP8 blocks."""
    if scale_layout not in (None, "linear"):
        raise ValueError(
            "linear quantises x itself here, so it takes no scale_layout. Leave it out."
        )
    dtype, (name, config) = out_dtype or cast(Tensor, out).dtype, as_forced(kernel)
    inputs = x, *flatten_operand(weight), bias, activations
    options = accumulate, batch_invariant, name, _amax(weight, activations), config
    if activation and needs_gradient(*inputs):
        return ACTIVATIONS[activation](_op(*inputs, None, torch.float32, *options)).to(dtype)
    call: Callable[..., Tensor] = _linear if is_explaining() else _op
    return copy_out(call(*inputs, activation, dtype, *options), out, dtype)


def _linear(
    x: Tensor, data: Tensor, scale: Tensor | None, global_scale: Tensor | None, label: str,
    bias: Tensor | None, activations: str | None, activation: str | None, out_dtype: torch.dtype,
    accumulate: str, batch_invariant: bool, kernel: str | None, amax: Tensor | None,
    config: str | None = None,
) -> Tensor:  # fmt: skip
    weight, _ = FlatOperand(data, scale, global_scale, label).restore()
    if isinstance(weight, Tensor):
        weight = Quantized.wrap(quantized_parts(weight.detach(), FORMATS["fp8_block"]))
        activations = "fp8_group"
    elif activations and amax is not None:
        weight.inputs = Inputs(activations, amax)
    result = multiply(
        quantize_input(x, weight, activations), weight.T, bias=bias, activation=activation,
        out_dtype=out_dtype, accumulate=accumulate, batch_invariant=batch_invariant,
        kernel=Forced(kernel, config),
    )  # fmt: skip
    return cast(Tensor, result).detach()


def _fake_linear(op: Arguments) -> Tensor:
    weight, _ = FlatOperand(op.data, op.scale, op.global_scale, op.label).restore()
    return op.x.new_empty((*op.x.shape[:-1], weight.shape[0]), dtype=op.out_dtype)


def _save(ctx: Context, op: Arguments, needed: set[str]) -> None:
    ctx.label, ctx.dtype = op.label, op.x.dtype
    ctx.bias_shape = None if op.bias is None else op.bias.shape
    ctx.save_for_backward(op.x if "data" in needed else None, op.data, op.scale, op.global_scale)


def _backward(ctx: Context, dy: Tensor, needed: set[str]) -> Gradients:
    x, data, scale, global_scale = ctx.saved_tensors
    weight, rows = FlatOperand(data, scale, global_scale, ctx.label), dy.flatten(0, -2)
    if not weight.is_plain and needed & {"data", "scale", "global_scale"}:
        refuse_backward("linear", "quantised data or scales")
    found: Gradients = {}
    if "x" in needed and weight.is_plain:
        found["x"] = _through_op(dy, weight.data.T, None, None, out_dtype=ctx.dtype)
    elif "x" in needed:
        dtype = torch.bfloat16 if ctx.dtype == torch.float32 else ctx.dtype
        values = values_of(weight, None, "a", dtype)
        found["x"] = mm_op.product(dy.to(dtype).contiguous(), values, out_dtype=ctx.dtype)
    if "data" in needed:
        found["data"] = _weight_gradient_op(rows, x.flatten(0, -2), weight.data.dtype)
    if "bias" in needed:
        found["bias"] = rows.sum(0, dtype=torch.float32).view(ctx.bias_shape)
    return found


def _weight_gradient(dy: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """`dy.T @ x` in FP8. Each operand has a scale for every 128 rows of a column."""
    padding = -len(x) % 16  # for TMA
    padded = (torch.nn.functional.pad(t, (0, 0, 0, padding)) if padding else t for t in (dy, x))
    a, b = (Quantized.wrap(quantized_parts(t.T.detach(), FORMATS["fp8_group"])) for t in padded)
    return cast(Tensor, multiply(a, b.T, out_dtype=dtype))


def _fake_weight_gradient(op: Arguments) -> Tensor:
    return op.x.new_empty((op.dy.shape[1], op.x.shape[1]), dtype=op.dtype)


_op = define_op("linear", _linear, _fake_linear, _save, _backward)
_weight_gradient_op = define_op("fp8_weight_gradient", _weight_gradient, _fake_weight_gradient)
