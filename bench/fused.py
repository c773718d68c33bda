"""Fused epilogues, batches, awkward layouts and FP8 training beside torch, under CUDA graphs."""

import argparse
import os
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

import cutegemm
from cutegemm.core.gemm import MAX_INPUT_ROWS
from cutegemm.formats.quantized import Matrix
from cutegemm.tools import timing
from cutegemm.tools.tables import markdown_table
from cutegemm.tools.timing import Timing, Work, random

HIDDEN, INTERMEDIATE = 4096, 14336  # Llama-3-8B's


def weight(n: int, k: int) -> Tensor:
    return random(n, k) * k**-0.5


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return silu(gate) * up


def contest(
    case: str, ours: Work, peers: dict[str, Work], inputs: Sequence[Matrix], tolerance: float = 0.01
) -> Timing:
    """The last peer computes the same result."""
    found, expected = (work(*inputs) for work in (ours, [*peers.values()][-1]))
    for pair in zip(found, expected, strict=True) if type(found) is tuple else [(found, expected)]:
        timing.require_close(*pair, tolerance)
    return timing.contest(case, ours, peers, inputs)


def epilogues() -> Iterator[Timing]:
    yield contest(
        "BF16 swiglu, 4096 x 28672 x 4096",
        partial(cutegemm.mm, activation="swiglu"),
        {"cuBLAS's bare product": torch.mm, "torch": lambda a, b: swiglu(a @ b)},
        [random(4096, HIDDEN), weight(2 * INTERMEDIATE, HIDDEN).T],
    )
    yield contest(
        "BF16 residual, 4096 x 4096 x 14336",
        lambda c, a, b: cutegemm.mm(a, b, residual=c),
        {"torch.addmm": torch.addmm},
        [random(4096, HIDDEN), random(4096, INTERMEDIATE), weight(HIDDEN, INTERMEDIATE).T],
    )


def mlp() -> Iterator[Timing]:
    plain = weight(2 * INTERMEDIATE, HIDDEN), weight(HIDDEN, INTERMEDIATE)
    in_fp8 = [cutegemm.quantize(x, "fp8_block") for x in plain]

    def ours(x: Tensor, residual: Tensor, gate_up: Matrix, down: Matrix, *_: Tensor) -> Tensor:
        # With few rows, the second product quantises its input itself.
        out_format = "fp8_group" if len(x) > MAX_INPUT_ROWS else None
        hidden = cutegemm.linear(x, gate_up, activation="swiglu", out_format=out_format)
        return cutegemm.linear(hidden, down, residual=residual)

    def theirs(x: Tensor, residual: Tensor, *weights: Tensor) -> Tensor:
        return torch.addmm(residual, swiglu(linear(x, weights[2])), weights[3].T)

    for m in (4096, 256, 1):
        inputs = [random(m, HIDDEN), random(m, HIDDEN), *in_fp8, *plain]
        case = f"Llama-3-8B's MLP and residual, {m} tokens, FP8 block"
        yield contest(case, ours, {"BF16 torch": theirs}, inputs, 0.06)


def small_m() -> Iterator[Timing]:
    """The peer runs the quantiser as a kernel of its own, as `linear` does for more rows."""
    for format, activations in (("fp8_block", "fp8_group"), ("fp8_row", "fp8_row")):
        for n, k in ((HIDDEN, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)):
            for m in (1, 2, 4, 8, 16):
                peer = {
                    "two kernels": lambda x, w, f=activations: cutegemm.mm(
                        cutegemm.quantize(x, f), w.T
                    )
                }
                inputs = [random(m, k), cutegemm.quantize(weight(n, k), format)]
                yield contest(f"linear in {format}, {m} x {n} x {k}", cutegemm.linear, peer, inputs)


def batches() -> Iterator[Timing]:
    shapes = (128, 48, 512, 128), (24, 1000, 1024, 1024)
    for count, m, n, k in (*shapes, (32, 2048, 128, 2048), (32, 2048, 2048, 128)):
        for name, b in (("K", random(count, n, k).mT), ("N", random(count, k, n))):
            case = f"{count} of {m} x {n} x {k} in BF16, b contiguous along {name}"
            yield contest(case, cutegemm.mm, {"torch.bmm": torch.bmm}, [random(count, m, k), b])


def cliffs() -> Iterator[Timing]:
    shapes = [(m, 4096, 4100) for m in (4096, 256, 32, 16, 1)] + [(256, 256, 1028)]
    for m, n, k in shapes + [(m, 50257, 768) for m in (4096, 16)]:
        inputs = [random(m, k), weight(n, k).T]
        yield contest(f"BF16, {m} x {n} x {k}", cutegemm.mm, {"cuBLAS": torch.mm}, inputs)
    torch.set_float32_matmul_precision("high")
    a, b = (random(4096, 4096, dtype=torch.float32) for _ in range(2))
    for name, inputs in (("K", [a, b.T]), ("N", [a, b])):
        case = f"TF32, 4096 x 4096 x 4096, b contiguous along {name}"
        yield contest(case, cutegemm.mm, {"cuBLAS": torch.mm}, inputs)
    torch.set_float32_matmul_precision("highest")


def training() -> Iterator[Timing]:
    def step(layer: Work, dy: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        y = layer(*leaves)
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    yield contest(
        "fp8_training, 8192 x 14336 x 4096, forward and backward",
        partial(step, partial(cutegemm.linear, fp8_training=True)),
        {"BF16 torch": partial(step, linear)},
        [random(8192, INTERMEDIATE), random(8192, HIDDEN), weight(INTERMEDIATE, HIDDEN)],
        0.05,
    )


CASES = {case.__name__: case for case in (epilogues, mlp, small_m, batches, cliffs, training)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.fused", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES, help="default: all")
    names, os.environ["CUTEGEMM_STRICT"] = parser.parse_args().only, "1"
    rows = [
        (result.case, peer, result.microseconds, ratio)
        for name in names
        for result in CASES[name]()
        for peer, ratio in result.ratios.items()
    ]
    print(markdown_table(["work", "peer", "our µs", "speed"], rows))


if __name__ == "__main__":
    main()
