"""LoRA's three thin products, and which rows of a batch go through which adapter.

The adapters' ranks are side by side in one `s` of `[M, width]`, and a row is zero outside its
own adapter's columns. So one product with all the B matrices serves every row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from cutegemm.core.kernel import Problem
from cutegemm.formats.numeric import ceil_div, dtype_name

KEEP_ALL = 2**16


class Segment(NamedTuple):
    start: int
    end: int
    offset: int  # its adapter's first column of `s`
    rank: int  # 0 for rows with no adapter
    keep: int  # how many of every KEEP_ALL values dropout keeps
    factor: float  # scaling / (1 - dropout)


class Batch(NamedTuple):
    adapters: tuple[Segment, ...]  # one for each adapter, with no rows
    segments: tuple[Segment, ...]  # in the adapters' order, then those with no adapter
    width: int  # a multiple of 8, for TMA

    @staticmethod
    def make(
        ranks: Sequence[int],
        scalings: Sequence[float],
        dropouts: Sequence[float],
        owners: Sequence[int],
        rows: Sequence[int],
    ) -> "Batch":
        """Each segment has an adapter's index in `owners`, or -1 for none, and a count of rows."""
        offsets = [0, *accumulate(ranks)]
        adapters = [
            Segment(
                0, 0, offset, rank, round((1 - p) * KEEP_ALL), scaling / (1 - p) if p < 1 else 0
            )
            for offset, rank, scaling, p in zip(offsets, ranks, scalings, dropouts, strict=False)
        ]
        adapters.append(Segment(0, 0, offsets[-1], 0, KEEP_ALL, 0.0))
        segments = [
            adapters[owner]._replace(start=end - count, end=end)
            for owner, count, end in zip(owners, rows, accumulate(rows), strict=True)
            if count
        ]
        segments.sort(key=lambda segment: segment.offset)
        return Batch(tuple(adapters[:-1]), tuple(segments), 8 * ceil_div(offsets[-1], 8))

    @property
    def ranks(self) -> list[int]:
        return [adapter.rank for adapter in self.adapters]

    @property
    def is_mixed(self) -> bool:
        """Whether some rows have zeros in an adapter's columns of `s`."""
        return any(segment.rank != sum(self.ranks) for segment in self.segments)


@dataclass(frozen=True)
class LoraDownProblem(Problem):
    op = "lora_down"

    dtype: str


class LoraDownArgs(NamedTuple):
    """`out` is `s = factor * dropout(x) @ a.T`. With a seed, `mask` receives what was kept."""

    out: Tensor
    mask: Tensor  # column `c` is bit `c % 32` of word `c // 32`
    x: Tensor
    a: Tensor
    seed: Tensor | None
    batch: Batch

    def problem(self) -> LoraDownProblem:
        return LoraDownProblem(dtype_name(self.x.dtype))


class LoraUpBackwardProblem(LoraDownProblem):
    op = "lora_up_backward"


class LoraUpBackwardArgs(NamedTuple):
    """`out` is `ds = factor * dy @ b`, and `db` receives each adapter's `[N, r]` in turn."""

    out: Tensor
    db: Tensor
    dy: Tensor
    s: Tensor
    b: Tensor
    batch: Batch

    def problem(self) -> LoraUpBackwardProblem:
        return LoraUpBackwardProblem(dtype_name(self.dy.dtype))


class LoraDownBackwardProblem(LoraDownProblem):
    op = "lora_down_backward"


class LoraDownBackwardArgs(NamedTuple):
    """`out` receives the gradient of each adapter's A matrix, `[r, K]`, in turn."""

    out: Tensor
    ds: Tensor
    x: Tensor
    mask: Tensor | None
    batch: Batch

    def problem(self) -> LoraDownBackwardProblem:
        return LoraDownBackwardProblem(dtype_name(self.x.dtype))
