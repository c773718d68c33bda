"""Picks a kernel and config: a tuned table's, or else those with the lowest estimated time."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path

from cutegemm.core.build import Build
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel
from cutegemm.dispatch import tuned
from cutegemm.native.kernel import CuteGemm
from cutegemm.reference.gemm import Reference
from cutegemm.sm80 import gemm as sm80
from cutegemm.sm90 import extensions, gemv
from cutegemm.sm90 import gemm as sm90
from cutegemm.sm100 import gemm as sm100
from cutegemm.sm120 import gemm as sm120
from cutegemm.triton_fallback.gemm import TritonGemm

NATIVE = (
    *sm80.KERNELS,
    *sm90.KERNELS,
    gemv.KERNEL,
    *extensions.KERNELS,
    *sm100.KERNELS,
    *sm120.KERNELS,
)
KERNELS: dict[str, Kernel] = {
    kernel.name: kernel for kernel in (*NATIVE, TritonGemm(), Reference())
}


@dataclass(frozen=True)
class Plan:
    """What a call will run. Passed as `kernel=`, it forces its kernel and config."""

    problem: GemmProblem
    gpu: Gpu
    kernel: str
    config: Hashable
    microseconds: float = field(default=inf, compare=False)  # an estimate
    rejected: dict[str, str] = field(default_factory=dict, compare=False)
    copies: tuple[str, ...] = field(default=(), compare=False)
    source: str = field(default="the cost model", compare=False)  # what chose it

    def builds(self) -> list[Build]:
        return list(KERNELS[self.kernel].builds(self.problem, self.config, self.gpu))

    def __str__(self) -> str:
        lines = [f"{self.problem} on {self.gpu.name}", f"  kernel    {self.kernel}"]
        if self.config is not None:
            lines.append(f"  config    {self.config}")
        lines.append(f"  chosen by {self.source}")
        if self.microseconds < inf:
            lines.append(f"  estimate  {self.microseconds:.1f} µs")
        lines += [f"  copies    {copy}" for copy in self.copies or ["none"]]
        lines += [f"  rejected  {name}: {reason}" for name, reason in self.rejected.items()]
        return "\n".join(lines)

    __repr__ = __str__


def matching(forced: str | None) -> list[str]:
    """The kernels that `kernel=` names: all, one folder's, or one."""
    names = [name for name in KERNELS if forced in (None, name, name.split(".")[0])]
    if forced == "triton":
        return matching("triton_fallback")
    if not names:
        raise ValueError(
            f"Unknown kernel {forced!r}. Use one of {', '.join(KERNELS)}, or a prefix."
        )
    return names


def plans(problem: GemmProblem, gpu: Gpu, forced: str | None = None) -> list[Plan]:
    """Every kernel and config that can serve the problem, the best first."""
    able = [KERNELS[name] for name in matching(forced) if not KERNELS[name].refusal(problem, gpu)]
    if any(isinstance(kernel, CuteGemm) and not kernel.is_guest(gpu) for kernel in able):
        able = [kernel for kernel in able if not kernel.is_guest(gpu)]
    found = [
        Plan(problem, gpu, kernel.name, config, kernel.estimate(problem, config, gpu))
        for kernel in able
        for config in kernel.candidates(problem, gpu)
    ]
    return sorted(found, key=lambda plan: plan.microseconds)


def named(problem: GemmProblem, gpu: Gpu, kernel: str, config: str) -> Plan | None:
    """The plan that these names stand for, if it can serve the problem."""
    options = plans(problem, gpu, kernel) if kernel in KERNELS else []
    return next((plan for plan in options if str(plan.config) == config), None)


def choose(
    problem: GemmProblem, gpu: Gpu, forced: str | Plan | None = None,
    tables: Sequence[Path] | None = None,
) -> Plan:  # fmt: skip
    name = forced.kernel if isinstance(forced, Plan) else forced
    options = plans(problem, gpu, name)
    refusals = {name: kernel.refusal(problem, gpu) for name, kernel in KERNELS.items()}
    if not options:
        reasons = "; ".join(f"{other}: {refusals[other]}" for other in matching(name))
        fix = " Leave out kernel= to let dispatch choose." if name else ""
        raise ValueError(f"No kernel can serve {problem} on {gpu.name}. {reasons}.{fix}")
    if isinstance(forced, Plan):
        options = [plan for plan in options if plan.config == forced.config]
        if not options:
            raise ValueError(f"{forced.config} cannot serve {problem}. Call explain again.")
        best = replace(options[0], source="kernel=")
    else:
        tables = tuned.tables(gpu) if tables is None else tables
        best = _from_tables(problem, gpu, name, tables) or options[0]

    def reason(other: str) -> str:
        time = next((plan.microseconds for plan in options if plan.kernel == other), None)
        if time is None:
            unwanted = f"kernel={name!r} rules it out" if name else "it was written for another GPU"
            return refusals[other] or unwanted
        if best is not options[0]:
            return f"{best.source} rules it out"
        return f"estimated at {time:.1f} µs" if time < inf else "it is only a fallback"

    rejected = {other: reason(other) for other in KERNELS if other != best.kernel}
    copies = tuple(KERNELS[best.kernel].copies(problem, best.config, gpu))
    return replace(best, rejected=rejected, copies=copies)


def _from_tables(
    problem: GemmProblem, gpu: Gpu, forced: str | None, tables: Sequence[Path]
) -> Plan | None:
    for path in tables:
        for row in tuned.rows_for(problem, gpu, path):
            if row.kernel in KERNELS:
                if row.kernel not in matching(forced) or KERNELS[row.kernel].refusal(problem, gpu):
                    continue
            if plan := named(problem, gpu, row.kernel, row.config):
                return replace(plan, source=tuned.describe(path, row, problem.m))
            if not named(replace(problem, m=row.key.shape.m), gpu, row.kernel, row.config):
                advice = "`python -m cutegemm.tune --check` lists them; tune their shapes again."
                tuned.warn_once(path, f"They name configs that no longer exist. {advice}")
    return None
