"""The Hopper GEMM: a persistent kernel in which each warp has one role.

    warp 0       load_tiles     TMA loads of both operands into a ring of stages
    warp 1       Vectors.load   row scales and bias, for the epilogue
    warps 2, 3   BlockScales.load
    the rest     compute_tiles  wgmma, then the epilogue

With `swap`, `b` is the MMA's left operand and the tile is stored transposed. M then
runs along wgmma's narrow side, and a quantised weight can be fed from registers.
"""

from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int16, Int32, Int64, Uint8, const_expr, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from cutegemm.dispatch.problem import PYTHON_FLOAT
from cutegemm.dsl import block_scales, loads, split_k, tma, vectors
from cutegemm.dsl.arguments import Extent, Source
from cutegemm.dsl.epilogue import SLAB_ROWS, Epilogue
from cutegemm.dsl.loads import Loader, TensorMap
from cutegemm.dsl.ptx import DTYPES
from cutegemm.dsl.ring import Ring
from cutegemm.dsl.schedule import Schedule
from cutegemm.sm90.config import PRODUCER_REGISTERS, Variant
from cutegemm.sm90.mainloop import Mainloop
from cutegemm.sm90.wgmma import Wgmma, sum_dtype

CONSUMER_BARRIER = 1  # named barriers 1 and 2; 0 belongs to sync_threads


class Sizes(NamedTuple):
    """The run-time arguments that stay the same between calls of one shape."""

    a: Extent
    b: Extent
    k: Int32
    out_pitch: Int64
    ctas: Int32
    split_k: Int32
    band: Int32


def entry(variant: Variant) -> tuple[Any, ...]:
    """The function to compile, and arguments of the types that it will be called with."""
    shape, strides = (cute.sym_int(), cute.sym_int()), (cute.sym_int64(), cute.sym_int64())
    out = cute.runtime.make_fake_tensor(DTYPES[variant.out_dtype], shape, strides)
    sides = [variant.left, variant.right][:: -1 if variant.config.swap else 1]
    scales = [Float32(0) if side.row_scale == PYTHON_FLOAT else Int64(0) for side in sides]
    address = Int64(0)
    extent = Extent(Int32(0), Int64(0), Int64(0), Int64(0), Int64(0))
    sizes = Sizes(extent, extent, Int32(0), Int64(0), Int32(0), Int32(0), Int32(0))
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    return Gemm(variant), out, address, address, *scales, address, address, address, sizes, stream


