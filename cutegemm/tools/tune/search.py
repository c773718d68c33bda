"""Tunes one shape: checks each candidate, times those that are right, and gives the verdict."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from statistics import median
from typing import Protocol

import torch
from torch import Tensor

from cutegemm.dispatch import binding
from cutegemm.dispatch.shape import Shape
from cutegemm.dispatch.table import Key, Row
from cutegemm.formats.quantized import Matrix
from cutegemm.ops.arguments import check
from cutegemm.tools import compare, roofline, timing
from cutegemm.tools.cases import mm_options, operand_a, operand_b, values
from cutegemm.tools.timing import Calls
from cutegemm.tools.tune.candidates import Candidate, Job

TOLERANCE = 1e-2  # on the worst error over the largest value; rounding to BF16 gives up to 4e-3
FINALISTS, CLOSE = 5, 1.06  # how many get a closer look, and how near the best they must be


class Reporter(Protocol):
    """Sends progress to the process that supervises the search."""

    def running(self, candidates: list[Candidate]) -> None: ...

    def failed(self, candidate: Candidate, reason: str) -> None: ...


class Bench:
    """One shape's inputs, and the right answer."""

    def __init__(self, job: Job, device: str) -> None:
        shape, self.job = job.shape, job
        self.a, self.options = operand_a(shape, device), mm_options(shape, device)
        self.b, weights = _weights(shape._replace(m=0), device)
        self.out = torch.empty(shape[:2], dtype=self.options["out_dtype"], device=device)
        sets = timing.input_sets(self.a, self.b, written=self.out.nbytes)
        self.args = [check(a, b, **self.options).args(self.out) for a, b in sets]
        self.expected = _product(values(self.a), weights, self.options["bias"])
        self.largest = _largest(self.expected)

    def calls(self, candidate: Candidate) -> timing.Calls:
        launch = binding.with_steps(self.job.problem, self.job.trial(candidate))
        return [partial(launch, args) for args in self.args]

    def checked_error(self, call: Callable[[], object]) -> float:
        self.out.fill_(torch.nan if self.out.is_floating_point() else -(2**31))
        call()
        error = _largest(self.out - self.expected) / self.largest
        if not error < TOLERANCE:
            raise ArithmeticError(f"its result is wrong, by {error:.2g} of the largest value")
        return error


def tune(job: Job, device: str, min_improvement: float, reporter: Reporter) -> Row:
    """It reports which candidates it is about to run, so that a crash or a hang can be traced."""
    bench, default = Bench(job, device), job.candidates[0]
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
            bench.largest = _largest(bench.expected)  # raises too, if the GPU's context is lost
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
    peer = compare.same_work(job.shape.formats, bench.a, bench.b, **bench.options)
    final = duel([*(calls[c] for c in rivals), *([peer.calls] if peer else [])])
    outcome = "default"
    if winner != default:
        outcome = judge(final[0], final[1], min_improvement)
    kept = default if outcome == "default" else winner
    time = median(final[rivals.index(kept)])
    return Row.make(
        Key(job.gpu.arch, job.gpu.sms, job.shape), kept.kernel.name, str(kept.config), us=time,
        tflops=roofline.operations(job.shape) / time / 1e6,
        gb_per_s=roofline.moved_bytes(job.shape) / time / 1e3, error=errors[kept], verdict=outcome,
        default_us=median(final[0]), torch_us=median(final[-1]) if peer else None,
    )  # fmt: skip


def describe(error: BaseException) -> str:
    return (str(error) or type(error).__name__).splitlines()[0]


@lru_cache(1)  # shapes come a layer at a time
def _weights(layer: Shape, device: str) -> tuple[Matrix, Tensor]:
    b = operand_b(layer, device)
    return b, values(b)


def _product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """This uses TF32, which is far quicker, and still well inside the tolerance."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        return a @ b if bias is None else torch.addmm(bias.float(), a, b)
    finally:
        matmul.fp32_precision = before


def _largest(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, torch.inf))


ROUNDS, CALLS, SPAN = 3, 100, 50_000  # a round is 100 calls, or 50 ms if that is less


def duel(contenders: Sequence[Calls]) -> list[list[float]]:
    """A fresh measurement: the search's own would favour whichever was lucky in it."""
    return timing.race(contenders, ROUNDS, SPAN, CALLS)


def judge(default: Sequence[float], winner: Sequence[float], min_improvement: float) -> str:
    """From each one's time in every round. `min_improvement` is in percent."""
    if 100 * (1 - median(winner) / median(default)) >= min_improvement:
        return "improved"
    return "tie" if median(winner) <= median(default) and min(winner) <= min(default) else "default"
