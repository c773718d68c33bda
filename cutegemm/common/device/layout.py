"""Where values are: in accumulator registers, and in swizzled shared memory.

A warp holds its accumulators in fragments of 16 rows, laid out as every NVIDIA MMA leaves them.
Value `i` of lane `l` is at row `l // 4 + 8 * (i // 2 % 2)` and column
`8 * (i // 4) + 2 * (l % 4) + i % 2`.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Numeric, cute
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.ptx import Int, div_mod
from cutegemm.common.host.spec import GemmSpec, OperandSpec
from cutegemm.formats.numeric import itemsize

FRAGMENT_ROWS = 16
# The bits in which lane indices differ, among the lanes that hold one row, or one column.
ROW_LANES, COLUMN_LANES = (1, 2), (4, 8, 16)
ALL_LANES = ROW_LANES + COLUMN_LANES
IN_QUAD = 0x1C1F  # makes a shuffle count lanes from the first of a row's four


def lane_coord() -> tuple[Int32, Int32]:
    """The row and column of this lane's first value in a fragment."""
    lane = cute.arch.lane_idx()
    return lane >> 2, 2 * (lane & 3)


def value_coord(i: int) -> tuple[int, int]:
    """The row and column of a lane's value `i`, relative to its first."""
    return 8 * (i // 2 % 2), 8 * (i // 4) + i % 2


def acc_dtype(spec: GemmSpec) -> type[Numeric]:
    return Int32 if spec.mma_b.dtype == "int8" else Float32


def swizzle(offset: Int32, row_bytes: int) -> Int32:
    """Where TMA's swizzle puts a byte of a tile whose rows are 32, 64 or 128 bytes."""
    return offset ^ ((offset >> 3) & (row_bytes - 16))


def swizzle_bytes(line_bytes: int) -> int:
    """The widest swizzle that divides a tile's contiguous dimension."""
    return next(n for n in (128, 64, 32) if line_bytes % n == 0)


@dataclass(frozen=True)
class SmemTile:
    """One stage of an operand in shared memory.

    A line is what is contiguous in global memory: a row if the operand is K-major, and otherwise
    one value of K. The lines are cut into strips that are one swizzle wide.
    """

    operand: OperandSpec
    rows: int
    k_elements: int  # an element of a packed format holds several values

    @staticmethod
    def of(spec: GemmSpec, mode: int) -> "SmemTile":
        operand = spec.operands[mode]
        return SmemTile(operand, spec.tile[mode], spec.tile[2] // operand.packing)

    @property
    def itemsize(self) -> int:
        return itemsize(self.operand.dtype)

    @property
    def lines(self) -> int:
        return self.rows if self.operand.k_major else self.k_elements

    @property
    def bytes(self) -> int:
        return self.rows * self.k_elements * self.itemsize

    @property
    def line_bytes(self) -> int:
        return self.bytes // self.lines

    @property
    def swizzle_bytes(self) -> int:
        return swizzle_bytes(self.line_bytes)

    @property
    def strip_bytes(self) -> int:
        return self.lines * self.swizzle_bytes

    def offset(self, line: Int32, byte: Int32) -> Int32:
        strip, byte = div_mod(byte, self.swizzle_bytes)
        within = swizzle(line * self.swizzle_bytes + byte, self.swizzle_bytes)
        return strip * self.strip_bytes + within

    def shift(self, offset: Int32, lines: int, bytes: int) -> Int32:
        """Moves `offset` by a multiple of 8 lines and by some bytes, in few instructions.

        `bytes` must share no bit with the byte that `offset` was made from.
        """
        strip, byte = divmod(bytes, self.swizzle_bytes)
        ahead = strip * self.strip_bytes + lines * self.swizzle_bytes + (byte & 15)
        return (offset ^ (byte & -16)) + ahead


@cute.jit
def zero_lines(tile: SmemTile, stage: Int32, first: Int32, warps: int, barrier: Int) -> None:
    """Clears a stage from this line on, for a wgmma that these consecutive warps issue next.

    TMA stops only at the edge of a tensor, and what follows a group of rows in it may be NaN.
    """
    if first < tile.lines:
        thread = div_mod(cute.arch.thread_idx()[0], 32 * warps)[1]
        start = first * tile.swizzle_bytes + 16 * thread
        for offset in cutlass.range(start, tile.strip_bytes, 16 * 32 * warps, unroll=1):
            for strip in cutlass.range_constexpr(0, tile.bytes, tile.strip_bytes):
                ptx.smem_tensor(stage + strip + offset, Int32, 4).fill(0)
        cute.arch.fence_view_async_shared()
        cute.arch.barrier(barrier_id=barrier, number_of_threads=32 * warps)


@cute.jit
def keep_k_span(tile: SmemTile, stage: Int32, begin: Int32, end: Int32, warps: int) -> None:
    """These consecutive warps clear a stage's values of K that are before `begin` or from `end`."""
    first, step = 16 * div_mod(cute.arch.thread_idx()[0], 32 * warps)[1], 16 * 32 * warps
    for offset in cutlass.range(first, tile.bytes, step, unroll=1):
        strip, within = div_mod(offset, tile.strip_bytes)
        line, byte = div_mod(swizzle(within, tile.swizzle_bytes), tile.swizzle_bytes)
        vector = ptx.smem_tensor(stage + offset, Int32, 4)
        if cutlass.const_expr(tile.operand.k_major):
            byte += strip * tile.swizzle_bytes
            low, high = begin * tile.itemsize - byte, end * tile.itemsize - byte
            if (low >= 16) | (high <= 0):
                vector.fill(0)
            elif (low > 0) | (high < 16):
                for i in cutlass.range(4, unroll=1):
                    vector[i] &= _low_bytes(high - 4 * i) & ~_low_bytes(low - 4 * i)
        elif (line < begin) | (line >= end):
            vector.fill(0)


def _low_bytes(count: Int32) -> Int32:
    """The mask of a word's first bytes. The count may be below 0 or above 4."""
    return cutlass.select_(count >= 4, Int32(-1), (1 << 8 * cutlass.max(count, 0)) - 1)


def swizzled_layout(
    dtype: type[Numeric], tile: tuple[int, int], count: int, row_major: bool = True
) -> cute.ComposedLayout:
    """The CuTe layout of `count` swizzled tiles, as (row, column, tile)."""
    size = dtype.width // 8
    row_bytes = swizzle_bytes(tile[row_major] * size)
    width = row_bytes // size
    if row_major:
        atom, order = cute.make_layout((8, width), stride=(width, 1)), (0, 1, 2)
    else:
        atom, order = cute.make_layout((width, 8), stride=(1, width)), (1, 0, 2)
    inner = cute.make_swizzle(row_bytes.bit_length() - 5, 4, 3)
    return cute.tile_to_shape(cute.make_composed_layout(inner, 0, atom), (*tile, count), order)


def allocate_tiles(
    smem: SmemAllocator, dtype: str, tile: tuple[int, int], count: int, row_major: bool = True
) -> cute.Tensor:
    element = ptx.DTYPES[dtype]
    layout = swizzled_layout(element, tile, count, row_major)
    return smem.allocate_tensor(element, layout.outer, byte_alignment=1024, swizzle=layout.inner)
