"""Adds up the partial accumulators of the CTAs that split K, through distributed shared memory.

Each warp's accumulators have one owner among the splits. The other splits send theirs to the
owner, which adds them in a fixed order, so that the total has the same bits on every run.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.ptx import Int, div_mod
from cutegemm.common.device.scheduler import WorkTile
from cutegemm.common.host.spec import GemmSpec

WARP_BYTES = 32 * 16  # a warp moves four 32-bit values for each lane at a time
# A vector takes four consecutive registers. This order puts each accumulator in the other register
# bank from the partial accumulator that the main loop adds to it, which gains 3% with block scales.
ORDER = (1, 0, 3, 2)


@dataclass(frozen=True)
class SplitKReducer:
    """It receives into the operands' stages, so a CTA that uses it can have only one tile."""

    base: Int32  # the shared address of [owned warp][piece][sender][vector][lane]
    barriers: cute.Pointer  # one for each consumer warp, which expects one arrival
    warps: int  # 0 in a kernel that never splits K
    rank_stride: int  # the splits of one tile are this many cluster ranks apart

    @staticmethod
    def allocate(smem: SmemAllocator, spec: GemmSpec, stages: Int32) -> "SplitKReducer":
        barriers = smem.allocate_array(Int64, spec.acc_warps)
        warps = spec.acc_warps if spec.can_split(2) else 0
        return SplitKReducer(stages, barriers, warps, spec.cluster_size)

    def init_barriers(self) -> None:
        for warp in range(self.warps):
            cute.arch.mbarrier_init(self.barriers + warp, 1)

    @cute.jit
    def reduce(
        self, acc: cute.Tensor, work: WorkTile, warp: Int32, piece: Int = 0, pieces: int = 1
    ) -> Boolean:
        """Returns whether this warp is the owner, in which case `acc` now holds the total.

        A warp whose registers hold one piece of its accumulators calls this for each in turn.
        """
        is_owner = Boolean(True)
        if const_expr(self.warps):
            if work.splits > 1:
                is_owner = self._exchange(acc, work.split, work.splits, warp, piece, pieces)
        return is_owner

    @cute.jit
    def _exchange(
        self, acc: cute.Tensor, split: Int32, splits: Int32, warp: Int32, piece: Int, pieces: int
    ) -> Boolean:
        owned, owner = div_mod(warp, splits)
        size = cute.size(acc) // 4 * WARP_BYTES
        first = (
            self.base + (owned * pieces + piece) * (splits - 1) * size + 16 * cute.arch.lane_idx()
        )
        barrier = self.barriers + warp
        if piece == 0:  # every split must be done with its stages; exited warps count as arrived
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        if split == owner:
            if piece == 0:
                with cute.arch.elect_one():
                    cute.arch.mbarrier_arrive_and_expect_tx(barrier, pieces * (splits - 1) * size)
            cute.arch.mbarrier_wait(barrier, 0)
            for sender in cutlass.range(splits - 1, unroll=1):
                _add(acc, first + sender * size)
        else:
            rank = cute.arch.block_idx_in_cluster() + (owner - split) * self.rank_stride
            target = ptx.mapa(first + (split - Int32(split > owner)) * size, rank)
            _send(acc, target, ptx.mapa(barrier.toint(), rank))
        return split == owner


def _send(acc: cute.Tensor, address: Int32, barrier: Int32) -> None:
    for i in range(cute.size(acc) // 4):
        ptx.st_async(address + i * WARP_BYTES, [acc[4 * i + j] for j in ORDER], barrier)


def _add(acc: cute.Tensor, address: Int32) -> None:
    for i in range(cute.size(acc) // 4):
        received = ptx.smem_tensor(address + i * WARP_BYTES, acc.element_type, 4).load()
        for position, j in enumerate(ORDER):
            acc[4 * i + j] += received[position]
