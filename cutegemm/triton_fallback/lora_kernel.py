"""LoRA's thin products. Each reads its one large matrix once, and adds up in a fixed order.

A program works inside one segment of rows. `table` has a `Segment` in each row, the adapters'
own first. With a single segment it is that segment itself, so that nothing is uploaded.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.dropout import apply_words, draw_words, drawn_once
from cutegemm.triton_fallback.operand_loads import load_block
from cutegemm.triton_fallback.overlap import overlap_launches


@triton.jit
def project_down(
    s: tensor, mask: tensor, x: tensor, a: tensor, seed: tensor, table: tensor,
    k: int, width: int, x_strides: tl.tuple, PLAN: constexpr, ROWS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    overlap_launches(PLAN.overlaps)
    top, end, offset, rank, keep, factor = find_span(table, PLAN, ROWS)
    rows, ranks = top + tl.arange(0, ROWS).to(tl.int64), own_ranks(PLAN)
    sums = tl.zeros((ROWS, ranks.shape[0]), tl.float32)
    if seed is not None:
        key = tl.load(seed)
    for start in range(0, k, DEPTH):
        columns = start + tl.arange(0, DEPTH)
        values = load_block(x, x_strides, rows, end, columns, k)
        down = load_block(a, (k, 1), offset + ranks, offset + rank, columns, k)
        if seed is not None:
            places, pitch = start // 32 + tl.arange(0, DEPTH // 32), tl.cdiv(k, 32)
            words = draw_words(key, rows, places, keep)
            inside = (rows < end)[:, None] & (places < pitch)[None, :]
            tl.store(mask + rows[:, None] * pitch + places[None, :], words, inside)
            values = apply_words(values, drawn_once(words))
        sums = tl.dot(values, down.T, sums, constexpr(PLAN.precision))
    store_thin(s, factor * sums, rows, end, offset, rank, width, PLAN)


@triton.jit
def sum_over_rows(
    parts: tensor, thin_parts: tensor, wide: tensor, mask: tensor, thin: tensor, up: tensor,
    table: tensor, m: int, n: int, width: int, wide_strides: tl.tuple,
    PLAN: constexpr, SPAN: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """One span's part of `thin.T @ wide`; and with `up`, its columns' part of `wide @ up`."""
    overlap_launches(PLAN.overlaps)
    top, end, offset, rank, _, _ = find_span(table, PLAN, SPAN)
    block, ranks, width = tl.program_id(2).to(tl.int64), own_ranks(PLAN), width // 8 * 8
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    if up is not None:
        weights = load_block(up, (width, 1), columns, n, offset + ranks, offset + rank)
    sums = tl.zeros((ranks.shape[0], COLUMNS), tl.float32)
    for start in range(top, tl.minimum(top + SPAN, end), ROWS):
        rows = start + tl.arange(0, ROWS).to(tl.int64)
        values = load_block(wide, wide_strides, rows, end, columns, n)
        if mask is not None:
            places = tl.program_id(2) * (COLUMNS // 32) + tl.arange(0, COLUMNS // 32)
            pitch = tl.cdiv(n, 32)
            values = apply_words(values, load_block(mask, (pitch, 1), rows, end, places, pitch))
        factors = load_block(thin, (width, 1), rows, end, offset + ranks, offset + rank)
        sums = tl.dot(factors.T, values, sums, constexpr(PLAN.precision))
        if up is not None:
            part = tl.dot(values, weights, input_precision=constexpr(PLAN.precision))
            target = thin_parts + (block * m + rows)[:, None] * PLAN.most + ranks[None, :]
            tl.store(target, part, (rows < end)[:, None])
    lines = tl.program_id(0).to(tl.int64) * PLAN.most + ranks
    tl.store(parts + lines[:, None] * n + columns[None, :], sums, (columns < n)[None, :])


@triton.jit
def add_thin_parts(
    ds: tensor, parts: tensor, table: tensor, count: int, m: int, width: int,
    PLAN: constexpr, ROWS: constexpr,
) -> None:  # fmt: skip
    overlap_launches(PLAN.overlaps)
    top, end, offset, rank, _, factor = find_span(table, PLAN, ROWS)
    rows, ranks = top + tl.arange(0, ROWS).to(tl.int64), own_ranks(PLAN)
    places = rows[:, None] * PLAN.most + ranks[None, :]
    total = add_up(parts + places, (rows < end)[:, None], count, tl.cast(m, tl.int64) * PLAN.most)
    store_thin(ds, factor * total, rows, end, offset, rank, width, PLAN)


@triton.jit
def add_spans(
    out: tensor, parts: tensor, table: tensor, n: int,
    PLAN: constexpr, SPAN: constexpr, COLUMNS: constexpr, TRANSPOSED: constexpr,
) -> None:  # fmt: skip
    """An adapter's gradient, as `[r, n]` or `[n, r]`, after those of the adapters before it."""
    overlap_launches(PLAN.overlaps)
    is_mine = tl.arange(0, PLAN.segments) == tl.program_id(0)
    offset, rank = pick(table, 2, is_mine, PLAN), pick(table, 3, is_mine, PLAN)
    spans, offsets = count_spans(table, PLAN, SPAN), column(table, 2, PLAN)
    first = tl.sum(tl.where(offsets < offset, spans, 0)).to(tl.int64)
    count = tl.sum(tl.where(offsets == offset, spans, 0))
    ranks = own_ranks(PLAN).to(tl.int64)[:, None]
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    places = (first * PLAN.most + ranks) * n + columns
    total = add_up(parts + places, columns < n, count, tl.cast(n, tl.int64) * PLAN.most)
    places = columns * rank + ranks if TRANSPOSED else ranks * n + columns
    tl.store(out + offset.to(tl.int64) * n + places, total, (ranks < rank) & (columns < n))


