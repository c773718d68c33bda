"""Quantises a matrix and its transpose to FP8 in one pass, for training.

A CTA brings 128 x 128 values into shared memory, and reads them along the rows and then along the
columns. Either way, eight lanes take the 128 values of a line.
"""

from collections.abc import Sequence
from functools import reduce
from operator import mul
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.epilogue import ACTIVATIONS, GATE_GRADIENTS
from cutegemm.common.device.launch import current_stream, fake_tensor
from cutegemm.common.device.ptx import Int, ceil_div, div_mod
from cutegemm.common.device.quantize import THREAD_K, amax_of, scale_down
from cutegemm.common.host.memory_bound import BothWaysSpec
from cutegemm.formats.descriptors import FORMATS, mx_carry
from cutegemm.formats.numeric import itemsize

FP8 = "float8_e4m3fn"
BLOCK, THREADS = 128, 128  # so that six CTAs fit on an SM, and some are always loading
ROWS_IN_FLIGHT = 4  # for each thread, where it applies a gate
LANES = BLOCK // THREAD_K
LINES = THREADS // LANES  # that the CTA takes at a time


class Result(NamedTuple):
    """One of the two results, and where this CTA's block starts in it."""

    data: Int64
    scale: Int64
    rows: Int32
    k: Int32
    first_row: Int32
    first_k: Int32


def entry(spec: BothWaysSpec) -> tuple[object, ...]:
    return BothWaysKernel(spec), fake_tensor(FP8), *[Int64(0)] * 7, Int32(0), current_stream()


