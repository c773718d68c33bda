"""Loads an operand's values and scales.

Each operand comes with a `TritonOperandSpec`, which says how its bytes reach the dot, and with four
strides: those of its rows and of K, and then the same two of its scale.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.formats.descriptors import Int4
from cutegemm.triton_fallback.device import dequant, halve_as_fnuz, swizzled_offset

SYMMETRIC_ZERO_POINT = constexpr(Int4.SYMMETRIC_ZERO_POINT)


@triton.jit
def tile_pointers(
    data: tensor, rows: tensor, start: int, strides: tl.tuple, X: constexpr, TILE_K: constexpr
) -> tensor:
    if X.values == "cast":  # casting the values instead would send them through registers
        data = data.to(tl.pointer_type(tl.dtype(X.element)))
    ks = start // TILE_K * (TILE_K // X.packing) + tl.arange(0, TILE_K // X.packing)
    # Triton itself notices only multiples of 16, and would load any other pitch a value at a time.
    pitch = strides[0] // X.pitch_multiple * X.pitch_multiple
    return data + rows[:, None] * pitch + ks.to(tl.int64)[None, :] * strides[1]


@triton.jit
def load_tile(
    pointers: tensor, scale: tensor, aux: tensor, rows: tensor, height: int, start: int, k: int,
    strides: tl.tuple, X: constexpr, SPEC: constexpr,
) -> tensor:  # fmt: skip
    """A tile of `[rows, tile_k]` as the dot takes it. Bytes past the edges are read as 0."""
    in_bounds = (rows < height)[:, None]
    if SPEC.ragged:
        in_bounds &= (start + X.packing * tl.arange(0, SPEC.tile_k // X.packing) < k)[None, :]
    values = tl.load(pointers, in_bounds, 0.0)
    if X.values == "dequantized":
        if X.packing == 2:
            values = tl.interleave(values & 15, values >> 4)
        if X.zero_point:  # the tile is inside one group
            values = values.to(tl.float32) - load_scales(aux, rows, height, start, k, strides, X, 1)
        elif X.dtype == "uint8":
            values = values.to(tl.float32) - SYMMETRIC_ZERO_POINT
        elif values.dtype == tl.uint8:
            values = dequant(values, constexpr(X.dtype))
        if X.scales_in == "values":
            scales = load_scales(scale, rows, height, start, k, strides, X, SPEC.tile_k // X.group)
            grouped = values.reshape(rows.shape[0], scales.shape[1], constexpr(X.group))
            values = (grouped * dequant(scales, constexpr(X.scale))[:, :, None]).reshape(
                values.shape
            )
        values = values.to(tl.dtype(X.element))
    elif X.values == "halved":
        values = halve_as_fnuz(values).to(tl.dtype(X.element), bitcast=True)
    return values


@triton.jit
def load_scales(
    scale: tensor, rows: tensor, height: int, start: int, k: int, strides: tl.tuple, X: constexpr,
    COUNT: constexpr,
) -> tensor:  # fmt: skip
    """`[rows, COUNT]` block scales as they are stored, from K = `start` on."""
    column, columns = (start // X.group + tl.arange(0, COUNT))[None, :], tl.cdiv(k, X.group)
    if X.swizzled:
        offset = swizzled_offset(rows[:, None], column, columns) * strides[3]
    else:
        offset = rows[:, None] // X.scale_rows * strides[2] + column.to(tl.int64) * strides[3]
    return tl.load(scale + offset, (rows < height)[:, None] & (column < columns), 0)


@triton.jit
def k_tile_scales(
    scale: tensor, rows: tensor, height: int, start: int, k: int, strides: tl.tuple, X: constexpr
) -> tensor:
    """`[rows, 1]` block scales for a K tile that is inside one group."""
    scales = tl.full((1, 1), 1.0, tl.float32)
    if X.scales_in == "acc":
        scales = load_scales(scale, rows, height, start, k, strides, X, 1)
        if scales.dtype == tl.uint8:
            scales = dequant(scales, constexpr(X.scale))
    return scales.to(tl.float32)


@triton.jit
def epilogue_scales(
    scale: tensor, aux: tensor, rows: tensor, height: int, strides: tl.tuple, X: constexpr
) -> tensor:
    """The product of an operand's scales that do not change along K."""
    scales = tl.full(rows.shape, 2.0 if X.values == "halved" else 1.0, tl.float32)
    if X.scale == "python":
        scales *= scale
    elif X.scales_in == "epilogue":
        scales *= tl.load(scale + rows * strides[2], rows < height, 0).to(tl.float32)
    if aux is not None and not X.zero_point:
        scales *= tl.load(aux)
    return scales
