"""Which tile of the output a program of the Triton GEMM computes."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

BAND = constexpr(8)  # rows of tiles that run together, to share `b` in L2


@triton.jit
def locate(tile: tensor, start: int, end: int, n: int, PLAN: constexpr) -> tl.tuple:
    """A tile's first row and column, then all of them, among the rows from `start` to `end`."""
    down, across = tl.maximum(tl.cdiv(end - start, PLAN.rows), 1), tl.cdiv(n, PLAN.columns)
    if PLAN.dies > 1:
        # AMD deals programs out to its dies in turn. Each die has its own L2, so it gets a
        # run of neighbouring tiles.
        die, each, extra = tile % PLAN.dies, down * across // PLAN.dies, down * across % PLAN.dies
        tile = die * each + tl.minimum(die, extra) + tile // PLAN.dies
    row, column = tl.swizzle2d(tile // across, tile % across, down, across, BAND)
    rows = start + row.to(tl.int64) * PLAN.rows + tl.arange(0, PLAN.rows)
    columns = column.to(tl.int64) * PLAN.columns + tl.arange(0, PLAN.columns)
    return start + row * PLAN.rows, column * PLAN.columns, rows, columns


@triton.jit
def find_group(offsets: tensor, count: int, m: int, n: int, PLAN: constexpr) -> tl.tuple:
    """This program's group, its tile there, and the group's rows. One more group has the rest.

    Offsets that fall, or pass M, are held back: nothing is written outside the output.
    """
    group = tl.arange(0, PLAN.groups)
    ends = running_end(tl.load(offsets + group, group < count, m), m)
    before = tl.load(offsets + group - 1, (group > 0) & (group <= count), m)
    starts = running_end(tl.where(group > 0, before, 0), m)
    tiles = tl.cdiv(ends - starts, PLAN.rows) * tl.cdiv(n, PLAN.columns)
    is_done = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_done.to(tl.int32))
    tile = tl.where(expert > count, 0, tl.program_id(0) - tl.sum(tl.where(is_done, tiles, 0)))
    start = tl.sum(tl.where(group == expert, starts, 0))
    end = tl.sum(tl.where(group == expert, ends, 0))
    return expert.to(tl.int64), tile, start, end


@triton.jit
def running_end(offsets: tensor, m: int) -> tensor:
    return tl.associative_scan(tl.minimum(tl.maximum(offsets, 0), m), 0, larger)


@triton.jit
def larger(x: tensor, y: tensor) -> tensor:
    return tl.maximum(x, y)
