"""The epilogue's row scales and bias, which wait in shared memory as FP32."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute

from cutegemm.core.gemm import PYTHON_FLOAT
from cutegemm.dsl import ptx
from cutegemm.dsl.arguments import Source
from cutegemm.dsl.schedule import Schedule
from cutegemm.dsl.slab import lane_origin, position
from cutegemm.dsl.spec import Side, Spec

WRITERS = 32

ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "relu": lambda x: cutlass.select_(x < 0.0, Float32(0.0), x),  # keeps NaN, as torch does
    "gelu": lambda x: 0.5 * x * (1.0 + cute.math.erf(x * 0.5**0.5)),
    "silu": lambda x: x * cute.arch.rcp_approx(1.0 + cute.math.exp(-x, fastmath=True)),
}


@dataclass(frozen=True)
class Vectors:
    spec: Spec
    ring: Any  # a Ring, or Slots where a kernel has no mbarriers
    base: Int32  # the shared address of [slot][side][factors, then biases]

    def factor_address(self, turn: Int32, side: int, row: Any) -> Int32:
        left, right = (self.spec.sides[i].vector_entries(self.spec.tile[i]) for i in range(2))
        return self.base + 4 * (self.ring.at(turn).slot * (left + right) + side * left + row)

    def bias_address(self, turn: Int32, side: int, row: Any) -> Int32:
        factors = self.spec.sides[side].has_factor * self.spec.tile[side]
        return self.factor_address(turn, side, row + factors)

    @cute.jit
    def enter(self, turn: Int32) -> None:
        """Wait for a tile's vectors, if it has any."""
        if const_expr(self.spec.vector_bytes):
            self.ring.wait_full(self.ring.at(turn))

    @cute.jit
    def leave(self, turn: Int32) -> None:
        if const_expr(self.spec.vector_bytes):
            self.ring.release(self.ring.at(turn))

    def finisher(self, turn: Int32, top: Int32, left: Any = 0) -> Callable[[Any, int], Any]:
        """For the slab with this corner: a function from a sum and its number to the output."""
        spec, (row, column) = self.spec, lane_origin()

        @cache
        def read(address: Any, side: int, offset: int | None) -> Float32:
            if offset is None:
                return ptx.shared_values(address(turn, side, 0), Float32)[0]
            if side == 0:
                return ptx.shared_values(address(turn, 0, top + row + offset), Float32)[0]
            return read_pair(address, offset & -2)[offset & 1]

        @cache
        def read_pair(address: Any, offset: int) -> Any:
            return ptx.shared_values(address(turn, 1, left + column + offset), Float32, 2).load()

        def finish(value: Any, i: int) -> Any:
            if spec.out_dtype == "int32":
                return value
            sides = list(zip(range(2), spec.sides, position(i), strict=True))
            factor = Float32(1.0)
            for index, side, offset in sides:
                if side.has_factor:
                    factor *= read(self.factor_address, index, None if side.uniform else offset)
            value = Float32(value) * factor
            for index, side, offset in sides:
                if side.bias:
                    value += read(self.bias_address, index, offset)
            return ACTIVATIONS[spec.activation](value)

        return finish

    @cute.jit
    def load(self, schedule: Schedule, sources: tuple[Source, Source]) -> None:
        """The role of one spare warp, which works while the tile is being multiplied."""
        for turn in cutlass.range(schedule.turns, unroll=1):
            origin = schedule.origin(turn)
            self.ring.wait_empty(self.ring.at(turn))
            self.copy(turn, origin, schedule.sources(turn, sources))
            self.ring.publish(self.ring.at(turn))

    def copy(self, turn: Int32, origin: tuple[Int32, Int32], sources: Any) -> None:
        # All loads come before any store, so that their latencies overlap.
        loaded = []
        for index, (side, source) in enumerate(zip(self.spec.sides, sources, strict=True)):
            for first in range(0, self.spec.tile[index], WRITERS):
                entry = cutlass.min(first + cute.arch.lane_idx(), self.spec.tile[index] - 1)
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
