"""Tunes one shape: checks each candidate, times those that are right, and gives the verdict."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Protocol

from cutegemm.dispatch.table import Key, Row
from cutegemm.tools import roofline, timing
from cutegemm.tools.timing import Calls
from cutegemm.tools.tune.candidates import Candidate, Job
from cutegemm.tools.tune.inputs import bench_for

FINALISTS, CLOSE = 5, 1.06  # how many get a closer look, and how near the best they must be


class Reporter(Protocol):
    """Sends progress to the process that supervises the search."""

    def running(self, candidates: list[Candidate]) -> None: ...

    def failed(self, candidate: Candidate, reason: str) -> None: ...


def tune(job: Job, device: str, min_improvement: float, reporter: Reporter) -> Row:
    """It reports which candidates it is about to run, so that a crash or a hang can be traced."""
    bench, default = bench_for(job, device), job.candidates[0]
    calls: dict[Candidate, timing.Calls] = {}
    errors: dict[Candidate, float] = {}
    for candidate in job.candidates:
        reporter.running([candidate])
        try:
            calls[candidate] = bench.calls(candidate)
            errors[candidate] = bench.checked_error(calls[candidate][0])
        except Exception as error:
            if candidate == default:
                raise
            bench.require_context()
            reporter.failed(candidate, describe(error))

    def race(
        candidates: list[Candidate], method: Callable[[list[Calls]], list[list[float]]]
    ) -> dict[Candidate, list[float]]:
        reporter.running(candidates)
        return dict(zip(candidates, method([calls[c] for c in candidates]), strict=True))

    ranking = list(errors)
    for rounds in (2, 8):
        times = race(ranking, partial(timing.race, rounds=rounds, span=100 * rounds))
        pace = {candidate: median(times[candidate]) for candidate in ranking}
        ranking = sorted(ranking, key=pace.__getitem__)[:FINALISTS]
        ranking = [c for c in ranking if pace[c] <= CLOSE * pace[ranking[0]]]
        if len(ranking) == 1:
            break

    winner, rivals = ranking[0], list(dict.fromkeys([default, ranking[0]]))
    reporter.running(rivals)
    peer = bench.peer()
    final = duel([*(calls[c] for c in rivals), *([peer.calls] if peer else [])])
    outcome = "default"
    if winner != default:
        outcome = judge(final[0], final[1], min_improvement)
    kept = default if outcome == "default" else winner
    time = median(final[rivals.index(kept)])
    return Row.make(
        Key(job.gpu.arch, job.gpu.sms, job.shape),
        kept.kernel.name,
        str(kept.config),
        us=time,
        tflops=roofline.operations(job.shape) / time / 1e6,
        gb_per_s=roofline.moved_bytes(job.shape) / time / 1e3,
        error=errors[kept],
        verdict=outcome,
        default_us=median(final[0]),
        torch_us=median(final[-1]) if peer else None,
    )


def describe(error: BaseException) -> str:
    return (str(error) or type(error).__name__).splitlines()[0]


ROUNDS, CALLS, SPAN = 3, 100, 50_000  # a round is 100 calls, or 50 ms if that is less


def duel(contenders: Sequence[Calls]) -> list[list[float]]:
    """A fresh measurement: the search's own would favour whichever was lucky in it."""
    return timing.race(contenders, ROUNDS, SPAN, CALLS)


def judge(default: Sequence[float], winner: Sequence[float], min_improvement: float) -> str:
    """From each one's time in every round. `min_improvement` is in percent."""
    if 100 * (1 - median(winner) / median(default)) >= min_improvement:
        return "improved"
    return "tie" if median(winner) <= median(default) and min(winner) <= min(default) else "default"
