"""4-bit weights times a few rows, straight from global memory. A CTA has 16 rows of the weight.

The order of K does not matter to a sum. So a lane takes 32 consecutive values of each operand, in
whole 16-byte loads, and feeds them to `mma.sync` in place of the values that it expects.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass.cute.arch import inline_ptx
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.dequant import Dequant, apply_acc_scale
from cutegemm.common.device.epilogue import EpilogueParams, epilogue
from cutegemm.common.device.launch import GemmKernel, GemmParams, GemmShape, GmemOperand
from cutegemm.common.device.layout import lane_coord
from cutegemm.common.device.mma_sync import mma_16bit
from cutegemm.common.device.pipeline import PipelineState
from cutegemm.common.device.ptx import div_mod
from cutegemm.common.device.scales import scale_offset
from cutegemm.common.device.scheduler import TileScheduler
from cutegemm.common.device.store import DirectStore
from cutegemm.common.host.spec import BlockScaleSpec, GemmSpec
from cutegemm.sm90.gemm.gemv import CHUNK, LANE_K


def entry(spec: GemmSpec) -> tuple[object, ...]:
    return Sm90GemvKernel(spec, warps=spec.tile[2] // CHUNK).compile_arguments()


class Sm90GemvKernel(GemmKernel):
    def launch(self, params: GemmParams, shape: GemmShape, stream: CUstream) -> None:
        self.kernel(params).launch(
            grid=(shape.ctas, 1, 1),
            block=(32 * self.warps, 1, 1),
            min_blocks_per_mp=self.spec.config.ctas_per_sm,
            preferred_smem_carveout=25,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, params: GemmParams) -> None:
        spec, warp, smem = self.spec, cute.arch.warp_idx(), SmemAllocator()
        partial_accs = ptx.allocate_bytes(smem, self.warps * 32 * 16)  # (warp, lane, value)
        epilogue_params = EpilogueParams.allocate(smem, spec)
        work = TileScheduler.make(spec, params, smem).work_tile(Int32(0))
        lane, state = Lane(spec, params, work.origin), PipelineState.start()
        acc = cute.make_rmem_tensor((4, 1), Float32)
        acc.fill(0.0)

        lane.prefetch_weights(warp * CHUNK)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        for k in cutlass.range(warp * CHUNK, params.k, spec.tile[2], unroll=1):
            lane.mma(acc, k)
        mine = partial_accs + 16 * cute.arch.thread_idx()[0]
        ptx.smem_tensor(mine, Float32, 4).store(acc[None, 0].load())
        if warp == self.warps - 1:  # it has the fewest chunks
            epilogue_params.load(state, work, params)
        cute.arch.sync_threads()

        if warp == 0:  # it adds up all warps' accumulators, in a fixed order
            total = acc[None, 0]
            for other in cutlass.range_constexpr(1, self.warps):
                total.store(
                    total.load() + ptx.smem_tensor(mine + other * 32 * 16, Float32, 4).load()
                )
            apply_acc_scale(spec, acc)
            epilogue(acc, epilogue_params, state, DirectStore(spec, params.out), work, (0, 0))


@dataclass(frozen=True)
class Lane:
    spec: GemmSpec
    params: GemmParams
    origin: tuple[Int32, Int32]  # the first row of the weight, and of the activations

    def prefetch_weights(self, chunk: Int32) -> None:
        """This CTA may start beside the previous kernel. L2 sees every write, so it is safe."""
        for weight, row in self._weight_rows():
            address = self._weight_address(weight, row, self._first_k(chunk)[0])
            inline_ptx("prefetch.global.L2 [{$r0}];", read_only_args=[address])

    def mma(self, acc: cute.Tensor, chunk: Int32) -> None:
        """Adds the products of the chunk that starts at this value of K."""
        x, (k, in_bounds) = self.params.operands[1], self._first_k(chunk)
        weights = [self._load_weights(*row, k, in_bounds) for row in self._weight_rows()]
        row = cutlass.min(self.origin[1] + lane_coord()[0], x.layout.rows - 1)
        address = x.data + 2 * (row * x.layout.pitch + Int64(k))
        total = [acc[i] for i in range(4)]
        for word in range(4):
            b = ptx.load_words(address + 16 * word, 16)
            for i in (0, 2):
                a = [self._dequant(*each, 4 * word + i + j) for j in (0, 1) for each in weights]
                total = mma_16bit(self.spec.mma_b.dtype, a, b[i : i + 2], total)
        for i in range(4):
            acc[i] = total[i]

    def _first_k(self, chunk: Int32) -> tuple[Int32, Boolean]:
        """Where this lane's values of a chunk start, and whether that is inside K."""
        k = chunk + LANE_K // 2 * lane_coord()[1]
        return cutlass.min(k, self.params.k - LANE_K), k < self.params.k

    def _weight_rows(self) -> list[tuple[GmemOperand, Int32]]:
        first, last = self.origin[0] + lane_coord()[0], self.params.operands[0].layout.rows - 1
        rows = [self.params.of_row(self.spec, 0, cutlass.min(first + x, last)) for x in (0, 8)]
        return [(params.operands[0], row) for params, row in rows]

    def _weight_address(self, weight: GmemOperand, row: Int32, k: Int32) -> Int64:
        return weight.data + row * weight.layout.pitch + Int64(k >> 1)

    def _load_weights(
        self, weight: GmemOperand, row: Int32, k: Int32, in_bounds: Boolean
    ) -> tuple[Sequence[Int32], Int32]:
        """The lane's packed values of one row, and their packed scales."""
        scale = cast(BlockScaleSpec, self.spec.mma_a.block_scale)
        columns = div_mod(k, scale.group)[0], div_mod(self.params.k, scale.group)[0]
        address = weight.scale + scale_offset(scale, weight.layout, row, *columns)
        scales = ptx.load_global(address, ptx.UINTS[LANE_K // scale.group])
        address = self._weight_address(weight, row, k)
        return ptx.load_words(address, 16, in_bounds, ".L1::no_allocate"), Int32(scales)

    def _dequant(self, words: Sequence[Int32], scales: Int32, byte: int) -> Int32:
        code = ptx.prmt(words[byte // 4], Int32(0), 0x4440 + byte % 4)
        group = cast(BlockScaleSpec, self.spec.mma_a.block_scale).group
        return Dequant.of(self.spec).scaled_values(code, scales, 2 * byte // group)
