"""Attention on Hopper: a persistent kernel in which each warp has one role.

warps 0-2     load_tiles       TMA loads of Q, K and V, each into a pipeline of its own
warp 3        scheduler.run    finds the CTA's next tile of queries
from warp 4   Consumer.attend  warpgroups of 64 queries each

Where a tile has four heads, two CTAs share it, and each multicasts half of its keys and values.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int16, Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import HeadStrides, current_stream, fake_tensor, zeros
from cutegemm.common.device.layout import SmemTile, allocate_tiles
from cutegemm.common.device.pipeline import Pipeline
from cutegemm.common.device.producer import (
    EVICT_NORMAL,
    TensorMap,
    TmaBox,
    TmaLoader,
    map_addresses,
)
from cutegemm.common.host.spec import OperandSpec
from cutegemm.sm90.attention.consumer import Consumer, Stages
from cutegemm.sm90.attention.host import WARPGROUP_ROWS, Sm90AttentionSpec
from cutegemm.sm90.attention.rows import Queries
from cutegemm.sm90.attention.scheduler import (
    AttentionScheduler,
    AttentionShape,
    AttentionTile,
    Extras,
    Field,
)

Q, K, V = range(3)
REGISTERS = {2: (24, 240), 3: (32, 160)}  # of a producer and a consumer, by the consumers


class AttentionLayout(NamedTuple):
    q: HeadStrides
    k: HeadStrides
    v: HeadStrides
    shape: AttentionShape


def entry(spec: Sm90AttentionSpec) -> tuple[object, ...]:
    inputs = *[Int64(0)] * 4, zeros(Extras), zeros(AttentionLayout)
    return Sm90AttentionKernel(spec), fake_tensor(spec.dtype, 4), *inputs, current_stream()


class Sm90AttentionKernel:
    def __init__(self, spec: Sm90AttentionSpec) -> None:
        self.spec, cluster = spec, spec.cluster_size
        # FP8 wgmma takes only K-major operands, so V then comes transposed.
        v_tile = (spec.tile_kv, spec.v_dim)[:: -1 if spec.quantizes_pv else 1]
        self.boxes = [
            TmaBox(SmemTile(OperandSpec(spec.dtype), WARPGROUP_ROWS, spec.head_dim)),
            TmaBox(SmemTile(OperandSpec(spec.qk_dtype), spec.tile_kv, spec.head_dim), cluster),
            TmaBox(SmemTile(OperandSpec(spec.pv_dtype), *v_tile), cluster),
        ]

    @cute.jit
    def __call__(
        self, out: cute.Tensor, q: Int64, k: Int64, v: Int64, counter: Int64, extras: Extras,
        layout: AttentionLayout, stream: CUstream,
    ) -> None:  # fmt: skip
        if counter != 0:
            self.clear(counter).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)
        maps = [self.tensor_map(i, x, layout[:3][i], layout.shape) for i, x in enumerate((q, k, v))]
        self.kernel(maps, out.iterator.toint(), counter, extras, layout.shape).launch(
            grid=(layout.shape.clusters * self.spec.cluster_size, 1, 1),
            cluster=(self.spec.cluster_size, 1, 1) if self.spec.cluster_size > 1 else None,
            block=(128 * (1 + self.spec.consumers), 1, 1),
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    def tensor_map(
        self, which: int, data: Int64, strides: HeadStrides, shape: AttentionShape
    ) -> TensorMap:
        box, (batch_stride, row_stride, head_stride) = self.boxes[which], strides
        width = shape.v_dim if which == V else shape.head_dim
        sizes = [width, shape.keys, shape.kv_heads, shape.batch]
        if which == Q:
            sizes[1:3] = shape.queries, shape.heads
        elif which == V and self.spec.quantizes_pv:  # as [block][head][channel][key]
            sizes = [
                Int32(self.spec.tile_kv),
                width,
                shape.kv_heads,
                shape.batch * shape.key_blocks,
            ]
            row_stride = Int64(self.spec.tile_kv)
            head_stride = row_stride * shape.v_scales_pitch
            batch_stride = head_stride * shape.kv_heads
        return box.tensor_map(data, sizes, (row_stride, head_stride, batch_stride), [box.height])

    @cute.kernel
    def clear(self, counter: Int64) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        ptx.store_global(counter, [Int32(0)])

    @cute.kernel
    def kernel(
        self, maps: list[TensorMap], out: Int64, counter: Int64, extras: Extras,
        shape: AttentionShape,
    ) -> None:  # fmt: skip
        spec, warp, smem = self.spec, cute.arch.warp_idx(), SmemAllocator()
        counts = spec.q_stages * spec.consumers, spec.stages, spec.stages
        tiles = [
            allocate_tiles(smem, spec.dtype, (WARPGROUP_ROWS, spec.head_dim), counts[Q]),
            allocate_tiles(smem, spec.qk_dtype, (spec.tile_kv, spec.head_dim), spec.stages),
            allocate_tiles(
                smem, spec.pv_dtype, (spec.v_dim, spec.tile_kv), spec.stages, spec.quantizes_pv
            ),
        ]
        queries = Queries.allocate(smem, spec)
        stages = [
            Stages(x, Pipeline.allocate(smem, counts[i]), self.boxes[i].multicast)
            for i, x in enumerate(tiles)
        ]
        scheduler = AttentionScheduler.allocate(smem, spec, shape, extras, counter)
        if warp == 0:
            with cute.arch.elect_one():
                stages[Q].pipeline.init(1, 4)
                for i in cutlass.range_constexpr(K, V + 1):
                    stages[i].pipeline.init(1, 4 * spec.consumers * spec.cluster_size)
                scheduler.init_barriers(readers=3 + 4 * spec.consumers)
                cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        if const_expr(spec.cluster_size > 1):  # the other CTA arrives on these barriers too
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()

        if warp < 4:
            cute.arch.setmaxregister_decrease(REGISTERS[spec.consumers][0])
            for i in cutlass.range_constexpr(3):
                if warp == i:
                    self.load_tiles(i, map_addresses(maps)[i], stages[i], scheduler)
            if warp == 3:
                with cute.arch.elect_one():
                    scheduler.run()
        else:
            cute.arch.setmaxregister_increase(REGISTERS[spec.consumers][1])
            Consumer.make(
                scheduler, stages[Q], stages[K], stages[V], queries, out, warp - 4
            ).attend()

    @cute.jit
    def load_tiles(
        self, which: cutlass.Constexpr[int], map: Int64, stages: Stages,
        scheduler: AttentionScheduler,
    ) -> None:  # fmt: skip
        box, pipeline = self.boxes[which], stages.pipeline
        part, mask = scheduler.rank if box.multicast > 1 else 0, Int16(2**box.multicast - 1)
        loader = TmaLoader(box, stages.tiles.iterator.toint(), Int64(EVICT_NORMAL), part, mask)
        number, state = Int32(0), pipeline.state_at(Int32(0))
        has_tile = scheduler.wait(number)
        while has_tile:
            tile = scheduler.tile(number)
            count = self.spec.consumers if const_expr(which == Q) else tile.field(Field.BLOCKS)
            for i in cutlass.range(count, unroll=1):
                row, *outer = self.coord(which, tile, i, scheduler)
                load = loader.plan([map], row, Int32(0), tuple(outer))  # one map needs no bound
                pipeline.producer_acquire(state)
                with cute.arch.elect_one():
                    barrier = pipeline.full_barrier(state)
                    cute.arch.mbarrier_arrive_and_expect_tx(barrier, load.stage_bytes)
                    loader.load(load, Int32(0), state.index, barrier.toint())
                    if const_expr(which == K):
                        scheduler.report_load(i, count)
                state = pipeline.advance(state)
            scheduler.release(number)
            number += 1
            has_tile = scheduler.wait(number)
        if const_expr(box.multicast > 1):
            pipeline.producer_tail(state)

    def coord(
        self, which: int, tile: AttentionTile, i: Int32, scheduler: AttentionScheduler
    ) -> tuple[Int32, Int32, Int32]:
        """Where a tile's step `i` starts, in the last three dimensions of its tensor map."""
        batch = tile.field(Field.BATCH)
        if which == Q:
            head, query = scheduler.origin(4 * i)
            return tile.field(Field.FIRST_ROW) + query, tile.field(Field.HEAD) + head, batch
        block, head = tile.field(Field.LAST_BLOCK) - i, tile.field(Field.KV_HEAD)
        if which == V and self.spec.quantizes_pv:
            first = batch * scheduler.shape.key_blocks + tile.field(Field.FIRST_KEY_BLOCK)
            return Int32(0), head, first + block
        return tile.field(Field.FIRST_KEY) + block * self.spec.tile_kv, head, batch
