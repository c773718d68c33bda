"""The way out through shared memory and TMA. No warp waits for another."""

from dataclasses import dataclass
from itertools import product
from typing import Any

from cutlass import Int32, cute
from cutlass.memory import SmemAllocator

from cutegemm.dsl import ptx, tma
from cutegemm.dsl.slab import SLAB_ROWS, lane_origin, position
from cutegemm.dsl.vectors import Vectors


def store_tile(spec: Any) -> tuple[int, int]:
    """What one TMA store covers, as the output lies."""
    width = spec.store_shape[1]
    return (width, SLAB_ROWS) if spec.config.swap else (SLAB_ROWS, width)


def allocate_buffers(smem: SmemAllocator, spec: Any, warps: int) -> cute.Tensor:
    count = warps * spec.store_shape[0]
    return tma.allocate_tiles(smem, ptx.DTYPES[spec.out_dtype], store_tile(spec), count)


@dataclass(frozen=True)
class Epilogue:
    stores: Any  # a `tma.Stores`
    base: Int32  # the shared address of all warps' buffers
    buffers: int  # for each warp
    width: int  # the columns of a slab that one buffer holds
    dtype: str
    transposed: bool
    vectors: Vectors

    @staticmethod
    def make(descriptor: Any, buffers: cute.Tensor, vectors: Vectors) -> "Epilogue":
        spec: Any = vectors.spec
        stores, base = tma.Stores.make(descriptor, buffers), buffers.iterator.toint()
        count, width = spec.store_shape
        return Epilogue(stores, base, count, width, spec.out_dtype, spec.config.swap, vectors)

    def store(
        self, sums: cute.Tensor, warp: Int32, turn: Int32, tile: Any, top: Int32, left: Any = 0
    ) -> None:
        """Write out this warp's slabs. They lie 64 rows apart in `tile`, from that corner."""
        across, slabs = 2 * cute.size(sums, mode=[0]) // self.width, cute.size(sums, mode=[1])
        finishers = [self.vectors.finisher(turn, top + 64 * slab, left) for slab in range(slabs)]
        size = SLAB_ROWS * self.width * ptx.DTYPES[self.dtype].width // 8
        rows, columns, _ = self.vectors.spec.tile
        for used, (slab, piece) in enumerate(product(range(slabs), range(across))):
            indices = range(piece * self.width // 2, (piece + 1) * self.width // 2)
            values = [finishers[slab](sums[i, slab], i) for i in indices]
            if used == 0 or used >= self.buffers:
                # TMA must have read what was last put in this buffer.
                cute.arch.cp_async_bulk_wait_group(self.buffers - 1 if used else 0, read=True)
                cute.arch.sync_warp()
            slot = warp * self.buffers + used % self.buffers
            self.stage(values, self.base + slot * size)
            cute.arch.fence_view_async_shared()  # TMA reads through another proxy
            cute.arch.sync_warp()
            row = (tile[0] * rows + top + 64 * slab) >> 4
            column = tile[1] * (columns // self.width) + left // self.width + piece
            self.stores.start(*((column, row) if self.transposed else (row, column)), slot)

    def stage(self, values: list[Any], buffer: Int32) -> None:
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
