"""Time every promising config on many shapes, for `bench.fit` to fit the cost model to."""

import argparse
import csv
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from bench.shapes import GEMM_SUITE, Shape, assorted, middle_suite, model_suite
from cutegemm.core.gpu import gpu_of
from cutegemm.dispatch import binding, choice
from cutegemm.tools import compare, timing
from cutegemm.tools.cases import check_mm, example, gemm_args, parse_formats, values
from cutegemm.tools.compare import checked_error

FORMATS = "bf16,fp8_row,fp8_block,bf16:nvfp4,int4_group,fp8_row:int4_group,fp8_row:mxfp4"


def survey(
    formats: str, shape: Shape, most: int, accumulate: str = "fp32"
) -> Iterator[list[object]]:
    """One row for each of the `most` configs that the present model likes best."""
    a, b = example(formats, *shape, "cuda")
    sets, checked = timing.input_sets(a, b), check_mm(a, b, accumulate=accumulate)
    plans = choice.plans(checked.problem, gpu_of(a.device), "sm90")
    plans = [plan for plan in plans if plan.kernel != "sm90.gemv"]  # which is not fitted
    # Neither schedule may crowd out the other, or the fit could not compare them.
    streamed = [plan for plan in plans if plan.config.stream_k][: most // 3]
    chosen = streamed + [plan for plan in plans if not plan.config.stream_k][: most - len(streamed)]
    plans = [plan for plan in chosen if plan.microseconds < 1.5 * plans[0].microseconds]
    out = torch.empty(shape[:2], dtype=checked.dtype, device="cuda")
    expected = values(a) @ values(b)
    contenders = []
    for plan in plans:
        launch = binding.bind(plan, forced=True)
        contenders.append([partial(launch, gemm_args(out, *operands)) for operands in sets])
        out.fill_(torch.nan)
        contenders[-1][0]()
        checked_error(out, expected)
    peer = compare.baseline(formats, a, b)
    times = np.array(timing.race([*contenders, peer.calls], rounds=12, span=300))
    pace = times.mean(0)  # of each round, as the clock wanders
    *ours, theirs = np.median(times / pace, 1) * np.median(pace)
    for plan, time in zip(plans, ours, strict=True):
        yield [formats, *shape, plan.config, f"{time:.2f}", f"{theirs:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.survey", description=__doc__)
    add = parser.add_argument
    add("file", type=Path, help="gains rows of formats, M, N, K, config, µs and cuBLAS's µs")
    add("--formats", default=FORMATS, help="default: %(default)s, which cover each main loop")
    add("--seed", type=int, default=1)
    add("--configs", type=int, default=12, help="the most to time for one shape")
    add("--accumulate", default="fp32", help='"fast" gives fp8_row:mxfp4 another main loop')
    add("--least-m", type=int, default=1, help="leave out the shapes with fewer rows")
    options = parser.parse_args()
    shapes = GEMM_SUITE + model_suite(options.seed, 13) + assorted(options.seed, 40)
    shapes += middle_suite(options.seed, 4)
    shapes = [shape for shape in shapes if shape[0] >= options.least_m]
    with options.file.open("a", newline="") as file:
        for formats in parse_formats(options.formats):
            for shape in tqdm(shapes, formats):
                csv.writer(file).writerows(
                    survey(formats, shape, options.configs, options.accumulate)
                )


if __name__ == "__main__":
    main()
