"""The Ampere and Ada GEMM. A CTA has one tile, and each of its warps both loads and multiplies.

The `cp.async` loads run `stages - 1` K tiles ahead of the MMAs, with one barrier for each K tile.
Where K is split, the parts add up their accumulators through a workspace, as under stream-K.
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
from cutegemm.common.device.dropout import apply_mask, load_mask
from cutegemm.common.device.epilogue import EpilogueParams, epilogue, zero_spare_rows
from cutegemm.common.device.gather import load_tokens
from cutegemm.common.device.launch import GemmKernel, GemmParams, GemmShape, GmemOperand
from cutegemm.common.device.layout import SmemTile
from cutegemm.common.device.mma_sync import WarpMma
from cutegemm.common.device.pipeline import CircularBuffer, Pipeline, PipelineState
from cutegemm.common.device.ptx import Int, div_mod
from cutegemm.common.device.scales import SCALE_THREADS, BlockScales
from cutegemm.common.device.scheduler import TileScheduler, WorkTile, low_rank_k_tiles
from cutegemm.common.device.store import make_store
from cutegemm.common.device.stream_k import StreamKReducer
from cutegemm.sm80.host import Sm80GemmSpec

Copy = Callable[[], None]


def entry(spec: Sm80GemmSpec) -> tuple[object, ...]:
    return Sm80GemmKernel(spec, warps=spec.acc_warps).compile_arguments()


class Sm80GemmKernel(GemmKernel):
    spec: Sm80GemmSpec

    def launch(self, params: GemmParams, shape: GemmShape, stream: CUstream) -> None:
        self.kernel(params).launch(
            grid=(shape.ctas, shape.split_k, 1),
            block=(32 * self.warps, 1, 1),
            min_blocks_per_mp=self.spec.config.ctas_per_sm,
            preferred_smem_carveout=100,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, params: GemmParams) -> None:
        spec, smem = self.spec, SmemAllocator()
        sizes = [spec.stages * SmemTile.of(spec, mode).bytes for mode in range(2)]
        a, b = (ptx.allocate_bytes(smem, size, 1024) for size in sizes)
        scale_base = ptx.allocate_bytes(smem, spec.scale_bytes)
        chunks = cast(Pipeline, CircularBuffer(spec.scale_stages))  # nothing here waits on it
        token_base = ptx.allocate_bytes(smem, spec.token_bytes)
        scales = BlockScales(spec, chunks, scale_base, token_base=token_base)
        epilogue_params = EpilogueParams.allocate(smem, spec)
        scheduler = TileScheduler.make(spec, params, smem)
        if const_expr(spec.grouped and not spec.masked_rows):
            zero_spare_rows(spec, scheduler)
        if not spec.grouped or scheduler.num_tiles > 0:  # only the GPU knows the groups' tiles
            self.compute_tile(
                params, scheduler.work_tile(Int32(0)), (a, b), scales, epilogue_params
            )

    @cute.jit
    def compute_tile(
        self, params: GemmParams, work: WorkTile, bases: tuple[Int32, Int32], scales: BlockScales,
        epilogue_params: EpilogueParams,
    ) -> None:  # fmt: skip
        spec, warp, start = self.spec, cute.arch.warp_idx(), PipelineState.start()
        producer = CpAsyncProducer(spec, params.of_group(spec, work.group), work, bases, scales)
        stages = CircularBuffer(spec.stages)
        if const_expr(spec.gathers):
            if cute.arch.thread_idx()[0] < SCALE_THREADS:
                load_tokens(scales, params, work)
            cute.arch.sync_threads()

        # Each K tile commits one group of copies, even past the end, so that they can be counted.
        ahead = spec.stages - 1
        for i in cutlass.range(ahead, unroll=1):
            for copy in producer.load(i, i):
                copy()
            cute.arch.cp_async_commit_group()
        if warp == 0:
            epilogue_params.load(start, work, params)

        mma = WarpMma.make(spec, bases, scales, warp)
        acc, stage, free_stage = mma.start(), start, Int32(ahead)
        for i in cutlass.range(work.k_tiles, unroll=1):
            if const_expr(spec.masked):
                if i == low_rank_k_tiles(spec, params):
                    apply_mask(acc, load_mask(acc, params, work, mma.corner))
            cute.arch.cp_async_wait_group(ahead - 1)
            # Every thread's copies for this K tile are now in, and the previous stage is free.
            cute.arch.sync_threads()
            copies = producer.load(i + ahead, free_stage)
            mma.multiply(acc, scales.k_tile(stage, producer.chunk_of(i), i), copies)
            cute.arch.cp_async_commit_group()
            stage, free_stage = stages.advance(stage), stage.index

        total, is_owner = mma.finish(acc), Boolean(True)
        cute.arch.sync_threads()  # the stages become the store buffers
        if const_expr(spec.can_split(2)):
            # The part that waits for the others is the one whose CTA starts last.
            part = work._replace(slot=cute.arch.block_idx()[0], split=work.splits - 1 - work.split)
            is_owner = StreamKReducer(params.extras.workspace, self.warps).reduce(total, part, warp)
        if is_owner:
            buffers = None if const_expr(spec.mma_a.gated) else ptx.smem_tensor(bases[0], Int32)
            store = make_store(spec, params.out, buffers, warp, None)
            epilogue(total, epilogue_params, start, store, work, mma.corner)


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
    scales: BlockScales  # it holds the tokens of a gathered operand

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
        gmem = self.gmem.data + Int64(along) * tile.itemsize
        gmem += 0 if tile.operand.gathered else self._line_offset(across)
        size = cutlass.max(cutlass.min(end[0] - along, count), 0) * tile.itemsize
        smem = self.base + stage * tile.bytes + tile.offset(line, 16 * vector)
        return smem, gmem, end[1] - across, size

    def _lines_down(self, smem: Int32, gmem: Int64, lines: Int) -> tuple[Int32, Int64]:
        smem += lines * self.tile.swizzle_bytes
        if self.tile.operand.gathered:
            line = div_mod(cute.arch.thread_idx()[0], self.tile.line_bytes // 16)[0] + lines
            lines = cutlass.max(ptx.smem_tensor(self.scales.token_address(line), Int32)[0], 0)
        return smem, gmem + self._line_offset(lines)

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
    bases: tuple[Int32, Int32]
    scales: BlockScales

    def load(self, i: Int32, stage: Int32) -> list[Copy]:
        """Starts the rare copies, and returns the usual ones for the caller to start."""
        exists, k_tile = i < self.work.k_tiles, self.work.k_begin + i
        (a, index), (b, _) = (self._loader(mode, k_tile) for mode in range(2))
        is_interior = a.is_interior(index) & b.is_interior(index)
        self._load_rare(a, b, i, index, stage, exists, is_interior)
        return [
            x for own in (a, b) for x in own.interior_copies(index, stage, exists & is_interior)
        ]

    def _loader(self, mode: int, k_tile: Int32) -> tuple[CpAsyncLoader, Int32]:
        """It loads the operand or its low-rank factor. The second result is the K tile there."""
        spec, params, gmem, k = self.spec, self.params, self.params.operands[mode], self.params.k
        if spec.low_rank:
            skipped, extras = low_rank_k_tiles(spec, params), params.extras
            factor = extras.low_rank_a if mode == spec.m_mode else extras.low_rank_b
            pitch = Int64(params.rank if spec.operands[mode].k_major else gmem.layout.rows)
            own, other = (
                (gmem.data, gmem.layout.pitch, k, k_tile - skipped),
                (factor, pitch, params.rank, k_tile),
            )
            data, pitch, k, k_tile = map(partial(cutlass.select_, k_tile >= skipped), own, other)
            gmem = gmem._replace(data=data, layout=gmem.layout._replace(pitch=pitch))
        tile, threads = SmemTile.of(spec, mode), 32 * spec.acc_warps
        place = gmem, params.extras.half_data, self.work.origin[mode], k
        return CpAsyncLoader(tile, threads, self.bases[mode], *place, self.scales), k_tile

    def chunk_of(self, i: Int32) -> PipelineState:
        return self.scales.pipeline.state_at(div_mod(i, self.spec.chunk_k_tiles)[0])

    @cute.jit
    def _load_rare(
        self, a: CpAsyncLoader, b: CpAsyncLoader, i: Int32, k_tile: Int32, stage: Int32,
        exists: Boolean, is_interior: Boolean,
    ) -> None:  # fmt: skip
        if exists & (not is_interior):
            a.copy_edge(k_tile, stage)
            b.copy_edge(k_tile, stage)
        if const_expr(self.spec.scale_bytes):
            loads_scales = cute.arch.thread_idx()[0] < SCALE_THREADS
            if exists & loads_scales & (i % self.spec.chunk_k_tiles == 0):
                # Addresses that were hoisted out of the main loop would take too many registers.
                origin = ptx.opaque(self.work.origin[0]), self.work.origin[1]
                self.scales.load_chunk(self.chunk_of(i), self.params, origin, k_tile)
