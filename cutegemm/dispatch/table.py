"""Tuned tables: CSV files with a row for each GPU and shape. docs/tuning.md has the format."""

import csv
import io
from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from cutegemm.core.files import write_atomically
from cutegemm.dispatch.shape import Shape
from cutegemm.formats.spreadsheet import Spreadsheet, column

VERSION, MAX_ROWS = 1, 500_000
SHIPPED = Path(__file__).with_name("tables")
SHAPE_COLUMNS = ("M", "N", "K", "format_a", "format_b", "out_dtype", "bias", "options")
NEEDED = ("version", "arch", "sms", *SHAPE_COLUMNS, "kernel", "config")
FIGURES = ("us", "tflops", "gb_per_s", "error", "verdict", "default_us", "torch_us")


class Key(NamedTuple):
    arch: str
    sms: int
    shape: Shape


class Row(NamedTuple):
    """It keeps its cells as text, so that a rewrite changes none of them."""

    key: Key
    cells: dict[str, str]
    line: int = 0

    @staticmethod
    def make(key: Key, kernel: str, config: str, **figures: float | str | None) -> "Row":
        values = VERSION, key.arch, key.sms, *key.shape, kernel, config
        cells = dict(zip(NEEDED, values, strict=True)) | figures
        return Row(key, {name: _text(value) for name, value in cells.items()})

    @property
    def kernel(self) -> str:
        return self.cells["kernel"]

    @property
    def config(self) -> str:
        return self.cells["config"]

    def figure(self, name: str) -> float | None:
        try:
            return float(self.cells[name].replace(",", "."))
        except (KeyError, ValueError):
            return None


def read(path: Path) -> list[Row]:
    sheet = Spreadsheet.read(path, [column(name) for name in NEEDED], MAX_ROWS)
    known = {column(name): name for name in (*NEEDED, *FIGURES)}
    header = [known.get(column(title), title) for title in sheet.header]
    number, text = sheet.first_line()
    rows = []
    try:
        if text and not header:
            raise ValueError(f"no header has the columns {', '.join(NEEDED)}")
        for number, cells in sheet.rows():
            if any(cells[len(header) :]):
                raise ValueError("it has more cells than the header")
            named = zip_longest(header, cells[: len(header)], fillvalue="")
            rows.append(_row({name: cell for name, cell in named if name or cell}, number))
    except ValueError as error:
        raise ValueError(
            f"{path}, line {number}, is not part of a tuned table: {error}. "
            "Correct it, or name a file that `python -m cutegemm.tune` wrote."
        ) from None
    return rows


def update(path: Path, rows: Iterable[Row]) -> None:
    """Adds rows, in place of those with the same keys. A reader sees all of them or none."""
    new, path = {row.key: row for row in rows}, path.resolve()
    with FileLock(f"{path}.lock"):  # shards on one machine may share a table
        kept = [row for row in read(path) if row.key not in new] if path.exists() else []
        ordered = sorted([*kept, *new.values()], key=lambda row: order(row.key))
        columns = dict.fromkeys([*NEEDED, *FIGURES, *(x for row in ordered for x in row.cells)])
        text = io.StringIO()
        writer = csv.DictWriter(text, list(columns), lineterminator="\n")
        writer.writeheader()
        writer.writerows(row.cells for row in ordered)
        write_atomically(path, text.getvalue().encode())


def order(key: Key) -> tuple[int, int, int, Key]:
    return key.shape.n, key.shape.k, key.shape.m, key


def _row(cells: dict[str, str], line: int) -> Row:
    if int(cells["version"]) > VERSION:
        raise ValueError(f"version {cells['version']} comes from a newer cutegemm")
    m, n, k, a, b, out_dtype, bias, options = (cells[name] for name in SHAPE_COLUMNS)
    if bias.lower() not in ("true", "false"):
        raise ValueError(f"bias is {bias!r}, not True or False")
    shape = Shape(int(m), int(n), int(k), a, b, out_dtype, bias.lower() == "true", options)
    return Row(Key(cells["arch"], int(cells["sms"]), shape), cells, line)


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 1000 else f"{value:.4g}"
    return "" if value is None else str(value)
