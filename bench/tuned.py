"""Time a table's rows afresh against the cost model's choices, and list any that lose."""

import argparse
import os
from pathlib import Path
from statistics import geometric_mean, median

import torch
from tqdm import tqdm

from cutegemm.core.gpu import Gpu, gpu_of
from cutegemm.dispatch import choice, table
from cutegemm.dispatch.shape import Shape
from cutegemm.dispatch.table import Row
from cutegemm.tools import timing
from cutegemm.tools.cases import problem_of
from cutegemm.tools.tune.candidates import Candidate, Job
from cutegemm.tools.tune.inputs import bench_for

LOSS = 1.02


def gains(row: Row, shape: Shape, gpu: Gpu) -> list[float]:
    """The default's time over the row's, in two measurements; or none, if they are one config."""
    problem = problem_of(shape)
    default = choice.choose(problem, gpu, tables=[])
    tuned = choice.named(problem, gpu, row.kernel, row.config) or default
    if tuned == default:
        return []
    rivals = [Candidate.of(default), Candidate.of(tuned)]
    bench = bench_for(Job(shape, problem, gpu, rivals), "cuda")
    return [timing.ratio(*timing.race(list(map(bench.calls, rivals)))) for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.tuned", description=__doc__)
    parser.add_argument("table", type=Path, nargs="?", default=table.SHIPPED / "sm90.csv")
    parser.add_argument("--below", type=int, default=0, help="time an M this far below each row's")
    options = parser.parse_args()
    os.environ["CUTEGEMM_STRICT"] = "1"
    gpu = gpu_of(torch.device("cuda"))
    rows = sorted(table.read(options.table), key=lambda row: row.key.shape[1:])
    rows = [row for row in rows if row.key.shape.m > options.below]
    changed = []
    for row in tqdm([row for row in rows if row.cells["verdict"] != "default"], disable=None):
        shape = row.key.shape._replace(m=row.key.shape.m - options.below)
        if found := gains(row, shape, gpu):
            changed.append(median(found))
            if max(found) < 1 / LOSS:
                print(f"{shape} loses twice: {found[0]:.3f}, {found[1]:.3f}")
    overall = geometric_mean(changed + [1.0] * (len(rows) - len(changed)))
    print(
        f"{len(changed)} of {len(rows)} rows differ from the default. Geometric mean gain: "
        f"{geometric_mean(changed):.3f} over those, from {min(changed):.3f} to {max(changed):.3f}, "
        f"and {overall:.3f} over all."
    )


if __name__ == "__main__":
    main()
