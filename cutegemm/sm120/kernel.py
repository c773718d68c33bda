"""The GEMM for compute capability 12: a persistent kernel in which each warp has one role.

    warp 0       load_tiles             TMA loads of both operands into the pipeline's stages
    warp 1       load_epilogue_params   row scales and bias
    warps 2, 3   load_scales            block scales that TMA cannot load, and gathered rows
    the rest     consume_tiles          mma.sync, then the epilogue

The loads go on into the next tile during the epilogue. In ping-pong so do the MMAs, because two
warpgroups take the tiles in turn.
"""

import cutlass
from cutlass import Int32, const_expr, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from cutegemm.common.device.dropout import apply_mask, load_mask
from cutegemm.common.device.epilogue import epilogue, zero_spare_rows
from cutegemm.common.device.launch import GemmParams
from cutegemm.common.device.layout import SmemTile
from cutegemm.common.device.mma_sync import WarpMma
from cutegemm.common.device.pipeline import PipelineState, pass_turn, take_turn
from cutegemm.common.device.producer import (
    Producer,
    SharedStorage,
    TensorMap,
    TmaBox,
    map_addresses,
)
from cutegemm.common.device.ptx import ceil_div
from cutegemm.common.device.scheduler import TileScheduler, low_rank_k_tiles
from cutegemm.common.device.store import DirectStore, make_store
from cutegemm.common.device.tma_kernel import TmaGemmKernel
from cutegemm.sm120.host import Sm120GemmSpec


def entry(spec: Sm120GemmSpec) -> tuple[object, ...]:
    return Sm120GemmKernel(spec).compile_arguments()


class Sm120GemmKernel(TmaGemmKernel):
    spec: Sm120GemmSpec

    def __init__(self, spec: Sm120GemmSpec) -> None:
        super().__init__(spec, warps=4 + spec.consumer_warps)
        self.boxes = [TmaBox(SmemTile.of(spec, i)) for i in range(2)]

    @cute.kernel
    def kernel(
        self, maps_a: list[TensorMap], maps_b: list[TensorMap], tma_out: cpasync.TmaInfo,
        maps_of_scales: list[TensorMap], params: GemmParams,
    ) -> None:  # fmt: skip
        spec, warp, smem = self.spec, cute.arch.warp_idx(), SmemAllocator()
        storage = SharedStorage.allocate(smem, spec, params.extras.workspace, self.boxes)
        scheduler = TileScheduler.make(spec, params, smem)
        maps = map_addresses(maps_a), map_addresses(maps_b)
        producer = Producer(
            spec, params, scheduler, storage, self.boxes, maps, map_addresses(maps_of_scales)
        )
        if const_expr(spec.grouped and not spec.masked_rows):
            zero_spare_rows(spec, scheduler)

        if warp == 0:
            producer.prefetch_tensor_maps()
        if warp == 1:
            with cute.arch.elect_one():
                storage.init_barriers(1, spec.acc_warps, spec.acc_warps)
                cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()

        if warp < 4:
            if const_expr(spec.config.pingpong):
                cute.arch.setmaxregister_decrease(spec.registers[0])
            if warp == 0:
                producer.load_tiles()
            elif warp == 1:
                producer.load_epilogue_params()
            else:
                producer.load_scales()
        else:
            if const_expr(spec.config.pingpong):
                cute.arch.setmaxregister_increase(spec.registers[1])
            store = make_store(spec, params.out, storage.store_buffers, warp - 4, tma_out)
            self.consume_tiles(scheduler, storage, store, warp - 4)

    @cute.jit
    def consume_tiles(
        self, scheduler: TileScheduler, storage: SharedStorage, store: DirectStore, warp: Int32
    ) -> None:
        spec, pipeline, scales = self.spec, storage.pipeline, storage.scales
        params, epilogue_params, pingpong = (
            scheduler.params,
            storage.epilogue_params,
            spec.config.pingpong,
        )
        first, stride = (warp >> 2, 2) if const_expr(pingpong) else (0, 1)
        bases = storage.stage_base(0), storage.stage_base(1)
        mma = WarpMma.make(spec, bases, scales, warp & (spec.acc_warps - 1))
        stage = chunk = PipelineState.start()
        epilogue_stage = epilogue_params.pipeline.state_at(first)
        for tile_iter in cutlass.range(first, scheduler.num_tiles, stride, unroll=1):
            work, acc = scheduler.work_tile(tile_iter), mma.start()
            if const_expr(pingpong):  # the previous tile was the other warpgroup's, and as long
                skipped = work.k_tiles * Int32(tile_iter > 0)
                stage = pipeline.advance_by(stage, skipped)
                chunk = scales.pipeline.advance_by(chunk, ceil_div(skipped, spec.chunk_k_tiles))
                take_turn(first, tile_iter > 0)
            for i in cutlass.range(work.k_tiles, unroll=1):
                if const_expr(spec.masked):
                    if i == low_rank_k_tiles(spec, params):
                        apply_mask(acc, load_mask(acc, params, work, mma.corner))
                k_tile = scales.k_tile(stage, chunk, i, work.origin)
                scales.consumer_wait(k_tile)
                pipeline.consumer_wait(stage)
                mma.multiply(acc, k_tile)
                cute.arch.fence_view_async_shared()  # TMA refills the stage through another proxy
                pipeline.consumer_release(stage)
                chunk = scales.consumer_release(k_tile, i + 1 == work.k_tiles)
                stage = pipeline.advance(stage)
            if const_expr(pingpong):
                pass_turn(first, tile_iter + 1 < scheduler.num_tiles)

            total = mma.finish(acc)
            is_owner = storage.reducer.reduce(total, work, warp)
            epilogue_params.consumer_wait(epilogue_stage)
            if is_owner:
                epilogue(total, epilogue_params, epilogue_stage, store, work, mma.corner)
            epilogue_params.consumer_release(epilogue_stage)
            epilogue_stage = epilogue_params.pipeline.advance_by(epilogue_stage, stride)

        store.tail()
