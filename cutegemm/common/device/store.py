"""The epilogue's store policies, and the loads of a residual, which has the output's shape.

Under `swap_ab` each of them transposes, because the MMA's rows are then N.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Numeric, const_expr, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import GemmParams, Output
from cutegemm.common.device.layout import (
    FRAGMENT_ROWS,
    allocate_tiles,
    lane_coord,
    swizzle,
    swizzled_layout,
    value_coord,
)
from cutegemm.common.device.ptx import div_mod
from cutegemm.common.host.spec import GemmSpec
from cutegemm.formats.numeric import itemsize


class Subtile(NamedTuple):
    """Where a part of one fragment goes in the output. Coordinates are those of the MMA."""

    warp_origin: tuple[Int32, Int32]  # where the warp's values start in the product's result
    offset: tuple[int, int]  # of this subtile from there
    m_end: Int32
    batch: Int32
    batch_rows: Int32
    number: int  # how many subtiles the warp has already stored in this call

    def flat_row(self, spec: GemmSpec, row: Int32) -> Int64:
        """The results of a batch lie one below another."""
        return Int64(row + self.batch * self.batch_rows if spec.batched else row)


def values_per_8_columns(spec: GemmSpec) -> int:
    """In each lane. A gate along the MMA's rows leaves a fragment only 8 of them."""
    return 2 if spec.mma_a.gated else 4


