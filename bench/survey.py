"""Time every promising config on many shapes, for `bench.fit` to fit the cost model to."""

import argparse
import csv
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from bench.shapes import (
    GEMM_SUITE,
    Shape,
    assorted,
    batches,
    middle_suite,
    model_suite,
    small_layers,
)
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu, gpu_of
from cutegemm.dispatch import binding, choice
from cutegemm.dispatch.choice import Plan
from cutegemm.formats.quantized import Matrix
from cutegemm.tools import compare, timing
from cutegemm.tools.cases import check_mm, example, gemm_args, parse_formats, values
from cutegemm.tools.compare import checked_error

FORMATS = "bf16,fp8_row,fp8_block,bf16:nvfp4,int4_group,fp8_row:int4_group,fp8_row:mxfp4"
CONFIGS_OF_A_BUILD = 2  # they differ in their width or their splits of K


def operands(formats: str, count: int, shape: Shape, device: str) -> tuple[Matrix, Matrix]:
    """A batch is in BF16."""
    if count == 1:
        return example(formats, *shape, device)
    a, weight = (torch.randn(count, x, shape[2], device=device).bfloat16() for x in shape[:2])
    return a, weight.mT


def promising(problem: GemmProblem, gpu: Gpu, most: int) -> list[Plan]:
    """Those that the present model likes best. No build may crowd out the others."""
    plans, seen = [], Counter()
    for plan in choice.plans(problem, gpu, "sm90"):
        seen[plan.config.compiled] += 1
        if plan.kernel != "sm90.gemv" and seen[plan.config.compiled] <= CONFIGS_OF_A_BUILD:
            plans.append(plan)
    streamed = [plan for plan in plans if plan.config.stream_k][: most // 6]
    chosen = streamed + [plan for plan in plans if not plan.config.stream_k][: most - len(streamed)]
    return [plan for plan in chosen if plan.microseconds < 1.5 * plans[0].microseconds]


def survey(formats: str, count: int, shape: Shape, plans: list[Plan]) -> Iterator[list[object]]:
    """One row for each plan."""
    a, b = operands(formats, count, shape, "cuda")
    sets, expected = timing.input_sets(a, b), (values(a) @ values(b)).flatten(0, -2)
    out = torch.empty(
        expected.shape, dtype=getattr(torch, plans[0].problem.out_dtype), device="cuda"
    )
    contenders = []
    for plan in plans:
        launch = binding.bind(plan, forced=True)
        contenders.append([partial(launch, gemm_args(out, *each)) for each in sets])
        out.fill_(torch.nan)
        contenders[-1][0]()
        checked_error(out, expected)
    peer = (
        compare.baseline(formats, a, b) if count == 1 else compare.attempt("bmm", torch.bmm, a, b)
    )
    times = np.array(timing.race([*contenders, peer.calls], rounds=8, span=300))
    pace = times.mean(0)  # of each round, as the clock wanders
    *ours, theirs = np.median(times / pace, 1) * np.median(pace)
    for plan, time in zip(plans, ours, strict=True):
        yield [formats, count, *shape, plan.config, f"{time:.2f}", f"{theirs:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.survey", description=__doc__)
    add = parser.add_argument
    add("file", type=Path, help="gains rows of formats, batch, M, N, K, config, µs and cuBLAS's µs")
    add("--formats", default=FORMATS, help="default: %(default)s, which cover each main loop")
    add("--seed", type=int, default=1)
    add("--configs", type=int, default=12, help="the most to time for one shape")
    add("--accumulate", default="fp32", help='"fast" gives fp8_row:mxfp4 another main loop')
    add("--least-m", type=int, default=1, help="leave out the shapes with fewer rows")
    options = parser.parse_args()
    shapes = GEMM_SUITE + model_suite(options.seed, 13) + assorted(options.seed, 40)
    shapes += middle_suite(options.seed, 4) + small_layers(options.seed, 30)
    shapes = [shape for shape in shapes if shape[0] >= options.least_m]
    with options.file.open("a", newline="") as file:
        for formats in parse_formats(options.formats):
            cases = [(1, shape) for shape in shapes] + batches(options.seed, 24) * (
                formats == "bf16"
            )
            for case in tqdm(cases, formats):
                a, b = operands(formats, *case, "meta")
                problem = check_mm(a, b, accumulate=options.accumulate).problem
                plans = promising(problem, gpu_of(torch.device("cuda")), options.configs)
                csv.writer(file).writerows(survey(formats, *case, plans))


if __name__ == "__main__":
    main()
