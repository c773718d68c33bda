"""4-bit weights times a few rows, straight from global memory. A CTA has 16 rows of the weight.

The order of K does not matter to a sum. So a lane takes 32 consecutive values of each operand, in
whole 16-byte loads, and feeds them to `mma.sync` in place of the values that it expects.
Where the accumulators take the scales, an MMA must stay inside one group, so a lane instead takes
a quarter of each group.
"""

from dataclasses import dataclass
from typing import NamedTuple, cast

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint8, cute
from cutlass.cute.arch import inline_ptx
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.dequant import Dequant, apply_acc_scale
from cutegemm.common.device.epilogue import EpilogueParams, epilogue
from cutegemm.common.device.launch import GemmKernel, GemmParams, GemmShape, GmemOperand
from cutegemm.common.device.layout import lane_coord
from cutegemm.common.device.mma_sync import mma_16bit
from cutegemm.common.device.pipeline import PipelineState
from cutegemm.common.device.ptx import Bool, div_mod
from cutegemm.common.device.scales import load_float_scale, scale_offset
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


class Run(NamedTuple):
    """A lane's consecutive values in one row of the weight."""

    words: list[Int32]
    packed_scales: Int32 | None = None  # if they are multiplied into the values
    scale: Float32 | None = None  # if it is applied to the accumulators
    zero_point: Int32 | None = None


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

    @property
    def run_k(self) -> int:
        return (self.spec.promote_k or CHUNK) // 4

    def mma(self, acc: cute.Tensor, chunk: Int32) -> None:
        """Adds the products of the chunk that starts at this value of K."""
        x, total, promotes = (
            self.params.operands[1],
            [acc[i] for i in range(4)],
            self.spec.promote_k,
        )
        starts = [self._first_k(chunk + start) for start in range(0, CHUNK, 4 * self.run_k)]
        groups = [[self._load_run(*row, *start) for row in self._weight_rows()] for start in starts]
        row = cutlass.min(self.origin[1] + lane_coord()[0], x.layout.rows - 1)
        for (k, in_bounds), runs in zip(starts, groups, strict=True):
            address = x.data + 2 * (row * x.layout.pitch + Int64(k))
            partial_acc = [Float32(0.0)] * 4 if promotes else total
            for word in range(self.run_k // 8):
                b = ptx.load_words(address + 16 * word, 16, in_bounds)  # 0 x inf would be NaN
                for i in (0, 2):
                    a = [self._dequant(run, 4 * word + i + j) for j in (0, 1) for run in runs]
                    partial_acc = mma_16bit(self.spec.mma_b.dtype, a, b[i : i + 2], partial_acc)
            for i, value in enumerate(partial_acc):
                total[i] = total[i] + value * runs[i // 2].scale if promotes else value
        for i in range(4):
            acc[i] = total[i]

    def _first_k(self, start: Int32) -> tuple[Int32, Bool | None]:
        """Where this lane's run starts, among four from `start`, and whether that is inside K."""
        k = start + self.run_k // 2 * lane_coord()[1]
        if self.spec.promote_k:  # K is then made of whole chunks
            return k, None
        return cutlass.min(k, self.params.k - self.run_k), k < self.params.k

    def _weight_rows(self) -> list[tuple[GmemOperand, Int32]]:
        first, last = self.origin[0] + lane_coord()[0], self.params.operands[0].layout.rows - 1
        rows = [self.params.of_row(self.spec, 0, cutlass.min(first + x, last)) for x in (0, 8)]
        return [(params.operands[0], row) for params, row in rows]

    def _weight_address(self, weight: GmemOperand, row: Int32, k: Int32) -> Int64:
        return weight.data + row * weight.layout.pitch + Int64(k >> 1)

    def _load_run(self, weight: GmemOperand, row: Int32, k: Int32, in_bounds: Bool | None) -> Run:
        operand, address = self.spec.mma_a, self._weight_address(weight, row, k)
        hint = ".L1::no_allocate" * (self.run_k > 8)  # shorter runs share their sectors
        run = Run(list(ptx.load_words(address, self.run_k // 2, in_bounds, hint)))
        if (scale := operand.block_scale) is None:
            return run
        columns = div_mod(k, scale.group)[0], div_mod(self.params.k, scale.group)[0]
        offset = scale_offset(scale, weight.layout, row, *columns)
        if not self.spec.promote_k:
            scales = ptx.load_global(weight.scale + offset, ptx.UINTS[LANE_K // scale.group])
            return run._replace(packed_scales=Int32(scales))
        if operand.zero_point:
            run = run._replace(zero_point=Int32(ptx.load_global(weight.aux, Uint8, offset)) & 0xFF)
        return run._replace(scale=load_float_scale(scale.dtype, weight.scale, offset))

    def _dequant(self, run: Run, byte: int) -> Int32:
        code = ptx.prmt(run.words[byte // 4], Int32(0), 0x4440 + byte % 4)
        if run.packed_scales is None:
            return Dequant.of(self.spec).values(code, run.zero_point)
        group = cast(BlockScaleSpec, self.spec.mma_a.block_scale).group
        return Dequant.of(self.spec).scaled_values(code, run.packed_scales, 2 * byte // group)
