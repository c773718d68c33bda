"""`quantize`."""

from collections.abc import Callable
from typing import NamedTuple, cast

from torch import Tensor

from cutegemm.core.checks import check_option, needs_gradient
from cutegemm.core.memory_bound import QuantizeArgs
from cutegemm.core.records import record
from cutegemm.core.views import as_matrix, dense_copy, operand_allocator
from cutegemm.dispatch.choice import KernelOption, Plan
from cutegemm.dispatch.launch import launch_like
from cutegemm.formats.descriptors import ROUNDINGS, Format, find_format, fnuz_safe
from cutegemm.formats.layouts import check_layout
from cutegemm.formats.numeric import FLOATS, dtype_name
from cutegemm.formats.operand import Operand, new_tuple
from cutegemm.formats.quantized import Quantized, as_quantized
from cutegemm.ops.declaration import Op
from cutegemm.reference.memory_bound import quantized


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

    @staticmethod
    def to(x: Tensor, format: Format, swizzled: bool = False) -> "Quantize":
        layout = "swizzled" if swizzled else "linear"
        return Quantize(x, None, format.name, format.group_size, layout, fnuz_safe=format.fnuz_safe)

    def descriptor(self) -> Format:
        format = find_format(self.format, self.group_size, self.x.shape[-1])
        return fnuz_safe(format) if self.fnuz_safe else format


def quantize(
    x: Tensor,
    format: str,
    *,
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
        group_size: 64 or 128, for "fp8_group" and "fp8_block"; and also 32 or K, for INT4 and INT8,
            where -1 stands for K. The default is 128.
        layout: "linear", or "swizzled" for MX and NVFP4 scales in NVIDIA's layout.
        symmetric: False gives "int4_group" and "int8_group" a zero point for each group.
        rounding: how an MX scale becomes a power of two. "up" never clips, and is the default of
            "mxfp8". "even" is that of "mxfp4", as in compressed-tensors. "floor" is the OCP rule.
        kernel: a back end ("sm90", "triton"), a kernel's name or a `Plan`, to force that choice.

    Returns:
        A `Quantized` with the shape of `x`.

    Example:
        >>> cutegemm.quantize(torch.randn(256, 512), "fp8_block").scale.shape
        torch.Size([2, 4])
    """
    fields = x, None, format, group_size, layout, symmetric, rounding, kernel, False
    return as_quantized(QUANTIZE.run(new_tuple(Quantize, fields)))


def _check(inputs: Quantize) -> None:
    check_input(inputs.x, find_format(inputs.format))
    format = inputs.descriptor()
    check_layout(inputs.layout, format)
    check_symmetric(format, inputs.symmetric)
    check_option("rounding", inputs.rounding, (None, *ROUNDINGS))
    if inputs.rounding and not format.rounding:
        raise ValueError(f"rounding is for MX scales, which {format.name} lacks. Leave it out.")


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
    swizzled = inputs.layout == "swizzled"
    return Operand.empty_like(inputs.x, inputs.descriptor(), swizzled, inputs.symmetric)


def _prepare(inputs: Quantize) -> Callable[[Quantize], Operand]:
    x, like, rounding = inputs.x, _fake(inputs), inputs.rounding
    format, swizzled, symmetric = like.format, like.swizzled, inputs.symmetric
    if not x.numel() or format.dtypes[0] in FLOATS:  # torch's own conversion is all that it takes
        return lambda inputs: quantized(inputs.x, format, swizzled, inputs.amax, symmetric)
    matrix = as_matrix(x, x.numel() // x.shape[-1], align=False)
    copies = matrix is None or matrix.stride(1) != 1
    args = QuantizeArgs(like, x.new_empty(x.shape) if copies else x, inputs.amax, rounding)
    launch, allocate = launch_like(args, inputs.kernel), operand_allocator(like, x.device)

    def call(inputs: Quantize) -> Operand:
        x = dense_copy(inputs[0]) if copies else inputs[0]
        launch(new_tuple(QuantizeArgs, (result := allocate(), x, inputs.amax, rounding)))
        return result

    return call


def _simplify(op: Op, inputs: Quantize, is_direct: bool) -> Callable[[Quantize], Operand] | None:
    """The result has no gradient."""
    return _detached if needs_gradient(inputs.x) else None


def _detached(inputs: Quantize) -> Operand:
    return QUANTIZE.run(inputs._replace(x=inputs.x.detach()))


def _unpack(inputs: Quantize, tensors: list[Tensor]) -> Operand:
    return operand_of(tensors, inputs.descriptor(), inputs.layout == "swizzled")


QUANTIZE = Op(
    "quantize", Quantize, _prepare, _fake, check=_check, simplify=_simplify, unpack=_unpack
)
