"""`quantize`, and the dequantiser that gradients and LoRA use."""

from collections.abc import Callable
from math import prod
from types import NoneType
from typing import cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core.kernel import Launch, new_tuple
from cutegemm.core.memory_bound import DequantizeArgs, QuantizeArgs
from cutegemm.core.torch_private import allocator
from cutegemm.dispatch.choice import Forced, KernelOption, Plan, as_forced
from cutegemm.dispatch.launch import do_nothing, launch_like, lazy_launch
from cutegemm.dispatch.launch_cache import find_call, run_cached
from cutegemm.formats.descriptors import ROUNDINGS, Format, find_format
from cutegemm.formats.layouts import LAYOUTS, check_layout, swizzle
from cutegemm.formats.numeric import E8M0, FLOATS, FP4, as_bytes, dtype_name, encode, largest
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.formats.scaled import RawScale, Scaled
from cutegemm.ops.batches import as_matrix, flatten
from cutegemm.ops.checks import check_option
from cutegemm.ops.library import (
    Arguments,
    FlatOperand,
    OperandKind,
    define_op,
    flat_parts,
    from_flat,
    restore_operand,
    split_operand,
)
from cutegemm.ops.operands import read_operand
from cutegemm.reference.memory_bound import quantized


def quantize(
    x: Tensor, format: str, *, group_size: int | None = None, layout: str = "linear",
    symmetric: bool = True, rounding: str | None = None, kernel: str | Plan | None = None,
) -> Quantized:  # fmt: skip
    """Quantises along the last dimension, with the same bits on every device.

    Args:
        x: activations of `[..., M, K]`, or a weight of `[N, K]`, in FP32, BF16 or FP16.
        format: a format's name, such as "fp8_block" or "nvfp4". docs/formats.md lists them.
        group_size: 64 or 128, for "fp8_group" and "fp8_block"; and also 32 or K, for "int4_group",
            where -1 stands for K. The default is 128.
        layout: "linear", or "swizzled" for MX and NVFP4 scales in NVIDIA's layout.
        symmetric: False gives "int4_group" a zero point for each group.
        rounding: how an MX scale becomes a power of two. "up" never clips, and is the default of
            "mxfp8". "even" is that of "mxfp4", as in compressed-tensors. "floor" is the OCP rule.
        kernel: a back end ("sm90", "triton"), a kernel's name or a `Plan`, to force that choice.

    Returns:
        A `Quantized` with the shape of `x`.

    Example:
        >>> cutegemm.quantize(torch.randn(256, 512), "fp8_block").scale.shape
        torch.Size([2, 4])
    """
    if not is_compiling():
        options = format, group_size, layout, symmetric, kernel, rounding
        # The result has no gradient, so the call serves an `x` that needs one too.
        if call := find_call(prepare_quantize, (x, None), options, differentiable=True):
            return Quantized.wrap(call(x, None))
    kind = _checked_format(x, format, group_size, layout, symmetric, rounding)
    x, swizzled = x.detach(), layout == "swizzled"
    parts = _quantize_op(
        x, format, kind.group_size or 0, swizzled, *as_forced(kernel), symmetric, rounding
    )
    return from_flat(parts, kind, swizzled)


def _checked_format(
    x: Tensor, name: str, group_size: int | None, layout: str, symmetric: bool, rounding: str | None
) -> Format:
    check_input(x, find_format(name))
    format = find_format(name, group_size, x.shape[-1])
    check_layout(layout, format)
    check_symmetric(format, symmetric)
    check_option("rounding", rounding, (None, *ROUNDINGS))
    if rounding and not format.rounding:
        raise ValueError(f"rounding is for MX scales, which {name} lacks. Leave it out.")
    return format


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


def quantized_parts(
    x: Tensor, name: str, group: int = 0, swizzled: bool = False, kernel: KernelOption = None,
    symmetric: bool = True, rounding: str | None = None,
) -> Scaled:  # fmt: skip
    """`quantize` as a step of another op."""
    options = name, group or None, LAYOUTS[swizzled], symmetric, kernel, rounding
    return run_cached(prepare_quantize, (x, None), *options)


def prepare_quantize(
    x: Tensor, _: None, name: str, group_size: int | None, layout: str, symmetric: bool,
    kernel: KernelOption, rounding: str | None,
) -> Callable[[Tensor, None], Scaled]:  # fmt: skip
    format = _checked_format(x, name, group_size, layout, symmetric, rounding)
    return prepare_quantize_to(x, None, format, layout == "swizzled", symmetric, kernel, rounding)


def prepare_quantize_to(
    x: Tensor, _: None, format: Format, swizzled: bool = False, symmetric: bool = True,
    kernel: KernelOption = None, rounding: str | None = None,
) -> Callable[[Tensor, None], Scaled]:  # fmt: skip
    check_input(x, format)
    like = Scaled.empty_like(x, format, swizzled, symmetric)
    allocate, launch = prepare_quantizer(QuantizeArgs(like, x, None, rounding), kernel)
    has_gradient = x.requires_grad

    def call(x: Tensor, amax: None) -> Scaled:
        x = x.detach() if has_gradient else x
        launch(new_tuple(QuantizeArgs, (result := allocate(x), x, amax, rounding)))
        return result

    return call


