"""TMA loads of an operand's tiles.

A box that reaches past the last row takes TMA twice as long, enough to stall a whole
GEMM. So the last rows have a tensor map of their own, with a box of just their height.
The rest of that tile keeps stale bytes, which reach only outputs that are never stored.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Int16, Int32, Int64, cute
from cutlass.cute.arch import inline_ptx
from cutlass.experimental.cuda import tensor_map

from cutegemm.dsl.arguments import Extent
from cutegemm.dsl.ptx import DTYPES
from cutegemm.dsl.schedule import divide
from cutegemm.dsl.spec import Side
from cutegemm.dsl.tma import swizzle_bytes

TensorMap = cutlass.GridConstant[tensor_map.TensorMap]

# L2 policies, as `createpolicy` encodes them.
EVICT_NORMAL = 0x1000000000000000
EVICT_FIRST = 0x12F0000000000000


@dataclass(frozen=True)
class Boxes:
    """A tile is cut into strips one swizzle wide. Each of `sharers` CTAs fetches a box of each."""

    side: Side
    rows: int
    depth: int  # in elements, which for FP4 are bytes
    sharers: int

    @property
    def size(self) -> int:
        return max(self.side.bits // 8, 1)

    @property
    def span(self) -> int:
        """The tile's contiguous side."""
        return self.depth if self.side.k_major else self.rows

    @property
    def width(self) -> int:
        return swizzle_bytes(self.span * self.size) // self.size

    @property
    def height(self) -> int:
        return self.rows * self.depth // self.span // self.sharers

    def describe(self, address: Int64, extent: Extent, k: Int32) -> list[Any]:
        """On the host: the tensor maps for whole boxes, and for the last rows."""
        sizes, last = [extent.rows, k // self.side.packing], self.height
        if self.side.k_major:
            sizes, last = sizes[::-1], divide(extent.rows - 1, self.height)[1] + 1
        return [
            tensor_map.create_tensor_map_tiled(
                address,
                DTYPES["bfloat16" if self.size == 2 else "int8"],  # only its size matters
                sizes,
                [extent.pitch // (16 // self.size)],
                [self.width, height],
                swizzle=tensor_map.TensorMapSwizzle.from_name(f"s{self.width * self.size}b"),
                l2_promotion=tensor_map.TensorMapL2Promotion.l2_128b,
            )
            for height in (self.height, last)
        ]


class Share(NamedTuple):
    """This CTA's part in loading the stages of one tile."""

    map: Int64
    row: Int32
    wanted: Any  # false if all its rows are past the edge
    stage_bytes: Int32  # from all the sharers together


@dataclass(frozen=True)
class Loader:
    """One thread calls `load` and `prefetch`."""

    boxes: Boxes
    maps: tuple[Int64, Int64]
    rows: Int32
    base: Int32  # the shared address of the stages
    place: Int32  # of this CTA among the sharers
    mask: Int16  # their ranks in the cluster
    policy: Int64

    def share(self, top: Int32) -> Share:
        boxes = self.boxes
        if not boxes.side.k_major:
            return Share(self.maps[0], top, True, Int32(boxes.rows * boxes.depth * boxes.size))
        row = top + self.place * boxes.height
        whole = row + boxes.height <= self.rows
        rows = cutlass.max(cutlass.min(self.rows - top, boxes.rows), 0)
        size = rows * (boxes.depth * boxes.size)
        return Share(cutlass.select_(whole, *self.maps), row, row < self.rows, size)

    def load(self, share: Share, step: Int32, slot: Int32, barrier: cute.Pointer) -> None:
        boxes = self.boxes
        code = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        code += ".multicast::cluster" * (boxes.sharers > 1) + ".L2::cache_hint "
        code += "[{$r0}], [{$r1}, {{$r2}, {$r3}}], [{$r4}], " + "{$r6}, " * (boxes.sharers > 1)
        stage = self.base + slot * (boxes.rows * boxes.depth * boxes.size)
        for strip, corner in enumerate(self._corners(share, step)):
            box = strip * boxes.sharers + self.place
            target = stage + box * (boxes.width * boxes.height * boxes.size)
            inputs = [target, share.map, *corner, barrier.toint(), self.policy, self.mask]
            _issue(code + "{$r5};", inputs, share.wanted)

    def prefetch(self, share: Share, step: Int32) -> None:
        """Bring a stage's data into L2 only."""
        code = "cp.async.bulk.prefetch.tensor.2d.L2.global [{$r0}, {{$r1}, {$r2}}];"
        for corner in self._corners(share, step):
            _issue(code, [share.map, *corner], share.wanted)

    def _corners(self, share: Share, step: Int32) -> list[tuple[Int32, Int32]]:
        """Where each strip's box starts, the contiguous side first."""
        boxes, k = self.boxes, step * self.boxes.depth
        start, line = (k, share.row)
        if not boxes.side.k_major:
            start, line = share.row, k + self.place * boxes.height
        return [(start + offset, line) for offset in range(0, boxes.span, boxes.width)]


def address_of(map: Any) -> Int64:
    return Int64(map.get_ptr().toint())


def prefetch_map(address: Int64) -> None:
    inline_ptx("prefetch.tensormap [{$r0}];", read_only_args=[address])


@cute.jit
def _issue(code: str, inputs: list[Any], wanted: Any) -> None:
    if wanted:
        inline_ptx(code, read_only_args=inputs)
