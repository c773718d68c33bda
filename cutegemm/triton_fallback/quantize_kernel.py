"""Quantisers that read their input once, or twice where one scale needs all of it.

Magnitudes are compared as integers, which puts NaN above all else.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.numbers import decode, encode, swizzled_offset
from cutegemm.triton_fallback.overlap import overlap_launches


@triton.jit(do_not_specialize=["height"])
def quantize_groups(
    x: tensor, data: tensor, scale: tensor, overall: tensor, global_scale: tensor,
    height: int, k: int, row_stride: int,
    KIND: constexpr, DTYPE: constexpr, GROUP: constexpr, GROUPS: constexpr, SWIZZLED: constexpr,
    CONVERTS_FP8: constexpr, OVERLAPS: constexpr,
) -> None:  # fmt: skip
    """A program takes the next `GROUPS` groups, whichever rows they are in."""
    overlap_launches(OVERLAPS)
    across = tl.cdiv(k, GROUP)
    first = tl.program_id(0).to(tl.int64) * GROUPS
    number = (first % across).to(tl.int32) + tl.arange(0, GROUPS)
    row, group = first // across + number // across, number % across
    columns = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside = (row < height)[:, None] & (columns < k)
    values = tl.load(x + row[:, None] * row_stride + columns, inside, 0).to(tl.float32)

    if KIND == "tensor":
        divisor = float_scale(tl.load(overall), DTYPE)
        tl.store(scale, divisor, first == 0)
        values = divide(values, divisor)
    elif KIND != "plain":
        amax = tl.max(magnitudes(values), 1)
        if KIND == "group":
            stored = float_scale(amax, DTYPE)
            values = divide(values, stored[:, None])
        elif KIND == "mx":
            stored = mx_scale(amax, DTYPE)
            inverse = tl.where(stored == 255, 255, 254 - stored)  # exact, as a power of two
            values *= decode(inverse, "float8_e8m0fnu")[:, None]
        else:
            whole = tl.div_rn(at_least_smallest(tl.load(overall)), 448.0 * 6)
            tl.store(global_scale, whole, first == 0)
            ratio = tl.div_rn(tl.div_rn(amax.to(tl.float32, bitcast=True), 6.0), whole)
            stored = encode(ratio, "float8_e4m3fn", CONVERTS_FP8)
            divisors = decode(stored, "float8_e4m3fn") * whole
            divisors = tl.where(divisors == 0, float("inf"), divisors)  # an underflow gives zeros
            values = divide(values, divisors[:, None])
        place = swizzled_offset(row, group, across) if SWIZZLED else row * across + group
        tl.store(scale + place, stored, row < height)

    codes = encode(values, DTYPE, CONVERTS_FP8)
    if DTYPE == "float4_e2m1fn_x2":
        even, odd = codes.reshape(GROUPS, GROUP // 2, 2).split()
        start = (first + tl.arange(0, GROUPS))[:, None] * (GROUP // 2)  # FP4's groups are whole
        target = data + start + tl.arange(0, GROUP // 2)[None, :]
        tl.store(target, even | (odd << 4), (row < height)[:, None])
    else:
        tl.store(data + row[:, None] * k + columns, codes, inside)


@triton.jit(do_not_specialize=["height"])
def quantize_blocks(
    x: tensor, data: tensor, scale: tensor, height: int, k: int, row_stride: int,
    SIDE: constexpr, CONVERTS_FP8: constexpr,
) -> None:  # fmt: skip
    """A program takes one square block. Each matrix of a batch has `height` rows."""
    block, across, down = tl.program_id(0), tl.cdiv(k, SIDE), tl.cdiv(height, SIDE)
    within = block // across % down * SIDE + tl.arange(0, SIDE)[:, None]
    rows = (block // across // down).to(tl.int64) * height + within
    columns = block % across * SIDE + tl.arange(0, SIDE)[None, :]
    inside = (within < height) & (columns < k)
    values = tl.load(x + rows * row_stride + columns, inside, 0).to(tl.float32)
    divisor = float_scale(tl.max(magnitudes(values)), "float8_e4m3fn")
    tl.store(scale + block, divisor)
    codes = encode(divide(values, divisor), "float8_e4m3fn", CONVERTS_FP8)
    tl.store(data + rows * k + columns, codes, inside)


@triton.jit
def quantize_rows(
    x: tensor, data: tensor, scale: tensor, k: int, row_stride: int,
    DTYPE: constexpr, RUN: constexpr, CONVERTS_FP8: constexpr,
) -> None:  # fmt: skip
    """A program takes one row. Only what lies past its first `RUN` values is read twice."""
    row, run = tl.program_id(0).to(tl.int64), tl.arange(0, RUN)
    source, target = x + row * row_stride + run, data + row * k + run
    values = tl.load(source, run < k, 0)
    amax = tl.max(magnitudes(values))
    for start in range(RUN, k, RUN):
        amax = tl.maximum(amax, tl.max(magnitudes(tl.load(source + start, start + run < k, 0))))
    divisor = float_scale(amax, DTYPE)
    tl.store(scale + row, divisor)
    for start in range(0, k, RUN):
        codes = encode(divide(values.to(tl.float32), divisor), DTYPE, CONVERTS_FP8)
        tl.store(target + start, codes, start + run < k)
        values = tl.load(source + start + RUN, start + RUN + run < k, 0)


@triton.jit(do_not_specialize=["height"])
def find_maximum(
    x: tensor, overall: tensor, height: int, k: int, row_stride: int,
    ROWS: constexpr, RUN: constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(k, RUN)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * RUN + tl.arange(0, RUN)[None, :]
    values = tl.load(x + rows * row_stride + columns, (rows < height) & (columns < k), 0)
    tl.atomic_max(overall, tl.max(magnitudes(values)), sem="relaxed")


@triton.jit
def divide(values: tensor, divisor: tensor) -> tensor:
    """As IEEE division rounds, at half its cost where many values share a divisor.

    Each round corrects the quotient by its exact remainder. The signs keep -0, and a divisor
    of infinity gives zeros.
    """
    inverse, finite = tl.div_rn(1.0, divisor), tl.where(divisor == float("inf"), 0.0, divisor)
    quotient = values * inverse
    for _ in tl.static_range(2):
        quotient = tl.fma(tl.fma(quotient, finite, values * -1.0), inverse * -1.0, quotient)
    return quotient


@triton.jit
def magnitudes(values: tensor) -> tensor:
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def at_least_smallest(amax: tensor) -> tensor:
    """As a float that is no less than 1e-10, which keeps the scale of zeros above zero."""
    value = amax.to(tl.float32, bitcast=True)
    return tl.where(value < 1e-10, 1e-10, value)


@triton.jit
def float_scale(amax: tensor, DTYPE: constexpr) -> tensor:
    return tl.div_rn(at_least_smallest(amax), 127.0 if DTYPE == "int8" else 448.0)


@triton.jit
def mx_scale(amax: tensor, DTYPE: constexpr) -> tensor:
    exponent = amax >> 23
    biased = tl.maximum(exponent - (2 if DTYPE == "float4_e2m1fn_x2" else 8), 0)
    return tl.where(exponent == 255, 255, biased)
