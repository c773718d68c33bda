"""The Triton GEMM. A program has one output tile, and one part of K if that is split."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.device import activate, apply_gate, halve_as_fnuz, load_block, maximum
from cutegemm.triton_fallback.gemm.loads import (
    epilogue_scales,
    k_tile_scales,
    load_scales,
    load_tile,
    tile_pointers,
)

RASTER_GROUP = constexpr(8)  # the rows of tiles that run together, to share `b` in L2


@triton.jit(do_not_specialize=["m", "k_tiles", "top_k"])
def gemm(
    out: tensor, a: tensor, b: tensor, scale_a: tensor, scale_b: tensor,
    global_a: tensor, global_b: tensor, zero_point: tensor, bias: tensor, residual: tensor,
    workspace: tensor, low_rank: tl.tuple, experts: tl.tuple, tokens: tensor, batches: tl.tuple,
    m: int, n: int, k: int, k_tiles: int, top_k: int,
    a_strides: tl.tuple, b_strides: tl.tuple, out_strides: tl.tuple, bias_stride: int,
    A: constexpr, B: constexpr, SPEC: constexpr, PRECISION: constexpr,
) -> None:  # fmt: skip
    height, k_begin = m, None  # the rows of `a`, or more than that
    if SPEC.extension != "grouped":
        tile = tl.program_id(0)
        if batches is not None:
            tiles = tl.cdiv(m, SPEC.tile_m) * tl.cdiv(n, SPEC.tile_n)
            batch, tile = (tile // tiles).to(tl.int64), tile % tiles
            stack_a, stack_b = batches  # the fields of each `Stack`
            index_a, index_b = batch // stack_a[1] % stack_a[0], batch // stack_b[1] % stack_b[0]
            a, b = a + index_a * stack_a[2], b + index_b * stack_b[2]
            if A.scales_in != "none" and A.scale != "python":
                scale_a += index_a * stack_a[3]
            if B.scales_in != "none" and B.scale != "python":
                scale_b += index_b * stack_b[3]
            if B.zero_point:
                zero_point += index_b * stack_b[3]
            if A.global_rows:
                global_a += index_a * stack_a[4]
            if B.global_rows:
                global_b += index_b * stack_b[4]
            if SPEC.extension == "ragged_k":
                k_begin, k = group_of_k(experts, batch, k, SPEC)
            out += batch * m * out_strides[0]
            if residual is not None:
                residual += batch * m * out_strides[2]
        first_m, first_n, rows, columns = tile_coord(tile, 0, m, n, SPEC)
    else:
        offsets, count, strides = experts
        if SPEC.unsorted:
            expert, tile, first_row, m = find_row(offsets, count, m, n, SPEC)
        else:
            expert, tile, first_row, m = find_group(offsets, count, m, n, SPEC)
        first_m, first_n, rows, columns = tile_coord(tile, first_row, m, n, SPEC)
        if expert >= count:  # rows with no expert are zero, and a spare program has an M of 0
            target = out + rows[:, None] * out_strides[0] + columns[None, :] * out_strides[1]
            tl.store(target, 0, (rows < m)[:, None] & (columns < n // (1 + SPEC.gated))[None, :])
            return
        b += expert * strides[0]
        if B.scales_in != "none":
            scale_b += expert * strides[1]
        if B.zero_point:
            zero_point += expert * strides[1]
        if B.global_rows:
            global_b += expert * strides[3]
        if bias is not None:
            bias += expert * strides[2]
    if SPEC.unsorted:
        a_rows = tl.where(rows < m, rows // top_k, height)
    elif tokens is not None:
        a_rows = tl.load(tokens + rows, rows < m, height).to(tl.int64)
    else:
        a_rows, height = rows, m
    first = tl.program_id(1) * k_tiles * SPEC.tile_k
    if SPEC.extension == "ragged_k":
        first = k_begin // SPEC.tile_k * SPEC.tile_k
        k_tiles = tl.maximum(tl.cdiv(k - first, SPEC.tile_k), 1)
    k = k // SPEC.k_multiple * SPEC.k_multiple  # so that Triton keeps vectors whole at the edge
    if not SPEC.tma:
        a = tile_pointers(a, a_rows, first, a_strides, A, SPEC.tile_k)
        b = tile_pointers(b, columns, first, b_strides, B, SPEC.tile_k)

    acc = tl.zeros((rows.shape[0], columns.shape[0]), tl.dtype(SPEC.acc_dtype))
    if SPEC.extension == "low_rank":
        acc = low_rank_product(low_rank, rows, columns, m, n, PRECISION)
    scale_columns = columns
    if B.scale_rows % SPEC.tile_n == 0 and not SPEC.gated:  # one scale serves the whole tile
        scale_columns = first_n + tl.zeros((1,), tl.int64)
    if SPEC.unroll > 1:  # the scales are then loaded a K tile ahead
        scales_a = k_tile_scales(scale_a, a_rows, height, first, k, a_strides, A, SPEC)
        scales_b = k_tile_scales(scale_b, scale_columns, n, first, k, b_strides, B, SPEC)
    tl.assume(k_tiles > 0)  # if the loop can be skipped, ptxas waits for every wgmma
    for k_tile in tl.range(k_tiles, loop_unroll_factor=SPEC.unroll):
        start = first + k_tile * SPEC.tile_k
        if SPEC.tma:
            x, y = a.load([first_m, start]), b.load([first_n, start]).T
        else:
            x = load_tile(a, scale_a, None, a_rows, height, start, k, a_strides, A, SPEC, k_begin)
            y = load_tile(
                b, scale_b, zero_point, columns, n, start, k, b_strides, B, SPEC, k_begin
            ).T
            a += tl.cast(a_strides[1], tl.int64) * (SPEC.tile_k // A.packing)
            b += tl.cast(b_strides[1], tl.int64) * (SPEC.tile_k // B.packing)
        if A.scales_in == "dot" or B.scales_in == "dot":
            each: constexpr = SPEC.tile_k // B.group
            of_x = None
            if A.scales_in == "dot":
                of_x = load_scales(scale_a, a_rows, height, start, k, a_strides, A, SPEC, each)
            of_y = load_scales(scale_b, columns, n, start, k, b_strides, B, SPEC, each)
            acc = tl.dot_scaled(x, of_x, constexpr(A.element), y, of_y, constexpr(B.element), acc)
        elif A.scales_in == "acc" or B.scales_in == "acc":
            if SPEC.unroll > 1:
                start = first + tl.minimum(k_tile + 1, k_tiles - 1) * SPEC.tile_k
            loaded_a = k_tile_scales(scale_a, a_rows, height, start, k, a_strides, A, SPEC)
            loaded_b = k_tile_scales(scale_b, scale_columns, n, start, k, b_strides, B, SPEC)
            if SPEC.unroll > 1:
                acc += tl.dot(x, y) * (scales_a * scales_b.T)
                scales_a, scales_b = loaded_a, loaded_b
            else:
                acc += tl.dot(x, y) * (loaded_a * loaded_b.T)
        elif A.dtype == "int8" and (x.dtype != tl.int8 or acc.dtype == tl.float32):
            acc += tl.dot(x, y).to(acc.dtype)  # one K tile's sum is exact in either dtype
        else:
            acc = tl.dot(
                x, y, acc, PRECISION, max_num_imprecise_acc=SPEC.promote_k, out_dtype=acc.dtype
            )

    if workspace is None:
        by_row = epilogue_scales(scale_a, global_a, a_rows, height, a_strides, A)
        epilogue(
            out, acc, by_row, scale_b, global_b, bias, residual,
            rows, columns, m, n, b_strides, out_strides, bias_stride, B, SPEC,
        )  # fmt: skip
    else:
        part = workspace + (tl.program_id(1) * m + rows)[:, None] * n + columns[None, :]
        tl.store(part, acc, (rows < m)[:, None] & (columns < n)[None, :])


@triton.jit(do_not_specialize=["m", "splits"])
def reduce_splits(
    out: tensor, scale_a: tensor, scale_b: tensor, global_a: tensor, global_b: tensor,
    bias: tensor, residual: tensor, workspace: tensor, splits: int, m: int, n: int,
    a_strides: tl.tuple, b_strides: tl.tuple, out_strides: tl.tuple, bias_stride: int,
    A: constexpr, B: constexpr, SPEC: constexpr,
) -> None:  # fmt: skip
    """Adds the splits in a fixed order, so that the total has the same bits on every run."""
    _, _, rows, columns = tile_coord(tl.program_id(0), 0, m, n, SPEC)
    in_bounds = (rows < m)[:, None] & (columns < n)[None, :]
    acc = tl.zeros((rows.shape[0], columns.shape[0]), workspace.dtype.element_ty)
    for split in range(splits):
        acc += tl.load(workspace + (split * m + rows)[:, None] * n + columns[None, :], in_bounds, 0)
    by_row = epilogue_scales(scale_a, global_a, rows, m, a_strides, A)
    epilogue(
        out, acc, by_row, scale_b, global_b, bias, residual,
        rows, columns, m, n, b_strides, out_strides, bias_stride, B, SPEC,
    )  # fmt: skip


@triton.jit
def low_rank_product(
    low_rank: tl.tuple, rows: tensor, columns: tensor, m: int, n: int, PRECISION: constexpr
) -> tensor:
    """LoRA's `s @ up`, under its mask. The first split of K starts its accumulators with it."""
    s, up, mask, rank, up_strides = low_rank
    acc = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in tl.range(0, tl.where(tl.program_id(1) == 0, rank, 0), 16, num_stages=1):
        ranks = start + tl.arange(0, 16)[None, :]
        x = tl.load(s + rows[:, None] * rank + ranks, (rows < m)[:, None] & (ranks < rank), 0)
        source = up + columns[:, None] * up_strides[0] + ranks.to(tl.int64) * up_strides[1]
        y = tl.load(source, (columns < n)[:, None] & (ranks < rank), 0)
        acc = tl.dot(x, y.T, acc, PRECISION)
    if mask is not None:
        in_bounds = (rows < m)[:, None] & (columns < n)[None, :]
        words = tl.load(
            mask + rows[:, None] * tl.cdiv(n, 32) + columns[None, :] // 32, in_bounds, 0
        )
        acc = tl.where((words >> (columns % 32).to(tl.int32)[None, :]) & 1 != 0, acc, 0.0)
    return acc


