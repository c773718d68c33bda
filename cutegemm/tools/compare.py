"""Checks one product, then times it beside its peers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.core.torch_private import int_mm, scaled_mm
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.ops.gemm.mm import mm
from cutegemm.ops.quantize import quantize
from cutegemm.tools import timing
from cutegemm.tools.cases import ShapeOptions, format_pair, values
from cutegemm.tools.timing import Calls, input_sets

if TYPE_CHECKING:
    from typing_extensions import Unpack

SCALINGS = {"fp8_tensor": "per-tensor", "fp8_row": "per-row", "fp8_block": "block"}


class CompareOptions(ShapeOptions, total=False):
    batch_invariant: bool
    kernel: str | None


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


def same_format(formats: str, a: Matrix, b: Matrix) -> Peer | None:
    """torch's own kernel for these formats, where that is not the baseline."""
    if formats.startswith("int8"):
        return attempt("torch._int_mm", int_mm, a.data, b.data)
    return same_work(formats, a, b) if formats in ("fp8_row", "fp8_block") else None


def same_work(formats: str, a: Matrix, b: Matrix, **options: "Unpack[ShapeOptions]") -> Peer | None:
    """The one torch kernel that does all that `mm` does with these options, if there is one."""
    bias, dtype = options.get("bias"), options.get("out_dtype")
    if formats in ("bf16", "fp16", "fp32"):
        multiply = torch.mm if bias is None else partial(torch.addmm, bias)
        output = {} if dtype in (None, a.data.dtype) else {"out_dtype": dtype}
        return attempt(f"cuBLAS {formats.upper()}", partial(multiply, **output), a, b)
    if formats == "int8" and dtype in (None, torch.int32):
        return attempt("torch._int_mm", int_mm, a, b)
    if formats not in SCALINGS:
        return None
    if formats == "fp8_block" and isinstance(a, Quantized) and a.scale is not None:
        a = Quantized(a.data, a.scale.T.contiguous().T, a.format)
    return attempt(f"torch._scaled_mm {SCALINGS[formats]}", partial(_scaled_mm, **options), a, b)


def attempt(name: str, function: Callable[..., object], a: Matrix, b: Matrix) -> Peer | None:
    """Returns None if the kernel refuses this shape or this GPU."""
    try:
        function(a, b)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):
        return None
    return Peer(name, [partial(function, *operands) for operands in input_sets(a, b)])


def _scaled_mm(
    a: Quantized,
    b: Quantized,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    accumulate: str = "fp32",
) -> Tensor:
    fast = accumulate == "fast"
    return scaled_mm(
        a.data,
        b.data,
        cast(Tensor, a.scale),
        cast(Tensor, b.scale),
        bias,
        out_dtype=out_dtype,
        use_fast_accum=fast,
    )


TOLERANCE = 1e-2  # on each row's relative error; rounding to BF16 gives up to 4e-3


@dataclass(frozen=True)
class Comparison:
    microseconds: float
    error: float
    peer_microseconds: dict[str, float]
    ratios: dict[str, float]  # the peer's time over ours


def compare(
    a: Matrix, b: Matrix, peers: Sequence[Peer | None] = (), **options: "Unpack[CompareOptions]"
) -> Comparison:
    expected, bias = values(a) @ values(b), options.get("bias")
    error = checked_error(mm(a, b, **options), expected if bias is None else expected + bias)
    present = [peer for peer in peers if peer]
    calls = [partial(mm, x, y, **options) for x, y in timing.input_sets(a, b)]
    ours, *others = timing.race([calls, *(peer.calls for peer in present)])
    theirs = {peer.name: times for peer, times in zip(present, others, strict=True)}
    return Comparison(
        median(ours),
        error,
        {name: median(times) for name, times in theirs.items()},
        {name: timing.ratio(times, ours) for name, times in theirs.items()},
    )


def checked_error(result: Tensor, expected: Tensor) -> float:
    """The worst row's relative error. A wrong result is never timed."""
    error = ((result - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    if not error < TOLERANCE:
        raise ArithmeticError(f"the result is wrong: a row's relative error is {error:.2g}")
    return float(error)


def copy_bandwidth(device: str) -> float:
    """GB/s of a large copy, counting bytes read and bytes written."""
    source = torch.randn(2**28 if device == "cuda" else 2**22, device=device)
    # Not in a graph, whose copies are a fifth slower.
    (times,) = timing.alternate([partial(torch.empty_like(source).copy_, source)], timing.ROUNDS)
    return 2 * source.nbytes / median(times) / 1e3
