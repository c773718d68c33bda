"""The tcgen05 GEMM: a persistent kernel in which each warp has one role.

    warps 0 to 7  finish_tiles    read the sums from tensor memory, then the epilogue
    warp 8        load_tiles      TMA loads of both operands into a ring of stages
    warp 9        multiply_tiles  starts the MMAs; in a pair, for both CTAs
    warps 10, 11  load_scales     block scales
    warp 12       load_vectors    row scales and bias, for the epilogue
    warp 13       relay_scales    tells warp 9 that MX or NVFP4 scales are in

Tensor memory holds two accumulators, so a tile's epilogue runs beside the next tile's MMAs.
The MMA cannot apply an FP32 block scale, so there each group of K gets an accumulator of
its own, which the epilogue warps scale and add up in registers.
"""

from dataclasses import replace
from typing import Any

import cutlass
from cutlass import Float32, Int32, const_expr, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from cutegemm.dsl import arguments, loads, ptx
from cutegemm.dsl.arguments import Source
from cutegemm.dsl.block_scales import BlockScales
from cutegemm.dsl.epilogue import Epilogue, allocate_buffers
from cutegemm.dsl.feed import Feed, TmaGemm
from cutegemm.dsl.loads import Boxes, TensorMap
from cutegemm.dsl.ring import Ring
from cutegemm.dsl.scale_loads import ScaleLoader
from cutegemm.dsl.schedule import ceil_div
from cutegemm.dsl.slab import SLAB_ROWS, sum_dtype
from cutegemm.dsl.tile import Tile
from cutegemm.sm100 import tcgen05
from cutegemm.sm100.accumulators import Accumulators
from cutegemm.sm100.config import Variant
from cutegemm.sm100.inputs import LEADER, AtomLoader, Atoms, PairFeed

LOAD, MULTIPLY, VECTORS, RELAY = 8, 9, 12, 13
EPILOGUE_BARRIER = 1  # a named barrier; 0 belongs to sync_threads


def entry(variant: Variant) -> tuple[Any, ...]:
    """The function to compile, and arguments of the types that it will be called with."""
    return Gemm(variant), *arguments.examples(variant), arguments.current_stream()


