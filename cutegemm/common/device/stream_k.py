"""Adds up the parts of a tile that stream-K has shared out, through a workspace in global memory.

Each warp works alone. That of the first part adds the others to its accumulators in order, so the
total has the same bits on every run. It waits for a part only briefly, because another stream may
be keeping that part's CTA off the GPU. It then leaves its sum for that CTA to carry on with.

The workspace needs no clearing. A flag counts only if it holds one of two 64-bit patterns, and
each is erased after its use. They are pairs of signalling NaNs, which no arithmetic produces.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, Int64, cute
from cutlass.cute.arch import inline_ptx

from cutegemm.common.device import ptx
from cutegemm.common.device.scheduler import WorkTile
from cutegemm.common.device.split_k import ORDER, WARP_BYTES
from cutegemm.common.host.spec import FLAG_BYTES

READY, HANDED_OVER = 0x7F93C5A17FA6D20B, 0x7F8E4B377FB19C65
POLLS = 64  # each takes about half a microsecond


@dataclass(frozen=True)
class StreamKReducer:
    workspace: Int64  # [slot][warp][split], each with a flag and then [vector][lane]
    warps: int

    def init_barriers(self) -> None:
        """It has none."""

    @cute.jit
    def reduce(self, acc: cute.Tensor, work: WorkTile, warp: Int32) -> Boolean:
        """Returns whether this warp is the owner, in which case `acc` now holds the total."""
        size = FLAG_BYTES + cute.size(acc) // 4 * WARP_BYTES
        first = self.workspace + Int64((work.slot * self.warps + warp) * work.splits * size)
        # A warp that is not the owner leaves `acc` in place `own`, and says so with flag `split`.
        is_owner, is_done = work.split == 0, Boolean(False)
        own, split = work.split, cutlass.max(work.split, 1)
        while (split < work.splits) & (not is_done):
            flag = first + Int64(split * size)
            is_here = Boolean(False)
            if is_owner:
                is_here = _wait(flag)
            if not is_here:
                _store(acc, first + Int64(own * size))
                mine = cutlass.select_(is_owner, Int64(HANDED_OVER), Int64(READY))
                is_here = _exchange(flag, mine) == mine ^ (READY ^ HANDED_OVER)
                if is_here & (not is_owner):
                    _add(acc, first, replace=True)
            if is_here:
                _add(acc, flag)
                ptx.store_global(flag, [Int32(0)] * 2, cute.arch.lane_idx() == 0)
            is_owner, is_done, own, split = is_here, not is_here, Int32(0), split + 1
        return is_owner


@cute.jit
def _wait(flag: Int64) -> Boolean:
    polls, is_ready = Int32(0), Boolean(False)
    while (polls < POLLS) & (not is_ready):
        code = "ld.acquire.gpu.global.b64 {$w0}, [{$r0}];"
        value = inline_ptx(code, write_only_types=[Int64], read_only_args=[flag])
        polls, is_ready = polls + 1, Boolean(cute.arch.vote_all_sync(value == READY))
    return is_ready


@cute.jit
def _exchange(flag: Int64, value: Int64) -> Int64:
    """One lane does it, after the whole warp's stores and before its loads."""
    old = Int64(0)
    cute.arch.sync_warp()
    if cute.arch.lane_idx() == 0:
        code = "atom.acq_rel.gpu.global.exch.b64 {$w0}, [{$r0}], {$r1};"
        old = inline_ptx(code, write_only_types=[Int64], read_only_args=[flag, value])
    cute.arch.sync_warp()
    return cute.arch.shuffle_sync(old, 0)


def _vector(place: Int64, i: int) -> Int64:
    return place + Int64(16 * cute.arch.lane_idx()) + (FLAG_BYTES + i * WARP_BYTES)


def _store(acc: cute.Tensor, place: Int64) -> None:
    for i in range(cute.size(acc) // 4):
        ptx.store_global(_vector(place, i), [acc[4 * i + j] for j in ORDER])


def _add(acc: cute.Tensor, place: Int64, replace: bool = False) -> None:
    for i in range(cute.size(acc) // 4):
        words = ptx.load_words(_vector(place, i), 16, hint=".cg")
        for word, j in zip(words, ORDER, strict=True):
            value = word.bitcast(acc.element_type)
            acc[4 * i + j] = value if replace else acc[4 * i + j] + value
