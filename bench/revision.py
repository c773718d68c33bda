"""Time this tree beside another checkout of cutegemm, in one process and on the same tensors."""

import argparse
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

import cutegemm
from bench import overhead, suite
from bench.shapes import GEMM_SUITE, WEIGHT_SUITE, Shape, model_suite
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.numeric import E4M3
from cutegemm.formats.quantized import Matrix
from cutegemm.tools import timing
from cutegemm.tools.cases import example
from cutegemm.tools.sweep import layers
from cutegemm.tools.timing import random

NAME = "cutegemm_other"
SLOWER = 1.02  # a case that is this much slower is timed again, for longer


class Case(NamedTuple):
    name: str
    work: Callable[..., object]  # takes a package, then the inputs
    inputs: Sequence[Matrix]


def import_other(checkout: Path, folder: Path) -> ModuleType:
    """The other package is renamed throughout, so that its modules and ops have their own names."""
    shutil.copytree(checkout / "cutegemm", folder / NAME)
    for path in folder.rglob("*.py"):
        path.write_text(re.sub(r"\bcutegemm\b", NAME, path.read_text("utf-8")), "utf-8")
    sys.path.insert(0, str(folder))
    return import_module(NAME)


def in_package(package: ModuleType, x: Matrix) -> object:
    if isinstance(x, Tensor):
        return x
    if x.transposed:
        return in_package(package, x.T).T
    return package.Quantized(x.data, x.scale, x.format, global_scale=x.global_scale)


def call(op: str, **options: object) -> Callable[..., object]:
    return lambda package, *inputs: getattr(package, op)(*inputs, **options)


def products(formats: str, shapes: list[Shape]) -> Iterator[Case]:
    for shape in shapes:
        yield Case(f"{shape}", call("mm"), example(formats, *shape, "cuda"))


def linear() -> Iterator[Case]:
    for m in layers.ROWS:
        x, b = example("bf16:fp8_block", m, layers.SIZE, layers.SIZE, "cuda")
        yield Case(f"M={m}", call("linear"), [x, b.T])


def grouped() -> Iterator[Case]:
    for count, rows in ((8, 4096), (32, 64), (32, 4)):
        x, weights = random(count * rows, layers.K), random(count, layers.N, layers.K)
        offsets = rows * torch.arange(1, count + 1, dtype=torch.int32, device="cuda")
        for pair in ("bf16 bf16", "fp8_row fp8_row", "fp8_group fp8_block", "bf16 mxfp4"):
            a, b = (
                each if name == "bf16" else cutegemm.quantize(each, name)
                for each, name in zip((x, weights), pair.split(), strict=True)
            )
            yield Case(f"{pair}, {count} x {rows}", call("grouped_mm"), [a, b.mT, offsets])


def lora() -> Iterator[Case]:
    def step(p: float, back: bool, package: ModuleType, dy: Tensor, *inputs: Tensor) -> object:
        weight, *trained = inputs
        x, a, b = (each.detach().requires_grad_(back) for each in trained)
        y = package.lora_linear(x, weight, a, b, 2.0, dropout=p)
        return torch.autograd.grad(y, [x, a, b], dy) if back else y

    shapes = (8192, 4096), (4096, 4096), (8192, 4096), (16, 4096), (4096, 16)
    for p, back in product((0.0, 0.1), (False, True)):
        inputs = [random(*shape) for shape in shapes]
        yield Case(f"dropout {p}, backward {back}", partial(step, p, back), inputs)


def attention() -> Iterator[Case]:
    for qk, length in product((None, "int8", "fp8"), (4096, 8192, 16384)):
        inputs = [random(2, length, heads, 128) for heads in (32, 8, 8)]
        yield Case(f"qk={qk}, S={length}", call("attention", causal=True, qk=qk), inputs)
    for dims in (64, 256):
        inputs = [random(2, 4096, 8, dims) for _ in range(3)]
        yield Case(f"D={dims}", call("attention", causal=True), inputs)


def decode() -> Iterator[Case]:
    def fp8(package: ModuleType, *inputs: Tensor) -> object:
        return package.decode_attention(*inputs[:4], k_scale=inputs[4], v_scale=inputs[4])

    for batch, length in ((16, 1024), (128, 1024), (32, 8190), (89, 6000), (128, 32760)):
        q, cache = random(batch, 1, 5, 128), random(2, batch, length, 1, 128)
        lengths = torch.full((batch,), length, dtype=torch.int32, device="cuda")
        scale = torch.ones(batch, length, 1, 1, device="cuda")
        yield Case(f"bf16, B={batch}, S={length}", call("decode_attention"), [q, *cache, lengths])
        yield Case(f"fp8, B={batch}, S={length}", fp8, [q, *cache.to(E4M3), lengths, scale])


def memory_bound() -> Iterator[Case]:
    scaled = [name for name, format in FORMATS.items() if format.scale_dtypes]
    for name, rows in [("fp8_group", 256), *product(scaled, [4096])]:
        yield Case(f"{name}, {rows} rows", call("quantize", format=name), [random(rows, 7168)])
    x, weight = (random(*shape, dtype=torch.float32) for shape in ((1, 2560, 2048), (2560, 4)))
    yield Case("conv1d", call("causal_conv1d"), [x, weight])
    yield Case("conv1d, channel last", call("causal_conv1d"), [x.mT.contiguous().mT, weight])
    inputs = [*random(3, 4, 4096, 16, 128), random(4, 64, 16, 128, 128), random(4, 4096, 16) / 99]
    yield Case("gated delta", call("gated_delta_chunk_output"), inputs)


