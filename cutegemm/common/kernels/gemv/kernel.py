"""The GEMV. A CTA has a few rows of the weight, and its warps take chunks of K in turn.

In `moe`, each pair of a token and an expert has CTAs of its own. In the second product, each token
can have them instead. Its warps then share out its experts too, and add up their results.
"""

from functools import reduce
from operator import add
from typing import cast

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.dequant import apply_acc_scale
from cutegemm.common.device.epilogue import EpilogueParams, epilogue, zero_row
from cutegemm.common.device.launch import GemmKernel, GemmParams, GemmShape
from cutegemm.common.device.layout import FRAGMENT_ROWS, lane_coord
from cutegemm.common.device.pipeline import PipelineState
from cutegemm.common.device.ptx import div_mod
from cutegemm.common.device.scheduler import TileScheduler, WorkTile
from cutegemm.common.device.split_k import WARP_BYTES
from cutegemm.common.device.store import DirectStore
from cutegemm.common.host.gemv import CHUNK
from cutegemm.common.host.spec import GemmSpec
from cutegemm.common.kernels.gemv.lane import Lane
from cutegemm.common.kernels.gemv.staged import StagedLane
from cutegemm.core.gemm import PairWeights
from cutegemm.formats.numeric import itemsize

PREFETCHING_SMS = 132


