"""Attention on Hopper. A CTA has 128 queries of one head.

    warp 0     load_block    TMA loads of keys and of values, each into a ring of stages
    the rest   attend        two warpgroups, which hold their queries in registers

A block's softmax is worked out while the last block's values are multiplied. The warpgroups
take turns to start their wgmmas, so one's softmax also runs beside the other's products.
"""

from dataclasses import dataclass
from math import e, log2
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.experimental.cuda import tensor_map
from cutlass.memory import SmemAllocator
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from cutegemm.dsl import arguments, loads, ptx, tma
from cutegemm.dsl.arguments import Heads
from cutegemm.dsl.loads import Boxes, Loader, Share, TensorMap
from cutegemm.dsl.ring import Cursor, Ring
from cutegemm.dsl.schedule import ceil_div, divide
from cutegemm.dsl.slab import lane_origin, position
from cutegemm.dsl.spec import Side
from cutegemm.dsl.tile import Tile
from cutegemm.sm90.attention import BLOCK, SIZE, Variant
from cutegemm.sm90.softmax import Softmax, narrow

STAGES = 3
TURN_BARRIER = 1  # named barriers 1 and 2


class Sizes(NamedTuple):
    batches: Int32
    queries: Int32
    keys: Int32
    heads: Int32
    kv_heads: Int32
    reach: Int32  # query `i` sees the keys up to `i + reach`
    together: Int32  # heads whose CTAs run together, sharing L2


class Work(NamedTuple):
    batch: Int32
    head: Int32
    kv_head: Int32
    top: Int32  # the first query
    blocks: Int32  # of keys
    whole: Int32  # the blocks before this one need no mask


def entry(variant: Variant) -> tuple[Any, ...]:
    shape, strides = (cute.sym_int(), cute.sym_int()), (cute.sym_int64(), cute.sym_int64())
    out = cute.runtime.make_fake_tensor(ptx.DTYPES[variant.dtype], shape, strides)
    heads, sizes = Heads(*[Int64(0)] * 4), Sizes(*[Int32(0)] * 7)
    inputs = heads, heads, heads, Int64(0), Float32(0), sizes
    return Attention(variant), out, *inputs, arguments.current_stream()


def find_work(sizes: Sizes) -> Work:
    """Among the heads that run together, the last queries go first, as they take the longest."""
    tiles = ceil_div(sizes.queries, BLOCK)
    section, within = divide(cute.arch.block_idx()[0], sizes.together * tiles)
    first = section * sizes.together
    done, pair = divide(within, cutlass.min(sizes.together, sizes.batches * sizes.heads - first))
    batch, head = divide(first + pair, sizes.heads)
    top = (tiles - 1 - done) * BLOCK
    least, most = (cutlass.min(top + sizes.reach + rows, sizes.keys) for rows in (1, BLOCK))
    blocks, whole = ceil_div(cutlass.max(most, 1), BLOCK), divide(cutlass.max(least, 0), BLOCK)[0]
    kv_head = divide(head * sizes.kv_heads, sizes.heads)[0]
    return Work(batch, head, kv_head, top, blocks, whole)


