"""The tcgen05 GEMM: a persistent kernel in which each warp has one role.

    warps 0 to 7   store_tiles            read the accumulators, then the epilogue
    warp 8         load_tiles             TMA loads of both operands into the pipeline's stages
    warp 9         multiply_tiles         issues the MMAs; in a pair, for both CTAs
    warps 10, 11   load_scales            block scales
    warp 12        load_epilogue_params   row scales and bias
    warp 13        relay_scales           tells warp 9 that MX or NVFP4 scales have arrived

Tensor memory holds two accumulators, so a tile's epilogue runs beside the next tile's MMAs. The
MMA cannot apply an FP32 block scale. With those, each group of K gets an accumulator of its own,
which the epilogue warps scale and add up in registers.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, const_expr, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.epilogue import epilogue
from cutegemm.common.device.launch import GemmKernel, GemmParams, GemmShape
from cutegemm.common.device.layout import FRAGMENT_ROWS, SmemTile, acc_dtype
from cutegemm.common.device.pipeline import Pipeline, PipelineState
from cutegemm.common.device.producer import (
    Producer,
    SharedStorage,
    TensorMap,
    TmaBox,
    map_addresses,
)
from cutegemm.common.device.ptx import Int
from cutegemm.common.device.scales import BlockScales, KTile
from cutegemm.common.device.scheduler import TileScheduler
from cutegemm.common.device.store import DirectStore, TmaStore, make_store
from cutegemm.sm100 import tcgen05
from cutegemm.sm100.host import ATOM_ROWS, Sm100GemmSpec
from cutegemm.sm100.producer import LEADER, AtomScales, PairProducer

LOAD_WARP, MMA_WARP, EPILOGUE_PARAMS_WARP, RELAY_WARP = 8, 9, 12, 13
EPILOGUE_BARRIER = 1  # a named barrier; barrier 0 belongs to sync_threads


def entry(spec: Sm100GemmSpec) -> tuple[object, ...]:
    return Sm100GemmKernel(spec).compile_arguments()


@dataclass(frozen=True)
class Accumulators:
    """The accumulators in tensor memory, which the MMA warp fills and the epilogue warps read."""

    spec: Sm100GemmSpec
    pipeline: Pipeline
    base: Int32  # in tensor memory

    def address(self, state: PipelineState) -> Int32:
        index = state.phase if self.spec.accs_overlap else state.index
        return self.base + index * self.spec.acc_pitch

    def producer_acquire(self, state: PipelineState) -> None:
        self.pipeline.producer_acquire(state)
        tcgen05.fence_after_sync()

    def producer_commit(self, state: PipelineState) -> None:
        tcgen05.commit(self.pipeline.full_barrier(state), self.spec.cluster_size)

    def consumer_wait(self, state: PipelineState) -> None:
        self.pipeline.consumer_wait(state)
        tcgen05.fence_after_sync()

    @cute.jit
    def consumer_release(self, state: PipelineState) -> None:
        tcgen05.fence_before_sync()
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            rank = LEADER if const_expr(self.spec.config.pair) else None
            cute.arch.mbarrier_arrive(self.pipeline.empty_barrier(state), rank)

    def load(self, state: PipelineState, row: Int32, column: Int) -> cute.Tensor:
        """Reads one fragment of `load_columns` into registers."""
        address, dtype = self.address(state) + (row << 16) + column, acc_dtype(self.spec)
        acc = cute.make_rmem_tensor((self.spec.load_columns // 2, 1), dtype)
        for i, value in enumerate(tcgen05.load_fragment(address, self.spec.load_columns, dtype)):
            acc[i] = value
        return acc

    def promote(
        self, acc: cute.Tensor, state: PipelineState, row: Int32, scale: Callable[[int], Float32]
    ) -> None:
        """Adds one group's products to `acc`, times their FP32 scales."""
        tile_n, step = self.spec.tile[1], self.spec.load_columns
        self.consumer_wait(state)
        for column in range(0, tile_n, step):
            partial_acc = self.load(state, row, column)
            if column + step == tile_n:
                self.consumer_release(state)
            for i in range(column // 2, (column + step) // 2):
                acc[i] = ptx.ordered_fma(partial_acc[i - column // 2], scale(i), acc[i])


class Sm100GemmKernel(GemmKernel):
    spec: Sm100GemmSpec

    def __init__(self, spec: Sm100GemmSpec) -> None:
        super().__init__(spec, warps=RELAY_WARP + 1)
        tile_b = replace(SmemTile.of(spec, 1), rows=spec.tile[1] // spec.cluster_size)
        self.boxes = [TmaBox(SmemTile.of(spec, 0)), TmaBox(tile_b)]
        self.producer_type = PairProducer if spec.config.pair else Producer
        self.scales_type = AtomScales if spec.packed_scales else BlockScales

    def launch(self, params: GemmParams, shape: GemmShape, stream: CUstream) -> None:
        maps_a, maps_b = (self.boxes[i].operand_maps(self.spec, params, i) for i in range(2))
        kernel = self.kernel(maps_a, maps_b, TmaStore.describe(self.spec, params), params)
        self.launch_clusters(kernel, shape, stream)

    @cute.kernel
    def kernel(
        self, maps_a: list[TensorMap], maps_b: list[TensorMap], tma_out: cpasync.TmaInfo,
        params: GemmParams,
    ) -> None:  # fmt: skip
        spec, warp, smem = self.spec, cute.arch.warp_idx(), SmemAllocator()
        storage = SharedStorage.allocate(
            smem, spec, params.extras.workspace, self.boxes, self.scales_type
        )
        acc_pipeline = Pipeline.allocate(smem, spec.acc_stages)
        relay = Pipeline.allocate(smem, spec.scale_stages)
        tmem_address = ptx.allocate_bytes(smem, 4)
        scheduler = TileScheduler.make(spec, params, smem)
        maps = map_addresses(maps_a), map_addresses(maps_b)
        producer = self.producer_type(spec, params, scheduler, storage, self.boxes, maps)

        if warp == LOAD_WARP:
            producer.prefetch_tensor_maps()
            if const_expr(tma_out is not None):
                cpasync.prefetch_descriptor(tma_out.atom)
        if warp == MMA_WARP:
            with cute.arch.elect_one():
                # A commit frees a stage, and packed scales. The epilogue warps free FP32 scales.
                scale_consumers = 1 if const_expr(spec.packed_scales) else spec.acc_warps
                storage.init_barriers(spec.cluster_size, 1, scale_consumers)
                acc_pipeline.init(1, spec.acc_warps * spec.cluster_size)
                relay.init(spec.cluster_size, 1)
                cute.arch.mbarrier_init_fence()
        if const_expr(spec.config.pair):  # both CTAs must be running, with their barriers set up
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        if warp == 0:
            tcgen05.allocate(tmem_address, spec.cluster_size)
        tcgen05.fence_before_sync()
        cute.arch.sync_threads()
        tcgen05.fence_after_sync()
        accs = Accumulators(spec, acc_pipeline, ptx.smem_tensor(tmem_address, Int32)[0])

        if warp < LOAD_WARP:
            store = make_store(spec, params.out, storage.store_buffers, warp, tma_out)
            self.store_tiles(scheduler, storage, accs, store, warp)
        elif warp == LOAD_WARP:
            producer.load_tiles()
        elif warp == MMA_WARP:
            if scheduler.cta_coord[0] == LEADER:
                with cute.arch.elect_one():
                    self.multiply_tiles(scheduler, storage, accs, relay)
        elif warp < EPILOGUE_PARAMS_WARP:
            producer.load_scales()
        elif warp == EPILOGUE_PARAMS_WARP:
            producer.load_epilogue_params()
        elif const_expr(spec.packed_scales):
            with cute.arch.elect_one():
                self.relay_scales(scheduler, storage.scales.pipeline, relay)

        # Tensor memory is freed once all its readers are done.
        tcgen05.fence_before_sync()
        if const_expr(spec.config.pair):
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        elif warp < LOAD_WARP:  # the other warps must exit, because split K's barrier relies on it
            cute.arch.barrier(barrier_id=EPILOGUE_BARRIER, number_of_threads=32 * LOAD_WARP)
        if warp == 0:
            tcgen05.fence_after_sync()
            tcgen05.free(accs.base, spec.cluster_size)

    @cute.jit
    def relay_scales(self, scheduler: TileScheduler, scales: Pipeline, relay: Pipeline) -> None:
        chunk, rank = PipelineState.start(), LEADER if const_expr(self.spec.config.pair) else None
        for tile_iter in cutlass.range(scheduler.num_tiles, unroll=1):
            k_tiles = scheduler.work_tile(tile_iter).k_tiles
            for _ in cutlass.range(0, k_tiles, self.spec.chunk_k_tiles, unroll=1):
                scales.consumer_wait(chunk)
                cute.arch.fence_view_async_shared()  # tcgen05 reads them through another proxy
                cute.arch.mbarrier_arrive(relay.full_barrier(chunk), rank)
                chunk = scales.advance(chunk)
        scales.producer_tail(chunk)

    @cute.jit
    def multiply_tiles(
        self, scheduler: TileScheduler, storage: SharedStorage, accs: Accumulators, relay: Pipeline
    ) -> None:
        spec, pipeline, scales = self.spec, storage.pipeline, storage.scales
        tile_k, promote_k = spec.tile[2], spec.promote_k
        stage = chunk = acc_stage = PipelineState.start()
        for tile_iter in cutlass.range(scheduler.num_tiles, unroll=1):
            work = scheduler.work_tile(tile_iter)
            if const_expr(not promote_k):
                accs.producer_acquire(acc_stage)
            for i in cutlass.range(work.k_tiles, unroll=1):
                k_tile = scales.k_tile(stage, chunk, i)
                if const_expr(spec.packed_scales):
                    if k_tile.index_in_chunk == 0:
                        relay.consumer_wait(chunk)
                pipeline.consumer_wait(stage)
                tcgen05.fence_after_sync()
                if const_expr(promote_k):
                    for k in cutlass.range_constexpr(0, tile_k, promote_k):
                        accs.producer_acquire(acc_stage)
                        self.mma(storage, accs, acc_stage, k_tile, range(k, k + promote_k), 0)
                        accs.producer_commit(acc_stage)
                        acc_stage = accs.pipeline.advance(acc_stage)
                else:
                    self.mma(storage, accs, acc_stage, k_tile, range(tile_k), i)
                tcgen05.commit(pipeline.empty_barrier(stage), spec.cluster_size)
                if const_expr(spec.packed_scales):
                    if scales.ends_chunk(k_tile, i + 1 == work.k_tiles):
                        tcgen05.commit(scales.pipeline.empty_barrier(chunk), spec.cluster_size)
                        chunk = scales.pipeline.advance(chunk)
                stage = pipeline.advance(stage)
            if const_expr(not promote_k):
                accs.producer_commit(acc_stage)
                acc_stage = accs.pipeline.advance(acc_stage)

    def mma(
        self, storage: SharedStorage, accs: Accumulators, acc_stage: PipelineState, k_tile: KTile,
        ks: range, accumulate: Int,
    ) -> None:  # fmt: skip
        """Issues the MMAs over a range of one K tile."""
        spec, tiles = self.spec, [box.tile for box in self.boxes]
        for k in ks[:: 256 // spec.mma_a.bits]:
            a, b = (
                tcgen05.operand_descriptor(
                    tile, storage.stage_base(i) + k_tile.stage.index * tile.bytes, k
                )
                for i, tile in enumerate(tiles)
            )
            scales = (
                self.copy_scales(storage.scales, accs, k_tile, k) if spec.packed_scales else None
            )
            tcgen05.mma(
                spec, accs.address(acc_stage), a, b, accumulate if k == ks.start else 1, scales
            )

    def copy_scales(
        self, scales: BlockScales, accs: Accumulators, k_tile: KTile, k: int
    ) -> tcgen05.TmemScales:
        """Copies a new word of scales into tensor memory, and says where the scales of `k` are.

        A copy runs before the MMAs that follow it. Each K tile reuses the previous one's columns,
        as NVIDIA's kernels do, because the tensor core takes both kinds of work in order.
        """
        spec = self.spec
        word, within = divmod(k, spec.scale_word_k)
        tmem = accs.base + spec.first_scale_column + 4 * spec.scale_atoms * word
        if within == 0:
            word += k_tile.index_in_chunk * (spec.tile[2] // spec.scale_word_k)
            smem = scales.address(k_tile.chunk, word, 0, 0)
            for atom in range(spec.scale_atoms):
                tcgen05.copy_scales(tmem + 4 * atom, smem + 4 * ATOM_ROWS * atom, spec.cluster_size)
        return tcgen05.TmemScales(tmem, tmem + 4, 4 * within // spec.scale_word_k)

    @cute.jit
    def store_tiles(
        self, scheduler: TileScheduler, storage: SharedStorage, accs: Accumulators,
        store: DirectStore, warp: Int32,
    ) -> None:  # fmt: skip
        spec, scales, epilogue_params = self.spec, storage.scales, storage.epilogue_params
        # A warp can read only its own quarter of tensor memory's lanes.
        row = 32 * (warp & 3) + FRAGMENT_ROWS * (warp >> 2)
        chunk = acc_stage = epilogue_stage = PipelineState.start()
        for tile_iter in cutlass.range(scheduler.num_tiles, unroll=1):
            work = scheduler.work_tile(tile_iter)
            if const_expr(spec.promote_k):
                acc = cute.make_rmem_tensor((spec.tile[1] // 2, 1), Float32)
                acc.fill(0.0)
                for i in cutlass.range(work.k_tiles, unroll=1):
                    k_tile = scales.k_tile(acc_stage, chunk, i)
                    scales.consumer_wait(k_tile)
                    for k in cutlass.range_constexpr(0, spec.tile[2], spec.promote_k):
                        accs.promote(acc, acc_stage, row, scales.reader(k_tile, k, row))
                        acc_stage = accs.pipeline.advance(acc_stage)
                    chunk = scales.consumer_release(k_tile, i + 1 == work.k_tiles)
                epilogue_params.consumer_wait(epilogue_stage)
                if storage.reducer.reduce(acc, work, warp):
                    epilogue(acc, epilogue_params, epilogue_stage, store, work, (row, 0))
            else:
                epilogue_params.consumer_wait(epilogue_stage)
                accs.consumer_wait(acc_stage)
                # Where the two accumulators overlap, their shared columns are read first.
                loads = spec.tile[1] // spec.load_columns
                first = (acc_stage.phase ^ 1) * (loads - 1) * spec.accs_overlap
                releases_after = 0 if const_expr(spec.accs_overlap) else loads - 1
                for i in cutlass.range(loads, unroll=1):
                    column = (first + i) % loads * spec.load_columns
                    acc = accs.load(acc_stage, row, column)
                    if i == releases_after:
                        accs.consumer_release(acc_stage)
                    if storage.reducer.reduce(acc, work, warp):
                        epilogue(acc, epilogue_params, epilogue_stage, store, work, (row, column))
                acc_stage = accs.pipeline.advance(acc_stage)
            epilogue_params.consumer_release(epilogue_stage)
            epilogue_stage = epilogue_params.pipeline.advance(epilogue_stage)

        store.tail()
