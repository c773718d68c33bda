"""Attention on Hopper. A CTA has 128 queries of one head, and each warp has one role.

    warp 0       load_block   TMA loads of keys and of values, each into a pipeline of its own
    warps 4-11   attend       two warpgroups, which hold their queries in registers

A block's softmax runs while the previous block's P @ V does. The warpgroups take turns to issue
their wgmmas, so one's softmax also runs beside the other's products.
"""

from dataclasses import dataclass
from math import e, log2
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.memory import SmemAllocator
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import (
    HeadStrides,
    HeadTensor,
    current_stream,
    fake_tensor,
    zeros,
)
from cutegemm.common.device.layout import (
    FRAGMENT_ROWS,
    SmemTile,
    allocate_tiles,
    lane_coord,
    value_coord,
)
from cutegemm.common.device.pipeline import Pipeline, PipelineState
from cutegemm.common.device.producer import (
    EVICT_NORMAL,
    TensorMap,
    TileLoad,
    TmaBox,
    TmaLoader,
    map_addresses,
)
from cutegemm.common.device.ptx import ceil_div, div_mod
from cutegemm.common.host.spec import OperandSpec
from cutegemm.formats.numeric import itemsize
from cutegemm.sm90.attention.host import BLOCK, HEAD_DIM, Sm90AttentionSpec
from cutegemm.sm90.attention.softmax import OnlineSoftmax, quantize_row

STAGES = 3
PINGPONG_BARRIER = 1  # named barriers 1 and 2


class AttentionShape(NamedTuple):
    batch: Int32
    queries: Int32
    keys: Int32
    heads: Int32
    kv_heads: Int32
    diagonal: Int32  # query `i` sees the keys up to `i + diagonal`
    heads_in_l2: Int32  # the heads whose CTAs run together


class AttentionLayout(NamedTuple):
    q: HeadStrides
    k: HeadStrides
    v: HeadStrides
    shape: AttentionShape


class AttentionTile(NamedTuple):
    batch: Int32
    head: Int32
    kv_head: Int32
    first_query: Int32
    blocks: Int32  # of keys
    unmasked_blocks: Int32  # the first ones, which every query of the tile sees whole

    @staticmethod
    def of_this_cta(shape: AttentionShape) -> "AttentionTile":
        """Among the heads that run together, the last queries go first, as they take longest."""
        tiles = ceil_div(shape.queries, BLOCK)
        section, within = div_mod(cute.arch.block_idx()[0], shape.heads_in_l2 * tiles)
        first = section * shape.heads_in_l2
        from_last, index = div_mod(
            within, cutlass.min(shape.heads_in_l2, shape.batch * shape.heads - first)
        )
        batch, head = div_mod(first + index, shape.heads)
        query = (tiles - 1 - from_last) * BLOCK
        least, most = (
            cutlass.min(query + shape.diagonal + rows, shape.keys) for rows in (1, BLOCK)
        )
        blocks = ceil_div(cutlass.max(most, 1), BLOCK)
        unmasked = div_mod(cutlass.max(least, 0), BLOCK)[0]
        kv_head = div_mod(head * shape.kv_heads, shape.heads)[0]
        return AttentionTile(batch, head, kv_head, query, blocks, unmasked)

    def block(self, i: Int32) -> Int32:
        """The block of iteration `i`. The order is reversed, so the masked blocks come first."""
        return self.blocks - 1 - i


def entry(spec: Sm90AttentionSpec) -> tuple[object, ...]:
    inputs = *[Int64(0)] * 4, Float32(0), zeros(AttentionLayout)
    return Sm90AttentionKernel(spec), fake_tensor(spec.dtype, 4), *inputs, current_stream()


