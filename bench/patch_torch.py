"""Time torch's own calls with and without `patch_torch`, under CUDA graphs and eagerly."""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from statistics import geometric_mean, median

import torch
from torch import Tensor

import cutegemm
from bench.overhead import wall_times
from bench.shapes import GEMM_SUITE, Shape
from cutegemm.tools import timing
from cutegemm.tools.cases import example
from cutegemm.tools.tables import markdown_table

Case = tuple[str, Callable[..., Tensor], list[Tensor]]
FEW_ROWS = [
    (m, n, k) for m in (1, 16, 64, 128) for n, k in ((4096, 4096), (14336, 4096), (4096, 14336))
]
# The experts, the rows of each, N and K.
GROUPED = [(8, 1024, 4096, 4096), (128, 256, 1536, 2048), (128, 16, 2048, 768)]
scaled_mm = partial(torch._scaled_mm, out_dtype=torch.bfloat16)


def scaled(formats: str, shapes: list[Shape], is_fast: bool = False) -> Iterator[Case]:
    for shape in shapes:
        a, b = example(formats, *shape, "cuda")
        scales = [a.scale, b.T.scale.T] if a.scale.dim() else [a.scale, b.scale]
        if "block" in formats or "group" in formats:  # torch needs M or N contiguous in these
            scales[0] = scales[0].T.contiguous().T
            scales[1] = scales[1].contiguous() if b.format == "fp8_group" else scales[1]
        yield str(shape), partial(scaled_mm, use_fast_accum=is_fast), [a.data, b.data, *scales]


def integers() -> Iterator[Case]:
    for shape in GEMM_SUITE:
        yield str(shape), torch._int_mm, list(example("int8", *shape, "cuda"))


def grouped(is_scaled: bool) -> Iterator[Case]:
    for count, rows, n, k in GROUPED:
        total = count * rows
        ends = rows * torch.arange(1, count + 1, dtype=torch.int32, device="cuda")
        forms = {
            "along M": ((total, k), (count, n, k), [total], [count, n], ends),
            "along K": ((n, total), (k, total), [count * n], [count * k], ends),
            "two stacks": ((count, rows, k), (count, n, k), [count, rows], [count, n], None),
        }
        for form, (*shapes, of_a, of_b, offs) in forms.items():
            a, b = (timing.random(*shape) for shape in shapes)
            name = f"{count} x {rows} x {n} x {k}, {form}"
            if is_scaled:
                scales = [torch.rand(shape, device="cuda") for shape in (of_a, of_b)]
                a, b = (x.to(torch.float8_e4m3fn) for x in (a, b))
                work = partial(torch._scaled_grouped_mm, offs=offs, out_dtype=torch.bfloat16)
                yield name, work, [a, b.mT, *scales]
            else:  # a weight's gradient has K as the rows of both its factors
                a, b = (x.T.contiguous().T if form == "along K" else x for x in (a, b))
                yield name, partial(torch._grouped_mm, offs=offs), [a, b.mT]


KINDS: dict[str, Callable[[], Iterator[Case]]] = {
    "tensor": partial(scaled, "fp8_tensor", GEMM_SUITE),
    "tensor_fast": partial(scaled, "fp8_tensor", GEMM_SUITE, True),
    "row": partial(scaled, "fp8_row", GEMM_SUITE),
    "row_fast": partial(scaled, "fp8_row", GEMM_SUITE, True),
    "few_rows": partial(scaled, "fp8_row", FEW_ROWS),
    "group_by_block": partial(scaled, "fp8_block", GEMM_SUITE),
    "group_by_group": partial(scaled, "fp8_group", GEMM_SUITE),
    "block_by_group": partial(scaled, "fp8_block:fp8_group", GEMM_SUITE),
    "int8": integers,
    "grouped": partial(grouped, False),
    "scaled_grouped": partial(grouped, True),
}


def patched(work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    with cutegemm.patch_torch():
        return work(*inputs)


def ratio(work: Callable[..., Tensor], inputs: list[Tensor]) -> float | None:
    """torch's time over ours, or None if torch refuses the call."""
    try:
        expected = work(*inputs)
    except (RuntimeError, ValueError):
        return None
    timing.require_close(patched(work, *inputs), expected, 0.02)
    return timing.contest("", partial(patched, work), {"torch": work}, inputs).ratios["torch"]


def eager_microseconds(work: Callable[..., Tensor], inputs: list[Tensor]) -> list[float]:
    """The wall time of a call without the patch, and with it."""
    times: list[list[float]] = [[], []]
    for is_patched in (False, True) * 5:
        with cutegemm.patch_torch() if is_patched else nullcontext():
            times[is_patched] += wall_times([partial(work, *inputs)], 2, 100)[0]
    return list(map(median, times))


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.patch_torch", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS, help="default: all")
    parser.add_argument("--eager", action="store_true", help="time each kind's smallest case")
    options, os.environ["CUTEGEMM_STRICT"], rows = parser.parse_args(), "1", []
    for kind in options.only:
        if options.eager:
            cases = (x for x in KINDS[kind]() if ratio(*x[1:]))
            name, *case = min(cases, key=lambda x: x[2][0].numel() + x[2][1].numel())
            rows.append((kind, name, *eager_microseconds(*case)))
            continue
        found = {name: x for name, *case in KINDS[kind]() if (x := ratio(*case))}
        slow = "; ".join(f"{name}: {x:.2f}" for name, x in found.items() if x < 0.95)
        if found:
            rows.append(
                (kind, len(found), geometric_mean(found.values()), min(found.values()), slow)
            )
    titles = ["cases", "mean", "least", "under 0.95"]
    titles = ["case", "torch's µs", "our µs"] if options.eager else titles
    print(markdown_table(["kind", *titles], rows))


if __name__ == "__main__":
    main()
