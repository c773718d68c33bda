"""Fit the sm90 cost model to a `bench.survey` file, and check it on shapes left out."""

import argparse
import csv
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from bench.shapes import Shape
from bench.survey import operands
from cutegemm.dispatch import choice
from cutegemm.ops.explain import explain
from cutegemm.sm90.gemm import cost
from cutegemm.sm90.gemm.config import Sm90GemmConfig, mainloop_kind
from cutegemm.tools.tables import markdown_table

HELD_OUT = 4  # every fourth shape takes no part in the first fit
KEPT_PULL = 0.1  # toward the rates that earlier surveys gave
TILE_PULLS = [0.5, 0.5, 0.15]  # likewise, for each tile's corrections


class Timing(NamedTuple):
    config: Sm90GemmConfig
    work: cost.Work
    microseconds: float


def read(path: Path) -> dict[str, list[list[Timing]]]:
    """For each kind of main loop, the timings of each shape."""
    times: dict[tuple[str, int, Shape], dict[str, float]] = defaultdict(dict)
    with path.open() as file:
        for formats, count, m, n, k, config, microseconds, _ in csv.reader(file):
            times[formats, int(count), (int(m), int(n), int(k))][config] = float(microseconds)
    kinds = defaultdict(list)
    for case, timed in times.items():
        accumulate = "fast" if any("rounded" in config for config in timed) else "fp32"
        default = explain(*operands(*case, "meta"), accumulate=accumulate, gpu="H100")
        problem, gpu = default.problem, default.gpu
        configs = [p.config for p in choice.plans(problem, gpu, "sm90") if str(p.config) in timed]
        for kind in {mainloop_kind(problem, c.rounded) for c in configs}:
            own = [c for c in configs if mainloop_kind(problem, c.rounded) == kind]
            kinds[kind].append(
                [Timing(c, cost.work_of(problem, c, gpu), timed[str(c)]) for c in own]
            )
    return kinds


def fit(shapes: list[list[Timing]], prior: dict) -> tuple[cost.Rates, dict[str, list[float]]]:
    """It starts from the values in `prior`, and is pulled toward them."""
    rows = [timing for shape in shapes for timing in shape]
    tiles, tile_of = np.unique([cost.tile_name(row.config) for row in rows], return_inverse=True)
    shape_of = np.repeat(range(len(shapes)), [len(shape) for shape in shapes])
    work = cost.Work(*np.array([row.work for row in rows], float).T)
    measured = np.log([row.microseconds for row in rows])
    best = np.log([min(row.microseconds for row in shape) for shape in shapes])
    weight = 1 / (1 + 8 * (measured - best[shape_of]))  # errors matter most near the best
    weight *= 1 + np.minimum(np.exp(best[shape_of]) / 500, 1)  # and in long calls
    known, count = prior["corrections"], len(cost.Rates._fields)
    first = np.log(
        [*cost.Rates(**prior["rates"]), *(x for y in tiles for x in known.get(y, cost.UNCORRECTED))]
    )
    strength = [KEPT_PULL if name in prior["rates"] else 0.02 for name in cost.Rates._fields]
    strength += TILE_PULLS * len(tiles)

    def residuals(x: np.ndarray) -> np.ndarray:
        rates, corrections = cost.Rates(*np.exp(x[:count])), np.exp(x[count:]).reshape(-1, 3)
        error = np.log(cost.model_us(work, rates, corrections[tile_of].T)) - measured
        # The clock differs from shape to shape, and only the order within one counts.
        common = np.bincount(shape_of, weight**2 * error) / np.bincount(shape_of, weight**2)
        pull = (x - first) * strength
        return np.concatenate([weight * (error - 0.8 * common[shape_of]), pull])

    x = np.exp(least_squares(residuals, first, loss="soft_l1", f_scale=0.03, max_nfev=40).x)
    rates = cost.Rates(*(float(f"{rate:.4g}") for rate in x[:count]))
    found = zip(tiles.tolist(), x[count:].reshape(-1, 3).round(3).tolist(), strict=True)
    return rates, known | dict(found)


def losses(
    shapes: list[list[Timing]], rates: cost.Rates, corrections: dict[str, list[float]]
) -> np.ndarray:
    """For each shape, the time of the model's choice over the best time."""

    def estimate(row: Timing) -> float:
        return cost.corrected_us(row.config, row.work, rates, corrections)

    chosen = [min(shape, key=estimate).microseconds for shape in shapes]
    return np.divide(chosen, [min(row.microseconds for row in shape) for shape in shapes])


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.fit", description=__doc__)
    parser.add_argument("survey", type=Path)
    parser.add_argument("--afresh", action="store_true", help="forget the present rates")
    options, fitted, report = parser.parse_args(), json.loads(cost.FITTED.read_text()), []
    for kind, shapes in read(options.survey).items():
        prior = {"rates": {}, "corrections": {}} if options.afresh else fitted[kind]
        seen = [shape for number, shape in enumerate(shapes) if number % HELD_OUT]
        loss = 100 * (losses(shapes[::HELD_OUT], *fit(seen, prior)) - 1)
        report.append((kind, len(shapes), len(loss), float(loss.mean()), float(loss.max())))
        rates, corrections = fit(shapes, prior)
        fitted[kind] = {"rates": rates._asdict(), "corrections": corrections}
    text = re.sub(r"\[\s+(\S+)\s+(\S+)\s+(\S+)\s+\]", r"[\1 \2 \3]", json.dumps(fitted, indent=1))
    cost.FITTED.write_text(text + "\n")
    print(
        markdown_table(["main loop", "shapes", "left out", "mean loss, %", "worst loss, %"], report)
    )


if __name__ == "__main__":
    main()
