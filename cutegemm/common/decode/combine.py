"""Combines the outputs of a query's splits, each weighted by its share of the softmax.

A CTA has 128 channels of one query of one head, and each lane has four. A warp takes eight splits
at a time. If there are several warps, the first then adds the others' sums from shared memory.
"""

from collections.abc import Sequence
from functools import reduce
from math import inf, log
from operator import add
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from cutegemm.common.decode.host import MAX_COMBINE_WARPS, WARP_SPLITS, DecodeSpec
from cutegemm.common.decode.scheduler import DecodeShape
from cutegemm.common.device import ptx
from cutegemm.core.attention import LOWEST

# A lane's partial result is four channels, the sum of their weights, and the exponent of all five.
PARTIAL_FLOATS = 6


class Results(NamedTuple):
    """A line is one head of one position of a sequence.

    The workspace has a header: the number of split sequences, and then each one's index, first
    slot and splits, in 16 bytes each. Then comes [slot][line], each with an FP32 output, its
    log-sum-exp in base 2, and padding.
    """

    out: Int64
    lse: Int64
    workspace: Int64

    def split(self, spec: DecodeSpec, shape: DecodeShape, slot: Int32, line: Int32) -> Int64:
        index = Int64(slot) * lines_of(shape) + line
        return self.workspace + 16 * (shape.batch + 1) + 4 * (spec.v_dim + 4) * index

    def store_lse(self, line: Int64, lse: Float32, condition: Boolean) -> None:
        natural = cutlass.select_(lse <= LOWEST, Float32(-inf), lse * log(2))
        ptx.store_global(self.lse + 4 * line, [natural], condition & (self.lse != 0))


def lines_of(shape: DecodeShape) -> Int32:
    return shape.positions * shape.kv_heads * shape.group


class CombineKernel:
    def __init__(self, spec: DecodeSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(self, results: Results, shape: DecodeShape, stream: CUstream) -> None:
        sequences = cutlass.min(shape.batch, shape.slots - shape.batch)
        self.kernel(results, shape).launch(
            grid=(lines_of(shape), sequences, max(self.spec.v_dim // 128, 1)),
            block=(32 * shape.combine_warps, 1, 1),
            max_number_threads=(32 * MAX_COMBINE_WARPS, 1, 1), use_pdl=self.spec.pdl, stream=stream,
        )  # fmt: skip

    @cute.kernel
    def kernel(self, results: Results, shape: DecodeShape) -> None:
        spec, (line, entry, part) = self.spec, cute.arch.block_idx()
        warp, lane, threads = cute.arch.warp_idx(), cute.arch.lane_idx(), cute.arch.block_dim()[0]
        shared = ptx.allocate_bytes(SmemAllocator(), 4 * PARTIAL_FLOATS * 32 * MAX_COMBINE_WARPS)
        total, channel = cute.make_rmem_tensor(PARTIAL_FLOATS, Float32), 128 * part + 4 * lane
        total.fill(0.0)
        total[5] = LOWEST
        if const_expr(spec.pdl):
            cute.arch.griddepcontrol_wait()
            cute.arch.griddepcontrol_launch_dependents()
        sequence, slot, splits, _ = ptx.load_words(results.workspace + 16 * (1 + entry), 16)
        if entry < ptx.load_global(results.workspace, Int32):
            for first in cutlass.range(
                WARP_SPLITS * warp, splits, threads // 32 * WARP_SPLITS, unroll=1
            ):
                sources = [
                    results.split(spec, shape, slot + cutlass.min(first + i, splits - 1), line)
                    for i in range(WARP_SPLITS)
                ]
                loaded = [_load_split(x, channel & (spec.v_dim - 1), spec.v_dim) for x in sources]
                _merge(total, loaded, [first + i < splits for i in range(WARP_SPLITS)])
            if (splits > WARP_SPLITS) & (threads > 32):
                _smem(shared, 32 * warp + lane).store(total.load())
                cute.arch.sync_threads()
                if warp == 0:
                    _merge(total, *_load_warps(shared, lane, threads))
            values = [total[i] * cute.arch.rcp_approx(total[4]) for i in range(4)]
            words = [ptx.pack(values[i], values[i + 1], spec.dtype) for i in (0, 2)]
            whole = Int64(sequence) * lines_of(shape) + line
            target = results.out + 2 * (whole * spec.v_dim + channel)
            ptx.store_global(target, words, (warp == 0) & (channel < spec.v_dim))
            lse = total[5] + cute.math.log2(total[4], fastmath=True)
            results.store_lse(whole, lse, (warp == 0) & (channel == 0))


def _load_split(source: Int64, channel: Int32, v_dim: int) -> Sequence[Float32]:
    values = ptx.gmem_tensor(source + 4 * channel, Float32, 4).load()
    return [*(values[j] for j in range(4)), Float32(1.0), ptx.load_global(source, Float32, v_dim)]


def _load_warps(
    shared: Int32, lane: Int32, threads: Int32
) -> tuple[list[Sequence[Float32]], list[Boolean]]:
    starts = range(32, 32 * MAX_COMBINE_WARPS, 32)
    partials = [_smem(shared, cutlass.min(start, threads - 32) + lane).load() for start in starts]
    return partials, [start < threads for start in starts]


def _merge(total: cute.Tensor, partials: list[Sequence[Float32]], counts: list[Boolean]) -> None:
    """Adds those that count to the total. The others repeat one that does."""
    partials, counts = [total.load(), *partials], [Boolean(True), *counts]
    exponent = reduce(cute.arch.fmax, (x[5] for x in partials))
    weights = [
        cutlass.select_(does_count, ptx.exp2(x[5] - exponent), Float32(0.0))
        for x, does_count in zip(partials, counts, strict=True)
    ]
    for i in range(5):
        total[i] = reduce(add, (x[i] * w for x, w in zip(partials, weights, strict=True)))
    total[5] = exponent


def _smem(shared: Int32, thread: Int32) -> cute.Tensor:
    address = shared + 4 * PARTIAL_FLOATS * thread
    pointer = cute.make_ptr(Float32, address, cutlass.AddressSpace.smem, assumed_align=8)
    return cute.make_tensor(pointer, PARTIAL_FLOATS)
