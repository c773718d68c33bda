"""Brings scales that change along K into shared memory, from wherever users hold them.

TMA would need them transposed or padded. Two spare warps copy them instead, a chunk
of K at a time and well ahead of the MMAs. A word in shared memory is one FP32 scale,
or, where `packed`, four one-byte scales.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, Uint8, const_expr, cute

from cutegemm.dispatch.problem import BITS
from cutegemm.dsl import decode, ptx
from cutegemm.dsl.arguments import Extent, Source
from cutegemm.dsl.ring import Cursor, Ring
from cutegemm.dsl.schedule import Schedule, ceil_div, divide
from cutegemm.dsl.spec import CHUNK_WORDS, BlockScale, Side, scale_line

WRITERS = 64
LANE_ROWS = WRITERS // CHUNK_WORDS  # rows that they cover at a time


@dataclass(frozen=True)
class BlockScales:
    ring: Ring
    base: Int32  # the shared address of [slot][word][left entries, then right entries]
    sides: tuple[Side, Side]
    tile: tuple[int, int, int]
    word_k: int  # how many values of K one word covers
    packed: bool

    @property
    def chunk_steps(self) -> int:
        return CHUNK_WORDS * self.word_k // self.tile[2]

    def entries(self, side: int) -> int:
        return self.sides[side].scale_entries(self.tile[side])

    def address(self, chunk: Cursor, word: Any, side: int, entry: Any) -> Int32:
        start, pitch = scale_line(self.entries(0), self.entries(1))
        line = chunk.slot * CHUNK_WORDS + word
        return self.base + 4 * (line * pitch + side * start + entry)

    def packed_word(self, chunk: Cursor, step: Int32, k: int, row: Int32) -> tuple[Int32, int]:
        """A word of a left row's scales, and which of its bytes is the one for a step's `k`."""
        group = self.word_k // 4
        each_step = self.tile[2] // group
        first, skip = divide(step * each_step, 4)
        word, index = divmod(k // group, 4)
        four = ptx.shared_values(self.address(chunk, first + word, 0, row), Int32)[0]
        return four >> 8 * skip if each_step < 4 else four, index

    def chunk(self, schedule: Schedule, turn: Int32, step: Int32) -> Cursor:
        """The chunk that holds a step's scales."""
        earlier = turn * ceil_div(schedule.steps, self.chunk_steps)
        return self.ring.at(earlier + divide(step, self.chunk_steps)[0])

    @cute.jit
    def load(self, schedule: Schedule, sources: tuple[Source, Source], k: Int32) -> None:
        """The role of the two scale warps."""
        entry, word = divide(cute.arch.thread_idx()[0] & (WRITERS - 1), CHUNK_WORDS)
        for turn in cutlass.range(schedule.turns, unroll=1):
            origin = schedule.origin(turn)
            for step in cutlass.range(0, schedule.steps, self.chunk_steps, unroll=1):
                chunk = self.chunk(schedule, turn, step)
                start = (schedule.first_step + step) * self.tile[2] + word * self.word_k
                self.ring.wait_empty(chunk)
                for side in cutlass.range_constexpr(2):
                    if const_expr(self.entries(side) > 0):
                        target = self.address(chunk, word, side, 0)
                        self._copy(side, sources[side], target, origin[side], entry, start, k)
                ptx.hold_until_copied(self.ring.full(chunk))
                self.ring.publish(chunk)

    @cute.jit
    def _copy(
        self, side: int, source: Source, target: Int32, top: Int32, first: Int32,
        start: Int32, k: Int32,
    ) -> None:  # fmt: skip
        """This thread's word for every eighth entry, from the `first`."""
        scale: Any = self.sides[side].block_scale
        run, entries = self.sides[side].scale_run(self.tile[side]), self.entries(side)
        column, columns = divide(start, scale.group)[0], ceil_div(k, scale.group)
        rows, inside = source.extent.rows, cutlass.Boolean(False)
        if const_expr(scale.whole_words and run == 1):
            last = column + 3 if const_expr(self.packed) else column
            inside = (top + entries <= rows) & (last < columns)
            if inside:
                _copy_inside(
                    scale, source, target + 4 * first, top + first, entries, column, columns
                )
        if not inside:
            copy = _copy_bytes if const_expr(self.packed) else _copy_float
            unroll = 2 if const_expr(self.packed) else 4  # more loads in flight would spill
            for entry in cutlass.range(first, entries, LANE_ROWS, unroll=unroll):
                # Past the edges the data is zero, so the last row's scale will do there.
                row, _ = divide(cutlass.min(top + entry * run, rows - 1), scale.rows)
                copy(scale, source, target + 4 * entry, row, column, columns)


def scale_offset(
    scale: BlockScale, extent: Extent, row: Int32, column: Int32, columns: Int32
) -> Int64:
    if not scale.swizzled:
        return Int64(row) * extent.scale_row_stride + Int64(column) * extent.scale_k_stride
    block = (row >> 7) * ceil_div(columns, 4) + (column >> 2)
    within = (row & 31) * 16 + ((row >> 5) & 3) * 4 + (column & 3)
    return (Int64(block) * 512 + Int64(within)) * extent.scale_k_stride


def _copy_inside(
    scale: BlockScale, source: Source, target: Int32, row: Int32, count: int, column: Int32,
    columns: Int32,
) -> None:  # fmt: skip
    """The usual case, in few instructions: each one here delays a warp that multiplies."""
    size, extent = BITS[scale.dtype] // 8, source.extent
    down = 16 * extent.scale_k_stride if scale.swizzled else extent.scale_row_stride
    for entry in range(0, count, LANE_ROWS):
        if entry == 0 or (scale.swizzled and entry % 32 == 0):  # 32 swizzled rows have one stride
            offset = scale_offset(scale, extent, row + entry, column, columns)
            address = source.scale + size * offset
        ptx.copy_word_async(target + 4 * entry, address)
        address += size * LANE_ROWS * down


def _copy_float(
    scale: BlockScale, source: Source, target: Int32, row: Int32, column: Int32, columns: Int32
) -> None:
    offset = scale_offset(scale, source.extent, row, cutlass.min(column, columns - 1), columns)
    if scale.whole_words:
        ptx.copy_word_async(target, source.scale + 4 * offset)
        return
    value = ptx.load_global(source.scale, ptx.DTYPES[scale.dtype], offset)
    if scale.dtype == "float8_e8m0fnu":
        value = decode.e8m0_to_float(Int32(value) & 0xFF)
    ptx.shared_values(target, Float32)[0] = Float32(value)


def _copy_bytes(
    scale: BlockScale, source: Source, target: Int32, row: Int32, column: Int32, columns: Int32
) -> None:
    def offset(at: Int32) -> Int64:
        return scale_offset(scale, source.extent, row, at, columns)

    # Scales past K become zero: padding may hold NaN, which zero data would not cancel.
    if scale.whole_words:
        valid = cutlass.max(cutlass.min(columns - column, 4), 0)
        address = source.scale + offset(cutlass.min(column, (columns - 1) & -4))
        ptx.copy_word_async(target, address, valid)
        return
    word = Int32(0)
    for i in range(4):
        byte = ptx.load_global(source.scale, Uint8, offset(cutlass.min(column + i, columns - 1)))
        word |= cutlass.select_(column + i < columns, Int32(byte) & 0xFF, Int32(0)) << 8 * i
    ptx.shared_values(target, Int32)[0] = word
