"""Where the decode kernel finds its queries and its cache, and each lane's part of them.

The order of the channels does not matter to either product. So a lane loads whole vectors of 16
bytes, and the MMA takes them in place of the channels that it expects.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Numeric, cute
from cutlass.cute.arch import inline_ptx

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import HeadTensor
from cutegemm.common.device.layout import lane_coord
from cutegemm.common.device.ptx import div_mod
from cutegemm.sm90.decode.host import HEAD_DIM, Sm90DecodeSpec


class GmemCache(NamedTuple):
    k: HeadTensor
    k_scales: HeadTensor
    v: HeadTensor
    v_scales: HeadTensor


class BlockTable(NamedTuple):
    data: Int64  # 0 for a contiguous cache, which has one page for each sequence
    stride: Int64


class DecodeShape(NamedTuple):
    batch: Int32
    positions: Int32
    kv_heads: Int32
    group: Int32  # the query heads for each KV head
    inverse_group: Int32  # in 256ths, rounded up
    pages: Int32
    page_bits: Int32
    capacity: Int32
    splits: Int32


class BlockCoord(NamedTuple):
    """Where a block of keys is in the cache."""

    page: Int32
    first_row: Int32  # in the page
    head: Int32
    last_row: Int32  # in the block; later rows repeat it, because past the length there may be NaN

    def address(self, x: HeadTensor, row: Int32, itemsize: int) -> Int64:
        start = x.data + itemsize * (self.page * x.batch_stride + self.head * x.head_stride)
        return start + itemsize * x.row_stride * Int64(
            self.first_row + cutlass.min(row, self.last_row)
        )


class DecodeTile(NamedTuple):
    batch: Int32
    kv_head: Int32
    split: Int32
    shape: DecodeShape

    @staticmethod
    def of_this_cta(shape: DecodeShape) -> "DecodeTile":
        index, split, _ = cute.arch.block_idx()
        return DecodeTile(*div_mod(index, shape.kv_heads), split, shape)

    def query_coord(self, query: Int32) -> tuple[Int32, Int32]:
        """The position and head of one of the MMA's 8 queries. Unused ones repeat the last."""
        shape = self.shape
        query = cutlass.min(query, shape.positions * shape.group - 1)
        position = (query * shape.inverse_group) >> 8
        return position, (self.kv_head - position) * shape.group + query

    def page_of(self, table: BlockTable, key: Int32) -> Int32:
        entry = table.data + 4 * (self.batch * table.stride + (key >> self.shape.page_bits))
        return _load_word_if((table.data != 0) & (key < self.shape.capacity), entry, self.batch)

    def has_page(self, page: Int32) -> Boolean:
        return (page >= 0) & (page < self.shape.pages)

    def block_coord(self, page: Int32, start: Int32, length: Int32) -> BlockCoord:
        bits = self.shape.page_bits
        return BlockCoord(page, start - (start >> bits << bits), self.kv_head, length - start - 1)


@dataclass(frozen=True)
class KvBlock:
    """A lane's part of 16 keys and values, as (word, row)."""

    k: cute.Tensor  # a quarter of each of two rows
    v: cute.Tensor  # an eighth of each of four rows
    scales: cute.Tensor  # of those two rows: K's, then V's
    itemsize: int

    @staticmethod
    def allocate(spec: Sm90DecodeSpec) -> "KvBlock":
        k, v = (cute.make_rmem_tensor((16 * spec.itemsize // rows, rows), Int32) for rows in (2, 4))
        return KvBlock(k, v, cute.make_rmem_tensor((2, 2), Float32), spec.itemsize)

    def load(self, cache: GmemCache, coord: BlockCoord) -> None:
        row, column = lane_coord()
        for i, down in enumerate((0, 8)):
            self.load_row(
                self.k[None, i], coord.address(cache.k, row + down, self.itemsize) + 8 * column, 64
            )
        for i, down in enumerate((0, 1, 8, 9)):
            self.load_row(
                self.v[None, i],
                coord.address(cache.v, column + down, self.itemsize) + 16 * row,
                128,
            )
        for j, x in enumerate((cache.k_scales, cache.v_scales) if self.itemsize == 1 else ()):
            for i in range(2):
                address = coord.address(x, row + 8 * i, 4)
                self.scales[i, j] = _load_word_if(x.data != 0, address, Float32(1.0))

    def load_row(self, words: cute.Tensor, start: Int64, stride: int) -> None:
        hint = f".L1::no_allocate.L2::{HEAD_DIM * self.itemsize}B"  # the first load fetches the row
        for vector in range(cute.size(words) // 4):
            for i, word in enumerate(ptx.load_words(start + vector * stride, 16, hint=hint)):
                words[4 * vector + i] = word


def channel_of(spec: Sm90DecodeSpec, pair: Int32) -> Int32:
    """Where one of this lane's pairs of V's channels starts."""
    row = lane_coord()[0]
    return 16 * row + 2 * pair if spec.is_fp8 else 64 * (pair >> 2) + 8 * row + 2 * (pair & 3)


def load_query(spec: Sm90DecodeSpec, tile: DecodeTile, q: HeadTensor) -> list[Int32]:
    """Loads the same channels of one query as this lane has of each key."""
    (row, column), per_vector = lane_coord(), 16 // spec.itemsize
    position, head = tile.query_coord(row)
    line = tile.batch * q.batch_stride + position * q.row_stride + head * q.head_stride
    start = q.data + 2 * line + column * per_vector
    offsets = [
        2 * (x + y) for x in range(0, HEAD_DIM, 4 * per_vector) for y in range(0, per_vector, 8)
    ]
    return [word for offset in offsets for word in ptx.load_words(start + offset, 16)]


def _load_word_if(condition: Boolean, address: Int64, otherwise: Numeric) -> Numeric:
    code = "{ .reg .pred p; setp.ne.b32 p, {$r0}, 0; mov.b32 {$w0}, {$r2};"
    code += " @p ld.global.b32 {$w0}, [{$r1}]; }"
    inputs = [Int32(condition), address, otherwise]
    return inline_ptx(code, write_only_types=[type(otherwise)], read_only_args=inputs)