def entry(spec: GemmSpec) -> tuple[object, ...]:
    kernel = SummingGemvKernel if spec.pair_weights else GemvKernel
    return kernel(spec, warps=spec.tile[2] // CHUNK).compile_arguments()


class GemvKernel(GemmKernel):
    @property
    def is_staged(self) -> bool:
        """Whether a chunk has several sums, for which `staged.py` deals out the weight."""
        return 0 < self.spec.promote_k < CHUNK

    def launch(self, params: GemmParams, shape: GemmShape, stream: CUstream) -> None:
        self.kernel(params).launch(
            grid=(shape.ctas, 1, 1),
            block=(32 * self.warps, 1, 1),
            min_blocks_per_mp=self.spec.config.ctas_per_sm,
            preferred_smem_carveout=50 if self.is_staged and self.spec.tile[0] > 16 else 25,
            use_pdl=self.spec.has_pdl,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, params: GemmParams) -> None:
        spec, warp, smem = self.spec, cute.arch.warp_idx(), SmemAllocator()
        acc = cute.make_rmem_tensor((spec.tile[1] // 2, spec.tile[0] // FRAGMENT_ROWS), Float32)
        vectors = cute.make_tensor(acc.iterator, (4, cute.size(acc) // 4))
        pitch = self.warps * WARP_BYTES
        partial_accs = ptx.allocate_bytes(smem, vectors.shape[1] * pitch)  # [vector][warp][lane]
        epilogue_params = EpilogueParams.allocate(smem, spec)
        stage = self.allocate_stage(smem)
        acc.fill(0.0)
        if const_expr(spec.grouped):
            place = self.place(params)
            if const_expr(spec.has_pdl):
                self.prefetch(self.lane(params, self.pair_tile(params, *place, is_guess=True)))
                ptx.wait_for_previous_kernel()
            work = self.pair_tile(params, *place, is_guess=False)
            has_expert = params.expert_of(spec, work.origin[1]) >= 0
            if not has_expert and work.origin[0] == 0:
                zero_row(spec, params.out, Int64(work.origin[1]))
        else:
            work, has_expert = TileScheduler.make(spec, params, smem).work_tile(Int32(0)), True
        lane, state = self.lane(params, work, stage), PipelineState.start()
        k_end = params.k * Int32(has_expert) if const_expr(spec.grouped) else params.k
        waits = spec.has_pdl and not spec.grouped
        if const_expr(waits):
            self.prefetch(lane)
        # A late wait keeps the arithmetic on addresses ahead of it, where that costs nothing.
        # The smallest CTAs come in many waves, and most start too late to gain from that.
        waits_late = waits and self.warps > 4
        if const_expr(waits and not waits_late):
            ptx.wait_for_previous_kernel()
        lane.accumulate(acc, warp * CHUNK, k_end, spec.tile[2], waits_late)
        mine = partial_accs + 16 * cute.arch.thread_idx()[0]
        for i in cutlass.range_constexpr(vectors.shape[1]):
            ptx.smem_tensor(mine + i * pitch, Float32, 4).store(vectors[None, i].load())
        if warp == self.warps - 1:  # it has the fewest chunks
            epilogue_params.load(state, work, params)
        cute.arch.sync_threads()

        if (warp == 0) & has_expert:  # it adds up all warps' accumulators, in a fixed order
            for i in cutlass.range_constexpr(vectors.shape[1]):
                for other in cutlass.range_constexpr(1, self.warps):
                    part = ptx.smem_tensor(mine + i * pitch + other * WARP_BYTES, Float32, 4)
                    vectors[None, i].store(vectors[None, i].load() + part.load())
            apply_acc_scale(spec, acc)
            epilogue(acc, epilogue_params, state, DirectStore(spec, params.out), work, (0, 0))

    def allocate_stage(self, smem: SmemAllocator) -> Int32 | None:
        """Shared memory for this warp's chunk of the weight, if a chunk has several sums."""
        if not self.is_staged:
            return None
        size = self.spec.tile[0] * CHUNK // 2
        return ptx.allocate_bytes(smem, self.warps * size, 128) + size * cute.arch.warp_idx()

    def lane(self, params: GemmParams, work: WorkTile, stage: Int32 | None = None) -> Lane:
        spec = self.spec
        row = params.token_of(spec, work.origin[1]) if spec.grouped else work.origin[1]
        fields = spec, params.of_group(spec, work.group), (work.origin[0], row)
        return Lane(*fields) if stage is None else StagedLane(*fields, stage)

    def place(self, params: GemmParams) -> tuple[Int32, Int32]:
        """In `moe`: this CTA's row of the output, and its tile in that row."""
        tiles = ptx.ceil_div(params.operands[0].layout.rows, self.spec.tile[0])
        return div_mod(cute.arch.block_idx()[0], tiles)

    def starts_early(self) -> Boolean:
        """The first CTAs start beside the previous kernel, and so can prefetch into L2."""
        return cute.arch.block_idx()[0] < PREFETCHING_SMS * self.spec.config.ctas_per_sm

    def pair_tile(self, params: GemmParams, row: Int32, tile: Int32, is_guess: bool) -> WorkTile:
        """A guess reads the id before the previous kernel has ended, and so leaves it out of L1."""
        spec, zero, one = self.spec, Int32(0), Int32(1)
        if is_guess:
            address = params.extras.offsets + Int64(row * itemsize(str(spec.id_dtype)))
            found = cutlass.min(ptx.load_words(address, 4, hint=".cg")[0], params.groups - 1)
        else:
            found = params.expert_of(spec, row)
        origin, expert = (tile * spec.tile[0], row), cutlass.max(found, 0)
        return WorkTile(origin, expert, row + 1, zero, zero, zero, one, zero, (zero, zero))

    @cute.jit
    def prefetch(self, lane: "Lane") -> None:
        """L2 sees the previous kernel's writes, so this is safe."""
        spec, thread = self.spec, cute.arch.thread_idx()[0]
        if self.starts_early():
            if const_expr(self.warps < 16):
                lane.prefetch_chunk(cute.arch.warp_idx() * CHUNK)
            elif thread < spec.tile[0]:
                lane.prefetch_row(thread)


class SummingGemvKernel(GemvKernel):
    @cute.kernel
    def kernel(self, params: GemmParams) -> None:
        spec, warp, smem = self.spec, cute.arch.warp_idx(), SmemAllocator()
        weights, thread = cast(PairWeights, spec.pair_weights), cute.arch.thread_idx()[0]
        by_warp = ptx.smem_tensor(ptx.allocate_bytes(smem, 64 * self.warps), Float32, 1).iterator
        base = ptx.allocate_bytes(smem, self.warps * spec.epilogue_param_bytes)
        epilogue_params, state = EpilogueParams(spec, base), PipelineState(warp, Int32(0))
        token, tile = self.place(params)
        part, choice = div_mod(warp, weights.top_k)
        pair = token * weights.top_k + choice
        first, step = CHUNK * part, CHUNK * ptx.ceil_div(self.warps - choice, weights.top_k)
        if const_expr(spec.has_pdl):
            guess = self.lane(params, self.pair_tile(params, pair, tile, is_guess=True))
            for k in cutlass.range(first, params.k * Int32(self.starts_early()), step, unroll=1):
                guess.prefetch_chunk(k)
            ptx.wait_for_previous_kernel()
        work = self.pair_tile(params, pair, tile, is_guess=False)
        lane = self.lane(params, work, self.allocate_stage(smem))
        has_expert = params.expert_of(spec, pair) >= 0
        weight = ptx.load_global(params.extras.pair_weights, ptx.DTYPES[weights.dtype], pair)
        epilogue_params.load(state, work, params)
        acc = cute.make_rmem_tensor((4, 1), Float32)
        acc.fill(0.0)
        lane.accumulate(acc, first, params.k * Int32(has_expert), step)
        apply_acc_scale(spec, acc)
        cute.arch.sync_warp()
        sums, reader = (
            cute.make_tensor(by_warp, (16, self.warps)),
            epilogue_params.reader(state, 0, 0),
        )
        for i in cutlass.range_constexpr(0, 4, 2):  # every column of the MMA has the same token
            scale, bias = reader(i)
            value = acc[i, 0] * scale
            if const_expr(bias is not None):
                value += cutlass.select_(part == 0, bias, Float32(0.0))
            value = cutlass.select_(has_expert, value * Float32(weight), Float32(0.0))
            sums[lane_coord()[0] + 4 * i, warp] = value
        cute.arch.sync_threads()

        column = work.origin[0] + thread
        if (thread < FRAGMENT_ROWS) & (column < params.out.columns):
            total = reduce(add, [sums[thread, each] for each in range(self.warps)])
            size, (word,) = itemsize(spec.out_dtype), ptx.to_words([total] * 2, spec.out_dtype)[:1]
            address = params.out.address + size * (token * params.out.pitch + Int64(column))
            ptx.store_global(address, [word], None, size)
