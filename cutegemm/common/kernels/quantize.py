"""The kernel that quantises activations to 8 bits.

Each thread takes 16 adjacent values. The lanes of one group find their largest magnitude with
shuffles. Where a scale covers a whole row, a CTA takes that row and its warps use shared memory.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import current_stream, fake_tensor
from cutegemm.common.device.layout import ALL_LANES
from cutegemm.common.device.ptx import ceil_div, div_mod
from cutegemm.common.device.quantize import THREAD_K, amax_of, divide, float_scale, scale_down
from cutegemm.common.device.scales import swizzled_offset
from cutegemm.common.host.memory_bound import QuantizeSpec
from cutegemm.formats.numeric import itemsize

GROUP_THREADS = 128
MAX_ROW_THREADS = 576  # two such CTAs on an SM leave 56 registers for each thread


class Place(NamedTuple):
    """Where a thread's values start, in a matrix of K columns."""

    row: Int32
    column: Int32
    k: Int32
    is_inside: Boolean


def quantize_groups(
    spec: QuantizeSpec | None, values: list[Float32], scales: Int64, place: Place
) -> list[Int32]:
    """Stores the scales, and returns the thread's values in 8 bits. Adjacent lanes share groups."""
    assert spec is not None
    amax, size = amax_of(values, spec.group // THREAD_K), 1 if spec.routine == "mx" else 4
    scale, quotients = scale_down(values, amax, spec.routine, spec.out_dtype, spec.carry)
    (group, within), groups = div_mod(place.column, spec.group), ceil_div(place.k, spec.group)
    offset = Int64(place.row) * groups + group
    offset = swizzled_offset(place.row, group, groups) if spec.swizzled else offset
    ptx.store_global(scales + size * offset, [scale], place.is_inside & (within == 0), size)
    return ptx.to_words(quotients, spec.out_dtype)


def entry(spec: QuantizeSpec) -> tuple[object, ...]:
    inputs = fake_tensor(spec.out_dtype), Int32(0), *[Int64(0)] * 4
    return QuantizeKernel(spec), *inputs, current_stream()


class QuantizeKernel:
    def __init__(self, spec: QuantizeSpec) -> None:
        self.spec = spec
        self.lanes = (spec.group or THREAD_K) // THREAD_K  # that share a scale

    @cute.jit
    def __call__(
        self, out: cute.Tensor, rows: Int32, scale: Int64, x: Int64, pitch: Int64, amax: Int64,
        stream: CUstream,
    ) -> None:  # fmt: skip
        spec, data, k = self.spec, out.iterator.toint(), out.shape[1]
        if const_expr(spec.rows and not spec.group):
            threads = cutlass.min(32 * ceil_div(k, 32 * 2 * THREAD_K), MAX_ROW_THREADS)
            self.by_row(data, scale, x, pitch, k).launch(
                grid=(rows, 1, 1), block=(threads, 1, 1), min_blocks_per_mp=2,
                max_number_threads=(MAX_ROW_THREADS, 1, 1), preferred_smem_carveout=25,
                use_pdl=spec.pdl, stream=stream,
            )  # fmt: skip
        else:
            groups = ceil_div(k, self.lanes * THREAD_K)
            ctas = (Int64(rows) * groups * self.lanes + GROUP_THREADS - 1) // GROUP_THREADS
            self.by_group(data, scale, x, pitch, amax, rows, k, groups).launch(
                grid=(Int32(ctas), 1, 1), block=(GROUP_THREADS, 1, 1), use_pdl=spec.pdl,
                stream=stream,
            )  # fmt: skip

    @cute.kernel
    def by_group(
        self, data: Int64, scale: Int64, x: Int64, pitch: Int64, tensor_amax: Int64, rows: Int32,
        k: Int32, groups: Int32,
    ) -> None:  # fmt: skip
        """A CTA takes the next groups, whichever rows they are in."""
        spec, (own_group, lane) = self.spec, div_mod(cute.arch.thread_idx()[0], self.lanes)
        index = cute.arch.block_idx()[0] * (GROUP_THREADS // self.lanes) + own_group
        row, group = div_mod(index, groups)
        column = (group * self.lanes + lane) * THREAD_K
        is_inside = (row < rows) & (column < k)
        self.wait_for_input()
        values = self.load(x, row * pitch + column, is_inside)
        if const_expr(not spec.rows):
            amax = ptx.load_global(tensor_amax, Float32)
            divisor, values = scale_down(values, amax, "calibrated", spec.out_dtype)
            ptx.store_global(scale, [divisor], index == 0)
            words = ptx.to_words(values, spec.out_dtype)
        else:
            words = quantize_groups(spec, values, scale, Place(row, column, k, is_inside))
        ptx.store_global(data + Int64(row) * k + column, words, is_inside)

    @cute.kernel
    def by_row(self, data: Int64, scale: Int64, x: Int64, pitch: Int64, k: Int32) -> None:
        """Only the values past the first 32 of each thread are read twice.

        With only 16 in registers, an SM would have too few loads in flight.
        """
        row, threads = Int64(cute.arch.block_idx()[0]), cute.arch.block_dim()[0]
        first, step = cute.arch.thread_idx()[0] * THREAD_K, threads * THREAD_K
        warp_maxima = ptx.smem_tensor(ptx.allocate_bytes(SmemAllocator(), 128, 128), Float32, 32)
        self.wait_for_input()
        second = first + step
        values = self.load(x, row * pitch + first, first < k)
        more_values = self.load(x, row * pitch + second, second < k)
        amax = amax_of(values + more_values)
        for column in cutlass.range(second + step, k, step, unroll=1):
            amax = ptx.max_nan(amax, amax_of(self.load(x, row * pitch + column, column < k)))
        warp_maxima[cute.arch.warp_idx()] = ptx.all_reduce(amax, ptx.max_nan, ALL_LANES)
        cute.arch.sync_threads()
        amax = warp_maxima[cutlass.min(cute.arch.lane_idx(), (threads >> 5) - 1)]
        divisor = float_scale(ptx.all_reduce(amax, ptx.max_nan, ALL_LANES), self.spec.out_dtype)
        ptx.store_global(scale + 4 * row, [divisor], first == 0)
        self.store(data + row * k + first, divide(values, divisor), first < k)
        self.store(data + row * k + second, divide(more_values, divisor), second < k)
        for column in cutlass.range(second + step, k, step, unroll=1):
            quotients = divide(self.load(x, row * pitch + column, column < k), divisor)
            self.store(data + row * k + column, quotients, column < k)

    def wait_for_input(self) -> None:
        if self.spec.pdl:
            ptx.wait_for_previous_kernel()

    def load(self, x: Int64, offset: Int64, predicate: Boolean) -> list[Float32]:
        dtype = self.spec.dtype
        return ptx.load_floats(x + itemsize(dtype) * offset, dtype, THREAD_K, predicate)

    def store(self, address: Int64, values: list[Float32], predicate: Boolean) -> None:
        ptx.store_global(address, ptx.to_words(values, self.spec.out_dtype), predicate)
