"""What the TMA kernels share: their launch, and the warps that fill shared memory."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int16, Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from cutegemm.dsl import loads, ptx, scale_loads, tma, vectors
from cutegemm.dsl.arguments import Sizes, Source, sources_of
from cutegemm.dsl.block_scales import BlockScales
from cutegemm.dsl.epilogue import store_tile
from cutegemm.dsl.loads import Boxes, Loader
from cutegemm.dsl.ring import Cursor, Ring
from cutegemm.dsl.schedule import Schedule
from cutegemm.dsl.spec import Spec
from cutegemm.dsl.split_k import Inbox
from cutegemm.dsl.vectors import Vectors


class TmaGemm:
    """The host side. A back end adds the kernel, `gemm`."""

    gemm: Any

    def __init__(self, spec: Spec, boxes: list[Boxes], warps: int, resident: int = 1) -> None:
        self.spec, self.boxes, self.warps, self.resident = spec, boxes, warps, resident

    def describe_output(self, out: cute.Tensor, pitch: Int64) -> Any:
        return tma.describe_store(out, pitch, store_tile(self.spec))

    @cute.jit
    def __call__(
        self, out: cute.Tensor, a: Int64, b: Int64, scale_a: Any, scale_b: Any,
        global_a: Int64, global_b: Int64, bias: Int64, sizes: Sizes, stream: CUstream,
    ) -> None:  # fmt: skip
        sources = sources_of(self.spec, sizes, a, b, scale_a, scale_b, global_a, global_b, bias)
        left = self.boxes[0].describe(sources[0], sizes.k)
        right = self.boxes[1].describe(sources[1], sizes.k)
        output = self.describe_output(out, sizes.out_pitch)
        self.launch(self.gemm(*left, *right, output, sources, sizes.k, sizes.band), sizes, stream)

    def launch(self, kernel: Any, sizes: Sizes, stream: CUstream) -> None:
        kernel.launch(
            grid=(sizes.ctas, sizes.split_k, 1),
            cluster=(self.spec.ctas, sizes.split_k, 1),
            block=(32 * self.warps, 1, 1),
            min_blocks_per_mp=self.resident,
            preferred_smem_carveout=100,
            use_pdl=True,
            stream=stream,
        )

    def allocate_stages(self, smem: SmemAllocator) -> list[cute.Tensor]:
        """Each operand's stages, as (rows, depth, stage)."""
        return [
            tma.allocate_tiles(
                smem, ptx.DTYPES[tile.side.dtype], (tile.rows, tile.depth), self.spec.stages,
                tile.side.k_major,
            )
            for tile in (boxes.tile for boxes in self.boxes)
        ]  # fmt: skip


@dataclass(frozen=True)
class Feed:
    """A CTA's inputs and the rings that they arrive in.

    Each role reads global memory only after `griddepcontrol_wait`: until then the kernel
    before this one may still be writing it. Stores follow from those reads.
    """

    spec: Spec
    schedule: Schedule
    sources: tuple[Source, Source]
    k: Int32
    bases: tuple[Int32, Int32]  # the shared addresses of each operand's stages
    stages: Ring
    scales: BlockScales
    vectors: Vectors
    inbox: Inbox

    @classmethod
    def allocate(
        cls, smem: SmemAllocator, spec: Spec, tiles: list[cute.Tensor],
        sources: tuple[Source, Source], k: Int32, band: Int32, scales: Any = BlockScales,
    ) -> Any:  # fmt: skip
        """Call this after the buffers that are aligned to 1 KiB."""
        size = sources[0].extent.rows, sources[1].extent.rows, k
        bases = tiles[0].iterator.toint(), tiles[1].iterator.toint()
        scale_base = ptx.allocate_bytes(smem, spec.scale_bytes, 128)
        vector_base = ptx.allocate_bytes(smem, spec.vector_bytes)
        return cls(
            spec, Schedule.make(spec, size, band), sources, k, bases,
            Ring.allocate(smem, spec.stages),
            scales(spec, Ring.allocate(smem, spec.scale_slots), scale_base),
            Vectors(spec, Ring.allocate(smem, spec.vector_slots), vector_base),
            Inbox.allocate(smem, spec, bases[0]),
        )  # fmt: skip

    def initialise(self, stage_writers: int, stage_readers: int, scale_readers: int) -> None:
        """One thread calls this, and then `mbarrier_init_fence`."""
        self.stages.initialise(stage_writers, stage_readers)
        if self.spec.scale_bytes:
            self.scales.ring.initialise(scale_loads.WRITERS, scale_readers)
        if self.spec.vector_bytes:
            self.vectors.ring.initialise(vectors.WRITERS, self.spec.tile_warps)
        self.inbox.initialise()

    def loaders(self, boxes: list[Boxes], maps: list[Int64]) -> list[Loader]:
        """CTAs in a row of the cluster share the left tile; those in a column, the right."""
        (rows, columns), (row, column) = self.schedule.group, self.schedule.place
        first = cute.arch.block_idx_in_cluster() & -self.spec.ctas
        same_row = Int16((2 ** (rows * columns) - 1) // (2**rows - 1) << (first + row))
        same_column = Int16((2**rows - 1) << (first + column * rows))
        sharing = (column, same_row), (row, same_column)
        return [self.loader(i, boxes[i], maps, *sharing[i]) for i in range(2)]

    def loader(self, side: int, boxes: Boxes, maps: list[Int64], *sharing: Any) -> Any:
        pair, rows = (maps[2 * side], maps[2 * side + 1]), self.sources[side].extent.rows
        policy = loads.policy_of(self.schedule, self.spec.config.swap, side)
        return Loader(boxes, pair, rows, self.bases[side], policy, *sharing)

    def corner(self, turn: Int32) -> tuple[Int32, Int32]:
        """The first row that this CTA loads of each operand."""
        return self.schedule.origin(turn)

    def expect(self, stage: Cursor, size: Int32) -> Int32:
        """Announce a stage's bytes, and give the barrier that is to count them."""
        cute.arch.mbarrier_arrive_and_expect_tx(self.stages.full(stage), size)
        return self.stages.full(stage).toint()

    @cute.jit
    def load_tiles(self, left: Loader, right: Loader) -> None:
        """The role of one thread."""
        schedule, stages = self.schedule, self.stages
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        stage = stages.at(Int32(0))
        for turn in cutlass.range(schedule.turns, unroll=1):
            top, start = self.corner(turn)
            shares = left.share(top), right.share(start)
            size = shares[0].stage_bytes + shares[1].stage_bytes
            for step in cutlass.range(schedule.steps, unroll=1):
                stages.wait_empty(stage)
                barrier = self.expect(stage, size)
                left.load(shares[0], schedule.first_step + step, stage.slot, barrier)
                right.load(shares[1], schedule.first_step + step, stage.slot, barrier)
                stage = stages.after(stage)
        if const_expr(self.spec.ctas > 1):
            stages.drain(stage)

    def load_vectors(self) -> None:
        """The role of one warp."""
        if self.spec.vector_bytes:
            cute.arch.griddepcontrol_wait()
            self.vectors.load(self.schedule, self.sources)

    def load_scales(self, loader: Any = scale_loads.ScaleLoader) -> None:
        """The role of two warps, the first of them even."""
        if self.spec.scale_bytes:
            cute.arch.griddepcontrol_wait()
            loader(self.scales, self.sources, self.k).load(self.schedule)