@triton.jit
def add_up(first: tensor, inside: tensor, count: int, stride: tensor) -> tensor:
    total = tl.zeros(first.shape, tl.float32)
    for start in range(0, count, 8):
        for i in tl.static_range(8):  # eight loads in flight
            total += tl.load(
                first + (start + i) * stride, tl.where(start + i < count, inside, False), 0
            )
    return total


@triton.jit
def column(table: tensor, FIELD: constexpr, PLAN: constexpr) -> tensor:
    if PLAN.segments == 1:
        values = tl.zeros((1,), tl.int32) + table[FIELD]
    else:
        values = tl.load(table + 6 * tl.arange(0, PLAN.segments) + FIELD)
    return values


@triton.jit
def pick(table: tensor, FIELD: constexpr, is_mine: tensor, PLAN: constexpr) -> tensor:
    return tl.sum(tl.where(is_mine, column(table, FIELD, PLAN), 0))


@triton.jit
def count_spans(table: tensor, PLAN: constexpr, SPAN: constexpr) -> tensor:
    return tl.cdiv(column(table, 1, PLAN) - column(table, 0, PLAN), SPAN)


@triton.jit
def find_span(table: tensor, PLAN: constexpr, SPAN: constexpr) -> tl.tuple:
    """This program's segment, as if it started on this program's first row."""
    spans = count_spans(table, PLAN, SPAN)
    within = tl.program_id(0) - (tl.cumsum(spans, 0) - spans)
    is_mine = (within >= 0) & (within < spans)
    top = tl.sum(tl.where(is_mine, column(table, 0, PLAN) + within * SPAN, 0))
    # The rounding changes nothing, but shows the compiler that it can load vectors.
    offset = pick(table, 2, is_mine, PLAN) // PLAN.grain * PLAN.grain
    rank = pick(table, 3, is_mine, PLAN) // PLAN.grain * PLAN.grain
    factor = pick(table, 5, is_mine, PLAN).to(tl.float32, bitcast=True)
    return top, pick(table, 1, is_mine, PLAN), offset, rank, pick(table, 4, is_mine, PLAN), factor


@triton.jit
def own_ranks(PLAN: constexpr) -> tensor:
    return tl.program_id(1) * PLAN.ranks + tl.arange(0, PLAN.ranks)


@triton.jit
def store_thin(
    out: tensor, values: tensor, rows: tensor, end: int, offset: int, rank: int, width: int,
    PLAN: constexpr,
) -> None:  # fmt: skip
    """Into the adapter's own columns, with zeros in all the others."""
    lines, inside = out + rows[:, None] * (width // 8 * 8), (rows < end)[:, None]
    ranks = own_ranks(PLAN)[None, :]
    tl.store(lines + offset + ranks, values, inside & (ranks < rank))
    if tl.program_id(1) == 0:
        for start in range(0, width, 64):
            columns = start + tl.arange(0, 64)[None, :]
            is_other = (columns < offset) | ((columns >= offset + rank) & (columns < width))
            tl.store(lines + columns, 0, inside & is_other)
