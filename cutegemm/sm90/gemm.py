"""The Hopper kernels as dispatch sees them. One piece of DSL code serves all three."""

from math import inf

from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.native.kernel import CuteGemm
from cutegemm.sm90 import cost, tiles
from cutegemm.sm90.config import Config, Variant
from cutegemm.sm90.variants import variant_of


class Sm90Gemm(CuteGemm):
    home = ("sm90",)

    def shapes(self, problem: GemmProblem, gpu: Gpu) -> list[Config]:
        return tiles.shapes(problem, swap=self.role != "wide")

    def spec(self, problem: GemmProblem, config: Config, gpu: Gpu) -> Variant:
        return variant_of(problem, config)

    def price(self, problem: GemmProblem, config: Config, gpu: Gpu) -> float:
        worthwhile = tiles.is_worth_a_build(problem, config)
        return cost.estimate(problem, config, gpu) if worthwhile else inf


KERNELS = (
    Sm90Gemm("sm90.persistent", "wide"),
    Sm90Gemm("sm90.skinny", "skinny"),
    Sm90Gemm("sm90.weight_only", "weight_only"),
)
