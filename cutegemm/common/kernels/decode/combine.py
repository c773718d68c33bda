"""Combines the outputs of a query's splits, each weighted by its share of the softmax.

A warp has 128 channels of one query of one head, and takes eight splits at a time. A small batch
has a second kernel for this, whose warps share a query's splits. A large one has few splits, and
the CTA that finishes last combines them.

The second kernel has few warps, so that it can start beside the first. In an uneven batch, the
CTAs of sequences that are not split therefore help with those that are.
"""

from collections.abc import Sequence
from functools import reduce
from math import inf, log
from operator import add
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute
from cutlass.cute.arch import inline_ptx
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.layout import ALL_LANES
from cutegemm.common.device.quantize import THREAD_K
from cutegemm.common.host.decode import BLOCK_QUERIES, MAX_COMBINE_WARPS, WARP_SPLITS, DecodeSpec
from cutegemm.common.kernels.decode.loads import DecodeTile
from cutegemm.common.kernels.decode.scheduler import EVEN, DecodeShape
from cutegemm.common.kernels.quantize import Place, quantize_groups
from cutegemm.core.attention import LOWEST

MAX_HELPER_BITS = 3  # eight CTAs share 128 channels, in runs of 64 bytes
SMEM_CARVEOUT = 40  # in percent; loads in flight need room in L1
# A lane's partial result is four channels, the sum of their weights, and the exponent of all five.
PARTIAL_FLOATS = 6
# A counter needs no clearing: it starts once its high bits are these, and is erased after its use.
# They make signalling NaNs, which no arithmetic produces.
COUNTING = 0x7F9A61D37FA4C000


class Results(NamedTuple):
    """A line is one head of one position of a sequence.

    The workspace has a header: the number of split sequences, and then each one's index, first
    slot and splits, in 16 bytes each. Then comes [slot][line], each with an FP32 output, its
    log-sum-exp in base 2, and room for a counter.
    """

    out: Int64
    lse: Int64
    workspace: Int64
    codes: Int64  # these two receive `out`, quantised
    code_scales: Int64

    def split(self, spec: DecodeSpec, shape: DecodeShape, slot: Int32, line: Int32) -> Int64:
        index = Int64(slot) * lines_of(shape) + line
        return self.workspace + 16 * (shape.batch + 1) + 4 * spec.split_floats * index

    def store_lse(self, line: Int64, lse: Float32, condition: Boolean) -> None:
        natural = cutlass.select_(lse <= LOWEST, Float32(-inf), lse * log(2))
        ptx.store_global(self.lse + 4 * line, [natural], condition & (self.lse != 0))


def lines_of(shape: DecodeShape) -> Int32:
    return shape.positions * shape.kv_heads * shape.group


class Share(NamedTuple):
    """A lane adds up four channels of every `step`-th split, from the `first` on."""

    slot: Int32  # of split 0
    splits: Int32
    channel: Int32
    first: Int32
    step: Int32

    def sources(
        self, spec: DecodeSpec, results: Results, shape: DecodeShape, line: Int32
    ) -> tuple[list[Int64], list[Boolean]]:
        """The addresses of its first eight splits, and whether each one exists."""
        start = results.split(spec, shape, self.slot, line)
        pitch = Int64(4 * spec.split_floats * lines_of(shape))
        taken = [self.first + i * self.step for i in range(WARP_SPLITS)]
        sources = [start + Int64(cutlass.min(x, self.splits - 1)) * pitch for x in taken]
        return sources, [x < self.splits for x in taken]


