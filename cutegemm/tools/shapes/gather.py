"""Turns what a command line names into one list of shapes."""

import sys
from collections.abc import Iterable
from pathlib import Path

from cutegemm.core.gemm import GemmProblem
from cutegemm.dispatch import record, tuned
from cutegemm.dispatch.shape import Shape
from cutegemm.tools.cases import Request, parse_formats
from cutegemm.tools.shapes import files
from cutegemm.tools.shapes.models import Model


def from_file(path: Path, formats: str | None) -> list[Shape]:
    return _filled(files.read(path), formats, path)


def from_model(model: Model, rows: list[int], fused: bool, formats: str | None) -> list[Shape]:
    requests = [(str(model.path), request) for request in model.requests(rows, fused)]
    return _filled(requests, formats or model.formats(), model.path)


def from_record(path: Path) -> list[Shape]:
    problems = [x.problem for x in record.read(path) if isinstance(x.problem, GemmProblem)]
    return _distinct(list(map(Shape.of, filter(tuned.is_tunable, problems))), path)


def _filled(
    requests: Iterable[tuple[str, Request]], formats: str | None, path: Path
) -> list[Shape]:
    names, shapes, gaps = parse_formats(formats or "bf16"), [], False
    for place, request in requests:
        gaps |= request.has_gap
        try:
            shapes += request.shapes(names)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    if gaps and not formats:
        print(f"note: taking bf16 where {path} names no format. See --formats.", file=sys.stderr)
    if shapes and formats and not gaps:
        print(f"note: {path} names all its formats, so --formats is not used.", file=sys.stderr)
    return _distinct(shapes, path)


def _distinct(shapes: list[Shape], path: Path) -> list[Shape]:
    if not shapes:
        raise ValueError(f"{path} holds no shapes. Add a row with an M, an N and a K.")
    return list(dict.fromkeys(shapes))
