"""Picks a kernel and config: a tuned table's, or else those with the lowest estimated time."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from typing import Generic, NamedTuple, TypeAlias, cast

from cutegemm.core.build import Build
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import ProblemT
from cutegemm.dispatch import tuned
from cutegemm.dispatch.registry import KERNELS, matching


@dataclass(frozen=True)
class Plan(Generic[ProblemT]):
    """What a call will run, as `explain` returns it. As `kernel=`, it forces its kernel and config.

    Attributes:
        problem: the call's dtypes, sizes and layouts.
        gpu: the GPU that it was made for.
        kernel: the kernel's name, such as "sm90.persistent".
        config: the kernel's tile shape and other choices, or None if it has none.
        microseconds: the estimated time, or infinity where there is no cost model.
        rejected: for each of the op's other kernels, why it was not chosen.
        copies: each copy or workspace that the call makes, in words.
        source: what chose it.
        preceded_by: the plans of the kernels that the call runs first, such as a quantiser's.

    Example:
        >>> a = torch.ones(64, 64, dtype=torch.bfloat16)
        >>> plan = cutegemm.explain(a, a.T)
        >>> cutegemm.mm(a, a.T, kernel=plan).shape
        torch.Size([64, 64])
    """

    problem: ProblemT
    gpu: Gpu
    kernel: str
    config: Hashable
    microseconds: float = field(default=inf, compare=False)
    rejected: dict[str, str] = field(default_factory=dict, compare=False)
    copies: tuple[str, ...] = field(default=(), compare=False)
    source: str = field(default="the cost model", compare=False)
    preceded_by: tuple["Plan", ...] = field(default=(), compare=False)

    def builds(self) -> list[Build]:
        """Returns the CuTe kernels that this plan loads from the kernel cache.

        Example:
            >>> a = torch.ones(8, 512, dtype=torch.bfloat16)
            >>> [build.name for build in cutegemm.explain(a, a.T, gpu="H100").builds()]
            ['sm90.skinny']
        """
        return list(KERNELS[self.kernel].builds(self.problem, self.config, self.gpu))

    def __str__(self) -> str:
        lines = [f"{self.problem} on {self.gpu.name}", f"  kernel    {self.kernel}"]
        if self.config is not None:
            lines.append(f"  config    {self.config}")
        lines.append(f"  chosen by {self.source}")
        if self.microseconds < inf:
            lines.append(f"  estimate  {self.microseconds:.1f} µs")
        lines += [f"  after     {plan.kernel}: {plan.problem}" for plan in self.preceded_by]
        lines += [f"  copies    {copy}" for copy in self.copies or ["none"]]
        lines += [f"  rejected  {name}: {reason}" for name, reason in self.rejected.items()]
        return "\n".join(lines)

    __repr__ = __str__


class Forced(NamedTuple):
    """What `kernel=` asks for, as the text that `torch.library` ops and records of calls hold."""

    kernel: str | None = None
    config: str | None = None


KernelOption: TypeAlias = str | Plan | Forced | None


def as_forced(kernel: KernelOption) -> Forced:
    if isinstance(kernel, Plan):
        return Forced(kernel.kernel, str(kernel.config))
    return kernel if isinstance(kernel, Forced) else Forced(kernel)


def plans(problem: ProblemT, gpu: Gpu, forced: str | None = None) -> list[Plan[ProblemT]]:
    """Every kernel and config that can serve the problem, with the best first."""
    able = [
        KERNELS[x] for x in matching(forced, problem.op) if not KERNELS[x].refusal(problem, gpu)
    ]
    if any(kernel.is_native(gpu) and not kernel.is_fallback for kernel in able):
        able = [kernel for kernel in able if kernel.is_native(gpu)]
    found = [
        Plan(problem, gpu, kernel.name, config, kernel.estimate_us(problem, config, gpu))
        for kernel in able
        for config in kernel.candidates(problem, gpu)
    ]
    return sorted(found, key=lambda plan: plan.microseconds)


def named(problem: ProblemT, gpu: Gpu, kernel: str, config: str) -> Plan[ProblemT] | None:
    """The plan that these names stand for, if it can serve the problem."""
    options = plans(problem, gpu, kernel) if kernel in KERNELS else []
    return next((plan for plan in options if str(plan.config) == config), None)


def choose(
    problem: ProblemT, gpu: Gpu, kernel: KernelOption = None, tables: Sequence[Path] | None = None
) -> Plan[ProblemT]:
    name, config = as_forced(kernel)
    options = plans(problem, gpu, name)
    refusals = {x: KERNELS[x].refusal(problem, gpu) for x in matching(None, problem.op)}
    if not options:
        reasons = "; ".join(f"{x}: {refusals[x]}" for x in matching(name, problem.op))
        reasons = reasons or f"{name} has no kernel for {problem.op}"
        fix = " Leave out kernel= to let dispatch choose." if name else ""
        raise ValueError(f"No kernel can serve {problem} on {gpu.name}. {reasons}.{fix}")
    if config is not None:
        options = [plan for plan in options if str(plan.config) == config]
        if not options:
            raise ValueError(f"{config} cannot serve {problem}. Call explain again.")
        best = replace(options[0], source="kernel=")
    elif isinstance(problem, GemmProblem):
        tables = tuned.tables(gpu) if tables is None else tables
        best = cast(Plan | None, _from_tables(problem, gpu, name, tables)) or options[0]
    else:
        best = options[0] = replace(options[0], source="the order of preference")

    def reason(other: str) -> str:
        time = next((plan.microseconds for plan in options if plan.kernel == other), None)
        if time is None:
            unwanted = f"kernel={name!r} rules it out" if name else "it was written for another GPU"
            return refusals[other] or unwanted
        if best is not options[0]:
            return f"{best.source} rules it out"
        return f"estimated at {time:.1f} µs" if time < inf else "it is only a fallback"

    rejected = {other: reason(other) for other in refusals if other != best.kernel}
    copies = tuple(KERNELS[best.kernel].copies(problem, best.config, gpu))
    return replace(best, rejected=rejected, copies=copies)


def _from_tables(
    problem: GemmProblem, gpu: Gpu, forced: str | None, tables: Sequence[Path]
) -> Plan[GemmProblem] | None:
    gemms, allowed = matching(None, problem.op), matching(forced, problem.op)
    for path in tables:
        for row in tuned.rows_for(problem, gpu, path):
            if row.kernel in gemms:
                if row.kernel not in allowed or KERNELS[row.kernel].refusal(problem, gpu):
                    continue
            if plan := named(problem, gpu, row.kernel, row.config):
                return replace(plan, source=tuned.describe(path, row, problem.m))
            if not named(replace(problem, m=row.key.shape.m), gpu, row.kernel, row.config):
                advice = "`python -m cutegemm.tune --check` lists them; tune their shapes again."
                tuned.warn_once(path, f"They name configs that no longer exist. {advice}")
    return None
