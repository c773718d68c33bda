"""From stored codes to the numbers that they mean, and back."""

import torch
from torch import Tensor

from cutegemm.formats.names import FP4, Format


def as_bytes(x: Tensor) -> Tensor:
    """One-byte floats as `uint8`, since torch lacks many copy kernels for them."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


def decode(data: Tensor, dtype: torch.dtype) -> Tensor:
    """The values of `data`. FP4 is unpacked along the last dimension."""
    if data.dtype != FP4:
        return data.to(dtype)
    pairs = data.view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    steps = (codes & 7).to(dtype)
    # The codes step by 0.5 up to 2, by 1 up to 4, then by 2.
    magnitudes = torch.maximum(steps / 2, torch.maximum(steps - 2, 2 * steps - 8))
    return torch.where(codes >= 8, -magnitudes, magnitudes)


def encode(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to the nearest value of `dtype`, ties to even, and saturate."""
    if dtype == torch.int8:
        return x.round().clamp(-127, 127).to(dtype)
    if dtype.itemsize > 1:
        return x.to(dtype)
    if dtype != FP4:
        return x.clamp(-largest(dtype), largest(dtype)).to(dtype)
    size = x.abs().nan_to_num(0.0)
    steps = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    steps = torch.where(size < 2, (2 * size).round(), steps).clamp(max=7)
    codes = steps.to(torch.uint8) | (x.signbit().to(torch.uint8) << 3)
    return (codes[..., 0::2] | (codes[..., 1::2] << 4)).view(FP4)


def largest(dtype: torch.dtype) -> float:
    return {FP4: 6.0, torch.int8: 127.0}.get(dtype) or torch.finfo(dtype).max


def spread(scale: Tensor, format: Format, shape: tuple[int, ...]) -> Tensor:
    """A linear scale, repeated so that it broadcasts over `[..., rows, K]`."""
    if format.rows > 1:
        scale = scale.repeat_interleave(format.rows, -2)[..., : shape[-2], :]
    if format.group:
        scale = scale.repeat_interleave(format.group, -1)[..., : shape[-1]]
    return scale
