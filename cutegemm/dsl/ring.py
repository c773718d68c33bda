"""A ring of shared-memory slots, passed from writers to readers by mbarriers."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from cutegemm.dsl.schedule import divide


class Cursor(NamedTuple):
    slot: Int32
    lap: Int32  # how often the ring has been gone round, modulo 2


@dataclass(frozen=True)
class Slots:
    """Writers and readers number the items alike; item `i` uses slot `i % slots`."""

    slots: int

    def at(self, item: Int32) -> Cursor:
        laps, slot = divide(item, self.slots)
        return Cursor(slot, laps & 1)

    def after(self, cursor: Cursor) -> Cursor:
        """The next item's cursor, with no division."""
        wraps = cursor.slot == self.slots - 1
        return Cursor(cutlass.select_(wraps, Int32(0), cursor.slot + 1), cursor.lap ^ Int32(wraps))


@dataclass(frozen=True)
class Ring(Slots):
    barriers: cute.Pointer  # one "full" barrier a slot, then one "empty" barrier a slot

    @staticmethod
    def allocate(smem: SmemAllocator, slots: int) -> "Ring":
        return Ring(slots, smem.allocate_array(Int64, 2 * slots))

    def initialise(self, writers: int, readers: int) -> None:
        """Set how many arrivals fill and free a slot. One thread calls this."""
        for i in range(2 * self.slots):
            cute.arch.mbarrier_init(self.barriers + i, writers if i < self.slots else readers)

    def full(self, cursor: Cursor) -> cute.Pointer:
        return self.barriers + cursor.slot

    def empty(self, cursor: Cursor) -> cute.Pointer:
        return self.barriers + self.slots + cursor.slot

    def wait_full(self, cursor: Cursor) -> None:
        cute.arch.mbarrier_wait(self.full(cursor), cursor.lap)

    def wait_empty(self, cursor: Cursor) -> None:
        # A new barrier counts the phase before its first as done, so lap 0 never waits.
        cute.arch.mbarrier_wait(self.empty(cursor), cursor.lap ^ 1)

    @cute.jit
    def drain(self, cursor: Cursor) -> None:
        """After the last item: stay until other CTAs have signalled here for the last time."""
        for _ in cutlass.range(self.slots, unroll=1):
            self.wait_empty(cursor)
            cursor = self.after(cursor)

    def publish(self, cursor: Cursor) -> None:
        """One arrival from each writing thread."""
        cute.arch.mbarrier_arrive(self.full(cursor))

    @cute.jit
    def release(self, cursor: Cursor, ctas: int = 1) -> None:
        """One arrival from this warp, in each of the `ctas` CTAs that write the slot."""
        cute.arch.sync_warp()
        lane = cute.arch.lane_idx()
        if lane < ctas:
            if const_expr(ctas == 1):
                cute.arch.mbarrier_arrive(self.empty(cursor))
            else:
                first = cute.arch.block_idx_in_cluster() & -ctas
                cute.arch.mbarrier_arrive(self.empty(cursor), first + lane)
