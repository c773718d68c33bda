"""Attention of a few queries over a KV cache, which goes from global memory straight to registers.

A CTA has 8 queries of one KV head of one sequence, and a share of its keys. Each warp takes one
block at a time and keeps a softmax of its own, so the warps synchronise only at the end.

Both products are transposed, which puts the 8 queries on the narrow side of `mma.sync`:

    scores[key, query] = K @ Q.T        acc[channel, query] += V.T @ P
"""

from dataclasses import dataclass
from functools import reduce
from itertools import product
from math import e, inf, log2
from operator import add
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Numeric, const_expr, cute
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.dequant import Dequant
from cutegemm.common.device.launch import (
    HeadStrides,
    HeadTensor,
    current_stream,
    fake_tensor,
    zeros,
)
from cutegemm.common.device.layout import COLUMN_LANES, ROW_LANES, lane_coord
from cutegemm.common.device.mma_sync import mma_16bit
from cutegemm.common.device.ptx import Int, div_mod
from cutegemm.common.host.decode import BLOCK_KEYS, BLOCK_QUERIES, DecodeSpec
from cutegemm.common.kernels.decode.append import (
    NewAddresses,
    NewLayout,
    NewTokens,
    append_new_tokens,
)
from cutegemm.common.kernels.decode.combine import (
    SMEM_CARVEOUT,
    CombineKernel,
    Results,
    combine_if_last,
    lines_of,
    quantize_results,
)
from cutegemm.common.kernels.decode.loads import (
    BlockTable,
    DecodeTile,
    GmemCache,
    KeyMask,
    KvBlock,
    channel_of,
    load_query,
    prefetch_block,
)
from cutegemm.common.kernels.decode.scheduler import (
    EVEN,
    PLAN_BYTES,
    DecodeShape,
    Split,
    make_plan,
    survey,
)
from cutegemm.core.attention import LOWEST

PAST_L1 = ".relaxed.gpu"  # L1 must not keep what the previous kernel may yet overwrite


class DecodeLayout(NamedTuple):
    q: HeadStrides
    k: HeadStrides
    k_scales: HeadStrides
    v: HeadStrides
    v_scales: HeadStrides
    table_stride: Int64
    softcap: Float32
    shape: DecodeShape
    new: NewLayout


class Softmax(NamedTuple):
    scale: Float32
    softcap: Float32
    sinks: Int64
    key_mask: Int64
    out_scale: Float32


Inputs = tuple[HeadTensor, GmemCache, BlockTable, Softmax, NewTokens]


def entry(spec: DecodeSpec) -> tuple[object, ...]:
    inputs = *[Int64(0)] * 13, Float32(0), Float32(0), zeros(NewAddresses), zeros(DecodeLayout)
    return DecodeKernel(spec), fake_tensor(spec.dtype, 4), *inputs, current_stream()


