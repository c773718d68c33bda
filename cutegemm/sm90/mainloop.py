"""How a consumer warpgroup multiplies one tile, stage by stage along K."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import cutlass
from cutlass import Float32, Int32, const_expr, cute
from cutlass.cute.nvgpu import warpgroup

from cutegemm.dsl import decode, ptx
from cutegemm.dsl.block_scales import BlockScales, Place
from cutegemm.dsl.ring import Cursor, Ring
from cutegemm.dsl.schedule import Schedule
from cutegemm.sm90.config import Variant
from cutegemm.sm90.wgmma import Wgmma

EXPAND_K = 64  # weights are widened this many values of K at a time, into 16 registers


@dataclass(frozen=True)
class Mainloop:
    variant: Variant
    schedule: Schedule
    stages: Ring
    scales: BlockScales
    wgmma: Wgmma

    @cute.jit
    def multiply(self, sums: cute.Tensor, turn: Int32, steps: Int32) -> None:
        """Start the wgmmas of all a tile's steps, or none. `sums` is ready after `finish`."""
        variant, stage = self.variant, self.stages.at(turn * self.schedule.steps)
        # One set of registers serves every promotion. Given a set each, ptxas spills.
        partial = cute.make_rmem_tensor(variant.mma_columns // 2, Float32)
        if const_expr(variant.promote_every):
            sums.fill(0.0)
            self.stages.wait_full(stage)
        if const_expr(variant.scale_bytes):
            for first in cutlass.range(0, steps, self.variant.chunk_steps, unroll=1):
                chunk = self.scales.chunk(self.schedule, turn, first)
                count = cutlass.min(steps - first, self.variant.chunk_steps)
                if const_expr(variant.packed_scales):
                    self.scales.ring.wait_full(chunk)
                stage = self._steps(sums, partial, stage, chunk, first, count)
                self.scales.ring.release(chunk)
        else:
            self._steps(sums, partial, stage, stage, Int32(0), steps)

    @cute.jit
    def pass_over(self, turn: Int32) -> None:
        """Free a tile's stages and scales without reading them."""
        stage = self.stages.at(turn * self.schedule.steps)
        for step in cutlass.range(self.schedule.steps, unroll=1):
            place = self.scales.place(self.schedule, turn, step, stage)
            self.scales.enter(place)
            self.scales.leave(place, step + 1 == self.schedule.steps)
            self.stages.wait_full(stage)
            self.stages.release(stage, self.variant.ctas)
            stage = self.stages.after(stage)

    @cute.jit
    def finish(self, sums: cute.Tensor, turn: Int32, steps: Int32) -> None:
        if const_expr(not (self.variant.promote_every or self.variant.expands)):
            warpgroup.wait_group(0)
            if steps > 0:
                self.stages.release(self.stages.at((turn + 1) * steps - 1), self.variant.ctas)
        if const_expr(decode.shortfall(self.variant) != 1):
            sums.store(sums.load() * decode.shortfall(self.variant))

    @cute.jit
    def _steps(
        self, sums: cute.Tensor, partial: cute.Tensor, stage: Cursor, chunk: Cursor,
        first: Int32, count: Int32,
    ) -> Cursor:  # fmt: skip
        variant, previous = self.variant, stage
        for step in cutlass.range(count, unroll=variant.unroll):
            place = Place(stage, chunk, step)
            if const_expr(variant.promote_every):
                self._promote(sums, partial, place, first + step + 1 < self.schedule.steps)
            elif const_expr(variant.expands):
                self._accumulate(sums, place, first + step > 0)
                warpgroup.wait_group(0)
                self.stages.release(stage, variant.ctas)
            else:
                # This step stays in flight, so the tensor cores never run dry.
                self._accumulate(sums, place, first + step > 0)
                warpgroup.wait_group(1)
                if step > 0:
                    self.stages.release(previous, variant.ctas)
            previous, stage = stage, self.stages.after(stage)
        return stage

    def _accumulate(self, sums: cute.Tensor, place: Place, add: Any) -> None:
        """Leave one stage's products in the tensor cores' own accumulators."""
        depth = self.variant.tile[2]
        run = EXPAND_K if self.variant.expands else depth
        targets = {slab: sums[None, slab] for slab in range(self.variant.slabs)}
        self.stages.wait_full(place.stage)
        for k in range(0, depth, run):
            self.wgmma.start(targets, 0, range(k, k + run), place, add if k == 0 else True)
            if k + run < depth:
                warpgroup.wait_group(1)  # frees the registers of the run before

    def _promote(self, sums: cute.Tensor, partial: cute.Tensor, place: Place, more: Any) -> None:
        """Add one stage's products to `sums` in FP32, times their block scales.

        Hopper's FP8 accumulators keep only about 14 bits. While this warpgroup adds up a
        partial sum, the other's wgmma runs. That leaves no time for anything else, so the
        scales are read, and the next stage awaited, while its own wgmma runs.
        """
        variant, (_, columns, depth) = self.variant, self.variant.tile
        every, values = variant.promote_every, variant.mma_columns // 2
        groups = product(range(0, depth, every), range(variant.slabs))
        top = self.wgmma.top
        factors = {(k, slab): self.scales.factors(place, k, top + 64 * slab) for k, slab in groups}
        rounds = list(product(factors, range(columns // variant.mma_columns)))
        for number, ((k, slab), part) in enumerate(rounds, 1):
            factor = factors[k, slab]
            self.wgmma.start({slab: partial}, part, range(k, k + every), place, False)
            if variant.scale_bytes and number == 1 and not variant.packed_scales:
                # Waiting on every step keeps ptxas from putting reads among the wgmmas.
                self.scales.ring.wait_full(place.chunk)
            if part == 0 and variant.holds_scales:
                for i in range(columns // 2):
                    factor(i)
            if number == len(rounds):
                self._await_next(place.stage, more)
            warpgroup.wait_group(0)
            if number == len(rounds):
                self.stages.release(place.stage, variant.ctas)
            for i in range(part * values, (part + 1) * values):
                sums[i, slab] = ptx.add_product(sums[i, slab], partial[i % values], factor(i))

    @cute.jit
    def _await_next(self, stage: Cursor, more: Any) -> None:
        if more:
            self.stages.wait_full(self.stages.after(stage))