class Gemm:
    def __init__(self, variant: Variant) -> None:
        self.variant, self.config = variant, variant.config
        self.sides = variant.left, variant.right
        # CTAs in a row of the cluster share the left tile; those in a column, the right.
        sharers = self.config.cluster[::-1]
        self.boxes = [
            loads.Boxes(side, variant.tile[i], self.config.depth // side.packing, sharers[i])
            for i, side in enumerate(self.sides)
        ]
        width = variant.store_shape[1]
        self.store_tile = (width, SLAB_ROWS) if self.config.swap else (SLAB_ROWS, width)

    @cute.jit
    def __call__(
        self, out: cute.Tensor, a: Int64, b: Int64, scale_a: Any, scale_b: Any,
        global_a: Int64, global_b: Int64, bias: Int64, sizes: Sizes, stream: CUstream,
    ) -> None:  # fmt: skip
        order = -1 if const_expr(self.config.swap) else 1
        both = Source(sizes.a, scale_a, global_a, bias), Source(sizes.b, scale_b, global_b, bias)
        sources, addresses = both[::order], (a, b)[::order]
        left = self.boxes[0].describe(addresses[0], sources[0].extent, sizes.k)
        right = self.boxes[1].describe(addresses[1], sources[1].extent, sizes.k)
        store = tma.describe_store(out, sizes.out_pitch, self.store_tile)
        self.gemm(*left, *right, store, sources, sizes.k, sizes.band).launch(
            grid=(sizes.ctas, sizes.split_k, 1),
            cluster=(self.variant.ctas, sizes.split_k, 1),
            block=(128 * (self.config.consumers + 1), 1, 1),
            min_blocks_per_mp=self.config.resident,
            preferred_smem_carveout=100,
            use_pdl=True,
            stream=stream,
        )

    def allocate_operand(self, smem: SmemAllocator, index: int) -> cute.Tensor:
        side, tile = self.sides[index], (self.boxes[index].rows, self.boxes[index].depth)
        return tma.allocate_tiles(smem, DTYPES[side.dtype], tile, self.variant.stages, side.k_major)

    @cute.kernel
    def gemm(
        self, left: TensorMap, left_edge: TensorMap, right: TensorMap, right_edge: TensorMap,
        store: cpasync.TmaInfo, sources: tuple[Source, Source], k: Int32, band: Int32,
    ) -> None:  # fmt: skip
        variant, config = self.variant, self.config
        warp = cute.arch.warp_idx()
        size = sources[0].extent.rows, sources[1].extent.rows, k
        schedule = Schedule.make(size, variant.tile, config.cluster, band)

        smem = SmemAllocator()
        left_tiles, right_tiles = self.allocate_operand(smem, 0), self.allocate_operand(smem, 1)
        buffers, width = variant.store_shape
        count = 4 * config.consumers * buffers
        out_tiles = tma.allocate_tiles(smem, DTYPES[variant.out_dtype], self.store_tile, count)
        stages = Ring.allocate(smem, variant.stages)
        scales = block_scales.BlockScales(
            Ring.allocate(smem, variant.scale_slots), _allocate(smem, variant.scale_bytes),
            self.sides, variant.tile, variant.word_k, variant.packed_scales,
        )  # fmt: skip
        factors = vectors.Vectors(
            Ring.allocate(smem, variant.vector_slots), _allocate(smem, variant.vector_bytes),
            self.sides, variant.tile[:2],
        )  # fmt: skip
        arrivals = smem.allocate_array(Int64, variant.tile_warps)
        inbox = split_k.Inbox(left_tiles.iterator.toint(), arrivals, variant.ctas)

        maps = [loads.address_of(map) for map in (left, left_edge, right, right_edge)]
        if warp == 0:
            for address in maps:
                loads.prefetch_map(address)
            cpasync.prefetch_descriptor(store.atom)
        if warp == 1:
            with cute.arch.elect_one():
                self.initialise_barriers(stages, scales.ring, factors.ring, inbox)
        cute.arch.sync_threads()
        if const_expr(variant.ctas > 1):  # peers signal these barriers too
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()

        # Global memory is read only after `griddepcontrol_wait`: until then the kernel
        # before this one may still be writing it. Stores follow from those reads.
        if warp < 4:
            if const_expr(config.consumers > 1):
                cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp == 0:
                loaders = self.loaders(schedule, maps, size, (left_tiles, right_tiles))
                with cute.arch.elect_one():
                    self.load_tiles(schedule, stages, loaders[0], loaders[1])
            elif warp == 1:
                if const_expr(variant.vector_bytes):
                    cute.arch.griddepcontrol_wait()
                    factors.load(schedule, sources)
            elif const_expr(variant.scale_bytes):
                cute.arch.griddepcontrol_wait()
                scales.load(schedule, sources, k)
        else:
            if const_expr(config.consumers > 1):
                cute.arch.setmaxregister_increase(variant.consumer_registers)
            block = Int32(0) if const_expr(config.pingpong) else ((warp >> 2) - 1) * variant.slabs
            top = 64 * block + SLAB_ROWS * (warp & 3)
            wgmma = Wgmma(variant, left_tiles, right_tiles, scales, block, top)
            mainloop = Mainloop(variant, schedule, stages, scales, wgmma)
            epilogue = Epilogue(
                tma.Stores.make(store, out_tiles), out_tiles.iterator.toint(), buffers, width,
                variant.out_dtype, config.swap, variant.activation, factors,
            )  # fmt: skip
            self.compute_tiles(mainloop, epilogue, inbox, warp - 4, size[0])

    def initialise_barriers(self, stages: Ring, scales: Ring, factors: Ring, inbox: Any) -> None:
        variant, readers = self.variant, self.variant.tile_warps
        stages.initialise(1, readers * variant.ctas)
        if variant.scale_bytes:
            scales.initialise(block_scales.WRITERS, readers)
        if variant.vector_bytes:
            factors.initialise(vectors.WRITERS, readers)
        for warp in range(readers if variant.can_split(2) else 0):
            cute.arch.mbarrier_init(inbox.barriers + warp, 1)
        cute.arch.mbarrier_init_fence()

    def loaders(self, schedule: Schedule, maps: Any, size: Any, shared: Any) -> list[Loader]:
        (rows, columns), (row, column) = schedule.group, schedule.place
        first = cute.arch.block_idx_in_cluster() & -self.variant.ctas
        same_row = Int16((2 ** (rows * columns) - 1) // (2**rows - 1) << (first + row))
        same_column = Int16((2**rows - 1) << (first + column * rows))
        # A weight that is read only once should not push anything else out of L2.
        once = schedule.blocks[self.config.swap] == 1
        normal = Int64(loads.EVICT_NORMAL)
        policies = normal, cutlass.select_(once, Int64(loads.EVICT_FIRST), normal)
        return [
            Loader(
                self.boxes[i], maps[2 * i : 2 * i + 2], size[i], shared[i].iterator.toint(),
                place, mask, policies[i ^ self.config.swap],
            )
            for i, (place, mask) in enumerate([(column, same_row), (row, same_column)])
        ]  # fmt: skip

    @cute.jit
    def load_tiles(self, schedule: Schedule, stages: Ring, left: Loader, right: Loader) -> None:
        if const_expr(self.config.swap and self.config.resident > 1):
            # This CTA may start beside the last kernel's. Warming L2 is safe before the
            # wait, as L2 sees every write.
            weight = left.share(schedule.origin(Int32(0))[0])
            for step in cutlass.range(cutlass.min(schedule.steps, stages.slots), unroll=1):
                left.prefetch(weight, schedule.first_step + step)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        stage = stages.at(Int32(0))
        for turn in cutlass.range(schedule.turns, unroll=1):
            top, start = schedule.origin(turn)
            shares = left.share(top), right.share(start)
            size = shares[0].stage_bytes + shares[1].stage_bytes
            for step in cutlass.range(schedule.steps, unroll=1):
                stages.wait_empty(stage)
                cute.arch.mbarrier_arrive_and_expect_tx(stages.full(stage), size)
                left.load(shares[0], schedule.first_step + step, stage.slot, stages.full(stage))
                right.load(shares[1], schedule.first_step + step, stage.slot, stages.full(stage))
                stage = stages.after(stage)

        if const_expr(self.variant.ctas > 1):
            # Stay until every peer has signalled this CTA's barriers for the last time.
            for _ in cutlass.range(stages.slots, unroll=1):
                stages.wait_empty(stage)
                stage = stages.after(stage)

    @cute.jit
    def compute_tiles(
        self, mainloop: Mainloop, epilogue: Epilogue, inbox: Any, warp: Int32, rows: Int32
    ) -> None:
        variant, schedule, pingpong = self.variant, mainloop.schedule, self.config.pingpong
        consumer, splits = warp >> 2, cute.arch.grid_dim()[1]
        first, stride = (consumer, 2) if const_expr(pingpong) else (0, 1)
        for turn in cutlass.range(first, schedule.turns, stride, unroll=1):
            tile = schedule.index(turn)
            sums = cute.make_rmem_tensor((variant.tile[1] // 2, variant.slabs), sum_dtype(variant))
            if const_expr(pingpong):
                # The consumers take turns on the tensor cores, each hiding the other's epilogue.
                mine, other = CONSUMER_BARRIER + consumer, CONSUMER_BARRIER + 1 - consumer
                if turn > 0:
                    cute.arch.barrier(barrier_id=mine, number_of_threads=256)
                mainloop.multiply(sums, turn, schedule.steps)
                if turn + 1 < schedule.turns:
                    cute.arch.barrier_arrive(barrier_id=other, number_of_threads=256)
                mainloop.finish(sums, turn, schedule.steps)
            else:
                # Rows past M would only burn power, which is what limits the clock. They take
                # no steps: with a branch around the loop, ptxas would wait for every wgmma.
                top = tile[0] * variant.tile[0] + 64 * mainloop.wgmma.first_block
                steps = cutlass.select_((top < rows) | self.config.swap, schedule.steps, Int32(0))
                mainloop.multiply(sums, turn, steps)
                mainloop.finish(sums, turn, steps)
                if const_expr(not self.config.swap):
                    if steps == 0:
                        mainloop.pass_over(turn)

            owner = cutlass.Boolean(True)
            if const_expr(variant.can_split(2)):
                if splits > 1:
                    owner = inbox.reduce(sums, warp)

            vectors = epilogue.vectors.ring
            if const_expr(variant.vector_bytes):
                vectors.wait_full(vectors.at(turn))
            if owner:
                epilogue.store(sums, warp, turn, mainloop.wgmma.top, tile)
            if const_expr(variant.vector_bytes):
                vectors.release(vectors.at(turn))

        cute.arch.cp_async_bulk_wait_group(0, read=True)  # shared memory must outlive TMA's reads


def _allocate(smem: SmemAllocator, size: int) -> Int32:
    return smem.allocate_array(Uint8, max(size, 16), byte_alignment=16).toint()
