"""Scales that change along K, as the warps that multiply find them in shared memory.

They come a chunk of K at a time. A word is one FP32 scale, or four MX or NVFP4 scales.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from cutlass import Float32, Int32, const_expr, cute

from cutegemm.dsl import decode, ptx
from cutegemm.dsl.ring import Cursor
from cutegemm.dsl.schedule import Schedule, ceil_div, divide
from cutegemm.dsl.slab import lane_origin, position
from cutegemm.dsl.spec import CHUNK_WORDS, Spec


class Place(NamedTuple):
    """Where the operands and scales of one step along K are."""

    stage: Cursor
    chunk: Cursor
    step: Int32  # counted from the start of that chunk


@dataclass(frozen=True)
class BlockScales:
    spec: Spec
    ring: Any  # a Ring, or Slots where a kernel has no mbarriers
    base: Int32  # the shared address of [slot][word][left entries, then right entries]

    def address(self, chunk: Cursor, word: Any, side: int, entry: Any) -> Int32:
        start, pitch = self.spec.scale_line
        line = chunk.slot * CHUNK_WORDS + word
        return self.base + 4 * (line * pitch + side * start + self.order(entry))

    def order(self, entry: Any) -> Any:
        """Where an entry lies among its side's words."""
        return entry

    def chunk(self, schedule: Schedule, turn: Int32, step: Int32) -> Cursor:
        """The chunk that holds a step's scales."""
        earlier = turn * ceil_div(schedule.steps, self.spec.chunk_steps)
        return self.ring.at(earlier + divide(step, self.spec.chunk_steps)[0])

    def place(self, schedule: Schedule, turn: Int32, step: Int32, stage: Cursor) -> Place:
        within = divide(step, self.spec.chunk_steps)[1]
        return Place(stage, self.chunk(schedule, turn, step), within)

    @cute.jit
    def enter(self, place: Place) -> None:
        """Wait for a step's scales, if there are any."""
        if const_expr(self.spec.scale_bytes):
            if place.step == 0:
                self.ring.wait_full(place.chunk)

    @cute.jit
    def leave(self, place: Place, last: Any) -> None:
        """This warp is done with a step, which may be the `last` of its tile."""
        if const_expr(self.spec.scale_bytes):
            if last | (place.step == self.spec.chunk_steps - 1):
                self.ring.release(place.chunk)

    def packed_word(self, place: Place, k: int, side: int, row: Int32) -> tuple[Int32, int]:
        """A word of a row's scales, and which of its bytes is the one for a step's `k`."""
        group = self.spec.word_k // 4
        each_step = self.spec.tile[2] // group
        first, skip = divide(place.step * each_step, 4)
        word, index = divmod(k // group, 4)
        four = ptx.shared_values(self.address(place.chunk, first + word, side, row), Int32)[0]
        return four >> 8 * skip if each_step < 4 else four, index

    def factors(self, place: Place, k: int, top: Int32, left: Any = 0) -> Callable[[int], Float32]:
        """For the slab with this corner: a function from a value's number to its scale."""
        spec, (row, column) = self.spec, lane_origin()
        runs = [side.scale_run(n) for side, n in zip(spec.sides, spec.tile, strict=False)]
        firsts = (top + row) // runs[0], left + column if runs[1] == 1 else left // runs[1]

        @cache
        def read(side: int, entry: int) -> Float32:
            if spec.sides[side].block_scale is None:
                return Float32(1.0)
            if spec.packed_scales:
                four, index = self.packed_word(place, k, side, firsts[side] + entry)
                return decode.e8m0_to_float((four >> 8 * index) & 0xFF)
            count = 2 if side == 1 and runs[1] == 1 else 1  # a lane's columns come in pairs
            return load(side, entry & -count, count)[entry % count]

        @cache
        def load(side: int, entry: int, count: int) -> Any:
            word = place.step * (spec.tile[2] // spec.word_k) + k // spec.word_k
            address = self.address(place.chunk, word, side, firsts[side])
            return ptx.shared_values(address + 4 * entry, Float32, count).load()

        @cache
        def both(down: int, across: int) -> Float32:
            return read(0, down) * read(1, across)

        return lambda i: both(position(i)[0] // runs[0], position(i)[1] // runs[1])
