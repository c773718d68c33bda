"""Prints results as CSV, and as Markdown tables that also line up in a terminal."""

import csv
import io
import re
from collections.abc import Iterable, Sequence


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(map(_cell, header)), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
    return "-" if value is None else re.sub(r"([\\|<\[`])", r"\\\1", _one_line(str(value)))


def csv_line(row: Iterable[object]) -> str:
    """Text that a spreadsheet would run as a formula gets the apostrophe that marks it as text."""
    cells = (re.sub(r"^(?=[-=+@])", "'", _one_line(x)) if isinstance(x, str) else x for x in row)
    csv.writer(line := io.StringIO(), lineterminator="").writerow(cells)
    return line.getvalue()


def _one_line(text: str) -> str:
    return " ".join(text.split())
