"""Whether a search's winner has earned its place."""

from collections.abc import Sequence
from statistics import median

from cutegemm.measure import timing
from cutegemm.measure.timing import Calls

ROUNDS, CALLS, SPAN = 3, 100, 50_000  # a round is 100 calls, or 50 ms if that is less


def duel(contenders: Sequence[Calls]) -> list[list[float]]:
    """A fresh measurement: the search's own would favour whichever was lucky in it."""
    return timing.race(contenders, ROUNDS, SPAN, CALLS)


def judge(default: Sequence[float], winner: Sequence[float], min_improvement: float) -> str:
    """From each one's time in every round. `min_improvement` is in percent."""
    if 100 * (1 - median(winner) / median(default)) >= min_improvement:
        return "improved"
    return "tie" if median(winner) <= median(default) and min(winner) <= min(default) else "default"
