"""Host time: of a warm call, of a cached first call, and of building a kernel."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import torch

import cutegemm
from cutegemm.core.build import torch_cuda
from cutegemm.jit import cache
from cutegemm.tools.cases import example
from cutegemm.tools.tables import markdown_table

FORMATS = ["bf16", "fp8_block", "bf16:nvfp4"]
SHAPE = 16, 512, 512  # so small that the GPU keeps up with the host


def wall_times(
    calls: Sequence[Callable[[], object]], rounds: int = 31, count: int = 500
) -> list[list[float]]:
    """Each call's microseconds in every round, with no CUDA graph. The calls take turns."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, own in zip(calls, times, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(count):
                call()
            torch.cuda.synchronize()
            own.append((time.perf_counter() - start) / count * 1e6)
    return [own[1:] for own in times]  # the first round warms up


def warm_calls() -> str:
    x, weight = example("bf16", *SHAPE, "cuda")
    a, b = example("fp8_block", *SHAPE, "cuda")
    data_a, data_b, scale_a, scale_b = a.data, b.data, a.scale, b.scale
    calls: dict[str, Callable[[], object]] = {
        "torch.mm": lambda: torch.mm(x, weight),
        "mm, BF16": lambda: cutegemm.mm(x, weight),
        "mm, FP8 with raw block scales": lambda: cutegemm.mm(data_a, data_b, scale_a, scale_b),
        "mm, two Quantized": lambda: cutegemm.mm(a, b),
    }
    times = map(median, wall_times(list(calls.values())))
    return markdown_table(["warm call", "µs"], list(zip(calls, times, strict=True)))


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
