"""What each quantiser computes. These ops run on any device."""

import torch
from torch import Tensor

from cutegemm.formats.names import E4M3, E8M0, FP4, Format
from cutegemm.formats.scaled import Scaled
from cutegemm.formats.values import encode, largest, spread

SMALLEST_AMAX = 1e-10  # keeps the scale of an all-zero group above zero


def quantize(x: Tensor, format: Format, overall: Tensor | None = None) -> Scaled:
    """`overall` stands in for the largest magnitude, where one scale covers the whole tensor."""
    dtype, x = format.data[0], x.float()
    if not format.scales:
        return Scaled(format, encode(x, dtype))
    amax, global_scale = _amax(x, format) if overall is None or format.rows else overall, None
    if format.family == "mx":
        scale = _power_of_two(amax, dtype)
        divisor = scale.float()
    elif format.family == "nvfp4":
        if overall is None:
            overall = amax.max() if amax.numel() else amax.new_zeros(())
        global_scale = _divide(overall.clamp(min=SMALLEST_AMAX), largest(E4M3) * largest(FP4))
        scale = encode(_divide(amax, largest(FP4)) / global_scale, E4M3)
        divisor = scale.float() * global_scale
        divisor = divisor.masked_fill(divisor == 0, torch.inf)  # an underflow gives zeros
    else:
        scale = divisor = _divide(amax.clamp(min=SMALLEST_AMAX), largest(dtype))
    data = encode(x / spread(divisor, format, x.shape), dtype)
    return Scaled(format, data, scale, global_scale)


def _amax(x: Tensor, format: Format) -> Tensor:
    """The largest magnitude under each scale."""
    sizes = x.abs()
    if x.numel() == 0:
        return x.new_zeros(format.scale_shape(x.shape))
    if not format.rows:
        return sizes.max()
    sizes = _block_maxima(sizes, format.group or x.shape[-1])
    return _block_maxima(sizes.mT, format.rows).mT.contiguous() if format.rows > 1 else sizes


def _block_maxima(sizes: Tensor, block: int) -> Tensor:
    padded = torch.nn.functional.pad(sizes, (0, -sizes.shape[-1] % block))
    return padded.unflatten(-1, (-1, block)).amax(-1)


def _power_of_two(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """The OCP MX scale: 2^(floor(log2(amax)) - the data's largest exponent)."""
    exponent = (amax.view(torch.int32) >> 23) & 0xFF
    biased = (exponent - (2 if dtype == FP4 else 8)).clamp(min=0)
    return biased.masked_fill(exponent == 0xFF, 0xFF).to(torch.uint8).view(E8M0)


def _divide(x: Tensor, number: float) -> Tensor:
    # On a GPU, torch would multiply by a Python number's rounded reciprocal.
    return x / x.new_full((), number)
