"""Which compiled kernel a problem needs under a config."""

from dataclasses import replace
from functools import cache

from cutegemm.dispatch.problem import BITS, Operand, Problem
from cutegemm.dsl.spec import BlockScale, Side
from cutegemm.formats.names import FORMATS
from cutegemm.sm90.config import Config, Variant

FP8_PROMOTION = 128  # values of K that Hopper's FP8 accumulators are trusted with


def promotion(problem: Problem) -> int:
    """Values of K between additions into FP32 registers; 0 for never."""
    a, b = problem.a, problem.b
    if b.group == 16 or (b.group == 32 and a.dtype == "bfloat16"):
        return 0  # the scale is multiplied into the weight, exactly
    if groups := [operand.group for operand in (a, b) if operand.group]:
        return min(groups)
    return FP8_PROMOTION if "float8" in a.dtype and problem.accumulate != "fast" else 0


def loop_kind(problem: Problem) -> str:
    """Each kind of main loop has its own tile shapes and its own fitted costs."""
    if problem.b.bits < problem.a.bits:
        return "weight_only"
    if not promotion(problem):
        return "plain"
    return "block_scaled" if problem.a.group or problem.b.group else "promoted"


def is_k_major(operand: Operand) -> bool:
    return operand.strides[1] == 1


def pitch(operand: Operand) -> int:
    return operand.strides[0 if is_k_major(operand) else 1]


def side_of(operand: Operand, packed: bool, bias: str | None = None) -> Side:
    side = Side(operand.dtype, is_k_major(operand), global_scale=operand.global_scale, bias=bias)
    scale = operand.scale
    if scale is None or not scale.group:
        uniform = scale is None or not scale.rows
        return replace(side, row_scale=scale.dtype if scale else None, uniform=uniform)
    if packed:
        whole_words = scale.aligned and scale.strides[1] == 1 and scale.strides[0] % 4 == 0
    else:
        whole_words = BITS[scale.dtype] == 32
    block = BlockScale(scale.dtype, scale.rows, scale.group, scale.swizzled, whole_words)
    return replace(side, block_scale=block, uniform=True)


def variants_of(problem: Problem, configs: list[Config]) -> list[Variant]:
    every = promotion(problem)
    a = side_of(problem.a, packed=False)
    b = side_of(problem.b, packed=FORMATS[problem.b.format].micro, bias=problem.bias_dtype)
    return [_variant(c, a, b, problem.out_dtype, problem.activation, every) for c in configs]


def variant_of(problem: Problem, config: Config) -> Variant:
    return variants_of(problem, [config])[0]


@cache
def _variant(
    config: Config, a: Side, b: Side, out_dtype: str, activation: str | None, every: int
) -> Variant:
    # Only a wide right side gains from a uniform factor. Elsewhere one kernel serves both.
    a = replace(a, uniform=False)
    left, right = (replace(b, uniform=False), a) if config.swap else (a, b)
    return Variant(replace(config, split_k=1), left, right, out_dtype, activation, every)
