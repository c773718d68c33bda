"""Where the decode kernel finds its queries and its cache, and each lane's part of them.

The order of the channels does not matter to either product. So a lane loads whole vectors of 16
bytes, and the MMA takes them in place of the channels that it expects.
"""

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Numeric, cute
from cutlass.cute.arch import inline_ptx

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import HeadTensor
from cutegemm.common.device.layout import lane_coord
from cutegemm.common.host.decode import BLOCK_KEYS, DecodeSpec
from cutegemm.common.kernels.decode.scheduler import DecodeShape


class GmemCache(NamedTuple):
    k: HeadTensor
    k_scales: HeadTensor
    v: HeadTensor
    v_scales: HeadTensor


class BlockTable(NamedTuple):
    data: Int64  # 0 for a contiguous cache, which has one page for each sequence
    stride: Int64


class BlockCoord(NamedTuple):
    """Where a block of keys is in the cache."""

    page: Int32
    first_row: Int32  # in the page
    head: Int32
    # The first and last rows of the block that are seen. Others repeat them, as they may be NaN.
    seen: tuple[Int32 | None, Int32]
    bits: Int32 | None = None  # with a key mask, one for each row that is seen

    def address(self, x: HeadTensor, row: Int32, itemsize: int) -> Int64:
        if self.bits is not None:
            last_seen = 31 - Int32(cute.arch.clz(self.bits))  # `seen` needs a signed comparison
            row = cutlass.select_((self.bits >> row & 1) != 0, row, last_seen)
        row = row if self.seen[0] is None else cutlass.max(row, self.seen[0])
        start = x.data + itemsize * (self.page * x.batch_stride + self.head * x.head_stride)
        return start + itemsize * x.row_stride * Int64(
            self.first_row + cutlass.min(row, self.seen[1])
        )


class DecodeTile(NamedTuple):
    batch: Int32
    kv_head: Int32
    first_query: Int32
    shape: DecodeShape

    def query_coord(self, query: Int32) -> tuple[Int32, Int32]:
        """The position and head of one of the MMA's 8 queries. Unused ones repeat the last."""
        shape = self.shape
        query = cutlass.min(self.first_query + query, shape.positions * shape.group - 1)
        position = (query * shape.inverse_group) >> 16
        return position, (self.kv_head - position) * shape.group + query

    def line_of(self, query: Int32) -> Int32:
        """Where a query is among its sequence's positions and heads."""
        position, head = self.query_coord(query)
        return position * (self.shape.kv_heads * self.shape.group) + head

    def page_of(self, table: BlockTable, key: Int32, hint: str = "") -> Int32:
        entry = table.data + 4 * (self.batch * table.stride + (key >> self.shape.page_bits))
        return _load_word_if(
            (table.data != 0) & (key < self.shape.capacity), entry, self.batch, hint
        )

    def has_page(self, page: Int32) -> Boolean:
        return (page >= 0) & (page < self.shape.pages)

    def block_coord(
        self, page: Int32, start: Int32, first_key: Int32 | None, length: Int32
    ) -> BlockCoord:
        bits, first = self.shape.page_bits, None if first_key is None else first_key - start
        seen = first, length - start - 1
        return BlockCoord(page, start - (start >> bits << bits), self.kv_head, seen)


@dataclass(frozen=True)
class KeyMask:
    """Which keys of a block are seen. With no mask, it computes nothing."""

    address: Int64 | None
    tile: DecodeTile
    first_key: Int32
    length: Int32

    def load(self, start: Int32) -> Int32:
        """Each of the first lanes gets one key's entry."""
        if self.address is None:
            return Int32(1)
        key = start + cute.arch.lane_idx()
        is_key = (key < start + BLOCK_KEYS) & (key >= self.first_key) & (key < self.length)
        address = self.address + Int64(self.tile.batch) * self.tile.shape.capacity + key
        return ptx.load_words(address, 1, is_key)[0]

    def bits(self, entry: Int32) -> Int32:
        return Int32(1) if self.address is None else cute.arch.vote_ballot_sync(entry != 0)

    def applied(self, coord: BlockCoord, bits: Int32) -> BlockCoord:
        return coord if self.address is None else coord._replace(bits=bits)