def other_back_ends() -> Iterator[Case]:
    cases = [("sm80", "bf16"), ("sm120", "bf16"), ("triton", "bf16:nvfp4")]
    for kernel, formats in [*cases, *product(["triton"], suite.FORMATS.split(","))]:
        operands = example(formats, 4096, 4096, 4096, "cuda")
        yield Case(f"{kernel}, {formats}", call("mm", kernel=kernel), operands)


GEMMS = {
    "gemm": (suite.FORMATS, GEMM_SUITE),
    "model": (suite.FORMATS, model_suite(2026, 10)),
    "weights": (suite.WEIGHT_FORMATS, WEIGHT_SUITE),
}
OTHERS = {
    cases.__name__: cases
    for cases in (linear, grouped, lora, attention, decode, memory_bound, other_back_ends)
}


def precompile(packages: list[ModuleType], name: str, folder: Path) -> None:
    (formats, shapes), file = GEMMS[name], folder / "shapes.csv"
    file.write_text("M,N,K\n" + "".join(f"{m},{n},{k}\n" for m, n, k in shapes))
    for package in packages:
        arguments = ["--gpu", "H100", "--formats", formats, "--shapes", str(file)]
        import_module(f"{package.__name__}.precompile").main(arguments)


def report(title: str, cases: Iterator[Case], packages: list[ModuleType]) -> None:
    """The mean is of the first timings, because only the slow cases get a second one."""
    ratios = []
    for name, work, inputs in cases:
        sets = timing.input_sets(*inputs)
        contenders = [
            [partial(work, package, *(in_package(package, x) for x in each)) for each in sets]
            for package in packages
        ]
        ours, theirs = timing.race(contenders)
        ratios.append(timing.ratio(ours, theirs))
        if ratios[-1] > SLOWER:
            again = timing.ratio(*timing.race(contenders, 3 * timing.ROUNDS))
            print(f"  {name}: {median(ours):.1f} µs, {ratios[-1]:.3f}, and {again:.3f} again")
    spread = f"from {min(ratios):.3f} to {max(ratios):.3f} over {len(ratios)} cases"
    print(f"{title}: {geometric_mean(ratios):.3f}, {spread}", flush=True)


def warm_calls(package: ModuleType) -> dict[str, Callable[[], object]]:
    x, weight = example("bf16", *overhead.SHAPE, "cuda")
    a, b = (in_package(package, each) for each in example("fp8_block", *overhead.SHAPE, "cuda"))
    layers = {
        name: package.nn.Linear(512, 512, True, "cuda", x.dtype, format=name).requires_grad_(False)
        for name in ("fp8_block", "fp8_row", "nvfp4", "int4_group")
    }
    q, lengths = random(1, 16, 4, 128), torch.full((1,), 16, dtype=torch.int32, device="cuda")
    gate_up, down = (package.quantize(random(4, n, 512), "fp8_block") for n in (1024, 512))
    shares, ids = random(16, 4, dtype=torch.float32).topk(2)
    return {
        "mm, BF16": partial(package.mm, x, weight),
        "mm, raw block scales": partial(package.mm, a.data, b.data, a.scale, b.scale),
        "mm, two Quantized": partial(package.mm, a, b),
        "linear, FP8": partial(package.linear, x, b.T),
        **{f"a layer, {name}": partial(layer, x) for name, layer in layers.items()},
        "quantize": partial(package.quantize, x, "fp8_group"),
        "attention": partial(package.attention, q, q, q),
        "decode_attention": partial(package.decode_attention, random(1, 1, 4, 128), q, q, lengths),
        "lora_linear": partial(package.lora_linear, x, weight.T, x, random(512, 16), 2.0),
        "moe": partial(package.moe, x, gate_up, down, ids, shares),
    }


def report_warm_calls(packages: list[ModuleType]) -> None:
    ours, theirs = map(warm_calls, packages)
    for name in ours:
        times = overhead.wall_times([ours[name], theirs[name]], count=200)
        longer = median(x - y for x, y in zip(*times, strict=True))
        print(f"warm {name}: {median(times[0]):.1f} µs, which is {longer:+.1f} µs", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.revision", description=__doc__)
    parser.add_argument("checkout", type=Path, help="a folder that holds the other `cutegemm/`")
    parser.add_argument("--only", nargs="+", choices=[*GEMMS, *OTHERS, "warm"], help="default: all")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    os.environ["CUTEGEMM_STRICT"] = "1"
    print(f"{torch.cuda.get_device_name()}. A ratio is this tree's time over the other's.")
    with tempfile.TemporaryDirectory() as folder:
        packages = [cutegemm, import_other(options.checkout, Path(folder))]
        for name in options.only or [*GEMMS, *OTHERS, "warm"]:
            if name in GEMMS:
                precompile(packages, name, Path(folder))
                for formats in GEMMS[name][0].split(","):
                    report(f"{name}, {formats}", products(formats, GEMMS[name][1]), packages)
            elif name in OTHERS:
                report(name, OTHERS[name](), packages)
            else:
                report_warm_calls(packages)


if __name__ == "__main__":
    main()
