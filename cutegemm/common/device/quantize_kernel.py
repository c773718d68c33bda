"""Quantises activations to 8 bits, with the same bits as `reference/memory_bound.py`.

Each thread takes 16 adjacent values. The lanes of one group find their largest magnitude with
shuffles. Where a scale covers a whole row, a CTA takes that row and its warps use shared memory.
"""

from functools import reduce
from math import inf, log2

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, Uint8, const_expr, cute
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import current_stream, fake_tensor
from cutegemm.common.device.layout import ALL_LANES
from cutegemm.common.device.ptx import ceil_div, div_mod
from cutegemm.common.device.scales import swizzled_offset
from cutegemm.common.host.memory_bound import QuantizeSpec
from cutegemm.formats.descriptors import MIN_AMAX
from cutegemm.formats.numeric import itemsize, largest

THREAD_K = 16
GROUP_THREADS = 128
MAX_ROW_THREADS = 576  # two such CTAs on an SM leave 56 registers for each thread


def entry(spec: QuantizeSpec) -> tuple[object, ...]:
    inputs = fake_tensor(spec.out_dtype), Int32(0), *[Int64(0)] * 4
    return QuantizeKernel(spec), *inputs, current_stream()


class QuantizeKernel:
    def __init__(self, spec: QuantizeSpec) -> None:
        self.spec, self.largest = spec, largest(getattr(torch, spec.out_dtype))
        self.lanes = (spec.group or THREAD_K) // THREAD_K  # that share a scale

    @cute.jit
    def __call__(
        self, out: cute.Tensor, rows: Int32, scale: Int64, x: Int64, pitch: Int64, amax: Int64,
        stream: CUstream,
    ) -> None:  # fmt: skip
        spec, data, k = self.spec, out.iterator.toint(), out.shape[1]
        if const_expr(spec.rows and not spec.group):
            threads = cutlass.min(32 * ceil_div(k, 32 * 2 * THREAD_K), MAX_ROW_THREADS)
            self.quantize_rows(data, scale, x, pitch, k).launch(
                grid=(rows, 1, 1), block=(threads, 1, 1), min_blocks_per_mp=2,
                max_number_threads=(MAX_ROW_THREADS, 1, 1), preferred_smem_carveout=25,
                use_pdl=spec.pdl, stream=stream,
            )  # fmt: skip
        else:
            groups = ceil_div(k, self.lanes * THREAD_K)
            ctas = (Int64(rows) * groups * self.lanes + GROUP_THREADS - 1) // GROUP_THREADS
            self.quantize_groups(data, scale, x, pitch, amax, rows, k, groups).launch(
                grid=(Int32(ctas), 1, 1), block=(GROUP_THREADS, 1, 1), use_pdl=spec.pdl,
                stream=stream,
            )  # fmt: skip

    @cute.kernel
    def quantize_groups(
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
            divisor = self.float_scale(ptx.load_global(tensor_amax, Float32))
            ptx.store_global(scale, [divisor], index == 0)
            values = [ptx.div_rn(value, divisor) for value in values]  # a quotient may overflow
        else:
            amax = ptx.all_reduce(_amax(values), ptx.max_nan, ALL_LANES[: int(log2(self.lanes))])
            if const_expr(spec.routine == "mx"):
                code, inverse = self.mx_scale(amax)
                offset = swizzled_offset(row, group, groups) if spec.swizzled else Int64(index)
                if is_inside & (lane == 0):
                    ptx.gmem_tensor(scale + offset, Uint8, 1)[0] = Uint8(code)
                values = [value * inverse for value in values]
            else:
                divisor = self.float_scale(amax)
                ptx.store_global(scale + 4 * Int64(index), [divisor], is_inside & (lane == 0))
                values = _divide(values, divisor)
        self.store(data + Int64(row) * k + column, values, is_inside)

    @cute.kernel
    def quantize_rows(self, data: Int64, scale: Int64, x: Int64, pitch: Int64, k: Int32) -> None:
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
        amax = _amax(values + more_values)
        for column in cutlass.range(second + step, k, step, unroll=1):
            amax = ptx.max_nan(amax, _amax(self.load(x, row * pitch + column, column < k)))
        warp_maxima[cute.arch.warp_idx()] = ptx.all_reduce(amax, ptx.max_nan, ALL_LANES)
        cute.arch.sync_threads()
        amax = warp_maxima[cutlass.min(cute.arch.lane_idx(), (threads >> 5) - 1)]
        divisor = self.float_scale(ptx.all_reduce(amax, ptx.max_nan, ALL_LANES))
        ptx.store_global(scale + 4 * row, [divisor], first == 0)
        self.store(data + row * k + first, _divide(values, divisor), first < k)
        self.store(data + row * k + second, _divide(more_values, divisor), second < k)
        for column in cutlass.range(second + step, k, step, unroll=1):
            quotients = _divide(self.load(x, row * pitch + column, column < k), divisor)
            self.store(data + row * k + column, quotients, column < k)

    def wait_for_input(self) -> None:
        if self.spec.pdl:
            cute.arch.griddepcontrol_wait()
            cute.arch.griddepcontrol_launch_dependents()

    def load(self, x: Int64, offset: Int64, predicate: Boolean) -> list[Float32]:
        dtype = self.spec.dtype
        return ptx.load_floats(x + itemsize(dtype) * offset, dtype, THREAD_K, predicate)

    def store(self, address: Int64, values: list[Float32], predicate: Boolean) -> None:
        words = [
            ptx.pack_bytes(values[i : i + 4], self.spec.out_dtype) for i in range(0, THREAD_K, 4)
        ]
        ptx.store_global(address, words, predicate)

    def float_scale(self, amax: Float32) -> Float32:
        return ptx.div_rn(ptx.max_nan(amax, Float32(MIN_AMAX)), self.largest)

    def mx_scale(self, amax: Float32) -> tuple[Int32, Float32]:
        """The scale's E8M0 code, and its exact inverse. Infinity and NaN give NaN for both."""
        exponent = (amax.bitcast(Int32) >> 23) & 255
        code, is_nan = cutlass.max(exponent - int(log2(self.largest)), 0), exponent == 255
        inverse = cutlass.select_(is_nan, Int32(0x7FFFFFFF), (254 - code) << 23)
        return cutlass.select_(is_nan, exponent, code), inverse.bitcast(Float32)


def _amax(values: list[Float32]) -> Float32:
    return reduce(ptx.max_nan, map(ptx.fabs, values))


def _divide(values: list[Float32], divisor: Float32) -> list[Float32]:
    """Divides as IEEE does, at half the cost where many values share a divisor.

    Each round corrects the quotient by its exact remainder. The signs keep -0, and a divisor of
    infinity gives zeros.
    """
    inverse, finite = ptx.div_rn(1.0, divisor), cutlass.select_(divisor == inf, Float32(0), divisor)
    correct = "fma.rn.f32 r, q, {$r2}, x; fma.rn.f32 q, r, y, q;"
    start = "neg.f32 x, {$r0}; neg.f32 y, {$r1}; mul.rn.f32 q, {$r0}, {$r1};"
    code = f"{{ .reg .f32 x, y, q, r; {start} {correct} {correct} mov.f32 {{$w0}}, q; }}"
    return [ptx.compute(code, Float32, value, inverse, finite) for value in values]
