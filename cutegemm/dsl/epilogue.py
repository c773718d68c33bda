"""Scales, bias and activation, then the way out through shared memory and TMA.

Each warp finishes its own slabs of 16 rows, so no warp waits for another. In a slab,
value `i` of lane `l` is at row `l // 4 + 8 * (i // 2 % 2)` and column
`8 * (i // 4) + 2 * (l % 4) + i % 2`, as every NVIDIA MMA leaves it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from cutegemm.dsl import ptx
from cutegemm.dsl.tma import Stores
from cutegemm.dsl.vectors import Vectors

SLAB_ROWS = 16

ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "relu": lambda x: cutlass.select_(x < 0.0, Float32(0.0), x),  # keeps NaN, as torch does
    "gelu": lambda x: 0.5 * x * (1.0 + cute.math.erf(x * 0.5**0.5)),
    "silu": lambda x: x * cute.arch.rcp_approx(1.0 + cute.math.exp(-x, fastmath=True)),
}


def position(i: int) -> tuple[int, int]:
    """The row and column of a slab's value `i`, from those of the lane's first."""
    return 8 * (i // 2 % 2), 8 * (i // 4) + i % 2


def lane_origin() -> tuple[Int32, Int32]:
    lane = cute.arch.lane_idx()
    return lane >> 2, 2 * (lane & 3)


@dataclass(frozen=True)
class Epilogue:
    stores: Stores
    base: Int32  # the shared address of all warps' buffers
    buffers: int  # for each warp
    width: int  # the columns of a slab that one buffer holds
    dtype: str
    transposed: bool
    activation: str | None
    vectors: Vectors

    def store(self, sums: cute.Tensor, warp: Int32, turn: Int32, top: Int32, tile: Any) -> None:
        """Write out this warp's slabs. They lie 64 rows apart in `tile`, from row `top`."""
        across, slabs = 2 * cute.size(sums, mode=[0]) // self.width, cute.size(sums, mode=[1])
        finishers = [self._finisher(turn, top + 64 * slab) for slab in range(slabs)]
        size = SLAB_ROWS * self.width * ptx.DTYPES[self.dtype].width // 8
        for used, (slab, piece) in enumerate(product(range(slabs), range(across))):
            indices = range(piece * self.width // 2, (piece + 1) * self.width // 2)
            values = [finishers[slab](sums[i, slab], i) for i in indices]
            if used == 0 or used >= self.buffers:
                # TMA must have read what was last put in this buffer.
                cute.arch.cp_async_bulk_wait_group(self.buffers - 1 if used else 0, read=True)
                cute.arch.sync_warp()
            slot = warp * self.buffers + used % self.buffers
            self._stage(values, self.base + slot * size)
            cute.arch.fence_view_async_shared()  # TMA reads through another proxy
            cute.arch.sync_warp()
            row = (tile[0] * self.vectors.tile[0] + top + 64 * slab) >> 4
            column = tile[1] * across + piece
            self.stores.start(*((column, row) if self.transposed else (row, column)), slot)

    def _finisher(self, turn: Int32, top: Int32) -> Callable[[Any, int], Any]:
        """A function from a slab's value and its number to the output value."""
        vectors, (row, column) = self.vectors, lane_origin()

        @cache
        def read(address: Any, side: int, offset: int) -> Float32:
            if side == 0:
                return ptx.shared_values(address(turn, 0, top + row + offset), Float32)[0]
            return read_pair(address, offset & -2)[offset & 1]

        @cache
        def read_pair(address: Any, offset: int) -> Any:
            return ptx.shared_values(address(turn, 1, column + offset), Float32, 2).load()

        def finish(value: Any, i: int) -> Any:
            if self.dtype == "int32":
                return value
            sides = list(zip(range(2), vectors.sides, position(i), strict=True))
            factor = Float32(1.0)
            for index, side, offset in sides:
                if side.has_factor:
                    factor *= read(vectors.factor_address, index, 0 if side.uniform else offset)
            value = Float32(value) * factor
            for index, side, offset in sides:
                if side.bias:
                    value += read(vectors.bias_address, index, offset)
            return ACTIVATIONS[self.activation](value)

        return finish

    def _stage(self, values: list[Any], buffer: Int32) -> None:
        """Put one piece of a slab in a buffer, laid out as the output is."""
        dtype, lane = ptx.DTYPES[self.dtype], cute.arch.lane_idx()
        size = dtype.width // 8
        row_bytes = size * (SLAB_ROWS if self.transposed else self.width)

        def address(row: Int32, column: Int32) -> Int32:
            row, column = (column, row) if self.transposed else (row, column)
            return buffer + ptx.swizzle(row * row_bytes + column * size, row_bytes)

        if size == 4:
            row, column = lane_origin()
            for i, value in enumerate(values):
                down, across = position(i)
                ptx.shared_values(address(row + down, column + across), dtype)[0] = value
            return
        # Lanes 8j to 8j + 7 point at the eight lines of matrix j.
        row, column = lane & 8, (lane >> 4) * 8
        row, column = (row, column + (lane & 7)) if self.transposed else (row + (lane & 7), column)
        for i in range(0, len(values), 8):
            pairs = [ptx.pack(values[j], values[j + 1], self.dtype) for j in range(i, i + 8, 2)]
            ptx.store_matrices(address(row, column + 2 * i), pairs, self.transposed)
