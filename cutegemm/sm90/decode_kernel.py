"""Attention of a few queries over a KV cache, which goes from global memory straight to registers.

A CTA has one KV head of one sequence, and every `splits`-th block of its keys. Its warps each take
a block a step and keep a softmax of their own, so they meet only at the end.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute
from cutlass.memory import SmemAllocator

from cutegemm.dsl import arguments, ptx
from cutegemm.dsl.arguments import Heads
from cutegemm.dsl.slab import lane_origin
from cutegemm.sm90.decode import BLOCK, SIZE, Variant
from cutegemm.sm90.decode_loads import Block, Sizes, Table, Work, channel_of, load_query
from cutegemm.sm90.decode_sums import PAIRS, PUBLISHED_BYTES, Lane, join_warps


def entry(variant: Variant) -> tuple[Any, ...]:
    shape, strides = (cute.sym_int(), SIZE), (SIZE, 1)
    out = cute.runtime.make_fake_tensor(ptx.DTYPES[variant.dtype], shape, strides)
    heads, table = Heads(*[Int64(0)] * 4), Table(Int64(0), Int64(0))
    inputs = *[heads] * 5, Int64(0), table, Float32(0), Float32(0), Sizes(*[Int32(0)] * 8)
    return Decode(variant), out, Int64(0), *inputs, arguments.current_stream()


class Decode:
    def __init__(self, variant: Variant) -> None:
        self.variant = variant

    @cute.jit
    def __call__(
        self, out: cute.Tensor, parts: Int64, q: Heads, k: Heads, k_scales: Heads, v: Heads,
        v_scales: Heads, lengths: Int64, table: Table, scale: Float32, out_scale: Float32,
        sizes: Sizes, stream: CUstream,
    ) -> None:  # fmt: skip
        inputs = q, (k, k_scales, v, v_scales), lengths, table, scale, out_scale, sizes
        self.decode(out.iterator.toint(), parts, *inputs).launch(
            grid=(sizes.batches * sizes.kv_heads, sizes.splits, 1),
            block=(32 * self.variant.warps, 1, 1),
            min_blocks_per_mp=self.variant.resident,
            preferred_smem_carveout=40,  # loads that are under way need room in L1
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def decode(
        self, out: Int64, parts: Int64, q: Heads, cache: tuple[Heads, Heads, Heads, Heads],
        lengths: Int64, table: Table, scale: Float32, out_scale: Float32, sizes: Sizes,
    ) -> None:  # fmt: skip
        variant, warp, work = self.variant, cute.arch.warp_idx(), Work.find(sizes)
        shared = ptx.allocate_bytes(SmemAllocator(), variant.warps * PUBLISHED_BYTES)
        # A warp's blocks do not depend on the length, so its first page need not wait for that.
        first = (warp * sizes.splits + work.split) * BLOCK
        stride = variant.warps * sizes.splits * BLOCK
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        length = cutlass.min(ptx.load_global(lengths, Int32, work.batch), sizes.capacity)
        place = work.place(work.page_of(table, first), first, length)
        page = work.page_of(table, first + stride)
        query, block = load_query(variant, work, q), Block.allocate(variant)
        if first < length:
            block.load(cache, place)
        lane = Lane.make(variant, work, query, scale, length)
        # Loading ahead of the loop's turn keeps ptxas from putting V's loads off until K's are in.
        for start in cutlass.range(first, length, stride, unroll=1):
            lane.attend(block, start)
            if start + stride < length:
                block.load(cache, work.place(page, start + stride, length))
                page = work.page_of(table, start + 2 * stride)
        lane.publish(shared, warp)
        cute.arch.sync_threads()
        for share in cutlass.range(warp, 2 * PAIRS, variant.warps, unroll=1):
            self.finish(out, parts, out_scale, shared, work, share >> 1, share & 1)

    @cute.jit
    def finish(
        self, out: Int64, parts: Int64, scale: Float32, shared: Int32, work: Work, pair: Int32,
        which: Int32,
    ) -> None:  # fmt: skip
        """A pair of channels, for one of this lane's queries. A part ends on its weight."""
        variant, sizes, number = self.variant, work.sizes, lane_origin()[1] + which
        even, odd, weight = join_warps(shared, variant.warps, pair, which)
        (position, head), channel = work.query(number), channel_of(variant, pair)
        token = Int64(work.batch) * sizes.positions + position
        line = token * (sizes.kv_heads * sizes.group) + head
        if number < sizes.positions * sizes.group:
            if parts == 0:
                result = ptx.pack(even * scale, odd * scale, variant.dtype)
                ptx.global_values(out + 2 * (line * SIZE + channel), Int32, 1)[0] = result
            else:
                part = parts + 4 * (line * sizes.splits + work.split) * (SIZE + 4)
                results = ptx.global_values(part + 4 * channel, Float32, 2)
                results[0], results[1] = even * scale, odd * scale
                if channel == 0:
                    ptx.global_values(part + 4 * SIZE, Float32, 1)[0] = weight
