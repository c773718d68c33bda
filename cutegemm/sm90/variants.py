"""Which compiled kernel a problem needs under a config."""

from dataclasses import replace
from functools import cache

from cutegemm.dispatch.problem import Problem
from cutegemm.dsl.spec import Side
from cutegemm.native.sides import promotion, sides_of
from cutegemm.sm90.config import Config, Variant


def loop_kind(problem: Problem) -> str:
    """Each kind of main loop has its own tile shapes and its own fitted costs."""
    if problem.b.bits < problem.a.bits:
        return "weight_only"
    if not promotion(problem):
        return "plain"
    return "block_scaled" if problem.a.group or problem.b.group else "promoted"


def variant_of(problem: Problem, config: Config) -> Variant:
    sides = sides_of(problem, config.swap)
    return _variant(config, sides, problem.out_dtype, problem.activation, promotion(problem))


@cache  # a variant keeps the sizes that it has worked out
def _variant(
    config: Config, sides: tuple[Side, Side], out_dtype: str, activation: str | None, every: int
) -> Variant:
    return Variant(replace(config, split_k=1), *sides, out_dtype, activation, every)
