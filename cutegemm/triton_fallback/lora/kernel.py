"""LoRA's thin products. Each reads its one large matrix once, and adds up in a fixed order.

A program works inside one segment of rows. `table` has a `Segment` in each row, with the
adapters' own first. With a single segment it is that segment itself, so that nothing is uploaded.
A dropout mask has one bit for each value: column `c` is bit `c % 32` of word `c // 32`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.device import load_block, pdl_wait


@triton.jit
def project_down(
    s: tensor, mask: tensor, x: tensor, a: tensor, seed: tensor, table: tensor,
    k: int, width: int, x_strides: tl.tuple, SPEC: constexpr, TILE_M: constexpr, TILE_K: constexpr,
) -> None:  # fmt: skip
    pdl_wait(SPEC.pdl)
    first_row, end, offset, rank, keep, factor = find_span(table, SPEC, TILE_M)
    rows, ranks = first_row + tl.arange(0, TILE_M).to(tl.int64), own_ranks(SPEC)
    acc = tl.zeros((TILE_M, ranks.shape[0]), tl.float32)
    if seed is not None:
        key = tl.load(seed)
    for start in range(0, k, TILE_K):
        columns = start + tl.arange(0, TILE_K)
        values = load_block(x, x_strides, rows, end, columns, k)
        a_tile = load_block(a, (k, 1), offset + ranks, offset + rank, columns, k)
        if seed is not None:
            offsets, pitch = start // 32 + tl.arange(0, TILE_K // 32), tl.cdiv(k, 32)
            words = draw_words(key, rows, offsets, keep)
            in_bounds = (rows < end)[:, None] & (offsets < pitch)[None, :]
            tl.store(mask + rows[:, None] * pitch + offsets[None, :], words, in_bounds)
            values = apply_words(values, share_words(words))
        acc = tl.dot(values, a_tile.T, acc, constexpr(SPEC.precision))
    store_thin(s, factor * acc, rows, end, offset, rank, width, SPEC)


@triton.jit
def sum_over_rows(
    partial_accs: tensor, partial_ds: tensor, wide: tensor, mask: tensor, thin: tensor, up: tensor,
    table: tensor, m: int, n: int, width: int, wide_strides: tl.tuple,
    SPEC: constexpr, SPAN: constexpr, TILE_M: constexpr, TILE_N: constexpr,
) -> None:  # fmt: skip
    """One span's part of `thin.T @ wide`; and with `up`, its columns' part of `wide @ up`."""
    pdl_wait(SPEC.pdl)
    first_row, end, offset, rank, _, _ = find_span(table, SPEC, SPAN)
    block, ranks, width = tl.program_id(2).to(tl.int64), own_ranks(SPEC), width // 8 * 8
    columns = tl.program_id(2) * TILE_N + tl.arange(0, TILE_N)
    if up is not None:
        weights = load_block(up, (width, 1), columns, n, offset + ranks, offset + rank)
    acc = tl.zeros((ranks.shape[0], TILE_N), tl.float32)
    for start in range(first_row, tl.minimum(first_row + SPAN, end), TILE_M):
        rows = start + tl.arange(0, TILE_M).to(tl.int64)
        values = load_block(wide, wide_strides, rows, end, columns, n)
        if mask is not None:
            offsets = tl.program_id(2) * (TILE_N // 32) + tl.arange(0, TILE_N // 32)
            pitch = tl.cdiv(n, 32)
            values = apply_words(values, load_block(mask, (pitch, 1), rows, end, offsets, pitch))
        thin_tile = load_block(thin, (width, 1), rows, end, offset + ranks, offset + rank)
        acc = tl.dot(thin_tile.T, values, acc, constexpr(SPEC.precision))
        if up is not None:
            part = tl.dot(values, weights, input_precision=constexpr(SPEC.precision))
            target = partial_ds + (block * m + rows)[:, None] * SPEC.padded_rank + ranks[None, :]
            tl.store(target, part, (rows < end)[:, None])
    lines = tl.program_id(0).to(tl.int64) * SPEC.padded_rank + ranks
    tl.store(partial_accs + lines[:, None] * n + columns[None, :], acc, (columns < n)[None, :])


@triton.jit(do_not_specialize=["ds_programs"])
def reduce(
    out: tensor, ds: tensor, partial_accs: tensor, partial_ds: tensor, table: tensor,
    ds_programs: int, count: int, m: int, n: int, width: int,
    SPEC: constexpr, SPAN: constexpr, TILE: constexpr,
) -> None:  # fmt: skip
    """Adds up what `sum_over_rows` wrote. If there is a `ds`, the first programs take its rows."""
    pdl_wait(SPEC.pdl)
    index = tl.program_id(0) - ds_programs
    if index >= 0:
        reduce_spans(out, partial_accs, table, index, n, SPEC, SPAN, TILE, ds is not None)
    elif ds is not None:
        reduce_ds(ds, partial_ds, table, count, m, width, SPEC, TILE)


@triton.jit
def reduce_ds(
    ds: tensor, partial_accs: tensor, table: tensor, count: int, m: int, width: int,
    SPEC: constexpr, TILE_M: constexpr,
) -> None:  # fmt: skip
    first_row, end, offset, rank, _, factor = find_span(table, SPEC, TILE_M)
    rows, ranks = first_row + tl.arange(0, TILE_M).to(tl.int64), own_ranks(SPEC)
    offsets = rows[:, None] * SPEC.padded_rank + ranks[None, :]
    total = reduce_partials(
        partial_accs + offsets,
        (rows < end)[:, None],
        count,
        tl.cast(m, tl.int64) * SPEC.padded_rank,
    )
    store_thin(ds, factor * total, rows, end, offset, rank, width, SPEC)


@triton.jit
def reduce_spans(
    out: tensor, partial_accs: tensor, table: tensor, index: tensor, n: int,
    SPEC: constexpr, SPAN: constexpr, TILE_N: constexpr, TRANSPOSED: constexpr,
) -> None:  # fmt: skip
    """An adapter's gradient, as `[r, n]` or `[n, r]`, after those of the adapters before it."""
    across = tl.cdiv(n, TILE_N)
    is_mine = tl.arange(0, SPEC.segments) == index // across
    offset, rank = table_field(table, 2, is_mine, SPEC), table_field(table, 3, is_mine, SPEC)
    spans, offsets = count_spans(table, SPEC, SPAN), table_column(table, 2, SPEC)
    first = tl.sum(tl.where(offsets < offset, spans, 0)).to(tl.int64)
    count = tl.sum(tl.where(offsets == offset, spans, 0))
    ranks = own_ranks(SPEC).to(tl.int64)[:, None]
    columns = index % across * TILE_N + tl.arange(0, TILE_N)[None, :]
    offsets = (first * SPEC.padded_rank + ranks) * n + columns
    total = reduce_partials(
        partial_accs + offsets, columns < n, count, tl.cast(n, tl.int64) * SPEC.padded_rank
    )
    offsets = columns * rank + ranks if TRANSPOSED else ranks * n + columns
    tl.store(out + offset.to(tl.int64) * n + offsets, total, (ranks < rank) & (columns < n))


