"""Finds the rows of a table that dispatch could not use. This needs no GPU."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from cutegemm.core.gpu import NAMED
from cutegemm.dispatch import choice, table
from cutegemm.dispatch.shape import Shape
from cutegemm.dispatch.table import Key, Row
from cutegemm.tools.cases import problem_of


def faults(path: Path) -> Iterator[str]:
    lines: dict[Key, int] = {}
    for row in table.read(path):
        first = lines.setdefault(row.key, row.line)
        fault = f"its key collides with that of line {first}" if first != row.line else _fault(row)
        if fault:
            yield f"{path}, line {row.line}: {fault}"


def _fault(row: Row) -> str | None:
    arch, sms, shape = row.key
    alike = next((gpu for gpu in NAMED.values() if gpu.arch == arch), None)
    if alike is None or sms < 1:
        return f"no known GPU is {arch} with {sms} SMs, so its config cannot be checked"
    try:
        problem = problem_of(shape)
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        return f"{shape} is no call of mm ({error})"
    if Shape.of(problem) != shape:
        return f"no call has the key {shape}; dispatch would look for {Shape.of(problem)}"
    if not choice.stored(problem, replace(alike, sms=sms), row.kernel, row.config):
        return f"{row.kernel} has no config {row.config!r} that can serve {shape}"
    return None
