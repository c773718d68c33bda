"""The Hopper GEMM: a persistent kernel in which each warp has one role.

    warp 0       load_tiles             TMA loads of both operands into the pipeline's stages
    warp 1       load_epilogue_params   row scales and bias
    warps 2, 3   load_scales            block scales, and gathered rows
    from warp 4  consume_tiles          wgmma, then the epilogue
    eight more   quantize_tiles         only where the kernel quantises a few rows of `a` itself

With `swap_ab`, `b` is the MMA's A operand and the tile is stored transposed. M then runs along
wgmma's narrow side, and a quantised weight can be dequantised in registers.

The same code serves grouped GEMMs, whose tiles the scheduler finds, and LoRA, whose low-rank term
the producer loads as the first K tiles.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

import cutlass
from cutlass import Boolean, Float32, Int32, TFloat32, const_expr, cute
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup
from cutlass.memory import SmemAllocator
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from cutegemm.common.device import ptx
from cutegemm.common.device.dequant import apply_acc_scale
from cutegemm.common.device.dropout import apply_mask, load_mask
from cutegemm.common.device.epilogue import epilogue, zero_spare_rows
from cutegemm.common.device.launch import GemmParams
from cutegemm.common.device.layout import (
    FRAGMENT_ROWS,
    SmemTile,
    acc_dtype,
    keep_k_span,
)
from cutegemm.common.device.pipeline import PINGPONG_BARRIER, PipelineState, pass_turn, take_turn
from cutegemm.common.device.producer import (
    Producer,
    SharedStorage,
    TensorMap,
    TmaBox,
    map_addresses,
)
from cutegemm.common.device.ptx import Bool
from cutegemm.common.device.scales import KTile
from cutegemm.common.device.scheduler import TileScheduler, WorkTile, low_rank_k_tiles
from cutegemm.common.device.store import DirectStore, make_store
from cutegemm.common.device.tma_kernel import TmaGemmKernel
from cutegemm.common.device.weights import RowExponents, WeightReader, weight_reader
from cutegemm.common.host.spec import QUANTIZER_WARPS, OperandSpec
from cutegemm.sm90.gemm.config import Sm90GemmSpec
from cutegemm.sm90.gemm.quantizer import InputQuantizer

RAGGED_BARRIER = PINGPONG_BARRIER + 2


def entry(spec: Sm90GemmSpec) -> tuple[object, ...]:
    return Sm90GemmKernel(spec).compile_arguments()


class Sm90GemmKernel(TmaGemmKernel):
    spec: Sm90GemmSpec

    def __init__(self, spec: Sm90GemmSpec) -> None:
        quantizers = QUANTIZER_WARPS if spec.mma_b.input_dtype else 0
        super().__init__(spec, warps=4 + spec.consumer_warps + quantizers)
        self.boxes = [TmaBox(SmemTile.of(spec, i), spec.config.cluster[1 - i]) for i in range(2)]

    @cute.kernel
    def kernel(
        self, maps_a: list[TensorMap], maps_b: list[TensorMap], tma_out: cpasync.TmaInfo,
        _scale_maps: list[TensorMap], params: GemmParams,
    ) -> None:  # fmt: skip
        spec, warp, smem = self.spec, cute.arch.warp_idx(), SmemAllocator()
        storage = SharedStorage.allocate(smem, spec, params.extras.workspace, self.boxes)
        scheduler = TileScheduler.make(spec, params, smem)
        maps = map_addresses(maps_a), map_addresses(maps_b)
        producer = Producer(spec, params, scheduler, storage, self.boxes, maps)
        quantizer, quantizes = InputQuantizer(spec, params, storage), bool(spec.mma_b.input_dtype)
        if const_expr(spec.grouped and not spec.masked_rows):
            zero_spare_rows(spec, scheduler)

        if warp == 0:
            producer.prefetch_tensor_maps()
            if const_expr(tma_out is not None):
                cpasync.prefetch_descriptor(tma_out.atom)
        if warp == 1:
            with cute.arch.elect_one():
                producers = 1 + quantizer.passes if const_expr(quantizes) else 1
                storage.init_barriers(producers, spec.acc_warps * spec.cluster_size, spec.acc_warps)
                cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        if const_expr(spec.cluster_size > 1):  # the other CTAs arrive on these barriers too
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()

        if warp < 4:
            if const_expr(spec.config.consumers > 1):
                cute.arch.setmaxregister_decrease(spec.producer_registers)
            if warp == 0:
                producer.load_tiles(spec.prefetches_weights)
            elif warp == 1:
                producer.load_epilogue_params()
            else:
                producer.load_scales()
        elif not quantizes or warp < 4 + spec.consumer_warps:
            if const_expr(spec.config.consumers > 1):
                cute.arch.setmaxregister_increase(spec.consumer_registers)
            store = make_store(spec, params.out, storage.store_buffers, warp - 4, tma_out)
            self.consume_tiles(params, scheduler, storage, store, warp)
        elif const_expr(quantizes):
            quantizer.quantize_tiles(scheduler, warp - 4 - spec.consumer_warps)

    @cute.jit
    def consume_tiles(
        self, params: GemmParams, scheduler: TileScheduler, storage: SharedStorage,
        store: DirectStore, warp: Int32,
    ) -> None:  # fmt: skip
        spec, pingpong, warpgroup_index = self.spec, self.spec.config.pingpong, (warp >> 2) - 1
        pipeline, epilogue_params = storage.pipeline, storage.epilogue_params
        block = Int32(0) if const_expr(pingpong) else warpgroup_index * spec.fragments
        row = 64 * block + FRAGMENT_ROWS * (warp & 3)
        exponents = RowExponents(storage.scales, row, cute.make_rmem_tensor(2, Int32))
        mainloop = Mainloop(spec, params, storage, block, row, exponents)

        stage = chunk = epilogue_stage = PipelineState.start()
        first, stride = (warpgroup_index, 2) if const_expr(pingpong) else (0, 1)
        if const_expr(pingpong):  # the second warpgroup starts after the first one's tile
            stage = pipeline.advance_by(stage, first * scheduler.work_tile(Int32(0)).k_tiles)
            epilogue_stage = epilogue_params.pipeline.advance_by(epilogue_stage, first)

        for tile_iter in cutlass.range(first, scheduler.num_tiles, stride, unroll=1):
            work = scheduler.work_tile(tile_iter)
            acc = cute.make_rmem_tensor((spec.tile[1] // 2, spec.fragments), acc_dtype(spec))
            k_tiles = work.k_tiles
            if const_expr(spec.config.skips_rows):
                # Rows past M would only burn power, which is what limits the clock. They get no K
                # tiles, because with a branch around the loop ptxas would wait for every wgmma.
                has_rows = work.origin[0] + 64 * block < work.m_end
                k_tiles = cutlass.select_(has_rows, k_tiles, Int32(0))

            if const_expr(pingpong):
                # The warpgroups take turns on the tensor cores, so each hides the other's epilogue.
                take_turn(first, tile_iter > 0)
            stage, chunk = mainloop.run(acc, work, k_tiles, stage, chunk)
            if const_expr(pingpong):
                pass_turn(first, tile_iter + 1 < scheduler.num_tiles)
            mainloop.finish(acc, k_tiles, stage)
            if const_expr(spec.config.skips_rows):
                stage, chunk = mainloop.skip(work.k_tiles - k_tiles, stage, chunk)

            is_owner = storage.reducer.reduce(acc, work, warp - 4)
            epilogue_params.consumer_wait(epilogue_stage)
            if is_owner:
                epilogue(acc, epilogue_params, epilogue_stage, store, work, (row, 0), 64)
            epilogue_params.consumer_release(epilogue_stage)
            epilogue_stage = epilogue_params.pipeline.advance_by(epilogue_stage, stride)
            if const_expr(pingpong):  # the next tile is the other warpgroup's
                stage = pipeline.advance_by(stage, scheduler.work_tile(tile_iter + 1).k_tiles)

        store.tail()


class Tf32MmaOp(warpgroup.MmaF16BF16Op):
    """The DSL's compiler has this wgmma, but its Python classes lack it."""

    def __init__(self, mma_n: int) -> None:
        dtypes, source = (TFloat32, TFloat32, Float32), warpgroup.OperandSource.SMEM
        majors = OperandMajorMode.K, OperandMajorMode.K
        warpgroup.mma.MmaOp.__init__(self, *dtypes, (64, mma_n, 8), source, *majors)