@triton.jit
def reduce_partials(first: tensor, in_bounds: tensor, count: int, stride: tensor) -> tensor:
    total = tl.zeros(first.shape, tl.float32)
    for start in range(0, count, 8):
        for i in tl.static_range(8):  # eight loads in flight
            total += tl.load(
                first + (start + i) * stride, tl.where(start + i < count, in_bounds, False), 0
            )
    return total


@triton.jit
def table_column(table: tensor, FIELD: constexpr, SPEC: constexpr) -> tensor:
    if SPEC.segments == 1:
        values = tl.zeros((1,), tl.int32) + table[FIELD]
    else:
        values = tl.load(table + 6 * tl.arange(0, SPEC.segments) + FIELD)
    return values


@triton.jit
def table_field(table: tensor, FIELD: constexpr, is_mine: tensor, SPEC: constexpr) -> tensor:
    return tl.sum(tl.where(is_mine, table_column(table, FIELD, SPEC), 0))


@triton.jit
def count_spans(table: tensor, SPEC: constexpr, SPAN: constexpr) -> tensor:
    return tl.cdiv(table_column(table, 1, SPEC) - table_column(table, 0, SPEC), SPAN)


@triton.jit
def find_span(table: tensor, SPEC: constexpr, SPAN: constexpr) -> tl.tuple:
    """This program's segment, as if it started on this program's first row."""
    spans = count_spans(table, SPEC, SPAN)
    within = tl.program_id(0) - (tl.cumsum(spans, 0) - spans)
    is_mine = (within >= 0) & (within < spans)
    first_row = tl.sum(tl.where(is_mine, table_column(table, 0, SPEC) + within * SPAN, 0))
    # The rounding changes nothing, but shows the compiler that it can load vectors.
    offset = table_field(table, 2, is_mine, SPEC) // SPEC.rank_multiple * SPEC.rank_multiple
    rank = table_field(table, 3, is_mine, SPEC) // SPEC.rank_multiple * SPEC.rank_multiple
    factor = table_field(table, 5, is_mine, SPEC).to(tl.float32, bitcast=True)
    return (
        first_row,
        table_field(table, 1, is_mine, SPEC),
        offset,
        rank,
        table_field(table, 4, is_mine, SPEC),
        factor,
    )


