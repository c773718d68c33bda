"""A product whose activations are quantised on the way in, and its gradients.

Rounding has no gradient of its own, so it counts as the identity.
"""

from typing import Any

import torch
from torch import Tensor

from cutegemm.core.gpu import CPU, Gpu, gpu_of
from cutegemm.core.torch_private import untraced
from cutegemm.formats.descriptors import FORMATS, Format, find_format
from cutegemm.formats.quantized import Inputs, Quantized
from cutegemm.ops import mm_op
from cutegemm.ops.dequantize import values_of
from cutegemm.ops.eager_mm import multiply
from cutegemm.ops.gradients import needs_gradient, refuse_backward
from cutegemm.ops.library import is_plain, put_together, take_apart
from cutegemm.ops.quantize import check_input, quantized_parts
from cutegemm.reference.gemm import ACTIVATIONS
from cutegemm.triton_fallback import chips


def resolve(activations: str | None, stored: Format, gpu: Gpu) -> Format | None:
    """What `x` is quantised to, for a weight in that format."""
    if activations == "auto":
        if stored.name == "mxfp8":
            activations = "mxfp8" if chips.has_scaled_mma(gpu) else None
        elif chips.has_fp8(gpu) or gpu.arch == "gfx942":
            activations = "fp8_group" if stored.group else "fp8_row"
        else:
            activations = None
    if activations is None:
        return None
    is_finer = FORMATS[activations].group == 128 and stored.group == 64
    return find_format(activations, 64 if is_finer else None)


@untraced
def quantized_product(x: Tensor, weight: Any, activations: str | None, **options: Any) -> Any:
    """In eager mode, and as `multiply` gives it."""
    gpu = gpu_of(x.device) if x.is_cuda else CPU
    a: Any = x
    if format := resolve(activations, weight.parts.format, gpu):
        check_input(x, format)
        # tcgen05 takes swizzled scales 16 bytes at a time. Elsewhere they gain nothing.
        swizzles = format.microscaled and chips.capability(gpu) // 10 in (10, 11)
        a = Quantized.wrap(
            quantized_parts(x.detach(), format, swizzles, _amax(weight, activations))
        )
    return multiply(a, weight.T, **options)


def _amax(weight: Any, activations: str | None) -> Tensor | None:
    inputs = weight.inputs if isinstance(weight, Quantized) else None
    return inputs.amax if inputs is not None and inputs.format == activations else None


def product(
    x: Tensor, weight: Any, bias: Any, activations: str | None, *, out_dtype: torch.dtype,
    activation: Any = None, accumulate: str = "fp32", batch_invariant: bool = False,
    kernel: Any = None, scale_layout: Any = None,
) -> Tensor:  # fmt: skip
    """Through the op. A weight that is a plain tensor is quantised to FP8 blocks."""
    if not isinstance(kernel, str | None) or scale_layout not in (None, "linear"):
        raise ValueError("Here linear takes no Plan and no scale_layout. Name a kernel, or none.")
    front = x, *take_apart(weight), bias, activations
    back = accumulate, batch_invariant, kernel, _amax(weight, activations)
    if activation and needs_gradient(*front):
        return ACTIVATIONS[activation](op(*front, None, torch.float32, *back)).to(out_dtype)
    return op(*front, activation, out_dtype, *back)


@torch.library.custom_op("cutegemm::linear", mutates_args=())
def op(
    x: Tensor, data: Tensor, scale: Tensor | None, global_scale: Tensor | None, label: str,
    bias: Tensor | None, activations: str | None, activation: str | None, out_dtype: torch.dtype,
    accumulate: str, batch_invariant: bool, kernel: str | None, amax: Tensor | None,
) -> Tensor:  # fmt: skip
    weight, _ = put_together(data, scale, global_scale, label)
    if activations and amax is not None:
        weight.inputs = Inputs(activations, amax)
    if is_plain(label):
        weight = Quantized.wrap(quantized_parts(data.detach(), FORMATS["fp8_block"]))
        activations = "fp8_group"
    return quantized_product(
        x, weight, activations, bias=bias, activation=activation,
        out_dtype=out_dtype, accumulate=accumulate, batch_invariant=batch_invariant, kernel=kernel,
    ).detach()  # fmt: skip


@torch.library.custom_op("cutegemm::fp8_weight_gradient", mutates_args=())
def weight_gradient(dy: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """`dy.T @ x`, each with a scale for every 128 rows of a column."""
    padding = 0, 0, 0, -len(x) % 16  # for TMA
    left, right = (
        Quantized.wrap(quantized_parts(t.T.detach(), FORMATS["fp8_group"]))
        for t in (torch.nn.functional.pad(t, padding) if padding[3] else t for t in (dy, x))
    )
    return multiply(left, right.T, out_dtype=dtype)


@op.register_fake
def _(x: Tensor, *arguments: Any) -> Tensor:
    n = put_together(*arguments[:4])[0].shape[0]
    return x.new_empty((*x.shape[:-1], n), dtype=arguments[7])


@weight_gradient.register_fake
def _(dy: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty((dy.shape[1], x.shape[1]), dtype=dtype)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    x, *weight, ctx.label, bias = inputs[:6]
    ctx.dtype, ctx.bias_shape = x.dtype, None if bias is None else bias.shape
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, *weight)


def _differentiate(ctx: Any, gradient: Tensor) -> Any:
    (x, *weight), wants = ctx.saved_tensors, ctx.needs_input_grad
    found: list[Any] = [None] * len(wants)
    if not is_plain(ctx.label) and any(wants[1:4]):
        refuse_backward("linear", "quantised data or scales")
    if wants[0] and not is_plain(ctx.label):
        dtype = torch.bfloat16 if ctx.dtype == torch.float32 else ctx.dtype
        values = values_of((*weight, ctx.label), None, "a", dtype)
        found[0] = mm_op.product(gradient.to(dtype).contiguous(), values, out_dtype=ctx.dtype)
    elif wants[0]:
        found[0] = product(gradient, weight[0].T, None, None, out_dtype=ctx.dtype)
    rows = gradient.flatten(0, -2)
    if wants[1]:
        found[1] = weight_gradient(rows, x.flatten(0, -2), weight[0].dtype)
    if wants[5]:
        found[5] = rows.sum(0, dtype=torch.float32).view(ctx.bias_shape)
    return tuple(found)


op.register_autograd(_differentiate, setup_context=_save)
