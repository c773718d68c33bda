"""Tunes many shapes into a table. The table is also the record that a later run resumes from."""

import csv
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from time import monotonic

import torch
from tqdm import tqdm

from cutegemm.core.files import append_line, earlier_lines
from cutegemm.core.gpu import Gpu, gpu_of
from cutegemm.dispatch import table, tuned
from cutegemm.dispatch.shape import Shape
from cutegemm.dispatch.table import Key, Row
from cutegemm.tools import roofline
from cutegemm.tools.tables import csv_line, markdown_table
from cutegemm.tools.tune import candidates
from cutegemm.tools.tune.candidates import Candidate, Job
from cutegemm.tools.tune.worker import UntunableError, Worker

SAVE_SECONDS = 2  # each save rewrites the whole table


class Failures:
    """The candidates that were passed over, in a CSV file beside the table."""

    def __init__(self, out: Path) -> None:
        self.path, self.new = out.with_name(f"{out.stem}.failures.csv"), 0

    def without_known(self, jobs: Sequence[Job]) -> list[Job]:
        """A run that resumes does not wait for the same hang again."""
        # Each line is read alone, because one that was cut short may leave a quote open.
        rows = (next(csv.reader([line])) for line in earlier_lines(self.path) if line)
        known = {tuple(cells[:3]) for cells in rows if len(cells) > 3}

        def others(job: Job) -> list[Candidate]:
            return [c for c in job.candidates[1:] if self._key(job, c) not in known]

        return [job._replace(candidates=[job.candidates[0], *others(job)]) for job in jobs]

    def record(self, job: Job, candidate: Candidate, reason: str) -> None:
        self.new += 1
        if not (lines := earlier_lines(self.path)):
            append_line(self.path, "gpu,shape,candidate,reason")
        elif "".join(lines).count('"') % 2:
            append_line(self.path, '"')  # other readers would take the next rows into that cell
        append_line(self.path, csv_line((*self._key(job, candidate), reason)))

    @staticmethod
    def _key(job: Job, candidate: Candidate) -> tuple[str, ...]:
        return job.gpu.name, str(job.shape), str(candidate)


def tune(shapes: list[Shape], out: Path, options: Namespace, device: str) -> list[str]:
    """Tunes the shapes that `out` lacks, prints a report, and returns the errors."""
    gpu, failures = gpu_of(torch.device(device)), Failures(out)
    keys = {Key(gpu.arch, gpu.sms, shape) for shape in shapes}
    table.update(out, [])  # fail now, not after the first shape
    done = set() if options.retune else keys & {row.key for row in table.read(out)}
    if done:
        print(f"{len(done)} shapes already have rows. --retune tunes them again.", file=sys.stderr)
    # The default is what dispatch would choose with no table of the user's, and without `out`.
    shipped = [path for path in tuned.tables(gpu) if path.parent == table.SHIPPED]
    shipped = [path for path in shipped if path.resolve() != out.resolve()]
    by_layer = sorted((key.shape for key in keys - done), key=lambda shape: (shape[1:], shape.m))
    jobs = [candidates.job_for(shape, gpu, shipped, options.candidates) for shape in by_layer]
    jobs = jobs if options.retune else failures.without_known(jobs)
    candidates.compile_all(jobs, options.jobs)
    errors = tune_all(jobs, Worker(device, options.min_improvement, options.timeout), out, failures)
    if rows := [row for row in table.read(out) if row.key in keys]:
        print(report(rows, gpu), f"To use the table, set CUTEGEMM_TUNED={out.resolve()}", sep="\n")
    if failures.new:
        print(f"{failures.new} candidates were passed over. {failures.path} says why.")
    return errors


def tune_all(jobs: Sequence[Job], worker: Worker, out: Path, failures: Failures) -> list[str]:
    """Returns what went wrong with each shape that got no row."""
    unsaved: list[Row] = []
    errors, saved_at = [], monotonic()
    try:
        for job in tqdm(jobs, "tuning", unit="shape", mininterval=1):
            try:
                unsaved.append(worker.tune(job, partial(failures.record, job)))
            except UntunableError as error:
                errors.append(f"{job.shape}: {error}")
            if monotonic() > saved_at + SAVE_SECONDS:
                table.update(out, unsaved)
                unsaved, saved_at = [], monotonic()
    finally:
        table.update(out, unsaved)
        worker.stop()
    return errors


HEADER = "M", "N", "K", "formats", "verdict", "default µs", "tuned µs", "PyTorch µs"


def report(rows: Sequence[Row], gpu: Gpu) -> str:
    times = [(row.figure("default_us"), row.figure("us")) for row in rows]
    gain = geometric_mean([old / new if old and new else 1 for old, new in times])
    counts = Counter(row.cells.get("verdict") for row in rows)
    lines = [_line(row, gpu) for row in rows]
    return (
        f"{markdown_table([*HEADER, 'roofline %', 'config'], lines)}\n\n"
        f"{counts['improved']} improved, {counts['tie']} tied and {counts['default']} kept the "
        f"default. The geometric mean gain is {100 * (gain - 1):.1f}%."
    )


def _line(row: Row, gpu: Gpu) -> tuple[object, ...]:
    shape, time = row.key.shape, row.figure("us")
    least = roofline.least_microseconds(shape, gpu)
    return (
        *shape[:3],
        shape.kind,
        row.cells.get("verdict"),
        row.figure("default_us"),
        time,
        row.figure("torch_us"),
        100 * least / time if least and time else None,
        f"{row.kernel} {row.config}",
    )
