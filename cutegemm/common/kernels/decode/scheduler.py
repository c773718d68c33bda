"""Which keys a CTA of the decode kernel takes.

The lengths are on the device, so each CTA works out the same plan for itself. The plan has `slots`
for each KV head and block of queries. Every sequence gets one, and the rest are shared among the
sequences that are longer than an SM's fair share. Those come first, as they take longest.

A batch that fills the GPU has only one CTA for each sequence, and the last CTAs take a second slot.
A batch that is nearly even, or short, skips the plan and so pays for neither.
"""

from functools import reduce
from itertools import accumulate, pairwise
from operator import add
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass.cute.arch import inline_ptx

from cutegemm.common.device import ptx
from cutegemm.common.device.ptx import div_mod
from cutegemm.common.device.scheduler import inclusive_scan
from cutegemm.common.host.decode import BLOCK_KEYS, SEQUENCES_PER_THREAD, DecodeSpec
from cutegemm.core.attention import MAX_SPLITS

EVEN = -1  # in the header, in place of the number of split sequences
PLAN_BYTES = 256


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
    even_splits: Int32  # of each sequence, if the batch is even; 1 if the batch fills the GPU
    combine_warps: Int32  # in a CTA of the second kernel; 0 if there is none

    @property
    def cta_slots(self) -> Int32:
        """The slots that have a CTA of their own."""
        return cutlass.select_(self.even_splits > 1, self.slots, self.batch)

    def first_key(self, spec: DecodeSpec, length: Int32) -> Int32:
        """The first that any query sees."""
        return (
            cutlass.max(length - self.positions + 1 - self.window, 0) if spec.window else Int32(0)
        )

    def length_of(self, lengths: Int64, sequence: Int32, hint: str = "") -> Int32:
        (found,) = ptx.load_words(lengths + 4 * cutlass.min(sequence, self.batch - 1), 4, hint=hint)
        return cutlass.max(cutlass.min(found, self.capacity), 0)


class Split(NamedTuple):
    """A CTA takes every `splits`-th block of a sequence's keys. A spare slot has no splits."""

    sequence: Int32
    length: Int32
    split: Int32
    splits: Int32

    @staticmethod
    def load(address: Int32) -> "Split":
        words = ptx.smem_tensor(address, Int32, 4).load()
        return Split(*(words[i] for i in range(4)))

    def first_block(self, spec: DecodeSpec, shape: DecodeShape) -> Int32:
        """The key that this warp starts with."""
        first = (cute.arch.warp_idx() * self.splits + self.split) * BLOCK_KEYS
        return first + (shape.first_key(spec, self.length) & -BLOCK_KEYS)


@cute.jit
def survey(spec: DecodeSpec, shape: DecodeShape, lengths: Int64) -> tuple[Boolean, Int32]:
    """Whether the batch needs a plan, and all its keys. Each warp counts them, with no barrier."""
    longest = total = Int32(0)
    if (shape.slots > shape.batch) & (shape.batch > 1):
        for first in cutlass.range(0, shape.batch, 32 * SEQUENCES_PER_THREAD, unroll=1):
            sequences = [first + 32 * i + cute.arch.lane_idx() for i in range(SEQUENCES_PER_THREAD)]
            sizes = _sizes(spec, shape, lengths, sequences)[1]
            longest, total = reduce(cutlass.max, sizes, longest), reduce(add, sizes, total)
        longest, total = _warp_reduce("max", longest), _warp_reduce("add", total)
    # To pay, a plan has to shorten the longest split by an eighth, and by two of an SM's
    # iterations. In a batch that fills the GPU it costs twice as much.
    keys = 2 * spec.warps * spec.ctas_per_sm * BLOCK_KEYS * cutlass.max(shape.even_splits, 2)
    saving = (longest >> 3) + (keys >> shape.unit_bits)
    return (longest - saving) * cutlass.min(shape.batch, shape.shares) > total, total


