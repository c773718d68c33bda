"""Picks a kernel and config: a tuned table's, or else those with the lowest estimated time."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from typing import Generic, NamedTuple, TypeAlias, cast

from cutegemm.core.build import Build
from cutegemm.core.gemm import GemmProblem, range_of
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Copy, Kernel, Problem, ProblemT
from cutegemm.core.records import record
from cutegemm.dispatch import tuned
from cutegemm.dispatch.lowering import PlannedStage, Step, fusable, stages_of, steps_of
from cutegemm.dispatch.registry import KERNELS, matching
from cutegemm.dispatch.shape import Shape
from cutegemm.migrations.tables import is_retired, translate_config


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
        copies: each copy or workspace that the call makes, as a string with `of` and `nbytes`.
        source: what chose it.
        preceded_by: the plans of the kernels that the call runs first, such as a quantiser's.
        followed_by: those of the kernels that it runs afterwards, such as `moe`'s sum.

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
    copies: tuple[Copy, ...] = field(default=(), compare=False)
    source: str = field(default="the cost model", compare=False)
    preceded_by: tuple["Plan", ...] = field(default=(), compare=False)
    followed_by: tuple["Plan", ...] = field(default=(), compare=False)

    def builds(self) -> list[Build]:
        """Returns the CuTe kernels that this plan loads from the kernel cache.

        Example:
            >>> a = torch.ones(8, 512, dtype=torch.bfloat16)
            >>> [build.name for build in cutegemm.explain(a, a.T, gpu="H100").builds()]
            ['sm90.skinny']
        """
        steps = [choose(x.problem, self.gpu) for x in self.steps if x.problem]
        own = KERNELS[self.kernel].builds(self.fused, self.config, self.gpu)
        return [*(build for plan in steps for build in plan.builds()), *own]

    @property
    def fused(self) -> ProblemT:
        """The part of the problem that the kernel does itself."""
        most = fusable(self.problem)
        return cast(ProblemT, KERNELS[self.kernel].fused(most, self.config, self.gpu))

    @property
    def stages(self) -> list[PlannedStage]:
        """A product's stages in order, each with its `name` and whether it is `fused`."""
        return stages_of(self.problem, self.fused)

    @property
    def steps(self) -> list[Step]:
        """The separate steps that do the rest."""
        return steps_of(self.problem, self.fused)

    def __str__(self) -> str:
        lines = [f"{self.problem} on {self.gpu.name}", f"  kernel    {self.kernel}"]
        if self.config is not None:
            lines.append(f"  config    {self.config}")
        lines.append(f"  chosen by {self.source}")
        if self.microseconds < inf:
            lines.append(f"  estimate  {self.microseconds:.1f} µs")
        lines += [
            f"  stage     {x.name}, {'fused' if x.fused else 'separate'}" for x in self.stages
        ]
        lines += [f"  after     {plan.kernel}: {plan.problem}" for plan in self.preceded_by]
        lines += [f"  before    {plan.kernel}: {plan.problem}" for plan in self.followed_by]
        lines += [f"  copies    {copy}" for copy in self.copies or ["none"]]
        lines += [f"  rejected  {name}: {reason}" for name, reason in self.rejected.items()]
        return "\n".join(lines)

    __repr__ = __str__


@record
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
    found = [
        Plan(problem, gpu, kernel.name, config, kernel.estimate_us(problem, config, gpu))
        for kernel in _able(problem, gpu, forced)
        for config in kernel.candidates(problem, gpu)
    ]
    return sorted(found, key=lambda plan: plan.microseconds)


def _able(problem: Problem, gpu: Gpu, forced: str | None) -> list[Kernel]:
    """The GPU's own CuTe kernels that can serve the problem, or else all others that can."""
    kernels = [KERNELS[name] for name in matching(forced, problem.op)]
    own = [x for x in kernels if x.is_first_choice(problem, gpu)]
    return [x for x in own if not x.refusal(problem, gpu)] or [
        x for x in kernels if not x.refusal(problem, gpu)
    ]


def named(problem: ProblemT, gpu: Gpu, kernel: str, config: str) -> Plan[ProblemT] | None:
    """The plan that these names stand for, if it can serve the problem."""
    if kernel not in matching(None, problem.op) or KERNELS[kernel].refusal(problem, gpu):
        return None
    found = KERNELS[kernel].named(problem, config, gpu)
    return Plan(problem, gpu, kernel, found[0], source="kernel=") if found else None


