"""Reads an operand's values and scales.

Each operand comes with a `Reading`, which says how its bytes reach the dot, and its strides:
of its rows and K, then of its scale's.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.numbers import decode, halve_as_fnuz, swizzled_offset


@triton.jit
def point_at(
    data: tensor, rows: tensor, start: int, strides: tl.tuple, X: constexpr, DEPTH: constexpr
) -> tensor:
    if X.values == "cast":  # cast as values, they would pass through registers
        data = data.to(tl.pointer_type(tl.dtype(X.element)))
    depth = start // DEPTH * (DEPTH // X.packing) + tl.arange(0, DEPTH // X.packing)
    return data + rows[:, None] * strides[0] + depth.to(tl.int64)[None, :] * strides[1]


@triton.jit
def load_tile(
    pointers: tensor, scale: tensor, rows: tensor, height: int, start: int, k: int,
    strides: tl.tuple, X: constexpr, PLAN: constexpr,
) -> tensor:  # fmt: skip
    """`[rows, depth]` as the dot takes it, with zeros past the edges."""
    inside = (rows < height)[:, None]
    if PLAN.ragged:
        inside &= (start + X.packing * tl.arange(0, PLAN.depth // X.packing) < k)[None, :]
    values = tl.load(pointers, inside, 0.0)
    if X.values == "widened":
        if X.packing == 2:
            values = tl.interleave(values & 15, values >> 4)
        if values.dtype == tl.uint8:
            values = decode(values, constexpr(X.dtype))
        if X.scales == "on the values":
            scales = load_scales(scale, rows, height, start, k, strides, X, PLAN.depth // X.group)
            grouped = values.reshape(rows.shape[0], scales.shape[1], constexpr(X.group))
            values = (grouped * decode(scales, constexpr(X.scale))[:, :, None]).reshape(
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
        offset = rows[:, None] // X.run * strides[2] + column.to(tl.int64) * strides[3]
    return tl.load(scale + offset, (rows < height)[:, None] & (column < columns), 0)


@triton.jit
def step_factors(
    scale: tensor, rows: tensor, height: int, start: int, k: int, strides: tl.tuple, X: constexpr
) -> tensor:
    """`[rows, 1]` block scales for a step that lies inside one group."""
    factors = tl.full((1, 1), 1.0, tl.float32)
    if X.scales == "on the sums":
        factors = load_scales(scale, rows, height, start, k, strides, X, 1)
        if factors.dtype == tl.uint8:
            factors = decode(factors, constexpr(X.scale))
    return factors.to(tl.float32)


@triton.jit
def row_factors(
    scale: tensor, global_scale: tensor, rows: tensor, height: int, strides: tl.tuple, X: constexpr
) -> tensor:
    """The product of an operand's scales that do not change along K."""
    factors = tl.full(rows.shape, 2.0 if X.values == "halved" else 1.0, tl.float32)
    if X.scale == "python":
        factors *= scale
    elif X.scales == "at the end":
        factors *= tl.load(scale + rows * strides[2], rows < height, 0).to(tl.float32)
    if global_scale is not None:
        factors *= tl.load(global_scale)
    return factors


@triton.jit
def load_block(
    x: tensor, strides: tl.tuple, rows: tensor, height: int, columns: tensor, width: int
) -> tensor:
    places = rows.to(tl.int64)[:, None] * strides[0] + columns.to(tl.int64)[None, :] * strides[1]
    return tl.load(x + places, (rows < height)[:, None] & (columns < width)[None, :], 0)
