"""`rms_norm`, and the norm before a product."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core.checks import check_is_float, has_dtensor, needs_gradient, one_device
from cutegemm.core.gpu import Gpu
from cutegemm.core.norm import PostNorm, RmsNormArgs
from cutegemm.core.records import record
from cutegemm.core.torch_private import is_any_autocast_enabled
from cutegemm.core.views import operand_allocator
from cutegemm.dispatch.choice import KernelOption, Plan
from cutegemm.dispatch.launch import gpu_for, lazy_launch
from cutegemm.formats.descriptors import RAW, Format, find_format
from cutegemm.formats.operand import Operand, new_tuple
from cutegemm.formats.quantized import as_quantized
from cutegemm.ops.declaration import Op
from cutegemm.ops.quantize import check_input, operand_of
from cutegemm.reference.memory_bound import normalized, quantized
from cutegemm.stages import QuantizeInput, RmsNorm
from cutegemm.stages.quantize import swizzles_input

NormOption: TypeAlias = tuple[Tensor, float] | torch.nn.RMSNorm | RmsNorm


@record
class Normalize(NamedTuple):
    x: Tensor
    gain: Tensor
    eps: float
    offset: float = 0.0
    residual: Tensor | None = None
    format: Format = RAW  # of the result
    swizzled: bool = False
    kernel: KernelOption = None
    post_norm: tuple[PostNorm, ...] = ()  # if there is one, it writes `x` first


def rms_norm(
    x: Tensor,
    gain: Tensor,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    residual: Tensor | None = None,
    out_format: str | None = None,
    kernel: str | Plan | None = None,
) -> Tensor:
    """Computes `x / sqrt(mean(x ** 2) + eps) * (gain + offset) + residual` in FP32.

    Args:
        x: `[..., K]` in FP32, BF16 or FP16. The mean is over K.
        gain: `[K]`, in any of those dtypes.
        eps: what is added to the mean.
        offset: what is added to the gain. It is 1 in Gemma.
        residual: a tensor like `x`, which is added after the norm.
        out_format: a scaled format, to get what `quantize` would make of the result.
        kernel: a back end ("sm90", "triton"), a kernel's name or a `Plan`, to force that choice.

    Returns:
        A tensor like `x`, or a `Quantized` with `out_format`.

    Example:
        >>> cutegemm.rms_norm(torch.full((1, 4), 3.0), torch.arange(4.0), 0.0)
        tensor([[0., 1., 2., 3.]])
    """
    format = RAW if out_format is None else find_format(out_format)
    result = RMS_NORM.run(Normalize(x, gain, eps, offset, residual, format, kernel=kernel))
    return result.data if out_format is None else as_quantized(result)  # type: ignore[return-value]


def norm_stage(norm: NormOption, x: object) -> RmsNorm:
    """The stage for a call's `norm`."""
    if not isinstance(x, Tensor):
        raise TypeError(f"norm needs x as a tensor, not {type(x).__name__}. Quantise after it.")
    if isinstance(norm, torch.nn.RMSNorm) and len(norm.normalized_shape) == 1:
        gain = x.new_ones(norm.normalized_shape) if norm.weight is None else norm.weight
        return RmsNorm(gain, torch.finfo(torch.float32).eps if norm.eps is None else norm.eps)
    if not (isinstance(norm, tuple | list) and len(norm) in (2, 3)):
        raise TypeError("norm must be (gain, eps), or a torch.nn.RMSNorm over one dimension.")
    return RmsNorm(*norm)


def normalized_input(
    x: Tensor,
    norm: RmsNorm,
    format: Format | None,
    b: Operand,
    post_norm: tuple[PostNorm, ...] = (),
) -> Operand:
    """A product's `a`. One kernel also quantises it, where the format is that of `early_format`."""
    if format is None or needs_gradient(x, norm.gain):
        format = RAW
    swizzled = format.microscaled and swizzles_input(format, b, gpu_for(x.device))
    op = POST_NORM_AND_RMS_NORM if post_norm else RMS_NORM
    return op.run(new_tuple(Normalize, (x, *norm, None, format, swizzled, None, post_norm)))


