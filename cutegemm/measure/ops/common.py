"""What each of these benchmarks yields, and how it is timed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from cutegemm.measure import timing

Work = Callable[..., Any]


@dataclass(frozen=True)
class Timing:
    case: str
    microseconds: float
    ratios: dict[str, float]  # each peer's time over ours


def contest(
    case: str,
    ours: Work,
    peers: dict[str, Work],
    inputs: Sequence[Any],
    rounds: int = timing.ROUNDS,
) -> Timing:
    """Each contender is called with the same inputs, and copies of them."""
    sets = timing.input_sets(*inputs)
    calls = [[partial(run, *each) for each in sets] for run in (ours, *peers.values())]
    mine, *others = timing.race(calls, rounds)
    ratios = {name: timing.ratio(times, mine) for name, times in zip(peers, others, strict=True)}
    return Timing(case, median(mine), ratios)


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def require_close(result: Tensor, expected: Tensor, tolerance: float) -> None:
    """A wrong result is never timed."""
    error = (result.float() - expected.float()).norm() / expected.float().norm()
    if not error < tolerance:
        raise ArithmeticError(f"the result is wrong: its relative error is {error:.2g}")
