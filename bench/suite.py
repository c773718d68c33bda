"""Time `mm` on a suite of shapes, beside torch, and DeepGEMM and QuACK where installed."""

import argparse
import os
from collections.abc import Iterator
from statistics import geometric_mean
from typing import NamedTuple

import torch
from tqdm import tqdm

import cutegemm
from bench.peers import deep_gemm, quack
from bench.shapes import GEMM_SUITE, WEIGHT_SUITE, Shape, middle_suite, model_suite
from cutegemm.tools import compare as peers
from cutegemm.tools.cases import example, parse_formats
from cutegemm.tools.compare import Comparison, compare
from cutegemm.tools.tables import markdown_table
from cutegemm.tools.timing import size_in_bytes

FORMATS = "bf16,fp8_tensor,fp8_row,fp8_block,int8_row"
WEIGHT_FORMATS = "bf16:mxfp4,bf16:nvfp4"


class Result(NamedTuple):
    shape: Shape
    config: str
    timing: Comparison
    roofline: float | None  # the share of the GPU's peak compute or bandwidth, whichever binds


def run(formats: str, shapes: list[Shape], all_peers: bool, **options: object) -> Iterator[Result]:
    for m, n, k in tqdm(shapes, formats, disable=None):
        a, b = example(formats, m, n, k, "cuda")
        others = [peers.baseline(formats, a, b)]
        if all_peers:
            others += [make(formats, a, b) for make in (peers.same_format, deep_gemm, quack)]
        plan, timing = cutegemm.explain(a, b, **options), compare(a, b, others, **options)
        peak, bandwidth, share = plan.gpu.peak(plan.problem.a.dtype), plan.gpu.bandwidth, None
        if peak and bandwidth:
            moved = size_in_bytes(a) + size_in_bytes(b) + 2 * m * n
            least = max(2 * m * n * k / peak / 1e6, moved / bandwidth / 1e3)
            share = least / timing.microseconds
        yield Result((m, n, k), str(plan.config), timing, share)


def report(formats: str, results: list[Result]) -> str:
    names = list(dict.fromkeys(name for result in results for name in result.timing.ratios))
    rows = [
        (*r.shape, r.config, r.timing.microseconds, r.roofline, *map(r.timing.ratios.get, names))
        for r in results
    ]
    lines = [formats, markdown_table(["M", "N", "K", "config", "µs", "roofline", *names], rows)]
    for name in names:
        ratios = [r.timing.ratios[name] for r in results if name in r.timing.ratios]
        lines.append(
            f"{formats} against {name}: geometric mean {geometric_mean(ratios):.3f}, "
            f"least {min(ratios):.3f}, {sum(x < 0.9 for x in ratios)} of {len(ratios)} under 0.90"
        )
    return "\n".join(lines) + "\n"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.suite", description=__doc__)
    add = parser.add_argument
    add("suite", nargs="?", default="gemm", choices=("gemm", "model", "middle", "weights"))
    add("--formats", help=f"default: {FORMATS}, or {WEIGHT_FORMATS} for weights")
    add("--seed", type=int, default=100, help="of the values of M; the cost model saw others")
    add("--draws", type=int, default=10, help="values of M for each layer")
    add("--batch-invariant", action="store_true")
    add("--kernel", help="force a back end, such as triton, or sm80 on an H100")
    add("--baseline-only", action="store_true", help="leave out every other peer")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    os.environ["CUTEGEMM_STRICT"] = "1"
    suites = {"gemm": GEMM_SUITE, "weights": WEIGHT_SUITE}
    drawn = middle_suite if options.suite == "middle" else model_suite
    shapes = suites.get(options.suite) or drawn(options.seed, options.draws)
    default = WEIGHT_FORMATS if options.suite == "weights" else FORMATS
    print(f"{torch.cuda.get_device_name()}. A ratio is the peer's time over ours.\n")
    for formats in parse_formats(options.formats or default):
        chosen = {"batch_invariant": options.batch_invariant, "kernel": options.kernel}
        results = run(formats, shapes, not options.baseline_only, **chosen)
        print(report(formats, list(results)), flush=True)


if __name__ == "__main__":
    main()
