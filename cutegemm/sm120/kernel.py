"""The GEMM for compute capability 12: a persistent kernel in which each warp has one role.

    warp 0       load_tiles             TMA loads of both operands into the pipeline's stages
    warp 1       load_epilogue_params   row scales and bias
    warps 2, 3   load_scales            block scales
    the rest     consume_tiles          mma.sync, then the epilogue

The loads go on into the next tile during the epilogue. The epilogue stores straight from
registers, which leaves all 99 KiB of shared memory to the stages.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute
from cutlass.memory import SmemAllocator

from cutegemm.common.device.epilogue import epilogue
from cutegemm.common.device.launch import GemmKernel, GemmParams, GemmShape
from cutegemm.common.device.layout import SmemTile
from cutegemm.common.device.mma_sync import WarpMma, finish_acc, warp_corner, zero_acc
from cutegemm.common.device.pipeline import PipelineState
from cutegemm.common.device.producer import (
    Producer,
    SharedStorage,
    TensorMap,
    TmaBox,
    map_addresses,
)
from cutegemm.common.device.scheduler import TileScheduler
from cutegemm.common.device.store import DirectStore
from cutegemm.common.host.spec import MmaSyncSpec


def entry(spec: MmaSyncSpec) -> tuple[object, ...]:
    return Sm120GemmKernel(spec).compile_arguments()


class Sm120GemmKernel(GemmKernel):
    spec: MmaSyncSpec

    def __init__(self, spec: MmaSyncSpec) -> None:
        super().__init__(spec, warps=4 + spec.consumer_warps)
        self.boxes = [TmaBox(SmemTile.of(spec, i)) for i in range(2)]

    def launch(self, params: GemmParams, shape: GemmShape, stream: CUstream) -> None:
        maps_a, maps_b = (self.boxes[i].operand_maps(self.spec, params, i) for i in range(2))
        self.launch_clusters(self.kernel(maps_a, maps_b, params), shape, stream)

    @cute.kernel
    def kernel(self, maps_a: list[TensorMap], maps_b: list[TensorMap], params: GemmParams) -> None:
        spec, warp, smem = self.spec, cute.arch.warp_idx(), SmemAllocator()
        storage = SharedStorage.allocate(smem, spec, params.extras.workspace, self.boxes)
        scheduler = TileScheduler.make(spec, params, smem)
        maps = map_addresses(maps_a), map_addresses(maps_b)
        producer = Producer(spec, params, scheduler, storage, self.boxes, maps)

        if warp == 0:
            producer.prefetch_tensor_maps()
        if warp == 1:
            with cute.arch.elect_one():
                storage.init_barriers(1, spec.acc_warps, spec.acc_warps)
                cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()

        if warp == 0:
            producer.load_tiles()
        elif warp == 1:
            producer.load_epilogue_params()
        elif warp < 4:
            producer.load_scales()
        else:
            self.consume_tiles(scheduler, storage, DirectStore(spec, params.out), warp - 4)

    @cute.jit
    def consume_tiles(
        self, scheduler: TileScheduler, storage: SharedStorage, store: DirectStore, warp: Int32
    ) -> None:
        spec, pipeline, scales = self.spec, storage.pipeline, storage.scales
        epilogue_params = storage.epilogue_params
        bases = storage.stage_base(0), storage.stage_base(1)
        mma = WarpMma(spec, bases, scales, warp_corner(spec, warp))
        stage = chunk = epilogue_stage = PipelineState.start()
        for tile_iter in cutlass.range(scheduler.num_tiles, unroll=1):
            work, acc = scheduler.work_tile(tile_iter), zero_acc(spec)
            for i in cutlass.range(work.k_tiles, unroll=1):
                k_tile = scales.k_tile(stage, chunk, i)
                scales.consumer_wait(k_tile)
                pipeline.consumer_wait(stage)
                mma.multiply(acc, k_tile)
                cute.arch.fence_view_async_shared()  # TMA refills the stage through another proxy
                pipeline.consumer_release(stage)
                chunk = scales.consumer_release(k_tile, i + 1 == work.k_tiles)
                stage = pipeline.advance(stage)

            total = finish_acc(spec, acc)
            is_owner = storage.reducer.reduce(total, work, warp)
            epilogue_params.consumer_wait(epilogue_stage)
            if is_owner:
                epilogue(total, epilogue_params, epilogue_stage, store, work, mma.corner)
            epilogue_params.consumer_release(epilogue_stage)
            epilogue_stage = epilogue_params.pipeline.advance(epilogue_stage)
