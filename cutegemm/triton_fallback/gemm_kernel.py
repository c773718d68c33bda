"""The Triton GEMM. A program has one output tile, and one part of K if that is split.

Each operand comes with a `Reading`, which says how its bytes reach the dot, and its strides:
of its rows and K, then of its scale's.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.numbers import activate, decode, halve_as_fnuz, swizzled_offset

BAND = constexpr(8)  # rows of tiles that run together, to share `b` in L2


@triton.jit(do_not_specialize=["m", "steps"])
def gemm(
    out: tensor, a: tensor, b: tensor, scale_a: tensor, scale_b: tensor,
    global_a: tensor, global_b: tensor, bias: tensor, parts: tensor,
    m: int, n: int, k: int, steps: int,
    a_strides: tl.tuple, b_strides: tl.tuple, out_strides: tl.tuple, bias_stride: int,
    A: constexpr, B: constexpr, PLAN: constexpr, PRECISION: constexpr,
) -> None:  # fmt: skip
    top, side, rows, columns = locate(m, n, PLAN)
    first = tl.program_id(1) * steps * PLAN.depth
    if not PLAN.tma:
        a = point_at(a, rows, first, a_strides, A, PLAN.depth)
        b = point_at(b, columns, first, b_strides, B, PLAN.depth)

    sums = tl.zeros((rows.shape[0], columns.shape[0]), tl.dtype(PLAN.sums))
    tl.assume(steps > 0)  # with a way round the loop, ptxas waits for every wgmma
    for step in range(steps):
        start = first + step * PLAN.depth
        if PLAN.tma:
            x, y = a.load([top, start]), b.load([side, start]).T
        else:
            x = load_tile(a, scale_a, rows, m, start, k, a_strides, A, PLAN)
            y = load_tile(b, scale_b, columns, n, start, k, b_strides, B, PLAN).T
            a += tl.cast(a_strides[1], tl.int64) * (PLAN.depth // A.packing)
            b += tl.cast(b_strides[1], tl.int64) * (PLAN.depth // B.packing)
        if A.scales == "in the dot":
            down = load_scales(scale_a, rows, m, start, k, a_strides, A, PLAN.depth // A.group)
            across = load_scales(scale_b, columns, n, start, k, b_strides, B, PLAN.depth // B.group)
            sums = tl.dot_scaled(
                x, down, constexpr(A.element), y, across, constexpr(B.element), sums
            )
        elif A.scales == "on the sums" or B.scales == "on the sums":
            down = step_factors(scale_a, rows, m, start, k, a_strides, A)
            across = step_factors(scale_b, columns, n, start, k, b_strides, B)
            sums += tl.dot(x, y) * (down * across.T)
        else:
            sums = tl.dot(
                x, y, sums, PRECISION, max_num_imprecise_acc=PLAN.imprecise, out_dtype=sums.dtype
            )

    if parts is None:
        finish(
            out, sums, scale_a, scale_b, global_a, global_b, bias, rows, columns, m, n,
            a_strides, b_strides, out_strides, bias_stride, A, B, PLAN,
        )  # fmt: skip
    else:
        part = parts + (tl.program_id(1) * m + rows)[:, None] * n + columns[None, :]
        tl.store(part, sums, (rows < m)[:, None] & (columns < n)[None, :])


@triton.jit(do_not_specialize=["m", "splits"])
def add_splits(
    out: tensor, scale_a: tensor, scale_b: tensor, global_a: tensor, global_b: tensor,
    bias: tensor, parts: tensor, splits: int, m: int, n: int,
    a_strides: tl.tuple, b_strides: tl.tuple, out_strides: tl.tuple, bias_stride: int,
    A: constexpr, B: constexpr, PLAN: constexpr,
) -> None:  # fmt: skip
    """In a fixed order, so that the total has the same bits on every run."""
    _, _, rows, columns = locate(m, n, PLAN)
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    sums = tl.zeros((rows.shape[0], columns.shape[0]), parts.dtype.element_ty)
    for split in range(splits):
        sums += tl.load(parts + (split * m + rows)[:, None] * n + columns[None, :], inside, 0)
    finish(
        out, sums, scale_a, scale_b, global_a, global_b, bias, rows, columns, m, n,
        a_strides, b_strides, out_strides, bias_stride, A, B, PLAN,
    )  # fmt: skip


@triton.jit
def locate(m: int, n: int, PLAN: constexpr) -> tl.tuple:
    """This program's first row and column, then all of them."""
    tile, down, across = tl.program_id(0), tl.cdiv(m, PLAN.rows), tl.cdiv(n, PLAN.columns)
    if PLAN.dies > 1:
        # AMD deals programs out to its dies in turn. Each die has its own L2, so it gets a
        # run of neighbouring tiles.
        die, each, extra = tile % PLAN.dies, down * across // PLAN.dies, down * across % PLAN.dies
        tile = die * each + tl.minimum(die, extra) + tile // PLAN.dies
    row, column = tl.swizzle2d(tile // across, tile % across, down, across, BAND)
    rows = row.to(tl.int64) * PLAN.rows + tl.arange(0, PLAN.rows)
    columns = column.to(tl.int64) * PLAN.columns + tl.arange(0, PLAN.columns)
    return row * PLAN.rows, column * PLAN.columns, rows, columns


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
def finish(
    out: tensor, sums: tensor, scale_a: tensor, scale_b: tensor, global_a: tensor,
    global_b: tensor, bias: tensor, rows: tensor, columns: tensor, m: int, n: int,
    a_strides: tl.tuple, b_strides: tl.tuple, out_strides: tl.tuple, bias_stride: int,
    A: constexpr, B: constexpr, PLAN: constexpr,
) -> None:  # fmt: skip
    if out.dtype.element_ty != tl.int32:
        down = row_factors(scale_a, global_a, rows, m, a_strides, A)
        across = row_factors(scale_b, global_b, columns, n, b_strides, B)
        sums = sums.to(tl.float32) * (down[:, None] * across[None, :])
        if bias is not None:
            sums += tl.load(bias + columns * bias_stride, columns < n, 0).to(tl.float32)[None, :]
        sums = activate(sums, constexpr(PLAN.activation))
    target = out + rows[:, None] * out_strides[0] + columns[None, :] * out_strides[1]
    tl.store(target, sums, (rows < m)[:, None] & (columns < n)[None, :])
