"""What a sweep measured on one device, and its JSON and CSV files."""

import json
from dataclasses import asdict, astuple, dataclass, field, fields
from pathlib import Path

import torch

from cutegemm.formats.reading import MIB, read_object
from cutegemm.tools.tables import csv_line
from cutegemm.tools.timing import Timing

VERSION, MAX_BYTES = 1, 64 * MIB


@dataclass(frozen=True)
class Row:
    device: str
    format: str
    size: int | None  # of a square; None for any other shape
    kernel: str
    microseconds: float
    tflops: float
    error: float
    peak_tflops: float | None
    peer: str | None
    peer_tflops: float | None
    ratio: float | None  # above 1, cutegemm is faster
    m: int
    n: int
    k: int
    roofline_tflops: float | None = None


@dataclass
class Sweep:
    device: str
    memcpy_gb_per_s: float
    torch: str = str(torch.__version__)
    rows: list[Row] = field(default_factory=list)
    ops: dict[str, list[Timing]] = field(default_factory=dict)


def save_json(sweep: Sweep, path: Path) -> None:
    path.write_text(json.dumps({"version": VERSION, **asdict(sweep)}, indent=1) + "\n")


def save_csv(sweeps: list[Sweep], path: Path) -> None:
    rows = [[x.name for x in fields(Row)], *(astuple(row) for x in sweeps for row in x.rows)]
    path.write_text("".join(csv_line(row) + "\n" for row in rows), "utf-8")


def load(path: Path) -> Sweep:
    saved = read_object(path, MAX_BYTES, "a sweep")
    try:
        if saved["version"] > VERSION:
            raise ValueError("it comes from a newer cutegemm")
        # A square's row may give its size alone.
        rows = [Row(**dict.fromkeys("mnk", row["size"]) | row) for row in saved["rows"]]
        ops = {op: [Timing(**x) for x in found] for op, found in saved.get("ops", {}).items()}
        return Sweep(saved["device"], saved["memcpy_gb_per_s"], saved["torch"], rows, ops)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is not a sweep ({error}). Name a file that `sweep --json` wrote."
        ) from None
