"""`grouped_mm` at N = 4096 and K = 7168, against torch's grouped kernels."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from cutegemm.measure.cases import values
from cutegemm.measure.ops.common import Timing, contest, random, require_close
from cutegemm.ops.grouped import grouped_mm
from cutegemm.ops.quantize import quantize

N, K = 4096, 7168


def experts() -> Iterator[Timing]:
    for count, rows in ((8, 4096), (32, 64), (32, 4)):
        x, weights = random(count * rows, K), random(count, N, K)
        offsets = rows * torch.arange(1, count + 1, dtype=torch.int32, device="cuda")
        by_row: Any = quantize(x, "fp8_row"), quantize(weights, "fp8_row")
        scaled = [by_row[0].data, by_row[1].data.mT, *(each.scale[..., 0] for each in by_row)]
        bf16 = {"torch's BF16": _fixed(torch._grouped_mm, x, weights.mT, offsets)}
        fp8 = {"torch's FP8 row": _fixed(torch._scaled_grouped_mm, *scaled, offsets)}
        cases: Any = (
            ("bf16", x, weights, bf16),
            ("fp8_row", *by_row, fp8),
            ("fp8_block", quantize(x, "fp8_group"), quantize(weights, "fp8_block"), fp8),
            ("bf16:mxfp4", x, quantize(weights, "mxfp4"), bf16),
        )
        for name, a, b, peers in cases:
            ours = partial(grouped_mm, offsets=offsets)
            require_close(ours(a, b.mT)[-rows:], values(a)[-rows:] @ values(b[-1]).T, 0.01)
            yield contest(f"{name}, {count} x {rows} rows", ours, peers, [a, b.mT])


def _fixed(function: Any, *arguments: Any) -> Any:
    """The weights alone are several times L2, so one set of inputs will do."""
    return lambda *_: function(*arguments, out_dtype=torch.bfloat16)
