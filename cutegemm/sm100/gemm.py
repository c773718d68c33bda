"""The tcgen05 kernels as dispatch sees them. One piece of DSL code serves all three."""

from dataclasses import replace

from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.native import roofline
from cutegemm.native.grid import plan_grid
from cutegemm.native.kernel import CuteGemm
from cutegemm.native.sides import is_k_major, promotion, sides_of
from cutegemm.sm100.config import Config, Variant

DEPTH = 128  # in bytes

NARROW = [Config(n, DEPTH, swap=True) for n in (16, 32, 64)]
MEDIUM = [Config(64, DEPTH), Config(128, DEPTH), Config(128, DEPTH, pair=True)]
WIDEST = Config(256, DEPTH, pair=True)
TILES = {
    "wide": [*MEDIUM, Config(192, DEPTH, pair=True), WIDEST],
    "skinny": NARROW,
    "block_scaled": [*NARROW, *MEDIUM, WIDEST],
}
MAX_PROMOTED_COLUMNS = 128  # of sums in the epilogue warps' registers


class Sm100Gemm(CuteGemm):
    home = ("sm100", "sm103", "sm110")

    def mma_refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        if problem.a.dtype == "int8" and gpu.arch == "sm103":
            return "sm103 has no INT8 in tcgen05"
        return None

    def shapes(self, problem: GemmProblem, gpu: Gpu) -> list[Config]:
        def suits(config: Config) -> bool:
            if _promotion(problem):
                return config.columns <= MAX_PROMOTED_COLUMNS
            # An operand that is contiguous along its rows needs whole strips of 128 bytes.
            return config.columns != 192 or is_k_major(problem.b)

        depth = DEPTH * 8 // problem.a.bits
        return [replace(config, depth=depth) for config in TILES[self.role] if suits(config)]

    def spec(self, problem: GemmProblem, config: Config, gpu: Gpu) -> Variant:
        return Variant(
            replace(config, split_k=1), *sides_of(problem, config.swap), problem.out_dtype,
            problem.activation, _promotion(problem),
        )  # fmt: skip

    def price(self, problem: GemmProblem, config: Config, gpu: Gpu) -> float:
        spec, turns = self.spec(problem, config, gpu), plan_grid(problem, config, gpu).waves
        load = roofline.Load(turns, 1, spec.stage_bytes, spec.stage_bytes, True, turns * 1.0)
        return roofline.microseconds(problem, spec, config.split_k, load, gpu)


def _promotion(problem: GemmProblem) -> int:
    return promotion(problem, short_fp8_sums=False)


KERNELS = (
    Sm100Gemm("sm100.persistent", "wide"),
    Sm100Gemm("sm100.skinny", "skinny"),
    Sm100Gemm("sm100.block_scaled", "block_scaled"),
)
