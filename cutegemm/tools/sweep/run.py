"""Chooses the cases of a sweep, then checks and times each one."""

from argparse import Namespace
from typing import NamedTuple

import torch
from tqdm import tqdm

from cutegemm.core.build import KernelUnavailableError
from cutegemm.dispatch.shape import Shape
from cutegemm.ops.explain import explain
from cutegemm.tools import roofline
from cutegemm.tools.cases import Request, mm_options, operand_a, operand_b, parse_formats
from cutegemm.tools.compare import baseline, compare, copy_bandwidth, same_format, same_work
from cutegemm.tools.shapes import gather
from cutegemm.tools.sweep import attention, layers, lora, memory_bound, moe
from cutegemm.tools.sweep.results import Row, Sweep

FORMATS = "bf16,fp16,fp8_tensor,fp8_row,fp8_block,int8_row,mxfp8,mxfp4,nvfp4,int4_group"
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
    "moe": moe.layers,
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
            sweep.rows.append(measure_product(shape, device, name, is_square, with_peer))
        except FAILURES as error:
            label = f"{shape.kind} at {shape.m}" if is_square else shape
            failures.append(f"{label}: {error}")
    for op in ops:
        try:
            sweep.ops[op] = list(tqdm(OPS[op](), op, mininterval=1, disable=None))
        except FAILURES as error:
            failures.append(f"{op}: {error}")
    return sweep, failures


def measure_product(shape: Shape, device: str, name: str, is_square: bool, with_peer: bool) -> Row:
    a, b, options = operand_a(shape, device), operand_b(shape, device), mm_options(shape, device)
    plan, peer = explain(a, b, **options), None
    if with_peer and device == "cuda":
        peer = (
            same_work(shape.formats, a, b, **options)
            or same_format(shape.formats, a, b)
            or baseline(shape.formats, a, b)
        )
    result, work = compare(a, b, [peer], **options), roofline.operations(shape) / 1e6
    least = roofline.least_microseconds(shape, plan.gpu)
    return Row(
        name,
        shape.kind,
        shape.m if is_square else None,
        plan.kernel,
        result.microseconds,
        work / result.microseconds,
        result.error,
        roofline.peak_tflops(shape, plan.gpu),
        peer.name if peer else None,
        work / result.peer_microseconds[peer.name] if peer else None,
        result.ratios[peer.name] if peer else None,
        shape.m,
        shape.n,
        shape.k,
        work / least if least else None,
    )