class CombineKernel:
    def __init__(self, spec: DecodeSpec) -> None:
        self.spec = spec

    @cute.jit
    def __call__(self, results: Results, shape: DecodeShape, stream: CUstream) -> None:
        self.kernel(results, shape).launch(
            grid=(lines_of(shape), shape.batch, self.spec.channel_parts),
            block=(32 * shape.combine_warps, 1, 1),
            max_number_threads=(768, 1, 1),  # which leaves each thread 80 registers
            preferred_smem_carveout=SMEM_CARVEOUT,  # kernels share an SM only if theirs are equal
            use_pdl=self.spec.pdl, stream=stream,
        )  # fmt: skip

    @cute.kernel
    def kernel(self, results: Results, shape: DecodeShape) -> None:
        spec, (line, entry, part) = self.spec, cute.arch.block_idx()
        warp, lane, threads = cute.arch.warp_idx(), cute.arch.lane_idx(), cute.arch.block_dim()[0]
        shared = ptx.allocate_bytes(SmemAllocator(), 4 * PARTIAL_FLOATS * 32 * MAX_COMBINE_WARPS)
        splits, total = shape.even_splits, _no_splits()
        warps = ptx.ceil_div(splits, WARP_SPLITS)
        share = Share(entry * splits, splits, 128 * part + 4 * lane, warp, warps)
        sources, counts = share.sources(spec, results, shape, line)
        whole, stores = Int64(entry) * lines_of(shape) + line, warp == 0
        if const_expr(spec.pdl):
            ptx.wait_for_previous_kernel(after=sources)
        # The sum for an even batch does not wait for the header, which says whether it is one.
        count = ptx.load_words(results.workspace, 4)[0]
        if warp < warps:
            _merge(total, [_load_split(spec, x, share.channel) for x in sources], counts)
        if count != EVEN:
            warps, helpers = threads >> 5, ptx.div_mod(shape.batch, cutlass.max(count, 1))[0]
            bits = cutlass.min(31 - cute.arch.clz(helpers), MAX_HELPER_BITS)
            listed = ptx.load_words(results.workspace + 16 * (1 + (entry >> bits)), 16)
            is_listed, width = entry >> bits < count, 32 >> bits
            channel = 128 * part + 4 * ((entry * width & 31) + (lane & (width - 1)))
            first = (warp << bits) + (lane >> (5 - bits))
            share = Share(listed[1], listed[2] * Int32(is_listed), channel, first, warps << bits)
            total.store(_sum(spec, results, shape, line, share).load())
            _merge_lanes(total, width)
            whole, stores = Int64(listed[0]) * lines_of(shape) + line, is_listed & (first == 0)
        if warps > 1:
            _smem(shared, 32 * warp + lane).store(total.load())
            cute.arch.sync_threads()
            if warp == 0:
                for other in cutlass.range(1, warps, WARP_SPLITS, unroll=1):
                    others = [other + i for i in range(WARP_SPLITS)]
                    places = [_smem(shared, 32 * cutlass.min(x, warps - 1) + lane) for x in others]
                    _merge(total, [x.load() for x in places], [x < warps for x in others])
        if stores:
            _store(spec, results, total, whole, share.channel)


@cute.jit
def combine_if_last(
    spec: DecodeSpec, results: Results, tile: DecodeTile, slot: Int32, splits: Int32, shared: Int32
) -> None:
    """The whole CTA calls this once all of it has stored its split. `slot` is the first split's."""
    shape, parts = tile.shape, spec.channel_parts
    if cute.arch.thread_idx()[0] == 0:
        counter = results.split(spec, shape, slot, tile.line_of(Int32(0))) + 4 * (spec.v_dim + 2)
        is_last = _count(counter) == splits - 1
        ptx.store_global(counter, [Int32(0)] * 2, is_last)
        ptx.smem_tensor(shared, Int32)[0] = Int32(is_last)
    cute.arch.sync_threads()
    queries = cutlass.min(shape.positions * shape.group - tile.first_query, BLOCK_QUERIES)
    count = parts * queries * ptx.smem_tensor(shared, Int32)[0]
    for i in cutlass.range(cute.arch.warp_idx(), count, spec.warps, unroll=1):
        query, part = ptx.div_mod(i, parts)
        line, channel = tile.line_of(query), 128 * part + 4 * cute.arch.lane_idx()
        total = _sum(spec, results, shape, line, Share(slot, splits, channel, Int32(0), Int32(1)))
        _store(spec, results, total, Int64(tile.batch) * lines_of(shape) + line, channel)
    if const_expr(spec.quantizer):
        quantize_results(spec, results, tile, count > 0)


@cute.jit
def quantize_results(
    spec: DecodeSpec, results: Results, tile: DecodeTile, has_results: Boolean
) -> None:
    """The whole CTA calls this. It reads back what it has stored, in the order of the groups."""
    shape, threads = tile.shape, spec.v_dim // THREAD_K
    cute.arch.sync_threads()
    count = threads * cutlass.min(shape.positions * shape.group - tile.first_query, BLOCK_QUERIES)
    for first in cutlass.range(0, count * Int32(has_results), 32 * spec.warps, unroll=1):
        index, heads = first + cute.arch.thread_idx()[0], shape.kv_heads * shape.group
        query, part = ptx.div_mod(index, threads)
        position, head = tile.query_coord(query)
        row, column = tile.batch * shape.positions + position, head * spec.v_dim + THREAD_K * part
        place = Place(row, column, heads * spec.v_dim, index < count)
        start = Int64(row) * place.k + column
        values = ptx.load_floats(results.out + 2 * start, spec.dtype, THREAD_K, place.is_inside)
        words = quantize_groups(spec.quantizer, values, results.code_scales, place)
        ptx.store_global(results.codes + start, words, place.is_inside)


