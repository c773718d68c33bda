"""Brings block scales into shared memory, from wherever users hold them.

TMA would need them transposed or padded. Two warps copy them instead, a chunk of K at a
time and well ahead of the MMAs.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, Uint8, const_expr, cute

from cutegemm.core.gemm import BITS
from cutegemm.dsl import decode, ptx
from cutegemm.dsl.arguments import Extent, Source
from cutegemm.dsl.block_scales import BlockScales
from cutegemm.dsl.ring import Cursor
from cutegemm.dsl.schedule import Schedule, ceil_div, divide
from cutegemm.dsl.spec import CHUNK_WORDS, BlockScale

WRITERS = 64
LANE_ROWS = WRITERS // CHUNK_WORDS  # rows that they cover at a time


@dataclass(frozen=True)
class ScaleLoader:
    scales: BlockScales
    sources: tuple[Source, Source]
    k: Int32

    @cute.jit
    def load(self, schedule: Schedule) -> None:
        """The role of the two scale warps."""
        ring, spec = self.scales.ring, self.scales.spec
        for turn in cutlass.range(schedule.turns, unroll=1):
            origin = schedule.origin(turn)
            loader = replace(self, sources=schedule.sources(turn, self.sources))
            for step in cutlass.range(0, schedule.steps, spec.chunk_steps, unroll=1):
                chunk = self.scales.chunk(schedule, turn, step)
                ring.wait_empty(chunk)
                loader.copy_chunk(chunk, origin, schedule.first_step + step)
                ptx.hold_until_copied(ring.full(chunk))
                ring.publish(chunk)

    def copy_chunk(self, chunk: Cursor, origin: tuple[Int32, Int32], step: Int32) -> None:
        """Start the copies of the chunk that begins at a step."""
        for side, entries in enumerate(self.scales.spec.scale_entries):
            if entries:
                self.copy_side(chunk, side, origin[side], step * self.scales.spec.tile[2])

    def copy_side(self, chunk: Cursor, side: int, top: Int32, start: Int32) -> None:
        self.copy_words(chunk, side, top, start)

    @cute.jit
    def copy_words(self, chunk: Cursor, side: int, top: Int32, start: Int32) -> None:
        """Each thread takes one word of every eighth entry."""
        scales, spec, source = self.scales, self.scales.spec, self.sources[side]
        scale: Any = spec.sides[side].block_scale
        run, entries = spec.sides[side].scale_run(spec.tile[side]), spec.scale_entries[side]
        first, word = divide(cute.arch.thread_idx()[0] & (WRITERS - 1), CHUNK_WORDS)
        column = divide(start + word * spec.word_k, scale.group)[0]
        columns, rows = ceil_div(self.k, scale.group), source.extent.rows
        inside = cutlass.Boolean(False)
        if const_expr(scale.whole_words and run == 1):
            last = column + 3 if const_expr(spec.packed_scales) else column
            inside = (top + entries <= rows) & (last < columns)
            targets = self._targets(scales.address(chunk, word, side, first), entries)
            if inside:
                _copy_inside(scale, source, targets, top + first, column, columns)
        if not inside:
            copy = _copy_bytes if const_expr(spec.packed_scales) else _copy_float
            unroll = 2 if const_expr(spec.packed_scales) else 4  # more loads in flight would spill
            for entry in cutlass.range(first, entries, LANE_ROWS, unroll=unroll):
                # Past the edges the data is zero, so the last row's scale will do there.
                row, _ = divide(cutlass.min(top + entry * run, rows - 1), scale.rows)
                copy(scale, source, scales.address(chunk, word, side, entry), row, column, columns)

    def _targets(self, first: Int32, entries: int) -> list[Int32]:
        return [first + 4 * self.scales.order(entry) for entry in range(0, entries, LANE_ROWS)]


def scale_offset(
    scale: BlockScale, extent: Extent, row: Int32, column: Int32, columns: Int32
) -> Int64:
    if not scale.swizzled:
        return Int64(row) * extent.scale_row_stride + Int64(column) * extent.scale_k_stride
    block = (row >> 7) * ceil_div(columns, 4) + (column >> 2)
    within = (row & 31) * 16 + ((row >> 5) & 3) * 4 + (column & 3)
    return (Int64(block) * 512 + Int64(within)) * extent.scale_k_stride


def _copy_inside(
    scale: BlockScale, source: Source, targets: list[Int32], row: Int32, column: Int32,
    columns: Int32,
) -> None:  # fmt: skip
    """The usual case, in few instructions: each one here delays a warp that multiplies."""
    size, extent = BITS[scale.dtype] // 8, source.extent
    down = 16 * extent.scale_k_stride if scale.swizzled else extent.scale_row_stride
    for i, target in enumerate(targets):
        entry = i * LANE_ROWS
        if entry == 0 or (scale.swizzled and entry % 32 == 0):  # 32 swizzled rows have one stride
            offset = scale_offset(scale, extent, row + entry, column, columns)
            address = source.scale + size * offset
        ptx.copy_word_async(target, address)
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