class Attention:
    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.boxes = [Boxes(Tile(Side(x), BLOCK, SIZE)) for x in (variant.qk_dtype, variant.dtype)]

    @cute.jit
    def __call__(
        self, out: cute.Tensor, q: Heads, k: Heads, v: Heads, k_scales: Int64, scale: Float32,
        sizes: Sizes, stream: CUstream,
    ) -> None:  # fmt: skip
        maps = self.describe(self.boxes[0], k, sizes), self.describe(self.boxes[1], v, sizes)
        self.attention(*maps, out.iterator.toint(), q, k_scales, scale, sizes).launch(
            grid=(ceil_div(sizes.queries, BLOCK) * sizes.batches * sizes.heads, 1, 1),
            block=(384, 1, 1),
            min_blocks_per_mp=1,
            stream=stream,
        )

    def describe(self, boxes: Boxes, x: Heads, sizes: Sizes) -> Any:
        return tensor_map.create_tensor_map_tiled(
            x.data,
            ptx.DTYPES["bfloat16" if boxes.tile.size == 2 else "int8"],  # only its size matters
            [SIZE, sizes.keys, sizes.kv_heads, sizes.batches],
            [n // (16 // boxes.tile.size) for n in (x.row_stride, x.head_stride, x.batch_stride)],
            [boxes.width, BLOCK, 1, 1],
            swizzle=tensor_map.TensorMapSwizzle.s128b,
            l2_promotion=tensor_map.TensorMapL2Promotion.l2_128b,
        )

    @cute.kernel
    def attention(
        self, k_map: TensorMap, v_map: TensorMap, out: Int64, q: Heads, k_scales: Int64,
        scale: Float32, sizes: Sizes,
    ) -> None:  # fmt: skip
        variant, warp, smem = self.variant, cute.arch.warp_idx(), SmemAllocator()
        keys = tma.allocate_tiles(smem, ptx.DTYPES[variant.qk_dtype], (BLOCK, SIZE), STAGES)
        values = tma.allocate_tiles(smem, ptx.DTYPES[variant.dtype], (SIZE, BLOCK), STAGES, False)
        k_ring, v_ring = Ring.allocate(smem, STAGES), Ring.allocate(smem, STAGES)
        work = find_work(sizes)
        if warp == 0:
            with cute.arch.elect_one():
                k_ring.initialise(1, 8)
                v_ring.initialise(1, 8)
                cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()

        if warp < 4:
            cute.arch.setmaxregister_decrease(24)
            if warp == 0:
                with cute.arch.elect_one():
                    for turn in cutlass.range(work.blocks, unroll=1):
                        self.load_block(self.boxes[0], k_map, keys, k_ring, work, turn)
                        self.load_block(self.boxes[1], v_map, values, v_ring, work, turn)
        else:
            cute.arch.setmaxregister_increase(240)
            row = work.top + 16 * (warp - 4) + lane_origin()[0]
            group = Warpgroup(variant, keys, values, k_ring, v_ring, work, sizes, row)
            group.attend(group.load_queries(q, scale * log2(e)), k_scales, (warp >> 2) - 1, out)

    def load_block(
        self, boxes: Boxes, map: Any, stages: cute.Tensor, ring: Ring, work: Work, turn: Int32
    ) -> None:
        """The last block goes first, so that those with a mask are soon done."""
        stage, address, size = ring.at(turn), loads.address_of(map), Int32(boxes.tile.bytes)
        policy, row = Int64(loads.EVICT_NORMAL), (work.blocks - 1 - turn) * BLOCK
        ring.wait_empty(stage)
        cute.arch.mbarrier_arrive_and_expect_tx(ring.full(stage), size)
        loader = Loader(boxes, (address, address), row, stages.iterator.toint(), policy)
        share = Share(address, row, True, size, (work.kv_head, work.batch))
        loader.load(share, Int32(0), stage.slot, ring.full(stage).toint())


class Registers(NamedTuple):
    queries: cute.Tensor  # as wgmma's left operand
    factors: cute.Tensor  # from each of a lane's two rows of scores to base 2
    scores: cute.Tensor
    weights: cute.Tensor  # as wgmma's left operand
    sums: cute.Tensor
    softmax: Softmax


@dataclass(frozen=True)
class Warpgroup:
    variant: Variant
    keys: cute.Tensor
    values: cute.Tensor
    k_ring: Ring
    v_ring: Ring
    work: Work
    sizes: Sizes
    row: Int32  # the first of this lane's two

    def load_queries(self, q: Heads, factor: Float32) -> Registers:
        """A word holds a run of a row's values, and the lanes of a quad have neighbouring runs."""
        variant, run = self.variant, 32 // ptx.DTYPES[self.variant.qk_dtype].width
        words = cute.make_rmem_tensor(SIZE // run // 2, Int32)
        factors = cute.make_rmem_tensor(2, Float32)
        head = q.data + 2 * (self.work.batch * q.batch_stride + self.work.head * q.head_stride)
        for half in range(2):
            row = cutlass.min(self.row + 8 * half, self.sizes.queries - 1)
            line = head + 2 * (row * q.row_stride)
            starts = [line + 2 * k + Int64(run * lane_origin()[1]) for k in range(0, SIZE, 4 * run)]
            if run == 2:
                found, scale = [ptx.load_global(start, Int32) for start in starts], 1.0
            else:
                runs = [ptx.global_values(x, ptx.DTYPES[variant.dtype], run).load() for x in starts]
                values = [Float32(x[i]) for x in runs for i in range(run)]
                found, scale = narrow(values, variant.qk_dtype)
            factors[half] = factor * scale
            for i, word in enumerate(found):
                words[2 * i + half] = word
        scores = cute.make_rmem_tensor(BLOCK // 2, Int32 if variant.qk_dtype == "int8" else Float32)
        weights = cute.make_rmem_tensor(BLOCK // 4, Int32)
        sums = cute.make_rmem_tensor(SIZE // 2, Float32)
        sums.fill(0.0)
        return Registers(words, factors, scores, weights, sums, Softmax.make(BLOCK // 2))

    @cute.jit
    def attend(self, held: Registers, k_scales: Int64, consumer: Int32, out: Int64) -> None:
        work, sizes = self.work, self.sizes
        heads = Int64(work.batch * sizes.kv_heads + work.kv_head)
        scales = k_scales + 4 * heads * Int64(divide(sizes.keys, BLOCK)[0] + 1)
        if consumer == 1:  # the first turn is the other's
            cute.arch.barrier_arrive(barrier_id=TURN_BARRIER, number_of_threads=256)
        factors, first = self.factors(held, scales, Int32(0)), self.k_ring.at(Int32(0))
        self.k_ring.wait_full(first)
        self.start_scores(held, first)
        warpgroup.wait_group(0)
        self.k_ring.release(first)
        held.softmax.weigh(held.scores, factors, self.limits(Int32(0)))
        held.softmax.pack(held.weights, self.variant.dtype)
        self.v_ring.wait_full(first)

        masked = cutlass.max(work.blocks - work.whole, 1)
        for turn in cutlass.range(1, masked, unroll=1):
            self.step(held, scales, consumer, turn, self.limits(turn))
        for turn in cutlass.range(masked, work.blocks, unroll=1):
            self.step(held, scales, consumer, turn, None)
        self.start_sums(held, self.v_ring.at(work.blocks - 1))
        warpgroup.wait_group(0)
        self.store(held, out)

    def step(
        self, held: Registers, scales: Int64, consumer: Int32, turn: Int32, limits: Any
    ) -> None:
        """This turn's scores and softmax, and the last turn's values."""
        factors = self.factors(held, scales, turn)
        this, last = self.k_ring.at(turn), self.k_ring.at(turn - 1)
        self.k_ring.wait_full(this)
        cute.arch.barrier(barrier_id=TURN_BARRIER + consumer, number_of_threads=256)
        self.start_scores(held, this)
        self.start_sums(held, last)
        cute.arch.barrier_arrive(barrier_id=TURN_BARRIER + 1 - consumer, number_of_threads=256)
        warpgroup.wait_group(1)
        self.k_ring.release(this)
        held.softmax.weigh(held.scores, factors, limits)
        self.v_ring.wait_full(this)  # here, it keeps ptxas from moving the next wait up
        warpgroup.wait_group(0)
        self.v_ring.release(last)
        held.softmax.fade(held.sums)
        held.softmax.pack(held.weights, self.variant.dtype)

    def factors(self, held: Registers, scales: Int64, turn: Int32) -> list[Float32]:
        is_narrow, block = self.variant.qk_dtype != self.variant.dtype, self.work.blocks - 1 - turn
        scale = ptx.load_global(scales, Float32, block) if is_narrow else 1.0
        return [held.factors[half] * scale for half in range(2)]

    def limits(self, turn: Int32) -> list[Int32]:
        """The last column of a block that each of this lane's rows sees."""
        start, sizes = (self.work.blocks - 1 - turn) * BLOCK, self.sizes
        return [cutlass.min(self.row + x + sizes.reach, sizes.keys - 1) - start for x in (0, 8)]

    def start_scores(self, held: Registers, stage: Cursor) -> None:
        multiply(held.scores, held.queries, self.keys, stage.slot, OperandMajorMode.K, False)

    def start_sums(self, held: Registers, stage: Cursor) -> None:
        multiply(held.sums, held.weights, self.values, stage.slot, OperandMajorMode.MN, True)

    @cute.jit
    def store(self, held: Registers, out: Int64) -> None:
        work, sizes = self.work, self.sizes
        for half in cutlass.range_constexpr(2):
            row, inverse = self.row + 8 * half, held.softmax.inverse_total(half)
            line = (Int64(work.batch) * sizes.queries + row) * sizes.heads + work.head
            if row < sizes.queries:
                first = out + 2 * (line * SIZE + lane_origin()[1])
                store_row(first, held.sums, half, inverse, self.variant.dtype)


def multiply(
    target: cute.Tensor, left: cute.Tensor, stages: cute.Tensor, slot: Int32, mode: Any, add: bool
) -> None:
    """Start one group of wgmmas, of words in registers by a stage."""
    dtype, shape, source = stages.element_type, (64, 128), warpgroup.OperandSource.RMEM
    modes = OperandMajorMode.K, mode
    mma = make_trivial_tiled_mma(
        dtype, dtype, *modes, target.element_type, (1, 1, 1), shape, source
    )
    right = mma.make_fragment_B(mma.get_slice(0).partition_B(stages))
    fragments = mma.make_fragment_A(mma.partition_shape_A((64, 128)))
    cute.recast_tensor(cute.make_tensor(fragments.iterator, cute.size(fragments)), Int32).store(
        left.load()
    )
    sums = cute.make_tensor(target.iterator, cute.make_layout(mma.partition_shape_C(shape)))
    warpgroup.fence()
    for k in range(cute.size(fragments, mode=[2])):
        mma.set(warpgroup.Field.ACCUMULATE, add or k > 0)
        operands = fragments[None, 0, k], right[None, 0, k, slot]
        cute.gemm(mma, sums, *(cute.append_ones(x, up_to_rank=3) for x in operands), sums)
    warpgroup.commit_group()


def store_row(first: Int64, sums: cute.Tensor, half: int, factor: Float32, dtype: str) -> None:
    for i in range(2 * half, cute.size(sums), 4):
        pair = ptx.pack(sums[i] * factor, sums[i + 1] * factor, dtype)
        ptx.global_values(first + 2 * position(i)[1], Int32, 1)[0] = pair