class DecodeKernel:
    def __init__(self, spec: DecodeSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(
        self, out: cute.Tensor, lse: Int64, workspace: Int64, codes: Int64, code_scales: Int64,
        q: Int64, k: Int64, k_scales: Int64, v: Int64, v_scales: Int64, lengths: Int64,
        table: Int64, sinks: Int64, key_mask: Int64, scale: Float32, out_scale: Float32,
        new: NewAddresses, layout: DecodeLayout, stream: CUstream,
    ) -> None:  # fmt: skip
        results = Results(out.iterator.toint(), lse, workspace, codes, code_scales)
        shape = layout.shape
        cache = GmemCache(
            layout.k.at(k),
            layout.k_scales.at(k_scales),
            layout.v.at(v),
            layout.v_scales.at(v_scales),
        )
        inputs = layout.q.at(q), cache, lengths, BlockTable(table, layout.table_stride)
        softmax = Softmax(scale, layout.softcap, sinks, key_mask, out_scale)
        self.kernel(results, *inputs, softmax, NewTokens(new, layout.new, lengths), shape).launch(
            grid=(shape.cta_slots * shape.kv_heads * shape.query_blocks, 1, 1),
            block=(32 * self.spec.warps, 1, 1),
            min_blocks_per_mp=self.spec.ctas_per_sm,
            preferred_smem_carveout=SMEM_CARVEOUT,
            use_pdl=self.spec.pdl,
            stream=stream,
        )
        if shape.combine_warps > 0:
            CombineKernel(self.spec)(results, shape, stream)

    @cute.kernel
    def kernel(
        self, results: Results, q: HeadTensor, cache: GmemCache, lengths: Int64, table: BlockTable,
        softmax: Softmax, new: NewTokens, shape: DecodeShape,
    ) -> None:  # fmt: skip
        spec, smem = self.spec, SmemAllocator()
        by_warp = ptx.allocate_bytes(smem, spec.warps * _warp_bytes(spec))
        slot, part = div_mod(cute.arch.block_idx()[0], shape.kv_heads * shape.query_blocks)
        kv_head, query_block = div_mod(part, shape.query_blocks)
        sequence, index = div_mod(slot, shape.even_splits)
        splits = shape.even_splits * Int32(sequence < shape.batch)
        if const_expr(spec.pdl):
            if (splits > 0) & (slot <= shape.shares):  # later waves would prefetch too late
                guess = Split(sequence, shape.length_of(lengths, sequence, PAST_L1), index, splits)
                self.prefetch(DecodeTile(sequence, kv_head, Int32(0), shape), guess, cache, table)
            ptx.wait_for_previous_kernel()
        split = Split(sequence, shape.length_of(lengths, sequence), index, splits)
        is_uneven, all_keys = survey(spec, shape, lengths)
        plan = ptx.allocate_bytes(smem, PLAN_BYTES)
        if is_uneven:
            make_plan(spec, shape, lengths, all_keys, slot, results.workspace, plan)
            split = Split.load(plan)
        elif (cute.arch.block_idx()[0] == 0) & (shape.combine_warps > 0):
            ptx.store_global(results.workspace, [ptx.opaque(EVEN)], cute.arch.thread_idx()[0] == 0)
        tile = DecodeTile(split.sequence, kv_head, BLOCK_QUERIES * query_block, shape)
        inputs = q, cache, table, softmax, new
        self.run(tile, split, slot, inputs, results, by_warp)
        if (is_uneven | (shape.even_splits > 1)) & (shape.combine_warps == 0):
            # A real loop would hoist its invariants, and they would spill in the loop over keys.
            for turn in cutlass.range_constexpr(2):
                if const_expr(turn):
                    split, slot = Split.load(plan + 16), 2 * shape.batch - 1 - slot
                    split = split._replace(splits=split.splits * Int32(is_uneven))
                    tile = tile._replace(batch=split.sequence)
                    self.run(tile, split, slot, inputs, results, by_warp)
                cute.arch.sync_threads()
                if split.splits > 1:
                    first = slot - split.split
                    combine_if_last(spec, results, tile, first, split.splits, plan + 32)

    @cute.jit
    def prefetch(self, tile: DecodeTile, split: Split, cache: GmemCache, table: BlockTable) -> None:
        """Brings an even batch's first block into L2, beside the previous kernel.

        L2 sees every write, so a length or a page that is out of date only wastes the prefetch.
        """
        first = split.first_block(self.spec, tile.shape)
        coord = tile.block_coord(tile.page_of(table, first, PAST_L1), first, None, split.length)
        if (first < split.length) & tile.has_page(coord.page):
            prefetch_block(self.spec, cache, coord)

    @cute.jit
    def run(
        self, tile: DecodeTile, split: Split, slot: Int32, inputs: Inputs, results: Results,
        by_warp: Int32,
    ) -> None:  # fmt: skip
        spec, warp = self.spec, cute.arch.warp_idx()
        if split.splits > 0:
            if const_expr(spec.appends):
                append_new_tokens(spec, inputs[4], tile, *inputs[:3])
            self.attend(tile, split, *inputs[:4]).write_result(by_warp, warp)
            cute.arch.sync_threads()
            for i in cutlass.range(warp, 2 * spec.channel_pairs, spec.warps, unroll=1):
                self.store(results, inputs[3], by_warp, tile, split, slot, i >> 1, i & 1)
            if const_expr(spec.quantizer):
                quantize_results(spec, results, tile, split.splits == 1)

    @cute.jit
    def attend(
        self, tile: DecodeTile, split: Split, q: HeadTensor, cache: GmemCache, table: BlockTable,
        softmax: Softmax,
    ) -> "LaneAttention":  # fmt: skip
        spec, length = self.spec, split.length
        first_key = tile.shape.first_key(spec, length)
        seen = first_key if const_expr(spec.window) else None, length
        first, stride = split.first_block(spec, tile.shape), spec.warps * split.splits * BLOCK_KEYS
        key_mask = softmax.key_mask if const_expr(spec.key_mask) else None
        mask = KeyMask(key_mask, tile, first_key, length)
        coord = tile.block_coord(tile.page_of(table, first), first, *seen)
        page = tile.page_of(table, first + stride)
        query, block = load_query(spec, tile, q), KvBlock.allocate(spec)
        entry, next_entry = mask.load(first), mask.load(first + stride)
        bits = mask.bits(entry)
        is_loaded = (first < length) & tile.has_page(coord.page) & (bits != 0)
        if is_loaded:
            block.load(cache, mask.applied(coord, bits))
        lane = LaneAttention.make(spec, tile, query, softmax, length)
        # Loading one iteration ahead keeps ptxas from delaying V's loads until K's have arrived.
        for start in cutlass.range(first, length, stride, unroll=1):
            if is_loaded:
                lane.attend(block, start, bits)
            bits = mask.bits(next_entry)
            is_loaded = (start + stride < length) & tile.has_page(page) & (bits != 0)
            if is_loaded:
                block.load(cache, mask.applied(tile.block_coord(page, start + stride, *seen), bits))
            page = tile.page_of(table, start + 2 * stride)
            next_entry = mask.load(start + 2 * stride)
        return lane

    @cute.jit
    def store(
        self, results: Results, softmax: Softmax, by_warp: Int32, tile: DecodeTile, split: Split,
        slot: Int32, pair: Int32, j: Int32,
    ) -> None:  # fmt: skip
        """Stores a pair of channels of the lane's query `j`."""
        spec, shape, query, sink = self.spec, tile.shape, lane_coord()[1] + j, None
        head, channel = tile.query_coord(query)[1], channel_of(spec, pair)
        if const_expr(spec.sinks_dtype):  # it counts once, in the first split
            sink = Float32(ptx.load_global(softmax.sinks, ptx.DTYPES[str(spec.sinks_dtype)], head))
            sink = cutlass.select_(split.split == 0, sink * log2(e), Float32(-inf))
        even, odd, lse = combine_warps(spec, by_warp, pair, j, sink)
        even, odd = even * softmax.out_scale, odd * softmax.out_scale
        line = tile.line_of(query)
        if tile.first_query + query < shape.positions * shape.group:
            if split.splits == 1:
                whole = Int64(tile.batch) * lines_of(shape) + line
                target = results.out + 2 * (whole * spec.v_dim + channel)
                ptx.store_global(target, [ptx.pack(even, odd, spec.dtype)])
                results.store_lse(whole, lse, channel == 0)
            else:
                target = results.split(spec, shape, slot, line)
                ptx.store_global(target + 4 * channel, [even, odd])
                ptx.store_global(target + 4 * spec.v_dim, [lse], channel == 0)


@dataclass(frozen=True)
class LaneAttention:
    """For each of two queries, a lane has the scores of two keys and an eighth of the channels."""

    spec: DecodeSpec
    query: list[Int32]  # the B operand of K @ Q.T
    scales: list[Float32]  # these take its results to scores in base 2
    last_keys: list[Int32]  # the last key that each query sees
    window: Int32
    cap: Float32  # in base 2
    acc: cute.Tensor  # (value, pair of channels)
    softmax: cute.Tensor  # each query's row_max, then each one's row_sum over this lane's keys

    @staticmethod
    def make(
        spec: DecodeSpec, tile: DecodeTile, query: list[Int32], options: Softmax, length: Int32
    ) -> "LaneAttention":
        queries, scale = [lane_coord()[1] + j for j in range(2)], options.scale * log2(e)
        if spec.is_fp8:
            query, divisor = _fit_fp16(query, spec.dtype)
            scale *= divisor
        scales = [cute.arch.shuffle_sync(scale, 4 * each) for each in queries]
        last_keys = [length - tile.shape.positions + tile.query_coord(each)[0] for each in queries]
        acc = cute.make_rmem_tensor((4, spec.channel_pairs), Float32)
        softmax = cute.make_rmem_tensor(4, Float32)
        acc.fill(0.0)
        for i, value in enumerate((LOWEST, LOWEST, 0.0, 0.0)):
            softmax[i] = value
        return LaneAttention(
            spec,
            query,
            scales,
            last_keys,
            tile.shape.window,
            options.softcap * log2(e),
            acc,
            softmax,
        )

    def attend(self, block: KvBlock, start: Int32, bits: Int32) -> None:
        # FP8 converts to FP16 at a quarter of the cost of BF16.
        dtype = "float16" if self.spec.is_fp8 else self.spec.dtype
        keys, scores = [self.dequant(row) for row in _rows(block.k)], [Float32(0.0)] * 4
        for i in range(0, len(self.query), 2):
            a = [row[i + j] for j in range(2) for row in keys]
            scores = mma_16bit(dtype, a, self.query[i : i + 2], scores)

        key, own_bits = start + lane_coord()[0], bits >> lane_coord()[0]
        p = [self.update_softmax(scores[j::2], j, block, key, own_bits) for j in range(2)]
        b = [ptx.movmatrix(ptx.pack(x, y, dtype)) for x, y in zip(*p, strict=True)]

        values = _rows(block.v)
        low, high = (self.dequant(self.interleave(*values[i : i + 2])) for i in (0, 2))
        for pair in range(self.spec.channel_pairs):
            a = low[2 * pair : 2 * pair + 2] + high[2 * pair : 2 * pair + 2]
            total = mma_16bit(dtype, a, b, [self.acc[i, pair] for i in range(4)])
            for i in range(4):
                self.acc[i, pair] = total[i]

    def update_softmax(
        self, products: list[Float32], j: int, block: KvBlock, key: Int32, bits: Int32
    ) -> list[Float32]:
        """Rescales `acc`, and returns query `j`'s P for `key` and `key + 8`, times V's scales."""
        is_fp8, softmax, scores = self.spec.is_fp8, self.softmax, []
        k_scales, v_scales = _rows(block.scales) if is_fp8 else [[1.0, 1.0]] * 2
        for i, x in enumerate(products):
            score, is_seen = x * self.scales[j] * k_scales[i], key + 8 * i <= self.last_keys[j]
            if self.spec.softcap:
                score = self.cap * ptx.tanh(score * cute.arch.rcp_approx(self.cap))
            if self.spec.window:
                is_seen &= key + 8 * i > self.last_keys[j] - self.window
            if self.spec.key_mask:
                is_seen &= (bits & 1 << 8 * i) != 0
            scores.append(cutlass.select_(is_seen, score, Float32(-inf)))
        # With V's scale counted in the maximum, the scaled probabilities fit FP16's range.
        bounds = [scores[i] + _exponent(v_scales[i]) for i in range(2)] if is_fp8 else scores
        row_max = cute.arch.fmax(
            softmax[j], ptx.all_reduce(cute.arch.fmax(*bounds), cute.arch.fmax, COLUMN_LANES)
        )
        rescale, p = ptx.exp2(softmax[j] - row_max), [ptx.exp2(x - row_max) for x in scores]
        softmax[j], softmax[2 + j] = row_max, softmax[2 + j] * rescale + add(*p)
        for i, pair in product((j, 2 + j), range(self.spec.channel_pairs)):
            self.acc[i, pair] *= rescale
        return [p[i] * v_scales[i] for i in range(2)]

    def interleave(self, first: list[Int32], second: list[Int32]) -> list[Int32]:
        """Two rows of V, with their values of each channel side by side."""
        orders = (0x5140, 0x7362) if self.spec.is_fp8 else (0x5410, 0x7632)
        return [
            ptx.prmt(x, y, order) for x, y in zip(first, second, strict=True) for order in orders
        ]

    def dequant(self, words: list[Int32]) -> list[Int32]:
        if not self.spec.is_fp8:
            return words
        dequant = Dequant(self.spec.cache_dtype, "float16")
        return [dequant.values(word >> shift) for word in words for shift in (0, 16)]

    def write_result(self, results: Int32, warp: Int32) -> None:
        for j in (2, 3):
            self.softmax[j] = ptx.all_reduce(self.softmax[j], add, COLUMN_LANES)
        for index, x in enumerate(
            [*(self.acc[None, i] for i in range(self.spec.channel_pairs)), self.softmax]
        ):
            for j in range(2):
                target = _warp_result(self.spec, results, warp, index, j)
                target[0], target[1] = x[j], x[2 + j]


def combine_warps(
    spec: DecodeSpec, results: Int32, pair: Int32, j: Int32, sink: Float32 | None
) -> tuple[Float32, ...]:
    """For the lane's query `j`: its output in a pair of channels, and its log-sum-exp."""
    accs, softmaxes = (
        [_warp_result(spec, results, warp, index, j).load() for warp in range(spec.warps)]
        for index in (pair, spec.channel_pairs)
    )
    if sink is not None:  # a key with no value
        accs, softmaxes = [*accs, (0.0, 0.0)], [*softmaxes, (sink, 1.0)]
    row_max = reduce(cute.arch.fmax, (softmax[0] for softmax in softmaxes))
    rescales = [ptx.exp2(softmax[0] - row_max) for softmax in softmaxes]
    even, odd, row_sum = (
        reduce(add, (x[i] * rescale for x, rescale in zip(each, rescales, strict=True)))
        for each, i in ((accs, 0), (accs, 1), (softmaxes, 1))
    )
    inverse = cutlass.select_(row_sum == 0.0, Float32(0.0), cute.arch.rcp_approx(row_sum))
    lse = row_max + cute.math.log2(row_sum, fastmath=True)
    return even * inverse, odd * inverse, cutlass.select_(row_sum == 0.0, Float32(LOWEST), lse)


def _warp_bytes(spec: DecodeSpec) -> int:
    return (spec.channel_pairs + 1) * 32 * 16


def _warp_result(spec: DecodeSpec, results: Int32, warp: Int, index: Int, j: Int) -> cute.Tensor:
    """For one query: a warp's pair of channels, or after the last pair its row_max and row_sum."""
    position = 32 * (2 * index + j) + cute.arch.lane_idx()
    return ptx.smem_tensor(results + warp * _warp_bytes(spec) + 8 * position, Float32, 2)


def _fit_fp16(words: list[Int32], dtype: str) -> tuple[list[Int32], Float32]:
    """A query in FP16, and the power of two that it was divided by to fit."""
    values = [ptx.unpack(word, half, dtype) for word in words for half in range(2)]
    amax = ptx.all_reduce(
        reduce(cute.arch.fmax, map(cute.math.absf, values)), cute.arch.fmax, ROW_LANES
    )
    power = _exponent(amax) - 8.0
    scaled = [x * ptx.exp2(-power) for x in values]
    pairs = zip(scaled[::2], scaled[1::2], strict=True)
    return [ptx.pack(low, high, "float16") for low, high in pairs], ptx.exp2(power)


def _rows(x: cute.Tensor) -> list[list[Numeric]]:
    return [[x[i, row] for i in range(x.shape[0])] for row in range(x.shape[1])]


def _exponent(x: Float32) -> Float32:
    """The exponent of `x`, but no less than -60."""
    return Float32(cutlass.max(((x.bitcast(Int32) >> 23) & 255) - 127, -60))
