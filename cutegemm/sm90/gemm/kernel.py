"""The Hopper GEMM: a persistent kernel in which each warp has one role.

    warp 0       load_tiles             TMA loads of both operands into the pipeline's stages
    warp 1       load_epilogue_params   row scales and bias
    warps 2, 3   load_scales            block scales, and gathered rows
    from warp 4  consume_tiles          wgmma, then the epilogue
    eight more   quantize_tiles         only where the kernel quantises a few rows of `a` itself

With `swap_ab`, `b` is the MMA's A operand and the tile is stored transposed. M then runs along
wgmma's narrow side, and a quantised weight can be dequantised in registers. The width
of such a tile may be a run-time argument, so that one build fits many values of M.

The same code serves grouped GEMMs, whose tiles the scheduler finds, and LoRA, whose low-rank term
the producer loads as the first K tiles.
"""

from typing import cast

import cutlass
from cutlass import Int32, const_expr, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from cutegemm.common.device.epilogue import epilogue, zero_spare_rows
from cutegemm.common.device.launch import GemmParams
from cutegemm.common.device.layout import FRAGMENT_ROWS, SmemTile, acc_dtype
from cutegemm.common.device.pipeline import PipelineState, pass_turn, take_turn
from cutegemm.common.device.producer import (
    Producer,
    SharedStorage,
    TensorMap,
    TmaBox,
    map_addresses,
)
from cutegemm.common.device.scheduler import TileScheduler
from cutegemm.common.device.store import DirectStore, make_store
from cutegemm.common.device.tma_kernel import TmaGemmKernel
from cutegemm.common.device.weights import RowExponents
from cutegemm.common.host.spec import QUANTIZER_WARPS
from cutegemm.sm90.gemm.config import Sm90GemmSpec
from cutegemm.sm90.gemm.mainloop import Mainloop
from cutegemm.sm90.gemm.quantizer import InputQuantizer
from cutegemm.sm90.gemm.tail import Tail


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

        stage = chunk = epilogue_stage = PipelineState.start()
        first, stride = (warpgroup_index, 2) if const_expr(pingpong) else (0, 1)
        if const_expr(pingpong):  # the second warpgroup starts after the first one's tile
            stage = pipeline.advance_by(stage, first * scheduler.work_tile(Int32(0)).k_tiles)
            epilogue_stage = epilogue_params.pipeline.advance_by(epilogue_stage, first)

        for tile_iter in cutlass.range(first, scheduler.num_tiles, stride, unroll=1):
            work = scheduler.work_tile(tile_iter)
            registers, acc, tail = self.accumulators(storage, warp - 4)
            mainloop = Mainloop(spec, params, storage, block, row, exponents, tail, spec.tile[1])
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

            is_owner = storage.reducer.reduce(registers, work, warp - 4)
            epilogue_params.consumer_wait(epilogue_stage)
            if is_owner:
                epilogue(acc, epilogue_params, epilogue_stage, store, work, (row, 0), 64)
                if const_expr(tail is not None):
                    cast(Tail, tail).store(epilogue_stage, params.out, work)
            epilogue_params.consumer_release(epilogue_stage)
            epilogue_stage = epilogue_params.pipeline.advance_by(epilogue_stage, stride)
            if const_expr(pingpong):  # the next tile is the other warpgroup's
                stage = pipeline.advance_by(stage, scheduler.work_tile(tile_iter + 1).k_tiles)

        store.tail()

    def accumulators(
        self, storage: SharedStorage, warp: Int32
    ) -> tuple[cute.Tensor, cute.Tensor, Tail | None]:
        """All of a thread's, those of its fragments as (value, fragment), and any tail's."""
        spec, (tile_m, tile_n, _) = self.spec, self.spec.tile
        registers = cute.make_rmem_tensor(tile_m * tile_n // (32 * spec.acc_warps), acc_dtype(spec))
        acc = cute.make_tensor(registers.iterator, (tile_n // 2, spec.fragments))
        if not (rows := spec.config.tail_rows):
            return registers, acc, None
        rest = cute.make_tensor(
            registers.iterator + cute.size(acc), (rows // 2, spec.tail.fragments)
        )
        return registers, acc, Tail(spec, storage, rest, warp)
