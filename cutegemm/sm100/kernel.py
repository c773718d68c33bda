"""The tcgen05 GEMM: a persistent kernel in which each warp has one role.

    warps 0 to 7   store_tiles            read the accumulators, then the epilogue
    warp 8         load_tiles             TMA loads of both operands into the pipeline's stages
    warp 9         multiply_tiles         issues the MMAs; in a pair, for both CTAs
    warps 10, 11   load_scales            block scales that TMA cannot load, and gathered rows
    warp 12        load_epilogue_params   row scales and bias
    warp 13        relay_scales           tells warp 9 that those scales have arrived
    warps 16 to 23 transform_tiles        convert a quantised weight into tensor memory, or else
                   promote_tiles          apply the block scales that the MMA cannot

Tensor memory holds two accumulators, so a tile's epilogue runs beside the next tile's MMAs. Where
there are too few registers for the last eight warps to promote, the epilogue's warps do it.
"""

from dataclasses import replace
from functools import partial

import cutlass
from cutlass import Int32, Int64, const_expr, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.dequant import apply_acc_scale
from cutegemm.common.device.dropout import apply_mask, load_mask
from cutegemm.common.device.epilogue import epilogue, zero_spare_rows
from cutegemm.common.device.launch import GemmParams
from cutegemm.common.device.layout import FRAGMENT_ROWS, SmemTile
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
from cutegemm.common.device.scheduler import TileScheduler, low_rank_k_tiles
from cutegemm.common.device.store import DirectStore, make_store
from cutegemm.common.device.tma_kernel import TmaGemmKernel
from cutegemm.sm100 import tcgen05
from cutegemm.sm100.host import TMEM_COLUMNS, Sm100GemmSpec
from cutegemm.sm100.producer import LEADER, AtomScales, PairProducer
from cutegemm.sm100.tensor_memory import Promoter, TmemStages, transform_tiles

LOAD_WARP, MMA_WARP, EPILOGUE_PARAMS_WARP, RELAY_WARP, CONVERTING_WARP = 8, 9, 12, 13, 16
EPILOGUE_BARRIER = 1  # a named barrier; barrier 0 belongs to sync_threads


def entry(spec: Sm100GemmSpec) -> tuple[object, ...]:
    return Sm100GemmKernel(spec).compile_arguments()


