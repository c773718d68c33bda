"""Shape files: our own columns, or those of AITER's untuned CSVs."""

import csv
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from cutegemm.dispatch.shape import Shape
from cutegemm.dispatch.table import SHAPE_COLUMNS
from cutegemm.formats.spreadsheet import Spreadsheet, column
from cutegemm.tools.cases import Request
from cutegemm.tools.shapes import cells

MAX_ROWS = 100_000
COMMENT = re.compile(r"#(?![A-Z]{3}|N/A|#+$)")  # and not a spreadsheet's #VALUE!
# By name, in lower case and with letters only.
COLUMNS: dict[str, Callable[[str], int | str]] = {
    **dict.fromkeys(("m", "n", "k", "b"), cells.size),
    **dict.fromkeys(("formata", "formatb", "dtype", "qdtypew"), cells.format),
    **dict.fromkeys(("bias", "scaleab"), cells.truth),
    "outdtype": cells.dtype,
    "options": cells.options,
}


def read(path: Path) -> Iterator[tuple[str, Request]]:
    """Yields each row, together with its file and line."""
    sheet = Spreadsheet.read(path, "mnk", MAX_ROWS)
    if not sheet.top:
        number, line = sheet.first_line()
        raise ValueError(
            f"{path} has no header with the columns M, N and K: line {number} is {line!r}. "
            "Start a CSV file with the line M,N,K."
        )
    top, header = sheet.top, sheet.header
    names = [column(cell) for cell in header]
    if twice := [name for name in COLUMNS if names.count(name) > 1]:
        cell = header[names.index(twice[0])]
        raise ValueError(f"{path}, line {top}: the column {cell!r} is there twice. Remove one.")
    if unknown := [cell for cell in header if cell and column(cell) not in COLUMNS]:
        print(f"note: {path}: ignoring the columns {', '.join(unknown)}", file=sys.stderr)
    for number, row in sheet.rows():
        place = f"{path}, line {number}"
        if COMMENT.match(row[0]):
            if sum(cell.lstrip("# ").isdigit() for cell in row) >= 3:
                print(f"note: {place}: skipping a shape that starts with #", file=sys.stderr)
        elif list(map(column, row)) != names:
            yield place, _request(place, header, row)


def write(shapes: list[Shape], file: TextIO) -> None:
    width = len(SHAPE_COLUMNS) - (not any(shape.options for shape in shapes))
    csv.writer(file, lineterminator="\n").writerows(row[:width] for row in (SHAPE_COLUMNS, *shapes))


def _request(place: str, header: list[str], row: list[str]) -> Request:
    if extra := next(filter(None, row[len(header) :]), None):
        raise ValueError(
            f"{place}: the cell {extra!r} has no column. Remove it, and any separators in numbers."
        )
    found = {}
    for title, cell in zip(header, row + [""] * len(header), strict=False):
        name = column(title)
        if name in COLUMNS and (cell or name in ("m", "n", "k")):
            try:
                found[name] = COLUMNS[name](cell)
            except ValueError as error:
                raise ValueError(f"{place}: {title} is {cell!r}, but {error}.") from None
    if int(found.get("b", 1)) > 1:
        raise ValueError(
            f"{place}: B is '{found['b']}', but batched products are not tuned. Remove the row."
        )
    words = {name: value for name, value in found.items() if isinstance(value, str)}
    both = words.get("dtype") or words.get("qdtypew")
    if both in ("fp8", "int8") and found.get("scaleab", "qdtypew" in found):
        both += "_row"  # AITER scales each token and each channel
    m, n, k = (int(found[name]) for name in "mnk")
    return Request(
        m,
        n,
        k,
        words.get("formata", both),
        words.get("formatb", both),
        words.get("outdtype"),
        bool(found.get("bias")),
        words.get("options", ""),
    )
