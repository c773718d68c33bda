"""Combines the outputs of a query's splits, each weighted by its share of the softmax.

A CTA has one query of one head, and each lane has four of its channels. A warp takes eight splits.
If there are several warps, the first then adds the others' sums from shared memory.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.core.attention import MAX_SPLITS
from cutegemm.sm90.decode.host import HEAD_DIM

SPLIT_PITCH = HEAD_DIM + 4  # a split's FP32 output, its log-sum-exp in base 2, and padding
WARP_SPLITS = 8
MAX_WARPS = MAX_SPLITS // WARP_SPLITS
# A lane's partial result is four channels, the sum of their weights, and the exponent of all five.
PARTIAL_FLOATS = 6


class CombineKernel:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    @cute.jit
    def __call__(
        self, out: Int64, workspace: Int64, lines: Int32, splits: Int32, stream: CUstream
    ) -> None:
        self.kernel(out, workspace, splits).launch(
            grid=(lines, 1, 1), block=(32 * ptx.ceil_div(splits, WARP_SPLITS), 1, 1),
            max_number_threads=(32 * MAX_WARPS, 1, 1), use_pdl=True, stream=stream,
        )  # fmt: skip

    @cute.kernel
    def kernel(self, out: Int64, workspace: Int64, splits: Int32) -> None:
        line, thread = Int64(cute.arch.block_idx()[0]), cute.arch.thread_idx()[0]
        warp, lane, threads = thread >> 5, thread & 31, cute.arch.block_dim()[0]
        shared = ptx.allocate_bytes(SmemAllocator(), 4 * PARTIAL_FLOATS * 32 * MAX_WARPS)
        source = workspace + 4 * SPLIT_PITCH * line * splits
        total = cute.make_rmem_tensor(PARTIAL_FLOATS, Float32)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        _merge(total, *_load_splits(source, 4 * lane, WARP_SPLITS * warp, splits))
        if threads > 32:
            _smem(shared, thread).store(total.load())
            cute.arch.sync_threads()
            if warp == 0:
                _merge(total, *_load_warps(shared, lane, threads))
        values = [total[i] * cute.arch.rcp_approx(total[4]) for i in range(4)]
        words = [ptx.pack(values[i], values[i + 1], self.dtype) for i in (0, 2)]
        ptx.store_global(out + 2 * (line * HEAD_DIM + 4 * lane), words, warp == 0)


Partials = tuple[list[Sequence[Float32]], list[Boolean]]  # with whether each one counts


def _load_splits(source: Int64, channel: Int32, first: Int32, splits: Int32) -> Partials:
    """Places past the last split read it again."""
    partials: list[Sequence[Float32]] = []
    for i in range(WARP_SPLITS):
        start = source + 4 * SPLIT_PITCH * Int64(cutlass.min(first + i, splits - 1))
        values = ptx.gmem_tensor(start + 4 * channel, Float32, 4).load()
        lse = ptx.load_global(start, Float32, HEAD_DIM)
        partials.append([*(values[j] for j in range(4)), Float32(1.0), lse])
    return partials, [first + i < splits for i in range(WARP_SPLITS)]


def _load_warps(shared: Int32, lane: Int32, threads: Int32) -> Partials:
    starts = range(0, 32 * MAX_WARPS, 32)
    partials = [_smem(shared, cutlass.min(start, threads - 32) + lane).load() for start in starts]
    return partials, [start < threads for start in starts]


def _merge(total: cute.Tensor, partials: list[Sequence[Float32]], counts: list[Boolean]) -> None:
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
