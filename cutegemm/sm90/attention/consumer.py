"""The warpgroups that multiply, in Hopper's attention.

A block's softmax runs while the previous block's P @ V does, even if that block was the previous
tile's. The warpgroups take turns to issue their wgmmas, so one's softmax also runs beside the
others' products.
"""

from dataclasses import dataclass
from math import e, log2
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from cutegemm.common.device import ptx
from cutegemm.common.device.layout import SmemTile, lane_coord, zero_lines
from cutegemm.common.device.pipeline import Pipeline
from cutegemm.common.host.spec import OperandSpec
from cutegemm.sm90 import wgmma
from cutegemm.sm90.attention.host import Sm90AttentionSpec
from cutegemm.sm90.attention.key_mask import load_key_mask, zero_masked_lines
from cutegemm.sm90.attention.rows import Queries, store_tile
from cutegemm.sm90.attention.scheduler import AttentionScheduler, Field
from cutegemm.sm90.attention.softmax import OnlineSoftmax, Scores, rescale_rows

PINGPONG_BARRIER = 1  # a named barrier for each warpgroup from here on, and then a second one
# FP8's wgmmas are too short to keep the warpgroups' softmaxes apart. So a turn lasts until Q @ K.T
# is done, and the promotion happens inside it. The ptxas of DSL 4.8 would delay the end of that
# turn until the softmax is nearly over, which loses a fifth.
HAS_LONG_TURNS = not cutlass.__version__.startswith("4.8.")


class Stages(NamedTuple):
    """An operand's tiles in shared memory. A step counts the tiles that this CTA has loaded."""

    tiles: cute.Tensor  # (row, K, stage), as an operand of its product
    pipeline: Pipeline
    cluster_size: int  # the CTAs that fill a stage together

    def stage(self, step: Int32) -> Int32:
        return self.pipeline.state_at(step).index

    def wait(self, step: Int32) -> None:
        self.pipeline.consumer_wait(self.pipeline.state_at(step))

    def release(self, step: Int32) -> None:
        self.pipeline.consumer_release(self.pipeline.state_at(step), self.cluster_size)


