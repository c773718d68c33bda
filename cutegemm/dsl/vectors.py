"""Brings the epilogue's row scales and bias into shared memory, as FP32."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cutegemm.dispatch.problem import PYTHON_FLOAT
from cutegemm.dsl import ptx
from cutegemm.dsl.arguments import Source
from cutegemm.dsl.ring import Ring
from cutegemm.dsl.schedule import Schedule
from cutegemm.dsl.spec import Side

WRITERS = 32


@dataclass(frozen=True)
class Vectors:
    ring: Ring
    base: Int32  # the shared address of [slot][side][factors, then biases]
    sides: tuple[Side, Side]
    tile: tuple[int, int]

    def factor_address(self, turn: Int32, side: int, row: Any) -> Int32:
        left, right = (s.vector_entries(n) for s, n in zip(self.sides, self.tile, strict=True))
        return self.base + 4 * (self.ring.at(turn).slot * (left + right) + side * left + row)

    def bias_address(self, turn: Int32, side: int, row: Any) -> Int32:
        return self.factor_address(turn, side, row + self.sides[side].has_factor * self.tile[side])

    @cute.jit
    def load(self, schedule: Schedule, sources: tuple[Source, Source]) -> None:
        """The role of one spare warp, which works while the tile is being multiplied."""
        for turn in cutlass.range(schedule.turns, unroll=1):
            origin = schedule.origin(turn)
            self.ring.wait_empty(self.ring.at(turn))
            self._copy(turn, origin, sources)
            self.ring.publish(self.ring.at(turn))

    def _copy(self, turn: Int32, origin: tuple[Int32, Int32], sources: Any) -> None:
        # All loads come before any store, so that their latencies overlap.
        loaded = []
        for index, (side, source) in enumerate(zip(self.sides, sources, strict=True)):
            for first in range(0, self.tile[index], WRITERS):
                entry = cutlass.min(first + cute.arch.lane_idx(), self.tile[index] - 1)
                row = Int64(cutlass.min(origin[index] + entry, source.extent.rows - 1))
                if side.has_factor and not (side.uniform and first):
                    value = _factor(side, source, row)
                    loaded.append((self.factor_address(turn, index, entry), value))
                if side.bias:
                    offset = row * source.extent.bias_stride
                    value = ptx.load_global(source.bias, ptx.DTYPES[side.bias], offset)
                    loaded.append((self.bias_address(turn, index, entry), value))
        for address, value in loaded:
            ptx.shared_values(address, Float32)[0] = Float32(value)


def _factor(side: Side, source: Source, row: Int64) -> Float32:
    factor = Float32(1.0)
    if side.row_scale == PYTHON_FLOAT:
        factor = source.scale
    elif side.row_scale:
        offset = row * source.extent.scale_row_stride
        factor = Float32(ptx.load_global(source.scale, ptx.DTYPES[side.row_scale], offset))
    return factor * ptx.load_global(source.global_scale, Float32) if side.global_scale else factor
