"""Adds up the partial tiles of CTAs that split K, through distributed shared memory.

Each warp's sums have one owner among the splits. The others send theirs to the owner's
inbox, and it adds them in a fixed order, so the total has the same bits on every run.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from cutegemm.dsl import ptx
from cutegemm.dsl.schedule import divide
from cutegemm.dsl.spec import Spec

WARP_BYTES = 32 * 16  # a warp moves four 32-bit values a lane at a time
# A quad takes four registers in a row. This order puts each sum in the other register bank
# from the partial sum that the main loop adds to it, which is worth 3% with block scales.
ORDER = (1, 0, 3, 2)


@dataclass(frozen=True)
class Inbox:
    base: Int32  # the shared address of [owned warp][sender][quad][lane]
    barriers: cute.Pointer  # one for each consumer warp, which expects one arrival
    warps: int  # 0 in a kernel that never splits K
    group: int  # the splits of one tile lie this many cluster ranks apart

    @staticmethod
    def allocate(smem: SmemAllocator, spec: Spec, stages: Int32) -> "Inbox":
        warps = spec.tile_warps if spec.can_split(2) else 0
        return Inbox(stages, smem.allocate_array(Int64, spec.tile_warps), warps, spec.ctas)

    def initialise(self) -> None:
        for warp in range(self.warps):
            cute.arch.mbarrier_init(self.barriers + warp, 1)

    @cute.jit
    def reduce(self, sums: cute.Tensor, warp: Int32) -> Boolean:
        """Whether this warp is the owner, whose `sums` now hold the total."""
        owner = Boolean(True)
        if const_expr(self.warps):
            if cute.arch.grid_dim()[1] > 1:
                owner = self._exchange(sums, warp)
        return owner

    @cute.jit
    def _exchange(self, sums: cute.Tensor, warp: Int32) -> Boolean:
        split, splits = cute.arch.block_idx()[1], cute.arch.grid_dim()[1]
        owned, owner = divide(warp, splits)
        size = cute.size(sums) // 4 * WARP_BYTES
        first = self.base + owned * (splits - 1) * size + 16 * cute.arch.lane_idx()
        barrier = self.barriers + warp
        # The inbox lies over the stages, so every split must be done with those.
        # Warps that have exited count as arrived.
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()
        if split == owner:
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(barrier, (splits - 1) * size)
            cute.arch.mbarrier_wait(barrier, 0)
            for sender in cutlass.range(splits - 1, unroll=1):
                _add(sums, first + sender * size)
        else:
            rank = cute.arch.block_idx_in_cluster() + (owner - split) * self.group
            target = ptx.peer_address(first + (split - Int32(split > owner)) * size, rank)
            _send(sums, target, ptx.peer_address(barrier.toint(), rank))
        return split == owner


def _send(sums: cute.Tensor, address: Int32, barrier: Int32) -> None:
    for i in range(cute.size(sums) // 4):
        quad = [sums[4 * i + j] for j in ORDER]
        ptx.store_to_peer(address + i * WARP_BYTES, quad, barrier)


def _add(sums: cute.Tensor, address: Int32) -> None:
    for i in range(cute.size(sums) // 4):
        quad = ptx.shared_values(address + i * WARP_BYTES, sums.element_type, 4).load()
        for place, j in enumerate(ORDER):
            sums[4 * i + j] += quad[place]
