"""The parts of a softmax that prefill and decode share. Scores are in base 2."""

from math import e, log2

import triton
import triton.language as tl
from triton.language import constexpr, tensor

LOWEST = constexpr(-1e30)  # finite, so that a row with no keys yet gives no NaN
LOG2_E = constexpr(log2(e))


@triton.jit
def apply_softcap(scores: tensor, softcap: float) -> tensor:
    """Near zero, tanh comes from its series, because the exponential's form would cancel."""
    x = scores * (1 / (softcap * LOG2_E))
    square = x * x
    series = scores * (1 + square * (-1 / 3 + square * (2 / 15)))
    far = (softcap * LOG2_E) * (1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
    return tl.where(square < 0.01, series, far)


@triton.jit
def load_sinks(sinks: tensor, head: tensor) -> tensor:
    return tl.load(sinks + head).to(tl.float32) * LOG2_E


@triton.jit
def normalize(row_max: tensor, row_sum: tensor, sink: tensor) -> tl.tuple:
    """The factor for each row's output, and the log of its denominator, which may be -inf."""
    share = 1.0
    if sink is not None:
        new_max = tl.maximum(row_max, sink)
        share = tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * share + tl.exp2(sink - new_max)
    return tl.where(row_sum == 0, 0.0, share / row_sum), row_max + tl.log2(row_sum)
