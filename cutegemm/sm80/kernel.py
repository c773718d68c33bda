"""The Ampere and Ada GEMM. A CTA has one tile, and each of its warps both loads and multiplies.

The `cp.async` loads run `stages - 1` K tiles ahead of the MMAs, with one barrier for each K tile.
Where K is split, each part leaves its accumulators in a workspace, and a second kernel adds them
in a fixed order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.epilogue import EpilogueParams, epilogue
from cutegemm.common.device.launch import GemmKernel, GemmParams, GemmShape, GmemOperand
from cutegemm.common.device.layout import SmemTile
from cutegemm.common.device.mma_sync import WarpMma, finish_acc, warp_corner, zero_acc
from cutegemm.common.device.pipeline import CircularBuffer, Pipeline, PipelineState
from cutegemm.common.device.ptx import Int, div_mod
from cutegemm.common.device.scales import SCALE_THREADS, BlockScales
from cutegemm.common.device.scheduler import TileScheduler, WorkTile
from cutegemm.common.device.store import DirectStore
from cutegemm.sm80.host import Sm80GemmSpec

Copy = Callable[[], None]


def entry(spec: Sm80GemmSpec) -> tuple[object, ...]:
    return Sm80GemmKernel(spec, warps=spec.acc_warps).compile_arguments()


class Sm80GemmKernel(GemmKernel):
    spec: Sm80GemmSpec

    @cute.jit
    def launch(self, params: GemmParams, shape: GemmShape, stream: CUstream) -> None:
        block = 32 * self.warps, 1, 1
        self.kernel(params).launch(
            grid=(shape.ctas, shape.split_k, 1),
            block=block,
            min_blocks_per_mp=self.spec.config.ctas_per_sm,
            preferred_smem_carveout=100,
            stream=stream,
        )
        if const_expr(self.spec.can_split(2)):
            if shape.split_k > 1:
                self.reduce_splits(params, shape.split_k).launch(
                    grid=(shape.ctas, 1, 1), block=block, stream=stream
                )

    @cute.kernel
    def kernel(self, params: GemmParams) -> None:
        spec, smem, warp = self.spec, SmemAllocator(), cute.arch.warp_idx()
        work = TileScheduler.make(spec, params, smem).work_tile(Int32(0))
        start = PipelineState.start()
        own = params.of_group(spec, work.group)
        a, b = self.allocate_loaders(smem, own, work)
        scale_base = ptx.allocate_bytes(smem, spec.scale_bytes)
        chunks = cast(Pipeline, CircularBuffer(spec.scale_stages))  # nothing here waits on it
        scales = BlockScales(spec, chunks, scale_base)
        epilogue_params = EpilogueParams.allocate(smem, spec)
        producer = CpAsyncProducer(spec, own, work, a, b, scales)
        stages = CircularBuffer(spec.stages)

        # Each K tile commits one group of copies, even past the end, so that they can be counted.
        ahead = spec.stages - 1
        for i in cutlass.range(ahead, unroll=1):
            for copy in producer.load(i, i):
                copy()
            cute.arch.cp_async_commit_group()
        if warp == 0:
            epilogue_params.load(start, work, params)

        mma = WarpMma(spec, (a.base, b.base), scales, warp_corner(spec, warp))
        acc, stage, free_stage = zero_acc(spec), start, Int32(ahead)
        for i in cutlass.range(work.k_tiles, unroll=1):
            cute.arch.cp_async_wait_group(ahead - 1)
            # Every thread's copies for this K tile are now in, and the previous stage is free.
            cute.arch.sync_threads()
            copies = producer.load(i + ahead, free_stage)
            mma.multiply(acc, scales.k_tile(stage, producer.chunk_of(i), i), copies)
            cute.arch.cp_async_commit_group()
            stage, free_stage = stages.advance(stage), stage.index

        total = finish_acc(spec, acc)
        if const_expr(spec.can_split(2)):
            if work.splits > 1:
                part = self.workspace_part(params, total, work.split)
                part.store(total.load().reshape(part.shape))
        if work.splits == 1:
            epilogue(total, epilogue_params, start, DirectStore(spec, params.out), work, mma.corner)

    @cute.kernel
    def reduce_splits(self, params: GemmParams, splits: Int32) -> None:
        """Each thread adds up the accumulators that the same thread of `kernel` held."""
        spec, smem, warp = self.spec, SmemAllocator(), cute.arch.warp_idx()
        epilogue_params = EpilogueParams.allocate(smem, spec)
        work = TileScheduler.make(spec, params, smem).work_tile(Int32(0))
        start = PipelineState.start()
        if warp == 0:
            epilogue_params.load(start, work, params)
        corner, total = warp_corner(spec, warp), finish_acc(spec, zero_acc(spec))
        for split in cutlass.range(splits, unroll=2):
            part = self.workspace_part(params, total, split).load()
            total.store(total.load() + part.reshape(total.shape))
        cute.arch.sync_threads()  # for the epilogue's parameters
        epilogue(total, epilogue_params, start, DirectStore(spec, params.out), work, corner)

    def allocate_loaders(
        self, smem: SmemAllocator, params: GemmParams, work: WorkTile
    ) -> list["CpAsyncLoader"]:
        loaders = []
        for mode, gmem in enumerate(params.operands):
            tile = SmemTile.of(self.spec, mode)
            base = ptx.allocate_bytes(smem, self.spec.stages * tile.bytes, 1024)
            place = gmem, params.extras.half_data, work.origin[mode], params.k
            loaders.append(CpAsyncLoader(tile, 32 * self.warps, base, *place))
        return loaders

    def workspace_part(self, params: GemmParams, acc: cute.Tensor, split: Int32) -> cute.Tensor:
        """This thread's part of the workspace, which is [split][tile][fragment][vector][thread]."""
        (count, fragments), threads = acc.shape, 32 * self.warps
        tile = split * cute.arch.grid_dim()[0] + cute.arch.block_idx()[0]
        first = tile * (count * fragments * threads) + 4 * cute.arch.thread_idx()[0]
        pointer = ptx.gmem_tensor(
            params.extras.workspace + Int64(4 * first), acc.element_type, 4
        ).iterator
        strides = (1, 4 * threads), count * threads
        return cute.make_tensor(
            pointer, cute.make_layout(((4, count // 4), fragments), stride=strides)
        )


@dataclass(frozen=True)
class CpAsyncLoader:
    """Loads one operand. A thread copies the same 16 bytes of one line in every `line_stride`.

    Rows past the edge may keep stale bytes, which reach only outputs that are never stored.
    """

    tile: SmemTile
    threads: int
    base: Int32  # the shared address of the stages
    gmem: GmemOperand
    half_offset: Int64  # in bytes, from one half of a gated weight to the other
    first_row: Int32
    k: Int32

    @property
    def line_stride(self) -> int:
        stride = 16 * self.threads // self.tile.line_bytes
        assert stride % 8 == 0  # so that the swizzle is the same for all of a thread's lines
        assert self.tile.lines % stride == 0
        return stride

    def is_interior(self, k_tile: Int32) -> Boolean:
        """Whether each 16 bytes of the K tile are either wholly needed or not needed at all."""
        tile, rows = self.tile, self.gmem.layout.rows
        inside_k = (k_tile + 1) * tile.k_elements <= self.k // tile.operand.packing
        if tile.operand.k_major:
            return inside_k
        return inside_k & ((self.first_row + tile.rows <= rows) | (rows & 7 == 0))

    def interior_copies(self, k_tile: Int32, stage: Int32, predicate: Boolean) -> list[Copy]:
        """The copies of an interior K tile, which take few instructions."""
        smem, gmem, lines, size = self._first_copy(k_tile, stage)
        if not self.tile.operand.k_major:
            predicate &= size > 0
        lines = cutlass.select_(predicate, lines, Int32(0))
        return [
            partial(ptx.cp_async, *self._lines_down(smem, gmem, down), 16, None, down < lines)
            for down in range(0, self.tile.lines, self.line_stride)
        ]

    @cute.jit
    def copy_edge(self, k_tile: Int32, stage: Int32) -> None:
        """Copies any K tile. What is past an edge becomes zero."""
        smem, gmem, lines, size = self._first_copy(k_tile, stage)
        for down in cutlass.range(0, self.tile.lines, self.line_stride, unroll=1):
            valid = cutlass.select_(down < lines, size, Int32(0))
            ptx.cp_async(*self._lines_down(smem, gmem, down), 16, valid)

    def _first_copy(self, k_tile: Int32, stage: Int32) -> tuple[Int32, Int64, Int32, Int32]:
        """This thread's first copy: its two addresses, the lines left, and its valid bytes."""
        tile, layout, count = self.tile, self.gmem.layout, 16 // self.tile.itemsize
        line, vector = div_mod(cute.arch.thread_idx()[0], tile.line_bytes // 16)
        order = 1 if tile.operand.k_major else -1  # along the lines, then across them
        start = (k_tile * tile.k_elements, self.first_row)[::order]
        end = (self.k // tile.operand.packing, layout.rows)[::order]
        along, across = start[0] + vector * count, start[1] + line
        gmem = self.gmem.data + self._line_offset(across) + Int64(along) * tile.itemsize
        size = cutlass.max(cutlass.min(end[0] - along, count), 0) * tile.itemsize
        smem = self.base + stage * tile.bytes + tile.offset(line, 16 * vector)
        return smem, gmem, end[1] - across, size

    def _lines_down(self, smem: Int32, gmem: Int64, lines: Int) -> tuple[Int32, Int64]:
        return smem + lines * self.tile.swizzle_bytes, gmem + self._line_offset(lines)

    def _line_offset(self, line: Int) -> Int64:
        """A gated weight's lines come from each half in turn, 8 at a time."""
        pitch = self.gmem.layout.pitch * self.tile.itemsize
        if not self.tile.operand.gated:
            return Int64(line) * pitch
        return (
            Int64((line >> 4) * 8 + (line & 7)) * pitch + Int64((line >> 3) & 1) * self.half_offset
        )


@dataclass(frozen=True)
class CpAsyncProducer:
    """Loads the operands and the block scales of K tile `i`, counted from the work tile's first."""

    spec: Sm80GemmSpec
    params: GemmParams
    work: WorkTile
    a: CpAsyncLoader
    b: CpAsyncLoader
    scales: BlockScales

    def load(self, i: Int32, stage: Int32) -> list[Copy]:
        """Starts the rare copies, and returns the usual ones for the caller to start."""
        exists, k_tile = i < self.work.k_tiles, self.work.k_begin + i
        is_interior = self.a.is_interior(k_tile) & self.b.is_interior(k_tile)
        self._load_rare(i, stage, exists, is_interior)
        copies = [x.interior_copies(k_tile, stage, exists & is_interior) for x in (self.a, self.b)]
        return copies[0] + copies[1]

    def chunk_of(self, i: Int32) -> PipelineState:
        return self.scales.pipeline.state_at(div_mod(i, self.spec.chunk_k_tiles)[0])

    @cute.jit
    def _load_rare(self, i: Int32, stage: Int32, exists: Boolean, is_interior: Boolean) -> None:
        k_tile = self.work.k_begin + i
        if exists & (not is_interior):
            self.a.copy_edge(k_tile, stage)
            self.b.copy_edge(k_tile, stage)
        if const_expr(self.spec.scale_bytes):
            loads_scales = cute.arch.thread_idx()[0] < SCALE_THREADS
            if exists & loads_scales & (i % self.spec.chunk_k_tiles == 0):
                self.scales.load_chunk(self.chunk_of(i), self.params, self.work.origin, k_tile)
