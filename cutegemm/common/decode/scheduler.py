"""Which keys a CTA of the decode kernel takes.

The lengths are on the device, so each CTA works out the same plan for itself. There are `slots`
CTAs for each KV head and block of queries. Every sequence gets one, and the rest are shared among
the sequences that are longer than an SM's fair share. Those come first, as they take longest.
"""

from functools import reduce
from operator import add
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.arch import inline_ptx
from cutlass.memory import SmemAllocator

from cutegemm.common.decode.host import BLOCK_KEYS, SEQUENCES_PER_THREAD, DecodeSpec
from cutegemm.common.device import ptx
from cutegemm.common.device.ptx import div_mod
from cutegemm.common.device.scheduler import inclusive_scan
from cutegemm.core.attention import MAX_SPLITS


class DecodeShape(NamedTuple):
    batch: Int32
    positions: Int32
    kv_heads: Int32
    group: Int32  # the query heads for each KV head
    inverse_group: Int32  # in units of 2^-16, rounded up
    query_blocks: Int32  # for each KV head
    pages: Int32
    page_bits: Int32
    capacity: Int32
    window: Int32
    slots: Int32
    shares: Int32  # how many of those slots can run at once
    unit_bits: Int32  # the plan counts keys in units of this size, so that no sum overflows
    combine_warps: Int32

    def first_key(self, spec: DecodeSpec, length: Int32) -> Int32:
        """The first that any query sees."""
        return (
            cutlass.max(length - self.positions + 1 - self.window, 0) if spec.window else Int32(0)
        )

    def length_of(self, lengths: Int64, sequence: Int32) -> Int32:
        found = ptx.load_global(lengths, Int32, cutlass.min(sequence, self.batch - 1))
        return cutlass.max(cutlass.min(found, self.capacity), 0)


class Split(NamedTuple):
    """A CTA takes every `splits`-th block of a sequence's keys. A spare CTA has no splits."""

    sequence: Int32
    length: Int32
    split: Int32
    splits: Int32


@cute.jit
def find_split(
    spec: DecodeSpec, shape: DecodeShape, lengths: Int64, slot: Int32, header: Int64,
    smem: SmemAllocator,
) -> Split:  # fmt: skip
    """Every thread of the CTA calls this. The first CTA also fills the `header` of `Results`."""
    scratch, result = ptx.allocate_bytes(smem, 3 * 128), ptx.allocate_bytes(smem, 16)
    found = cute.make_rmem_tensor(4, Int32)
    if shape.slots > shape.batch:
        _plan(spec, shape, lengths, slot, header, scratch, result)
        found.store(ptx.smem_tensor(result, Int32, 4).load())
    else:
        found[0], found[1], found[2], found[3] = slot, shape.length_of(lengths, slot), 0, 1
    return Split(found[0], found[1], found[2], found[3])


def _plan(
    spec: DecodeSpec, shape: DecodeShape, lengths: Int64, slot: Int32, header: Int64,
    scratch: Int32, result: Int32,
) -> None:  # fmt: skip
    first = SEQUENCES_PER_THREAD * cute.arch.thread_idx()[0]
    sequences = [first + i for i in range(SEQUENCES_PER_THREAD)]
    own, exists = (
        [shape.length_of(lengths, x) for x in sequences],
        [x < shape.batch for x in sequences],
    )
    _store_if(first == 0, result, [Int32(0)] * 4)
    sizes = [
        Int32(is_real) * ((length - shape.first_key(spec, length)) >> shape.unit_bits)
        for length, is_real in zip(own, exists, strict=True)
    ]
    least = cutlass.max(spec.warps * BLOCK_KEYS >> shape.unit_bits, 1)
    share = cutlass.max(
        div_mod(_totals(spec, reduce(add, sizes), scratch)[0], shape.shares)[0], least
    )
    excesses = [cutlass.max(size - share, 0) for size in sizes]
    all_excess = cutlass.max(_totals(spec, reduce(add, excesses), scratch + 128)[0], 1)
    splits = []
    for size, excess in zip(sizes, excesses, strict=True):
        spare = div_mod(excess * (shape.slots - shape.batch), all_excess)[0]
        useful = cutlass.max(div_mod(size + (share >> 1), share)[0], 1)
        splits.append(cutlass.min(cutlass.min(spare + 1, useful), MAX_SPLITS))

    # One scan counts the split sequences, their slots and the other sequences, in three bit fields.
    counts = [
        cutlass.select_(n > 1, (1 << 22) + (n << 12), Int32(is_real))
        for n, is_real in zip(splits, exists, strict=True)
    ]
    mine = reduce(add, counts)
    total, before = _totals(spec, mine, scratch + 256)
    before += inclusive_scan(mine, add) - mine
    is_first_cta = cute.arch.block_idx()[0] == 0
    ptx.store_global(header, [total >> 22], is_first_cta & (first == 0))
    for i, count in enumerate(counts):
        is_split = splits[i] > 1
        start = (cutlass.select_(is_split, before, total) >> 12) & 1023
        start += cutlass.select_(is_split, Int32(0), before & 4095)
        entry = [sequences[i], start, splits[i], Int32(0)]
        ptx.store_global(header + 16 * (1 + (before >> 22)), entry, is_first_cta & is_split)
        is_mine = exists[i] & (slot >= start) & (slot < start + splits[i])
        _store_if(is_mine, result, [sequences[i], own[i], slot - start, splits[i]])
        before += count
    cute.arch.sync_threads()


def _totals(spec: DecodeSpec, value: Int32, scratch: Int32) -> tuple[Int32, Int32]:
    """The sum over the CTA, and that over the warps before this one."""
    warp, lane = cute.arch.warp_idx(), cute.arch.lane_idx()
    ptx.smem_tensor(scratch + 4 * warp, Int32)[0] = _warp_sum(value)
    cute.arch.sync_threads()
    each = ptx.smem_tensor(scratch + 4 * cutlass.min(lane, spec.warps - 1), Int32)[0]
    return _warp_sum(each * Int32(lane < spec.warps)), _warp_sum(each * Int32(lane < warp))


def _warp_sum(value: Int32) -> Int32:
    code = "redux.sync.add.s32 {$w0}, {$r0}, 0xffffffff;"
    return inline_ptx(code, write_only_types=[Int32], read_only_args=[value])


def _store_if(condition: cutlass.Boolean, address: Int32, words: list[Int32]) -> None:
    code = f"st.shared.v4.b32 [{{$r0}}], {ptx.vector('r', 1, 4)};"
    inline_ptx(code, read_only_args=[address, *words], predicate=condition)