@triton.jit
def epilogue(
    out: tensor, acc: tensor, scales_a: tensor, scale_b: tensor, global_b: tensor, bias: tensor,
    residual: tensor, rows: tensor, columns: tensor, m: int, n: int, b_strides: tl.tuple,
    out_strides: tl.tuple, bias_stride: int, B: constexpr, SPEC: constexpr,
) -> None:  # fmt: skip
    if out.dtype.element_ty != tl.int32:
        scales_b = epilogue_scales(scale_b, global_b, columns, n, b_strides, B)
        acc = acc.to(tl.float32) * (scales_a[:, None] * scales_b[None, :])
        if bias is not None:
            acc += tl.load(bias + columns * bias_stride, columns < n, 0).to(tl.float32)[None, :]
        if SPEC.gated:
            gate, up = acc.reshape(SPEC.tile_m, SPEC.tile_n // 2, 2).split()
            acc, n = apply_gate(gate, up, constexpr(SPEC.activation)), n // 2
            columns = tl.min(columns) // (1 + SPEC.interleaved) + tl.arange(0, SPEC.tile_n // 2)
        else:
            acc = activate(acc, constexpr(SPEC.activation))
    in_bounds = (rows < m)[:, None] & (columns < n)[None, :]
    if residual is not None:
        source = residual + rows[:, None] * out_strides[2] + columns[None, :]
        acc += tl.load(source, in_bounds, 0).to(tl.float32)
    tl.store(
        out + rows[:, None] * out_strides[0] + columns[None, :] * out_strides[1], acc, in_bounds
    )


@triton.jit
def tile_coord(tile: tensor, start: int, end: int, n: int, SPEC: constexpr) -> tl.tuple:
    """A tile's first row and column, then all of them, among the rows from `start` to `end`."""
    tiles_m, tiles_n = tl.maximum(tl.cdiv(end - start, SPEC.tile_m), 1), tl.cdiv(n, SPEC.tile_n)
    if SPEC.xcds > 1:
        # AMD assigns programs to its XCDs in turn. Each XCD has its own L2, so it is given
        # neighbouring tiles.
        xcd = tile % SPEC.xcds
        each = tiles_m * tiles_n // SPEC.xcds
        extra = tiles_m * tiles_n % SPEC.xcds
        tile = xcd * each + tl.minimum(xcd, extra) + tile // SPEC.xcds
    row, column = tl.swizzle2d(tile // tiles_n, tile % tiles_n, tiles_m, tiles_n, RASTER_GROUP)
    rows = start + row.to(tl.int64) * SPEC.tile_m + tl.arange(0, SPEC.tile_m)
    columns = column.to(tl.int64) * SPEC.tile_n + tl.arange(0, SPEC.tile_n)
    if SPEC.gated and not SPEC.interleaved:  # it takes a column from each half in turn, or else N
        columns = tl.where(columns < n, columns // 2 + columns % 2 * (n // 2), n)
    return start + row * SPEC.tile_m, column * SPEC.tile_n, rows, columns


@triton.jit
def find_group(offsets: tensor, count: int, m: int, n: int, SPEC: constexpr) -> tl.tuple:
    """This program's group, its tile there, and the group's rows. One more group has the rest.

    Offsets that fall, or that pass M, are clamped, so nothing is written outside the output.
    """
    group = tl.arange(0, SPEC.groups)
    if SPEC.masked_rows:  # the rest is left as it is
        starts, counts = group * (m // count), tl.load(offsets + group, group < count, 0)
        ends = starts + tl.minimum(tl.maximum(counts, 0), m // count)
    else:
        ends = running_end(tl.load(offsets + group, group < count, m), m)
        before = tl.load(offsets + group - 1, (group > 0) & (group <= count), m)
        starts = running_end(tl.where(group > 0, before, 0), m)
    tiles = tl.cdiv(ends - starts, SPEC.tile_m) * tl.cdiv(n, SPEC.tile_n)
    is_done = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_done.to(tl.int32))
    tile = tl.where(expert > count, 0, tl.program_id(0) - tl.sum(tl.where(is_done, tiles, 0)))
    start = tl.sum(tl.where(group == expert, starts, 0))
    end = tl.sum(tl.where(group == expert, ends, 0))
    return expert.to(tl.int64), tile, start, end


@triton.jit
def group_of_k(offsets: tensor, index: tensor, k: int, SPEC: constexpr) -> tl.tuple:
    """Where a group of K begins and ends. Its offsets are clamped as in `find_group`."""
    group = tl.arange(0, SPEC.groups)
    begin = tl.minimum(tl.maximum(tl.max(tl.load(offsets + group, group < index, 0)), 0), k)
    return begin, tl.minimum(tl.maximum(tl.load(offsets + index), begin), k)


@triton.jit
def find_row(ids: tensor, count: int, m: int, n: int, SPEC: constexpr) -> tl.tuple:
    """The same, where each row is a group."""
    row, tile = (
        tl.program_id(0) // tl.cdiv(n, SPEC.tile_n),
        tl.program_id(0) % tl.cdiv(n, SPEC.tile_n),
    )
    expert = tl.load(ids + row, row < m, -1).to(tl.int64)
    return tl.where(expert < 0, count, expert), tile, row, tl.where(row < m, row + 1, 0)


@triton.jit
def running_end(offsets: tensor, m: int) -> tensor:
    return tl.associative_scan(tl.minimum(tl.maximum(offsets, 0), m), 0, maximum)


@triton.jit(do_not_specialize=["height"])
def copy(
    out: tensor, x: tensor, height: int, width: int, pitch: int, matrix_stride: int,
    strides: tl.tuple, TILE: constexpr, AS_FNUZ: constexpr,
) -> None:  # fmt: skip
    """It works in square tiles, so that both sides of a transposing copy are coalesced."""
    down, across, tile = tl.cdiv(height, TILE), tl.cdiv(pitch, TILE), tl.program_id(0)
    matrix = (tile // (down * across)).to(tl.int64)
    rows = tile // across % down * TILE + tl.arange(0, TILE)
    columns = tile % across * TILE + tl.arange(0, TILE)
    values = load_block(x + matrix * matrix_stride, strides, rows, height, columns, width)
    if AS_FNUZ:
        values = halve_as_fnuz(values)
    target = out + (matrix * height + rows)[:, None] * pitch + columns[None, :]
    tl.store(target, values, (rows < height)[:, None] & (columns < pitch)[None, :])
