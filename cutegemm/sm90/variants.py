"""Which compiled kernel a problem needs under a config."""

from dataclasses import replace
from functools import cache
from typing import Any

from cutegemm.core.gemm import GemmProblem
from cutegemm.native.sides import promotion, sides_of
from cutegemm.sm90.config import Config, GroupedVariant, LowRankVariant, Variant


def loop_kind(problem: GemmProblem) -> str:
    """Each kind of main loop has its own tile shapes and its own fitted costs."""
    if problem.b.bits < problem.a.bits:
        return "weight_only"
    if not promotion(problem):
        return "plain"
    return "block_scaled" if problem.a.group or problem.b.group else "promoted"


def variant_of(problem: GemmProblem, config: Config) -> Variant:
    sides = sides_of(problem, config.swap)
    rest = *sides, problem.out_dtype, problem.activation, promotion(problem)
    if problem.low_rank:
        return _variant(LowRankVariant, config, *rest, problem.low_rank.masked)
    return _variant(GroupedVariant if problem.experts else Variant, config, *rest)


@cache  # a variant keeps the sizes that it has worked out
def _variant(kind: type[Variant], config: Config, *fields: Any) -> Variant:
    return kind(replace(config, split_k=1), *fields)
