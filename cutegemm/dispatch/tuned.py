"""Finds the tuned rows that apply to a problem."""

import warnings
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

from cutegemm.core import settings
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.dispatch import table
from cutegemm.dispatch.shape import Shape
from cutegemm.dispatch.table import Key, Row
from cutegemm.formats.numeric import ceil_div


def tables(gpu: Gpu) -> list[Path]:
    """The user's table, then the shipped one. The CPU has neither."""
    user = settings.tuned_table() if gpu.vendor != "cpu" else None
    return [path for path in (user, _shipped(table.SHIPPED, gpu.arch)) if path]


@cache
def _shipped(folder: Path, arch: str) -> Path | None:
    return path if (path := folder / f"{arch}.csv").exists() else None


def is_tunable(problem: GemmProblem) -> bool:
    """Under `batch_invariant`, M must not decide the kernel. A table's keys lack the rest."""
    quantizes_out = problem.out_format and not problem.experts
    is_unusual = problem.low_rank or problem.batches or problem.tf32 or quantizes_out
    return bool(problem.m * problem.n * problem.k) and not (problem.batch_invariant or is_unusual)


def bucket(m: int) -> int:
    """The largest M whose row may stand in for this one. A wider gap would change the best tile."""
    step = 16 if m <= 128 else 32 if m <= 512 else 128
    return ceil_div(m, step) * step


def rows_for(problem: GemmProblem, gpu: Gpu, path: Path) -> Iterator[Row]:
    """The row for this M, then those for a larger M in the same bucket."""
    if not is_tunable(problem):
        return
    rows = rows_by_layer(path, gpu).get(Shape.of(problem)._replace(m=0), [])
    for row in rows[bisect_left(rows, problem.m, key=lambda row: row.key.shape.m) :]:
        if row.key.shape.m > bucket(problem.m):
            return
        # Where tuning found nothing better, it says nothing about another M.
        if row.key.shape.m == problem.m or row.cells.get("verdict") != "default":
            yield row


def rows_by_layer(path: Path, gpu: Gpu) -> dict[Shape, list[Row]]:
    """This GPU's rows, sorted by M, under their shapes with an M of 0."""
    try:
        status = path.stat()
        return _load(path, (status.st_ino, status.st_mtime_ns), gpu.arch, gpu.sms)
    except OSError as error:
        warn_once(path, f"It cannot be read ({error.strerror}). Check CUTEGEMM_TUNED.")
        return {}


def describe(path: Path, row: Row, m: int) -> str:
    name = "the shipped table" if path.parent == table.SHIPPED else f"your table, {path}"
    return name + f", from its row for M={row.key.shape.m}" * (row.key.shape.m != m)


@cache
def warn_once(path: Path, reason: str) -> None:
    warnings.warn(f"cutegemm is passing over rows of the table {path}. {reason}", stacklevel=2)


@lru_cache(8)
def _load(path: Path, stamp: object, arch: str, sms: int) -> dict[Shape, list[Row]]:
    try:
        rows = table.read(path)
    except ValueError as error:
        warn_once(path, str(error))
        return {}
    layers = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.key):
        if row.key == Key(arch, sms, row.key.shape):
            layers[row.key.shape._replace(m=0)].append(row)
    if rows and not layers and path.parent != table.SHIPPED:
        theirs = f"{rows[0].key.arch} with {rows[0].key.sms} SMs"
        warn_once(path, f"They are for {theirs}, not {arch} with {sms}. Tune again on this GPU.")
    return layers