def early_format(x: Tensor, b: Operand, activations: str | None) -> Format | None:
    """The format that a layer would give its input, if the kernel before it may do that instead."""
    if not b.is_quantized or b.order is not None or b.input_amax is not None:
        return None
    if is_compiling() or is_any_autocast_enabled() or x.dim() < 2:
        return None
    return _format_by_row(b.format, b.scale_dtype, b.input_format, activations, gpu_for(x.device))


@cache
def _format_by_row(
    stored: Format,
    scales: torch.dtype | None,
    declared: str | None,
    activations: str | None,
    gpu: Gpu,
) -> Format | None:
    data = torch.empty(0, device="meta")
    weight = Operand(stored, data, input_format=declared, dtypes=(stored.dtypes[0], scales))
    format = QuantizeInput(activations).format_for(weight, gpu)
    return format if format and format.rows == 1 and not format.needs_tensor_amax else None


def _check(inputs: Normalize) -> None:
    x, residual = check_is_float("x", inputs.x), inputs.residual
    if not x.dim():
        raise ValueError("x has no dimensions, but must be [..., K].")
    RmsNorm(*inputs[1:4]).check(x.shape[-1])
    if residual is not None:
        if (check_is_float("residual", residual).shape, residual.dtype) != (x.shape, x.dtype):
            raise ValueError(
                f"residual is {residual.dtype} {list(residual.shape)}, but must be like x, which "
                f"is {x.dtype} {list(x.shape)}."
            )
    one_device(x=x, gain=inputs.gain, residual=residual)
    if (format := inputs.format) is not RAW:
        check_input(x, format)
        if not format.scale_dtypes:
            raise ValueError(f"out_format={format.name!r} has no scale. Name a scaled format.")
        if needs_gradient(x, inputs.gain, residual):
            raise ValueError(
                "out_format cannot be used with gradients. Use torch.no_grad(), or leave it out."
            )


def _fake(inputs: Normalize) -> Operand:
    if inputs.format is RAW:
        return Operand(RAW, inputs.x.new_empty(inputs.x.shape))
    return Operand.empty_like(inputs.x, inputs.format, inputs.swizzled)


def _prepare(like: Normalize) -> Callable[[Normalize], Operand]:
    format, numbers = like.format, (float(like.eps), float(like.offset))
    if not like.x.numel():
        return _in_torch if format is RAW else lambda x: quantized(x.x, format, x.swizzled)
    allocate, launch = operand_allocator(_fake(like), like.x.device), lazy_launch(like.kernel)
    copies = not all(x is None or x.is_contiguous() for x in (like.x, like.gain, like.residual))

    def call(inputs: Normalize) -> Operand:
        tensors: tuple = inputs.x, inputs.gain, inputs.residual
        if copies:
            tensors = tuple(x if x is None else x.contiguous() for x in tensors)
        post_norm = inputs.post_norm[0] if inputs.post_norm else None
        launch(new_tuple(RmsNormArgs, (result := allocate(), *tensors, *numbers, post_norm)))
        return result

    return call


def _in_torch(inputs: Normalize) -> Operand:
    return Operand(RAW, normalized(inputs.x, RmsNorm(*inputs[1:4]), inputs.residual))


def _simplify(op: Op, inputs: Normalize, is_direct: bool) -> Callable[[Normalize], Operand] | None:
    """The kernels have no backward, so autograd goes through the reference."""
    tensors = inputs.x, inputs.gain, inputs.residual
    steps_aside = needs_gradient(*tensors) or has_dtensor(*tensors)
    return _in_torch if steps_aside and inputs.format is RAW else None


def _unpack(inputs: Normalize, tensors: list[Tensor]) -> Operand:
    if inputs.format is RAW:
        return Operand(RAW, tensors[0])
    return operand_of(tensors, inputs.format, inputs.swizzled)


RMS_NORM = Op(
    "rms_norm", Normalize, _prepare, _fake, check=_check, simplify=_simplify, unpack=_unpack
)
# Only a fused layer calls it, with contiguous tensors that need no gradient.
POST_NORM_AND_RMS_NORM = replace(RMS_NORM, name="post_norm_and_rms_norm", writes=("x",))
