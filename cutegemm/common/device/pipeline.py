"""A circular buffer of shared-memory stages, which mbarriers pass from producers to consumers."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from cutegemm.common.device.ptx import Int, div_mod

PINGPONG_BARRIER = 1  # named barriers 1 and 2; barrier 0 belongs to sync_threads


class PipelineState(NamedTuple):
    """Each warp keeps its own state, and carries it from one tile to the next."""

    index: Int32
    phase: Int32  # flips each time that the index wraps around

    @staticmethod
    def start() -> "PipelineState":
        return PipelineState(Int32(0), Int32(0))


@dataclass(frozen=True)
class CircularBuffer:
    """The stages alone, for kernels that synchronise without mbarriers."""

    stages: int

    def advance(self, state: PipelineState) -> PipelineState:
        if self.stages == 1:
            return PipelineState(Int32(0), state.phase ^ 1)
        wraps = state.index == self.stages - 1
        index = cutlass.select_(wraps, Int32(0), state.index + 1)
        return PipelineState(index, state.phase ^ Int32(wraps))

    def advance_by(self, state: PipelineState, count: Int) -> PipelineState:
        wraps, index = div_mod(state.index + count, self.stages)
        return PipelineState(index, state.phase ^ (wraps & 1))

    def state_at(self, count: Int) -> PipelineState:
        """The state after `count` advances from the start."""
        return self.advance_by(PipelineState.start(), count)

    def previous(self, state: PipelineState) -> PipelineState:
        wraps = state.index == 0
        index = cutlass.select_(wraps, Int32(self.stages), state.index) - 1
        return PipelineState(index, state.phase ^ Int32(wraps))


@dataclass(frozen=True)
class Pipeline(CircularBuffer):
    barriers: cute.Pointer  # a full barrier for each stage, then an empty barrier for each

    @staticmethod
    def allocate(smem: SmemAllocator, stages: int) -> "Pipeline":
        return Pipeline(stages, smem.allocate_array(Int64, 2 * stages))

    def init(self, producers: Int, consumers: int) -> None:
        """Sets how many arrivals fill a stage, and how many free it. One thread calls this."""
        for i in range(2 * self.stages):
            cute.arch.mbarrier_init(self.barriers + i, producers if i < self.stages else consumers)

    def full_barrier(self, state: PipelineState) -> cute.Pointer:
        return self.barriers + state.index

    def empty_barrier(self, state: PipelineState) -> cute.Pointer:
        return self.barriers + self.stages + state.index

    def producer_acquire(self, state: PipelineState) -> None:
        # A new barrier counts the phase before its first as complete, so phase 0 never waits.
        cute.arch.mbarrier_wait(self.empty_barrier(state), state.phase ^ 1)

    def producer_commit(self, state: PipelineState) -> None:
        """Each producer thread arrives once."""
        cute.arch.mbarrier_arrive(self.full_barrier(state))

    @cute.jit
    def producer_tail(self, state: PipelineState) -> None:
        """Keeps this CTA alive until other CTAs have arrived on its barriers for the last time."""
        for _ in cutlass.range(self.stages, unroll=1):
            self.producer_acquire(state)
            state = self.advance(state)

    def consumer_wait(self, state: PipelineState) -> None:
        cute.arch.mbarrier_wait(self.full_barrier(state), state.phase)

    @cute.jit
    def consumer_release(self, state: PipelineState, cluster_size: int = 1) -> None:
        """This warp arrives once in each CTA of the cluster, because each one writes the stage.

        `sync_warp` puts all lanes' reads before that arrival, though racecheck does not see it.
        """
        cute.arch.sync_warp()
        lane = cute.arch.lane_idx()
        if lane < cluster_size:
            if const_expr(cluster_size == 1):
                cute.arch.mbarrier_arrive(self.empty_barrier(state))
            else:
                first = cute.arch.block_idx_in_cluster() & -cluster_size
                cute.arch.mbarrier_arrive(self.empty_barrier(state), first + lane)


@cute.jit
def take_turn(warpgroup: Int32, follows_other: Boolean) -> None:
    """In ping-pong, a warpgroup starts a tile's MMAs once the other has issued those of its own."""
    if follows_other:
        cute.arch.barrier(barrier_id=PINGPONG_BARRIER + warpgroup, number_of_threads=256)


@cute.jit
def pass_turn(warpgroup: Int32, other_follows: Boolean) -> None:
    if other_follows:
        cute.arch.barrier_arrive(barrier_id=PINGPONG_BARRIER + 1 - warpgroup, number_of_threads=256)