class Gemm(TmaGemm):
    spec: Variant

    def __init__(self, variant: Variant) -> None:
        right = replace(Tile.of(variant, 1), rows=variant.tile[1] // variant.ctas)
        self.tiles = Tile.of(variant, 0), right
        super().__init__(variant, [Boxes(tile) for tile in self.tiles], RELAY + 1)
        self.feed_type = PairFeed if variant.config.pair else Feed
        packed = variant.packed_scales
        self.scale_types = (Atoms, AtomLoader) if packed else (BlockScales, ScaleLoader)

    @cute.kernel
    def gemm(
        self, left: TensorMap, left_edge: TensorMap, right: TensorMap, right_edge: TensorMap,
        store: cpasync.TmaInfo, sources: tuple[Source, Source], k: Int32, band: Int32,
    ) -> None:  # fmt: skip
        variant, warp, smem = self.spec, cute.arch.warp_idx(), SmemAllocator()
        tiles = self.allocate_stages(smem)
        buffers = allocate_buffers(smem, variant, variant.tile_warps)
        feed = self.feed_type.allocate(smem, variant, tiles, sources, k, band, self.scale_types[0])
        ring = Ring.allocate(smem, 1 if const_expr(variant.overlaps) else variant.accumulators)
        relayed = Ring.allocate(smem, variant.scale_slots)
        allocation = ptx.allocate_bytes(smem, 4)

        maps = [loads.address_of(map) for map in (left, left_edge, right, right_edge)]
        if warp == LOAD:
            loads.prefetch_maps(maps)
            cpasync.prefetch_descriptor(store.atom)
        if warp == MULTIPLY:
            with cute.arch.elect_one():
                # A commit frees a stage, and MX or NVFP4 scales. The epilogue warps free others.
                readers = 1 if const_expr(variant.packed_scales) else variant.tile_warps
                feed.initialise(variant.ctas, 1, readers)
                ring.initialise(1, variant.tile_warps * variant.ctas)
                relayed.initialise(variant.ctas, 1)
                cute.arch.mbarrier_init_fence()
        if const_expr(variant.config.pair):  # both CTAs must be running, with their barriers set
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        if warp == 0:
            tcgen05.allocate(allocation, variant.ctas)
        tcgen05.before_sync()
        cute.arch.sync_threads()
        tcgen05.after_sync()
        accumulators = Accumulators(variant, ring, ptx.shared_values(allocation, Int32)[0])

        if warp < LOAD:
            self.finish_tiles(feed, accumulators, Epilogue.make(store, buffers, feed.vectors), warp)
        elif warp == LOAD:
            loaders = feed.loaders(self.boxes, maps)
            with cute.arch.elect_one():
                feed.load_tiles(loaders[0], loaders[1])
        elif warp == MULTIPLY:
            if feed.schedule.place[0] == LEADER:
                with cute.arch.elect_one():
                    self.multiply_tiles(feed, accumulators, relayed)
        elif warp < VECTORS:
            feed.load_scales(self.scale_types[1])
        elif warp == VECTORS:
            feed.load_vectors()
        elif const_expr(variant.packed_scales):
            with cute.arch.elect_one():
                self.relay_scales(feed, relayed)

        # Tensor memory is freed once all its readers are done.
        tcgen05.before_sync()
        if const_expr(variant.config.pair):
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        elif warp < LOAD:  # the others must exit, as the barrier of split K counts on that
            cute.arch.barrier(barrier_id=EPILOGUE_BARRIER, number_of_threads=32 * LOAD)
        if warp == 0:
            tcgen05.after_sync()
            tcgen05.free(accumulators.base, variant.ctas)

    @cute.jit
    def relay_scales(self, feed: Feed, relayed: Ring) -> None:
        variant, schedule, ring = self.spec, feed.schedule, feed.scales.ring
        chunk = ring.at(Int32(0))
        for _ in cutlass.range(schedule.turns * ceil_div(schedule.steps, variant.chunk_steps)):
            ring.wait_full(chunk)
            cute.arch.fence_view_async_shared()  # tcgen05 reads them through another proxy
            rank = LEADER if const_expr(variant.config.pair) else None
            cute.arch.mbarrier_arrive(relayed.full(chunk), rank)
            chunk = ring.after(chunk)
        ring.drain(chunk)

    @cute.jit
    def multiply_tiles(self, feed: Feed, accumulators: Accumulators, relayed: Ring) -> None:
        variant, schedule, stages = self.spec, feed.schedule, feed.stages
        depth, every = variant.tile[2], variant.promote_every
        stage, use = stages.at(Int32(0)), Int32(0)
        for turn in cutlass.range(schedule.turns, unroll=1):
            if const_expr(not every):
                accumulators.acquire(turn)
            for step in cutlass.range(schedule.steps, unroll=1):
                place = feed.scales.place(schedule, turn, step, stage)
                if const_expr(variant.packed_scales):
                    if place.step == 0:
                        relayed.wait_full(place.chunk)
                stages.wait_full(stage)
                tcgen05.after_sync()
                if const_expr(every):
                    for k in cutlass.range_constexpr(0, depth, every):
                        accumulators.acquire(use)
                        accumulators.multiply(use, self.tiles, feed, place, range(k, k + every), 0)
                        accumulators.publish(use)
                        use += 1
                else:
                    accumulators.multiply(turn, self.tiles, feed, place, range(depth), step)
                tcgen05.commit(stages.empty(stage), variant.ctas)
                if const_expr(variant.packed_scales):
                    if (step + 1 == schedule.steps) | (place.step + 1 == variant.chunk_steps):
                        tcgen05.commit(feed.scales.ring.empty(place.chunk), variant.ctas)
                stage = stages.after(stage)
            if const_expr(not every):
                accumulators.publish(turn)

    @cute.jit
    def finish_tiles(
        self, feed: Feed, accumulators: Accumulators, epilogue: Epilogue, warp: Int32
    ) -> None:
        variant, schedule = self.spec, feed.schedule
        top = 32 * (warp & 3) + SLAB_ROWS * (warp >> 2)  # a warp may read one quarter of the lanes
        for turn in cutlass.range(schedule.turns, unroll=1):
            tile = schedule.index(turn)
            if const_expr(variant.promote_every):
                sums = self.add_groups(feed, accumulators, turn, top)
                feed.vectors.enter(turn)
                if feed.inbox.reduce(sums, warp):
                    epilogue.store(sums, warp, turn, tile, top)
            else:
                feed.vectors.enter(turn)
                accumulators.wait(turn)
                # Of two accumulators that overlap, the piece they share goes first.
                pieces = variant.tile[1] // variant.piece
                first = (~turn & 1) * (pieces - 1) * variant.overlaps
                last = 0 if const_expr(variant.overlaps) else pieces - 1
                for i in cutlass.range(pieces, unroll=1):
                    left = (first + i) % pieces * variant.piece
                    sums = self.in_registers(accumulators.read(turn, top, left))
                    if i == last:
                        accumulators.release(turn)
                    if feed.inbox.reduce(sums, warp):
                        epilogue.store(sums, warp, turn, tile, top, left)
            feed.vectors.leave(turn)

        cute.arch.cp_async_bulk_wait_group(0, read=True)  # shared memory must outlive TMA's reads

    @cute.jit
    def add_groups(
        self, feed: Feed, accumulators: Accumulators, turn: Int32, top: Int32
    ) -> cute.Tensor:
        variant, schedule, scales = self.spec, feed.schedule, feed.scales
        groups = variant.tile[2] // variant.promote_every
        sums = cute.make_rmem_tensor((variant.tile[1] // 2, 1), Float32)
        sums.fill(0.0)
        for step in cutlass.range(schedule.steps, unroll=1):
            place = scales.place(schedule, turn, step, feed.stages.at(step))
            scales.enter(place)
            for group in cutlass.range_constexpr(groups):
                use = (turn * schedule.steps + step) * groups + group
                factor = scales.factors(place, group * variant.promote_every, top)
                accumulators.promote(sums, use, top, factor)
            scales.leave(place, step + 1 == schedule.steps)
        return sums

    def in_registers(self, values: tuple[Any, ...]) -> cute.Tensor:
        sums = cute.make_rmem_tensor((len(values), 1), sum_dtype(self.spec))
        for i, value in enumerate(values):
            sums[i] = value
        return sums
