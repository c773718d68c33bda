"""`quantize`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.core.checks import check_option, needs_gradient, one_device
from cutegemm.core.memory_bound import QuantizeArgs
from cutegemm.core.records import record
from cutegemm.core.views import as_matrix, dense_copy, operand_allocator
from cutegemm.dispatch.choice import KernelOption, Plan
from cutegemm.dispatch.launch import launch_like
from cutegemm.formats.descriptors import (
    ROUNDINGS,
    Format,
    find_format,
    fnuz_safe,
    with_e8m0_scales,
    written_as,
)
from cutegemm.formats.layouts import check_layout
from cutegemm.formats.numeric import FLOATS, FNUZ, dtype_name
from cutegemm.formats.operand import Operand, new_tuple
from cutegemm.formats.quantized import Quantized, as_quantized
from cutegemm.ops.declaration import Op
from cutegemm.reference.memory_bound import encoded, quantized


@record
class Quantize(NamedTuple):
    x: Tensor
    amax: Tensor | None  # stands in for the largest magnitude of `x`
    format: str
    group_size: int | None = None
    layout: str = "linear"
    symmetric: bool = True
    rounding: str | None = None
    kernel: KernelOption = None
    fnuz_safe: bool = False  # as in `Format`, for activations that only a GEMM will read
    scale: Tensor | None = None  # to use, in place of one that is found
    dtype: torch.dtype | None = None  # of the data, if it is not the format's first

    @staticmethod
    def to(x: Tensor, format: Format, swizzled: bool = False) -> "Quantize":
        layout = "swizzled" if swizzled else "linear"
        options = layout, True, format.required_rounding, None, format.fnuz_safe
        return Quantize(x, None, format.name, format.group_size, *options)

    def descriptor(self) -> Format:
        format = find_format(self.format, self.group_size, self.x.shape[-1])
        if self.rounding:
            return with_e8m0_scales(format)
        return fnuz_safe(format) if self.fnuz_safe else format


def quantize(
    x: Tensor,
    format: str,
    *,
    scale: Tensor | float | None = None,
    dtype: torch.dtype | None = None,
    group_size: int | None = None,
    layout: str = "linear",
    symmetric: bool = True,
    rounding: str | None = None,
    kernel: str | Plan | None = None,
) -> Quantized:
    """Quantises along the last dimension, with the same bits on every device.

    Args:
        x: activations of `[..., M, K]`, or a weight of `[N, K]`, in FP32, BF16 or FP16.
        format: a format's name, such as "fp8_block" or "nvfp4". docs/formats.md lists them.
        scale: the scale to divide by, as in static quantisation. It has the shape and a dtype that
            `Quantized` takes for this format, in the linear layout. Values saturate.
        dtype: `torch.float8_e5m2`, for an FP8 format's data in that dtype and not in E4M3.
        group_size: 64 or 128, for "fp8_group" and "fp8_block"; and also 32 or K, for INT4 and INT8,
            where -1 stands for K. The default is 128.
        layout: "linear", or "swizzled" for MX and NVFP4 scales in NVIDIA's layout.
        symmetric: False gives "int4_group" and "int8_group" a zero point for each group.
        rounding: how an MX scale becomes a power of two. "up" never clips, and is the default of
            "mxfp8". "even" is that of "mxfp4", as in compressed-tensors. "floor" is the OCP rule.
            It also gives E8M0 scales to "fp8_group" and "fp8_block", for Blackwell's MMA.
        kernel: a back end ("sm90", "triton"), a kernel's name or a `Plan`, to force that choice.

    Returns:
        A `Quantized` with the shape of `x`.

    Example:
        >>> cutegemm.quantize(torch.randn(256, 512), "fp8_block").scale.shape
        torch.Size([2, 4])
    """
    if isinstance(scale, float | int) and isinstance(x, Tensor):
        if not 0 < scale < torch.inf:
            raise ValueError(f"scale is {scale}. Pass a finite number above 0.")
        scale = x.new_full((), scale, dtype=torch.float32)
    fields = x, None, format, group_size, layout, symmetric, rounding, kernel, False, scale, dtype
    result = QUANTIZE.run(new_tuple(Quantize, fields))
    if rounding:  # what was written is an ordinary operand of its format
        result = result._replace(format=find_format(format, group_size))
    return as_quantized(result)


def _check(inputs: Quantize) -> None:
    check_input(inputs.x, find_format(inputs.format))
    format = inputs.descriptor()
    check_layout(inputs.layout, format)
    check_symmetric(format, inputs.symmetric)
    check_option("rounding", inputs.rounding, (None, *ROUNDINGS))
    if inputs.rounding and not format.rounding:
        raise ValueError(f"rounding is for E8M0 scales, which {format.name} lacks. Leave it out.")
    if inputs.dtype not in (None, *(written := [x for x in format.dtypes if x not in FNUZ])):
        names = " or ".join(map(str, written))
        raise ValueError(f"{format.name} cannot be written as {inputs.dtype}. Use {names}.")
    if inputs.scale is not None:
        _check_scale(inputs, inputs.scale, format)


def _check_scale(inputs: Quantize, scale: Tensor, format: Format) -> None:
    if not format.scale_dtypes:
        raise ValueError(f'{format.name} has no scale. Name a format such as "fp8_tensor".')
    if inputs.layout != "linear" or inputs.rounding or not inputs.symmetric:
        raise ValueError("A given scale takes no layout, rounding or symmetric. Leave them out.")
    if not isinstance(scale, Tensor):
        raise TypeError(f"scale must be a tensor or a float, not {type(scale).__name__}.")
    shape = format.scale_shape(inputs.x.shape)
    fits = scale.shape == shape if shape else scale.numel() == 1
    if not fits or scale.dtype not in format.scale_dtypes:
        dtypes = " or ".join(map(dtype_name, format.scale_dtypes))
        raise ValueError(
            f"scale is {dtype_name(scale.dtype)} {list(scale.shape)}, but for this x in "
            f"{format.name} it must be {list(shape)}, in {dtypes}."
        )
    one_device(x=inputs.x, scale=scale)


def check_symmetric(format: Format, symmetric: bool) -> None:
    if not (symmetric or format.has_zero_point):
        raise ValueError(
            f'{format.name} has no zero point. Leave out symmetric, or use "int4_group".'
        )


def check_input(x: object, format: Format) -> None:
    if not isinstance(x, Tensor):
        fix = " Call .dequantize() first." if isinstance(x, Quantized) else ""
        raise TypeError(f"x must be a tensor, not {type(x).__name__}.{fix}")
    if x.dtype not in FLOATS:
        raise TypeError(
            f"x must be float32, bfloat16 or float16, not {dtype_name(x.dtype)}. Use x.float(), "
            "or Quantized(data, scale, format) for data that is already quantised."
        )
    if x.dim() < (2 if format.rows > 1 else 1):
        raise ValueError(
            f"x has shape {list(x.shape)}; {format.name} needs [..., rows, K]. Use x[None]."
        )
    format.check_k(x.shape[-1])


def operand_of(tensors: list[Tensor], format: Format, swizzled: bool = False) -> Operand:
    """A quantised result, from the tensors that a `torch.library` op returns for it."""
    data, scale, last, *_ = *tensors, None, None
    scale = scale if scale is None else scale.view(format.scale_dtypes[0])
    global_scale, zero_point = (None, last) if format.has_zero_point else (last, None)
    data = cast(Tensor, data).view(format.dtypes[0])
    return Operand(format, data, scale, global_scale, swizzled, zero_point)


def _fake(inputs: Quantize) -> Operand:
    format, swizzled = inputs.descriptor(), inputs.layout == "swizzled"
    written = written_as(format, inputs.dtype or format.dtypes[0])
    result = Operand.empty_like(inputs.x, written, swizzled, inputs.symmetric)
    return result if written is format else result._replace(format=format)


def _prepare(inputs: Quantize) -> Callable[[Quantize], Operand]:
    x, like, rounding, has_scale = (
        inputs.x,
        _fake(inputs),
        inputs.rounding,
        inputs.scale is not None,
    )
    format, swizzled, symmetric = like.format, like.swizzled, inputs.symmetric
    written = written_as(format, like.data.dtype)
    is_for_weights = format.routine != "float" or format.rows > 1
    if has_scale and (is_for_weights or not x.numel()):
        return partial(_in_torch, written)
    if not x.numel() or format.dtypes[0] in FLOATS:  # torch's own conversion is all that it takes
        return lambda inputs: quantized(
            inputs.x, written, swizzled, inputs.amax, symmetric
        )._replace(format=format)
    matrix = as_matrix(x, x.numel() // x.shape[-1], align=False)
    copies = matrix is None or matrix.stride(1) != 1
    args = QuantizeArgs(
        like, x.new_empty(x.shape) if copies else x, inputs.amax, rounding, has_scale
    )
    launch, allocate = launch_like(args, inputs.kernel), operand_allocator(like, x.device)

    def call(inputs: Quantize) -> Operand:
        x, result = dense_copy(inputs[0]) if copies else inputs[0], allocate()
        if has_scale:
            _take_scale(result, cast(Tensor, inputs.scale))
        launch(new_tuple(QuantizeArgs, (result, x, inputs.amax, rounding, has_scale)))
        return result

    return call


def _take_scale(result: Operand, given: Tensor) -> None:
    """The result has a copy, so that a later change to the given scale cannot reach it."""
    own = cast(Tensor, result.scale)
    own.copy_(given.detach().reshape(own.shape))
    if result.global_scale is not None:
        result.global_scale.fill_(1.0)


def _in_torch(written: Format, inputs: Quantize) -> Operand:
    _take_scale(result := _fake(inputs), cast(Tensor, inputs.scale))
    return result._replace(data=encoded(inputs.x, result._replace(format=written)))


def _simplify(op: Op, inputs: Quantize, is_direct: bool) -> Callable[[Quantize], Operand] | None:
    """The result has no gradient."""
    return _detached if needs_gradient(inputs.x) else None


def _detached(inputs: Quantize) -> Operand:
    return QUANTIZE.run(inputs._replace(x=inputs.x.detach()))


def _unpack(inputs: Quantize, tensors: list[Tensor]) -> Operand:
    result = operand_of(tensors, inputs.descriptor(), inputs.layout == "swizzled")
    return result._replace(data=tensors[0].view(inputs.dtype)) if inputs.dtype else result


QUANTIZE = Op(
    "quantize", Quantize, _prepare, _fake, check=_check, simplify=_simplify, unpack=_unpack
)
