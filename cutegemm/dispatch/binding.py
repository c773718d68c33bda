"""Turns a plan into a launch: of its own kernel where that can be trusted, or else of Triton's."""

import warnings
from functools import cache
from typing import Any

from cutegemm.core import settings
from cutegemm.core.build import Build, KernelUnavailableError
from cutegemm.core.kernel import Launch
from cutegemm.dispatch import self_check
from cutegemm.dispatch.choice import KERNELS, Plan, choose
from cutegemm.dispatch.self_check import Trial, Verdict
from cutegemm.jit.cache import load

ADVICE = {
    "failed": "Please report the output of `python -m cutegemm.doctor`.",
    "not run": "It will be tried again. To avoid the wait, run `python -m cutegemm.doctor` "
    "beforehand, or set CUTEGEMM_SELF_CHECK=0.",
}


def bind(plan: Plan, forced: bool) -> Launch:
    settings.log(f"{plan.problem}: {plan.kernel} {plan.config or ''}, by {plan.source}")
    try:
        launch = KERNELS[plan.kernel].bind(plan.problem, plan.config, plan.gpu)
    except KernelUnavailableError as error:
        if forced:
            raise
        _accept_fallback(error)
        return bind(fallback(plan), forced=True)
    return _guarded(plan, launch, forced) if self_check.is_needed(trial_of(plan)) else launch


@cache  # `load` keeps no failure, and would search the disk again on every call
def load_or_fall_back(build: Build) -> Any:
    """A kernel that has no plan; or None, if Triton's is to serve instead."""
    try:
        return load(build)
    except KernelUnavailableError as error:
        _accept_fallback(error)
        return None


def _accept_fallback(error: KernelUnavailableError) -> None:
    if settings.strict():
        raise error
    _warn_once(error.reason)


def fallback(plan: Plan) -> Plan:
    return choose(plan.problem, plan.gpu, "triton_fallback")


def trial_of(plan: Plan) -> Trial:
    return Trial(KERNELS[plan.kernel], plan.problem, plan.config, plan.gpu)


def known_failure(plan: Plan) -> str | None:
    """Why the plan's kernel will not run, if a self-check has already shown that."""
    trial = trial_of(plan)
    verdict = self_check.recall(trial) if self_check.is_needed(trial) else None
    return _news(trial, verdict) if verdict and verdict.outcome == "failed" else None


def _guarded(plan: Plan, native: Launch, forced: bool) -> Launch:
    """Asks for the self-check's verdict on each call, until there is one that lasts."""
    trial, triton = trial_of(plan), cache(lambda: bind(fallback(plan), forced=True))
    settled: Launch | None = None

    def launch(out: Any, *inputs: Any) -> None:
        nonlocal settled
        if settled is not None:
            return settled(out, *inputs)
        verdict, chosen = self_check.consult(trial, out.device), native
        if verdict.outcome == "failed" and forced:
            raise KernelUnavailableError(_news(trial, verdict))
        if verdict.outcome != "passed" and not forced:
            _warn_once(_news(trial, verdict))
            chosen = triton()
        settled = None if verdict.outcome == "not run" else chosen
        chosen(out, *inputs)

    return launch


def _news(trial: Trial, verdict: Verdict) -> str:
    check = f"the self-check of {trial.family}, on {trial.gpu.name}"
    return f"{check}: {verdict}. {ADVICE[verdict.outcome]}"


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"cutegemm is using its slower Triton kernel: {reason}", stacklevel=2)
