"""Block scales, which change along K: their way into shared memory, and their use from there.

TMA can load only swizzled ones, as in `stage_scales.py`. Two warps copy any others, from any
strides, a chunk of K at a time and well ahead of the MMAs. A word is one FP32 scale, or four MX or
NVFP4 scales. Zero points travel with their scales.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import NamedTuple, cast

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint8, const_expr, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import GemmParams, GmemOperand, OperandLayout
from cutegemm.common.device.layout import ROW_LANES, lane_coord, value_coord
from cutegemm.common.device.pipeline import Pipeline, PipelineState
from cutegemm.common.device.ptx import Int, ceil_div, div_mod
from cutegemm.common.host.spec import (
    ATOM_BYTES,
    ATOM_ROWS,
    CHUNK_WORDS,
    BlockScaleSpec,
    GemmSpec,
    OperandSpec,
)
from cutegemm.formats.numeric import itemsize

SCALE_THREADS = 64
ROWS_PER_PASS = SCALE_THREADS // CHUNK_WORDS
LOADS_IN_FLIGHT = 8  # rows, of scales that pass through a producer's few registers
FP4_TO_FP8_POWER = 6  # in E4M3, FP4's values are 2^6 times as large, which leaves room below them


class KTile(NamedTuple):
    """Where the operands and the block scales of one K tile are."""

    stage: PipelineState
    chunk: PipelineState
    index_in_chunk: Int32
    first_rows: tuple[Int, Int] = (0, 0)  # of the tile, in its operands' atoms of scales


@dataclass(frozen=True)
class BlockScales:
    spec: GemmSpec
    pipeline: Pipeline  # sm80 has no mbarriers, and passes only a `CircularBuffer`
    base: Int32  # the shared address of [stage][word][scales of mma_a, then those of mma_b]
    input_base: Int32 = 0  # that of the scales of a `mma_b` that the kernel quantises itself
    token_base: Int32 = 0  # that of the token in each row of a gathered tile

    def address(self, chunk: PipelineState, word: Int, mode: int, index: Int) -> Int32:
        start, pitch = self.spec.scale_row
        row = chunk.index * CHUNK_WORDS + word
        return self.base + 4 * (row * pitch + mode * start + self.position(index))

    def zero_point_address(self, chunk: PipelineState, word: Int, index: Int) -> Int32:
        spec = self.spec
        first = self.base + 4 * spec.scale_stages * CHUNK_WORDS * spec.scale_row[1]
        return first + (chunk.index * CHUNK_WORDS + word) * spec.zero_point_pitch + index

    def input_address(self, stage: PipelineState, group: Int, row: Int32) -> Int32:
        """Those scales come with the operands' stages, as [stage][group][row]."""
        (_, tile_n, tile_k), scale = (
            self.spec.tile,
            cast(BlockScaleSpec, self.spec.mma_b.block_scale),
        )
        return self.input_base + 4 * (
            (stage.index * (tile_k // scale.group) + group) * tile_n + row
        )

    def token_address(self, row: Int) -> Int32:
        """A thread's rows are 8 apart, and their tokens lie side by side."""
        count = self.spec.token_bytes // 4 // ROWS_PER_PASS
        return self.token_base + 4 * ((row & 7) * count + (row >> 3))

    def position(self, index: Int) -> Int:
        """Where a scale is among its operand's words."""
        return index

    # The consumers' side.

    def k_tile(
        self, stage: PipelineState, chunk: PipelineState, index: Int32,
        origin: tuple[Int, Int] = (0, 0),
    ) -> KTile:  # fmt: skip
        """`index` counts K tiles from the start of the work tile."""
        a, b = (origin[i] & (ATOM_ROWS - 1) & -self.spec.tile[i] for i in range(2))
        return KTile(stage, chunk, div_mod(index, self.spec.chunk_k_tiles)[1], (a, b))

    def ends_chunk(self, k_tile: KTile, is_last: Boolean) -> Boolean:
        """A chunk also ends with the last K tile of a work tile."""
        return is_last | (k_tile.index_in_chunk == self.spec.chunk_k_tiles - 1)

    @cute.jit
    def consumer_wait(self, k_tile: KTile) -> None:
        if const_expr(self.spec.scale_bytes):
            if k_tile.index_in_chunk == 0:
                self.pipeline.consumer_wait(k_tile.chunk)

    @cute.jit
    def consumer_release(self, k_tile: KTile, is_last: Boolean) -> PipelineState:
        """Releases the chunk if this K tile ends it, and returns the next K tile's chunk."""
        chunk = k_tile.chunk
        if const_expr(self.spec.scale_bytes):
            if self.ends_chunk(k_tile, is_last):
                self.pipeline.consumer_release(chunk)
                chunk = self.pipeline.advance(chunk)
        return chunk

    def packed_word(self, k_tile: KTile, k: int, mode: int, row: Int32) -> tuple[Int32, int]:
        """A word of a row's packed scales, and which of its bytes applies at `k` in the K tile."""
        group = self.spec.scale_word_k // 4
        first = k_tile.index_in_chunk * (self.spec.tile[2] // group) >> 2
        word, byte = divmod(k // group, 4)
        packed = ptx.smem_tensor(self.address(k_tile.chunk, first + word, mode, row), Int32)[0]
        return self.from_k_tile_on(k_tile, packed), byte

    def from_k_tile_on(self, k_tile: KTile, packed: Int32) -> Int32:
        """Drops a word's scales for earlier K tiles."""
        per_k_tile = 4 * self.spec.tile[2] // self.spec.scale_word_k
        return packed >> 8 * (k_tile.index_in_chunk * per_k_tile & 3) if per_k_tile < 4 else packed

    def mma_word(
        self, k_tile: KTile, k: int, mode: int, row: Int32, block: int, blocks: int
    ) -> tuple[Int32, int]:
        """`packed_word` for `mma.sync`, in one of a warp's blocks of 32 rows."""
        return self.packed_word(k_tile, k, mode, row + 32 * block)

    def atom_address(self, k_tile: KTile, word: int, atom: int) -> Int32:
        """For tcgen05: one of a K tile's atoms, where those of `mma_b` follow that of `mma_a`."""
        word += k_tile.index_in_chunk * (self.spec.tile[2] // self.spec.scale_word_k)
        return self.address(k_tile.chunk, word, 0, 0) + ATOM_BYTES * atom

    def zero_point(self, k_tile: KTile, k: Int, row: Int32) -> Int32:
        address = self.zero_point_address(k_tile.chunk, self._word(k_tile, k), row)
        return Int32(ptx.smem_tensor(address, Uint8)[0]) & 0xFF

    def _word(self, k_tile: KTile, k: Int) -> Int32:
        word_k, tile_k = self.spec.scale_word_k, self.spec.tile[2]
        if word_k > tile_k:
            return div_mod(k_tile.index_in_chunk, word_k // tile_k)[0]
        return k_tile.index_in_chunk * (tile_k // word_k) + k // word_k

    def weight_word(self, k_tile: KTile, k: int, row: Int32) -> Int32:
        """The bits of a row's FP32 scale, or its packed scales from the K tile's first on."""
        if self.spec.packed_scales:
            return self.packed_word(k_tile, k, 0, row)[0]
        if (run := self.spec.mma_a.rows_per_scale(self.spec.tile[0])) > 1:
            row = _scale_index(self.spec.mma_a, run, row)
        address = self.address(k_tile.chunk, self._word(k_tile, k), 0, row)
        return ptx.smem_tensor(address, Int32)[0]

    def largest_exponent(self, chunk: PipelineState, row: Int32) -> Int32:
        """Among a row's scales in a chunk, with FP32's bias. The row's lanes share the work."""
        addresses = (self.address(chunk, lane_coord()[1] + i, 0, row) for i in range(2))
        words = [ptx.smem_tensor(address, Int32)[0] for address in addresses]
        own = [largest_byte(x) if self.spec.packed_scales else (x >> 23) & 0xFF for x in words]
        return ptx.all_reduce(cutlass.max(*own), cutlass.max, ROW_LANES)

    def reader(
        self, k_tile: KTile, k: int, row: Int32, column: Int = 0
    ) -> Callable[[int], Float32]:
        """For the fragment at this place: a function from a value's index to its FP32 scale."""
        spec, lane = self.spec, lane_coord()
        runs = [spec.operands[mode].rows_per_scale(spec.tile[mode]) for mode in range(2)]
        index_a, index_b = (partial(_scale_index, spec.operands[i], runs[i]) for i in range(2))
        firsts = index_a(row + lane[0]), column + lane[1] if runs[1] == 1 else index_b(column)

        @cache
        def read(mode: int, index: int) -> Float32:
            scale = spec.operands[mode].block_scale
            if scale is None:
                return Float32(1.0)
            if scale.packed:
                assert scale.dtype == "float8_e8m0fnu", "other packed scales are never promoted"
                packed, byte = self.packed_word(k_tile, k, mode, firsts[mode] + index)
                if spec.promote_k > scale.group:  # see `MxDequant.e4m3_values`
                    return e8m0_to_float(largest_byte(packed)) * 2.0**-FP4_TO_FP8_POWER
                return e8m0_to_float((packed >> 8 * byte) & 0xFF)
            count = 2 if mode == 1 and runs[1] == 1 else 1  # a lane's columns come in pairs
            return load(mode, index & -count, count)[index % count]

        @cache
        def load(mode: int, index: int, count: int) -> cute.TensorSSA:
            address = self.address(k_tile.chunk, self._word(k_tile, k), mode, firsts[mode])
            if spec.operands[mode].input_dtype:
                group = k // cast(BlockScaleSpec, spec.mma_b.block_scale).group
                address = self.input_address(k_tile.stage, group, firsts[mode])
            return ptx.smem_tensor(address + 4 * index, Float32, count).load()

        @cache
        def both(of_a: int, of_b: int) -> Float32:
            return read(0, of_a) * read(1, of_b)

        return lambda i: both(index_a(value_coord(i)[0]), index_b(value_coord(i)[1]))

    # The producers' side.

    def load_chunk(
        self, chunk: PipelineState, params: GemmParams, origin: tuple[Int32, Int32], k_tile: Int32
    ) -> None:
        """Starts the copies of the chunk that begins at a K tile."""
        for mode, count in enumerate(self.spec.block_scales):
            if count and not self.spec.operands[mode].input_dtype:
                self.load_operand(chunk, params, mode, origin[mode], k_tile * self.spec.tile[2])

    @cute.jit
    def load_operand(
        self, chunk: PipelineState, params: GemmParams, mode: int, first_row: Int32, first_k: Int32
    ) -> None:
        """Each thread copies one word of every eighth row."""
        spec, gmem, operand = self.spec, params.operands[mode], self.spec.operands[mode]
        halves = 2 if const_expr(operand.gated) else 1
        scale, count = cast(BlockScaleSpec, operand.block_scale), spec.block_scales[mode]
        run, rows = operand.rows_per_scale(spec.tile[mode]), gmem.layout.rows
        first, word = div_mod(cute.arch.thread_idx()[0] & (SCALE_THREADS - 1), CHUNK_WORDS)
        column = div_mod(first_k + word * spec.scale_word_k, scale.group)[0]
        columns = ceil_div(params.k, scale.group)
        is_interior = Boolean(False)
        if const_expr(
            (scale.aligned_words or not scale.packed) and run == 1 and not operand.gathered
        ):
            last = column + 3 if const_expr(scale.packed) else column
            is_interior = (first_row + count <= rows) & (last < columns)
            targets = self._targets(self.address(chunk, word, mode, first), count)
            if is_interior:
                for half in cutlass.range_constexpr(halves):
                    own, row = params.of_row(spec, mode, first_row + 8 * half + first)
                    place = own.operands[mode], row, column, columns
                    if const_expr(scale.aligned_words):
                        _copy_interior(scale, targets[half::halves], *place)
                    if const_expr(operand.zero_point or not scale.aligned_words):
                        zeros = self.zero_point_address(chunk, word, first + 8 * half)
                        _convert_interior(operand, targets[half::halves], zeros, *place)
        if not is_interior:
            copy = _copy_bytes if const_expr(scale.packed) else _copy_float
            # More loads in flight would spill.
            unroll = 2 * scale.repeats if const_expr(scale.packed) else 4
            for index in cutlass.range(first, count, ROWS_PER_PASS, unroll=unroll):
                # The data is zero past the edges, so the last row's scale will do there.
                in_tile = _first_row_under(operand, run, index)
                source, at = params.of_row(spec, mode, cutlass.min(first_row + in_tile, rows - 1))
                if const_expr(operand.gathered):
                    at = cutlass.max(ptx.smem_tensor(self.token_address(index), Int32)[0], 0)
                target, at = self.address(chunk, word, mode, index), div_mod(at, scale.rows)[0]
                copy(scale, source.operands[mode], target, at, column, columns)
                if const_expr(operand.zero_point):
                    target = self.zero_point_address(chunk, word, index)
                    _copy_zero_point(scale, source.operands[mode], target, at, column, columns)

    def _targets(self, first: Int32, count: int) -> list[Int32]:
        return [first + 4 * self.position(index) for index in range(0, count, ROWS_PER_PASS)]


def _scale_index(operand: OperandSpec, run: int, row: Int) -> Int:
    """Which of a tile's scales covers one of its rows, where `run` rows share a scale."""
    if operand.gated and run > 1:  # the two halves' scales alternate
        return row // (2 * run) * 2 + ((row >> 3) & 1)
    return row // run


def _first_row_under(operand: OperandSpec, run: int, index: Int32) -> Int32:
    """The inverse of `_scale_index`."""
    return (index & -2) * run + 8 * (index & 1) if operand.gated and run > 1 else index * run


def scale_offset(
    scale: BlockScaleSpec, layout: OperandLayout, row: Int32, column: Int32, columns: Int32
) -> Int64:
    """Where a scale is in global memory, in elements."""
    if not scale.swizzled:
        return Int64(row) * layout.scale_row_stride + Int64(column) * layout.scale_k_stride
    return swizzled_offset(row, column, columns) * layout.scale_k_stride


def swizzled_offset(row: Int32, column: Int32, columns: Int32) -> Int64:
    block = (row >> 7) * ceil_div(columns, 4) + (column >> 2)
    within = (row & 31) * 16 + ((row >> 5) & 3) * 4 + (column & 3)
    return Int64(block) * 512 + Int64(within)


def e8m0_to_bf16x2(code: Int32) -> Int32:
    """Converts the two low bytes."""
    # Byte 0 is the subnormal 0x0040. Byte 255 starts as infinity, and x * 0 + x makes it NaN.
    return ptx.compute(
        "{ .reg .b32 x; max.bf16x2 x, {$r0}, {$r1}; fma.rn.bf16x2 {$w0}, x, {$r2}, x; }",
        Int32, ptx.prmt(code, Int32(0), 0x4140) << 7, Int32(0x00400040), Int32(0),
    )  # fmt: skip


def e8m0_to_float(byte: Int32) -> Float32:
    return (e8m0_to_bf16x2(byte) << 16).bitcast(Float32)


def largest_byte(word: Int32) -> Int32:
    return reduce(cutlass.max, (ptx.prmt(word, Int32(0), 0x4440 + i) for i in range(4)))


def load_float_scale(dtype: str, address: Int64, index: Int64 | int = 0) -> Float32:
    value = ptx.load_global(address, ptx.DTYPES[dtype], index)
    return e8m0_to_float(Int32(value) & 0xFF) if dtype == "float8_e8m0fnu" else Float32(value)


def _copy_interior(
    scale: BlockScaleSpec, targets: list[Int32], gmem: GmemOperand, row: Int32, column: Int32,
    columns: Int32,
) -> None:  # fmt: skip
    """The usual case. It is kept short, because each instruction here delays a consumer warp."""
    size, layout = itemsize(scale.dtype), gmem.layout
    row_stride = 16 * layout.scale_k_stride if scale.swizzled else layout.scale_row_stride
    for i, target in enumerate(targets):
        index = i * ROWS_PER_PASS
        if index == 0 or (scale.swizzled and index % 32 == 0):  # 32 swizzled rows have one stride
            address = gmem.scale + size * scale_offset(scale, layout, row + index, column, columns)
        ptx.cp_async(target, address, 4)
        address += size * ROWS_PER_PASS * row_stride


def _convert_interior(
    operand: OperandSpec, targets: list[Int32], zeros: Int32, gmem: GmemOperand, row: Int32,
    column: Int32, columns: Int32,
) -> None:  # fmt: skip
    """The same for narrow float scales and for zero points, which `cp.async` cannot widen."""
    scale, step = cast(BlockScaleSpec, operand.block_scale), ROWS_PER_PASS << operand.gated
    offset = scale_offset(scale, gmem.layout, row, column, columns)
    for first in range(0, len(targets), LOADS_IN_FLIGHT):
        loaded = []
        for i, target in list(enumerate(targets))[first : first + LOADS_IN_FLIGHT]:
            if not scale.aligned_words:
                loaded.append((target, load_float_scale(scale.dtype, gmem.scale, offset)))
            if operand.zero_point:
                loaded.append((zeros + i * step, ptx.load_global(gmem.zero_point, Uint8, offset)))
            offset += ROWS_PER_PASS * gmem.layout.scale_row_stride
        for target, value in loaded:
            ptx.smem_tensor(target, type(value))[0] = value


def _copy_float(
    scale: BlockScaleSpec, gmem: GmemOperand, target: Int32, row: Int32, column: Int32,
    columns: Int32,
) -> None:  # fmt: skip
    offset = scale_offset(scale, gmem.layout, row, cutlass.min(column, columns - 1), columns)
    if scale.aligned_words:
        ptx.cp_async(target, gmem.scale + 4 * offset, 4)
        return
    ptx.smem_tensor(target, Float32)[0] = load_float_scale(scale.dtype, gmem.scale, offset)


def _copy_zero_point(
    scale: BlockScaleSpec, gmem: GmemOperand, target: Int32, row: Int32, column: Int32,
    columns: Int32,
) -> None:  # fmt: skip
    offset = scale_offset(scale, gmem.layout, row, cutlass.min(column, columns - 1), columns)
    ptx.smem_tensor(target, Uint8)[0] = ptx.load_global(gmem.zero_point, Uint8, offset)


def _copy_bytes(
    scale: BlockScaleSpec, gmem: GmemOperand, target: Int32, row: Int32, column: Int32,
    columns: Int32,
) -> None:  # fmt: skip
    def offset(at: Int32) -> Int64:
        return scale_offset(scale, gmem.layout, row, at, columns)

    # Scales past K become zero, because padding may hold NaN, which zero data would not cancel.
    if scale.aligned_words:
        valid = cutlass.max(cutlass.min(columns - column, 4), 0)
        ptx.cp_async(target, gmem.scale + offset(cutlass.min(column, (columns - 1) & -4)), 4, valid)
        return
    word = Int32(0)
    for i in range(0, 4, scale.repeats):
        stored = div_mod(cutlass.min(column + i, columns - 1), scale.repeats)[0]
        byte = Int32(ptx.load_global(gmem.scale, Uint8, offset(stored))) & 0xFF
        copies = byte * (0x01010101 >> 8 * (4 - scale.repeats))
        word |= cutlass.select_(column + i < columns, copies, Int32(0)) << 8 * i
    ptx.smem_tensor(target, Int32)[0] = word
