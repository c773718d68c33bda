"""Writes a new key or value into a KV cache, and quantises it if the cache is FP8.

A warp takes one head at one position, with 8 channels in each lane.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from cutlass import Float32, Int32, Int64, const_expr, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import HeadStrides
from cutegemm.common.device.layout import ALL_LANES
from cutegemm.common.device.ptx import div_mod
from cutegemm.formats.descriptors import MIN_AMAX
from cutegemm.formats.numeric import largest

LANE_CHANNELS = 8


class CacheLayout(NamedTuple):
    new: HeadStrides
    data: HeadStrides
    scales: HeadStrides
    writes_scales: Int32  # 1 if each token has a scale
    head_dim: Int32


class AppendLayout(NamedTuple):
    k: CacheLayout
    v: CacheLayout
    pages: Int32
    page_size: Int32  # 0 for a contiguous cache
    table_stride: Int64
    capacity: Int32


class Coord(NamedTuple):
    batch: Int32  # or the page
    row: Int32
    head: Int32

    def offset(self, strides: HeadStrides) -> Int64:
        return self.batch * strides.batch + self.row * strides.row + self.head * strides.head


class GmemSide(NamedTuple):
    """The keys or the values."""

    new: Int64
    data: Int64
    scales: Int64  # 0 if `scale` applies instead
    scale: Float32
    layout: CacheLayout

    def address_of_new(self, source: Coord) -> Int64:
        return self.new + 2 * source.offset(self.layout.new)

    def load_new(self, source: Coord) -> Sequence[Int32]:
        channel = LANE_CHANNELS * cute.arch.lane_idx()
        address = self.address_of_new(source) + 2 * channel
        return ptx.load_words(address, 16, channel < self.layout.head_dim)


def store_head(address: Int64, words: Sequence[Int32], head_dim: Int32) -> None:
    """Stores each lane's words, which hold its 8 channels in any dtype."""
    lane = cute.arch.lane_idx()
    ptx.store_global(address + 4 * len(words) * lane, words, LANE_CHANNELS * lane < head_dim)


@dataclass(frozen=True)
class CacheWriter:
    dtype: str
    cache_dtype: str
    table: Int64  # 0 for a contiguous cache
    layout: AppendLayout

    @cute.jit
    def append(
        self, side: GmemSide, source: Coord, position: Int32, words: Sequence[Int32]
    ) -> None:
        """A position that the cache lacks is passed over."""
        layout = self.layout
        if (position >= 0) & (position < layout.capacity):
            page, row = source.batch, position
            if self.table != 0:
                index, row = div_mod(position, layout.page_size)
                page = ptx.load_global(self.table, Int32, page * layout.table_stride + index)
            if (page >= 0) & (page < layout.pages):
                self.write(side, Coord(page, row, source.head), words)

    @cute.jit
    def write(self, side: GmemSide, target: Coord, words: Sequence[Int32]) -> None:
        layout, offset = side.layout, target.offset(side.layout.data)
        if const_expr(self.cache_dtype == self.dtype):
            store_head(side.data + 2 * offset, words, layout.head_dim)
        else:
            values = ptx.to_floats(words, self.dtype)
            scale, scale_address = side.scale, side.scales + 4 * target.offset(layout.scales)
            if layout.writes_scales != 0:
                scale = self.token_scale(values)
                ptx.store_global(scale_address, [scale], cute.arch.lane_idx() == 0)
            elif side.scales != 0:
                scale = ptx.load_global(scale_address, Float32)
            quotients = [ptx.div_rn(value, scale) for value in values]
            store_head(
                side.data + offset, ptx.to_words(quotients, self.cache_dtype), layout.head_dim
            )

    def token_scale(self, values: list[Float32]) -> Float32:
        amax = reduce(ptx.max_nan, map(cute.math.absf, values), Float32(MIN_AMAX))
        amax = ptx.all_reduce(amax, ptx.max_nan, ALL_LANES)
        return ptx.div_rn(amax, largest(getattr(torch, self.cache_dtype)))