@triton.jit
def own_ranks(SPEC: constexpr) -> tensor:
    return tl.program_id(1) * SPEC.tile_rank + tl.arange(0, SPEC.tile_rank)


@triton.jit
def store_thin(
    out: tensor, values: tensor, rows: tensor, end: int, offset: int, rank: int, width: int,
    SPEC: constexpr,
) -> None:  # fmt: skip
    """Stores into the adapter's own columns, with zeros in all the others."""
    lines, in_bounds = out + rows[:, None] * (width // 8 * 8), (rows < end)[:, None]
    ranks = own_ranks(SPEC)[None, :]
    tl.store(lines + offset + ranks, values, in_bounds & (ranks < rank))
    if tl.program_id(1) == 0:
        for start in range(0, width, 64):
            columns = start + tl.arange(0, 64)[None, :]
            is_other = (columns < offset) | ((columns >= offset + rank) & (columns < width))
            tl.store(lines + columns, 0, in_bounds & is_other)


@triton.jit
def draw_words(seed: tensor, rows: tensor, words: tensor, keep: tensor) -> tensor:
    """Words whose bits are each set with a chance of `keep / 2^16`.

    Bit `j` of 16 random words makes one 16-bit number, so all 32 are compared with `keep` at
    once, from the lowest place up. Seven rounds of Philox are the fewest that pass BigCrush.
    """
    zeros = tl.zeros((rows.shape[0], words.shape[0]), tl.uint32)
    row, word = zeros + rows.to(tl.uint32)[:, None], zeros + words.to(tl.uint32)[None, :]
    below = zeros
    for call in tl.static_range(4):
        randoms = tl.philox(seed, word, row, zeros + call, zeros, 7)
        for i in tl.static_range(4):
            place = (0 - ((keep >> (4 * call + i)) & 1)).to(tl.uint32)
            below = (below & randoms[i]) | (place & (below | randoms[i]))
    return (below | (0 - (keep >> 16)).to(tl.uint32)).to(tl.int32)


@triton.jit
def share_words(words: tensor) -> tensor:
    """The same words. Without a gather between, every thread that uses one would draw it again."""
    return tl.gather(words, tl.zeros(words.shape, tl.int32) + tl.arange(0, words.shape[1]), 1)


@triton.jit
def apply_words(values: tensor, words: tensor) -> tensor:
    """Zeroes the values of `[rows, 32 * words]` whose bits are clear."""
    bits = words[:, :, None] & (1 << tl.arange(0, 32))[None, None, :]
    return tl.where(bits.reshape(values.shape) != 0, values, 0)
