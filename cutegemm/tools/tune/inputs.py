"""The inputs that a shape's candidates are checked and timed on, and the right answer."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import cast

import torch
from torch import Tensor

from cutegemm.core.gemm import GemmArgs
from cutegemm.dispatch import binding
from cutegemm.dispatch.shape import Shape
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.operand import Operand
from cutegemm.formats.quantized import Matrix, as_operand
from cutegemm.stages import Bias
from cutegemm.tools import compare, timing
from cutegemm.tools.cases import (
    DISTINCT_EXPERTS,
    GroupedCase,
    gemm_args,
    mm_options,
    operand_a,
    operand_b,
    values,
)
from cutegemm.tools.tune.candidates import Candidate, Job

TOLERANCE = 1e-2  # on the worst error over the largest value; rounding to BF16 gives up to 4e-3
FP8_TOLERANCE, ROUTINGS = 0.08, 4


def bench_for(job: Job, device: str) -> "Bench":
    return (GroupedBench if job.problem.experts else Bench)(job, device)


class Bench:
    tolerance = TOLERANCE

    def __init__(self, job: Job, device: str) -> None:
        shape, self.job = job.shape, job
        self.a, self.options = operand_a(shape, device), mm_options(shape, device)
        self.b, weights = _weights(shape._replace(m=0), device)
        self.out = torch.empty(shape[:2], dtype=self.options["out_dtype"], device=device)
        sets = timing.input_sets(self.a, self.b, written=self.out.nbytes)
        self.args = [gemm_args(self.out, a, b, self.options["bias"]) for a, b in sets]
        self.expected = _product(values(self.a), weights, self.options["bias"])
        self.largest = _largest(self.expected)

    def calls(self, candidate: Candidate) -> timing.Calls:
        launch = binding.with_steps(self.job.problem, self.job.trial(candidate))
        return [partial(launch, args) for args in self.args]

    def checked_error(self, call: Callable[[], object]) -> float:
        self.out.view(torch.uint8).fill_(0xFF)  # which every float reads as NaN
        call()
        error = _largest(self.result() - self.expected) / self.largest
        if not error < self.tolerance:
            raise ArithmeticError(f"its result is wrong, by {error:.2g} of the largest value")
        return error

    def result(self) -> Tensor:
        return self.out

    def peer(self) -> compare.Peer | None:
        return compare.same_work(self.job.shape.formats, self.a, self.b, **self.options)

    def require_context(self) -> None:
        """Raises if a candidate has taken the GPU's context with it."""
        _largest(self.expected)


class GroupedBench(Bench):
    """Each set of arguments has its own random routing, so few rows do not find experts in L2."""

    def __init__(self, job: Job, device: str) -> None:
        (problem, a, b, after), self.job = GroupedCase.of(job.shape, device), job
        count, (m, n) = b.shape[0], problem.out_shape
        self.out = torch.empty(m, n, dtype=getattr(torch, problem.out_dtype), device=device)
        self.parts = Operand(FORMATS["fp32"], self.out)
        if problem.out_format:
            self.parts = Operand.empty_like(self.out, FORMATS[problem.out_format])
            self.out, self.tolerance = self.parts.data, FP8_TOLERANCE
        product = self.out, as_operand(a), as_operand(b), after, cast(Tensor, self.parts.scale)
        self.args = []
        for _ in range(ROUTINGS):
            ids, rows = torch.randint(count, [m], device=device), torch.arange(m, device=device)
            routing: tuple[Tensor, Tensor | None] = ids, None
            if "unsorted" not in job.shape.options:
                ids, rows = ids.sort()
                tokens = (rows // problem.top_k).int() if problem.top_k else None
                routing = ids.bincount(minlength=count).cumsum(0).int(), tokens
            self.args.insert(0, GemmArgs(*product, None, *routing))
        x = values(a)[rows // problem.top_k] if problem.top_k else values(a)
        self.expected = x.new_empty(m, n)
        for i in range(min(count, DISTINCT_EXPERTS)):
            own = ids % DISTINCT_EXPERTS == i
            result = _product(x[own], values(b.mT[i]).T, None)
            for stage in after:  # every expert has the same bias
                result = (Bias(stage.bias[0]) if isinstance(stage, Bias) else stage).reference(
                    result
                )
            self.expected[own] = result
        self.largest = _largest(self.expected)

    def result(self) -> Tensor:
        return self.parts.values(torch.float32)

    def peer(self) -> compare.Peer | None:
        return None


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
