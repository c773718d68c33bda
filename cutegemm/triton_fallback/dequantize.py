"""Launches the dequantiser."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cutegemm.core.gemm import Operand
from cutegemm.formats.numeric import ceil_div
from cutegemm.triton_fallback.gemm import as_argument, strides_of
from cutegemm.triton_fallback.readings import reading_of


@dataclass(frozen=True)
class Constants:
    rows: int
    depth: int  # inside one group, where a group's scale is a float
    ragged: bool = True


def dequantize(out: Tensor, operand: Operand, *parts: Any) -> None:
    """`out` is contiguous and not empty. The parts are the data, the scale and the global scale."""
    from cutegemm.triton_fallback.dequantize_kernel import dequantize as kernel

    plan, (height, k) = Constants(32, 64 if operand.group == 64 else 128), out.shape
    kernel[(ceil_div(height, plan.rows) * ceil_div(k, plan.depth),)](
        out, *map(as_argument, parts), height, k, strides_of(operand),
        reading_of(operand, "widened", "fp32"), plan,
    )  # fmt: skip
