"""The file that `CUTEGEMM_RECORD` names, which has one line of JSON for each distinct problem."""

import json
import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cutegemm.core import settings
from cutegemm.core.files import append_line, earlier_lines, read_lines
from cutegemm.core.kernel import Problem
from cutegemm.dispatch.choice import KernelOption, as_forced
from cutegemm.dispatch.registry import PROBLEM_TYPES
from cutegemm.migrations.records import upgrade_call

# Version 1 had no "op", because it held only GEMMs. Up to version 2, no GEMM quantised its input.
VERSION = 4
LINE_START = '{"version": '


class Entry(NamedTuple):
    problem: Problem
    kernel: str | None  # what `kernel=` forced
    config: str | None  # the text of a forced config
    version: int = VERSION


def note(problem: Problem, kernel: KernelOption) -> None:
    if path := settings.record_file():
        _append(path, Entry(problem, *as_forced(kernel)))


def read(path: Path) -> list[Entry]:
    entries = []
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        if _is_torn(line):
            warnings.warn(f"{path}, line {number}, was cut short, and is left out.", stacklevel=2)
            continue
        try:
            fields = json.loads(line)
            if fields["version"] > VERSION:
                raise ValueError("it comes from a newer cutegemm")
            op, given = upgrade_call(fields.get("op", "gemm"), fields["problem"])
            problem = PROBLEM_TYPES[op].from_dict(given)
            for key in ("kernel", "config"):
                if not isinstance(fields[key], str | None):
                    raise ValueError(f"{key} must be text")
            entries.append(Entry(problem, fields["kernel"], fields["config"], fields["version"]))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(
                f"{path}, line {number}, is not a recorded call ({error}). "
                "Name a file that a run with CUTEGEMM_RECORD=FILE wrote."
            ) from None
    return list(dict.fromkeys(entries))


def _is_torn(line: str) -> bool:
    """Whether it is the start of an entry, as a run that was killed leaves it."""
    is_entry = line.startswith(LINE_START) or LINE_START.startswith(line)
    return is_entry and line.count("{") > line.count("}")


@cache
def _append(path: Path, entry: Entry) -> None:
    fields = {"version": VERSION, "op": entry.problem.op, **entry._asdict()}
    if (line := json.dumps(fields, default=vars)) not in _earlier_lines(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        append_line(path, line)


@cache
def _earlier_lines(path: Path) -> set[str]:
    return set(earlier_lines(path))
