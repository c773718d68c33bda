"""Writes new keys and values into a KV cache, and quantises them if it is FP8.

A warp takes the key or the value of one head at one position, with 8 channels in each lane.
"""

from functools import reduce
from typing import NamedTuple

import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, const_expr, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import HeadStrides, current_stream, fake_tensor, zeros
from cutegemm.common.device.layout import ALL_LANES
from cutegemm.common.device.ptx import ceil_div, div_mod
from cutegemm.common.host.memory_bound import AppendKvSpec
from cutegemm.formats.descriptors import MIN_AMAX
from cutegemm.formats.numeric import largest

WARPS = 4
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


class GmemSide(NamedTuple):
    """The keys or the values."""

    new: Int64
    data: Int64
    scales: Int64  # 0 if `scale` applies instead
    scale: Float32
    layout: CacheLayout


class Coord(NamedTuple):
    batch: Int32  # or the page
    row: Int32
    head: Int32

    def offset(self, strides: HeadStrides) -> Int64:
        return self.batch * strides.batch + self.row * strides.row + self.head * strides.head


def entry(spec: AppendKvSpec) -> tuple[object, ...]:
    inputs = *[Int64(0)] * 3, *[Int64(0), Float32(0)] * 2, Int64(0), Int64(0), zeros(AppendLayout)
    return AppendKvKernel(spec), fake_tensor(spec.dtype, 4), *inputs, current_stream()


class AppendKvKernel:
    def __init__(self, spec: AppendKvSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(
        self, new_k: cute.Tensor, new_v: Int64, k: Int64, v: Int64, k_scales: Int64,
        k_scale: Float32, v_scales: Int64, v_scale: Float32, lengths: Int64, table: Int64,
        layout: AppendLayout, stream: CUstream,
    ) -> None:  # fmt: skip
        batch, count, heads, _ = new_k.shape
        keys = GmemSide(new_k.iterator.toint(), k, k_scales, k_scale, layout.k)
        values = GmemSide(new_v, v, v_scales, v_scale, layout.v)
        self.kernel(keys, values, lengths, table, layout, batch, count, heads).launch(
            grid=(ceil_div(batch * count * heads, WARPS), 2, 1),
            block=(32 * WARPS, 1, 1),
            use_pdl=self.spec.pdl,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self, keys: GmemSide, values: GmemSide, lengths: Int64, table: Int64, layout: AppendLayout,
        batches: Int32, count: Int32, heads: Int32,
    ) -> None:  # fmt: skip
        block, side, _ = cute.arch.block_idx()
        token, head = div_mod(block * WARPS + cute.arch.warp_idx(), heads)
        batch, row = div_mod(token, count)
        if const_expr(self.spec.pdl):
            ptx.wait_for_previous_kernel()
        if batch < batches:
            position = ptx.load_global(lengths, Int32, batch) - count + row
            if (position >= 0) & (position < layout.capacity):
                page = batch
                if table != 0:
                    index, position = div_mod(position, layout.page_size)
                    page = ptx.load_global(table, Int32, batch * layout.table_stride + index)
                source, target = Coord(batch, row, head), Coord(page, position, head)
                if (page >= 0) & (page < layout.pages):
                    if side == 0:
                        self.write(keys, source, target)
                    else:
                        self.write(values, source, target)

    @cute.jit
    def write(self, side: GmemSide, source: Coord, target: Coord) -> None:
        spec, layout, channel = self.spec, side.layout, LANE_CHANNELS * cute.arch.lane_idx()
        is_inside = channel < layout.head_dim
        address = side.new + 2 * (source.offset(layout.new) + channel)
        offset = target.offset(layout.data) + channel
        if const_expr(spec.cache_dtype == spec.dtype):
            words = ptx.load_words(address, 16, is_inside)
            ptx.store_global(side.data + 2 * offset, words, is_inside)
        else:
            values = ptx.load_floats(address, spec.dtype, LANE_CHANNELS, is_inside)
            scale, scale_address = side.scale, side.scales + 4 * target.offset(layout.scales)
            if layout.writes_scales != 0:
                scale = self.token_scale(values)
                ptx.store_global(scale_address, [scale], channel == 0)
            elif side.scales != 0:
                scale = ptx.load_global(scale_address, Float32)
            quotients = [ptx.div_rn(value, scale) for value in values]
            words = [ptx.pack_bytes(quotients[i : i + 4], spec.cache_dtype) for i in (0, 4)]
            ptx.store_global(side.data + offset, words, is_inside)

    def token_scale(self, values: list[Float32]) -> Float32:
        amax = reduce(ptx.max_nan, map(cute.math.absf, values), Float32(MIN_AMAX))
        amax = ptx.all_reduce(amax, ptx.max_nan, ALL_LANES)
        return ptx.div_rn(amax, largest(getattr(torch, self.spec.cache_dtype)))
