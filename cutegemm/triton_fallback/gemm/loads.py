"""Loads an operand's values and scales.

Each operand comes with a `TritonOperandSpec`, which says how its bytes reach the dot, and with four
strides: those of its rows and of K, and then the same two of its scale.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.device import dequant, halve_as_fnuz, swizzled_offset


@triton.jit
def tile_pointers(
    data: tensor, rows: tensor, start: int, strides: tl.tuple, X: constexpr, TILE_K: constexpr
) -> tensor:
    if X.values == "cast":  # casting the values instead would send them through registers
        data = data.to(tl.pointer_type(tl.dtype(X.element)))
    ks = start // TILE_K * (TILE_K // X.packing) + tl.arange(0, TILE_K // X.packing)
    # Triton itself notices only multiples of 16, and would load any other pitch a value at a time.
    pitch = strides[0] // X.pitch_multiple * X.pitch_multiple
    if X.packing == 8:
        data, pitch = data.to(tl.pointer_type(tl.uint32)), pitch // 4
    return data + rows[:, None] * pitch + ks.to(tl.int64)[None, :] * strides[1]


@triton.jit
def load_tile(
    pointers: tensor, scale: tensor, zero_point: tensor, rows: tensor, height: int, start: int,
    k: int, strides: tl.tuple, X: constexpr, SPEC: constexpr, k_begin: tensor = None,
) -> tensor:  # fmt: skip
    """A tile of `[rows, tile_k]` as the dot takes it. Bytes past the edges are read as 0."""
    in_bounds = (rows < height)[:, None]
    if SPEC.ragged:
        in_bounds &= (start + X.packing * tl.arange(0, SPEC.tile_k // X.packing) < k)[None, :]
    if k_begin is not None:
        in_bounds &= (start + tl.arange(0, SPEC.tile_k) >= k_begin)[None, :]
    values = tl.load(pointers, in_bounds, 0.0)
    if X.values == "dequantized":
        offsets = X.middle
        if X.zero_point:  # the tile is inside one group
            offsets = load_scales(zero_point, rows, height, start, k, strides, X, SPEC, 1)
        if X.packing == 2:
            values = tl.interleave(values & 15, values >> 4)
        if X.packing == 8:
            values = dequant_words(values, offsets, X)
        elif X.dtype == "uint8":
            values = values.to(tl.float32) - offsets
        elif values.dtype == tl.uint8:
            values = dequant(values, constexpr(X.dtype))
        if X.scales_in == "values":
            count: constexpr = SPEC.tile_k // X.group
            scales = load_scales(scale, rows, height, start, k, strides, X, SPEC, count)
            scales = dequant(scales, constexpr(X.scale)).to(values.dtype)
            grouped = values.reshape(rows.shape[0], count, constexpr(X.group))
            values = (grouped * scales[:, :, None]).reshape(values.shape)
        values = values.to(tl.dtype(X.element))
    elif X.values == "converted":
        values = halve_as_fnuz(values).to(tl.dtype(X.element), bitcast=True)
    return values


@triton.jit
def dequant_words(words: tensor, zero_points: tensor, X: constexpr) -> tensor:
    """Each word's eight 4-bit codes as 16-bit floats. One instruction serves codes i and i + 4."""
    is_bf16: constexpr = X.element == "bf16"
    if X.dtype == "uint8":  # the code becomes the low bits of a float whose last bit is worth 1
        pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
        pairs = pairs & 0x000F000F | (0x43004300 if is_bf16 else 0x64006400)
    else:  # the sign, exponent and mantissa go to their places
        pairs = tl.join(tl.join(words << 12, words << 4), tl.join(words << 8, words))
        pairs = (pairs & 0x70007000) >> (6 if is_bf16 else 3) | pairs & 0x80008000
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).permute(0, 1, 4, 2, 3)
    values = halves.reshape(words.shape[0], 8 * words.shape[1]).to(
        tl.dtype(X.element), bitcast=True
    )
    if X.dtype == "uint8":
        return values - (tl.cast(zero_points, tl.int32) + (128 if is_bf16 else 1024)).to(
            values.dtype
        )
    else:
        return values * tl.full((), 2.0**126 if is_bf16 else 2.0**14, values.dtype)


@triton.jit
def load_scales(
    scale: tensor, rows: tensor, height: int, start: int, k: int, strides: tl.tuple, X: constexpr,
    SPEC: constexpr, COUNT: constexpr,
) -> tensor:  # fmt: skip
    """`[rows, COUNT]` block scales as they are stored, from K = `start` on.

    Rows past the edge take the last row's, because AMD's masked loads are branches.
    """
    rows = tl.minimum(rows, height - 1)
    column, columns = (
        (start // (COUNT * X.group) * COUNT + tl.arange(0, COUNT))[None, :],
        tl.cdiv(k, X.group),
    )
    if X.swizzled:
        offset = swizzled_offset(rows[:, None], column, columns) * strides[3]
    else:
        pitch = strides[2] // X.scale_pitch_multiple * X.scale_pitch_multiple
        offset = rows[:, None] // X.scale_rows * pitch + column.to(tl.int64) * strides[3]
    return tl.load(scale + offset, column < columns, 0) if SPEC.ragged else tl.load(scale + offset)


@triton.jit
def k_tile_scales(
    scale: tensor, rows: tensor, height: int, start: int, k: int, strides: tl.tuple, X: constexpr,
    SPEC: constexpr,
) -> tensor:  # fmt: skip
    """`[rows, 1]` block scales for a K tile that is inside one group."""
    scales = tl.full((1, 1), 1.0, tl.float32)
    if X.scales_in == "acc":
        scales = load_scales(scale, rows, height, start, k, strides, X, SPEC, 1)
        if scales.dtype == tl.uint8:
            scales = dequant(scales, constexpr(X.scale))
    return scales.to(tl.float32)


@triton.jit
def epilogue_scales(
    scale: tensor, global_scale: tensor, rows: tensor, height: int, strides: tl.tuple, X: constexpr
) -> tensor:
    """The product of an operand's scales that do not change along K."""
    scales = tl.full(rows.shape, 2.0 if X.is_halved else 1.0, tl.float32)
    if X.scale == "python":
        scales *= scale
    elif X.scales_in == "epilogue":
        scales *= tl.load(scale + rows * strides[2], rows < height, 0).to(tl.float32)
    if X.global_rows:
        scales *= tl.load(global_scale + rows * strides[4], rows < height, 0)
    elif global_scale is not None:
        scales *= tl.load(global_scale)
    return scales
