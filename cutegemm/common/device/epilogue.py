"""The epilogue of every CuTe GEMM: scales, bias and activation, on accumulator fragments.

`epilogue` computes the values a subtile at a time, and hands each subtile to a store policy. No
warp waits for another.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import ClassVar, NamedTuple, Protocol

import cutlass
from cutlass import Float32, Int32, Int64, Numeric, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import GemmParams, GmemOperand, Output
from cutegemm.common.device.layout import (
    FRAGMENT_ROWS,
    allocate_tiles,
    lane_coord,
    swizzle,
    swizzled_layout,
    value_coord,
)
from cutegemm.common.device.pipeline import Pipeline, PipelineState
from cutegemm.common.device.ptx import Int, div_mod
from cutegemm.common.device.scheduler import WorkTile
from cutegemm.common.host.spec import GemmSpec, OperandSpec
from cutegemm.core.gemm import PYTHON_FLOAT
from cutegemm.formats.numeric import itemsize

ACTIVATIONS: dict[str | None, Callable[[Float32], Float32]] = {
    None: lambda x: x,
    "relu": lambda x: cutlass.select_(x < 0.0, Float32(0.0), x),  # keeps NaN, as torch does
    "gelu": lambda x: 0.5 * x * (1.0 + cute.math.erf(x * 0.5**0.5)),
    "silu": lambda x: x * cute.arch.rcp_approx(1.0 + cute.math.exp(-x, fastmath=True)),
}


class Subtile(NamedTuple):
    """A part of one fragment that is ready to store. Coordinates are those of the MMA."""

    values: list[Numeric]  # this lane's
    warp_origin: tuple[Int32, Int32]  # where the warp's accumulators start in the whole output
    offset: tuple[int, int]  # of this subtile from there
    number: int  # how many subtiles the warp has already stored in this call
    m_end: Int32


class Store(Protocol):
    @property
    def subtile_n(self) -> int:
        """How many columns of a fragment `write` takes at a time."""

    def write(self, subtile: Subtile) -> None: ...


def epilogue(
    acc: cute.Tensor, params: "EpilogueParams", state: PipelineState, store: Store, work: WorkTile,
    corner: tuple[Int, Int], fragment_pitch: int = FRAGMENT_ROWS,
) -> None:  # fmt: skip
    """Finishes and stores a warp's accumulators, which have the shape (value, fragment).

    They start at `corner` in the tile, and their fragments are `fragment_pitch` rows apart.
    """
    spec, (count, fragments), width = params.spec, acc.shape, store.subtile_n
    origin = work.origin[0] + corner[0], work.origin[1] + corner[1]
    readers = [
        params.reader(state, corner[0] + fragment_pitch * i, corner[1]) for i in range(fragments)
    ]
    for number, (fragment, column) in enumerate(
        product(range(fragments), range(0, 2 * count, width))
    ):
        values = []
        for i in range(column // 2, (column + width) // 2):
            value = acc[i, fragment]
            if spec.out_dtype != "int32":
                scale, bias = readers[fragment](i)
                value = Float32(value) * scale
                value = ACTIVATIONS[spec.activation](value if bias is None else value + bias)
            values.append(value)
        store.write(
            Subtile(values, origin, (fragment_pitch * fragment, column), number, work.m_end)
        )


@dataclass(frozen=True)
class EpilogueParams:
    """A tile's row scales and bias, which wait in shared memory as FP32."""

    spec: GemmSpec
    base: Int32  # the shared address of [stage][operand][scales, then biases]

    @staticmethod
    def allocate(smem: SmemAllocator, spec: GemmSpec) -> "EpilogueParams":
        return EpilogueParams(spec, ptx.allocate_bytes(smem, spec.epilogue_param_bytes))

    def load(self, state: PipelineState, work: WorkTile, params: GemmParams) -> None:
        """One warp calls this. All loads come before any store, so that their latencies overlap."""
        spec, loaded = self.spec, []
        params = params.of_group(spec, work.group)
        for mode, (operand, gmem) in enumerate(zip(spec.operands, params.operands, strict=True)):
            for first in range(0, spec.tile[mode], 32):
                index = cutlass.min(first + cute.arch.lane_idx(), spec.tile[mode] - 1)
                row = Int64(cutlass.min(work.origin[mode] + index, gmem.layout.rows - 1))
                if operand.has_epilogue_scale and not (operand.uniform_scale and first):
                    scale = _load_scale(operand, gmem, row)
                    loaded.append((self._address(state, mode, index), scale))
                if operand.bias:
                    dtype, offset = ptx.DTYPES[operand.bias], row * params.epilogue.bias_stride
                    bias = ptx.load_global(params.epilogue.bias, dtype, offset)
                    loaded.append((self._address(state, mode, index, is_bias=True), bias))
        for address, value in loaded:
            ptx.smem_tensor(address, Float32)[0] = Float32(value)

    def reader(
        self, state: PipelineState, row: Int, column: Int
    ) -> Callable[[int], tuple[Float32, Float32 | None]]:
        """For the fragment at this place: a function from a value's index to its scale and bias."""
        lane = lane_coord()

        @cache
        def read(mode: int, offset: int | None, is_bias: bool) -> Float32:
            if mode == 1 and offset is not None:
                return read_pair(offset & -2, is_bias)[offset & 1]
            index = 0 if offset is None else row + lane[0] + offset
            return ptx.smem_tensor(self._address(state, mode, index, is_bias), Float32)[0]

        @cache
        def read_pair(offset: int, is_bias: bool) -> cute.TensorSSA:
            address = self._address(state, 1, column + lane[1] + offset, is_bias)
            return ptx.smem_tensor(address, Float32, 2).load()

        def scale_and_bias(i: int) -> tuple[Float32, Float32 | None]:
            scale, bias = Float32(1.0), None
            for mode, (operand, offset) in enumerate(
                zip(self.spec.operands, value_coord(i), strict=True)
            ):
                if operand.has_epilogue_scale:
                    scale *= read(mode, None if operand.uniform_scale else offset, False)
                if operand.bias:
                    bias = read(mode, offset, True)
            return scale, bias

        return scale_and_bias

    def _address(self, state: PipelineState, mode: int, index: Int, is_bias: bool = False) -> Int32:
        spec = self.spec
        a, b = (spec.operands[i].epilogue_params(spec.tile[i]) for i in range(2))
        skipped = mode * a + is_bias * spec.operands[mode].has_epilogue_scale * spec.tile[mode]
        return self.base + 4 * (state.index * (a + b) + skipped + index)


