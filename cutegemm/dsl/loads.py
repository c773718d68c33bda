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

from cutegemm.dsl.arguments import Source
from cutegemm.dsl.ptx import DTYPES, vector
from cutegemm.dsl.schedule import Schedule, divide
from cutegemm.dsl.tile import Tile

TensorMap = cutlass.GridConstant[tensor_map.TensorMap]

# L2 policies, as `createpolicy` encodes them.
EVICT_NORMAL = 0x1000000000000000
EVICT_FIRST = 0x12F0000000000000


@dataclass(frozen=True)
class Boxes:
    """Each of `sharers` CTAs fetches one box of each strip of a tile."""

    tile: Tile
    sharers: int = 1

    @property
    def width(self) -> int:
        return self.tile.strip_width // self.tile.size

    @property
    def height(self) -> int:
        return self.tile.lines // self.sharers

    def describe(self, source: Source, k: Int32) -> list[Any]:
        """On the host: the tensor maps for whole boxes, and for the last rows."""
        last = self.height
        if self.tile.side.k_major:
            last = divide(source.extent.rows - 1, self.height)[1] + 1
        return [self.map(source, k, height) for height in (self.height, last)]

    def map(self, source: Source, k: Int32, height: Any, stack: Any = None) -> Any:
        """`stack` is the count of several matrices, and their stride."""
        tile, extent = self.tile, source.extent
        sizes = [extent.rows, k // tile.side.packing][:: -1 if tile.side.k_major else 1]
        strides, box = [extent.pitch], [self.width, height]
        if stack:
            sizes, strides, box = [*sizes, stack[0]], [*strides, stack[1]], [*box, 1]
        return tensor_map.create_tensor_map_tiled(
            source.data,
            DTYPES["bfloat16" if tile.size == 2 else "int8"],  # only its size matters
            sizes,
            [stride // (16 // tile.size) for stride in strides],
            box,
            swizzle=tensor_map.TensorMapSwizzle.from_name(f"s{tile.strip_width}b"),
            l2_promotion=tensor_map.TensorMapL2Promotion.l2_128b,
        )


class Share(NamedTuple):
    """This CTA's part in loading the stages of one tile."""

    map: Int64
    row: Int32
    wanted: Any  # false if all its rows are past the edge
    stage_bytes: Int32  # from all the sharers together
    layer: tuple[Int32, ...] = ()  # which matrix, if the map is of several


@dataclass(frozen=True)
class Loader:
    """One thread calls `load` and `prefetch`."""

    boxes: Boxes
    maps: tuple[Int64, Int64]
    rows: Int32
    base: Int32  # the shared address of the stages
    policy: Int64
    place: Int32 = 0  # of this CTA among the sharers
    mask: Int16 = 0  # their ranks in the cluster
    paired: bool = False  # the barrier may be in the other CTA of a Blackwell pair

    def share(self, top: Int32) -> Share:
        tile, height = self.boxes.tile, self.boxes.height
        if not tile.side.k_major:
            return Share(self.maps[0], top, True, Int32(tile.bytes))
        row = top + self.place * height
        whole = row + height <= self.rows
        rows = cutlass.max(cutlass.min(self.rows - top, tile.rows), 0)
        size = rows * tile.line_bytes
        return Share(cutlass.select_(whole, *self.maps), row, row < self.rows, size)

    def load(self, share: Share, step: Int32, slot: Int32, barrier: Int32) -> None:
        tile, shared = self.boxes.tile, self.boxes.sharers > 1
        # On sm120, a copy that names the cluster's memory takes a slow path.
        space = "shared::cluster" if shared or self.paired else "shared::cta"
        dims = 2 + len(share.layer)
        code = f"cp.async.bulk.tensor.{dims}d" + ".cta_group::2" * self.paired
        code += f".{space}.global.mbarrier::complete_tx::bytes"
        code += ".multicast::cluster" * shared + ".L2::cache_hint "
        code += f"[{{$r0}}], [{{$r1}}, {vector('r', 4, dims)}], [{{$r2}}], "
        code += f"{{$r{4 + dims}}}, " * shared
        first = self.base + slot * tile.bytes + self.place * (self.boxes.height * tile.strip_width)
        for strip, corner in enumerate(self._corners(share, step)):
            target = first + strip * tile.strip_bytes
            inputs = [target, share.map, barrier, self.policy, *corner, *share.layer, self.mask]
            _issue(code + "{$r3};", inputs, share.wanted)

    def prefetch(self, share: Share, step: Int32) -> None:
        """Bring a stage's data into L2 only."""
        code = "cp.async.bulk.prefetch.tensor.2d.L2.global [{$r0}, {{$r1}, {$r2}}];"
        for corner in self._corners(share, step):
            _issue(code, [share.map, *corner], share.wanted)

    def _corners(self, share: Share, step: Int32) -> list[tuple[Int32, Int32]]:
        """Where each strip's box starts, the contiguous side first."""
        tile, k = self.boxes.tile, step * self.boxes.tile.depth
        start, line = (k, share.row)
        if not tile.side.k_major:
            start, line = share.row, k + self.place * self.boxes.height
        offsets = range(0, tile.line_bytes // tile.size, self.boxes.width)
        return [(start + offset, line) for offset in offsets]


def policy_of(schedule: Schedule, swap: bool, side: int) -> Int64:
    """A weight that is read only once should not push anything else out of L2."""
    if side == swap:
        return Int64(EVICT_NORMAL)
    return cutlass.select_(schedule.blocks[swap] == 1, Int64(EVICT_FIRST), Int64(EVICT_NORMAL))


def address_of(map: Any) -> Int64:
    return Int64(map.get_ptr().toint())


def prefetch_maps(addresses: list[Int64]) -> None:
    for address in addresses:
        inline_ptx("prefetch.tensormap [{$r0}];", read_only_args=[address])


@cute.jit
def _issue(code: str, inputs: list[Any], wanted: Any) -> None:
    if wanted:
        inline_ptx(code, read_only_args=inputs)
