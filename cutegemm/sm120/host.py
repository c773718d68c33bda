"""The GEMMs for compute capability 12 as dispatch sees them."""

from functools import partial

from cutegemm.common.host.cost import roofline_us
from cutegemm.common.host.gemm import MmaSyncGemm
from cutegemm.common.host.spec import MmaSyncConfig, MmaSyncSpec
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu

SMEM_KIB = 99

Config = MmaSyncConfig
swapped = partial(MmaSyncConfig, swap_ab=True)

# For each kind: the tiles without promotion, then those with it, which needs more registers.
SMALL = [Config(128, 64, 128, (2, 2)), Config(64, 64, 128, (2, 2))]
SKINNY = [swapped(64, 16, 256, (4, 1)), swapped(64, 32, 128, (4, 1))]
FEW_ROWS = [swapped(128, n, 128, (8, 1)) for n in (16, 32)]
TILES = {
    "wide": (
        [Config(128, 128, 128, (2, 2)), Config(128, 128, 64, (2, 2)), *SMALL],
        [Config(128, 128, 128, (4, 2)), Config(128, 64, 128, (4, 2)), SMALL[1]],
    ),
    "skinny": (SKINNY, SKINNY),
    "weight_only": (
        [*FEW_ROWS, *(swapped(128, n, 64, (4, 1)) for n in (64, 128))],
        [*FEW_ROWS, swapped(64, 64, 128, (4, 1))],
    ),
    "block_scaled": (
        [Config(128, 128, 64, (2, 2)), *SMALL, *(swapped(64, n, 128, (4, 1)) for n in (16, 32))],
        [],
    ),
}


class Sm120Gemm(MmaSyncGemm):
    module, native_on, also_runs_on = "cutegemm.sm120.kernel", ("sm120", "sm121"), ("sm90",)

    def mma_refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        if not self.is_native(gpu):
            return f"{gpu.arch} has no block-scaled MMA" if self.kind == "block_scaled" else None
        if self.kind == "weight_only" and problem.has_block_scaled_mma:
            return "the block-scaled MMA takes these operands as they are"
        return None

    def tiles(self, problem: GemmProblem, gpu: Gpu) -> list[MmaSyncConfig]:
        return TILES[self.kind][self._promote_k(problem, gpu) > 0]

    def smem_kib(self, gpu: Gpu) -> int:
        return SMEM_KIB

    def spec(self, problem: GemmProblem, config: MmaSyncConfig, gpu: Gpu) -> MmaSyncSpec:
        # On GeForce chips, plain FP8 MMA runs at half the rate of the block-scaled kind.
        return MmaSyncSpec.of(
            problem, config, self._promote_k(problem, gpu), fp16_acc=problem.has_fp16_acc,
            unit_scales=problem.has_fp8_a and self.is_native(gpu),
        )  # fmt: skip

    def launch_us(self, problem: GemmProblem, config: MmaSyncConfig, gpu: Gpu) -> float:
        spec, waves = self.spec(problem, config, gpu), self.grid(problem, config, gpu).waves
        return roofline_us(
            problem, spec, config.split_k, gpu, tiles_per_sm=waves,
            smem_read_bytes=spec.ldmatrix_bytes, reduction_us=1.0 * waves,
        )  # fmt: skip

    def _promote_k(self, problem: GemmProblem, gpu: Gpu) -> int:
        return problem.promote_k(fp8_acc_is_lossy=not self.is_native(gpu))


KERNELS = (
    Sm120Gemm("sm120.persistent", "wide"),
    Sm120Gemm("sm120.skinny", "skinny"),
    Sm120Gemm("sm120.block_scaled", "block_scaled"),
    Sm120Gemm("sm120.weight_only", "weight_only"),
)
