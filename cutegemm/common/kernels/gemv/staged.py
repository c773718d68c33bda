"""A lane of the GEMV for small groups whose scales the accumulators take.

An MMA must then stay inside one group, so each of a row's four lanes needs a quarter of each group.
Loads that narrow are slow. The weight passes through shared memory instead, where `ldmatrix` deals
out its words, and the next chunk arrives during this one's arithmetic.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Int64, Numeric, const_expr, cute
from cutlass.cute.arch import inline_ptx, shuffle_sync

from cutegemm.common.device import ptx
from cutegemm.common.device.layout import IN_QUAD
from cutegemm.common.device.ptx import Int
from cutegemm.common.device.scales import e8m0_to_float
from cutegemm.common.host.gemv import CHUNK, LANE_K
from cutegemm.common.kernels.gemv.lane import WIDE_FETCH, Lane, Run
from cutegemm.formats.numeric import itemsize

BLOCK_BYTES = 8 * CHUNK // 2  # a chunk of the eight rows that a warp copies at a time


@dataclass(frozen=True)
class StagedLane(Lane):
    stage: Int32  # the shared address of this warp's [block][row][run]

    @cute.jit
    def accumulate(
        self, acc: cute.Tensor, first: Int32, end: Int32, step: Int, waits: bool = False
    ) -> None:
        lane, sources = cute.arch.lane_idx(), self._sources(first)
        target, origin = self._address(lane >> 2, lane & 3), self._address(lane & 7, lane >> 3)
        loaded = cute.make_rmem_tensor((sources.shape[0] - 1, sources.shape[1]), Int32)
        if const_expr(waits):
            ptx.wait_for_previous_kernel([sources[i] for i in range(cute.size(sources))])
        if first < end:
            self._load(target, loaded, sources, step)
        for chunk in cutlass.range(first, end, step, unroll=1):
            inline_ptx("cp.async.wait_all;")
            cute.arch.sync_warp()
            runs = self._read(origin, loaded)
            cute.arch.sync_warp()
            # Given a branch here, ptxas would delay the loads until after the arithmetic.
            for _ in cutlass.range(ptx.opaque(Int32(chunk + step < end)), unroll=1):
                self._load(target, loaded, sources, step)
            self._mma_by_group(acc, chunk, runs)

    def _address(self, row: Int32, run: Int32) -> Int32:
        """The swizzle avoids bank conflicts. `cp.async` is slow unless a row stays in one piece."""
        return self.stage + CHUNK // 2 * row + 16 * (run ^ (row >> 1))

    def _sources(self, chunk: Int32) -> cute.Tensor:
        """For each row, the addresses of this lane's run, of its scale and of any zero point."""
        scale, rows, k = self._scale, self._weight_rows(), self._first_k(chunk)[0]
        sources = cute.make_rmem_tensor((2 + self.spec.mma_a.zero_point, len(rows)), Int64)
        for i, (weight, row) in enumerate(rows):
            offset = self._scale_offset(row, k)
            sources[0, i] = self._weight_address(weight, row, k)
            sources[1, i] = weight.scale + itemsize(scale.dtype) * offset
            if self.spec.mma_a.zero_point:
                sources[2, i] = weight.zero_point + offset
        return sources

    def _load(self, target: Int32, loaded: cute.Tensor, sources: cute.Tensor, step: Int) -> None:
        """Starts the loads of a chunk, and moves `sources` on to the next."""
        sizes, scales = (itemsize(self._scale.dtype), 1), self._scale_offset(Int32(0), Int32(step))
        for i in range(sources.shape[1]):
            ptx.cp_async(target + i * BLOCK_BYTES, sources[0, i], 16, hint=WIDE_FETCH)
            sources[0, i] += Int64(step >> 1)
            for part, size in enumerate(sizes[: loaded.shape[0]]):
                loaded[part, i] = ptx.load_words(sources[1 + part, i], size, hint=WIDE_FETCH)[0]
                sources[1 + part, i] += size * scales

    def _read(self, origin: Int32, loaded: cute.Tensor) -> list[Run]:
        return [
            Run(
                list(ptx.ldmatrix(origin + i * BLOCK_BYTES, transpose=False)),
                scale=_to_float(loaded[0, i], self._scale.dtype),
                zero_point=loaded[1, i] & 0xFF if self.spec.mma_a.zero_point else None,
            )
            for i in range(loaded.shape[1])
        ]

    def _mma_by_group(self, acc: cute.Tensor, chunk: Int32, runs: list[Run]) -> None:
        """Word `i` of each lane is from the row's run `i`, whose scale the row's lane `i` has."""
        count = self.spec.promote_k // LANE_K
        starts = self._x_addresses(chunk + 8 * (cute.arch.lane_idx() & 3))
        for i in range(0, CHUNK // LANE_K, count):
            parts = [Run(run.words[i : i + count], *_from_lane(run[1:], i)) for run in runs]
            self._mma(acc, parts, [start + 2 * LANE_K * i for start in starts], 2 * LANE_K)


def _to_float(bits: Int32, dtype: str) -> Float32:
    """A scale is converted only when it is needed, because that waits for its load."""
    return e8m0_to_float(bits & 0xFF) if itemsize(dtype) == 1 else ptx.to_floats([bits], dtype)[0]


def _from_lane(values: Sequence[Numeric | None], lane: int) -> list[Numeric | None]:
    return [x if x is None else shuffle_sync(x, lane, mask_and_clamp=IN_QUAD) for x in values]
