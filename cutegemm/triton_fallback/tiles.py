"""The Triton GEMM's configs, and a rule of thumb to pick one, so that no call waits on tuning."""

from dataclasses import dataclass, replace

from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import ceil_div
from cutegemm.triton_fallback.readings import promotes_fp8, readings

MAX_SPLITS = 8

# Rows, columns, warps and stages, from the largest down. AMD's warps have 64 lanes, and its
# compiler does best with two stages.
NVIDIA = [(128, 256, 8, 4), (128, 128, 8, 4), (64, 128, 4, 4), (64, 64, 4, 4), (16, 64, 4, 4)]
AMD = [(256, 128, 8, 2), (128, 128, 4, 2), (64, 128, 4, 2), (64, 64, 4, 2), (16, 64, 4, 2)]


@dataclass(frozen=True)
class Config:
    rows: int
    columns: int
    depth: int
    warps: int = 4
    stages: int = 2
    split_k: int = 1

    def __str__(self) -> str:
        text = f"{self.rows}x{self.columns}x{self.depth} warps={self.warps} stages={self.stages}"
        return text + f" split_k={self.split_k}" * (self.split_k > 1)


def count(problem: GemmProblem, config: Config) -> int:
    """Of tiles. Each group of rows may end on a partial one."""
    ragged = min(problem.experts.count, problem.m) if problem.experts else 0
    return (ceil_div(problem.m, config.rows) + ragged) * ceil_div(problem.n, config.columns)


def configs(problem: GemmProblem, gpu: Gpu) -> list[Config]:
    """Those that suit the formats, the likely best first."""
    found = _that_fit(problem, gpu)
    if problem.batch_invariant:  # another tile may use another MMA, which rounds otherwise
        return [next(config for config in found if config.rows == 64)]

    rows = ceil_div(problem.m, problem.experts.count if problem.experts else 1)

    def suits(config: Config) -> bool:
        return config.rows < 2 * rows and count(problem, config) > 0.7 * gpu.sms

    best = next(filter(suits, found), found[-1 if rows <= 32 else -2])
    steps = ceil_div(problem.k, best.depth)
    splits = min(2 * gpu.sms // max(count(problem, best), 1), steps // 8, MAX_SPLITS)
    if splits > 1 and not (suits(best) or problem.experts):
        return [replace(best, split_k=splits), *found]
    return [best, *(config for config in found if config != best)]


def _that_fit(problem: GemmProblem, gpu: Gpu) -> list[Config]:
    a, b = readings(problem, gpu)
    bits = 16 if "widened" in (a.values, b.values) else max(problem.a.bits, problem.b.bits)
    # Scales that multiply a step's sums keep that step inside one group.
    depth = min([1024 // bits, *(x.group for x in (a, b) if x.scales == "on the sums")])
    promotes = promotes_fp8(problem, a)
    is_plain = not (promotes or problem.a.group or problem.b.group or b.values == "widened")
    found = []
    for rows, columns, warps, stages in AMD if gpu.vendor == "amd" else NVIDIA:
        fit = 1024 * gpu.shared_kib // ((rows + columns) * depth * bits // 8)
        # The largest tile leaves no registers for a second set of sums, or for widening.
        if fit >= 2 and (rows * columns <= 128 * 128 or (is_plain and bits < 32 and fit >= 3)):
            if promotes and not b.group and not a.group and gpu.arch == "sm90" and rows == 128:
                warps, stages = 4, 3  # two fit on an SM, and one adds up while the other multiplies
            spare = b.values == "widened" or a.scales == "in the dot"
            found.append(Config(rows, columns, depth, warps, min(stages, max(fit - spare, 2))))
    return found
