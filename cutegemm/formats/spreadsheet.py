"""Reads a CSV file as people and spreadsheets save it, with any delimiter and letter case."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from cutegemm.formats.reading import MIB, read_bytes

MAX_BYTES, MAX_LINES = (
    64 * MIB,
    2**20 + 2**10,
)  # a spreadsheet has 2**20 rows, and may save them all
MAX_TITLE_LINES = 1000  # those above the header that are not blank
BLANK = " ,;\t\n"


class Spreadsheet(NamedTuple):
    path: Path
    lines: list[str]
    top: int  # the number of the header's line, or 0 if none has the columns that are needed
    delimiter: str
    header: list[str]

    @staticmethod
    def read(path: Path, needed: Collection[str], max_rows: int) -> "Spreadsheet":
        """The header is the first line with these columns, which are named as `column` gives."""
        data = read_bytes(path, MAX_BYTES)
        text = io.StringIO(data.decode(json.detect_encoding(data), errors="replace"), newline=None)
        if text.getvalue().count("\n") > MAX_LINES:
            raise ValueError(f"{path} is over the limit of {MAX_LINES:,} lines. Remove blank ones.")
        lines = text.readlines()
        filled = [number for number, line in enumerate(lines, 1) if line.strip(BLANK)]
        if len(filled) > max_rows + 1:
            raise ValueError(
                f"{path} has over {max_rows:,} rows. Keep only the shapes that you run."
            )
        for number in filled[:MAX_TITLE_LINES]:
            for delimiter in ",;\t":
                header = next(_rows(path, [lines[number - 1][:10_000]], 0, delimiter))[1]
                if set(needed) <= set(map(column, header)):
                    return Spreadsheet(path, lines, number, delimiter, header)
        return Spreadsheet(path, lines, 0, ",", [])

    def first_line(self) -> tuple[int, str]:
        """The number and the start of the first line that is not blank."""
        filled = ((number, line.strip()) for number, line in enumerate(self.lines, 1))
        return next(((number, line[:60]) for number, line in filled if line.strip(BLANK)), (1, ""))

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not blank, with the number of its first line."""
        return (x for x in _rows(self.path, self.lines, self.top, self.delimiter) if any(x[1]))


def column(title: str) -> str:
    """A column's name, in lower case and with only its letters and digits."""
    return re.sub(r"[\W_]", "", title.lower())


def _rows(
    path: Path, lines: list[str], top: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    reader, first = csv.reader(lines[top:], delimiter=delimiter, skipinitialspace=True), top
    try:
        for row in reader:
            text = lines[first : top + reader.line_num]
            if len(text) > 1 and "".join(text).count('"') % 2:
                raise csv.Error("a quote is never closed")
            yield first + 1, [cell.strip() for cell in row]
            first += len(text)
    except csv.Error as error:
        raise ValueError(f"{path}, line {first + 1}: {error}. Check that it is CSV.") from None
