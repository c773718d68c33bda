"""Turns what a command line names into one list of shapes."""

import sys
from collections.abc import Iterable
from itertools import product
from pathlib import Path

import torch

from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import NAMED, gpu_of
from cutegemm.core.kernel import Problem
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


def from_experts(model: Model, tokens: list[int], formats: str | None) -> list[Shape]:
    """Both products of the model's `moe`, as this GPU runs them, or else an H100."""
    gpu = gpu_of(torch.device("cuda")) if torch.cuda.is_available() else NAMED["H100"]
    cases = product(parse_formats(formats or model.formats() or "bf16"), tokens)
    problems = [x for case in cases for x in model.experts().problems(*case, gpu)]
    return _tunable(problems, model.path)


def from_record(path: Path) -> list[Shape]:
    return _tunable([entry.problem for entry in record.read(path)], path)


def _tunable(problems: list[Problem], path: Path) -> list[Shape]:
    gemms = [x for x in problems if isinstance(x, GemmProblem) and tuned.is_tunable(x)]
    return _distinct(list(map(Shape.of, gemms)), path)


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
