"""The warps that quantise a few rows of activations straight into the GEMM's stages.

Every CTA repeats that work, which costs less than a launch of its own. In a pass, a warp takes
512 values of one stage. The warps take the passes in turn, so that their latencies overlap.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import cast

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import GemmParams
from cutegemm.common.device.layout import SmemTile
from cutegemm.common.device.pipeline import PipelineState
from cutegemm.common.device.producer import SharedStorage
from cutegemm.common.device.ptx import ceil_div, div_mod
from cutegemm.common.device.quantize import THREAD_K, amax_of, scale_down
from cutegemm.common.device.scheduler import TileScheduler, WorkTile
from cutegemm.common.host.spec import QUANTIZER_WARPS, BlockScaleSpec, GemmSpec
from cutegemm.formats.numeric import itemsize

MAXIMA_BARRIER = 3
ROW_LOADS = 2  # that each thread has in flight while it looks for a row's largest magnitude


@dataclass(frozen=True)
class InputQuantizer:
    spec: GemmSpec
    params: GemmParams
    storage: SharedStorage

    @property
    def dtype(self) -> str:
        return cast(str, self.spec.mma_b.input_dtype)

    @property
    def m(self) -> Int32:
        return self.params.operands[1].layout.rows

    @property
    def passes(self) -> Int32:
        """For each stage. Each pass arrives on the stage's full barrier."""
        return ceil_div(self.m * self.spec.tile[2], 32 * THREAD_K)

    @cute.jit
    def quantize_tiles(self, scheduler: TileScheduler, warp: Int32) -> None:
        operand, pipeline, passes = self.spec.mma_b, self.storage.pipeline, self.passes
        # A warp that skipped more stages than there are could be two phases ahead of a barrier.
        assert self.spec.stages >= QUANTIZER_WARPS // 2
        warps = cutlass.select_(passes == 1, Int32(QUANTIZER_WARPS // 2), Int32(QUANTIZER_WARPS))
        words = cute.make_rmem_tensor(THREAD_K * itemsize(self.dtype) // 4, Int32)
        start, first = PipelineState.start(), warp
        cute.arch.griddepcontrol_wait()
        if const_expr(not (operand.block_scale is not None or operand.uniform_scale)):
            self.find_row_maxima(warp)
        for tile_iter in cutlass.range(scheduler.num_tiles * Int32(warp < warps), unroll=1):
            work = scheduler.work_tile(tile_iter)
            self.load_pass(words, work, first)
            for i in cutlass.range(first, work.k_tiles * passes, warps, unroll=1):
                values = ptx.to_floats([words[j] for j in range(cute.size(words))], self.dtype)
                self.load_pass(words, work, i + warps)
                k_tile, row, k = self.place(i)
                scale, quotients = self.scale_down(values, row)
                stage = pipeline.advance_by(start, k_tile)
                pipeline.producer_acquire(stage)
                self.store(stage, row, k, quotients)
                if const_expr(operand.block_scale):
                    group, within = div_mod(k, cast(BlockScaleSpec, operand.block_scale).group)
                    if within == 0:
                        address = self.storage.scales.input_address(stage, group, row)
                        ptx.smem_tensor(address, Float32)[0] = scale
                elif (tile_iter == 0) & (k_tile == 0) & (k == 0):
                    address = self.storage.epilogue_params.address(PipelineState.start(), 1, row)
                    ptx.smem_tensor(address, Float32)[0] = scale
                cute.arch.fence_view_async_shared()  # wgmma reads through another proxy
                cute.arch.sync_warp()
                with cute.arch.elect_one():
                    pipeline.producer_commit(stage)
            start = pipeline.advance_by(start, work.k_tiles)
            first = (first - work.k_tiles * passes) & (warps - 1)

    @cute.jit
    def find_row_maxima(self, warp: Int32) -> None:
        """Leaves in shared memory the largest magnitude that each warp found in each row."""
        step, first = 32 * QUANTIZER_WARPS * THREAD_K, THREAD_K * (32 * warp + cute.arch.lane_idx())
        for row in cutlass.range(self.m, unroll=1):
            amax = Float32(0.0)
            for start in cutlass.range(0, self.params.k, ROW_LOADS * step, unroll=1):
                loads = [self.load(row, start + first + i * step) for i in range(ROW_LOADS)]
                amax = amax_of([amax, *(x for y in loads for x in ptx.to_floats(y, self.dtype))])
            amax, maxima = amax_of([amax], 32), self.row_maxima(row)
            with cute.arch.elect_one():
                maxima[warp] = amax
        cute.arch.barrier(barrier_id=MAXIMA_BARRIER, number_of_threads=32 * QUANTIZER_WARPS)

    def row_maxima(self, row: Int32) -> cute.Tensor:
        address = self.storage.scales.input_base + 4 * QUANTIZER_WARPS * row
        return ptx.smem_tensor(address, Float32, QUANTIZER_WARPS)

    def place(self, i: Int32) -> tuple[Int32, Int32, Int32]:
        """For pass `i` of a tile: its K tile, and this lane's row and first value of K in that."""
        k_tile, own = div_mod(i, self.passes)
        return k_tile, *div_mod((32 * own + cute.arch.lane_idx()) * THREAD_K, self.spec.tile[2])

    def load_pass(self, words: cute.Tensor, work: WorkTile, i: Int32) -> None:
        k_tile, row, k = self.place(i)
        for j, word in enumerate(self.load(row, (work.k_begin + k_tile) * self.spec.tile[2] + k)):
            words[j] = word

    def load(self, row: Int32, k: Int32) -> Sequence[Int32]:
        """A thread's values, or zeros past the edges."""
        x, size = self.params.operands[1], itemsize(self.dtype)
        address = x.data + (Int64(row) * x.layout.pitch + Int64(k)) * size
        in_bounds = (row < self.m) & (k < self.params.k)
        vectors = range(0, THREAD_K * size, 16)
        return [word for i in vectors for word in ptx.load_words(address + i, 16, in_bounds)]

    def scale_down(self, values: list[Float32], row: Int32) -> tuple[Float32, list[Float32]]:
        operand = self.spec.mma_b
        if operand.block_scale:
            amax = amax_of(values, operand.block_scale.group // THREAD_K)
        elif operand.uniform_scale:
            amax = ptx.load_global(self.params.operands[1].amax, Float32)
            return scale_down(values, amax, "calibrated", operand.dtype)
        else:
            maxima = self.row_maxima(row).load()
            amax = reduce(ptx.max_nan, (maxima[i] for i in range(QUANTIZER_WARPS)))
        return scale_down(values, amax, "float", operand.dtype)

    def store(self, stage: PipelineState, row: Int32, k: Int32, quotients: list[Float32]) -> None:
        tile, vector = SmemTile.of(self.spec, 1), cute.make_rmem_tensor(4, Int32)
        for i, word in enumerate(ptx.to_words(quotients, self.spec.mma_b.dtype)):
            vector[i] = word
        address = self.storage.stage_base(1) + stage.index * tile.bytes + tile.offset(row, k)
        ptx.smem_tensor(address, Int32, 4).store(vector.load())
