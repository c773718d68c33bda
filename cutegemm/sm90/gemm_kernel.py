"""The Hopper GEMM: a persistent kernel in which each warp has one role.

    warp 0       load_tiles     TMA loads of both operands into a ring of stages
    warp 1       load_vectors   row scales and bias, for the epilogue
    warps 2, 3   load_scales    block scales
    the rest     compute_tiles  wgmma, then the epilogue

With `swap`, `b` is the MMA's left operand and the tile is stored transposed. M then
runs along wgmma's narrow side, and a quantised weight can be fed from registers.
"""

from typing import Any

import cutlass
from cutlass import Int32, Int64, const_expr, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from cutegemm.dsl import arguments, loads
from cutegemm.dsl.arguments import Source
from cutegemm.dsl.epilogue import Epilogue, allocate_buffers
from cutegemm.dsl.feed import Feed, TmaGemm
from cutegemm.dsl.loads import Boxes, Loader, TensorMap
from cutegemm.dsl.slab import SLAB_ROWS, sum_dtype
from cutegemm.dsl.tile import Tile
from cutegemm.sm90.config import PRODUCER_REGISTERS, Variant
from cutegemm.sm90.mainloop import Mainloop
from cutegemm.sm90.wgmma import Wgmma

CONSUMER_BARRIER = 1  # named barriers 1 and 2; 0 belongs to sync_threads


def entry(variant: Variant) -> tuple[Any, ...]:
    """The function to compile, and arguments of the types that it will be called with."""
    return Gemm(variant), *arguments.examples(variant), arguments.current_stream()


