"""Measure TFLOPS by format and size on this GPU, beside PyTorch's kernels."""

import argparse
from argparse import Namespace
from pathlib import Path

import torch

from cutegemm.tools.sweep import plot, results, run
from cutegemm.tools.sweep.report import report
from cutegemm.tools.sweep.results import Sweep


def publish(sweeps: list[Sweep], options: Namespace) -> None:
    print(text := report(sweeps))
    if options.json:
        results.save_json(sweeps[0], options.json)
    if options.csv:
        results.save_csv(sweeps, options.csv)
    if options.markdown:
        options.markdown.write_text(text + "\n", "utf-8")
    if options.plot:
        plot.save(sweeps, options.plot)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m cutegemm.sweep", description=__doc__)
    add = parser.add_argument
    add("--formats", help=f"bf16:nvfp4 names a pair (default: {run.FORMATS}; bf16 with --shapes)")
    add("--sizes", help="square sizes, such as 1024,4096")
    add("--by-m", action="store_true", help="also each M at N = K = 8192, as --plot does")
    add("--shapes", type=Path, metavar="FILE", help="CSV with the columns M, N and K")
    add("--ops", help=f"the other kernels: all, or any of {','.join(run.OPS)}")
    add("--merge", type=Path, nargs="+", metavar="JSON", help="report saved sweeps; times nothing")
    add("--json", type=Path, metavar="FILE", help="also write every measurement as JSON")
    add("--csv", type=Path, metavar="FILE", help="also write every product as CSV")
    add("--markdown", type=Path, metavar="FILE", help="also write the tables")
    add("--plot", type=Path, metavar="FILE", help="also draw TFLOPS; needs matplotlib")
    options = parser.parse_args(arguments)
    if options.merge and any(
        vars(options)[x] for x in ("formats", "sizes", "shapes", "ops", "json")
    ):
        parser.error("--merge goes only with --csv, --markdown and --plot")
    device, failures = "cuda" if torch.cuda.is_available() else "cpu", list[str]()
    try:
        sweeps = [results.load(path) for path in options.merge or []]
        ops = run.parse_ops(options.ops, device)
        cases = [] if sweeps else run.cases_of(options, device)
        if options.plot:
            plot.check_path(options.plot)
        for file in filter(None, (options.json, options.csv, options.markdown, options.plot)):
            file.open("a").close()  # fail now, not after the measuring
        if not sweeps:
            sweep, failures = run.measure(cases, ops, device)
            sweeps = [sweep] if sweep.rows or sweep.ops else []
        if sweeps:
            publish(sweeps, options)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if failures:
        parser.exit(1, "".join(f"error: {failure}\n" for failure in failures))


if __name__ == "__main__":
    main()
