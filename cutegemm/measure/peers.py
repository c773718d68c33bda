"""PyTorch's kernels, to time ours against. Their inputs are prepared before the timing."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegemm.formats.quantized import Quantized
from cutegemm.measure.cases import Matrix, format_pair, values
from cutegemm.measure.timing import Calls, input_sets
from cutegemm.ops.quantize import quantize


class Peer(NamedTuple):
    name: str
    calls: Calls


def baseline(formats: str, a: Matrix, b: Matrix) -> Peer | None:
    """cuBLAS at the width of our MMA. Finer scales should cost nothing beside it."""
    format_a = format_pair(formats)[0]
    if format_a.startswith(("fp8", "int8")):
        a, b = quantize(values(a), "fp8_tensor"), quantize(values(b).T, "fp8_tensor").T
        return attempt("cuBLASLt FP8 per-tensor", _scaled_mm, a, b)
    dtype = a.dtype if isinstance(a, Tensor) else torch.bfloat16
    name = format_a.upper() if isinstance(a, Tensor) else "BF16"
    return attempt(f"cuBLAS {name}", torch.mm, values(a).to(dtype), values(b).to(dtype))


def same_format(formats: str, a: Any, b: Any) -> Peer | None:
    """torch's own kernel for these formats, where that is not the baseline."""
    if formats == "fp8_row":
        return attempt("torch._scaled_mm per-row", _scaled_mm, a, b)
    if formats == "fp8_block":
        by_columns = Quantized(a.data, a.scale.T.contiguous().T, a.format)
        return attempt("torch._scaled_mm block", _scaled_mm, by_columns, b)
    if formats.startswith("int8"):
        return attempt("torch._int_mm", torch._int_mm, a.data, b.data)
    return None


def attempt(name: str, function: Callable[..., Any], a: Matrix, b: Matrix) -> Peer | None:
    """None if the kernel refuses this shape or this GPU."""
    try:
        function(a, b)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):
        return None
    return Peer(name, [partial(function, *operands) for operands in input_sets(a, b)])


def _scaled_mm(a: Any, b: Any) -> Tensor:
    return torch._scaled_mm(
        a.data, b.data, a.scale, b.scale, out_dtype=torch.bfloat16, use_fast_accum=False
    )
