"""The Ampere and Ada GEMM. A CTA has one tile, and each of its warps both loads and multiplies.

Loads run `stages - 1` steps ahead of the MMAs, with one barrier a step. Where K is split,
each part leaves its sums in a workspace, and a second kernel adds them in a fixed order.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from cutegemm.dsl import arguments, direct_store, ptx
from cutegemm.dsl.arguments import Sizes, Source
from cutegemm.dsl.block_scales import BlockScales
from cutegemm.dsl.direct_store import Output
from cutegemm.dsl.ring import Slots
from cutegemm.dsl.scale_loads import ScaleLoader
from cutegemm.dsl.schedule import Schedule
from cutegemm.dsl.tile import Tile
from cutegemm.dsl.vectors import Vectors
from cutegemm.dsl.warp_mma import WarpMma
from cutegemm.sm80.config import Variant
from cutegemm.sm80.loads import Loader, Loads


def entry(variant: Variant) -> tuple[Any, ...]:
    """The function to compile, and arguments of the types that it will be called with."""
    return Gemm(variant), *arguments.examples(variant), Int64(0), arguments.current_stream()


class Gemm:
    def __init__(self, variant: Variant) -> None:
        self.variant, self.threads = variant, 32 * variant.tile_warps
        self.tiles = Tile.of(variant, 0), Tile.of(variant, 1)
        self.stages = Slots(variant.stages)

    @cute.jit
    def __call__(
        self, out: cute.Tensor, a: Int64, b: Int64, scale_a: Any, scale_b: Any, global_a: Int64,
        global_b: Int64, bias: Int64, sizes: Sizes, workspace: Int64, stream: CUstream,
    ) -> None:  # fmt: skip
        inputs = a, b, scale_a, scale_b, global_a, global_b, bias
        sources = arguments.sources_of(self.variant, sizes, *inputs)
        output, block = Output.of(out, sizes.out_pitch), (self.threads, 1, 1)
        self.gemm(output, sources, sizes.k, sizes.band, workspace).launch(
            grid=(sizes.ctas, sizes.split_k, 1),
            block=block,
            min_blocks_per_mp=self.variant.config.resident,
            preferred_smem_carveout=100,
            stream=stream,
        )
        if const_expr(self.variant.can_split(2)):
            if sizes.split_k > 1:
                self.add_splits(output, sources, sizes.split_k, sizes.band, workspace).launch(
                    grid=(sizes.ctas, 1, 1), block=block, stream=stream
                )

    @cute.kernel
    def gemm(
        self, out: Output, sources: tuple[Source, Source], k: Int32, band: Int32, workspace: Int64
    ) -> None:
        variant, smem, warp = self.variant, SmemAllocator(), cute.arch.warp_idx()
        schedule = self.schedule(sources, k, band)
        bases = [ptx.allocate_bytes(smem, variant.stages * tile.bytes, 1024) for tile in self.tiles]
        scales = BlockScales(
            variant, Slots(variant.scale_slots), ptx.allocate_bytes(smem, variant.scale_bytes)
        )
        vectors = Vectors(variant, Slots(1), ptx.allocate_bytes(smem, variant.vector_bytes))
        origin, turn = schedule.origin(Int32(0)), Int32(0)
        left, right = self.loaders(bases, sources, origin, k)
        loads = Loads(schedule, origin, left, right, ScaleLoader(scales, sources, k))

        # Each step commits one group of copies, even past the end, so they can be counted.
        ahead = variant.stages - 1
        for step in cutlass.range(ahead, unroll=1):
            for copy in loads.start(step, step):
                copy()
            cute.arch.cp_async_commit_group()
        if warp == 0:
            vectors.copy(turn, origin, sources)

        mma = WarpMma.make(variant, tuple(bases), scales, warp)
        sums, stage, free = mma.zeros(), self.stages.at(Int32(0)), Int32(ahead)
        for step in cutlass.range(schedule.steps, unroll=1):
            cute.arch.cp_async_wait_group(ahead - 1)
            # Now all threads' copies for this step are in, and the last step's stage is free.
            cute.arch.sync_threads()
            copies = loads.start(step + ahead, free)
            mma.multiply(sums, scales.place(schedule, turn, step, stage), copies)
            cute.arch.cp_async_commit_group()
            stage, free = self.stages.after(stage), stage.slot

        total = mma.result(sums)
        if const_expr(variant.can_split(2)):
            if cute.arch.grid_dim()[1] > 1:
                part = self.partial_sums(workspace, total, cute.arch.block_idx()[1])
                part.store(total.load().reshape(part.shape))
        if cute.arch.grid_dim()[1] == 1:
            direct_store.store(out, total, vectors, turn, origin, mma.corner)

    @cute.kernel
    def add_splits(
        self, out: Output, sources: tuple[Source, Source], splits: Int32, band: Int32,
        workspace: Int64,
    ) -> None:  # fmt: skip
        """Each thread adds up the sums that the same thread of `gemm` held."""
        variant, warp, turn = self.variant, cute.arch.warp_idx(), Int32(0)
        base = ptx.allocate_bytes(SmemAllocator(), variant.vector_bytes)
        vectors = Vectors(variant, Slots(1), base)
        origin = self.schedule(sources, Int32(1), band).origin(turn)
        if warp == 0:
            vectors.copy(turn, origin, sources)
        mma = WarpMma.make(variant, None, None, warp)  # only for the layout of its sums
        total = mma.result(mma.zeros())
        for split in cutlass.range(splits, unroll=2):
            part = self.partial_sums(workspace, total, split).load()
            total.store(total.load() + part.reshape(total.shape))
        cute.arch.sync_threads()  # for the vectors
        direct_store.store(out, total, vectors, turn, origin, mma.corner)

    def schedule(self, sources: tuple[Source, Source], k: Int32, band: Int32) -> Schedule:
        size = sources[0].extent.rows, sources[1].extent.rows, k
        return Schedule.make(self.variant, size, band)

    def loaders(self, bases: Any, sources: Any, origin: Any, k: Int32) -> list[Loader]:
        return [
            Loader(tile, self.threads, bases[i], sources[i], origin[i], k)
            for i, tile in enumerate(self.tiles)
        ]

    def partial_sums(self, workspace: Int64, like: cute.Tensor, split: Int32) -> cute.Tensor:
        """This thread's part of the workspace: [split][tile][slab][four values][thread]."""
        values, slabs = like.shape
        tile = split * cute.arch.grid_dim()[0] + cute.arch.block_idx()[0]
        first = tile * (values * slabs * self.threads) + 4 * cute.arch.thread_idx()[0]
        pointer = ptx.global_values(workspace + Int64(4 * first), like.element_type, 4).iterator
        strides = (1, 4 * self.threads), values * self.threads
        return cute.make_tensor(
            pointer, cute.make_layout(((4, values // 4), slabs), stride=strides)
        )