@dataclass(frozen=True)
class Mainloop:
    """How a consumer warpgroup multiplies one tile. `acc` has the shape (value, fragment)."""

    spec: Sm90GemmSpec
    params: GemmParams
    storage: SharedStorage
    block: Int32  # this warpgroup's first block of 64 rows in the tile
    row: Int32  # this warp's first row in the tile
    exponents: RowExponents

    @cute.jit
    def run(
        self, acc: cute.Tensor, work: WorkTile, k_tiles: Int32, stage: PipelineState,
        chunk: PipelineState,
    ) -> tuple[PipelineState, PipelineState]:  # fmt: skip
        """Issues a tile's wgmmas, and returns the next states. `acc` is ready after `finish`."""
        spec = self.spec
        pipeline = self.storage.pipeline
        scale_pipeline = self.storage.scales.pipeline
        # One set of registers serves every promotion. Given a set for each, ptxas spills.
        partial_acc = cute.make_rmem_tensor(spec.mma_n // 2, Float32)
        if const_expr(spec.promote_k):
            acc.fill(0.0)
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
                stage = self.loop(acc, partial_acc, work, stage, chunk, first, count)
                scale_pipeline.consumer_release(chunk)
                chunk = scale_pipeline.advance(chunk)
        elif const_expr(spec.masked):
            # The low-rank term comes first, so the mask applies while `acc` holds nothing else.
            count = cutlass.min(low_rank_k_tiles(spec, self.params), k_tiles)
            mask = load_mask(acc, self.params, work, (self.row, 0), 64)
            stage = self.loop(acc, partial_acc, work, stage, chunk, Int32(0), count)
            self.finish(acc, count, stage)
            apply_mask(acc, mask)
            stage = self.loop(acc, partial_acc, work, stage, chunk, count, k_tiles - count)
        else:
            stage = self.loop(acc, partial_acc, work, stage, chunk, Int32(0), k_tiles)
        return stage, chunk

    @cute.jit
    def loop(
        self, acc: cute.Tensor, partial_acc: cute.Tensor, work: WorkTile, stage: PipelineState,
        chunk: PipelineState, first: Int32, count: Int32,
    ) -> PipelineState:  # fmt: skip
        """The main loop, over `count` K tiles from `first` on, in its two forms."""
        spec, pipeline = self.spec, self.storage.pipeline
        previous = pipeline.previous(stage)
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
        return cache(weight_reader(stages, scales, k_tile, self.row, exponents))

    def mma_and_promote(
        self, acc: cute.Tensor, partial_acc: cute.Tensor, k_tile: KTile, has_next: Boolean
    ) -> None:
        """Adds one K tile's products to `acc` in FP32, times their block scales.

        Hopper's FP8 accumulators keep only about 14 bits. While this warpgroup adds a partial
        accumulator, the other one's wgmma runs. That leaves no time for anything else, so this
        warpgroup reads its scales, and waits for its next stage, while its own wgmma runs.
        """
        spec, (_, tile_n, tile_k), scales = self.spec, self.spec.tile, self.storage.scales
        count = spec.mma_n // 2
        groups = product(range(0, tile_k, spec.promote_k), range(spec.fragments))
        readers = {(k, f): scales.reader(k_tile, k, self.row + 64 * f) for k, f in groups}
        weights = self.weights(k_tile)
        rounds = list(product(readers, range(tile_n // spec.mma_n)))
        for number, ((k, fragment), half) in enumerate(rounds, 1):
            scale, is_last = readers[k, fragment], number == len(rounds)
            ks = range(k, k + spec.promote_k)
            self.wgmma({fragment: partial_acc}, half, ks, k_tile, False, weights)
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

    @cute.jit
    def wait_for_next(self, stage: PipelineState, has_next: Boolean) -> None:
        if has_next:
            self.storage.pipeline.consumer_wait(self.storage.pipeline.advance(stage))

    def wgmma(
        self, targets: dict[int, cute.Tensor], half: int, ks: range, k_tile: KTile,
        accumulate: Bool, weights: WeightReader | None,
    ) -> None:  # fmt: skip
        """Issues one group of wgmmas over a range of K, for each fragment into its target.

        `half` says which `mma_n` columns of the tile they cover.
        """
        spec, mma, stage = self.spec, self.tiled_mma(), k_tile.stage.index
        smem_a, smem_b = self.storage.stages
        thread, mma_k = mma.get_slice(0), 256 // spec.mma_b.bits
        b = mma.make_fragment_B(thread.partition_B(smem_b))  # (mma, half, k, stage)
        steps = [(k, fragment) for k in ks[::mma_k] for fragment in targets]
        if weights:
            a = [self.as_fragment(mma, weights(k, 64 * fragment)) for k, fragment in steps]
        else:
            blocks = mma.make_fragment_A(thread.partition_A(smem_a))  # (mma, block, k, stage)
            a = [blocks[None, self.block + fragment, k // mma_k, stage] for k, fragment in steps]
        layout = cute.make_layout(mma.partition_shape_C((64, spec.mma_n)))
        if spec.gathers and not (half or ks.start):  # `cp.async` wrote it through another proxy
            cute.arch.fence_view_async_shared()
        warpgroup.fence()  # orders earlier register accesses before the wgmmas
        for (k, fragment), operand_a in zip(steps, a, strict=True):
            target = cute.make_tensor(targets[fragment].iterator, layout)
            operands = operand_a, b[None, half, k // mma_k, stage]
            mma.set(warpgroup.Field.ACCUMULATE, accumulate if k == ks.start else True)
            cute.gemm(mma, target, *(cute.append_ones(x, up_to_rank=3) for x in operands), target)
        warpgroup.commit_group()

    def tiled_mma(self) -> cute.TiledMma:
        spec, source = self.spec, warpgroup.OperandSource.SMEM
        a, b = spec.operands
        if spec.dequantizes:  # registers hold the dequantised weight, and are always K-major
            a, source = OperandSpec(spec.mma_a_dtype), warpgroup.OperandSource.RMEM
        if b.dtype == "float32":
            return cute.make_tiled_mma(Tf32MmaOp(spec.mma_n))
        dtypes = ptx.DTYPES[a.dtype], ptx.DTYPES[b.dtype]
        majors = [OperandMajorMode.K if x.k_major else OperandMajorMode.MN for x in (a, b)]
        return make_trivial_tiled_mma(
            *dtypes, *majors, acc_dtype(spec), (1, 1, 1), (64, spec.mma_n), source
        )

    def as_fragment(self, mma: cute.TiledMma, words: Sequence[Int32]) -> cute.Tensor:
        shape = mma.partition_shape_A((64, 256 // self.spec.mma_b.bits))
        a = cute.make_rmem_tensor(shape, ptx.DTYPES[self.spec.mma_a_dtype])
        registers = cute.recast_tensor(a, Int32)
        for i, word in enumerate(words):
            registers[i] = word
        return a[None, 0, 0]