@dataclass(frozen=True)
class Consumer:
    spec: Sm90AttentionSpec
    scheduler: AttentionScheduler
    q: Stages
    k: Stages
    v: Stages
    out: Int64
    warp: Int32
    queries: Queries
    acc_s: cute.Tensor  # Q @ K.T
    p: cute.Tensor  # wgmma's A operand, as words
    acc_o: cute.Tensor  # P @ V
    softmax: OnlineSoftmax
    partial_acc: cute.Tensor  # a block's P @ V in FP8, which the next long turn promotes
    rescales: cute.Tensor  # of `acc_o`, when that is added to it

    @staticmethod
    def make(
        scheduler: AttentionScheduler, q: Stages, k: Stages, v: Stages, queries: Queries,
        out: Int64, warp: Int32,
    ) -> "Consumer":  # fmt: skip
        spec, count = scheduler.spec, scheduler.spec.tile_kv // 2
        acc_s = cute.make_rmem_tensor(count, Int32 if spec.qk_dtype == "int8" else Float32)
        p = cute.make_rmem_tensor(count // (4 if spec.quantizes_pv else 2), Int32)
        sizes = spec.v_dim // 2, spec.v_dim // 2, 2
        acc_o, partial_acc, rescales = (cute.make_rmem_tensor(size, Float32) for size in sizes)
        for x in (acc_o, partial_acc, rescales):
            x.fill(0.0)
        registers = queries, acc_s, p, acc_o, OnlineSoftmax.make(count, spec.pv_dtype)
        return Consumer(spec, scheduler, q, k, v, out, warp, *registers, partial_acc, rescales)

    @cute.jit
    def attend(self) -> None:
        spec, scheduler, number, step = self.spec, self.scheduler, Int32(0), Int32(0)
        has_tile = scheduler.wait(number)
        if has_tile:
            if self.warp >> 2 == spec.consumers - 1:  # the first warpgroup has the first turn
                self.pass_turn()
            self.first_block()
            while has_tile:
                tile = scheduler.tile(number)
                for i in cutlass.range(1, tile.field(Field.UNMASKED_BEGIN), unroll=1):
                    self.iterate(number, step + i, i, is_masked=True)
                begin, end = tile.field(Field.UNMASKED_BEGIN), tile.field(Field.UNMASKED_END)
                for i in cutlass.range(begin, end, unroll=1):
                    self.iterate(number, step + i, i, is_masked=False)
                if const_expr(spec.window):
                    for i in cutlass.range(end, tile.field(Field.BLOCKS), unroll=1):
                        self.iterate(number, step + i, i, is_masked=True)
                step += tile.field(Field.BLOCKS)
                has_tile = scheduler.wait(number + 1)
                if has_tile:
                    number += 1
                    self.iterate(number, step, Int32(0), is_masked=True, starts_tile=True)
            self.last_block(number, step - 1)

    def first_block(self) -> None:
        first = Int32(0)
        self.load_queries(first)
        scores = self.scores(first, first, is_masked=True)
        self.k.wait(first)
        self.mma_qk(first, first)
        warpgroup.wait_group(0)
        self.release_qk(first, first, first)
        self.softmax.exponentiate(self.softmax.begin(scores))
        self.softmax.pack(self.p)
        self.v.wait(first)
        self.zero_other_values(first, first)
        self.zero_masked_values(scores, first)

    def iterate(
        self, number: Int32, step: Int32, i: Int32, is_masked: bool, starts_tile: bool = False
    ) -> None:
        """Q @ K.T and the softmax for block `i` of a tile, and the previous step's P @ V."""
        offsets = self.queries.softmax_offsets()
        if starts_tile:
            self.load_queries(number)
        scores = self.scores(number, i, is_masked)
        self.k.wait(step)
        self.take_turn()
        self.mma_qk(number, step)
        partial_acc = self.mma_pv(step - 1)
        if not self.has_long_turn:
            self.pass_turn()
        warpgroup.wait_group(1)
        if self.has_long_turn:
            self.pass_turn()
        self.release_qk(number, step, i)
        rescales = self.softmax.rescales()
        totals = self.softmax.restart(offsets) if starts_tile else None
        # P @ V ends about a quarter of the way through the exponentials. The others come after
        # the wait, where they hide the packing of P. That gains a tenth at a head size of 128.
        exponents = self.softmax.begin(scores)
        early = len(exponents) if self.spec.quantizes_pv else len(exponents) // 4
        self.softmax.exponentiate(exponents[:early])
        self.v.wait(step)  # waiting here keeps ptxas from moving the next wait up
        warpgroup.wait_group(0)
        self.v.release(step - 1)
        if not (totals or self.spec.quantizes_pv):
            self.rescale_output()
        self.softmax.exponentiate(exponents[early:])
        self.softmax.pack(self.p)
        if self.spec.quantizes_pv and (totals or not self.has_long_turn):
            rescale_rows(self.acc_o, rescales, partial_acc)
        if totals:
            self.zero_other_values(number, step)
            self.store(number - 1, totals)
        self.zero_masked_values(scores, step)

    @cute.jit
    def rescale_output(self) -> None:
        """Most blocks leave every row's `row_max` as it was: see `MAX_LAG`."""
        factors = self.softmax.rescales()
        if cute.arch.vote_any_sync((factors[0] != 1.0) | (factors[1] != 1.0)):
            rescale_rows(self.acc_o, factors)

    def last_block(self, number: Int32, step: Int32) -> None:
        partial_acc = self.mma_pv(step)
        warpgroup.wait_group(0)
        self.v.release(step)
        if self.spec.quantizes_pv:
            rescale_rows(self.acc_o, self.softmax.rescales(), partial_acc)
        self.store(number, self.softmax.restart(self.queries.softmax_offsets()))

    def zero_other_values(self, number: Int32, step: Int32) -> None:
        """A tile's first block may reach into the next sequence, unless V was quantised."""
        spec, tile = self.spec, self.scheduler.tile(number)
        if spec.packed and not spec.quantizes_pv:
            keys = tile.field(Field.KEYS) - tile.field(Field.LAST_BLOCK) * spec.tile_kv
            zero_lines(*self.v_stage(step), keys, 4, self.own_barrier)

    def zero_masked_values(self, scores: Scores, step: Int32) -> None:
        """A masked key's probability is 0, but its value may be NaN."""
        if scores.key_mask:
            zero_masked_lines(*self.v_stage(step), scores.key_mask, self.own_barrier)

    def v_stage(self, step: Int32) -> tuple[SmemTile, Int32]:
        smem = SmemTile(OperandSpec(self.spec.dtype), self.spec.tile_kv, self.spec.v_dim)
        return smem, self.v.tiles.iterator.toint() + self.v.stage(step) * smem.bytes

    def store(self, number: Int32, totals: list[tuple[Float32, Float32]]) -> None:
        tile = self.scheduler.tile(number)
        store_tile(self.scheduler, tile, self.warp, self.out, self.acc_o, totals)
        self.scheduler.release(number)
        self.acc_o.fill(0.0)
        if self.has_long_turn:
            self.partial_acc.fill(0.0)
            # A NaN here would reach the next tile. With a constant, ptxas's code is a tenth slower.
            for row in range(2):
                self.rescales[row] = Float32(ptx.opaque(0))

    def q_step(self, number: Int32) -> Int32:
        """A tile has a step of Q for each warpgroup."""
        return number * self.spec.consumers + (self.warp >> 2)

    def load_queries(self, number: Int32) -> None:
        step = self.q_step(number)
        self.q.wait(step)
        if self.spec.q_in_registers or self.spec.stages_q:
            stages, tile = self.q.tiles.iterator.toint(), self.scheduler.tile(number)
            self.queries.load(self.scheduler, tile, stages, self.q.stage(step), self.warp)
            cute.arch.fence_view_async_shared()  # TMA refills the stage through another proxy
            self.q.release(step)
        if self.spec.stages_q:
            cute.arch.barrier(barrier_id=self.own_barrier, number_of_threads=128)

    @cute.jit
    def release_qk(self, number: Int32, step: Int32, i: Int32) -> None:
        self.k.release(step)
        if const_expr(not (self.spec.q_in_registers or self.spec.stages_q)):
            if i + 1 == self.scheduler.tile(number).field(Field.BLOCKS):
                self.q.release(self.q_step(number))

    def scores(self, number: Int32, i: Int32, is_masked: bool) -> Scores:
        """How a block's products will become scores."""
        spec, shape, tile = self.spec, self.scheduler.shape, self.scheduler.tile(number)
        block, scales = tile.field(Field.LAST_BLOCK) - i, [shape.scale * log2(e)] * 2
        if spec.quantizes_qk:
            head = tile.field(Field.BATCH) * shape.kv_heads + tile.field(Field.KV_HEAD)
            index = Int64(head) * shape.key_blocks + (tile.field(Field.FIRST_KEY_BLOCK) + block)
            k_scale = ptx.load_global(self.scheduler.extras.k_scales, Float32, index)
            scales = [self.queries.scales[half] * k_scale for half in range(2)]
        scores = Scores(self.acc_s, scales)
        if spec.softcap:
            scores = scores._replace(cap=shape.softcap * log2(e), offsets=self.queries.offsets)
        if spec.key_mask:
            scores = scores._replace(key_mask=load_key_mask(self.scheduler, tile, block))
        if not is_masked:
            return scores
        start, row = block * spec.tile_kv, self.scheduler.origin(self.warp)[1] + lane_coord()[0]
        own = [tile.field(Field.DIAGONAL) + row + down - start for down in (0, 8)]
        last = [cutlass.min(x, tile.field(Field.KEYS) - 1 - start) for x in own]
        first = [x + 1 - shape.window for x in own] if spec.window else None
        return scores._replace(first_columns=first, last_columns=last)

    @property
    def has_long_turn(self) -> bool:
        return self.spec.quantizes_pv and HAS_LONG_TURNS

    def take_turn(self) -> None:
        cute.arch.barrier(barrier_id=PINGPONG_BARRIER + (self.warp >> 2), number_of_threads=256)

    def pass_turn(self) -> None:
        following = ptx.div_mod((self.warp >> 2) + 1, self.spec.consumers)[1]
        cute.arch.barrier_arrive(barrier_id=PINGPONG_BARRIER + following, number_of_threads=256)

    @property
    def own_barrier(self) -> Int32:
        return PINGPONG_BARRIER + self.spec.consumers + (self.warp >> 2)

    def mma_qk(self, number: Int32, step: Int32) -> None:
        a, place = self.q.tiles, (Int32(0), self.q.stage(self.q_step(number)))
        if self.spec.stages_q:
            a, place = self.queries.staged, (self.warp >> 2, Int32(0))
        elif self.spec.q_in_registers:
            a, place = self.queries.words, None  # type: ignore[assignment]
        multiply(self.acc_s, a, place, self.k.tiles, self.k.stage(step), True, accumulate=False)

    def mma_pv(self, step: Int32) -> cute.Tensor:
        """FP8 accumulators keep only about 14 bits, so there each block gets its own."""
        is_fp8 = self.spec.quantizes_pv
        acc = cute.make_rmem_tensor(cute.size(self.acc_o), Float32) if is_fp8 else self.acc_o
        if self.has_long_turn:  # the previous block's result is promoted while Q @ K.T runs
            acc = self.partial_acc
            rescale_rows(self.acc_o, [self.rescales[0], self.rescales[1]], acc)
            self.rescales.store(self.softmax.rescale.load())
        multiply(acc, self.p, None, self.v.tiles, self.v.stage(step), is_fp8, accumulate=not is_fp8)
        return acc


def multiply(
    acc: cute.Tensor, a: cute.Tensor, a_place: tuple[Int32, Int32] | None, b_tiles: cute.Tensor,
    b_stage: Int32, b_is_k_major: bool, accumulate: bool,
) -> None:  # fmt: skip
    """Issues a group of wgmmas. `a` is in registers, unless `a_place` has its block and stage."""
    dtype, shape = b_tiles.element_type, (64, 2 * cute.size(acc))
    source = warpgroup.OperandSource.SMEM if a_place else warpgroup.OperandSource.RMEM
    majors = OperandMajorMode.K, OperandMajorMode.K if b_is_k_major else OperandMajorMode.MN
    mma = make_trivial_tiled_mma(dtype, dtype, *majors, acc.element_type, (1, 1, 1), shape, source)
    b = wgmma.operand_b(mma, b_tiles)[None, 0, None, b_stage]
    if a_place:
        a = wgmma.operand_a(mma, a)[None, a_place[0], None, a_place[1]]
    else:
        words = a.load()
        a = mma.make_fragment_A(mma.partition_shape_A((64, cute.size(b_tiles, mode=[1]))))
        cute.recast_tensor(cute.make_tensor(a.iterator, cute.size(a)), Int32).store(words)
        a = a[None, 0, None]
    warpgroup.fence()
    for k in range(cute.size(b, mode=[1])):
        wgmma.issue(mma, acc, a[None, k], b[None, k], accumulate or k > 0)
    warpgroup.commit_group()
