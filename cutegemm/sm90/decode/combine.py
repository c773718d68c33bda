"""Combines the outputs of a query's splits, each weighted by its share of the softmax.

A CTA has one query of one head. A warp has 16 of its channels: four lanes load a split's values,
and the warp's eight groups of four lanes take every eighth split.
"""

from functools import reduce
from operator import add

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.layout import COLUMN_LANES
from cutegemm.sm90.attention.softmax import LOWEST
from cutegemm.sm90.decode.host import HEAD_DIM

SPLIT_PITCH = HEAD_DIM + 4  # a split's FP32 output, its log-sum-exp in base 2, and padding
LOADS_IN_FLIGHT = 4


class CombineKernel:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    @cute.jit
    def __call__(
        self, out: Int64, workspace: Int64, lines: Int32, splits: Int32, stream: CUstream
    ) -> None:
        self.kernel(out, workspace, splits).launch(
            grid=(lines, 1, 1), block=(32 * HEAD_DIM // 16, 1, 1), use_pdl=True, stream=stream
        )

    @cute.kernel
    def kernel(self, out: Int64, workspace: Int64, splits: Int32) -> None:
        line, lane = Int64(cute.arch.block_idx()[0]), cute.arch.lane_idx()
        channel = 16 * cute.arch.warp_idx() + 4 * (lane & 3)
        source = workspace + 4 * SPLIT_PITCH * line * splits
        acc = cute.make_rmem_tensor(5, Float32)  # four channels, then the sum of the weights
        acc.fill(0.0)
        row_max = Float32(LOWEST)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        for first in cutlass.range(0, splits, 8 * LOADS_IN_FLIGHT, unroll=1):
            row_max = _accumulate(acc, row_max, source, channel, first + (lane >> 2), splits)
        totals = [ptx.all_reduce(acc[i], add, COLUMN_LANES) for i in range(5)]
        values = [totals[i] * cute.arch.rcp_approx(totals[4]) for i in range(4)]
        words = [ptx.pack(values[i], values[i + 1], self.dtype) for i in (0, 2)]
        ptx.store_global(out + 2 * (line * HEAD_DIM + channel), words, lane < 4)


def _accumulate(
    acc: cute.Tensor, old_max: Float32, source: Int64, channel: Int32, first: Int32, splits: Int32
) -> Float32:
    """Adds this lane's next splits to `acc`, and returns the warp's largest log-sum-exp so far."""
    indices = [first + 8 * i for i in range(LOADS_IN_FLIGHT)]
    starts = [source + 4 * SPLIT_PITCH * Int64(cutlass.min(i, splits - 1)) for i in indices]
    lses = [ptx.load_global(start, Float32, HEAD_DIM) for start in starts]
    values = [ptx.gmem_tensor(start + 4 * channel, Float32, 4).load() for start in starts]
    row_max = ptx.all_reduce(reduce(cute.arch.fmax, lses, old_max), cute.arch.fmax, COLUMN_LANES)
    weights = [
        cutlass.select_(index < splits, ptx.exp2(lse - row_max), Float32(0.0))
        for index, lse in zip(indices, lses, strict=True)
    ]
    rescale = ptx.exp2(old_max - row_max)
    for i in range(4):
        acc[i] = reduce(
            add, (x[i] * w for x, w in zip(values, weights, strict=True)), acc[i] * rescale
        )
    acc[4] = reduce(add, weights, acc[4] * rescale)
    return row_max
