"""Measure TFLOPS by format and size on this GPU, beside PyTorch's kernels."""

import argparse
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from cutegemm.core.build import KernelUnavailableError
from cutegemm.dispatch.shape import Shape
from cutegemm.tools.cases import Request, parse_formats
from cutegemm.tools.compare import copy_bandwidth
from cutegemm.tools.shapes import gather
from cutegemm.tools.sweep import attention, layers, lora, memory_bound, plot, results, run
from cutegemm.tools.sweep.report import report
from cutegemm.tools.sweep.results import Sweep

FORMATS = "bf16,fp16,fp8_tensor,fp8_row,fp8_block,int8_row,mxfp8,mxfp4,nvfp4"
BEST_OF = [*range(4096, 8192, 512), *range(8192, 15361, 1024)]
BY_SIZE = [1024, 2048, 4096, 8192]
ON_CPU = [128, 256]
PLOTTED_LAYER = {"cuda": 8192, "cpu": 128}  # its N and K, and its largest M
OPS = {
    "quantize": memory_bound.quantisers,
    "linear": layers.block_fp8,
    "conv1d": memory_bound.convolutions,
    "gated_delta": memory_bound.gated_delta,
    "lora": lora.layers,
    "attention": attention.prefill,
    "decode": attention.decode,
    "grouped": layers.experts,
    "llama": layers.block,
}
FAILURES = ArithmeticError, KernelUnavailableError, torch.OutOfMemoryError


class Case(NamedTuple):
    shape: Shape
    is_square: bool = False
    with_peer: bool = True


def parse_sizes(text: str) -> list[int]:
    cells = [cell.strip() for cell in text.split(",")]
    if not all(cell.isdecimal() and int(cell) > 0 for cell in cells):
        raise ValueError(f"--sizes takes positive integers, as in 1024,4096, not {text!r}.")
    return sorted(set(map(int, cells)))


def parse_ops(text: str | None, device: str) -> list[str]:
    names = [] if text is None else [name.strip().lower() for name in text.split(",")]
    if not set(names) <= {*OPS, "all"}:
        raise ValueError(f"--ops takes all, or any of {','.join(OPS)}, not {text!r}.")
    if names and device == "cpu":
        raise ValueError("--ops needs a GPU, and none was found.")
    return [name for name in OPS if name in names or "all" in names]


def cases_of(options: Namespace, device: str) -> list[Case]:
    listed = gather.from_file(options.shapes, options.formats) if options.shapes else []
    cases = [Case(shape) for shape in listed]
    if options.sizes is None and (listed or (options.ops and options.formats is None)):
        return cases
    best_of, by_size = (BEST_OF, BY_SIZE) if device == "cuda" else (ON_CPU, ON_CPU)
    if options.sizes is not None:
        best_of = by_size = parse_sizes(options.sizes)
    for name in parse_formats(FORMATS if options.formats is None else options.formats):
        for size in sorted({*best_of, *by_size}):
            (shape,) = Request(size, size, size).shapes([name])
            cases.append(Case(shape, True, size in by_size))
        if (options.plot or options.by_m) and not listed:
            side = PLOTTED_LAYER[device]
            rows = [2**i for i in range(side.bit_length())]
            cases += [Case(shape._replace(m=m, n=side, k=side)) for m in rows]
    return cases


def measure(cases: list[Case], ops: list[str], device: str) -> tuple[Sweep, list[str]]:
    """The sweep, and what went wrong in it."""
    if device == "cpu":
        print("No GPU was found. These figures time the CPU reference, not a kernel.\n")
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU reference"
    sweep, failures = Sweep(name, copy_bandwidth(device)), []
    for shape, is_square, with_peer in tqdm(cases, "measuring", mininterval=1, disable=not cases):
        try:
            sweep.rows.append(run.measure(shape, device, name, is_square, with_peer))
        except FAILURES as error:
            label = f"{shape.kind} at {shape.m}" if is_square else shape
            failures.append(f"{label}: {error}")
    for op in ops:
        try:
            sweep.ops[op] = list(tqdm(OPS[op](), op, mininterval=1, disable=None))
        except FAILURES as error:
            failures.append(f"{op}: {error}")
    return sweep, failures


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
    add("--formats", help=f"bf16:nvfp4 names a pair (default: {FORMATS}; bf16 with --shapes)")
    add("--sizes", help="square sizes, such as 1024,4096")
    add("--by-m", action="store_true", help="also each M at N = K = 8192, as --plot does")
    add("--shapes", type=Path, metavar="FILE", help="CSV with the columns M, N and K")
    add("--ops", help=f"the other kernels: all, or any of {','.join(OPS)}")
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
        ops, cases = parse_ops(options.ops, device), [] if sweeps else cases_of(options, device)
        if options.plot:
            plot.check_path(options.plot)
        for file in filter(None, (options.json, options.csv, options.markdown, options.plot)):
            file.open("a").close()  # fail now, not after the measuring
        if not sweeps:
            sweep, failures = measure(cases, ops, device)
            sweeps = [sweep] if sweep.rows or sweep.ops else []
        if sweeps:
            publish(sweeps, options)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if failures:
        parser.exit(1, "".join(f"error: {failure}\n" for failure in failures))


if __name__ == "__main__":
    main()
