"""RMSNorm, with any residual after it and any quantiser. A CTA holds one row in registers."""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import current_stream, fake_tensor
from cutegemm.common.device.layout import ALL_LANES
from cutegemm.common.device.ptx import ceil_div, div_mod
from cutegemm.common.device.quantize import THREAD_K, amax_of, scale_down
from cutegemm.common.device.scales import swizzled_offset
from cutegemm.common.host.memory_bound import QuantizeSpec
from cutegemm.common.host.norm import RmsNormSpec
from cutegemm.core.norm import MAX_ROW_IN_REGISTERS
from cutegemm.formats.numeric import itemsize


class NormParams(NamedTuple):
    gain: Int64
    out: Int64
    scale: Int64
    x: Int64
    residual: Int64
    k: Int32
    eps: Float32
    offset: Float32


def entry(spec: RmsNormSpec) -> tuple[object, ...]:
    inputs = *[Int64(0)] * 4, Int32(0), Int32(0), Float32(0), Float32(0)
    return RmsNormKernel(spec), fake_tensor(spec.gain_dtype, 1), *inputs, current_stream()


class RmsNormKernel:
    def __init__(self, spec: RmsNormSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(
        self, gain: cute.Tensor, out: Int64, scale: Int64, x: Int64, residual: Int64, rows: Int32,
        k: Int32, eps: Float32, offset: Float32, stream: CUstream,
    ) -> None:  # fmt: skip
        params = NormParams(gain.iterator.toint(), out, scale, x, residual, k, eps, offset)
        self.kernel(params).launch(
            grid=(rows, 1, 1),
            block=(32 * ceil_div(k, 32 * THREAD_K), 1, 1),
            max_number_threads=(MAX_ROW_IN_REGISTERS // THREAD_K, 1, 1),
            preferred_smem_carveout=25,
            use_pdl=self.spec.pdl,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, params: NormParams) -> None:
        spec, row = self.spec, cute.arch.block_idx()[0]
        scratch = ptx.allocate_bytes(SmemAllocator(), 256, 128)
        column = THREAD_K * cute.arch.thread_idx()[0]
        start, is_inside = Int64(row) * params.k + column, column < params.k
        gain = params.gain + itemsize(spec.gain_dtype) * column
        if const_expr(spec.pdl):
            ptx.prefetch_to_l2(gain, is_inside)
            # Letting the next product start before this wait makes a decoder layer 13% slower.
            ptx.wait_for_previous_kernel()
        values = self.load(params.x, start, is_inside)
        gains = ptx.load_floats(gain, spec.gain_dtype, THREAD_K, is_inside)
        squares = _over_row(reduce(add, [x * x for x in values]), add, scratch)
        inverse = cute.math.rsqrt(squares / Float32(params.k) + params.eps)
        inverse = cutlass.select_(is_inside, inverse, Float32(0.0))
        values = [values[i] * inverse * (gains[i] + params.offset) for i in range(THREAD_K)]
        if const_expr(spec.residual):
            values = list(map(add, values, self.load(params.residual, start, is_inside)))
        words, size = ptx.to_words(values, spec.dtype), itemsize(spec.dtype)
        if const_expr(spec.quantizer):
            rounded = ptx.to_floats(words, spec.dtype)
            words, size = _quantized(spec.quantizer, params, rounded, scratch + 128), 1
        for i in cutlass.range_constexpr(0, len(words), 4):
            ptx.store_global(params.out + size * start + 4 * i, words[i : i + 4], is_inside)

    def load(self, x: Int64, start: Int64, is_inside: Boolean) -> list[Float32]:
        dtype = self.spec.dtype
        return ptx.load_floats(x + itemsize(dtype) * start, dtype, THREAD_K, is_inside)


def _quantized(
    spec: QuantizeSpec | None, params: NormParams, values: list[Float32], scratch: Int32
) -> list[Int32]:
    """Stores the scales, and returns this thread's values in 8 bits."""
    assert spec is not None
    row, column = cute.arch.block_idx()[0], THREAD_K * cute.arch.thread_idx()[0]
    if spec.group:
        amax, groups = amax_of(values, spec.group // THREAD_K), ceil_div(params.k, spec.group)
        group, within = div_mod(column, spec.group)
        offset = Int64(row) * groups + group
        offset = swizzled_offset(row, group, groups) if spec.swizzled else offset
    else:
        amax, offset, within = _over_row(amax_of(values), ptx.max_nan, scratch), Int64(row), column
    scale, quotients = scale_down(values, amax, spec.routine, spec.out_dtype, spec.carry)
    size, stores = 1 if spec.routine == "mx" else 4, (within == 0) & (column < params.k)
    ptx.store_global(params.scale + size * offset, [scale], stores, size)
    return ptx.to_words(quotients, spec.out_dtype)


def _over_row(
    value: Float32, combine: Callable[[Float32, Float32], Float32], scratch: Int32
) -> Float32:
    """A reduction over the CTA, for which 0 changes nothing."""
    by_warp, lane = ptx.smem_tensor(scratch, Float32, 32), cute.arch.lane_idx()
    by_warp[cute.arch.warp_idx()] = ptx.all_reduce(value, combine, ALL_LANES)
    cute.arch.sync_threads()
    own = cutlass.select_(32 * lane < cute.arch.block_dim()[0], by_warp[lane], Float32(0.0))
    return ptx.all_reduce(own, combine, ALL_LANES)
