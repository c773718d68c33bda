"""Checks one product, then times it beside its peers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from cutegemm.measure import timing
from cutegemm.measure.cases import Matrix, values
from cutegemm.measure.peers import Peer
from cutegemm.ops.mm import mm

TOLERANCE = 1e-2  # on each row's relative error; rounding to BF16 gives up to 4e-3


@dataclass(frozen=True)
class Comparison:
    microseconds: float
    error: float
    peer_microseconds: dict[str, float]
    ratios: dict[str, float]  # the peer's time over ours


def compare(a: Matrix, b: Matrix, peers: Sequence[Peer | None] = (), **options: Any) -> Comparison:
    expected, bias = values(a) @ values(b), options.get("bias")
    error = checked_error(mm(a, b, **options), expected if bias is None else expected + bias)
    present = [peer for peer in peers if peer]
    calls = [partial(mm, *operands, **options) for operands in timing.input_sets(a, b)]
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