@dataclass(frozen=True)
class PipelinedEpilogueParams(EpilogueParams):
    """In a persistent kernel, a producer warp loads them ahead for each tile."""

    pipeline: Pipeline

    def consumer_wait(self, state: PipelineState) -> None:
        if self.spec.epilogue_param_bytes:
            self.pipeline.consumer_wait(state)

    def consumer_release(self, state: PipelineState) -> None:
        if self.spec.epilogue_param_bytes:
            self.pipeline.consumer_release(state)


def _load_scale(operand: OperandSpec, gmem: GmemOperand, row: Int64) -> Float32:
    scale = Float32(1.0)
    if operand.row_scale == PYTHON_FLOAT:
        scale = gmem.scale
    elif operand.row_scale:
        offset = row * gmem.layout.scale_row_stride
        scale = Float32(ptx.load_global(gmem.scale, ptx.DTYPES[operand.row_scale], offset))
    return scale * ptx.load_global(gmem.global_scale, Float32) if operand.global_scale else scale


# The store policies. Under `swap_ab` each one transposes, because the MMA's rows are then N.


@dataclass(frozen=True)
class DirectStore:
    """Stores straight from registers, for kernels with no TMA or no shared memory to spare."""

    spec: GemmSpec
    out: Output

    subtile_n: ClassVar[int] = 8

    def write(self, subtile: Subtile) -> None:
        spec, out, size = self.spec, self.out, itemsize(self.spec.out_dtype)
        swap_ab, order = spec.config.swap_ab, -1 if spec.config.swap_ab else 1
        # 16-bit values are transposed in registers, so a lane's pair runs along the output's row.
        lane, origin = lane_coord()[:: order if size == 4 else 1], subtile.warp_origin[::order]
        row, column = origin[0] + lane[0], origin[1] + lane[1]
        first = out.address + (Int64(row) * out.pitch + Int64(column)) * size

        def store(i: int, words: list[Numeric]) -> None:
            down, across = [x + y for x, y in zip(subtile.offset, value_coord(i), strict=True)][
                ::order
            ]
            in_bounds = (down < subtile.m_end - row) & (across < out.columns - column)
            ptx.store_global(first + (down * size) * out.pitch + across * size, words, in_bounds)

        for i in range(0, len(subtile.values), 2):
            low, high = subtile.values[i : i + 2]
            if size == 2:
                pair = ptx.pack(low, high, spec.out_dtype)
                store(i, [ptx.movmatrix(pair) if swap_ab else pair])
            elif swap_ab:
                store(i, [low])
                store(i + 1, [high])
            else:
                store(i, [low, high])


def _store_tile(spec: GemmSpec) -> tuple[int, int]:
    """What one store buffer holds, in the orientation of the output."""
    width = spec.store_buffers[1]
    return (width, FRAGMENT_ROWS) if spec.config.swap_ab else (FRAGMENT_ROWS, width)


def allocate_store_buffers(smem: SmemAllocator, spec: GemmSpec) -> cute.Tensor | None:
    count = spec.consumer_warps * spec.store_buffers[0]
    return allocate_tiles(smem, spec.out_dtype, _store_tile(spec), count) if count else None


