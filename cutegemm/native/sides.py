"""A problem's operands, as a kernel is compiled for them."""

from dataclasses import replace
from functools import lru_cache

from cutegemm.core.gemm import BITS, GemmProblem, Operand
from cutegemm.dsl.spec import BlockScale, Side
from cutegemm.formats.descriptors import FORMATS

FP8_PROMOTION = 128  # values of K that Ada's and Hopper's FP8 accumulators are trusted with


def is_micro(operand: Operand) -> bool:
    return FORMATS[operand.format].microscaled


def promotion(problem: GemmProblem, short_fp8_sums: bool = True) -> int:
    """Values of K between additions into FP32 registers; 0 for never."""
    a, b = problem.a, problem.b
    if is_micro(a) or b.group == 16 or (b.group == 32 and a.dtype == "bfloat16"):
        return 0  # the MMA applies the scale, or it is multiplied into the weight, exactly
    if groups := [operand.group for operand in (a, b) if operand.group]:
        return min(groups)
    lossy = short_fp8_sums and "float8" in a.dtype and problem.accumulate != "fast"
    return FP8_PROMOTION if lossy else 0


def has_half_sums(problem: GemmProblem) -> bool:
    return problem.accumulate == "fp16" and problem.a.dtype == problem.b.dtype == "float16"


def is_k_major(operand: Operand) -> bool:
    return operand.strides[1] == 1


def pitch(operand: Operand) -> int:
    return operand.strides[0 if is_k_major(operand) else 1]


def has_whole_words(operand: Operand) -> bool:
    """Whether each word of block scales can be copied as it lies in memory."""
    scale = operand.scale
    assert scale is not None
    if is_micro(operand):
        return scale.aligned and scale.strides[1] == 1 and scale.strides[0] % 4 == 0
    return BITS[scale.dtype] == 32


def side_of(operand: Operand, bias: str | None = None) -> Side:
    side = Side(operand.dtype, is_k_major(operand), global_scale=operand.global_scale, bias=bias)
    scale = operand.scale
    if scale is None or not scale.group:
        uniform = scale is None or not scale.rows
        return replace(side, row_scale=scale.dtype if scale else None, uniform=uniform)
    whole_words = has_whole_words(operand)
    block = BlockScale(scale.dtype, scale.rows, scale.group, scale.swizzled, whole_words)
    return replace(side, block_scale=block, uniform=True)


def sides_of(problem: GemmProblem, swap: bool) -> tuple[Side, Side]:
    """The MMA's left operand and its right."""
    return _sides(problem.a, problem.b, problem.bias_dtype, swap)


@lru_cache(64)  # one choice asks again for each config
def _sides(a: Operand, b: Operand, bias: str | None, swap: bool) -> tuple[Side, Side]:
    # Only a wide right side gains from a uniform factor. Elsewhere one kernel serves both.
    rows, weight = replace(side_of(a), uniform=False), side_of(b, bias)
    return (replace(weight, uniform=False), rows) if swap else (rows, weight)
