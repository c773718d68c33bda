"""The quantisers, and the dequantiser.

A quantiser reads its input once, or twice where one scale needs all of it. Magnitudes are compared
as integers, which puts NaN above everything else.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.formats.descriptors import Integers
from cutegemm.triton_fallback.device import (
    dequant,
    encode,
    halve_as_fnuz,
    load_block,
    pdl_wait,
    swizzled_offset,
)
from cutegemm.triton_fallback.gemm.loads import (
    epilogue_scales,
    k_tile_scales,
    load_tile,
    tile_pointers,
)

MIN_RANGE = constexpr(Integers.MIN_RANGE)


@triton.jit(do_not_specialize=["height"])
def quantize_groups(
    x: tensor, data: tensor, scale: tensor, tensor_amax: tensor, global_scale: tensor,
    height: int, k: int, row_stride: int, scale_strides: tl.tuple,
    ROUTINE: constexpr, DTYPE: constexpr, GROUP: constexpr, GROUPS: constexpr, SWIZZLED: constexpr,
    HAS_FP8_CVT: constexpr, AS_FNUZ: constexpr, CARRY: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A program takes the next `GROUPS` groups, whichever rows they are in."""
    pdl_wait(PDL)
    across = tl.cdiv(k, GROUP)
    first = tl.program_id(0).to(tl.int64) * GROUPS
    index = (first % across).to(tl.int32) + tl.arange(0, GROUPS)
    row, group = first // across + index // across, index % across
    columns = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    in_bounds = (row < height)[:, None] & (columns < k)
    values = tl.load(x + row[:, None] * row_stride + columns, in_bounds, 0).to(tl.float32)

    if ROUTINE == "given":  # a stride of 0 repeats a scale
        offset = row * scale_strides[0] + group * scale_strides[1]
        values = tl.div_rn(values, tl.load(scale + offset, row < height, 1)[:, None].to(tl.float32))
    elif ROUTINE == "tensor":
        divisor = float_scale(tl.load(tensor_amax), DTYPE)
        tl.store(scale, divisor, first == 0)
        # Values may be far above a calibrated amax, and `divide` cannot take an overflow.
        limit = divisor * 65536.0
        values = tl.where(values > limit, limit, tl.where(values < -limit, -limit, values))
        values = divide(values, divisor)
    elif ROUTINE != "plain":
        amax = tl.max(magnitudes(values), 1)
        if ROUTINE == "float":
            stored = float_scale(amax, DTYPE)
            values = divide(values, stored[:, None])
        elif ROUTINE == "mx":
            stored = mx_scale(amax, DTYPE, CARRY)
            values *= mx_inverse(stored)[:, None]
        else:
            tensor_scale = tl.div_rn(clamped_amax(tl.load(tensor_amax)), 448.0 * 6)
            tl.store(global_scale, tensor_scale, first == 0)
            ratio = tl.div_rn(tl.div_rn(amax.to(tl.float32, bitcast=True), 6.0), tensor_scale)
            stored = encode(ratio, "float8_e4m3fn", HAS_FP8_CVT)
            divisors = dequant(stored, "float8_e4m3fn") * tensor_scale
            divisors = tl.where(divisors == 0, float("inf"), divisors)  # an underflow gives zeros
            values = divide(values, divisors[:, None])
        offset = swizzled_offset(row, group, across) if SWIZZLED else row * across + group
        tl.store(scale + offset, stored, row < height)

    codes = encode(values, DTYPE, HAS_FP8_CVT)
    if AS_FNUZ:
        codes = halve_as_fnuz(codes)
    if DTYPE == "float4_e2m1fn_x2":
        even, odd = codes.reshape(GROUPS, GROUP // 2, 2).split()
        start = (first + tl.arange(0, GROUPS))[:, None] * (GROUP // 2)  # FP4's groups are whole
        target = data + start + tl.arange(0, GROUP // 2)[None, :]
        tl.store(target, even | (odd << 4), (row < height)[:, None])
    else:
        tl.store(data + row[:, None] * k + columns, codes, in_bounds)


@triton.jit(do_not_specialize=["height"])
def quantize_blocks(
    x: tensor, data: tensor, scale: tensor, height: int, k: int, row_stride: int,
    BLOCK: constexpr, DTYPE: constexpr, HAS_FP8_CVT: constexpr, CARRY: constexpr,
) -> None:  # fmt: skip
    """A program takes one square block. Each matrix of a batch has `height` rows."""
    block, across, down = tl.program_id(0), tl.cdiv(k, BLOCK), tl.cdiv(height, BLOCK)
    within = block // across % down * BLOCK + tl.arange(0, BLOCK)[:, None]
    rows = (block // across // down).to(tl.int64) * height + within
    columns = block % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    in_bounds = (within < height) & (columns < k)
    values = tl.load(x + rows * row_stride + columns, in_bounds, 0).to(tl.float32)
    if scale.dtype.element_ty == tl.uint8:
        stored = mx_scale(tl.max(magnitudes(values)), DTYPE, CARRY)
        values *= mx_inverse(stored)
    else:
        stored = float_scale(tl.max(magnitudes(values)), DTYPE)
        values = divide(values, stored)
    tl.store(scale + block, stored)
    tl.store(data + rows * k + columns, encode(values, DTYPE, HAS_FP8_CVT), in_bounds)


@triton.jit(do_not_specialize=["height"])
def quantize_both_ways(
    x: tensor, data: tensor, scale: tensor, data_t: tensor, scale_t: tensor, valid_rows: tensor,
    height: int, padded_height: int, k: int, strides: tl.tuple, FORMAT: constexpr,
    FORMAT_T: constexpr, CARRY: constexpr, HAS_FP8_CVT: constexpr,
) -> None:  # fmt: skip
    """A program takes 128 x 128 values."""
    down, across = tl.program_id(0) // tl.cdiv(k, 128), tl.program_id(0) % tl.cdiv(k, 128)
    rows, columns = down * 128 + tl.arange(0, 128), across * 128 + tl.arange(0, 128)
    end = height if valid_rows is None else tl.minimum(tl.load(valid_rows), height)
    values = load_block(x, strides, rows, end, columns, k).to(tl.float32)
    store_block(values, data, scale, down, across, height, k, FORMAT, CARRY, HAS_FP8_CVT)
    store_block(
        values.T, data_t, scale_t, across, down, k, padded_height, FORMAT_T, CARRY, HAS_FP8_CVT
    )


@triton.jit
def store_block(
    values: tensor, data: tensor, scale: tensor, down: tensor, across: tensor, height: int, k: int,
    FORMAT: constexpr, CARRY: constexpr, HAS_FP8_CVT: constexpr,
) -> None:  # fmt: skip
    rows, columns = down.to(tl.int64) * 128 + tl.arange(0, 128), across * 128 + tl.arange(0, 128)
    if FORMAT == "fp8_block":
        divisor = float_scale(tl.max(magnitudes(values)), "float8_e4m3fn")
        tl.store(scale + down * tl.cdiv(k, 128) + across, divisor)
        values = divide(values, divisor)
    elif FORMAT == "fp8_group":
        by_row = float_scale(tl.max(magnitudes(values), 1), "float8_e4m3fn")
        tl.store(scale + rows * tl.cdiv(k, 128) + across, by_row, rows < height)
        values = divide(values, by_row[:, None])
    else:
        grouped, groups = values.reshape(128, 4, 32), (across * 4 + tl.arange(0, 4))[None, :]
        stored = mx_scale(tl.max(magnitudes(grouped), 2), "float8_e4m3fn", CARRY)
        has_group = (rows < height)[:, None] & (groups < k // 32)
        tl.store(scale + rows[:, None] * (k // 32) + groups, stored, has_group)
        values = (grouped * mx_inverse(stored)[:, :, None]).reshape(128, 128)
    codes = encode(values, "float8_e4m3fn", HAS_FP8_CVT)
    in_bounds = (rows < height)[:, None] & (columns < k)[None, :]
    tl.store(data + rows[:, None] * k + columns[None, :], codes, in_bounds)


@triton.jit
def quantize_rows(
    x: tensor, data: tensor, scale: tensor, k: int, row_stride: int,
    DTYPE: constexpr, BLOCK_K: constexpr, HAS_FP8_CVT: constexpr, AS_FNUZ: constexpr,
) -> None:  # fmt: skip
    """A program takes one row. Only the values past its first `BLOCK_K` are read twice."""
    row, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)
    source, target = x + row * row_stride + offsets, data + row * k + offsets
    values = tl.load(source, offsets < k, 0)
    amax = tl.max(magnitudes(values))
    for start in range(BLOCK_K, k, BLOCK_K):
        amax = tl.maximum(amax, tl.max(magnitudes(tl.load(source + start, start + offsets < k, 0))))
    divisor = float_scale(amax, DTYPE)
    tl.store(scale + row, divisor)
    for start in range(0, k, BLOCK_K):
        codes = encode(divide(values.to(tl.float32), divisor), DTYPE, HAS_FP8_CVT)
        tl.store(target + start, halve_as_fnuz(codes) if AS_FNUZ else codes, start + offsets < k)
        values = tl.load(source + start + BLOCK_K, start + BLOCK_K + offsets < k, 0)


@triton.jit(do_not_specialize=["height"])
def quantize_integers(
    x: tensor, data: tensor, scale: tensor, zero_point: tensor, height: int, k: int,
    row_stride: int, group: int, MIDDLE: constexpr, GROUPS: constexpr, BLOCK_K: constexpr,
) -> None:  # fmt: skip
    """A program takes the next `GROUPS` groups, and reads them twice in steps of `BLOCK_K`."""
    across = tl.cdiv(k, group)
    index = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    row, first = (index // across)[:, None], (index % across * group)[:, None]
    below, above = tl.zeros((GROUPS,), tl.int32), tl.zeros((GROUPS,), tl.int32)
    for start in range(0, group, BLOCK_K):
        columns = first + start + tl.arange(0, BLOCK_K)[None, :]
        values = tl.load(x + row * row_stride + columns, (row < height) & (columns < k), 0)
        sizes = magnitudes(values)
        below = tl.maximum(below, tl.max(tl.where(values > 0, 0, sizes), 1))
        above = tl.maximum(above, tl.max(tl.where(values < 0, 0, sizes), 1))

    if zero_point is None:
        reach = tl.maximum(below, above).to(tl.float32, bitcast=True)
        steps, offset = tl.where(above > below, -1.0, 1.0) * MIDDLE, MIDDLE
    else:
        lowest = below.to(tl.float32, bitcast=True)
        reach, steps = lowest * 0.5 + above.to(tl.float32, bitcast=True) * 0.5, MIDDLE - 0.5
    divisor = tl.div_rn(tl.where(reach < MIN_RANGE, MIN_RANGE, reach), steps)
    tl.store(scale + index, divisor, index // across < height)
    if zero_point is not None:
        offset = rounded(tl.div_rn(lowest, divisor))
        tl.store(zero_point + index, offset, index // across < height)
        offset = offset[:, None]

    for start in range(0, group, BLOCK_K):
        columns = first + start + tl.arange(0, BLOCK_K)[None, :]
        values = tl.load(x + row * row_stride + columns, (row < height) & (columns < k), 0)
        codes = rounded(tl.div_rn(values.to(tl.float32), divisor[:, None])) + offset
        codes = tl.minimum(tl.maximum(codes, 0), 2 * MIDDLE - 1)
        if MIDDLE == 8:
            even, odd = codes.reshape(GROUPS, BLOCK_K // 2, 2).split()
            pairs = (first + start) // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
            in_bounds = (row < height) & (pairs < k // 2)
            tl.store(data + row * (k // 2) + pairs, even | (odd << 4), in_bounds)
        else:
            tl.store(data + row * k + columns, codes, (row < height) & (columns < k))


@triton.jit
def rounded(x: tensor) -> tensor:
    """The nearest integer up to 256, or 0 for NaN. Adding 1.5 * 2^23 rounds ties to even."""
    shifted = tl.clamp(tl.where(x == x, x, 0.0), -256.0, 256.0) + 12582912.0
    return shifted.to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit(do_not_specialize=["height"])
def find_amax(
    x: tensor, tensor_amax: tensor, height: int, k: int, row_stride: int,
    ROWS: constexpr, BLOCK_K: constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(k, BLOCK_K)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    values = tl.load(x + rows * row_stride + columns, (rows < height) & (columns < k), 0)
    tl.atomic_max(tensor_amax, tl.max(magnitudes(values)), sem="relaxed")


@triton.jit
def divide(values: tensor, divisor: tensor) -> tensor:
    """Divides as IEEE does, at half the cost where many values share a divisor.

    Each round corrects the quotient by its exact remainder. The signs keep -0, and a divisor
    of infinity gives zeros.
    """
    inverse, finite = tl.div_rn(1.0, divisor), tl.where(divisor == float("inf"), 0.0, divisor)
    quotient = values * inverse
    for _ in tl.static_range(2):
        quotient = tl.fma(tl.fma(quotient, finite, values * -1.0), inverse * -1.0, quotient)
    return quotient


@triton.jit
def mx_inverse(code: tensor) -> tensor:
    """It is exact, as a power of two."""
    return dequant(tl.where(code == 255, 255, 254 - code), "float8_e8m0fnu")


@triton.jit
def magnitudes(values: tensor) -> tensor:
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def clamped_amax(amax: tensor) -> tensor:
    """`amax` as a float that is no less than 1e-10, which keeps the scale of zeros above zero."""
    value = amax.to(tl.float32, bitcast=True)
    return tl.where(value < 1e-10, 1e-10, value)


@triton.jit
def float_scale(amax: tensor, DTYPE: constexpr) -> tensor:
    largest: constexpr = 127.0 if DTYPE == "int8" else 57344.0 if DTYPE == "float8_e5m2" else 448.0
    return tl.div_rn(clamped_amax(amax), largest)


@triton.jit
def mx_scale(amax: tensor, DTYPE: constexpr, CARRY: constexpr) -> tensor:
    exponent = tl.minimum((tl.minimum(amax, 0x7F800000) + CARRY) >> 23, 254)
    top: constexpr = 2 if DTYPE == "float4_e2m1fn_x2" else 15 if DTYPE == "float8_e5m2" else 8
    biased = tl.maximum(exponent - top, 0)
    return tl.where(amax >= 0x7F800000, 255, biased)


@triton.jit
def dequantize(
    out: tensor, data: tensor, scale: tensor, global_scale: tensor, zero_point: tensor,
    height: int, k: int, strides: tl.tuple, X: constexpr, SPEC: constexpr,
) -> None:  # fmt: skip
    """Writes out a quantised matrix, which it reads just as the GEMM does."""
    across = tl.cdiv(k, SPEC.tile_k)
    rows = (tl.program_id(0) // across).to(tl.int64) * SPEC.tile_m + tl.arange(0, SPEC.tile_m)
    start = tl.program_id(0) % across * SPEC.tile_k
    pointers = tile_pointers(data, rows, start, strides, X, SPEC.tile_k)
    values = load_tile(pointers, scale, zero_point, rows, height, start, k, strides, X, SPEC)
    values *= k_tile_scales(scale, rows, height, start, k, strides, X, SPEC)
    values *= epilogue_scales(scale, global_scale, rows, height, strides, X)[:, None]
    columns = start + tl.arange(0, SPEC.tile_k)[None, :]
    tl.store(out + rows[:, None] * k + columns, values, (rows < height)[:, None] & (columns < k))
