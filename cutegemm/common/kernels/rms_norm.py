"""RMSNorm, with any `PostNorm` before it, and any residual and quantiser after it.

A CTA holds one row in registers.
"""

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
from cutegemm.common.device.ptx import ceil_div
from cutegemm.common.device.quantize import THREAD_K, amax_of, scale_down
from cutegemm.common.host.memory_bound import QuantizeSpec
from cutegemm.common.host.norm import RmsNormSpec
from cutegemm.common.kernels.quantize import Place, quantize_groups
from cutegemm.core.norm import MAX_ROW_IN_REGISTERS
from cutegemm.formats.numeric import itemsize

SCRATCH_BYTES = 128  # for one reduction over the CTA


class Norm(NamedTuple):
    x: Int64
    residual: Int64
    gain: Int64
    eps: Float32
    offset: Float32


class Result(NamedTuple):
    data: Int64
    scale: Int64
    k: Int32


def entry(spec: RmsNormSpec) -> tuple[object, ...]:
    inputs = *[Int64(0)] * 4, Int32(0), Int32(0), Float32(0), Float32(0)
    gain, post_norm = fake_tensor(spec.gain_dtype, 1), (*[Int64(0)] * 3, Float32(0), Float32(0))
    return RmsNormKernel(spec), gain, *inputs, *post_norm, current_stream()


class RmsNormKernel:
    def __init__(self, spec: RmsNormSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(
        self, gain: cute.Tensor, out: Int64, scale: Int64, x: Int64, residual: Int64, rows: Int32,
        k: Int32, eps: Float32, offset: Float32, branch: Int64, post_residual: Int64,
        post_gain: Int64, post_eps: Float32, post_offset: Float32, stream: CUstream,
    ) -> None:  # fmt: skip
        norm = Norm(x, residual, gain.iterator.toint(), eps, offset)
        post_norm = Norm(branch, post_residual, post_gain, post_eps, post_offset)
        self.kernel(Result(out, scale, k), norm, post_norm).launch(
            grid=(rows, 1, 1),
            block=(32 * ceil_div(k, 32 * THREAD_K), 1, 1),
            max_number_threads=(MAX_ROW_IN_REGISTERS // THREAD_K, 1, 1),
            preferred_smem_carveout=25,
            use_pdl=self.spec.pdl,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, result: Result, norm: Norm, post_norm: Norm) -> None:
        spec, scratch = self.spec, ptx.allocate_bytes(SmemAllocator(), 3 * SCRATCH_BYTES, 128)
        column = THREAD_K * cute.arch.thread_idx()[0]
        row = Row(spec, Int64(cute.arch.block_idx()[0]) * result.k + column, column, result.k)
        if const_expr(spec.pdl):
            for each in cutlass.range_constexpr(1 + spec.post_norm):
                ptx.prefetch_to_l2(row.address_of_gain((norm, post_norm)[each]), row.is_inside)
            # Letting the next product start before this wait makes a decoder layer 13% slower.
            ptx.wait_for_previous_kernel()
        if const_expr(spec.post_norm):
            words = row.normalized(row.load(post_norm.x), post_norm, True, scratch + SCRATCH_BYTES)
            row.store(norm.x, words)
            values = ptx.to_floats(words, spec.dtype)
        else:
            values = row.load(norm.x)
        words = row.normalized(values, norm, spec.residual, scratch)
        if const_expr(spec.quantizer):
            rounded = ptx.to_floats(words, spec.dtype)
            words = _quantized(spec.quantizer, result, rounded, scratch + 2 * SCRATCH_BYTES)
        row.store(result.data, words)


class Row(NamedTuple):
    """A thread's part of its CTA's row."""

    spec: RmsNormSpec
    start: Int64  # in values, from the start of a tensor
    column: Int32
    k: Int32

    @property
    def is_inside(self) -> Boolean:
        return self.column < self.k

    def address_of_gain(self, norm: Norm) -> Int64:
        return norm.gain + itemsize(self.spec.gain_dtype) * self.column

    def load(self, x: Int64) -> list[Float32]:
        dtype = self.spec.dtype
        return ptx.load_floats(x + itemsize(dtype) * self.start, dtype, THREAD_K, self.is_inside)

    def store(self, out: Int64, words: list[Int32]) -> None:
        first = out + (4 * len(words) // THREAD_K) * self.start
        for i in range(0, len(words), 4):
            ptx.store_global(first + 4 * i, words[i : i + 4], self.is_inside)

    def normalized(
        self, values: list[Float32], norm: Norm, adds: bool, scratch: Int32
    ) -> list[Int32]:
        """The result, rounded to the dtype of `x`."""
        spec, is_inside = self.spec, self.is_inside
        gains = ptx.load_floats(self.address_of_gain(norm), spec.gain_dtype, THREAD_K, is_inside)
        squares = _over_row(reduce(add, [x * x for x in values]), add, scratch)
        inverse = cute.math.rsqrt(squares / Float32(self.k) + norm.eps)
        inverse = cutlass.select_(is_inside, inverse, Float32(0.0))
        values = [values[i] * inverse * (gains[i] + norm.offset) for i in range(THREAD_K)]
        if adds:
            values = list(map(add, values, self.load(norm.residual)))
        return ptx.to_words(values, spec.dtype)


def _quantized(
    spec: QuantizeSpec | None, result: Result, values: list[Float32], scratch: Int32
) -> list[Int32]:
    """Stores the scales, and returns this thread's values in 8 bits."""
    assert spec is not None
    row, column = cute.arch.block_idx()[0], THREAD_K * cute.arch.thread_idx()[0]
    if spec.group:
        place = Place(row, column, result.k, column < result.k)
        return quantize_groups(spec, values, result.scale, place)
    amax = _over_row(amax_of(values), ptx.max_nan, scratch)
    scale, quotients = scale_down(values, amax, spec.routine, spec.out_dtype)
    ptx.store_global(result.scale + 4 * Int64(row), [scale], column == 0)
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
