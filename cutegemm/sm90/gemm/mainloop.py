"""The main loop of the Hopper GEMM: how a consumer warpgroup multiplies one tile."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise, product
from typing import cast

import cutlass
from cutlass import Boolean, Float32, Int32, const_expr, cute
from cutlass.cute.nvgpu import warpgroup

from cutegemm.common.device import ptx
from cutegemm.common.device.dequant import apply_acc_scale
from cutegemm.common.device.dropout import apply_mask, load_mask
from cutegemm.common.device.launch import GemmParams
from cutegemm.common.device.layout import SmemTile, keep_k_span
from cutegemm.common.device.pipeline import PINGPONG_BARRIER, PipelineState
from cutegemm.common.device.producer import SharedStorage
from cutegemm.common.device.ptx import Bool
from cutegemm.common.device.scales import KTile
from cutegemm.common.device.scheduler import WorkTile, low_rank_k_tiles
from cutegemm.common.device.weights import RowExponents, WeightReader, weight_reader
from cutegemm.sm90 import wgmma
from cutegemm.sm90.gemm.config import Sm90GemmSpec
from cutegemm.sm90.gemm.mma import in_registers, tiled_mma
from cutegemm.sm90.gemm.tail import Tail

RAGGED_BARRIER = PINGPONG_BARRIER + 2


@dataclass(frozen=True)
class Mainloop:
    """`acc` has the shape (value, fragment)."""

    spec: Sm90GemmSpec
    params: GemmParams
    storage: SharedStorage
    block: Int32  # this warpgroup's first block of 64 rows in the tile
    row: Int32  # this warp's first row in the tile
    exponents: RowExponents
    tail: Tail | None
    width: int  # the columns of the tile that it multiplies

    @property
    def mma_n(self) -> int:
        return self.spec.mma_n_of(self.width)

    @cute.jit
    def run(
        self, acc: cute.Tensor, work: WorkTile, k_tiles: Int32, stage: PipelineState,
        chunk: PipelineState,
    ) -> tuple[PipelineState, PipelineState]:  # fmt: skip
        """Issues a tile's wgmmas, and returns the next states. `acc` is ready after `finish`."""
        spec = self.spec
        pipeline = self.storage.pipeline
        scale_pipeline = self.storage.scales.pipeline
        if const_expr(spec.promote_k or len(spec.config.widths)):  # DSL 4.8's `or` takes no tuple
            acc.fill(0.0)
        if const_expr(self.tail is not None):
            cast(Tail, self.tail).acc.fill(0.0)
        if const_expr(spec.promote_k):
            pipeline.consumer_wait(stage)  # each K tile then waits for the next one
        if const_expr(spec.normalizes_scales):
            self.exponents.restart()

        if const_expr(spec.scale_bytes):
            assert not spec.config.pingpong, "it would have to skip the other warpgroup's chunks"
            for first in cutlass.range(0, k_tiles, spec.chunk_k_tiles, unroll=1):
                count = cutlass.min(k_tiles - first, spec.chunk_k_tiles)
                if const_expr(spec.dequant_reads_scales):
                    scale_pipeline.consumer_wait(chunk)
                if const_expr(spec.normalizes_scales):
                    warpgroup.wait_group(0)
                    self.exponents.update(acc, chunk)
                stage = self.fitted_loop(acc, work, stage, chunk, first, count)
                scale_pipeline.consumer_release(chunk)
                chunk = scale_pipeline.advance(chunk)
        elif const_expr(spec.masked):
            # The low-rank term comes first, so the mask applies while `acc` holds nothing else.
            count = cutlass.min(low_rank_k_tiles(spec, self.params), k_tiles)
            mask = load_mask(acc, self.params, work, (self.row, 0), 64)
            stage = self.loop(acc, work, stage, chunk, Int32(0), count)
            self.finish(acc, count, stage)
            apply_mask(acc, mask)
            stage = self.loop(acc, work, stage, chunk, count, k_tiles - count)
        else:
            stage = self.fitted_loop(acc, work, stage, chunk, Int32(0), k_tiles)
        return stage, chunk

    def fitted_loop(
        self, acc: cute.Tensor, work: WorkTile, stage: PipelineState, chunk: PipelineState,
        first: Int32, count: Int32,
    ) -> PipelineState:  # fmt: skip
        """Each width has its own loop. All but the one that fits the tile's rows get no K tiles."""
        if not (widths := self.spec.config.widths):
            return self.loop(acc, work, stage, chunk, first, count)
        rows = cutlass.max(work.m_end - work.origin[1], 1)
        for narrower, width in pairwise((0, *widths)):
            own = cutlass.select_((narrower < rows) & (rows <= width), count, Int32(0))
            stage = replace(self, width=width).loop(acc, work, stage, chunk, first, own)
            warpgroup.wait_group(0)
        return stage

    @cute.jit
    def loop(
        self, acc: cute.Tensor, work: WorkTile, stage: PipelineState, chunk: PipelineState,
        first: Int32, count: Int32,
    ) -> PipelineState:  # fmt: skip
        """The main loop, over `count` K tiles from `first` on, in its two forms."""
        spec, pipeline = self.spec, self.storage.pipeline
        previous = pipeline.previous(stage)
        # One set of registers serves every promotion. Given a set for each, ptxas spills.
        partial_acc = cute.make_rmem_tensor(self.mma_n // 2, Float32)
        for i in cutlass.range(count, unroll=spec.unroll):
            k_tile = KTile(stage, chunk, i)
            if const_expr(not spec.promote_k):
                pipeline.consumer_wait(stage)
            if const_expr(spec.ragged_k):
                self.zero_other_groups(stage, work, first + i)
            if const_expr(spec.promote_k):
                self.mma_and_promote(acc, partial_acc, k_tile, first + i + 1 < work.k_tiles)
            else:
                is_in_flight = (i if const_expr(spec.masked) else first + i) > 0
                self.mma(acc, k_tile, first + i > 0, previous, is_in_flight)
            previous, stage = stage, pipeline.advance(stage)
        return stage

    @cute.jit
    def finish(self, acc: cute.Tensor, k_tiles: Int32, stage: PipelineState) -> None:
        """Waits for the K tile that `loop` left in flight, and releases its stage."""
        spec, pipeline = self.spec, self.storage.pipeline
        if const_expr(not spec.drains):
            warpgroup.wait_group(0)
            self.release_if(k_tiles > 0, pipeline.previous(stage))
        apply_acc_scale(spec, acc)
        if const_expr(spec.normalizes_scales):
            self.exponents.finish(acc)

    @cute.jit
    def skip(
        self, k_tiles: Int32, stage: PipelineState, chunk: PipelineState
    ) -> tuple[PipelineState, PipelineState]:
        """Releases the stages and the scales of these K tiles without reading them."""
        pipeline, scales = self.storage.pipeline, self.storage.scales
        for i in cutlass.range(k_tiles, unroll=1):
            k_tile = scales.k_tile(stage, chunk, i)
            scales.consumer_wait(k_tile)
            chunk = scales.consumer_release(k_tile, i + 1 == k_tiles)
            pipeline.consumer_wait(stage)
            pipeline.consumer_release(stage, self.spec.cluster_size)
            stage = pipeline.advance(stage)
        return stage, chunk

    @cute.jit
    def zero_other_groups(self, stage: PipelineState, work: WorkTile, k_tile: Int32) -> None:
        """Both operands are cleared, because another group may hold NaN."""
        spec, warps = self.spec, self.spec.consumer_warps
        begin, end = (k - k_tile * spec.tile[2] for k in work.k_span)
        if (begin > 0) | (end < spec.tile[2]):
            for mode in cutlass.range_constexpr(2):
                tile = SmemTile.of(spec, mode)
                base = self.storage.stage_base(mode) + stage.index * tile.bytes
                keep_k_span(tile, base, begin, end, warps)
            cute.arch.fence_view_async_shared()
            cute.arch.barrier(barrier_id=RAGGED_BARRIER, number_of_threads=32 * warps)

    def mma(
        self, acc: cute.Tensor, k_tile: KTile, accumulate: Boolean, previous: PipelineState,
        is_in_flight: Boolean,
    ) -> None:  # fmt: skip
        """Adds one K tile's products in the tensor cores' own accumulators.

        Its last group of wgmmas usually stays in flight, so that the tensor cores stay busy.
        """
        spec, tile_k, weights = self.spec, self.spec.tile[2], self.weights(k_tile)
        targets = {fragment: acc[None, fragment] for fragment in range(spec.fragments)}
        for k in range(0, tile_k, spec.mma_step):
            ks = range(k, k + spec.mma_step)
            self.wgmma(targets, 0, ks, k_tile, accumulate if k == 0 else True, weights)
            warpgroup.commit_group()
            warpgroup.wait_group(0 if spec.drains and ks.stop == tile_k else 1)
            if k == 0 and not spec.drains:
                self.release_if(is_in_flight, previous)
        if spec.drains:
            self.storage.pipeline.consumer_release(k_tile.stage, spec.cluster_size)

    @cute.jit
    def release_if(self, condition: Boolean, stage: PipelineState) -> None:
        if condition:
            self.storage.pipeline.consumer_release(stage, self.spec.cluster_size)

    def weights(self, k_tile: KTile) -> WeightReader | None:
        """Both halves of a wide tile take the same registers, so they are kept."""
        if not self.spec.dequantizes:
            return None
        exponents = self.exponents if self.spec.normalizes_scales else None
        stages, scales = self.storage.stage_base(0), self.storage.scales
        return cache(
            weight_reader(stages, scales, k_tile, self.row, exponents, not self.spec.drains)
        )

    def mma_and_promote(
        self, acc: cute.Tensor, partial_acc: cute.Tensor, k_tile: KTile, has_next: Boolean
    ) -> None:
        """Adds one K tile's products to `acc` in FP32, times their block scales.

        Hopper's FP8 accumulators keep only about 14 bits. While this warpgroup adds a partial
        accumulator, the other one's wgmma runs. That leaves no time for anything else, so this
        warpgroup reads its scales, and waits for its next stage, while its own wgmma runs.
        """
        spec, tile_n, tile_k, scales = self.spec, self.width, self.spec.tile[2], self.storage.scales
        count, halves = self.mma_n // 2, tile_n // self.mma_n
        groups = product(range(0, tile_k, spec.promote_k), range(spec.fragments))
        readers = {(k, f): scales.reader(k_tile, k, self.row + 64 * f) for k, f in groups}
        weights = self.weights(k_tile)
        rounds = list(product(readers, range(halves)))
        for number, ((k, fragment), half) in enumerate(rounds, 1):
            scale, is_last = readers[k, fragment], number == len(rounds)
            ks = range(k, k + spec.promote_k)
            self.wgmma({fragment: partial_acc}, half, ks, k_tile, False, weights)
            promote_tail = self.tail and self.tail.wgmma(fragment * halves + half, ks, k_tile)
            warpgroup.commit_group()
            if spec.scale_bytes and number == 1 and not spec.dequant_reads_scales:
                # Waiting on every K tile keeps ptxas from moving the reads in among the wgmmas.
                scales.pipeline.consumer_wait(k_tile.chunk)
            if half == 0 and spec.preloads_scales:
                for i in range(tile_n // 2):
                    scale(i)
            if is_last:
                self.wait_for_next(k_tile.stage, has_next)
            warpgroup.wait_group(0)
            if is_last:
                self.storage.pipeline.consumer_release(k_tile.stage, spec.cluster_size)
            for i in range(half * count, (half + 1) * count):
                acc[i, fragment] = ptx.ordered_fma(
                    partial_acc[i % count], scale(i), acc[i, fragment]
                )
            if promote_tail:
                promote_tail()

    @cute.jit
    def wait_for_next(self, stage: PipelineState, has_next: Boolean) -> None:
        if has_next:
            self.storage.pipeline.consumer_wait(self.storage.pipeline.advance(stage))

    def wgmma(
        self, targets: dict[int, cute.Tensor], half: int, ks: range, k_tile: KTile,
        accumulate: Bool, weights: WeightReader | None,
    ) -> None:  # fmt: skip
        """Starts a group of wgmmas over a range of K, for each fragment into its target.

        `half` says which `mma_n` columns of the tile they cover.
        """
        spec, stage, mma_k = self.spec, k_tile.stage.index, 256 // self.spec.mma_b.bits
        mma, (smem_a, smem_b) = tiled_mma(spec, self.mma_n), self.storage.stages
        b = wgmma.operand_b(mma, wgmma.rows_of(smem_b, SmemTile.of(spec, 1), range(self.width)))
        steps = [(k, fragment) for k in ks[::mma_k] for fragment in targets]
        if weights:
            a = [in_registers(spec, mma, weights(k, 64 * fragment)) for k, fragment in steps]
        else:
            rows = range(spec.tile[0] - spec.config.tail_rows)
            blocks = wgmma.operand_a(mma, wgmma.rows_of(smem_a, SmemTile.of(spec, 0), rows))
            a = [blocks[None, self.block + fragment, k // mma_k, stage] for k, fragment in steps]
        if spec.gathers and not (half or ks.start):  # `cp.async` wrote it through another proxy
            cute.arch.fence_view_async_shared()
        warpgroup.fence()  # orders earlier register accesses before the wgmmas
        for (k, fragment), operand in zip(steps, a, strict=True):
            adds = accumulate if k == ks.start else True
            wgmma.issue(mma, targets[fragment], operand, b[None, half, k // mma_k, stage], adds)