class Sm90AttentionKernel:
    def __init__(self, spec: Sm90AttentionSpec) -> None:
        self.spec = spec
        self.k_box, self.v_box = (
            TmaBox(SmemTile(OperandSpec(dtype), BLOCK, HEAD_DIM))
            for dtype in (spec.qk_dtype, spec.dtype)
        )

    @cute.jit
    def __call__(
        self, out: cute.Tensor, q: Int64, k: Int64, v: Int64, k_scales: Int64, scale: Float32,
        layout: AttentionLayout, stream: CUstream,
    ) -> None:  # fmt: skip
        q, k, v, shape = layout.q.at(q), layout.k.at(k), layout.v.at(v), layout.shape
        maps = self.tensor_map(self.k_box, k, shape), self.tensor_map(self.v_box, v, shape)
        self.kernel(*maps, out.iterator.toint(), q, k_scales, scale, shape).launch(
            grid=(ceil_div(shape.queries, BLOCK) * shape.batch * shape.heads, 1, 1),
            block=(384, 1, 1),
            min_blocks_per_mp=1,
            stream=stream,
        )

    def tensor_map(self, box: TmaBox, x: HeadTensor, shape: AttentionShape) -> TensorMap:
        sizes = HEAD_DIM, shape.keys, shape.kv_heads, shape.batch
        return box.tensor_map(x.data, sizes, (x.row_stride, x.head_stride, x.batch_stride), [BLOCK])

    @cute.kernel
    def kernel(
        self, k_map: TensorMap, v_map: TensorMap, out: Int64, q: HeadTensor, k_scales: Int64,
        scale: Float32, shape: AttentionShape,
    ) -> None:  # fmt: skip
        spec, warp, smem = self.spec, cute.arch.warp_idx(), SmemAllocator()
        k = allocate_tiles(smem, spec.qk_dtype, (BLOCK, HEAD_DIM), STAGES)
        v = allocate_tiles(smem, spec.dtype, (HEAD_DIM, BLOCK), STAGES, row_major=False)
        k_pipeline, v_pipeline = Pipeline.allocate(smem, STAGES), Pipeline.allocate(smem, STAGES)
        tile = AttentionTile.of_this_cta(shape)
        if warp == 0:
            with cute.arch.elect_one():
                k_pipeline.init(1, 8)
                v_pipeline.init(1, 8)
                cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()

        if warp < 4:
            cute.arch.setmaxregister_decrease(24)
            if warp == 0:
                with cute.arch.elect_one():
                    for i in cutlass.range(tile.blocks, unroll=1):
                        self.load_block(self.k_box, k_map, k, k_pipeline, tile, i)
                        self.load_block(self.v_box, v_map, v, v_pipeline, tile, i)
        else:
            cute.arch.setmaxregister_increase(240)
            row = tile.first_query + FRAGMENT_ROWS * (warp - 4) + lane_coord()[0]
            consumer = Consumer(spec, k, v, k_pipeline, v_pipeline, tile, shape, row)
            consumer.attend(
                consumer.load_queries(q, scale * log2(e)), k_scales, (warp >> 2) - 1, out
            )

    def load_block(
        self, box: TmaBox, map: TensorMap, stages: cute.Tensor, pipeline: Pipeline,
        tile: AttentionTile, i: Int32,
    ) -> None:  # fmt: skip
        state, (address,), size = pipeline.state_at(i), map_addresses([map]), Int32(box.tile.bytes)
        load = TileLoad(address, tile.block(i) * BLOCK, True, size, (tile.kv_head, tile.batch))
        pipeline.producer_acquire(state)
        cute.arch.mbarrier_arrive_and_expect_tx(pipeline.full_barrier(state), size)
        loader = TmaLoader(box, stages.iterator.toint(), Int64(EVICT_NORMAL))
        loader.load(load, Int32(0), state.index, pipeline.full_barrier(state).toint())


class Registers(NamedTuple):
    q: cute.Tensor  # wgmma's A operand, as words
    q_scales: cute.Tensor  # these take the scores of a lane's two rows to base 2
    acc_s: cute.Tensor  # Q @ K.T
    p: cute.Tensor  # wgmma's A operand, as words
    acc_o: cute.Tensor  # P @ V
    softmax: OnlineSoftmax