def prepare_quantizer(
    like: QuantizeArgs, kernel: KernelOption = None
) -> tuple[Callable[[Tensor], Scaled], Launch[QuantizeArgs]]:
    """What allocates the result for an `x`, and the launch that fills it."""
    (format, *parts, swizzled, zeros, _), x = like.result, like.x
    if not x.numel() or format.dtypes[0] in FLOATS:  # torch's own conversion is all that it takes
        return lambda x: quantized(x, format, swizzled, None, zeros is None), do_nothing
    matrix = as_matrix(x, x.numel() // x.shape[-1], align=False)
    if matrix is not None and matrix.stride(1) == 1:
        launch = launch_like(like, kernel)
    else:
        on_copy = launch_like(like._replace(x=x.new_empty(x.shape)), kernel)

        def launch(args: QuantizeArgs) -> None:
            on_copy(args._replace(x=args.x.clone(memory_format=torch.contiguous_format)))

    data, scale, global_scale, zero_point = (
        allocator(part.shape, part.dtype, part.device) if isinstance(part, Tensor) else NoneType
        for part in (*parts, zeros)
    )
    if swizzled and cast(Tensor, like.result.scale).numel() > prod(format.scale_shape(x.shape)):
        allocate_scale = cast(Callable[[], Tensor], scale)

        def scale() -> Tensor:  # type: ignore[misc]
            as_bytes(padded := allocate_scale()).zero_()
            return padded

    return lambda x: new_tuple(
        Scaled, (format, data(), scale(), global_scale(), swizzled, zero_point(), None)
    ), launch


def _quantize(
    x: Tensor,
    name: str,
    group: int,
    swizzled: bool,
    kernel_name: str | None = None,
    config: str | None = None,
    symmetric: bool = True,
    rounding: str | None = None,
) -> list[Tensor]:
    """The data, then the scale and `Scaled.aux` if the result has them."""
    data, *scales = flat_parts(
        quantized_parts(x, name, group, swizzled, Forced(kernel_name, config), symmetric, rounding)
    )
    return [data.clone() if data.dtype == x.dtype else data, *scales]


def _fake_quantize(op: Arguments) -> list[Tensor]:
    format = find_format(op.name, op.group or None)
    return flat_parts(Scaled.empty_like(op.x, format, op.swizzled, op.symmetric))


def requantize(x: Tensor, like: Scaled) -> Scaled:
    """Quantises to the format of `like`, and to its dtypes, which a checkpoint may have chosen."""
    format, dtype, scale_dtype = like.format, like.data.dtype, cast(Tensor, like.scale).dtype
    x, symmetric = (
        x if like.order is None else x.index_select(-1, like.order),
        like.zero_point is None,
    )
    new = quantized_parts(x, format.name, format.group_size or 0, like.swizzled, None, symmetric)
    new = new._replace(order=like.order)
    if [y.dtype for y in new.tensors().values()] == [y.dtype for y in like.tensors().values()]:
        return new
    scale = new.linear_scale().float()
    if dtype != new.data.dtype:
        scale = scale * max(largest(new.data.dtype) / largest(dtype), 1)
    scale = scale if new.global_scale is None else scale * new.global_scale
    scale = (
        scale.log2().ceil().exp2().to(E8M0) if scale_dtype == E8M0 else encode(scale, scale_dtype)
    )
    divisor = scale.float().masked_fill(scale.float() == 0, torch.inf)
    data = format.encode(x / format.broadcast(divisor, x.shape), dtype, new.zero_point)
    scale = swizzle(scale.flatten(0, -2)) if like.swizzled else scale
    one = None if like.global_scale is None else torch.ones_like(like.global_scale)
    return new._replace(data=data, scale=scale, global_scale=one)


def dequantize(x: Matrix, dtype: torch.dtype) -> Tensor:
    """The same values as `Quantized.dequantize` gives, but in one pass."""
    kind, *parts = split_operand(x)
    return run_cached(prepare_dequantize, tuple(parts), kind, dtype)


def prepare_dequantize(
    data: Tensor,
    scale: RawScale,
    aux: Tensor | None,
    kind: OperandKind,
    dtype: torch.dtype,
) -> Callable[..., Tensor]:
    like, _ = restore_operand(kind, data, scale, aux)
    if isinstance(like, Tensor):
        return lambda data, *_: data.to(dtype)

    def restored(*parts: Tensor) -> Quantized:
        return cast(Quantized, restore_operand(kind, *parts)[0])

    like.parts.check()
    if like.scale is None or not data.numel():
        return lambda *parts: restored(*parts).dequantize(dtype)
    allocate, launch = allocator(like.parts.shape, dtype, data.device), lazy_launch()

    def call(*parts: Tensor) -> Tensor:
        x, out = restored(*parts), allocate()
        matrix = x.parts if out.dim() == 2 else flatten(x.parts, align=False)[0]
        launch(DequantizeArgs(out.view(matrix.shape), matrix))
        return out.mT if x.transposed else out

    return call


def values_of(x: FlatOperand, layout: str | None, name: str, dtype: torch.dtype) -> Tensor:
    """The values of a product's operand `name`, which is "a" or "b". This can be traced."""
    return x.data.to(dtype) if x.is_plain else _dequantize_op(*x, layout, name, dtype)


def _dequantize(
    data: Tensor, scale: Tensor | None, global_scale: Tensor | None, label: str,
    layout: str | None, name: str, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """K is contiguous in the result."""
    x, raw = FlatOperand(data, scale, global_scale, label).restore()
    is_stack = isinstance(x, Tensor) and raw is not None and x.dim() == raw.dim() == 3
    if is_stack and name == "b" and raw is not None and 0 < len(raw) == x.shape[0]:
        # Each expert's scale is swizzled on its own.
        experts = [read_operand(x[i], scale, layout, name) for i, scale in enumerate(raw)]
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
