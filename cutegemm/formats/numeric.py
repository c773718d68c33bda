"""The dtypes that formats are stored in, their conversions, and integer rounding."""

from functools import cache
from typing import TypeVar, cast

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
FP4 = torch.float4_e2m1fn_x2
FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
FP8 = (E4M3, torch.float8_e5m2, *FNUZ)
HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, *HALVES)

T = TypeVar("T")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def itemsize(dtype: str) -> int:
    """The bytes in one element of the torch dtype with this name."""
    return int(getattr(torch, dtype).itemsize)


def largest(dtype: torch.dtype) -> float:
    return {FP4: 6.0, torch.int8: 127.0}.get(dtype) or torch.finfo(dtype).max


def as_bytes(x: Tensor) -> Tensor:
    """Views a one-byte dtype as `uint8`, because torch lacks many kernels for narrow floats."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


def with_dtype(x: T, dtype: torch.dtype | None) -> T:
    """Views a tensor's bytes as `dtype`. Anything else is returned as it is."""
    return cast(T, x.view(dtype)) if isinstance(x, Tensor) and dtype and x.dtype != dtype else x


def is_aligned(x: Tensor, size: int) -> bool:
    return (x.storage_offset() * x.itemsize if x.is_meta else x.data_ptr()) % size == 0


def decode(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts stored elements to `dtype`. FP4 is unpacked along the last dimension."""
    if data.dtype != FP4:
        return data.to(dtype)
    codes = unpack_nibbles(data.view(torch.uint8))
    steps = (codes & 7).to(dtype)
    # The codes step by 0.5 up to 2, by 1 up to 4, then by 2.
    magnitudes = torch.maximum(steps / 2, torch.maximum(steps - 2, 2 * steps - 8))
    return torch.where(codes >= 8, -magnitudes, magnitudes)


def encode(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to the nearest value of `dtype`, with ties to even, and saturates."""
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
    return pack_nibbles(codes).view(FP4)


def without_minus_zero(x: Tensor) -> Tensor:
    """The same FP8 values. The fnuz kinds have NaN in that place."""
    return as_bytes(x).masked_fill(as_bytes(x) == 0x80, 0).view(x.dtype)


def unpack_nibbles(pairs: Tensor) -> Tensor:
    """Two bytes from each one along the last dimension, with the low nibble first."""
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def pack_nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()
