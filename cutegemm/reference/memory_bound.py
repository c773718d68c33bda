"""The quantisers, bit for bit, and the sequence ops in float64."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cutegemm.core.memory_bound import (
    GATED_DELTA_CHUNK,
    Conv1dArgs,
    Conv1dBackwardArgs,
    Conv1dBackwardProblem,
    Conv1dProblem,
    CopyArgs,
    CopyProblem,
    DequantizeArgs,
    DequantizeProblem,
    GatedDeltaArgs,
    GatedDeltaProblem,
    QuantizeArgs,
    QuantizeBothWaysArgs,
    QuantizeBothWaysProblem,
    QuantizeProblem,
)
from cutegemm.core.norm import RmsNormArgs, RmsNormProblem
from cutegemm.formats.descriptors import Format
from cutegemm.formats.layouts import swizzle
from cutegemm.formats.numeric import as_bytes, ceil_div, encode, with_dtype
from cutegemm.formats.operand import Operand
from cutegemm.formats.slicing import take
from cutegemm.stages import Activation, Gate, RmsNorm

SLAB = 2**18  # the values that are quantised at once, so that the FP32 temporaries stay small


def quantize(problem: QuantizeProblem, args: QuantizeArgs) -> None:
    amax = with_dtype(args.amax, torch.float32)
    x, result, format = args.x, args.result, args.format
    if args.has_scale:
        as_bytes(result.data).copy_(as_bytes(encoded(x, result._replace(format=format))))
        return
    step = len(x)
    if x.dim() == result.data.dim() > 1 and not result.swizzled:
        step = (
            128 * ceil_div(SLAB // 128, x.shape[1])
            if x.dim() == 2
            else ceil_div(SLAB, x[0].numel())
        )
    if amax is None and step < len(x) and format.needs_tensor_amax:
        amax = torch.stack([slab.abs().max() for slab in x.split(step)]).max().float()
    for rows in (slice(start, start + step) for start in range(0, len(x), step)):
        part = result if step >= len(x) else take(result, rows)
        slab = x if part is result else x[rows]
        found = quantized(slab, format, result.swizzled, amax, problem.symmetric, args.rounding)
        for name, target in part.tensors().items():
            as_bytes(target).copy_(as_bytes(found.tensors()[name]).view(target.shape))


def quantize_both_ways(problem: QuantizeBothWaysProblem, args: QuantizeBothWaysArgs) -> None:
    x = Gate(args.gate).values(args.x, args.dy) if args.gate else args.x
    if args.valid_rows is not None:
        x = x.where(torch.arange(len(x))[:, None] < args.valid_rows, 0)
    padded = pad(x.T, (0, args.transposed.shape[1] - len(x)))
    for step in (QuantizeArgs(args.result, x), QuantizeArgs(args.transposed, padded)):
        quantize(QuantizeProblem(problem.dtype, step.result.format.name), step)


def quantized(
    x: Tensor,
    format: Format,
    swizzled: bool = False,
    tensor_amax: Tensor | None = None,
    symmetric: bool = True,
    rounding: str | None = None,
) -> Operand:
    """`tensor_amax` stands in for the largest magnitude, where one scale covers the tensor."""
    dtype, x = format.dtypes[0], x.contiguous().float()
    if not format.scale_dtypes:
        return Operand(format, encode(x, dtype))
    if format.has_zero_point:
        below, above = _amax(x.clamp(max=0), format), _amax(x.clamp(min=0), format)
        scaling = format.choose_range(below, above, symmetric)
    else:
        scaling = format.choose_scales(_amax(x, format), tensor_amax, rounding)
    scale, divisor, global_scale, zero_point = scaling
    data = format.encode(x / format.broadcast(divisor, x.shape), dtype, zero_point)
    scale = swizzle(scale[None].flatten(0, -2)) if swizzled else scale
    return Operand(format, data, scale, global_scale, swizzled, zero_point)


def encoded(x: Tensor, like: Operand) -> Tensor:
    """The data for `x` under the scales that an operand has already."""
    format = like.format
    divisor = format.broadcast(like.linear_scale().float(), x.shape)
    return format.encode(x.contiguous().float() / divisor, format.dtypes[0])


def _amax(x: Tensor, format: Format) -> Tensor:
    """The largest magnitude under each scale."""
    if x.numel() == 0:
        return x.new_zeros(format.scale_shape(x.shape))
    if not format.rows:
        return x.abs().max()
    amax = _block_maxima(x.abs(), format.group or x.shape[-1])
    return _block_maxima(amax.mT, format.rows).mT.contiguous() if format.rows > 1 else amax


def _block_maxima(x: Tensor, block: int) -> Tensor:
    padded = pad(x, (0, -x.shape[-1] % block))
    return padded.unflatten(-1, (-1, block)).amax(-1)


def rms_norm(problem: RmsNormProblem, args: RmsNormArgs) -> None:
    result, x, gain, residual, eps, offset, post_norm = args
    if post_norm:
        rms_norm(problem.bare(), args.post_norm_alone())
    y = normalized(x, RmsNorm(gain, eps, offset), residual)
    if problem.format:
        quantize(problem.quantizer(), QuantizeArgs(result, y))
    else:
        result.data.copy_(y)


def normalized(x: Tensor, norm: RmsNorm, residual: Tensor | None) -> Tensor:
    """In operations that autograd can differentiate."""
    y = norm.reference(x)
    return (y if residual is None else y + residual).to(x.dtype)


def copy(problem: CopyProblem, args: CopyArgs) -> None:
    x = args.x
    if args.as_fnuz:  # only the bytes of -0 and of NaN change
        x = x.masked_fill(x == 0x80, 0).masked_fill(x & 0x7F == 0x7F, 0x80)
    args.out.copy_(pad(x, (0, args.out.shape[2] - x.shape[2])))


def dequantize(problem: DequantizeProblem, args: DequantizeArgs) -> None:
    args.out.copy_(args.x.values(torch.promote_types(args.out.dtype, torch.float32)))


def conv1d(problem: Conv1dProblem, args: Conv1dArgs) -> None:
    y = _convolve(args.x, args.weight, args.bias)
    args.out.copy_(Activation(args.activation).reference(y) if args.activation else y)


def conv1d_backward(problem: Conv1dBackwardProblem, args: Conv1dBackwardArgs) -> None:
    dx, d_parameters = conv1d_gradients(args.dy, args.x, args.weight, args.bias, args.activation)
    args.out.copy_(dx)
    args.d_parameters.copy_(d_parameters)


def conv1d_gradients(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> tuple[Tensor, Tensor]:
    """The two outputs of `Conv1dBackwardArgs`, in operations that autograd can differentiate."""
    dy, width, length = dy.double(), weight.shape[1], x.shape[2]
    if activation == "silu":
        total = _convolve(x, weight, bias)
        dy = dy * total.sigmoid() * (1 + total * (1 - total.sigmoid()))
    padded = pad(x.double(), (width - 1, 0))
    products = [*(dy * padded[..., j : j + length] for j in range(width)), dy]
    dx = _convolve(dy.flip(2), weight, None).flip(2)
    return dx, torch.stack([each.sum((0, 2)) for each in products], 1)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    width, length = weight.shape[1], x.shape[2]
    padded, total = pad(x.double(), (width - 1, 0)), torch.zeros_like(x, dtype=torch.float64)
    for j in range(width):
        total = total + weight[:, j, None].double() * padded[..., j : j + length]
    return total if bias is None else total + bias[:, None]


def gated_delta_chunk_output(problem: GatedDeltaProblem, args: GatedDeltaArgs) -> None:
    for index, start in enumerate(range(0, args.q.shape[1], GATED_DELTA_CHUNK)):
        times = slice(start, start + GATED_DELTA_CHUNK)
        # These are [B, H, time, ...].
        q, k, v, gate = (
            x[:, times].double().transpose(1, 2) for x in (args.q, args.k, args.v, args.g)
        )
        causal = torch.ones(gate.shape[-1], gate.shape[-1], device=q.device).tril() > 0
        decay = (gate[..., None] - gate[..., None, :]).where(causal, -torch.inf).exp()
        from_state = gate.exp()[..., None] * (q @ args.h[:, index].double())
        args.out[:, times] = args.scale * (from_state + (q @ k.mT * decay) @ v).transpose(1, 2)