class BothWaysKernel:
    def __init__(self, spec: BothWaysSpec) -> None:
        self.spec, self.size = spec, itemsize(spec.dtype)
        self.formats = [FORMATS[name] for name in spec.formats]

    @cute.jit
    def __call__(
        self, out: cute.Tensor, scale: Int64, data_t: Int64, scale_t: Int64, x: Int64,
        valid_rows: Int64, dy: Int64, pitch: Int64, padded_rows: Int32, stream: CUstream,
    ) -> None:  # fmt: skip
        rows, k = out.shape
        addresses = out.iterator.toint(), scale, data_t, scale_t
        self.kernel(*addresses, x, valid_rows, dy, pitch, rows, k, padded_rows).launch(
            grid=(ceil_div(rows, BLOCK) * ceil_div(k, BLOCK), 1, 1), block=(THREADS, 1, 1),
            min_blocks_per_mp=768 // THREADS, preferred_smem_carveout=100, stream=stream,
        )  # fmt: skip

    @cute.kernel
    def kernel(
        self, data: Int64, scale: Int64, data_t: Int64, scale_t: Int64, x: Int64, valid_rows: Int64,
        dy: Int64, pitch: Int64, rows: Int32, k: Int32, padded_rows: Int32,
    ) -> None:  # fmt: skip
        smem, dtype, per_word = SmemAllocator(), self.spec.dtype, 4 // self.size
        tile = ptx.allocate_bytes(smem, BLOCK * BLOCK * self.size, 128)
        maxima = ptx.smem_tensor(ptx.allocate_bytes(smem, THREADS // 8, 32), Float32, THREADS // 32)
        down, across = div_mod(cute.arch.block_idx()[0], ceil_div(k, BLOCK))
        if const_expr(self.spec.backward):  # neighbours take the two halves, and share loads in L2
            across = (across >> 1) + (across & 1) * div_mod(k, 2 * BLOCK)[0]
        result = Result(data, scale, rows, k, BLOCK * down, BLOCK * across)
        transposed = Result(data_t, scale_t, k, padded_rows, BLOCK * across, BLOCK * down)
        line, lane = div_mod(cute.arch.thread_idx()[0], LANES)
        end = rows
        if valid_rows != 0:
            end = cutlass.min(ptx.load_global(valid_rows, Int32), rows)
        if const_expr(self.spec.gate is None):
            self.load(tile, x, pitch, result._replace(rows=end))
        else:
            self.load_gated(tile, x, dy, pitch, result._replace(rows=end))
        cute.arch.sync_threads()

        block_amax = Float32(0.0)
        if const_expr(any(x.rows > 1 for x in self.formats)):
            for row in cutlass.range(line, BLOCK, LINES, unroll=1):
                block_amax = amax_of([block_amax, *self.read_row(tile, row, lane)])
            maxima[cute.arch.warp_idx()] = amax_of([block_amax], 32)
            cute.arch.sync_threads()
            block_amax = amax_of([maxima[lane & (THREADS // 32 - 1)]], THREADS // 32)
        for row in cutlass.range(line, BLOCK, LINES, unroll=1):
            self.store(result, 0, row, lane, self.read_row(tile, row, lane), block_amax)
        for word in cutlass.range(line, BLOCK // per_word, LINES, unroll=1):
            places = [self.address(tile, THREAD_K * lane + i, 4 * word) for i in range(THREAD_K)]
            values = ptx.to_floats([ptx.smem_tensor(x, Int32)[0] for x in places], dtype)
            for i in cutlass.range_constexpr(per_word):
                column = per_word * word + i
                self.store(transposed, 1, column, lane, values[i::per_word], block_amax)

    def address(self, tile: Int32, row: Int32, byte: Int) -> Int32:
        """The lanes that read down a column are 16 rows apart, so the swizzle follows those."""
        return tile + row * (BLOCK * self.size) + (byte ^ (row & -THREAD_K))

    def load(self, tile: Int32, x: Int64, pitch: Int64, result: Result) -> None:
        """What is past an edge becomes zero."""
        line_bytes = BLOCK * self.size
        first, byte = div_mod(16 * cute.arch.thread_idx()[0], line_bytes)
        column = result.first_k + div_mod(byte, self.size)[0]
        for down in range(0, BLOCK, 16 * THREADS // line_bytes):
            row = result.first_row + first + down
            valid = 16 * Int32((row < result.rows) & (column < result.k))
            source = x + (Int64(row) * pitch + Int64(column)) * self.size
            ptx.cp_async(self.address(tile, first + down, byte), source, 16, valid)
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)

    @cute.jit
    def load_gated(self, tile: Int32, x: Int64, dy: Int64, pitch: Int64, result: Result) -> None:
        """The gate's result, or a block of the gradient of one of its halves."""
        if const_expr(not self.spec.backward):
            self.compute(tile, x, dy, pitch, result, "result")
        elif 2 * result.first_k < result.k:
            self.compute(tile, x, dy, pitch, result._replace(k=result.k >> 1), "d_gate")
        else:
            half = result._replace(k=result.k >> 1, first_k=result.first_k - (result.k >> 1))
            self.compute(tile, x, dy, pitch, half, "d_up")

    @cute.jit
    def compute(
        self, tile: Int32, x: Int64, dy: Int64, pitch: Int64, half: Result, which: Constexpr[str]
    ) -> None:
        step = 16 * THREADS // (BLOCK * self.size)
        first, byte = div_mod(16 * cute.arch.thread_idx()[0], BLOCK * self.size)
        for start in cutlass.range(first, BLOCK, ROWS_IN_FLIGHT * step, unroll=1):
            lines = [start + i * step for i in range(ROWS_IN_FLIGHT)]
            loaded = [self.load_factors(x, dy, pitch, half, line, byte, which) for line in lines]
            for i in cutlass.range_constexpr(ROWS_IN_FLIGHT):
                self.store_gated(self.address(tile, lines[i], byte), loaded[i], which)

    def load_factors(
        self, x: Int64, dy: Int64, pitch: Int64, half: Result, line: Int32, byte: Int32, which: str
    ) -> list[Sequence[Int32]]:
        """Sixteen bytes of the gate, then of each tensor that multiplies it."""
        row, offset = half.first_row + line, Int64(half.first_k * self.size + byte)
        gate = x + Int64(row) * pitch * self.size + offset
        up, gradient = (
            gate + Int64(half.k * self.size),
            dy + Int64(row) * half.k * self.size + offset,
        )
        others = {"result": [up], "d_gate": [up, gradient], "d_up": [gradient]}[which]
        return [ptx.load_words(address, 16, row < half.rows) for address in (gate, *others)]

    def store_gated(self, address: Int32, loaded: list[Sequence[Int32]], which: str) -> None:
        dtype, vector = self.spec.dtype, cute.make_rmem_tensor(4, Int32)
        function = (
            GATE_GRADIENTS[str(self.spec.gate)]
            if which == "d_gate"
            else ACTIVATIONS[self.spec.gate]
        )
        columns = zip(*(ptx.to_floats(words, dtype) for words in loaded), strict=True)
        values = [function(gate, reduce(mul, others)) for gate, *others in columns]
        for i, word in enumerate(ptx.to_words(values, dtype)):
            vector[i] = word
        ptx.smem_tensor(address, Int32, 4).store(vector.load())

    def read_row(self, tile: Int32, row: Int32, lane: Int32) -> list[Float32]:
        size = THREAD_K * self.size
        places = [self.address(tile, row, lane * size + i) for i in range(0, size, 16)]
        vectors = [ptx.smem_tensor(place, Int32, 4).load() for place in places]
        return ptx.to_floats([vector[i] for vector in vectors for i in range(4)], self.spec.dtype)

    def store(
        self, result: Result, side: int, line: Int32, lane: Int32, values: list[Float32],
        block_amax: Float32,
    ) -> None:  # fmt: skip
        format = self.formats[side]
        lanes, size = format.group // THREAD_K, format.scale_dtypes[0].itemsize
        amax = block_amax if format.rows > 1 else amax_of(values, lanes)
        scale, quotients = scale_down(values, amax, format.routine, FP8, mx_carry(format))
        row, k = result.first_row + line, result.first_k + THREAD_K * lane
        is_inside = (row < result.rows) & (k < result.k)
        target = result.data + Int64(row) * result.k + Int64(k)
        ptx.store_global(target, ptx.to_words(quotients, FP8), is_inside)
        scale_row, within = div_mod(row, format.rows)
        groups, group = ceil_div(result.k, format.group), div_mod(k, format.group)[0]
        address = result.scale + size * (Int64(scale_row) * groups + Int64(group))
        is_first = ((lane & (lanes - 1)) == 0) & (within == 0)
        ptx.store_global(address, [scale], is_inside & is_first, size)
