"""The file that `CUTEGEMM_RECORD` names: one line of JSON for each distinct call."""

import json
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cutegemm.core import settings
from cutegemm.core.gemm import GemmProblem
from cutegemm.dispatch.choice import Plan

VERSION = 1


class Entry(NamedTuple):
    problem: GemmProblem
    kernel: str | None  # what `kernel=` forced
    config: str | None  # the text of a forced config


def note(problem: GemmProblem, forced: str | Plan | None) -> None:
    if path := settings.record_file():
        if isinstance(forced, Plan):
            _append(path, Entry(problem, forced.kernel, str(forced.config)))
        else:
            _append(path, Entry(problem, forced, None))


def read(path: Path) -> list[Entry]:
    entries = []
    for number, line in enumerate(path.read_text(errors="replace").splitlines(), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            if fields["version"] > VERSION:
                raise ValueError("it comes from a newer cutegemm")
            problem = GemmProblem.from_dict(fields["problem"])
            entries.append(Entry(problem, fields["kernel"], fields["config"]))
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{path}, line {number}, is not a recorded call ({error}). "
                "Name a file that a run with CUTEGEMM_RECORD=FILE wrote."
            ) from None
    return list(dict.fromkeys(entries))


@cache
def _append(path: Path, entry: Entry) -> None:
    fields = {"version": VERSION, **entry._asdict(), "problem": asdict(entry.problem)}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:  # one short write, so processes can share the file
        file.write(json.dumps(fields) + "\n")
