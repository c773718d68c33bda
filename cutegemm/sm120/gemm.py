"""The kernels for capability 12 as dispatch sees them."""

from dataclasses import replace
from functools import partial

from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.dsl.warp_spec import WarpConfig, WarpSpec
from cutegemm.native import roofline
from cutegemm.native.grid import plan_grid
from cutegemm.native.sides import has_half_sums, is_micro, promotion, sides_of
from cutegemm.native.warp_kernel import WarpGemm, read_bytes

SHARED_KIB = 99

swapped = partial(WarpConfig, swap=True)

# For each role: the tiles without promotion, then those with it, which needs more registers.
SMALL = [WarpConfig(128, 64, 128, (2, 2)), WarpConfig(64, 64, 128, (2, 2))]
SKINNY = [swapped(64, 16, 256, (4, 1)), swapped(64, 32, 128, (4, 1))]
FEW_ROWS = [swapped(128, n, 128, (8, 1)) for n in (16, 32)]
TILES = {
    "wide": (
        [WarpConfig(128, 128, 128, (2, 2)), WarpConfig(128, 128, 64, (2, 2)), *SMALL],
        [WarpConfig(128, 128, 128, (4, 2)), WarpConfig(128, 64, 128, (4, 2)), SMALL[1]],
    ),
    "skinny": (SKINNY, SKINNY),
    "weight_only": (
        [*FEW_ROWS, *(swapped(128, n, 64, (4, 1)) for n in (64, 128))],
        [*FEW_ROWS, swapped(64, 64, 128, (4, 1))],
    ),
    "block_scaled": (
        [
            WarpConfig(128, 128, 64, (2, 2)),
            *SMALL,
            *(swapped(64, n, 128, (4, 1)) for n in (16, 32)),
        ],
        [],
    ),
}


class Sm120Gemm(WarpGemm):
    home = ("sm120", "sm121")
    guest_on = ("sm90",)

    def mma_refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        if self.is_guest(gpu):
            return f"{gpu.arch} has no block-scaled MMA" if self.role == "block_scaled" else None
        if self.role == "weight_only" and is_micro(problem.a) and problem.a.bits == problem.b.bits:
            return "the block-scaled MMA takes these operands as they are"
        return None

    def tiles(self, problem: GemmProblem, gpu: Gpu) -> list[WarpConfig]:
        return TILES[self.role][self._promotion(problem, gpu) > 0]

    def shared_kib(self, gpu: Gpu) -> int:
        return SHARED_KIB

    def spec(self, problem: GemmProblem, config: WarpConfig, gpu: Gpu) -> WarpSpec:
        # On GeForce chips, plain FP8 MMA runs at half the rate of the block-scaled kind.
        plain_fp8 = "float8" in problem.a.dtype and self.role != "block_scaled"
        return WarpSpec(
            replace(config, split_k=1), *sides_of(problem, config.swap), problem.out_dtype,
            problem.activation, self._promotion(problem, gpu), has_half_sums(problem),
            unit_scales=plain_fp8 and not self.is_guest(gpu),
        )  # fmt: skip

    def price(self, problem: GemmProblem, config: WarpConfig, gpu: Gpu) -> float:
        spec, turns = self.spec(problem, config, gpu), plan_grid(problem, config, gpu).waves
        load = roofline.Load(turns, 1, read_bytes(spec), spec.stage_bytes, False, turns * 1.0)
        return roofline.microseconds(problem, spec, config.split_k, load, gpu)

    def _promotion(self, problem: GemmProblem, gpu: Gpu) -> int:
        return promotion(problem, short_fp8_sums=self.is_guest(gpu))


KERNELS = (
    Sm120Gemm("sm120.persistent", "wide"),
    Sm120Gemm("sm120.skinny", "skinny"),
    Sm120Gemm("sm120.block_scaled", "block_scaled"),
    Sm120Gemm("sm120.weight_only", "weight_only"),
)
