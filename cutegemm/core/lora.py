"""Which rows of a batch go through which LoRA adapter.

The adapters' ranks lie side by side in one `s` of `[M, width]`, and a row is zero outside its
own adapter's columns. So one product with all the up-projections serves every row.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from cutegemm.formats.numeric import ceil_div

KEEP_ALL = 2**16


class Segment(NamedTuple):
    start: int
    end: int
    offset: int  # its adapter's first column of `s`
    rank: int  # 0 for rows with no adapter
    keep: int  # how many of each KEEP_ALL values dropout keeps
    factor: float  # scaling / (1 - dropout)


class Batch(NamedTuple):
    adapters: tuple[Segment, ...]  # with no rows
    segments: tuple[Segment, ...]  # in the adapters' order, then those with none
    width: int  # a multiple of 8, for TMA

    @staticmethod
    def make(
        ranks: Sequence[int], scalings: Sequence[float], dropouts: Sequence[float],
        owners: Sequence[int], rows: Sequence[int],
    ) -> "Batch":  # fmt: skip
        """Each segment has an owner, which is -1 for no adapter, and a count of rows."""
        offsets = [0, *accumulate(ranks)]
        kinds = [
            Segment(
                0, 0, offset, rank, round((1 - p) * KEEP_ALL), scaling / (1 - p) if p < 1 else 0
            )
            for offset, rank, scaling, p in zip(offsets, ranks, scalings, dropouts, strict=False)
        ]
        kinds.append(Segment(0, 0, offsets[-1], 0, KEEP_ALL, 0.0))
        segments = [
            kinds[owner]._replace(start=end - count, end=end)
            for owner, count, end in zip(owners, rows, accumulate(rows), strict=True)
            if count
        ]
        segments.sort(key=lambda segment: segment.offset)
        return Batch(tuple(kinds[:-1]), tuple(segments), 8 * ceil_div(offsets[-1], 8))

    @property
    def ranks(self) -> list[int]:
        return [adapter.rank for adapter in self.adapters]
