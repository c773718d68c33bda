"""The GEMM for capability 12: a persistent kernel in which each warp has one role.

    warp 0       load_tiles     TMA loads of both operands into a ring of stages
    warp 1       load_vectors   row scales and bias, for the epilogue
    warps 2, 3   load_scales    block scales
    the rest     compute_tiles  mma.sync, then the epilogue

The loads run on into the next tile during the epilogue. That stores straight from
registers, which leaves all 99 KiB of shared memory to the stages.
"""

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.memory import SmemAllocator

from cutegemm.dsl import arguments, direct_store, loads
from cutegemm.dsl.arguments import Source
from cutegemm.dsl.direct_store import Output
from cutegemm.dsl.feed import Feed, TmaGemm
from cutegemm.dsl.loads import Boxes, TensorMap
from cutegemm.dsl.tile import Tile
from cutegemm.dsl.warp_mma import WarpMma
from cutegemm.dsl.warp_spec import WarpSpec


def entry(spec: WarpSpec) -> tuple[Any, ...]:
    """The function to compile, and arguments of the types that it will be called with."""
    boxes = [Boxes(Tile.of(spec, i)) for i in range(2)]
    gemm = Gemm(spec, boxes, 4 + spec.tile_warps)
    return gemm, *arguments.examples(spec), arguments.current_stream()


class Gemm(TmaGemm):
    spec: WarpSpec

    def describe_output(self, out: cute.Tensor, pitch: Int64) -> Output:
        return Output.of(out, pitch)

    @cute.kernel
    def gemm(
        self, left: TensorMap, left_edge: TensorMap, right: TensorMap, right_edge: TensorMap,
        out: Output, sources: tuple[Source, Source], k: Int32, band: Int32,
    ) -> None:  # fmt: skip
        spec, warp, smem = self.spec, cute.arch.warp_idx(), SmemAllocator()
        feed = Feed.allocate(smem, spec, self.allocate_stages(smem), sources, k, band)

        maps = [loads.address_of(map) for map in (left, left_edge, right, right_edge)]
        if warp == 0:
            loads.prefetch_maps(maps)
        if warp == 1:
            with cute.arch.elect_one():
                feed.initialise(1, spec.tile_warps, spec.tile_warps)
                cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()

        if warp == 0:
            loaders = feed.loaders(self.boxes, maps)
            with cute.arch.elect_one():
                feed.load_tiles(loaders[0], loaders[1])
        elif warp == 1:
            feed.load_vectors()
        elif warp < 4:
            feed.load_scales()
        else:
            self.compute_tiles(feed, out, warp - 4)

    @cute.jit
    def compute_tiles(self, feed: Feed, out: Output, warp: Int32) -> None:
        schedule, stages, scales = feed.schedule, feed.stages, feed.scales
        mma = WarpMma.make(self.spec, feed.bases, scales, warp)
        stage = stages.at(Int32(0))
        for turn in cutlass.range(schedule.turns, unroll=1):
            sums = mma.zeros()
            for step in cutlass.range(schedule.steps, unroll=1):
                place = scales.place(schedule, turn, step, stage)
                scales.enter(place)
                stages.wait_full(stage)
                mma.multiply(sums, place)
                cute.arch.fence_view_async_shared()  # TMA refills the stage through another proxy
                stages.release(stage)
                scales.leave(place, step + 1 == schedule.steps)
                stage = stages.after(stage)

            total = mma.result(sums)
            owner = feed.inbox.reduce(total, warp)
            feed.vectors.enter(turn)
            if owner:
                origin = schedule.origin(turn)
                direct_store.store(out, total, feed.vectors, turn, origin, mma.corner)
            feed.vectors.leave(turn)
