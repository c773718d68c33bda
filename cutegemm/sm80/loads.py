"""`cp.async` loads of an operand's tiles, 16 bytes at a time, by every thread of the CTA.

Rows past the edge may keep stale bytes, which reach only outputs that are never stored.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
from cutlass import Int32, Int64, const_expr, cute

from cutegemm.dsl import ptx
from cutegemm.dsl.arguments import Source
from cutegemm.dsl.scale_loads import WRITERS, ScaleLoader
from cutegemm.dsl.schedule import Schedule, divide
from cutegemm.dsl.tile import Tile


@dataclass(frozen=True)
class Loader:
    """A thread copies the same piece of one line in every `stride`."""

    tile: Tile
    threads: int
    base: Int32  # the shared address of the stages
    source: Source
    top: Int32  # the tile's first row
    k: Int32

    @property
    def stride(self) -> int:
        stride = 16 * self.threads // self.tile.line_bytes
        assert stride % 8 == 0  # so that the swizzle is the same for all of a thread's lines
        assert self.tile.lines % stride == 0
        return stride

    def is_whole(self, step: Int32) -> Any:
        """Whether each piece of a stage is either all wanted, or not needed at all."""
        tile, rows = self.tile, self.source.extent.rows
        inside = (step + 1) * tile.depth <= self.k // tile.side.packing
        if tile.side.k_major:
            return inside
        return inside & ((self.top + tile.rows <= rows) | (rows & 7 == 0))

    def copies(self, step: Int32, slot: Int32, wanted: Any) -> list[Callable[[], None]]:
        """The copies of a whole stage, in few instructions, to be spread among the MMAs."""
        target, address, lines, size = self._first(step, slot)
        if not self.tile.side.k_major:
            wanted &= size > 0
        lines = cutlass.select_(wanted, lines, Int32(0))
        return [
            partial(ptx.copy_line_async, *self._below(target, address, down), None, down < lines)
            for down in range(0, self.tile.lines, self.stride)
        ]

    @cute.jit
    def copy_ragged(self, step: Int32, slot: Int32) -> None:
        """Copy any stage. What lies past an edge becomes zero."""
        target, address, lines, size = self._first(step, slot)
        for down in cutlass.range(0, self.tile.lines, self.stride, unroll=1):
            valid = cutlass.select_(down < lines, size, Int32(0))
            ptx.copy_line_async(*self._below(target, address, down), valid)

    def _first(self, step: Int32, slot: Int32) -> tuple[Int32, Int64, Int32, Int32]:
        """This thread's first piece: its two addresses, the lines from it on, and its bytes."""
        tile, extent, each = self.tile, self.source.extent, 16 // self.tile.size
        line, piece = divide(cute.arch.thread_idx()[0], tile.line_bytes // 16)
        order = 1 if tile.side.k_major else -1  # along the lines, then across them
        start = (step * tile.depth, self.top)[::order]
        end = (self.k // tile.side.packing, extent.rows)[::order]
        along, across = start[0] + piece * each, start[1] + line
        address = self.source.data + (Int64(across) * extent.pitch + Int64(along)) * tile.size
        size = cutlass.max(cutlass.min(end[0] - along, each), 0) * tile.size
        target = self.base + slot * tile.bytes + tile.offset(line, 16 * piece)
        return target, address, end[1] - across, size

    def _below(self, target: Int32, address: Int64, down: Any) -> tuple[Int32, Int64]:
        pitch = self.source.extent.pitch * self.tile.size
        return target + down * self.tile.strip_width, address + Int64(down) * pitch


@dataclass(frozen=True)
class Loads:
    schedule: Schedule
    origin: tuple[Int32, Int32]
    left: Loader
    right: Loader
    scales: ScaleLoader

    def start(self, step: Int32, slot: Int32) -> list[Callable[[], None]]:
        """Start a step's rare copies, and give the usual ones for the caller to start."""
        wanted, at = step < self.schedule.steps, self.schedule.first_step + step
        whole = self.left.is_whole(at) & self.right.is_whole(at)
        self._start_rare(step, slot, wanted, whole)
        return [
            c for side in (self.left, self.right) for c in side.copies(at, slot, wanted & whole)
        ]

    @cute.jit
    def _start_rare(self, step: Int32, slot: Int32, wanted: Any, whole: Any) -> None:
        at, spec = self.schedule.first_step + step, self.scales.scales.spec
        if wanted & (not whole):
            self.left.copy_ragged(at, slot)
            self.right.copy_ragged(at, slot)
        if const_expr(spec.scale_bytes):
            is_writer = cute.arch.thread_idx()[0] < WRITERS
            if wanted & is_writer & (step % spec.chunk_steps == 0):
                chunk = self.scales.scales.chunk(self.schedule, Int32(0), step)
                self.scales.copy_chunk(chunk, self.origin, at)