def stored(problem: ProblemT, gpu: Gpu, kernel: str, config: str) -> Plan[ProblemT] | None:
    """`named`, for names that an earlier release may have written to a file."""
    if (plan := named(problem, gpu, kernel, config)) or kernel not in matching(None, problem.op):
        return plan
    if is_retired(kernel, config):
        return choose(problem, gpu, tables=[])
    own = KERNELS[kernel]
    offered = [] if own.refusal(problem, gpu) else own.candidates(problem, gpu)
    translated = translate_config(config, map(str, offered))
    return named(problem, gpu, kernel, translated) if translated else None


def choose(
    problem: ProblemT, gpu: Gpu, kernel: KernelOption = None, tables: Sequence[Path] | None = None
) -> Plan[ProblemT]:
    """The plan that a call runs. It is quick, and leaves the plan's reasons to `explained`."""
    (name, config), source = as_forced(kernel), "the order of preference"
    if isinstance(problem, GemmProblem) and config is None and not problem.ragged_k:
        source = "the cost model"
        tables = tuned.tables(gpu) if tables is None else tables
        if not problem.pair_weights and (plan := _from_tables(problem, gpu, name, tables)):
            return cast(Plan, plan)
    if not (able := _able(problem, gpu, name)):
        names = matching(name, problem.op)
        reasons = "; ".join(f"{x}: {KERNELS[x].refusal(problem, gpu)}" for x in names)
        reasons = reasons or f"{name} has no kernel for {problem.op}"
        fix = " Leave out kernel= to let dispatch choose." if name else ""
        raise ValueError(f"No kernel can serve {problem} on {gpu.name}. {reasons}.{fix}")
    if config is None:
        (_, best), chosen = min(((x.best(problem, gpu), x) for x in able), key=lambda x: x[0][0])
        return Plan(problem, gpu, chosen.name, best, source=source)
    for each in able:
        if forced := named(problem, gpu, each.name, config):
            return forced
    raise ValueError(f"{config} cannot serve {problem}. Call explain again.")


def rows_with_same_plan(problem: GemmProblem, gpu: Gpu) -> range:
    """The values of M around this one for which `choose` gives the same kernel and config."""
    m, found = problem.m, range_of(problem.m)
    first, last = max(found.start, tuned.bucket(m) - 127), min(found[-1], tuned.bucket(m))
    for path in tuned.tables(gpu):
        for row in tuned.rows_by_layer(path, gpu).get(Shape.of(problem)._replace(m=0), []):
            tuned_m = row.key.shape.m  # a row may serve its own M and no other
            first = max(first, min(tuned_m + 1, m)) if tuned_m <= m else first
            last = min(last, max(tuned_m - 1, m)) if tuned_m >= m else last
    return range(first, last + 1)


def explained(plan: Plan[ProblemT], forced: str | None = None) -> Plan[ProblemT]:
    """The same plan with its estimate, its copies, and why each other kernel was not chosen."""
    problem, gpu, chosen = plan.problem, plan.gpu, KERNELS[plan.kernel]
    able = _able(problem, gpu, forced)

    def reason(other: Kernel) -> str:
        if refusal := other.refusal(problem, gpu):
            return refusal
        if other.name not in matching(forced):
            return f"kernel={forced!r} rules it out"
        if not (other.is_fallback or other in able):
            if other.is_native(gpu):
                return "another kernel takes these operands as they are"
            return "it was written for another GPU"
        if plan.source not in ("the cost model", "the order of preference"):
            return f"{plan.source} rules it out"
        time = other.best(problem, gpu)[0]
        return f"estimated at {time:.1f} µs" if time < inf else "it is only a fallback"

    return replace(
        plan,
        microseconds=chosen.estimate_us(problem, plan.config, gpu),
        rejected={x: reason(KERNELS[x]) for x in matching(None, problem.op) if x != plan.kernel},
        copies=(*(x.copy for x in plan.steps), *chosen.copies(plan.fused, plan.config, gpu)),
    )


def _from_tables(
    problem: GemmProblem, gpu: Gpu, forced: str | None, tables: Sequence[Path]
) -> Plan[GemmProblem] | None:
    for path in tables:
        for row in tuned.rows_for(problem, gpu, path):
            if row.kernel in matching(None, problem.op):
                if row.kernel not in matching(forced) or KERNELS[row.kernel].refusal(problem, gpu):
                    continue
            plan = stored(problem, gpu, row.kernel, row.config)
            if plan and plan.kernel in matching(forced, problem.op):
                return replace(plan, source=tuned.describe(path, row, problem.m))
            as_tuned = replace(problem, m=row.key.shape.m, activation=None)  # gates lack some tiles
            if not stored(as_tuned, gpu, row.kernel, row.config):
                advice = "`python -m cutegemm.tune --check` lists them; tune their shapes again."
                tuned.warn_once(path, f"They name configs that no longer exist. {advice}")
    return None
