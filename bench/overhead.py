"""Host time: of a warm call, of a cached first call, and of building a kernel."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch

import cutegemm
from cutegemm.core.build import torch_cuda
from cutegemm.jit import cache
from cutegemm.tools.cases import example
from cutegemm.tools.tables import markdown_table

FORMATS = ["bf16", "fp8_block", "bf16:nvfp4"]
SHAPE = 16, 512, 512  # so small that the GPU keeps up with the host


def warm_calls() -> str:
    x, weight = example("bf16", *SHAPE, "cuda")
    a: Any
    b: Any
    a, b = example("fp8_block", *SHAPE, "cuda")
    data_a, data_b, scale_a, scale_b = a.data, b.data, a.scale, b.scale
    calls: dict[str, Callable[[], Any]] = {
        "torch.mm": lambda: torch.mm(x, weight),
        "mm, BF16": lambda: cutegemm.mm(x, weight),
        "mm, FP8 with raw block scales": lambda: cutegemm.mm(data_a, data_b, scale_a, scale_b),
        "mm, two Quantized": lambda: cutegemm.mm(a, b),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(31):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(500):
                call()
            times[name].append((time.perf_counter() - start) / 500 * 1e6)
    return markdown_table(
        ["warm call", "µs"], [(name, median(each)) for name, each in times.items()]
    )


def first_call(formats: str) -> float:
    operands = example(formats, 4096, 4096, 4096, "cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    cutegemm.mm(*operands)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def first_build(formats: str) -> float:
    """Importing the compiler is included."""
    (build,) = cutegemm.explain(*example(formats, 4096, 4096, 4096, "meta"), gpu="H100").builds()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        cache.ensure(build, torch_cuda(), Path(folder))
        return time.perf_counter() - start


def in_new_process(function: str, formats: str) -> float:
    program = f"from bench.overhead import {function}; print({function}({formats!r}))"
    return float(subprocess.check_output([sys.executable, "-c", program]))


def main() -> None:
    if torch.cuda.is_available():
        print(warm_calls(), end="\n\n")
        for name in FORMATS:
            first_call(name)  # fills the cache
        rows = [(name, in_new_process("first_call", name)) for name in FORMATS]
        print(markdown_table(["cached first call", "s"], rows), end="\n\n")
    if find_spec("cutlass"):
        times = {name: [in_new_process("first_build", name) for _ in range(5)] for name in FORMATS}
        builds = [(name, median(each), max(each)) for name, each in times.items()]
        print(markdown_table(["first build", "median s", "most s"], builds))


if __name__ == "__main__":
    main()
