"""Runs the exact tests, the sweep and the tuner on this GPU, and writes one report to send us."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
FORMATS = "bf16,fp8_row,fp8_block,int8_row,mxfp8,nvfp4,bf16:mxfp4,int4_group"
TESTS = "tests/ops/mm", *(f"tests/ops/test_{x}.py" for x in ("grouped", "moe", "lora", "decode"))
ROWS, WEIGHTS = (1, 16, 128, 512, 4096), ((4096, 4096), (14336, 4096))


def steps(options: argparse.Namespace, folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Each step's title, and the module that it runs with its arguments."""
    formats, shapes = ["--formats", options.formats], folder / "shapes.csv"
    lines = (f"{m},{n},{k}\n" for m, (n, k) in product(options.rows, WEIGHTS))
    shapes.write_text("M,N,K\n" + "".join(lines))
    yield "Self-checks", ["cutegemm.doctor", *formats]
    yield "Exact tests", ["pytest", "-q", "-n", "auto", "--tb=short", *options.tests]
    yield "Sweep", ["cutegemm.sweep", *formats]
    if torch.cuda.is_available():
        table = ["--shapes", str(shapes), "--out", str(folder / "tuned.csv")]
        yield "Tuning", ["cutegemm.tune", *formats, *table]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.report", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("report.md"), help="default: %(default)s")
    add("--formats", default=FORMATS, help="default: %(default)s")
    add("--rows", nargs="+", type=int, default=ROWS, help="the values of M to tune")
    add("--tests", nargs="+", default=TESTS, help="default: those of the products and of decoding")
    options, failed = parser.parse_args(arguments), []
    with options.out.open("w", encoding="utf-8") as report, tempfile.TemporaryDirectory() as folder:
        for title, command in steps(options, Path(folder)):
            print(f"{title} ...", flush=True)
            child = subprocess.run(
                [sys.executable, "-m", *command],
                cwd=ROOT,
                text=True,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            failed += [title] * bool(child.returncode)
            outcome = "failed" if child.returncode else "passed"
            print(f"## {title}: {outcome}\n\n```\n{child.stdout}```\n", file=report, flush=True)
        for table in Path(folder).glob("tuned*.csv"):
            print(f"## {table.name}\n\n```\n{table.read_text()}```\n", file=report)
    print(f"Wrote {options.out}. Please attach it to an issue.")
    if failed:
        parser.exit(1, f"These steps failed: {', '.join(failed)}.\n")


if __name__ == "__main__":
    main()
