"""Shape files: our own columns, or those of AITER's untuned CSVs."""

import csv
import io
import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from cutegemm.dispatch.shape import Shape
from cutegemm.dispatch.table import SHAPE_COLUMNS
from cutegemm.tools.cases import Request
from cutegemm.tools.shapes import cells

if TYPE_CHECKING:
    from _csv import Reader

MAX_ROWS, MAX_BYTES = 100_000, 64 * 2**20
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
    lines = _lines(path)
    top, delimiter, header = _find_header(path, lines)
    names = [_name(cell) for cell in header]
    if twice := [name for name in COLUMNS if names.count(name) > 1]:
        cell = header[names.index(twice[0])]
        raise ValueError(f"{path}, line {top}: the column {cell!r} is there twice. Remove one.")
    if unknown := [cell for cell in header if cell and _name(cell) not in COLUMNS]:
        print(f"note: {path}: ignoring the columns {', '.join(unknown)}", file=sys.stderr)
    for place, row in _rows(path, lines, top, delimiter):
        if row and COMMENT.match(row[0]):
            if sum(cell.lstrip("# ").isdigit() for cell in row) >= 3:
                print(f"note: {place}: skipping a shape that starts with #", file=sys.stderr)
        elif any(row) and list(map(_name, row)) != names:
            yield place, _request(place, header, row)


def write(shapes: list[Shape], file: TextIO) -> None:
    width = len(SHAPE_COLUMNS) - (not any(shape.options for shape in shapes))
    csv.writer(file, lineterminator="\n").writerows(row[:width] for row in (SHAPE_COLUMNS, *shapes))


def _lines(path: Path) -> list[str]:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    text = data.decode(json.detect_encoding(data), errors="replace")
    lines = io.StringIO(text.replace("\0", "\ufffd"), newline=None).readlines()
    if len(data) > MAX_BYTES or sum(bool(line.strip(" ,;\t\n")) for line in lines) > MAX_ROWS + 1:
        raise ValueError(f"{path} has over {MAX_ROWS:,} rows. Keep only the shapes that you run.")
    return lines


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Its line's number, its delimiter and its cells."""
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t":
            header = [cell.strip() for cell in next(_reader([line[:10_000]], delimiter))]
            if {"m", "n", "k"} <= set(map(_name, header)):
                return number, delimiter, header
    number, line = next(((n, line) for n, line in enumerate(lines, 1) if line.strip()), (1, ""))
    raise ValueError(
        f"{path} has no header with the columns M, N and K: line {number} is "
        f"{line.strip()[:60]!r}. Start a CSV file with the line M,N,K."
    )


def _request(place: str, header: list[str], row: list[str]) -> Request:
    if extra := next(filter(None, row[len(header) :]), None):
        raise ValueError(
            f"{place}: the cell {extra!r} has no column. Remove it, and any separators in numbers."
        )
    found = {}
    for title, cell in zip(header, row + [""] * len(header), strict=False):
        name = _name(title)
        if name in COLUMNS and (cell or name in ("m", "n", "k")):
            try:
                found[name] = COLUMNS[name](cell)
            except ValueError as error:
                raise ValueError(f"{place}: {title} is {cell!r}, but {error}.") from None
    if int(found.get("b", 1)) > 1:
        raise ValueError(f"{place}: B is '{found['b']}', but mm has no batches. Remove the row.")
    words = {name: value for name, value in found.items() if isinstance(value, str)}
    both = words.get("dtype") or words.get("qdtypew")
    if both in ("fp8", "int8") and found.get("scaleab", "qdtypew" in found):
        both += "_row"  # AITER scales each token and each channel
    m, n, k = (int(found[name]) for name in "mnk")
    return Request(
        m, n, k, words.get("formata", both), words.get("formatb", both), words.get("outdtype"),
        bool(found.get("bias")), words.get("options", ""),
    )  # fmt: skip


def _rows(
    path: Path, lines: list[str], top: int, delimiter: str
) -> Iterator[tuple[str, list[str]]]:
    reader, first = _reader(lines[top:], delimiter), top
    try:
        for row in reader:
            text = lines[first : top + reader.line_num]
            if len(text) > 1 and "".join(text).count('"') % 2:
                raise csv.Error("a quote is never closed")
            yield f"{path}, line {first + 1}", [cell.strip() for cell in row]
            first += len(text)
    except csv.Error as error:
        raise ValueError(f"{path}, line {first + 1}: {error}. Check its quotes.") from None


def _reader(lines: list[str], delimiter: str) -> "Reader":
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _name(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())