@dataclass(frozen=True)
class Consumer:
    spec: Sm90AttentionSpec
    k: cute.Tensor  # (key, channel, stage)
    v: cute.Tensor  # (channel, key, stage)
    k_pipeline: Pipeline
    v_pipeline: Pipeline
    tile: AttentionTile
    shape: AttentionShape
    row: Int32  # the first of this lane's two queries

    def load_queries(self, q: HeadTensor, scale: Float32) -> Registers:
        """A word holds consecutive values of a row, and four lanes hold consecutive words."""
        spec, per_word = self.spec, 4 // itemsize(self.spec.qk_dtype)
        words = cute.make_rmem_tensor(HEAD_DIM // per_word // 2, Int32)
        q_scales = cute.make_rmem_tensor(2, Float32)
        head = q.data + 2 * (self.tile.batch * q.batch_stride + self.tile.head * q.head_stride)
        for half in range(2):
            row = cutlass.min(self.row + 8 * half, self.shape.queries - 1)
            line = head + 2 * (row * q.row_stride)
            channels = range(0, HEAD_DIM, 4 * per_word)
            starts = [line + 2 * first + Int64(per_word * lane_coord()[1]) for first in channels]
            if per_word == 2:
                loaded, row_scale = [ptx.load_global(start, Int32) for start in starts], 1.0
            else:
                vectors = [
                    ptx.gmem_tensor(x, ptx.DTYPES[spec.dtype], per_word).load() for x in starts
                ]
                values = [Float32(x[i]) for x in vectors for i in range(per_word)]
                loaded, row_scale = quantize_row(values, spec.qk_dtype)
            q_scales[half] = scale * row_scale
            for i, word in enumerate(loaded):
                words[2 * i + half] = word
        acc_s = cute.make_rmem_tensor(BLOCK // 2, Int32 if spec.qk_dtype == "int8" else Float32)
        p = cute.make_rmem_tensor(BLOCK // 4, Int32)
        acc_o = cute.make_rmem_tensor(HEAD_DIM // 2, Float32)
        acc_o.fill(0.0)
        return Registers(words, q_scales, acc_s, p, acc_o, OnlineSoftmax.make(BLOCK // 2))

    @cute.jit
    def attend(self, regs: Registers, k_scales: Int64, warpgroup_index: Int32, out: Int64) -> None:
        tile, shape = self.tile, self.shape
        head = Int64(tile.batch * shape.kv_heads + tile.kv_head)
        head_scales = k_scales + 4 * head * Int64(div_mod(shape.keys, BLOCK)[0] + 1)
        if warpgroup_index == 1:  # the other warpgroup goes first
            cute.arch.barrier_arrive(barrier_id=PINGPONG_BARRIER, number_of_threads=256)
        scales = self.score_scales(regs, head_scales, Int32(0))
        first = self.k_pipeline.state_at(Int32(0))
        self.k_pipeline.consumer_wait(first)
        self.mma_qk(regs, first)
        warpgroup.wait_group(0)
        self.k_pipeline.consumer_release(first)
        regs.softmax.update(regs.acc_s, scales, self.last_columns(Int32(0)))
        regs.softmax.pack(regs.p, self.spec.dtype)
        self.v_pipeline.consumer_wait(first)

        masked = cutlass.max(tile.blocks - tile.unmasked_blocks, 1)
        for i in cutlass.range(1, masked, unroll=1):
            self.iterate(regs, head_scales, warpgroup_index, i, self.last_columns(i))
        for i in cutlass.range(masked, tile.blocks, unroll=1):
            self.iterate(regs, head_scales, warpgroup_index, i, None)
        self.mma_pv(regs, self.v_pipeline.state_at(tile.blocks - 1))
        warpgroup.wait_group(0)
        self.store(regs, out)

    def iterate(
        self, regs: Registers, k_scales: Int64, warpgroup_index: Int32, i: Int32,
        last_columns: list[Int32] | None,
    ) -> None:  # fmt: skip
        """This block's Q @ K.T and softmax, and the previous block's P @ V."""
        scales = self.score_scales(regs, k_scales, i)
        state, previous = self.k_pipeline.state_at(i), self.k_pipeline.state_at(i - 1)
        self.k_pipeline.consumer_wait(state)
        cute.arch.barrier(barrier_id=PINGPONG_BARRIER + warpgroup_index, number_of_threads=256)
        self.mma_qk(regs, state)
        self.mma_pv(regs, previous)
        other = PINGPONG_BARRIER + 1 - warpgroup_index
        cute.arch.barrier_arrive(barrier_id=other, number_of_threads=256)
        warpgroup.wait_group(1)
        self.k_pipeline.consumer_release(state)
        regs.softmax.update(regs.acc_s, scales, last_columns)
        # Waiting here keeps ptxas from moving the next wait up.
        self.v_pipeline.consumer_wait(state)
        warpgroup.wait_group(0)
        self.v_pipeline.consumer_release(previous)
        regs.softmax.rescale_acc(regs.acc_o)
        regs.softmax.pack(regs.p, self.spec.dtype)

    def score_scales(self, regs: Registers, k_scales: Int64, i: Int32) -> list[Float32]:
        is_quantized, block = self.spec.qk_dtype != self.spec.dtype, self.tile.block(i)
        k_scale = ptx.load_global(k_scales, Float32, block) if is_quantized else 1.0
        return [regs.q_scales[half] * k_scale for half in range(2)]

    def last_columns(self, i: Int32) -> list[Int32]:
        """The last column of a block that each of this lane's rows sees."""
        start, shape = self.tile.block(i) * BLOCK, self.shape
        return [cutlass.min(self.row + x + shape.diagonal, shape.keys - 1) - start for x in (0, 8)]

    def mma_qk(self, regs: Registers, state: PipelineState) -> None:
        wgmma(regs.acc_s, regs.q, self.k, state.index, OperandMajorMode.K, accumulate=False)

    def mma_pv(self, regs: Registers, state: PipelineState) -> None:
        wgmma(regs.acc_o, regs.p, self.v, state.index, OperandMajorMode.MN, accumulate=True)

    @cute.jit
    def store(self, regs: Registers, out: Int64) -> None:
        tile, shape = self.tile, self.shape
        for half in cutlass.range_constexpr(2):
            row, scale = self.row + 8 * half, regs.softmax.inverse_row_sum(half)
            line = (Int64(tile.batch) * shape.queries + row) * shape.heads + tile.head
            if row < shape.queries:
                first = out + 2 * (line * HEAD_DIM + lane_coord()[1])
                store_row(first, regs.acc_o, half, scale, self.spec.dtype)


def wgmma(
    acc: cute.Tensor, a_words: cute.Tensor, b_stages: cute.Tensor, stage: Int32,
    b_major: OperandMajorMode, accumulate: bool,
) -> None:  # fmt: skip
    """Issues one group of wgmmas, with A in registers and B in shared memory."""
    dtype, shape, source = b_stages.element_type, (64, 128), warpgroup.OperandSource.RMEM
    majors = OperandMajorMode.K, b_major
    mma = make_trivial_tiled_mma(dtype, dtype, *majors, acc.element_type, (1, 1, 1), shape, source)
    b = mma.make_fragment_B(mma.get_slice(0).partition_B(b_stages))
    a = mma.make_fragment_A(mma.partition_shape_A((64, 128)))
    cute.recast_tensor(cute.make_tensor(a.iterator, cute.size(a)), Int32).store(a_words.load())
    target = cute.make_tensor(acc.iterator, cute.make_layout(mma.partition_shape_C(shape)))
    warpgroup.fence()
    for k in range(cute.size(a, mode=[2])):
        mma.set(warpgroup.Field.ACCUMULATE, accumulate or k > 0)
        operands = a[None, 0, k], b[None, 0, k, stage]
        cute.gemm(mma, target, *(cute.append_ones(x, up_to_rank=3) for x in operands), target)
    warpgroup.commit_group()


def store_row(first: Int64, acc: cute.Tensor, half: int, scale: Float32, dtype: str) -> None:
    for i in range(2 * half, cute.size(acc), 4):
        pair = ptx.pack(acc[i] * scale, acc[i + 1] * scale, dtype)
        ptx.gmem_tensor(first + 2 * value_coord(i)[1], Int32, 1)[0] = pair
