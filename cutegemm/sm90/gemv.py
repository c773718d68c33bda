"""The kernel for 4-bit weights and a few rows, as dispatch sees it."""

from dataclasses import dataclass

from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Launch
from cutegemm.dsl.spec import Spec, describe
from cutegemm.formats.numeric import ceil_div
from cutegemm.jit.cache import load
from cutegemm.native import launch
from cutegemm.native.kernel import CuteGemm
from cutegemm.native.sides import is_k_major, promotion, sides_of

CHUNK = 128  # values of K that a warp loads at a time: 16 bytes a lane
LAUNCH, LATENCY, BYTES = 2.0, 0.9, 2.7e6  # µs, µs for each step, and bytes in a µs


@dataclass(frozen=True)
class Config:
    warps: int  # which take chunks of K in turn
    rows: int = 16
    columns: int = 8
    cluster: tuple[int, int] = (1, 1)
    swap: bool = True
    split_k: int = 1

    @property
    def depth(self) -> int:
        return self.warps * CHUNK

    @property
    def resident(self) -> int:
        """Many warps with one load each in flight beat fewer with more."""
        return 32 // self.warps

    def __str__(self) -> str:
        return describe(self, {})


class Gemv(CuteGemm):
    home, module = ("sm90",), "gemv_kernel"

    def mma_refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        a, scale = self.launched(problem).a, problem.b.scale
        if problem.b.bits != 4 or promotion(self.launched(problem)):
            return "it needs NVFP4 weights, or MXFP4 weights with BF16"
        if problem.m > 8 or problem.batch_invariant:
            return "it serves up to 8 rows, and so is not batch-invariant"
        if not (is_k_major(a) and scale and scale.aligned and scale.strides[1] == 1):
            return "it needs a and the scales contiguous along K"
        is_even = scale.group == 32 or scale.strides[0] % 2 == 0
        return None if problem.k % 32 == 0 and is_even else "it needs pairs of NVFP4 groups"

    def shapes(self, problem: GemmProblem, gpu: Gpu) -> list[Config]:
        is_one_wave = ceil_div(problem.n, 16) <= gpu.sms * Config(16).resident
        return [Config(8), Config(16)][: 1 + is_one_wave]

    def spec(self, problem: GemmProblem, config: Config, gpu: Gpu) -> Spec:
        return Spec(config, *sides_of(problem, True), problem.out_dtype, problem.activation, 0)

    def can_split(self, problem: GemmProblem, config: Config, gpu: Gpu) -> bool:
        return False

    def price(self, problem: GemmProblem, config: Config, gpu: Gpu) -> float:
        waves = max(problem.n / (config.rows * gpu.sms * config.resident), 1)
        waiting = LATENCY * waves * ceil_div(problem.k, config.depth)
        reading = problem.n * problem.k * (0.5 + 1 / problem.b.group) / BYTES
        return float(LAUNCH + (waiting**4 + reading**4) ** 0.25)

    def bind_gemm(self, problem: GemmProblem, config: Config, gpu: Gpu) -> Launch:
        ctas = ceil_div(problem.n, config.rows) * ceil_div(problem.m, config.columns)
        return launch.bind(load(self.build(problem, config, gpu)), problem, ctas, 1, 1)


KERNEL = Gemv("sm90.gemv", "weight_only")
