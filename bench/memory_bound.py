"""Time the quantisers and sequence kernels against a plain pass over the same memory."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import torch

import cutegemm
from cutegemm.formats.names import FORMATS, ceil_div
from cutegemm.measure import timing
from cutegemm.measure.tables import table

Row = tuple[str, str, float, str, float]


def race(ours: Callable[..., Any], peer: Callable[..., Any], *inputs: torch.Tensor) -> Any:
    """Our microseconds, and the peer's time over ours."""
    count = ceil_div(timing.ROTATION_BYTES, sum(x.nbytes for x in inputs))
    sets = [[x.clone() for x in inputs] for _ in range(count)]
    mine, theirs = timing.race([[partial(run, *xs) for xs in sets] for run in (ours, peer)])
    return median(mine), timing.ratio(theirs, mine)


def quantisers() -> Iterator[Row]:
    cases = [("fp8_group", (256, 4096)), ("fp8_group", (256, 8192))]
    cases += [(name, (4096, 7168)) for name, format in FORMATS.items() if format.scales]
    for dtype in (torch.float32, torch.bfloat16):
        for name, shape in cases:
            x = torch.randn(shape, device="cuda", dtype=dtype)
            ours = partial(cutegemm.quantize, format=name)
            time, ratio = race(ours, lambda x: x.to(torch.float8_e4m3fn), x)
            yield f"{name} from {dtype}", str(shape), time, "a cast to FP8", ratio


def convolutions() -> Iterator[Row]:
    for channels, length in ((1536, 2048), (2560, 2048), (2560, 4096)):
        x, weight, bias = (
            torch.randn(shape, device="cuda")
            for shape in ((1, channels, length), (channels, 4), (channels,))
        )
        for order, laid in (("first", x), ("last", x.mT.contiguous().mT)):
            ours = partial(cutegemm.causal_conv1d, weight=weight, bias=bias)
            time, ratio = race(ours, torch.clone, laid)
            yield f"causal_conv1d, channel {order}", str((channels, length)), time, "clone", ratio


def gated_delta() -> Iterator[Row]:
    q, k, v = (torch.randn(4, 4096, 16, 128, device="cuda").bfloat16() for _ in range(3))
    h = torch.randn(4, 64, 16, 128, 128, device="cuda").bfloat16()
    g = -torch.rand(4, 64, 64, 16, device="cuda").cumsum(2).view(4, 4096, 16) / 10
    (times,) = timing.race([[partial(cutegemm.gated_delta_chunk_output, q, k, v, h, g)]])
    moved = sum(x.nbytes for x in (q, k, v, h, g, v))
    time = median(times)
    yield "gated_delta_chunk_output", str(tuple(q.shape)), time, "1 TB/s", moved / time / 1e6


def main(arguments: list[str] | None = None) -> None:
    argparse.ArgumentParser("python -m bench.memory_bound", description=__doc__).parse_args(
        arguments
    )
    rows = [*quantisers(), *convolutions(), *gated_delta()]
    print(table(["kernel", "shape", "µs", "peer", "its time over ours"], rows))


if __name__ == "__main__":
    main()
