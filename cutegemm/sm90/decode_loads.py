"""Where the decode kernel finds its queries and its cache, and each lane's share of them.

Neither product minds the order of the channels. So a lane loads whole runs of 16 bytes, and the
MMA takes them for the channels that it expects.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cutegemm.dsl import ptx
from cutegemm.dsl.arguments import Heads
from cutegemm.dsl.schedule import divide
from cutegemm.dsl.slab import lane_origin
from cutegemm.sm90.decode import SIZE, Variant


class Table(NamedTuple):
    data: Int64  # 0 for a contiguous cache, which has one page for each sequence
    stride: Int64


class Sizes(NamedTuple):
    batches: Int32
    positions: Int32
    kv_heads: Int32
    group: Int32  # query heads for each KV head
    inverse_group: Int32  # in 256ths, rounded up
    page_bits: Int32
    capacity: Int32
    splits: Int32


class Place(NamedTuple):
    """Where a block lies in the cache."""

    page: Int32
    slot: Int32
    head: Int32
    last: Int32  # past the length may lie NaN, so later rows repeat this one

    def address(self, x: Heads, row: Int32, itemsize: int) -> Int64:
        start = x.data + itemsize * (self.page * x.batch_stride + self.head * x.head_stride)
        return start + itemsize * x.row_stride * Int64(self.slot + cutlass.min(row, self.last))


class Work(NamedTuple):
    """A CTA's."""

    batch: Int32
    kv_head: Int32
    split: Int32
    sizes: Sizes

    @staticmethod
    def find(sizes: Sizes) -> "Work":
        pair, split, _ = cute.arch.block_idx()
        return Work(*divide(pair, sizes.kv_heads), split, sizes)

    def query(self, number: Int32) -> tuple[Int32, Int32]:
        """Its position and head. Spare ones repeat the last."""
        sizes = self.sizes
        number = cutlass.min(number, sizes.positions * sizes.group - 1)
        position = (number * sizes.inverse_group) >> 8
        return position, (self.kv_head - position) * sizes.group + number

    def page_of(self, table: Table, key: Int32) -> Int32:
        entry = table.data + 4 * (self.batch * table.stride + (key >> self.sizes.page_bits))
        return _load_if((table.data != 0) & (key < self.sizes.capacity), entry, self.batch)

    def place(self, page: Int32, start: Int32, length: Int32) -> Place:
        bits = self.sizes.page_bits
        return Place(page, start - (start >> bits << bits), self.kv_head, length - start - 1)


@dataclass(frozen=True)
class Block:
    """A lane's share of 16 keys and values, as (word, row)."""

    keys: cute.Tensor  # a quarter of two rows
    values: cute.Tensor  # an eighth of four
    scales: cute.Tensor  # of those two rows: K's, then V's
    itemsize: int

    @staticmethod
    def allocate(variant: Variant) -> "Block":
        words = 16 * variant.itemsize
        keys, values = (cute.make_rmem_tensor((words // rows, rows), Int32) for rows in (2, 4))
        return Block(keys, values, cute.make_rmem_tensor((2, 2), Float32), variant.itemsize)

    def load(self, cache: tuple[Heads, ...], place: Place) -> None:
        (k, k_scales, v, v_scales), (row, column) = cache, lane_origin()
        for i, down in enumerate((0, 8)):
            start = place.address(k, row + down, self.itemsize) + 8 * column
            self.load_row(self.keys[None, i], start, 64)
        for i, down in enumerate((0, 1, 8, 9)):
            start = place.address(v, column + down, self.itemsize) + 16 * row
            self.load_row(self.values[None, i], start, 128)
        for half, x in enumerate((k_scales, v_scales) if self.itemsize == 1 else ()):
            for i in range(2):
                address = place.address(x, row + 8 * i, 4)
                self.scales[i, half] = _load_if(x.data != 0, address, Float32(1.0))

    def load_row(self, words: cute.Tensor, start: Int64, step: int) -> None:
        hint = f".L1::no_allocate.L2::{SIZE * self.itemsize}B"  # a row's first load brings it all
        for run in range(cute.size(words) // 4):
            for i, word in enumerate(ptx.load_words(start + run * step, hint)):
                words[4 * run + i] = word


def channel_of(variant: Variant, pair: Int32) -> Int32:
    """Where one of this lane's pairs of V's channels starts."""
    row = lane_origin()[0]
    return 16 * row + 2 * pair if variant.is_fp8 else 64 * (pair >> 2) + 8 * row + 2 * (pair & 3)


def load_query(variant: Variant, work: Work, q: Heads) -> list[Int32]:
    """Of one query, the channels that this lane has of a key."""
    (row, column), run = lane_origin(), 16 // variant.itemsize
    position, head = work.query(row)
    line = work.batch * q.batch_stride + position * q.row_stride + head * q.head_stride
    start = q.data + 2 * line + column * run
    offsets = [2 * (x + y) for x in range(0, SIZE, 4 * run) for y in range(0, run, 8)]
    return [word for offset in offsets for word in ptx.load_words(start + offset, "")]


def _load_if(wanted: Any, address: Int64, otherwise: Any) -> Any:
    """One word."""
    code = "{ .reg .pred p; setp.ne.b32 p, {$r0}, 0; mov.b32 {$w0}, {$r2};"
    code += " @p ld.global.b32 {$w0}, [{$r1}]; }"
    inputs = [Int32(wanted), address, otherwise]
    return cute.arch.inline_ptx(code, write_only_types=[type(otherwise)], read_only_args=inputs)