def _sizes(
    spec: DecodeSpec, shape: DecodeShape, lengths: Int64, sequences: list[Int32]
) -> tuple[list[Int32], list[Int32]]:
    """The lengths of these sequences, and the keys that each one reads, in units."""
    own = [shape.length_of(lengths, x) for x in sequences]
    return own, [
        Int32(x < shape.batch) * ((length - shape.first_key(spec, length)) >> shape.unit_bits)
        for length, x in zip(own, sequences, strict=True)
    ]


def make_plan(
    spec: DecodeSpec, shape: DecodeShape, lengths: Int64, all_keys: Int32, slot: Int32,
    header: Int64, shared: Int32,
) -> None:  # fmt: skip
    """Leaves the CTA's two `Split`s at the start of `shared`, which has `PLAN_BYTES`.

    Every thread of the CTA calls this. The first CTA also fills the `header` of `Results`.
    """
    thread = cute.arch.thread_idx()[0]
    _store_if(thread < 2, shared + 16 * thread, [Int32(0)] * 4)
    sequences = [SEQUENCES_PER_THREAD * thread + i for i in range(SEQUENCES_PER_THREAD)]
    own, sizes = _sizes(spec, shape, lengths, sequences)
    exists = [x < shape.batch for x in sequences]
    least = cutlass.max(spec.warps * BLOCK_KEYS >> shape.unit_bits, 1)
    share = cutlass.max(div_mod(all_keys, shape.shares)[0], least)
    excesses = [cutlass.max(size - share, 0) for size in sizes]
    mine, spare_slots = reduce(add, excesses), shape.slots - shape.batch
    all_excess, before = _totals(spec, mine, shared + 128)
    # Rounding the running sum, rather than each sequence's part, leaves no slot unused.
    rate = (Float32(spare_slots) + 0.5) * cute.arch.rcp_approx(Float32(cutlass.max(all_excess, 1)))
    sums = accumulate(excesses, initial=before + inclusive_scan(mine, add) - mine)
    ends = [cutlass.min(Int32(Float32(x) * rate), spare_slots) for x in sums]
    splits = []
    for size, (start, end) in zip(sizes, pairwise(ends), strict=True):
        useful = cutlass.max(div_mod(size + (share >> 1), share)[0], 1)
        splits.append(cutlass.min(cutlass.min(end - start + 1, useful), MAX_SPLITS))

    # One scan counts the split sequences, their slots and the other sequences, in three bit fields.
    counts = [
        cutlass.select_(n > 1, (1 << 22) + (n << 12), Int32(is_real))
        for n, is_real in zip(splits, exists, strict=True)
    ]
    mine = reduce(add, counts)
    total, before = _totals(spec, mine, shared + 192)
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
            _store_if(is_mine, shared + 16 * turn, [sequences[i], own[i], taken - start, splits[i]])
        before += count
    cute.arch.sync_threads()


def _totals(spec: DecodeSpec, value: Int32, scratch: Int32) -> tuple[Int32, Int32]:
    """The sum over the CTA, and that over the warps before this one."""
    warp, lane = cute.arch.warp_idx(), cute.arch.lane_idx()
    ptx.smem_tensor(scratch + 4 * warp, Int32)[0] = _warp_reduce("add", value)
    cute.arch.sync_threads()
    each = ptx.smem_tensor(scratch + 4 * cutlass.min(lane, spec.warps - 1), Int32)[0]
    total, before = (_warp_reduce("add", each * Int32(lane < x)) for x in (spec.warps, warp))
    return total, before


def _warp_reduce(operation: str, value: Int32) -> Int32:
    code = f"redux.sync.{operation}.s32 {{$w0}}, {{$r0}}, 0xffffffff;"
    return inline_ptx(code, write_only_types=[Int32], read_only_args=[value])


def _store_if(condition: Boolean, address: Int32, words: list[Int32]) -> None:
    code = f"st.shared.v4.b32 [{{$r0}}], {ptx.vector('r', 1, 4)};"
    inline_ptx(code, read_only_args=[address, *words], predicate=condition)
