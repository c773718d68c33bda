"""The producer warps of a TMA GEMM, and the shared memory that they fill.

A TMA box that reaches past the last row takes twice as long, which is enough to stall a GEMM. So
the last rows have a tensor map of their own, with a box of just their height. The rest of that
tile keeps stale bytes, which reach only outputs that are never stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, cast

import cutlass
from cutlass import Int16, Int32, Int64, Numeric, const_expr, cute
from cutlass.cute.arch import inline_ptx
from cutlass.experimental.cuda import tensor_map
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.epilogue import PipelinedEpilogueParams
from cutegemm.common.device.gather import gather_rows, load_tokens, read_tokens
from cutegemm.common.device.launch import GemmParams
from cutegemm.common.device.layout import SmemTile, allocate_tiles
from cutegemm.common.device.pipeline import Pipeline, PipelineState
from cutegemm.common.device.ptx import Bool, Int, div_mod
from cutegemm.common.device.scales import SCALE_THREADS, BlockScales
from cutegemm.common.device.scheduler import TileScheduler, WorkTile, low_rank_k_tiles
from cutegemm.common.device.split_k import SplitKReducer
from cutegemm.common.device.stage_scales import StageScales
from cutegemm.common.device.store import allocate_store_buffers
from cutegemm.common.device.stream_k import StreamKReducer
from cutegemm.common.host.spec import ATOM_ROWS, GemmSpec
from cutegemm.formats.numeric import itemsize

TensorMap: TypeAlias = cutlass.GridConstant[tensor_map.TensorMap]

# L2 policies, as `createpolicy` encodes them.
EVICT_NORMAL = 0x1000000000000000
EVICT_FIRST = 0x12F0000000000000
# By size. TMA only moves the narrow ones, but rounds FP32 to TF32, which the MMA would truncate.
TMA_DTYPES = {1: cutlass.Int8, 2: cutlass.BFloat16, 4: cutlass.TFloat32}


@dataclass(frozen=True)
class TmaBox:
    """Each of the `multicast` CTAs that share a tile fetches one box of each of its strips."""

    tile: SmemTile
    multicast: int = 1
    own_lines: Int32 | None = None  # if a tile has fewer than its stage, as decided at run time

    def fitted(self, spec: GemmSpec, params: GemmParams, mode: int) -> "TmaBox":
        """A box may then start between two repeats of the swizzle, which goes by the address."""
        return replace(self, own_lines=params.tile_n) if mode and spec.config.widths else self

    @property
    def lines(self) -> Int:
        return self.tile.lines if self.own_lines is None else self.own_lines

    @property
    def width(self) -> int:
        return self.tile.swizzle_bytes // self.tile.itemsize

    @property
    def height(self) -> Int:
        return self.lines >> (self.multicast.bit_length() - 1)

    def tensor_map(
        self, address: Int64, sizes: Sequence[Int], strides: Sequence[Int64], box: Sequence[Int]
    ) -> TensorMap:
        """Runs on the host. The contiguous dimension comes first, and has no stride or box."""
        size = self.tile.itemsize
        return tensor_map.create_tensor_map_tiled(
            address,
            TMA_DTYPES[size],
            list(sizes),
            [stride // (16 // size) for stride in strides],
            [self.width, *box, *[1] * (len(sizes) - 1 - len(box))],
            swizzle=tensor_map.TensorMapSwizzle.from_name(f"s{self.tile.swizzle_bytes}b"),
            l2_promotion=tensor_map.TensorMapL2Promotion.l2_128b,
        )

    def operand_maps(self, spec: GemmSpec, params: GemmParams, mode: int) -> list[TensorMap]:
        """Runs on the host. An operand's maps for whole boxes and for its last rows, in turn."""
        (layout, data, *_), operand = params.operands[mode], self.tile.operand
        rows, is_b = layout.rows, mode != spec.m_mode

        def describe(address: Int64, k: Int32, pitch: Int64, height: Int) -> TensorMap:
            sizes = [rows, k // operand.packing][:: -1 if operand.k_major else 1]
            strides, box = [pitch], [height]
            if operand.gated:
                sizes, box = [sizes[0], 8, 2, rows // 16], [8, 2, height // 16]
                strides = [pitch, params.extras.half_data // self.tile.itemsize, 8 * pitch]
            if (spec.batched and not spec.ragged_k) or (spec.grouped and is_b):
                sizes, strides = [*sizes, layout.matrices], [*strides, layout.group_stride]
            return self.tensor_map(address, sizes, strides, box)

        if operand.input_dtype or operand.gathered:
            return []
        last = div_mod(rows - 1, self.height)[1] + 1 if operand.k_major else self.height
        # A group can start on any row, so there every box is whole.
        heights = [self.height] if spec.grouped else [self.height, last]
        maps = [describe(data, params.k, layout.pitch, height) for height in heights]
        if spec.low_rank:  # its factor has the operand's orientation, so both fill a stage alike
            factor = params.extras.low_rank_b if is_b else params.extras.low_rank_a
            pitch = Int64(params.rank if operand.k_major else rows)
            maps += [describe(factor, params.rank, pitch, height) for height in heights]
        return maps


class TileLoad(NamedTuple):
    """This CTA's part in loading one operand of one output tile."""

    map: Int64
    row: Int32
    in_bounds: Bool  # false if all of this CTA's rows are past the edge
    stage_bytes: Int32  # from all the CTAs that share the tile
    outer: tuple[Int32, ...] = ()  # the coordinates in the map's further dimensions
    first_k: Int = 0


@dataclass(frozen=True)
class TmaLoader:
    """Issues the TMA loads of one operand. One thread calls it."""

    box: TmaBox
    base: Int32  # the shared address of the stages
    policy: Int64
    multicast_index: Int = 0  # of this CTA among those that share the tile
    multicast_mask: Int16 | int = 0  # their ranks in the cluster
    cta_pair: bool = False  # the barrier may be in the other CTA of a Blackwell pair

    def plan(
        self, maps: Sequence[Int64], first_row: Int32, rows: Int32, outer: tuple[Int32, ...] = ()
    ) -> TileLoad:
        """`maps` holds the map for whole boxes, and then the one for the last rows, if any."""
        tile, lines, height = self.box.tile, self.box.lines, self.box.height
        row = first_row + self.multicast_index * height if tile.operand.k_major else first_row
        if len(maps) == 1 or not tile.operand.k_major:
            return TileLoad(maps[0], row, True, Int32(lines * tile.line_bytes), outer)
        map = cutlass.select_(row + height <= rows, *maps)
        size = cutlass.max(cutlass.min(rows - first_row, lines), 0) * tile.line_bytes
        return TileLoad(map, row, row < rows, size, outer)

    def load(self, load: TileLoad, k_tile: Int32, stage: Int32, barrier: Int32) -> None:
        tile, box_bytes = self.box.tile, self.box.height * self.box.tile.swizzle_bytes
        first = self.base + stage * tile.bytes + self.multicast_index * box_bytes
        for strip, coord in enumerate(self._coords(load, k_tile)):
            self.issue(first + strip * tile.strip_bytes, load.map, coord, barrier, load.in_bounds)

    def issue(
        self, target: Int32, map: Int64, coord: Sequence[Int32], barrier: Int32, condition: Bool
    ) -> None:
        multicasts, dims = self.box.multicast > 1, len(coord)
        # On sm120, a copy that names the cluster's memory takes a slow path.
        space = "shared::cluster" if multicasts or self.cta_pair else "shared::cta"
        code = f"cp.async.bulk.tensor.{dims}d" + ".cta_group::2" * self.cta_pair
        code += f".{space}.global.mbarrier::complete_tx::bytes"
        code += ".multicast::cluster" * multicasts + ".L2::cache_hint "
        code += f"[{{$r0}}], [{{$r1}}, {ptx.vector('r', 4, dims)}], [{{$r2}}], "
        code += f"{{$r{4 + dims}}}, " * multicasts + "{$r3};"
        _issue_if(condition, code, [target, map, barrier, self.policy, *coord, self.multicast_mask])

    def prefetch(self, load: TileLoad, k_tile: Int32) -> None:
        """Brings a K tile into L2 only."""
        for coord in self._coords(load, k_tile):
            code = f"cp.async.bulk.prefetch.tensor.{len(coord)}d.L2.global "
            code += f"[{{$r0}}, {ptx.vector('r', 1, len(coord))}];"
            _issue_if(load.in_bounds, code, [load.map, *coord])

    def _coords(self, load: TileLoad, k_tile: Int32) -> list[tuple[Int32, ...]]:
        """Where each strip's box starts, with the contiguous dimension first."""
        tile = self.box.tile
        start, line = load.first_k + k_tile * tile.k_elements, load.row
        if not tile.operand.k_major:
            start, line = line, start + self.multicast_index * self.box.height
        offsets = range(0, tile.line_bytes // tile.itemsize, self.box.width)
        lines = (Int32(0), Int32(0), line >> 4) if tile.operand.gated else (line,)
        return [(start + offset, *lines, *load.outer) for offset in offsets]


@dataclass(frozen=True)
class SharedStorage:
    """A CTA's shared memory, and the pipelines that guard it."""

    spec: GemmSpec
    stages: tuple[cute.Tensor, cute.Tensor]  # of `mma_a` and `mma_b`: (rows, tile_k, stage)
    store_buffers: cute.Tensor | None
    scales: BlockScales
    epilogue_params: PipelinedEpilogueParams
    pipeline: Pipeline  # of the operands' stages
    reducer: SplitKReducer | StreamKReducer

    @staticmethod
    def allocate(
        smem: SmemAllocator, spec: GemmSpec, workspace: Int64, boxes: Sequence[TmaBox],
        scales_type: type[BlockScales] = BlockScales,
    ) -> "SharedStorage":  # fmt: skip
        a, b = (
            allocate_tiles(
                smem, "tfloat32" if x.itemsize == 4 else x.operand.dtype, (x.rows, x.k_elements),
                spec.stages, x.operand.k_major,
            )
            for x in (box.tile for box in boxes)
        )  # fmt: skip
        store_buffers = allocate_store_buffers(smem, spec)
        scale_bytes = spec.scale_bytes + spec.stages * spec.stage_scale_bytes
        scale_base = ptx.allocate_bytes(smem, scale_bytes, 128)
        params_base = ptx.allocate_bytes(smem, spec.epilogue_param_bytes)
        pipeline = Pipeline.allocate(smem, spec.stages)
        token_base = ptx.allocate_bytes(smem, size) if (size := spec.token_bytes) else 0
        input_base = ptx.allocate_bytes(smem, size, 32) if (size := spec.input_scale_bytes) else 0
        chunks = Pipeline.allocate(smem, spec.scale_stages)
        scales_type = StageScales if spec.tma_scales else scales_type
        scales = scales_type(spec, chunks, scale_base, input_base, token_base)
        params = PipelinedEpilogueParams(
            spec, params_base, Pipeline.allocate(smem, spec.epilogue_param_stages)
        )
        reducer = (
            StreamKReducer(workspace, spec.acc_warps)
            if spec.config.stream_k
            else SplitKReducer.allocate(smem, spec, a.iterator.toint())
        )
        return SharedStorage(spec, (a, b), store_buffers, scales, params, pipeline, reducer)

    def stage_base(self, mode: int) -> Int32:
        return self.stages[mode].iterator.toint()

    def init_barriers(self, producers: Int, consumers: int, scale_consumers: int) -> None:
        """One thread calls this, and then `mbarrier_init_fence`."""
        self.pipeline.init(producers + SCALE_THREADS * self.spec.gathers, consumers)
        if self.spec.scale_bytes:
            self.scales.pipeline.init(SCALE_THREADS, scale_consumers)
        if self.spec.epilogue_param_bytes:
            self.epilogue_params.pipeline.init(32, self.spec.acc_warps)
        self.reducer.init_barriers()


@dataclass(frozen=True)
class Producer:
    """The three producer roles. Each runs ahead of the consumers, through all the CTA's tiles.

    A role reads global memory only after `griddepcontrol_wait`, because until then the previous
    kernel may still be writing it. The stores of the output follow from those reads.
    """

    spec: GemmSpec
    params: GemmParams
    scheduler: TileScheduler
    storage: SharedStorage
    boxes: Sequence[TmaBox]
    maps: Sequence[Sequence[Int64]]  # the addresses of each operand's tensor maps
    scale_maps: Sequence[Int64] = ()

    def prefetch_tensor_maps(self) -> None:
        for address in (*self.maps[0], *self.maps[1], *self.scale_maps):
            inline_ptx("prefetch.tensormap [{$r0}];", read_only_args=[address])

    @cute.jit
    def load_tiles(self, prefetch_weights: bool = False) -> None:
        """The role of one warp, in which one thread loads both operands' stages."""
        scheduler, pipeline = self.scheduler, self.storage.pipeline
        a, b = self.loader(0), self.loader(1)
        with cute.arch.elect_one():
            if const_expr(prefetch_weights):
                # This CTA may start beside the previous kernel. L2 sees every write, so it is safe.
                first = scheduler.work_tile(Int32(0))
                weights = self._plan(a, 0, first)[0]
                for k_tile in cutlass.range(cutlass.min(first.k_tiles, pipeline.stages), unroll=1):
                    a.prefetch(weights, first.k_begin + k_tile)
                cute.arch.griddepcontrol_wait()
            else:
                ptx.wait_for_previous_kernel()

            state = PipelineState.start()
            for tile_iter in cutlass.range(scheduler.num_tiles, unroll=1):
                work = scheduler.work_tile(tile_iter)
                loads_a, loads_b = self._plan(a, 0, work), self._plan(b, 1, work)
                stage_bytes = sum(load.stage_bytes for load in loads_a[:1] + loads_b[:1])
                for k_tile in cutlass.range(work.k_tiles, unroll=1):
                    pipeline.producer_acquire(state)
                    barrier = self.expect_tx(state, stage_bytes + self.spec.stage_scale_bytes)
                    for loader, loads in ((a, loads_a), (b, loads_b)):
                        if const_expr(len(loads)):
                            load = self._select(loads, work.k_begin + k_tile)
                            loader.load(*load, state.index, barrier)
                    self.load_stage_scales((a, b), work, k_tile, state, barrier)
                    state = pipeline.advance(state)
                if const_expr(self.spec.aligned_out and self.spec.residual is not None):
                    self.prefetch_residual(work)
            if const_expr(prefetch_weights):
                # Any sooner, the next kernel's prefetch would compete with these loads.
                cute.arch.griddepcontrol_launch_dependents()
            if const_expr(self.spec.cluster_size > 1):
                pipeline.producer_tail(state)

    def load_stage_scales(
        self, loaders: Sequence[TmaLoader], work: WorkTile, k_tile: Int32, state: PipelineState,
        barrier: Int32,
    ) -> None:  # fmt: skip
        """Each CTA of a pair loads the scales of the whole of `mma_b`."""
        for mode, map in enumerate(self.scale_maps):
            word = div_mod((work.k_begin + k_tile) * self.spec.tile[2], self.spec.scale_word_k)[0]
            coord = Int32(0), word, div_mod(work.origin[mode], ATOM_ROWS)[0]
            target = cast(StageScales, self.storage.scales).stage_address(state.index, mode)
            loaders[mode].issue(target, map, coord, barrier, True)

    @cute.jit
    def prefetch_residual(self, work: WorkTile) -> None:
        """Brings it into L2 while the last stages are multiplied. Earlier, it could be evicted."""
        spec, out, mode = self.spec, self.params.out, self.spec.m_mode
        size, column = itemsize(str(spec.residual)), work.origin[1 - mode] >> int(spec.gated)
        width = cutlass.min(spec.tile[1 - mode] >> int(spec.gated), out.columns - column)
        rows = cutlass.min(spec.tile[mode], work.m_end - work.origin[mode]) * Int32(width > 0)
        first = Int64(work.group * out.rows + work.origin[mode])
        for row in cutlass.range(rows, unroll=1):
            address = out.residual + ((first + row) * out.residual_pitch + column) * size
            code = "cp.async.bulk.prefetch.L2.global [{$r0}], {$r1};"
            inline_ptx(code, read_only_args=[address, width * size])

    @cute.jit
    def load_epilogue_params(self) -> None:
        """The role of one warp, which loads a tile's row scales and bias during its main loop."""
        epilogue_params = self.storage.epilogue_params
        pipeline = self.storage.epilogue_params.pipeline
        if const_expr(self.spec.epilogue_param_bytes):
            cute.arch.griddepcontrol_wait()
            state = PipelineState.start()
            for tile_iter in cutlass.range(self.scheduler.num_tiles, unroll=1):
                work = self.scheduler.work_tile(tile_iter)
                pipeline.producer_acquire(state)
                epilogue_params.load(state, work, self.params)
                pipeline.producer_commit(state)
                state = pipeline.advance(state)

    @cute.jit
    def load_scales(self) -> None:
        """The role of two warps, the first of them even, which load block scales in chunks.

        TMA cannot gather rows, so in `moe` they also load the tokens for each chunk's K tiles.
        """
        spec, scales, pipeline = self.spec, self.storage.scales, self.storage.scales.pipeline
        if const_expr(spec.scale_bytes or spec.gathers):
            cute.arch.griddepcontrol_wait()
            state = stage = PipelineState.start()
            for tile_iter in cutlass.range(self.scheduler.num_tiles, unroll=1):
                work = self.scheduler.work_tile(tile_iter)
                params = self.params.of_group(spec, work.group)
                if const_expr(spec.gathers):
                    load_tokens(scales, params, work)
                for first in cutlass.range(0, work.k_tiles, spec.chunk_k_tiles, unroll=1):
                    if const_expr(spec.scale_bytes):
                        pipeline.producer_acquire(state)
                        scales.load_chunk(state, params, work.origin, work.k_begin + first)
                        ptx.cp_async_mbarrier_arrive(pipeline.full_barrier(state))
                        pipeline.producer_commit(state)
                        state = pipeline.advance(state)
                    if const_expr(spec.gathers):
                        k_begin, count = work.k_begin + first, work.k_tiles - first
                        stage = self.gather(stage, k_begin, cutlass.min(count, spec.chunk_k_tiles))

    @cute.jit
    def gather(self, stage: PipelineState, k_begin: Int32, k_tiles: Int32) -> PipelineState:
        pipeline, base = self.storage.pipeline, self.storage.stage_base(self.spec.m_mode)
        tokens = read_tokens(self.storage.scales)
        for k_tile in cutlass.range(k_begin, k_begin + k_tiles, unroll=1):
            pipeline.producer_acquire(stage)
            gather_rows(self.spec, self.params, tokens, k_tile, base, stage.index)
            ptx.cp_async_mbarrier_arrive(pipeline.full_barrier(stage), counts=True)
            stage = pipeline.advance(stage)
        return stage

    # A Blackwell CTA pair overrides the next three.

    def loader(self, mode: int) -> TmaLoader:
        """The CTAs in a row of the cluster share `mma_a`, and those in a column share `mma_b`."""
        (rows, columns), (row, column) = self.spec.config.cluster, self.scheduler.cta_coord
        first = cute.arch.block_idx_in_cluster() & -self.spec.cluster_size
        if mode == 0:
            index, mask = column, (2 ** (rows * columns) - 1) // (2**rows - 1) << (first + row)
        else:
            index, mask = row, (2**rows - 1) << (first + column * rows)
        box = self.boxes[mode].fitted(self.spec, self.params, mode)
        return TmaLoader(
            box, self.storage.stage_base(mode), self.l2_policy(mode), index, Int16(mask)
        )

    def first_row(self, mode: int, work: WorkTile) -> Int32:
        return work.origin[mode]

    def expect_tx(self, state: PipelineState, size: Int32) -> Int32:
        """Announces a stage's bytes, and returns the address of the barrier that counts them."""
        barrier = self.storage.pipeline.full_barrier(state)
        cute.arch.mbarrier_arrive_and_expect_tx(barrier, size)
        return barrier.toint()

    def l2_policy(self, mode: int) -> Int64:
        """A weight that is read only once should not push anything else out of L2."""
        m_mode = self.spec.m_mode
        # A group may turn out to need a second tile, and the products of a batch may share `b`.
        if mode == m_mode or self.spec.grouped or self.spec.batched:
            return Int64(EVICT_NORMAL)
        clusters = self.scheduler.clusters
        is_read_once = clusters[m_mode] == 1
        if self.spec.config.swap_ab:  # the tiles of a single wave read it together
            is_read_once |= clusters[0] * clusters[1] <= self.scheduler.stride
        return cutlass.select_(is_read_once, Int64(EVICT_FIRST), Int64(EVICT_NORMAL))

    def _plan(self, loader: TmaLoader, mode: int, work: WorkTile) -> list[TileLoad]:
        """The load of the operand, then the load of its low-rank factor if there is one."""
        maps, rows = self.maps[mode], self.params.operands[mode].layout.rows
        outer = (work.group,) if self.spec.grouped and mode != self.spec.m_mode else ()
        if self.spec.batched:
            outer = (self.params.operands[mode].matrix_of(work.group),)
        first_row = self.first_row(mode, work)
        if self.spec.ragged_k:
            begin = self.scheduler.group_rows(work.group)[0]
            first_k = 0 if self.spec.starts_inside_k_tile else begin
            return [loader.plan(maps, first_row, rows)._replace(first_k=first_k)]
        return [
            loader.plan(maps[i : i + 2], first_row, rows, outer) for i in range(0, len(maps), 2)
        ]

    def _select(self, loads: list[TileLoad], k_tile: Int32) -> tuple[TileLoad, Int32]:
        """The load that supplies a K tile, and that tile's index in it."""
        if not self.spec.low_rank:
            return loads[0], k_tile
        skipped = low_rank_k_tiles(self.spec, self.params)
        is_operand = k_tile >= skipped
        load = loads[0]._replace(map=cutlass.select_(is_operand, loads[0].map, loads[1].map))
        return load, cutlass.select_(is_operand, k_tile - skipped, k_tile)


def map_addresses(maps: Sequence[TensorMap]) -> list[Int64]:
    return [Int64(map.get_ptr().toint()) for map in maps]


@cute.jit
def _issue_if(condition: Bool, code: str, inputs: list[Numeric]) -> None:
    if condition:
        inline_ptx(code, read_only_args=inputs)
