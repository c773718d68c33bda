"""Which keys a CTA of the decode kernel takes.

The lengths are on the device, so each CTA works out the same plan for itself. The plan has `slots`
for each KV head and block of queries. Every sequence gets one, and the rest are shared among the
sequences that are longer than an SM's fair share. Those come first, as they take longest.

A batch that fills the GPU has only one CTA for each sequence, and the last CTAs take a second slot.
An even batch skips the plan, so it pays for neither.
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

EVEN = -1  # in the header, in place of the number of split sequences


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
    even_splits: Int32  # of each sequence, if the batch is even
    combine_warps: Int32  # or 0 if the batch fills the GPU, and no second kernel combines splits

    @property
    def cta_slots(self) -> Int32:
        """The slots that have a CTA of their own."""
        return cutlass.select_(self.combine_warps > 0, self.slots, self.batch)

    def first_key(self, spec: DecodeSpec, length: Int32) -> Int32:
        """The first that any query sees."""
        return (
            cutlass.max(length - self.positions + 1 - self.window, 0) if spec.window else Int32(0)
        )

    def length_of(self, lengths: Int64, sequence: Int32) -> Int32:
        found = ptx.load_global(lengths, Int32, cutlass.min(sequence, self.batch - 1))
        return cutlass.max(cutlass.min(found, self.capacity), 0)


class Split(NamedTuple):
    """A CTA takes every `splits`-th block of a sequence's keys. A spare slot has no splits."""

    sequence: Int32
    length: Int32
    split: Int32
    splits: Int32

    def first_block(self, spec: DecodeSpec, shape: DecodeShape) -> Int32:
        """The key that this warp starts with."""
        first = (cute.arch.warp_idx() * self.splits + self.split) * BLOCK_KEYS
        return first + (shape.first_key(spec, self.length) & -BLOCK_KEYS)


def even_split(shape: DecodeShape, lengths: Int64, slot: Int32) -> Split:
    """What a slot holds if the batch is even."""
    sequence, split = div_mod(slot, shape.even_splits)
    splits = shape.even_splits * Int32(sequence < shape.batch)
    return Split(sequence, shape.length_of(lengths, sequence), split, splits)


@cute.jit
def find_splits(
    spec: DecodeSpec, shape: DecodeShape, lengths: Int64, slot: Int32, even: Split, header: Int64,
    results: Int32, smem: SmemAllocator,
) -> cute.Tensor:  # fmt: skip
    """Returns the CTA's first `Split`. Shared `results` has its second after 16 bytes.

    Every thread of the CTA calls this. The first CTA also fills the `header` of `Results`.
    """
    scratch, found = ptx.allocate_bytes(smem, 4 * 128), cute.make_rmem_tensor(4, Int32)
    found[0], found[1], found[2], found[3] = even
    thread = cute.arch.thread_idx()[0]
    _store_if(thread < 2, results + 16 * thread, [Int32(0)] * 4)
    if shape.slots > shape.batch:
        own, sizes = _sizes(spec, shape, lengths)
        _publish(scratch + 384, _warp_reduce("max", reduce(cutlass.max, sizes)))
        total = _totals(spec, reduce(add, sizes), scratch)[0]
        longest = _warp_reduce("max", _by_warp(spec, scratch + 384))
        # The plan could shorten the longest split by no more than an eighth.
        if (longest - (longest >> 3)) * cutlass.min(shape.batch, shape.shares) <= total:
            is_first = (cute.arch.block_idx()[0] == 0) & (thread == 0)
            ptx.store_global(header, [ptx.opaque(EVEN)], is_first)
        else:
            _plan(spec, shape, own, sizes, total, slot, header, scratch, results)
            found.store(ptx.smem_tensor(results, Int32, 4).load())
    return found


def _sequences() -> list[Int32]:
    first = SEQUENCES_PER_THREAD * cute.arch.thread_idx()[0]
    return [first + i for i in range(SEQUENCES_PER_THREAD)]


def _sizes(spec: DecodeSpec, shape: DecodeShape, lengths: Int64) -> tuple[list[Int32], list[Int32]]:
    """The lengths of this thread's sequences, and the keys that each one reads, in units."""
    own = [shape.length_of(lengths, x) for x in _sequences()]
    return own, [
        Int32(x < shape.batch) * ((length - shape.first_key(spec, length)) >> shape.unit_bits)
        for length, x in zip(own, _sequences(), strict=True)
    ]


def _plan(
    spec: DecodeSpec, shape: DecodeShape, own: list[Int32], sizes: list[Int32], all_keys: Int32,
    slot: Int32, header: Int64, scratch: Int32, results: Int32,
) -> None:  # fmt: skip
    sequences = _sequences()
    exists = [x < shape.batch for x in sequences]
    least = cutlass.max(spec.warps * BLOCK_KEYS >> shape.unit_bits, 1)
    share = cutlass.max(div_mod(all_keys, shape.shares)[0], least)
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
    ptx.store_global(header, [total >> 22], is_first_cta & (sequences[0] == 0))
    for i, count in enumerate(counts):
        is_split = splits[i] > 1
        start = (cutlass.select_(is_split, before, total) >> 12) & 1023
        start += cutlass.select_(is_split, Int32(0), before & 4095)
        entry = [sequences[i], start, splits[i], Int32(0)]
        ptx.store_global(header + 16 * (1 + (before >> 22)), entry, is_first_cta & is_split)
        for turn, taken in enumerate((slot, 2 * shape.cta_slots - 1 - slot)):
            is_mine = exists[i] & (taken >= start) & (taken < start + splits[i])
            _store_if(
                is_mine, results + 16 * turn, [sequences[i], own[i], taken - start, splits[i]]
            )
        before += count
    cute.arch.sync_threads()


def _totals(spec: DecodeSpec, value: Int32, scratch: Int32) -> tuple[Int32, Int32]:
    """The sum over the CTA, and that over the warps before this one."""
    warp, lane = cute.arch.warp_idx(), cute.arch.lane_idx()
    _publish(scratch, _warp_reduce("add", value))
    cute.arch.sync_threads()
    each = _by_warp(spec, scratch)
    total, before = (_warp_reduce("add", each * Int32(lane < x)) for x in (spec.warps, warp))
    return total, before


def _publish(scratch: Int32, value: Int32) -> None:
    ptx.smem_tensor(scratch + 4 * cute.arch.warp_idx(), Int32)[0] = value


def _by_warp(spec: DecodeSpec, scratch: Int32) -> Int32:
    """Each lane reads what one warp has published."""
    lane = cutlass.min(cute.arch.lane_idx(), spec.warps - 1)
    return ptx.smem_tensor(scratch + 4 * lane, Int32)[0]


def _warp_reduce(operation: str, value: Int32) -> Int32:
    code = f"redux.sync.{operation}.s32 {{$w0}}, {{$r0}}, 0xffffffff;"
    return inline_ptx(code, write_only_types=[Int32], read_only_args=[value])


def _store_if(condition: cutlass.Boolean, address: Int32, words: list[Int32]) -> None:
    code = f"st.shared.v4.b32 [{{$r0}}], {ptx.vector('r', 1, 4)};"
    inline_ptx(code, read_only_args=[address, *words], predicate=condition)
