"""What passes between warps through tensor memory: accumulators, and transformed weights."""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, const_expr, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.layout import acc_dtype
from cutegemm.common.device.pipeline import Pipeline, PipelineState
from cutegemm.common.device.producer import SharedStorage
from cutegemm.common.device.ptx import Int
from cutegemm.common.device.scheduler import TileScheduler, WorkTile
from cutegemm.common.device.weights import Run, dequant_run
from cutegemm.sm100 import tcgen05
from cutegemm.sm100.host import Sm100GemmSpec
from cutegemm.sm100.producer import LEADER

PROMOTED_COLUMNS = 32  # that a warp reads, or writes, at a time


@dataclass(frozen=True)
class TmemStages:
    """The MMA's side of the pipeline arrives by a commit, and the other side once for each warp."""

    spec: Sm100GemmSpec
    pipeline: Pipeline
    base: Int32
    pitch: int
    ctas: int = 1  # whose warps free a stage
    overlap: bool = False  # one stage stands for two that share some columns

    def address(self, state: PipelineState, row: Int = 0, column: Int = 0) -> Int32:
        index = state.phase if self.overlap else state.index
        return self.base + index * self.pitch + (row << 16) + column

    def producer_acquire(self, state: PipelineState) -> None:
        self.pipeline.producer_acquire(state)
        tcgen05.fence_after_sync()

    def commit_mmas(self, state: PipelineState) -> None:
        tcgen05.commit(self.pipeline.full_barrier(state), self.ctas)

    def commit_stores(self, state: PipelineState) -> None:
        tcgen05.wait_for_stores()
        self._arrive(self.pipeline.full_barrier(state))

    def consumer_wait(self, state: PipelineState) -> None:
        self.pipeline.consumer_wait(state)
        tcgen05.fence_after_sync()

    def consumer_release(self, state: PipelineState) -> None:
        self._arrive(self.pipeline.empty_barrier(state))

    @cute.jit
    def _arrive(self, barrier: cute.Pointer) -> None:
        tcgen05.fence_before_sync()
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(barrier, LEADER if const_expr(self.ctas > 1) else None)

    def load(self, state: PipelineState, row: Int32, column: Int, columns: int) -> cute.Tensor:
        """Reads one fragment into registers."""
        dtype = acc_dtype(self.spec)
        acc = cute.make_rmem_tensor((columns // 2, 1), dtype)
        for i, x in enumerate(
            tcgen05.load_fragment(self.address(state, row, column), columns, dtype)
        ):
            acc[i] = x
        return acc


@dataclass(frozen=True)
class Promoter:
    """Each group of K has an accumulator of its own. Eight warps scale them and add them up."""

    spec: Sm100GemmSpec
    storage: SharedStorage
    accs: TmemStages
    totals: TmemStages  # for the epilogue
    row: Int32

    @cute.jit
    def promote_tiles(self, scheduler: TileScheduler) -> None:
        acc_stage = chunk = PipelineState.start()
        for tile_iter in cutlass.range(scheduler.num_tiles, unroll=1):
            work = scheduler.work_tile(tile_iter)
            acc_stage, chunk = self.promote_tile(work, tile_iter, acc_stage, chunk)

    @cute.jit
    def promote_tile(
        self, work: WorkTile, tile_iter: Int32, acc_stage: PipelineState, chunk: PipelineState
    ) -> tuple[PipelineState, PipelineState]:
        spec, scales = self.spec, self.storage.scales
        acc = cute.make_rmem_tensor(spec.tile[1] // 2, Float32)
        acc.fill(0.0)
        for i in cutlass.range(work.k_tiles, unroll=1):
            k_tile = scales.k_tile(acc_stage, chunk, i)
            scales.consumer_wait(k_tile)
            for k in cutlass.range_constexpr(0, spec.tile[2], spec.promote_k):
                self._add(acc, acc_stage, scales.reader(k_tile, k, self.row))
                acc_stage = self.accs.pipeline.advance(acc_stage)
            chunk = scales.consumer_release(k_tile, i + 1 == work.k_tiles)
        self._store(acc, self.totals.pipeline.state_at(tile_iter))
        return acc_stage, chunk

    def _add(self, acc: cute.Tensor, state: PipelineState, scale: Callable[[int], Float32]) -> None:
        tile_n, step = self.spec.tile[1], min(self.spec.tile[1], PROMOTED_COLUMNS)
        self.accs.consumer_wait(state)
        for column in range(0, tile_n, step):
            partial_acc = self.accs.load(state, self.row, column, step)
            if column + step == tile_n:
                self.accs.consumer_release(state)
            for i in range(0, step // 2, 2):
                low, high = column // 2 + i, column // 2 + i + 1
                values, scales = (partial_acc[i], partial_acc[i + 1]), (scale(low), scale(high))
                acc[low], acc[high] = ptx.packed_fma(values, scales, (acc[low], acc[high]))

    def _store(self, acc: cute.Tensor, state: PipelineState) -> None:
        count = min(cute.size(acc), PROMOTED_COLUMNS // 2)
        self.totals.producer_acquire(state)
        for i in range(0, cute.size(acc), count):
            values = [acc[i + j] for j in range(count)]
            tcgen05.store(self.totals.address(state, self.row, 2 * i), "16x256b", values)
        self.totals.commit_stores(state)


@cute.jit
def transform_tiles(
    scheduler: TileScheduler, storage: SharedStorage, weights: TmemStages, warp: Int32
) -> None:
    """The role of eight warps. A thread has a row of the weight, and every other 16 bytes of it."""
    spec, pipeline, scales = weights.spec, storage.pipeline, storage.scales
    first_row, count = 32 * (warp & 3), 128 // spec.mma_a.bits
    row, own_k = first_row + cute.arch.lane_idx(), count * (warp >> 2)
    stage = chunk = weight_stage = PipelineState.start()
    for tile_iter in cutlass.range(scheduler.num_tiles, unroll=1):
        k_tiles = scheduler.work_tile(tile_iter).k_tiles
        for i in cutlass.range(k_tiles, unroll=1):
            k_tile = scales.k_tile(stage, chunk, i)
            if const_expr(spec.dequant_reads_scales):
                scales.consumer_wait(k_tile)
            pipeline.consumer_wait(stage)  # the MMAs, which follow these reads, free the stage
            weights.producer_acquire(weight_stage)
            for k in cutlass.range_constexpr(0, spec.tile[2], 2 * count):
                run = Run(row, 0, k, own_k, count, 2 * count)
                values = dequant_run(storage.stage_base(0), scales, k_tile, run)
                column = (k + own_k) * spec.mma_b.bits >> 5
                tcgen05.store(weights.address(weight_stage, first_row, column), "32x32b", values)
            cute.arch.fence_view_async_shared()  # TMA refills the stage through another proxy
            weights.commit_stores(weight_stage)
            if const_expr(spec.dequant_reads_scales):
                chunk = scales.consumer_release(k_tile, i + 1 == k_tiles)
            stage, weight_stage = pipeline.advance(stage), weights.pipeline.advance(weight_stage)
