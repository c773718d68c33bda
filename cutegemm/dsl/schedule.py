"""Which output tiles, and which part of K, each CTA of a persistent grid works on."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Uint32, cute

from cutegemm.dsl.spec import Spec


def divide(x: Any, y: Any) -> tuple[Int32, Int32]:
    """Quotient and remainder of non-negative numbers, which is cheaper unsigned."""
    quotient = Int32(Uint32(x) // Uint32(y))
    return quotient, x - quotient * y


def ceil_div(x: Any, y: Any) -> Int32:
    return divide(x + (y - 1), y)[0]


@dataclass(frozen=True)
class Schedule:
    """The grid's x holds groups of CTAs that share loads; its y holds the splits of K.

    A group takes every `stride`-th block of tiles. Blocks are numbered in bands of
    rows, back and forth, so that those in flight together share their inputs in L2.
    """

    tile: tuple[int, int]
    group: tuple[int, int]  # CTAs along rows and columns
    place: tuple[Int32, Int32]  # of this CTA in its group
    blocks: tuple[Int32, Int32]
    band: Int32
    first: Int32
    stride: Int32
    turns: Int32  # how many tiles this CTA computes
    first_step: Int32
    steps: Int32  # how many steps along K each of them takes

    @staticmethod
    def make(spec: Spec, size: tuple[Int32, Int32, Int32], band: Int32) -> "Schedule":
        tile, group = spec.tile, spec.config.cluster
        x, split, _ = cute.arch.block_idx()
        width, splits, _ = cute.arch.grid_dim()
        first, rank = divide(x, group[0] * group[1])
        stride, _ = divide(width, group[0] * group[1])
        column, row = divide(rank, group[0])
        blocks = ceil_div(size[0], tile[0] * group[0]), ceil_div(size[1], tile[1] * group[1])
        turns = ceil_div(blocks[0] * blocks[1] - first, stride)
        each, extra = divide(ceil_div(size[2], spec.split_grain), splits)
        first_step = split * each + cutlass.min(split, extra)
        steps = each + Int32(split < extra)
        if (grain := spec.split_grain // tile[2]) > 1:
            first_step *= grain
            steps = cutlass.min(steps * grain, ceil_div(size[2], tile[2]) - first_step)
        return Schedule(
            tile[:2], group, (row, column), blocks, band, first, stride, turns, first_step, steps
        )

    def index(self, turn: Int32) -> tuple[Int32, Int32]:
        """The row and column of this CTA's `turn`-th tile, counted in tiles."""
        return self.locate(self.first + turn * self.stride, self.blocks)

    def locate(self, number: Int32, blocks: tuple[Int32, Int32]) -> tuple[Int32, Int32]:
        """This CTA's tile in the block with that number, among so many rows and columns."""
        band, within = divide(number, self.band * blocks[1])
        top = band * self.band
        column, row = divide(within, cutlass.min(self.band, blocks[0] - top))
        column = cutlass.select_((band & 1) == 1, blocks[1] - 1 - column, column)
        return (top + row) * self.group[0] + self.place[0], column * self.group[1] + self.place[1]

    def origin(self, turn: Int32) -> tuple[Int32, Int32]:
        """The same, counted in elements."""
        row, column = self.index(turn)
        return row * self.tile[0], column * self.tile[1]

    def sources(self, turn: Int32, sources: Any) -> Any:
        """Where a tile's scales and bias are."""
        return sources