@dataclass(frozen=True)
class SmemStore:
    """Stores through a warp's own buffer in shared memory, 16 bytes for each lane.

    A grouped GEMM needs it: a tile may reach into the next group's rows, where TMA cannot stop.
    """

    spec: GemmSpec
    out: Output
    buffers: cute.Tensor
    warp: Int32

    @property
    def subtile_n(self) -> int:
        return self.spec.store_buffers[1]

    @property
    def buffer_bytes(self) -> int:
        return FRAGMENT_ROWS * self.subtile_n * itemsize(self.spec.out_dtype)

    def write(self, subtile: Subtile) -> None:
        out, size = self.out, itemsize(self.spec.out_dtype)
        buffer, row_bytes = self.fill_buffer(subtile, self.warp), size * _store_tile(self.spec)[1]
        cute.arch.sync_warp()
        first_row, first_column = self.output_coord(subtile)
        for first in range(0, self.buffer_bytes, 32 * 16):
            offset = first + 16 * cute.arch.lane_idx()
            line, byte = div_mod(offset, row_bytes)
            row, column = first_row + line, first_column + div_mod(byte, size)[0]
            words = ptx.smem_tensor(buffer + swizzle(offset, row_bytes), Int32, 4).load()
            address = out.address + (Int64(row) * out.pitch + Int64(column)) * size
            in_bounds = (row < subtile.m_end) & (column < out.columns)
            ptx.store_global(address, [words[i] for i in range(4)], in_bounds)
        cute.arch.sync_warp()

    def tail(self) -> None:
        """Each warp calls this after its last tile."""

    def output_coord(self, subtile: Subtile) -> list[Int32]:
        coord = [x + y for x, y in zip(subtile.warp_origin, subtile.offset, strict=True)]
        return coord[:: -1 if self.spec.config.swap_ab else 1]

    def fill_buffer(self, subtile: Subtile, index: Int32) -> Int32:
        """Puts a subtile in a buffer, in the orientation of the output, and returns its address."""
        dtype, swap_ab, values = self.spec.out_dtype, self.spec.config.swap_ab, subtile.values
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
    def describe(spec: GemmSpec, params: GemmParams) -> cpasync.TmaInfo:
        """Runs on the host, and makes the output's tensor map."""
        out, dtype, tile = params.out, ptx.DTYPES[spec.out_dtype], _store_tile(spec)
        pointer = cute.make_ptr(dtype, out.address, cutlass.AddressSpace.gmem, assumed_align=16)
        shape = params.operands[spec.m_mode].layout.rows, out.columns
        strides = cute.assume(out.pitch, divby=128 // dtype.width), 1
        matrix = cute.make_tensor(pointer, cute.make_layout(shape, stride=strides))
        layout = cute.slice_(swizzled_layout(dtype, tile, 1), (None, None, 0))
        return cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileS2GOp(), matrix, layout, tile)

    def write(self, subtile: Subtile) -> None:
        count, tile = self.spec.store_buffers[0], _store_tile(self.spec)
        if subtile.number == 0 or subtile.number >= count:
            # TMA must have read what was last put in this buffer.
            cute.arch.cp_async_bulk_wait_group(count - 1 if subtile.number else 0, read=True)
            cute.arch.sync_warp()
        index = self.warp * count + subtile.number % count
        self.fill_buffer(subtile, index)
        cute.arch.fence_view_async_shared()  # TMA reads through another proxy
        cute.arch.sync_warp()
        tiles = cute.local_tile(self.tma.tma_tensor, tile, (None, None))
        both = cute.group_modes(self.buffers, 0, 2), cute.group_modes(tiles, 0, 2)
        source, target = cpasync.tma_partition(self.tma.atom, 0, cute.make_layout(1), *both)
        row, column = (
            div_mod(x, n)[0] for x, n in zip(self.output_coord(subtile), tile, strict=True)
        )
        cute.copy(self.tma.atom, source[None, index], target[None, row, column])
        cute.arch.cp_async_bulk_commit_group()

    def tail(self) -> None:
        cute.arch.cp_async_bulk_wait_group(0, read=True)  # shared memory must outlive TMA's reads


@cute.jit
def zero_rows(spec: GemmSpec, out: Output, first: Int32, end: Int32, threads: int) -> None:
    """The whole grid zeroes these rows of the output, each CTA a row at a time."""
    size, thread = itemsize(spec.out_dtype), cute.arch.thread_idx()[0]
    mine, ctas = first + cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    for row in cutlass.range(mine, end, ctas, unroll=1):
        line = out.address + Int64(row) * out.pitch * size
        for i in cutlass.range(thread, out.columns // (16 // size), threads, unroll=1):
            ptx.gmem_tensor(line + 16 * Int64(i), Int32, 4).fill(0)
