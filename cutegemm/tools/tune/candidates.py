"""What the tuner tries for a shape, and the compiling of it all beforehand."""

from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from cutegemm.core.build import Build, torch_cuda
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel
from cutegemm.dispatch import choice
from cutegemm.dispatch.choice import Plan
from cutegemm.dispatch.registry import KERNELS, matching
from cutegemm.dispatch.self_check import Trial
from cutegemm.dispatch.shape import Shape
from cutegemm.jit.pool import build_all
from cutegemm.tools.cases import check_mm, gemm_args, mm_options, operand_a, operand_b, problem_of
from cutegemm.triton_fallback.gemm.config import TritonGemmConfig

USUAL_COUNT = 24
OUTSIDERS = 8  # a back end that dispatch would not choose gets this many times fewer


@dataclass(frozen=True)
class Candidate:
    name: str  # only this identifies it, so that it can be compared across processes
    kernel: Kernel = field(compare=False)
    config: Hashable = field(compare=False)

    @staticmethod
    def of(plan: Plan) -> "Candidate":
        return Candidate(f"{plan.kernel} {plan.config}", KERNELS[plan.kernel], plan.config)

    def __str__(self) -> str:
        return self.name


class Job(NamedTuple):
    shape: Shape
    problem: GemmProblem
    gpu: Gpu
    candidates: list[Candidate]  # the first is dispatch's own choice

    def trial(self, candidate: Candidate) -> Trial:
        """The candidate, with the part of the problem that its kernel does itself."""
        kernel, config = candidate.kernel, candidate.config
        return Trial(kernel, kernel.fused(self.problem, config, self.gpu), config, self.gpu)

    def builds(self) -> list[Build]:
        trials = map(self.trial, self.candidates)
        return [build for x in trials for build in x.kernel.builds(x.problem, x.config, x.gpu)]


def job_for(shape: Shape, gpu: Gpu, tables: Sequence[Path], count: int = USUAL_COUNT) -> Job:
    """From each back end, the candidates with the best estimates."""
    problem = problem_of(shape)
    plans = [choice.choose(problem, gpu, tables=tables)]
    own = choice.plans(problem, gpu)
    for folder in dict.fromkeys(name.split(".")[0] for name in KERNELS):
        if own[0].kernel in (names := matching(folder)):
            plans += [plan for plan in own if plan.kernel in names][:count]
        else:
            plans += choice.plans(problem, gpu, folder)[: max(count // OUTSIDERS, 1)]
    return Job(shape, problem, gpu, list(dict.fromkeys(map(Candidate.of, plans))))


def compile_all(jobs: Sequence[Job], workers: int) -> None:
    """What fails here fails again when it is tried, and is recorded then."""
    build_all((b for job in jobs for b in job.builds()), torch_cuda(), workers, tolerant=True)
    if torch.cuda.is_available():
        import triton

        with ThreadPoolExecutor(workers) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for job in jobs:
                _submit_to_triton(job)


def _submit_to_triton(job: Job) -> None:
    if job.problem.experts:  # these compile in their first call
        return
    operands = operand_a(job.shape, "meta"), operand_b(job.shape, "meta")
    checked = check_mm(*operands, **(options := mm_options(job.shape, "meta")))
    out = torch.empty(checked.shape, dtype=checked.dtype, device="meta")
    for each in job.candidates:
        if isinstance(each.config, TritonGemmConfig):
            with suppress(Exception):
                each.kernel.bind(job.problem, each.config, job.gpu)(
                    gemm_args(out, *operands, options["bias"])
                )
