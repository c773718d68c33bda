"""Turns a plan into a launch: of its own kernel where that can be trusted, or else of Triton's."""

import warnings
from dataclasses import replace
from functools import cache, partial
from typing import cast

import torch

from cutegemm.common.host.gemm import CuteGemm
from cutegemm.core import settings
from cutegemm.core.build import KernelUnavailableError
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.kernel import Args, Launch, Problem
from cutegemm.dispatch import self_check
from cutegemm.dispatch.choice import Plan, choose
from cutegemm.dispatch.launch_cache import clear_caches
from cutegemm.dispatch.lowering import steps_of
from cutegemm.dispatch.registry import KERNELS
from cutegemm.dispatch.scale_range import RangeChecked
from cutegemm.dispatch.self_check import Trial, Verdict

ADVICE = {
    "failed": "Please report the output of `python -m cutegemm.doctor`.",
    "not run": "It will be tried again. To avoid the wait, run `python -m cutegemm.doctor` "
    "beforehand, or set CUTEGEMM_SELF_CHECK=0.",
}


def bind(plan: Plan, forced: bool) -> Launch:
    settings.log("%s: %s %s, by %s", plan.problem, plan.kernel, plan.config or "", plan.source)
    trial = trial_of(plan)
    try:
        launch = with_steps(plan.problem, trial)
    except KernelUnavailableError as error:
        if forced or settings.strict():
            raise
        _warn_once(error.reason)
        return bind(fallback(plan), forced=True)
    if isinstance(trial.kernel, CuteGemm) and isinstance(plan.problem, GemmProblem):
        if limit := trial.kernel.scale_range(plan.problem, plan.config):
            launch = RangeChecked(launch, partial(_bind_exact, plan), plan.problem, limit)
    if not self_check.is_needed(trial):
        return launch
    verdict, forced = self_check.recall(trial), forced or trial.kernel.is_fallback
    if verdict and verdict.outcome == "passed":
        return launch
    if verdict and verdict.outcome == "failed" and not forced:
        _warn_once(_describe(trial, verdict))
        return bind(fallback(plan), forced=True)
    return _guarded(plan, launch, forced)


def with_steps(problem: Problem, fused: Trial) -> Launch:
    """The launch of a kernel for its own part of a problem, inside the steps that do the rest."""
    launch = fused.kernel.bind(fused.problem, fused.config, fused.gpu)
    for step in steps_of(problem, fused.problem):
        own = step.problem and bind(choose(step.problem, fused.gpu), forced=False)
        launch = step.wrap(launch, cast(Launch, own))
    return launch


def fallback(plan: Plan) -> Plan:
    return choose(plan.problem, plan.gpu, "triton_fallback")


def _bind_exact(plan: Plan, problem: GemmProblem) -> Launch:
    return bind(fallback(replace(plan, problem=problem)), forced=True)


def trial_of(plan: Plan) -> Trial:
    return Trial(KERNELS[plan.kernel], plan.fused, plan.config, plan.gpu)


def check_now(plan: Plan, device: torch.device) -> None:
    """Runs any self-check that is due, so that `bind` can give the kernel's own launch."""
    steps = [choose(step.problem, plan.gpu) for step in plan.steps if step.problem]
    for trial in map(trial_of, (plan, *steps)):
        if self_check.is_needed(trial):
            self_check.consult(trial, device)


def known_failure(plan: Plan) -> str | None:
    """Why the plan's kernel will not run, if a self-check has already shown that."""
    trial = trial_of(plan)
    verdict = self_check.recall(trial) if self_check.is_needed(trial) else None
    return _describe(trial, verdict) if verdict and verdict.outcome == "failed" else None


def _guarded(plan: Plan, unchecked: Launch, forced: bool) -> Launch:
    """Asks for the self-check's verdict on each call, until it has passed or failed.

    A kernel that is `forced` has none to give way to, so its failure is an error.
    """
    trial, triton = trial_of(plan), cache(lambda: bind(fallback(plan), forced=True))

    def launch(args: Args) -> None:
        verdict, chosen = self_check.consult(trial, args.out.device), unchecked
        if verdict.outcome == "failed" and forced:
            raise KernelUnavailableError(_describe(trial, verdict))
        if verdict.outcome != "passed" and not forced:
            _warn_once(_describe(trial, verdict))
            chosen = triton()
        if verdict.outcome != "not run":
            clear_caches()  # the next call is bound again, without this wrapper
        chosen(args)

    return launch


def _describe(trial: Trial, verdict: Verdict) -> str:
    check = f"the self-check of {trial.family}, on {trial.gpu.name}"
    return f"{check}: {verdict}. {ADVICE[verdict.outcome]}"


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"cutegemm is using its slower Triton kernel: {reason}", stacklevel=2)
