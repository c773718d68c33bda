"""`quantize`, and the dequantiser that gradients and LoRA use."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core.memory_bound import DequantizeArgs, QuantizeArgs
from cutegemm.core.torch_private import untraced
from cutegemm.dispatch.choice import Forced, KernelOption, Plan, as_forced
from cutegemm.dispatch.launch import run
from cutegemm.formats.descriptors import Format, find_format
from cutegemm.formats.layouts import check_layout
from cutegemm.formats.numeric import FLOATS, FP4, dtype_name
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.formats.scaled import Scaled
from cutegemm.ops.arguments import flatten
from cutegemm.ops.library import Arguments, FlatOperand, define_op, traceable
from cutegemm.ops.operands import read_operand
from cutegemm.reference.memory_bound import quantized


def quantize(
    x: Tensor, format: str, *, group_size: int | None = None, layout: str = "linear",
    kernel: str | Plan | None = None,
) -> Quantized:  # fmt: skip
    """Quantises along the last dimension, with the same bits on every device.

    Args:
        x: activations of `[..., M, K]`, or a weight of `[N, K]`, in FP32, BF16 or FP16.
        format: a format's name, such as "fp8_block" or "nvfp4". docs/formats.md lists them.
        group_size: 64 or 128, for "fp8_group" and "fp8_block". The default is 128.
        layout: "linear", or "swizzled" for MX and NVFP4 scales in NVIDIA's layout.
        kernel: a back end ("sm90", "triton"), a kernel's name or a `Plan`, to force that choice.

    Returns:
        A `Quantized` with the shape of `x`.

    Example:
        >>> cutegemm.quantize(torch.randn(256, 512), "fp8_block").scale.shape
        torch.Size([2, 4])
    """
    kind = find_format(format, group_size)
    check_layout(layout, kind)
    check_input(x, kind)
    x, swizzled = x.detach(), layout == "swizzled"
    if not is_compiling():
        return Quantized.wrap(quantized_parts(x, kind, swizzled, kernel=kernel))
    data, *scales = _quantize_op(x, format, kind.group, swizzled, *as_forced(kernel))
    scale = scales[0].view(kind.scale_dtypes[0]) if scales else None
    global_scale = scales[1] if kind.has_global_scale else None
    return Quantized.wrap(Scaled(kind, data.view(kind.dtypes[0]), scale, global_scale, swizzled))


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


@untraced
def quantized_parts(
    x: Tensor,
    format: Format,
    swizzled: bool = False,
    amax: Tensor | None = None,
    kernel: KernelOption = None,
) -> Scaled:
    if not x.numel() or format.dtypes[0] in FLOATS:  # torch's own conversion is all that it takes
        return quantized(x, format, swizzled, amax)
    result = Scaled.empty_like(x, format, swizzled)
    run(QuantizeArgs(result, x, amax), kernel)
    return result


def _quantize(
    x: Tensor,
    name: str,
    group: int,
    swizzled: bool,
    kernel_name: str | None = None,
    config: str | None = None,
) -> list[Tensor]:
    """The data, then the scale and the global scale if the format has them."""
    format = find_format(name, group or None)
    data, *scales = _flat(quantized_parts(x, format, swizzled, kernel=Forced(kernel_name, config)))
    return [data.clone() if data.dtype == x.dtype else data, *scales]


def _fake_quantize(op: Arguments) -> list[Tensor]:
    return _flat(Scaled.empty_like(op.x, find_format(op.name, op.group or None), op.swizzled))


def _flat(parts: Scaled) -> list[Tensor]:
    return [traceable(x) for x in parts.tensors().values()]


def dequantize(x: Matrix, dtype: torch.dtype) -> Tensor:
    """The same values as `Quantized.dequantize` gives, but in one pass."""
    if isinstance(x, Tensor):
        return x.to(dtype)
    if x.scale is None or not x.data.numel():
        return x.dequantize(dtype)
    parts, _ = flatten(x.parts, align=False)
    out = torch.empty(parts.shape, dtype=dtype, device=x.device)
    run(DequantizeArgs(out, parts))
    return out.view(x.parts.shape).mT if x.transposed else out.view(x.parts.shape)


def values_of(x: FlatOperand, layout: str | None, name: str, dtype: torch.dtype) -> Tensor:
    """The values of a product's operand `name`, which is "a" or "b". This can be traced."""
    return x.data.to(dtype) if x.is_plain else _dequantize_op(*x, layout, name, dtype)


def _dequantize(
    data: Tensor, scale: Tensor | None, global_scale: Tensor | None, label: str,
    layout: str | None, name: str, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """K is contiguous in the result."""
    x, raw = FlatOperand(data, scale, global_scale, label).restore()
    if name == "b" and isinstance(x, Tensor) and x.dim() == 3:  # one expert at a time
        experts = [
            read_operand(x[i], None if raw is None else raw[i], layout, name) for i in range(len(x))
        ]
        return torch.stack([dequantize(Quantized.wrap(each), dtype) for each in experts]).mT
    if isinstance(x, Tensor):
        x = Quantized.wrap(read_operand(x, raw, layout, name), name == "b")
    values = dequantize(x, dtype)
    return values.mT.contiguous().mT if name == "b" else values.contiguous()


def _fake_dequantize(op: Arguments) -> Tensor:
    x, _ = FlatOperand(op.data, op.scale, op.global_scale, op.label).restore()
    shape = list(x.shape)
    if op.name == "b":
        shape[-2:] = shape[-1], shape[-2]
    shape[-1] *= 2 if isinstance(x, Tensor) and x.dtype == FP4 else 1
    values = op.data.new_empty(shape, dtype=op.dtype)
    return values.mT if op.name == "b" else values


_quantize_op = define_op("quantize", _quantize, _fake_quantize)
_dequantize_op = define_op("dequantize", _dequantize, _fake_dequantize)