def _count(counter: Int64) -> Int32:
    """Adds one, and returns how many CTAs have done so before."""
    code = (
        "{ .reg .b64 old, high; .reg .pred p; ld.relaxed.gpu.global.b64 old, [{$r0}];"
        f" and.b64 high, old, -256; setp.ne.b64 p, high, {COUNTING};"
        f" @p atom.relaxed.gpu.global.cas.b64 old, [{{$r0}}], old, {COUNTING};"
        " atom.acq_rel.gpu.global.add.u64 old, [{$r0}], 1; cvt.u32.u64 {$w0}, old; }"
    )
    return inline_ptx(code, write_only_types=[Int32], read_only_args=[counter]) & 255


@cute.jit
def _sum(
    spec: DecodeSpec, results: Results, shape: DecodeShape, line: Int32, share: Share
) -> cute.Tensor:
    """The lane's partial result."""
    total, first = _no_splits(), share.first
    while first < share.splits:
        sources, counts = share._replace(first=first).sources(spec, results, shape, line)
        _merge(total, [_load_split(spec, x, share.channel) for x in sources], counts)
        first += WARP_SPLITS * share.step
    return total


def _no_splits() -> cute.Tensor:
    total = cute.make_rmem_tensor(PARTIAL_FLOATS, Float32)
    total.fill(0.0)
    total[5] = LOWEST
    return total


def _store(
    spec: DecodeSpec, results: Results, total: cute.Tensor, line: Int64, channel: Int32
) -> None:
    values = [total[i] * cute.arch.rcp_approx(total[4]) for i in range(4)]
    words = [ptx.pack(values[i], values[i + 1], spec.dtype) for i in (0, 2)]
    in_bounds = channel < spec.v_dim if spec.v_dim < 128 else None
    ptx.store_global(results.out + 2 * (line * spec.v_dim + channel), words, in_bounds)
    results.store_lse(line, total[5] + cute.math.log2(total[4], fastmath=True), channel == 0)


def _load_split(spec: DecodeSpec, source: Int64, channel: Int32) -> Sequence[Float32]:
    values = ptx.gmem_tensor(source + 4 * (channel & (spec.v_dim - 1)), Float32, 4).load()
    lse = ptx.load_global(source, Float32, spec.v_dim)
    return [*(values[j] for j in range(4)), Float32(1.0), lse]


def _merge(total: cute.Tensor, partials: list[Sequence[Float32]], counts: list[Boolean]) -> None:
    """Adds those that count to the total. The others repeat one that does."""
    partials, counts = [total.load(), *partials], [Boolean(True), *counts]
    exponent = reduce(cute.arch.fmax, (x[5] for x in partials))
    weights = [
        cutlass.select_(does_count, ptx.exp2(x[5] - exponent), Float32(0.0))
        for x, does_count in zip(partials, counts, strict=True)
    ]
    for i in range(5):
        total[i] = reduce(add, (x[i] * w for x, w in zip(partials, weights, strict=True)))
    total[5] = exponent


def _merge_lanes(total: cute.Tensor, width: Int32) -> None:
    """Adds up the lanes that are a multiple of `width` apart."""
    masks = ALL_LANES[-MAX_HELPER_BITS:]
    exponent = ptx.all_reduce(total[5], cute.arch.fmax, masks)
    values = [total[i] * ptx.exp2(total[5] - exponent) for i in range(5)]
    for mask in masks:
        sums = [x + cute.arch.shuffle_sync_bfly(x, mask) for x in values]
        values = [cutlass.select_(mask >= width, *x) for x in zip(sums, values, strict=True)]
    for i, value in enumerate((*values, exponent)):
        total[i] = value


def _smem(shared: Int32, thread: Int32) -> cute.Tensor:
    address = shared + 4 * PARTIAL_FLOATS * thread
    pointer = cute.make_ptr(Float32, address, cutlass.AddressSpace.smem, assumed_align=8)
    return cute.make_tensor(pointer, PARTIAL_FLOATS)