@dataclass(frozen=True)
class KvBlock:
    """A lane's part of 16 keys and values, as (word, row)."""

    k: cute.Tensor  # a quarter of each of two rows
    v: cute.Tensor  # an eighth of each of four rows
    scales: cute.Tensor  # of those two rows: K's, then V's
    spec: DecodeSpec

    @staticmethod
    def allocate(spec: DecodeSpec) -> "KvBlock":
        k = cute.make_rmem_tensor((spec.head_dim * spec.itemsize // 16, 2), Int32)
        v = cute.make_rmem_tensor((spec.v_dim * spec.itemsize // 32, 4), Int32)
        return KvBlock(k, v, cute.make_rmem_tensor((2, 2), Float32), spec)

    def load(self, cache: GmemCache, coord: BlockCoord) -> None:
        (row, column), size, vector = lane_coord(), self.spec.itemsize, self.spec.v_vector_bytes
        for i, down in enumerate((0, 8)):
            _load_row(self.k[None, i], coord.address(cache.k, row + down, size) + 8 * column, 4, 16)
        for i, down in enumerate((0, 1, 8, 9)):
            start = coord.address(cache.v, column + down, size) + vector * row
            _load_row(self.v[None, i], start, 8, vector)
        for j, x in enumerate((cache.k_scales, cache.v_scales) if size == 1 else ()):
            for i in range(2):
                address = coord.address(x, row + 8 * i, 4)
                self.scales[i, j] = _load_word_if(x.data != 0, address, Float32(1.0))


def prefetch_block(spec: DecodeSpec, cache: GmemCache, coord: BlockCoord) -> None:
    """Two lanes share a row, and take its lines of 128 bytes in turn."""
    lane = cute.arch.lane_idx()
    for x, size in ((cache.k, spec.head_dim), (cache.v, spec.v_dim)):
        start, row_bytes = coord.address(x, lane >> 1, spec.itemsize), size * spec.itemsize
        for offset in range(0, row_bytes, 256):
            address = start + cutlass.min(offset + 128 * (lane & 1), row_bytes - 16)
            ptx.prefetch_to_l2(address)
    for x in (cache.k_scales, cache.v_scales) if spec.is_fp8 else ():
        ptx.prefetch_to_l2(coord.address(x, lane >> 1, 4), x.data != 0)


def _load_row(words: cute.Tensor, start: Int64, lanes: int, vector_bytes: int) -> None:
    """This many lanes share the row. Their first load fetches as much of it as L2 will take."""
    count, row_bytes = vector_bytes // 4, 4 * cute.size(words) * lanes
    hint = f".L1::no_allocate.L2::{gcd(row_bytes, 256)}B"
    for vector in range(cute.size(words) // count):
        address = start + vector * lanes * vector_bytes
        for i, word in enumerate(ptx.load_words(address, vector_bytes, hint=hint)):
            words[count * vector + i] = word


def channel_of(spec: DecodeSpec, pair: Int32) -> Int32:
    """Where one of this lane's pairs of V's channels starts."""
    width = spec.v_vector_bytes // spec.itemsize
    vector, within = ptx.div_mod(2 * pair, width)
    return (8 * vector + lane_coord()[0]) * width + within


def load_query(spec: DecodeSpec, tile: DecodeTile, q: HeadTensor) -> list[Int32]:
    """Loads the same channels of one query as this lane has of each key."""
    (row, column), per_vector = lane_coord(), 16 // spec.itemsize
    position, head = tile.query_coord(row)
    line = tile.batch * q.batch_stride + position * q.row_stride + head * q.head_stride
    start = q.data + 2 * line + column * per_vector
    offsets = [
        2 * (x + y)
        for x in range(0, spec.head_dim, 4 * per_vector)
        for y in range(0, per_vector, 8)
    ]
    return [word for offset in offsets for word in ptx.load_words(start + offset, 16)]


def _load_word_if(
    condition: Boolean, address: Int64, otherwise: Numeric, hint: str = ""
) -> Numeric:
    code = "{ .reg .pred p; setp.ne.b32 p, {$r0}, 0; mov.b32 {$w0}, {$r2};"
    code += " @p ld.global" + hint + ".b32 {$w0}, [{$r1}]; }"
    inputs = [Int32(condition), address, otherwise]
    return inline_ptx(code, write_only_types=[type(otherwise)], read_only_args=inputs)