class Sm100GemmKernel(TmaGemmKernel):
    spec: Sm100GemmSpec

    def __init__(self, spec: Sm100GemmSpec) -> None:
        super().__init__(spec, warps=4 * len(spec.registers) or RELAY_WARP + 1)
        tile_b = replace(SmemTile.of(spec, 1), rows=spec.tile[1] // spec.cluster_size)
        self.boxes = [TmaBox(SmemTile.of(spec, 0)), TmaBox(tile_b)]
        self.producer_type = PairProducer if spec.config.pair else Producer
        self.scales_type = AtomScales if spec.block_scaled_mma else BlockScales

    @cute.kernel
    def kernel(
        self, maps_a: list[TensorMap], maps_b: list[TensorMap], tma_out: cpasync.TmaInfo,
        maps_of_scales: list[TensorMap], params: GemmParams,
    ) -> None:  # fmt: skip
        spec, warp, smem = self.spec, cute.arch.warp_idx(), SmemAllocator()
        storage = SharedStorage.allocate(
            smem, spec, params.extras.workspace, self.boxes, self.scales_type
        )
        acc_pipeline = Pipeline.allocate(smem, spec.acc_stages)
        total_pipeline = Pipeline.allocate(smem, 1)
        weight_pipeline = Pipeline.allocate(smem, spec.weight_stages)
        relay = Pipeline.allocate(smem, spec.scale_stages)
        tmem_address = ptx.allocate_bytes(smem, 4)
        scheduler = TileScheduler.make(spec, params, smem)
        maps = map_addresses(maps_a), map_addresses(maps_b)
        producer = self.producer_type(
            spec, params, scheduler, storage, self.boxes, maps, map_addresses(maps_of_scales)
        )
        if const_expr(spec.grouped and not spec.masked_rows):
            zero_spare_rows(spec, scheduler)

        if warp == LOAD_WARP:
            producer.prefetch_tensor_maps()
            if const_expr(tma_out is not None):
                cpasync.prefetch_descriptor(tma_out.atom)
        if warp == MMA_WARP:
            with cute.arch.elect_one():
                storage.init_barriers(spec.cluster_size, 1, spec.scale_consumers)
                acc_pipeline.init(1, spec.acc_warps * spec.cluster_size)
                total_pipeline.init(spec.acc_warps, spec.acc_warps)
                weight_pipeline.init(spec.acc_warps, 1)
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
        base = ptx.smem_tensor(tmem_address, Int32)[0]
        accs = TmemStages(
            spec, acc_pipeline, base, spec.acc_pitch, spec.cluster_size, spec.accs_overlap
        )
        totals = TmemStages(spec, total_pipeline, base + spec.total_column, 0)
        first_weight = base + (TMEM_COLUMNS - spec.weight_stages * spec.weight_columns)
        weights = TmemStages(spec, weight_pipeline, first_weight, spec.weight_columns)
        # A warp can reach only its own quarter of tensor memory's lanes.
        row = 32 * (warp & 3) + FRAGMENT_ROWS * ((warp >> 2) & 1)
        promoter = Promoter(spec, storage, accs, totals, row)

        if warp < LOAD_WARP:
            self.set_registers(0)
            store = make_store(spec, params.out, storage.store_buffers, warp, tma_out)
            self.store_tiles(scheduler, storage, promoter, store, warp)
        elif warp < EPILOGUE_PARAMS_WARP:
            self.set_registers(LOAD_WARP)
            if warp == LOAD_WARP:
                producer.load_tiles()
            elif warp > MMA_WARP:
                producer.load_scales()
            elif scheduler.cta_coord[0] == LEADER:
                with cute.arch.elect_one():
                    self.multiply_tiles(scheduler, storage, accs, weights, relay)
        elif warp < CONVERTING_WARP:
            self.set_registers(EPILOGUE_PARAMS_WARP)
            if warp == EPILOGUE_PARAMS_WARP:
                producer.load_epilogue_params()
            elif const_expr(spec.relays_scales):
                if warp == RELAY_WARP:
                    with cute.arch.elect_one():
                        self.relay_scales(scheduler, storage.scales.pipeline, relay)
        elif const_expr(spec.transforms or spec.promotes_apart):
            self.set_registers(CONVERTING_WARP)
            if const_expr(spec.transforms):
                transform_tiles(scheduler, storage, weights, warp - CONVERTING_WARP)
            else:
                promoter.promote_tiles(scheduler)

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

    def set_registers(self, first_warp: int) -> None:
        registers = self.spec.registers
        if registers and (own := registers[first_warp // 4]) != (
            mean := sum(registers) // len(registers)
        ):
            (
                cute.arch.setmaxregister_increase
                if own > mean
                else cute.arch.setmaxregister_decrease
            )(own)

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
        self, scheduler: TileScheduler, storage: SharedStorage, accs: TmemStages,
        weights: TmemStages, relay: Pipeline,
    ) -> None:  # fmt: skip
        spec, pipeline, scales = self.spec, storage.pipeline, storage.scales
        tile_k, promote_k = spec.tile[2], spec.promote_k
        stage = chunk = acc_stage = weight_stage = PipelineState.start()
        for tile_iter in cutlass.range(scheduler.num_tiles, unroll=1):
            work = scheduler.work_tile(tile_iter)
            if const_expr(not promote_k):
                accs.producer_acquire(acc_stage)
            for i in cutlass.range(work.k_tiles, unroll=1):
                k_tile = scales.k_tile(stage, chunk, i, work.origin)
                if const_expr(spec.relays_scales):
                    if k_tile.index_in_chunk == 0:
                        relay.consumer_wait(chunk)
                pipeline.consumer_wait(stage)
                if const_expr(spec.transforms):
                    weights.pipeline.consumer_wait(weight_stage)
                if const_expr(spec.gathers):  # `cp.async` wrote it through another proxy
                    cute.arch.fence_view_async_shared()
                tcgen05.fence_after_sync()
                mma = partial(self.mma, storage, accs.base, k_tile, weights.address(weight_stage))
                if const_expr(promote_k):
                    for k in cutlass.range_constexpr(0, tile_k, promote_k):
                        accs.producer_acquire(acc_stage)
                        mma(accs.address(acc_stage), range(k, k + promote_k), 0)
                        accs.commit_mmas(acc_stage)
                        acc_stage = accs.pipeline.advance(acc_stage)
                elif const_expr(spec.masked):
                    past = i - low_rank_k_tiles(spec, scheduler.params)
                    column = spec.tile[1] * Int32(past < 0)
                    mma(accs.address(acc_stage, 0, column), range(tile_k), Int32(past != 0) * i)
                else:
                    mma(accs.address(acc_stage), range(tile_k), i)
                tcgen05.commit(pipeline.empty_barrier(stage), spec.cluster_size)
                if const_expr(spec.transforms):
                    tcgen05.commit(weights.pipeline.empty_barrier(weight_stage), 1)
                    weight_stage = weights.pipeline.advance(weight_stage)
                if const_expr(spec.relays_scales):
                    if scales.ends_chunk(k_tile, i + 1 == work.k_tiles):
                        tcgen05.commit(scales.pipeline.empty_barrier(chunk), spec.cluster_size)
                        chunk = scales.pipeline.advance(chunk)
                stage = pipeline.advance(stage)
            if const_expr(not promote_k):
                accs.commit_mmas(acc_stage)
                acc_stage = accs.pipeline.advance(acc_stage)

    def mma(
        self, storage: SharedStorage, tmem: Int32, k_tile: KTile, weight: Int32, acc: Int32,
        ks: range, accumulate: Int,
    ) -> None:  # fmt: skip
        """Issues the MMAs over a range of one K tile."""
        spec, bits = self.spec, self.spec.mma_b.bits

        def descriptor(mode: int, k: int) -> Int64:
            tile = self.boxes[mode].tile
            stage = storage.stage_base(mode) + k_tile.stage.index * tile.bytes
            return tcgen05.operand_descriptor(tile, stage, k)

        for k in ks[:: 256 // bits]:
            a = weight + k * bits // 32 if spec.transforms else descriptor(0, k)
            scales = (
                self.copy_scales(storage.scales, tmem, k_tile, k) if spec.block_scaled_mma else None
            )
            tcgen05.mma(spec, acc, a, descriptor(1, k), accumulate if k == ks.start else 1, scales)

    def copy_scales(
        self, scales: BlockScales, tmem: Int32, k_tile: KTile, k: int
    ) -> tcgen05.TmemScales:
        """Copies a new word of scales into tensor memory, and says where the scales of `k` are.

        A copy runs before the MMAs that follow it. Each K tile reuses the previous one's columns,
        as NVIDIA's kernels do, because the tensor core takes both kinds of work in order.
        """
        spec = self.spec
        word, within = divmod(k, spec.scale_word_k)
        tmem += spec.first_scale_column + 4 * spec.scale_atoms * word
        for atom in range(spec.scale_atoms if within == 0 else 0):
            source = scales.atom_address(k_tile, word, atom)
            tcgen05.copy_scales(tmem + 4 * atom, source, spec.cluster_size)
        skipped = k_tile.first_rows[1] >> 5 if spec.tma_scales else 0  # a column has 32 rows
        return tcgen05.TmemScales(tmem, tmem + 4 + skipped, 4 * within // spec.scale_word_k)

    @cute.jit
    def store_tiles(
        self, scheduler: TileScheduler, storage: SharedStorage, promoter: Promoter,
        store: DirectStore, warp: Int32,
    ) -> None:  # fmt: skip
        spec, epilogue_params, row = self.spec, storage.epilogue_params, promoter.row
        accs, width = (
            promoter.totals if const_expr(spec.promote_k) else promoter.accs,
            spec.load_columns,
        )
        partial_stage = chunk = acc_stage = epilogue_stage = PipelineState.start()
        for tile_iter in cutlass.range(scheduler.num_tiles, unroll=1):
            work = scheduler.work_tile(tile_iter)
            if const_expr(spec.promote_k and not spec.promotes_apart):
                partial_stage, chunk = promoter.promote_tile(work, tile_iter, partial_stage, chunk)
            epilogue_params.consumer_wait(epilogue_stage)
            accs.consumer_wait(acc_stage)
            # Where the two accumulators overlap, their shared columns are read first.
            loads = spec.tile[1] // width
            first = (acc_stage.phase ^ 1) * (loads - 1) * spec.accs_overlap
            releases_after = 0 if const_expr(spec.accs_overlap) else loads - 1
            for i in cutlass.range(loads, unroll=1):
                column = (first + i) % loads * width
                acc = accs.load(acc_stage, row, column, width)
                if const_expr(spec.masked):
                    term = accs.load(acc_stage, row, spec.tile[1] + column, width)
                    apply_mask(term, load_mask(term, scheduler.params, work, (row, column)))
                    acc.store(acc.load() + term.load())
                if i == releases_after:
                    accs.consumer_release(acc_stage)
                apply_acc_scale(spec, acc)
                if storage.reducer.reduce(acc, work, warp, i, loads):
                    epilogue(acc, epilogue_params, epilogue_stage, store, work, (row, column))
            acc_stage = accs.pipeline.advance(acc_stage)
            epilogue_params.consumer_release(epilogue_stage)
            epilogue_stage = epilogue_params.pipeline.advance(epilogue_stage)

        store.tail()
