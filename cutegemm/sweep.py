"""Measure TFLOPS by format and size on this GPU, beside PyTorch's kernels."""

import argparse
import csv
import json
from dataclasses import asdict, dataclass, fields
from itertools import product
from pathlib import Path

import torch
from tqdm import tqdm

from cutegemm.jit.build import KernelUnavailableError
from cutegemm.measure import peers
from cutegemm.measure.cases import example, parse_formats
from cutegemm.measure.compare import compare, copy_bandwidth
from cutegemm.measure.tables import table
from cutegemm.ops.explain import explain

FORMATS = "bf16,fp16,fp8_tensor,fp8_row,fp8_block,int8_row,mxfp8,mxfp4,nvfp4"
BEST_OF = [*range(4096, 8192, 512), *range(8192, 15361, 1024)]
BY_SIZE = [1024, 2048, 4096, 8192]
ON_CPU = [128, 256]


@dataclass(frozen=True)
class Row:
    device: str
    format: str
    size: int
    kernel: str
    microseconds: float
    tflops: float
    error: float
    peak_tflops: float | None
    peer: str | None
    peer_tflops: float | None
    ratio: float | None  # above 1, cutegemm is faster


def measure(formats: str, size: int, device: str, with_peer: bool) -> Row:
    a, b = example(formats, size, size, size, device)
    plan, peer = explain(a, b), None
    if with_peer and device == "cuda":
        peer = peers.same_format(formats, a, b) or peers.baseline(formats, a, b)
    result, work = compare(a, b, [peer]), 2 * size**3 / 1e6
    return Row(
        plan.gpu.name if device == "cuda" else "CPU reference",
        formats,
        size,
        plan.kernel,
        result.microseconds,
        work / result.microseconds,
        result.error,
        plan.gpu.peak(plan.problem.a.dtype),
        peer.name if peer else None,
        work / result.peer_microseconds[peer.name] if peer else None,
        result.ratios[peer.name] if peer else None,
    )


def report(rows: list[Row], bandwidth: float, best_of: list[int], by_size: list[int]) -> str:
    formats = list(dict.fromkeys(row.format for row in rows))
    best = [
        max((r.tflops for r in rows if r.format == name and r.size in best_of), default=None)
        for name in formats
    ]
    details = [
        (r.format, r.size, r.kernel, r.tflops, r.peer, r.peer_tflops, r.ratio, r.peak_tflops)
        for r in rows
        if r.size in by_size
    ]
    return "\n\n".join(
        [
            f"Best TFLOPS over square sizes {min(best_of)} to {max(best_of)}",
            table(["device", "memcpy GB/s", *formats], [(rows[0].device, bandwidth, *best)]),
            "By size (a ratio above 1 means that cutegemm is faster)",
            table(
                ["format", "size", "kernel", "TFLOPS", "PyTorch", "its TFLOPS", "ratio", "peak"],
                details,
            ),
        ]
    )


def save(rows: list[Row], bandwidth: float, json_file: Path | None, csv_file: Path | None) -> None:
    if json_file:
        head = {"version": 1, "device": rows[0].device, "torch": torch.__version__}
        body = {"memcpy_gb_per_s": bandwidth, "rows": [asdict(row) for row in rows]}
        json_file.write_text(json.dumps(head | body, indent=1) + "\n")
    if csv_file:
        with csv_file.open("w", newline="") as file:
            writer = csv.DictWriter(file, [field.name for field in fields(Row)])
            writer.writeheader()
            writer.writerows(map(asdict, rows))


def parse_sizes(text: str, formats: list[str]) -> list[int]:
    cells = [cell.strip() for cell in text.split(",")]
    if not all(cell.isdecimal() and int(cell) > 0 for cell in cells):
        raise ValueError(f"--sizes takes positive integers, as in 1024,4096, not {text!r}.")
    sizes = sorted(set(map(int, cells)))
    for name, size in product(formats, sizes):
        example(name, size, size, size, "meta")  # MX and NVFP4 refuse some
    return sizes


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m cutegemm.sweep", description=__doc__)
    add = parser.add_argument
    add("--formats", default=FORMATS, help="bf16:nvfp4 names a pair (default: %(default)s)")
    add("--sizes", help="square sizes for both tables, such as 1024,4096")
    add("--json", type=Path, metavar="FILE", help="also write every measurement as JSON")
    add("--csv", type=Path, metavar="FILE", help="also write every measurement as CSV")
    options = parser.parse_args(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    best_of, by_size = (BEST_OF, BY_SIZE) if device == "cuda" else (ON_CPU, ON_CPU)
    try:
        formats = parse_formats(options.formats)
        if options.sizes is not None:
            best_of = by_size = parse_sizes(options.sizes, formats)
        for file in filter(None, (options.json, options.csv)):
            file.open("a").close()  # fail now, not after the measuring
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if device == "cpu":
        print("No GPU was found. These figures time the CPU reference, not a kernel.\n")

    bandwidth, rows, failures = copy_bandwidth(device), [], []
    cases = list(product(formats, sorted({*best_of, *by_size})))
    for name, size in tqdm(cases, "measuring", mininterval=1):
        try:
            rows.append(measure(name, size, device, size in by_size))
        except (ArithmeticError, KernelUnavailableError, torch.OutOfMemoryError) as error:
            failures.append(f"{name} at {size}: {error}")
    if rows:
        print(report(rows, bandwidth, best_of, by_size))
        save(rows, bandwidth, options.json, options.csv)
    if failures:
        parser.exit(1, "".join(f"error: {failure}\n" for failure in failures))


if __name__ == "__main__":
    main()
