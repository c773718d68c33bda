"""Times contenders against each other. docs/performance.md gives the method."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, cycle, islice
from statistics import median

import torch
from torch import Tensor

from cutegemm.formats.numeric import ceil_div
from cutegemm.formats.quantized import Matrix, Quantized, as_quantized

ROUNDS = 20
ROTATION_BYTES = 160 * 10**6  # over three times an H100's L2
MAX_SETS = 256

Calls = Sequence[Callable[[], object]]  # the same work, once for each set of inputs


def input_sets(*inputs: Matrix, written: int = 0) -> list[tuple[Matrix, ...]]:
    """Enough copies of the inputs that none stays in L2, where each call writes so many bytes."""
    if inputs[0].device.type == "cpu":
        return [inputs]
    count = min(ceil_div(ROTATION_BYTES - written, sum(map(size_in_bytes, inputs))), MAX_SETS)
    return [inputs, *(tuple(map(_clone, inputs)) for _ in range(count - 1))]


def size_in_bytes(x: Matrix) -> int:
    parts = x.parts if isinstance(x, Quantized) else [x]
    return sum(part.nbytes for part in parts if isinstance(part, torch.Tensor))


def race(
    contenders: Sequence[Calls], rounds: int = ROUNDS, span: float = 1e3, most: int = MAX_SETS
) -> list[list[float]]:
    """Each contender's microseconds for one call, in every round, after one round to warm up.

    A round lasts about `span` µs, or `most` calls if that is less. It never cuts short a
    pass through the input sets.
    """
    if not torch.cuda.is_available():
        return alternate([calls[0] for calls in contenders], 3)
    stream = _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for call in chain(*contenders):
            call()  # builds, loads and checks its weight outside the capture
        sets = max(map(len, contenders))
        (once,) = alternate([_capture(contenders[0], sets).replay], 2)
        count = sets * max(min(round(span / once[-1]), round(most / sets)), 1)
        replays = [_capture(calls, count).replay for calls in contenders]
        return [[t / count for t in times[1:]] for times in alternate(replays, rounds + 1)]


def alternate(runs: Sequence[Callable[[], object]], rounds: int) -> list[list[float]]:
    """Each run's microseconds in every round. The order flips, as a chip's clock drifts."""
    if not torch.cuda.is_available():
        return [[_time_on_host(run) for _ in range(rounds)] for run in runs]
    marks: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in runs]
    for number in range(rounds):
        for run, pairs in list(zip(runs, marks, strict=True))[:: -1 if number % 2 else 1]:
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            run()
            stop.record()
            pairs.append((start, stop))
    torch.cuda.synchronize()
    return [[1e3 * start.elapsed_time(stop) for start, stop in pairs] for pairs in marks]


def ratio(peer: Sequence[float], ours: Sequence[float]) -> float:
    """The median of each round's ratio. Above 1, ours is faster."""
    return median(theirs / mine for theirs, mine in zip(peer, ours, strict=True))


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _capture(calls: Calls, count: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for call in islice(cycle(calls), count):
            call()
    finally:
        graph.capture_end()
    return graph


def _time_on_host(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)


def _clone(x: Matrix) -> Matrix:
    if isinstance(x, Quantized):
        return as_quantized(x.parts.copied(torch.clone))
    return x.clone()


Work = Callable[..., object]


@dataclass(frozen=True)
class Timing:
    case: str
    microseconds: float
    ratios: dict[str, float]  # each peer's time over ours


def contest(
    case: str,
    ours: Work,
    peers: dict[str, Work],
    inputs: Sequence[Matrix],
    rounds: int = ROUNDS,
) -> Timing:
    """Each contender is called with the same inputs, and copies of them."""
    sets = input_sets(*inputs)
    calls = [[partial(run, *each) for each in sets] for run in (ours, *peers.values())]
    mine, *others = race(calls, rounds)
    ratios = {name: ratio(times, mine) for name, times in zip(peers, others, strict=True)}
    return Timing(case, median(mine), ratios)


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def require_close(result: Tensor, expected: Tensor, tolerance: float) -> None:
    """A wrong result is never timed."""
    error = (result.float() - expected.float()).norm() / expected.float().norm()
    if not error < tolerance:
        raise ArithmeticError(f"the result is wrong: its relative error is {error:.2g}")