@dataclass(frozen=True)
class LaneAccess:
    """Where a lane's values of a subtile are, in a matrix of the output's shape."""

    spec: GemmSpec
    subtile: Subtile
    address: Int64
    pitch: Int64
    columns: Int32
    size: int  # of one value

    @property
    def width(self) -> int:
        """The values in one access. Under `swap_ab`, 16-bit pairs are transposed in registers."""
        has_pairs = self.size == 2 or not self.spec.config.swap_ab
        return 2 if has_pairs and self.spec.aligned_out else 1

    def place(self, i: int) -> tuple[Int64, Boolean]:
        """The address of the access that starts with value `i`, and whether it is in bounds."""
        spec, subtile, size = self.spec, self.subtile, self.size
        order = -1 if spec.config.swap_ab else 1
        lane, origin = (
            lane_coord()[:: order if self.width == 1 else 1],
            subtile.warp_origin[::order],
        )
        row, column = origin[0] + lane[0], origin[1] + lane[1]
        first = self.address + (subtile.flat_row(spec, row) * self.pitch + Int64(column)) * size
        coord = value_coord(i + i // 2 * 2 if spec.mma_a.gated else i)
        down, across = [x + y for x, y in zip(subtile.offset, coord, strict=True)][::order]
        in_bounds = (down < subtile.m_end - row) & (across < self.columns - column)
        return first + (down * size) * self.pitch + across * size, in_bounds


def load_residual(
    spec: GemmSpec, out: Output, subtile: Subtile, count: int
) -> Callable[[], list[Float32]]:
    """Starts the loads of a lane's `count` values, and returns the function that gives them."""
    dtype = str(spec.residual)
    access = LaneAccess(
        spec, subtile, out.residual, out.residual_pitch, out.columns, itemsize(dtype)
    )
    words = [
        word
        for address, in_bounds in map(access.place, range(0, count, access.width))
        for word in ptx.load_words(address, access.width * access.size, in_bounds)
    ]

    def values() -> list[Float32]:
        if dtype == "float32":
            return [word.bitcast(Float32) for word in words]
        pairs = map(ptx.movmatrix, words) if spec.config.swap_ab and access.width == 2 else words
        return [ptx.unpack(pair, half, dtype) for pair in pairs for half in range(access.width)]

    return values


@dataclass(frozen=True)
class DirectStore:
    """Stores straight from registers, for kernels with no TMA or no shared memory to spare."""

    spec: GemmSpec
    out: Output

    subtile_n: ClassVar[int] = 8  # how many columns of a fragment `write` takes at a time

    def write(self, subtile: Subtile, values: list[Numeric]) -> None:
        spec, out, size = self.spec, self.out, itemsize(self.spec.out_dtype)
        access = LaneAccess(spec, subtile, out.address, out.pitch, out.columns, size)
        for i in range(0, len(values), access.width):
            words = values[i : i + access.width]
            if size < 4:
                pair = ptx.pack(words[0], words[-1], spec.out_dtype)
                words = [ptx.movmatrix(pair) if spec.config.swap_ab and access.width == 2 else pair]
            address, in_bounds = access.place(i)
            ptx.store_global(address, words, in_bounds, access.width * size)

    def tail(self) -> None:
        """Each warp calls this after its last tile."""


def _store_tile(spec: GemmSpec) -> tuple[int, int]:
    """What one store buffer holds, in the orientation of the output."""
    width = spec.store_buffers[1]
    return (width, FRAGMENT_ROWS) if spec.config.swap_ab else (FRAGMENT_ROWS, width)


def allocate_store_buffers(smem: SmemAllocator, spec: GemmSpec) -> cute.Tensor | None:
    count = spec.consumer_warps * spec.store_buffers[0] * (spec.store_policy != "direct")
    return allocate_tiles(smem, spec.out_dtype, _store_tile(spec), count) if count else None


@dataclass(frozen=True)
class SmemStore(DirectStore):
    """Stores through a warp's own buffer in shared memory, so that its lanes run along the rows.

    It serves GPUs with no TMA, and rows that are not aligned.
    """

    buffers: cute.Tensor
    warp: Int32

    @property
    def subtile_n(self) -> int:  # type: ignore[override]
        return self.spec.store_buffers[1]

    @property
    def buffer_bytes(self) -> int:
        return FRAGMENT_ROWS * self.subtile_n * itemsize(self.spec.out_dtype)

    def write(self, subtile: Subtile, values: list[Numeric]) -> None:
        buffer = self.fill_buffer(values, self.warp)
        cute.arch.sync_warp()
        if self.spec.aligned_out:
            row, column = self.output_coord(subtile)
            rows = subtile.m_end - row
            self.drain_vectors(self.warp, subtile.flat_row(self.spec, row), column, rows)
        else:
            self.drain_values(buffer, *self.corner(subtile))
        cute.arch.sync_warp()

    def corner(self, subtile: Subtile) -> tuple[Int64, Int32, Int32]:
        """A subtile's address in the output, and the rows and columns that are left from there."""
        out, (row, column) = self.out, self.output_coord(subtile)
        offset = subtile.flat_row(self.spec, row) * out.pitch + Int64(column)
        address = out.address + offset * itemsize(self.spec.out_dtype)
        return address, subtile.m_end - row, out.columns - column

    @cute.jit
    def drain_values(self, buffer: Int32, address: Int64, rows: Int32, columns: Int32) -> None:
        """Each lane stores one value at a time."""
        size, (height, width) = itemsize(self.spec.out_dtype), _store_tile(self.spec)
        first_line, lane = div_mod(cute.arch.lane_idx(), width)
        dtype = Int32 if const_expr(size == 4) else ptx.UINTS[size]
        for start in cutlass.range(0, height, max(32 // width, 1), unroll=8):
            line = start + first_line
            target = address + (Int64(line) * self.out.pitch + Int64(lane)) * size
            for across in cutlass.range_constexpr(0, width, 32):
                offset = swizzle((line * width + lane + across) * size, width * size)
                value = Int32(ptx.smem_tensor(buffer + offset, dtype)[0])
                in_bounds = (line < rows) & (lane + across < columns)
                ptx.store_global(target + across * size, [value], in_bounds, size)

    @cute.jit
    def drain_vectors(
        self, index: Int32, first_row: Int64, first_column: Int32, rows: Int32
    ) -> None:
        """Each lane stores 16 bytes at a time."""
        out, size = self.out, itemsize(self.spec.out_dtype)
        row_bytes = size * _store_tile(self.spec)[1]
        buffer = self.buffers.iterator.toint() + index * self.buffer_bytes
        unroll = 1 if const_expr(self.spec.store_policy == "tma") else 4  # beside TMA it is rare
        for start in cutlass.range(0, self.buffer_bytes, 32 * 16, unroll=unroll):
            offset = start + 16 * cute.arch.lane_idx()
            line, byte = div_mod(offset, row_bytes)
            column = first_column + div_mod(byte, size)[0]
            words = ptx.smem_tensor(buffer + swizzle(offset, row_bytes), Int32, 4).load()
            address = out.address + ((first_row + line) * out.pitch + Int64(column)) * size
            in_bounds = (line < rows) & (column < out.columns)
            ptx.store_global(address, [words[i] for i in range(4)], in_bounds)

    def output_coord(self, subtile: Subtile) -> list[Int32]:
        coord = [x + y for x, y in zip(subtile.warp_origin, subtile.offset, strict=True)]
        return coord[:: -1 if self.spec.config.swap_ab else 1]

    def fill_buffer(self, values: list[Numeric], index: Int32) -> Int32:
        """Puts a subtile in a buffer, in the orientation of the output, and returns its address."""
        dtype, swap_ab = self.spec.out_dtype, self.spec.config.swap_ab
        size, lane = itemsize(dtype), cute.arch.lane_idx()
        buffer = self.buffers.iterator.toint() + index * self.buffer_bytes
        row_bytes = size * _store_tile(self.spec)[1]

        def address(row: Int32, column: Int32) -> Int32:
            row, column = (column, row) if swap_ab else (row, column)
            return buffer + swizzle(row * row_bytes + column * size, row_bytes)

        if size == 4:
            row, column = lane_coord()
            for i, value in enumerate(values):
                down, across = value_coord(i)
                ptx.smem_tensor(address(row + down, column + across), ptx.DTYPES[dtype])[0] = value
            return buffer
        if size == 1:  # with the swizzle spelled out, these need few address registers
            first = address(*lane_coord()) - buffer
            for i in range(0, len(values), 2):
                (down, across), pair = value_coord(i), ptx.pack(values[i], values[i + 1], dtype)
                target = buffer + (first ^ (across & -16)) + (down * row_bytes + across % 16)
                ptx.smem_tensor(target, cutlass.Uint16)[0] = cutlass.Uint16(pair)
            return buffer
        if not self.spec.has_stmatrix:
            lane_row, lane_column = lane_coord()[:: -1 if swap_ab else 1]
            for i in range(0, len(values), 2):
                (down, across), pair = value_coord(i), ptx.pack(values[i], values[i + 1], dtype)
                target = address(lane_row + down, lane_column + across)
                ptx.smem_tensor(target, Int32)[0] = ptx.movmatrix(pair) if swap_ab else pair
            return buffer
        # Lanes 8j to 8j + 7 point at the eight rows of matrix j.
        row, column = lane & 8, (lane >> 4) * 8
        row, column = (row, column + (lane & 7)) if swap_ab else (row + (lane & 7), column)
        for i in range(0, len(values), 8):
            pairs = [ptx.pack(values[j], values[j + 1], dtype) for j in range(i, i + 8, 2)]
            ptx.stmatrix(address(row, column + 2 * i), pairs, swap_ab)
        return buffer


@dataclass(frozen=True)
class TmaStore(SmemStore):
    """Fills the same buffers, and lets TMA drain them while the warp goes on."""

    tma: cpasync.TmaInfo

    @staticmethod
    def describe(spec: GemmSpec, params: GemmParams) -> cpasync.TmaInfo | None:
        """Runs on the host, and makes the output's tensor map if the kernel stores with TMA."""
        if spec.store_policy != "tma":
            return None
        out, dtype, tile = params.out, ptx.DTYPES[spec.out_dtype], _store_tile(spec)
        pointer = cute.make_ptr(dtype, out.address, cutlass.AddressSpace.gmem, assumed_align=16)
        m, dims = params.operands[spec.m_mode].layout.rows, 2 + spec.batched
        pitch, step = (cute.assume(x, divby=128 // dtype.width) for x in (out.pitch, m * out.pitch))
        shape, strides = (m, out.columns, params.groups)[:dims], (pitch, 1, step)[:dims]
        matrix = cute.make_tensor(pointer, cute.make_layout(shape, stride=strides))
        layout = cute.slice_(swizzled_layout(dtype, tile, 1), (None, None, 0))
        return cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileS2GOp(), matrix, layout, tile)

    def write(self, subtile: Subtile, values: list[Numeric]) -> None:
        count = self.spec.store_buffers[0]
        if subtile.number == 0 or subtile.number >= count:
            # TMA must have read what was last put in this buffer.
            cute.arch.cp_async_bulk_wait_group(count - 1 if subtile.number else 0, read=True)
            cute.arch.sync_warp()
        index = self.warp * count + subtile.number % count
        self.fill_buffer(values, index)
        cute.arch.fence_view_async_shared()  # TMA reads through another proxy
        cute.arch.sync_warp()
        row, column = self.output_coord(subtile)
        if self.spec.ends_inside_tile:
            place = row, subtile.flat_row(self.spec, row), column, subtile.batch
            self.drain_rows(subtile.m_end - row, index, *place)
        else:
            self.drain_by_tma(index, row, column, subtile.batch)
        cute.arch.cp_async_bulk_commit_group()

    @cute.jit
    def drain_rows(
        self, rows: Int32, index: Int32, row: Int32, flat_row: Int64, column: Int32, batch: Int32
    ) -> None:
        """TMA cannot stop where the rows of a group or of a narrower tile end."""
        if rows >= _store_tile(self.spec)[0]:
            self.drain_by_tma(index, row, column, batch)
        elif rows > 0:
            self.drain_vectors(index, flat_row, column, rows)

    def drain_by_tma(self, index: Int32, row: Int32, column: Int32, batch: Int32) -> None:
        matrix, tile = self.tma.tma_tensor, _store_tile(self.spec)
        matrix = matrix[None, None, batch] if self.spec.batched else matrix
        tiles = cute.local_tile(cute.domain_offset((row, column), matrix), tile, (None, None))
        both = cute.group_modes(self.buffers, 0, 2), cute.group_modes(tiles, 0, 2)
        source, target = cpasync.tma_partition(self.tma.atom, 0, cute.make_layout(1), *both)
        cute.copy(self.tma.atom, source[None, index], target[None, 0, 0])

    def tail(self) -> None:
        cute.arch.cp_async_bulk_wait_group(0, read=True)  # shared memory must outlive TMA's reads


def make_store(
    spec: GemmSpec, out: Output, buffers: cute.Tensor, warp: Int32, tma: cpasync.TmaInfo
) -> DirectStore:
    """The policy of a kernel that has store buffers."""
    if spec.store_policy == "tma":
        return TmaStore(spec, out, buffers, warp, tma)
    return SmemStore(spec, out, buffers, warp) if buffers is not None else DirectStore(spec, out)


@cute.jit
def fill_row(address: Int64, columns: Int32, size: int, word: Numeric) -> None:
    """The whole CTA fills it. A column has `size` bytes."""
    for i in cutlass.range(cute.arch.thread_idx()[0], columns, cute.arch.block_dim()[0], unroll=1):
        ptx.store_global(address + size * Int64(i), [word] * max(size // 4, 1), None, size)
