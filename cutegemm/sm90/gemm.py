"""The Hopper kernels as dispatch sees them. One piece of DSL code serves all three."""

from dataclasses import dataclass, replace

from cutegemm.dispatch.gpu import Gpu
from cutegemm.dispatch.kernel import Kernel, Launch
from cutegemm.dispatch.problem import BITS, Operand, Problem
from cutegemm.formats.names import ceil_div
from cutegemm.jit.build import Build
from cutegemm.sm90 import cost, launch, tiles, widen
from cutegemm.sm90.config import Config
from cutegemm.sm90.grid import plan_grid
from cutegemm.sm90.variants import is_k_major, pitch, variants_of

MAX_CLUSTER = 8
MAX_SPLIT_WAVES = 7  # split K fills idle SMs, so more splits allow fewer waves
MAX_SIZE = 2**31 - 1024  # coordinates are 32-bit, and tiles reach past the edge


@dataclass(frozen=True)
class Sm90Gemm(Kernel):
    name: str
    swap: bool
    weight_only: bool

    def refusal(self, problem: Problem, gpu: Gpu) -> str | None:
        if gpu.arch != "sm90":
            return f"it needs an sm90 GPU, not {gpu.arch}"
        if problem.a.bits == 32 or "fnuz" in problem.a.dtype + problem.b.dtype:
            return f"it has no MMA for {problem.a.dtype} x {problem.b.dtype}"
        sizes = problem.m, problem.n, problem.k
        if min(sizes) == 0 or max(sizes) > MAX_SIZE:
            return "M, N and K must each be above 0 and below 2^31"
        if self.weight_only != (problem.b.bits < widen.remainder(problem).a.bits):
            return "it needs a quantised b to widen" if self.weight_only else "b must be widened"
        return (
            _operand_refusal(problem.a, "a", problem.m, problem.k)
            or _operand_refusal(problem.b, "b", problem.n, problem.k)
            or _output_refusal(problem)
        )

    def candidates(self, problem: Problem, gpu: Gpu) -> list[Config]:
        problem = widen.remainder(problem)
        shapes = tiles.shapes(problem, self.swap)
        found = []
        for config, variant in zip(shapes, variants_of(problem, shapes), strict=True):
            found.append(config)
            # Splits change the order of summation, and how many pay depends on M.
            most = 1 if problem.batch_invariant else MAX_CLUSTER // variant.ctas
            most = min(most, ceil_div(problem.k, config.depth))
            for splits in filter(variant.can_split, range(2, most + 1)):
                split = replace(config, split_k=splits)
                if plan_grid(problem, split, gpu).waves <= MAX_SPLIT_WAVES // splits + 1:
                    found.append(split)
        return found

    def estimate(self, problem: Problem, config: Config, gpu: Gpu) -> float:
        batch = widen.remainder(problem)
        return cost.estimate(batch, config, gpu) * problem.m / batch.m

    def builds(self, problem: Problem, config: Config, gpu: Gpu) -> list[Build]:
        gemm = launch.build_of(self.name, widen.remainder(problem), config)
        return [widen.build_of(problem), gemm] if widen.is_needed(problem) else [gemm]

    def copies(self, problem: Problem) -> list[str]:
        if not widen.is_needed(problem):
            return []
        rows = widen.remainder(problem).m
        return [f"a, widened to BF16 in a workspace of {2 * rows * problem.k / 2**20:.1f} MiB"]

    def bind(self, problem: Problem, config: Config, gpu: Gpu) -> Launch:
        if widen.is_needed(problem):
            return widen.bind(problem, lambda batch: launch.bind(self.name, batch, config, gpu))
        return launch.bind(self.name, problem, config, gpu)


KERNELS = (
    Sm90Gemm("sm90.persistent", swap=False, weight_only=False),
    Sm90Gemm("sm90.skinny", swap=True, weight_only=False),
    Sm90Gemm("sm90.weight_only", swap=True, weight_only=True),
)


def _operand_refusal(operand: Operand, name: str, rows: int, k: int) -> str | None:
    if not is_k_major(operand) and (operand.bits < 16 or operand.strides[0] != 1):
        return f"{name} must be contiguous along K" + " or along its rows" * (operand.bits == 16)
    run = (k if is_k_major(operand) else rows) * operand.bits // 8
    return _tma_refusal(name, operand.aligned, pitch(operand) * max(operand.bits // 8, 1), run)


def _output_refusal(problem: Problem) -> str | None:
    if problem.out_strides[1] != 1:
        return "out must be contiguous along N"
    size = BITS[problem.out_dtype] // 8
    if problem.n * size % 16:
        return f"TMA stores 16 bytes at a time, so N must be a multiple of {16 // size}"
    if problem.batch_invariant and problem.k * problem.a.bits % 128:
        # One row could pass where two do not, and M must not decide the kernel.
        return "batch_invariant needs rows of a that are multiples of 16 bytes"
    return _tma_refusal("out", problem.out_aligned, problem.out_strides[0] * size, problem.n * size)


def _tma_refusal(name: str, aligned: bool, pitch_bytes: int, run_bytes: int) -> str | None:
    if not aligned:
        return f"TMA needs {name} to start on a multiple of 16 bytes"
    if pitch_bytes % 16:
        return f"TMA needs the pitch of {name}, {pitch_bytes} bytes, to be a multiple of 16"
    return f"the rows of {name} overlap" if pitch_bytes < run_bytes else None