class Gemm(TmaGemm):
    spec: Variant

    def __init__(self, variant: Variant) -> None:
        self.config = config = variant.config
        boxes = [Boxes(Tile.of(variant, i), config.cluster[1 - i]) for i in range(2)]
        super().__init__(variant, boxes, 4 * (config.consumers + 1), config.resident)

    @cute.kernel
    def gemm(
        self, left: TensorMap, left_edge: TensorMap, right: TensorMap, right_edge: TensorMap,
        store: cpasync.TmaInfo, sources: tuple[Source, Source], k: Int32, band: Int32,
    ) -> None:  # fmt: skip
        maps = [loads.address_of(map) for map in (left, left_edge, right, right_edge)]
        self.run(maps, store, sources, k, band, ())

    # What the low-rank and grouped kernels do otherwise. `extra` holds their own arguments.

    def allocate(
        self, store: Any, sources: Any, k: Int32, band: Int32, extra: Any
    ) -> tuple[list[cute.Tensor], Feed, Any]:
        """The stages, the feed, and what `epilogue` needs."""
        smem = SmemAllocator()
        tiles = self.allocate_stages(smem)
        buffers = allocate_buffers(smem, self.spec, 4 * self.config.consumers)
        return tiles, Feed.allocate(smem, self.spec, tiles, sources, k, band), (store, buffers)

    def prefetch(self, maps: list[Int64], store: Any) -> None:
        loads.prefetch_maps(maps)
        cpasync.prefetch_descriptor(store.atom)

    def loaders(self, feed: Feed, maps: list[Int64], extra: Any) -> list[Any]:
        return feed.loaders(self.boxes, maps)

    def mainloop(self, feed: Feed, wgmma: Wgmma, extra: Any) -> Mainloop:
        return Mainloop(self.spec, feed.schedule, feed.stages, feed.scales, wgmma)

    def epilogue(self, feed: Feed, output: Any) -> Any:
        return Epilogue.make(output[0], output[1], feed.vectors)

    def has_rows(self, feed: Feed, tile: Any, top: Int32) -> Any:
        """Whether a tile's rows from `top` on are inside the output."""
        return tile[0] * self.spec.tile[0] + top < feed.sources[0].extent.rows

    @cute.jit
    def run(
        self, maps: list[Int64], store: Any, sources: Any, k: Int32, band: Int32, extra: Any
    ) -> None:
        variant, config, warp = self.spec, self.config, cute.arch.warp_idx()
        tiles, feed, output = self.allocate(store, sources, k, band, extra)
        if warp == 0:
            self.prefetch(maps, store)
        if warp == 1:
            with cute.arch.elect_one():
                feed.initialise(1, variant.tile_warps * variant.ctas, variant.tile_warps)
                cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        if const_expr(variant.ctas > 1):  # peers signal these barriers too
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()

        if warp < 4:
            if const_expr(config.consumers > 1):
                cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp == 0:
                loaders = self.loaders(feed, maps, extra)
                with cute.arch.elect_one():
                    if const_expr(variant.warms_weights):
                        self.warm_weights(feed, loaders[0])
                    feed.load_tiles(loaders[0], loaders[1])
            elif warp == 1:
                feed.load_vectors()
            else:
                feed.load_scales()
        else:
            if const_expr(config.consumers > 1):
                cute.arch.setmaxregister_increase(variant.consumer_registers)
            block = Int32(0) if const_expr(config.pingpong) else ((warp >> 2) - 1) * variant.slabs
            top = 64 * block + SLAB_ROWS * (warp & 3)
            wgmma = Wgmma(variant, tiles[0], tiles[1], feed.scales, block, top)
            mainloop, epilogue = self.mainloop(feed, wgmma, extra), self.epilogue(feed, output)
            self.compute_tiles(feed, mainloop, epilogue, warp - 4)

    @cute.jit
    def warm_weights(self, feed: Feed, weights: Loader) -> None:
        """This CTA may start beside the last kernel's. L2 sees every write, so this is safe."""
        schedule = feed.schedule
        share = weights.share(schedule.origin(Int32(0))[0])
        for step in cutlass.range(cutlass.min(schedule.steps, feed.stages.slots), unroll=1):
            weights.prefetch(share, schedule.first_step + step)

    @cute.jit
    def compute_tiles(
        self, feed: Feed, mainloop: Mainloop, epilogue: Epilogue, warp: Int32
    ) -> None:
        variant, schedule, pingpong = self.spec, feed.schedule, self.config.pingpong
        consumer = warp >> 2
        first, stride = (consumer, 2) if const_expr(pingpong) else (0, 1)
        for turn in cutlass.range(first, schedule.turns, stride, unroll=1):
            tile = schedule.index(turn)
            sums = cute.make_rmem_tensor((variant.tile[1] // 2, variant.slabs), sum_dtype(variant))
            steps = schedule.steps
            if const_expr(self.config.skips_rows):
                # Rows past M would only burn power, which is what limits the clock. They take
                # no steps: with a branch around the loop, ptxas would wait for every wgmma.
                wanted = self.has_rows(feed, tile, 64 * mainloop.wgmma.first_block)
                steps = cutlass.select_(wanted, steps, Int32(0))
            if const_expr(pingpong):
                # The consumers take turns on the tensor cores, each hiding the other's epilogue.
                mine, other = CONSUMER_BARRIER + consumer, CONSUMER_BARRIER + 1 - consumer
                if turn > 0:
                    cute.arch.barrier(barrier_id=mine, number_of_threads=256)
                mainloop.multiply(sums, turn, steps)
                if turn + 1 < schedule.turns:
                    cute.arch.barrier_arrive(barrier_id=other, number_of_threads=256)
            else:
                mainloop.multiply(sums, turn, steps)
            mainloop.finish(sums, turn, steps)
            if const_expr(self.config.skips_rows):
                if steps == 0:
                    mainloop.pass_over(turn)

            owner = feed.inbox.reduce(sums, warp)
            feed.vectors.enter(turn)
            if owner:
                epilogue.store(sums, warp, turn, tile, mainloop.wgmma.top)
            feed.vectors.leave(turn)

        cute.arch.cp_async_bulk_wait_group(0, read=True)  # shared memory must outlive TMA's reads
