"""The tile scheduler of every CuTe GEMM: which output tiles, and which part of K, each CTA takes.

Every warp role loops over `num_tiles`, and learns all about a tile from its `WorkTile`. No role
assumes that two tiles have the same K range or group, so a new schedule changes only this file.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, const_expr, cute
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import GemmParams, StreamK
from cutegemm.common.device.ptx import Int, ceil_div, div_mod
from cutegemm.common.host.spec import GROUP_TABLE_BYTES, GemmSpec


class WorkTile(NamedTuple):
    origin: tuple[Int32, Int32]  # its first row of `mma_a`, and of `mma_b`
    group: Int32  # which expert, or which product of a batch
    m_end: Int32  # the row of `a` and of the output that it, or its group, ends before
    k_begin: Int32  # its first K tile
    k_tiles: Int32
    split: Int32  # which of the CTAs that share this output tile has this part of K
    splits: Int32
    slot: Int32  # under stream-K, the place of a shared tile in the workspace
    k_span: tuple[Int32, Int32]  # its group of K, counted from the start of its first K tile


@dataclass(frozen=True)
class GroupTable:
    """For each group, in shared memory: its first row, and its first row of clusters."""

    base: Int32
    groups: Int32

    def entry(self, group: Int32) -> cute.Tensor:
        return ptx.smem_tensor(self.base + 8 * group, Int32, 2)

    @cute.jit
    def fill(self, spec: GemmSpec, params: GemmParams, m: Int32, cluster_rows: Int) -> None:
        """Offsets that fall or pass M are clamped, so nothing is written outside the output."""
        lane = cute.arch.lane_idx()
        if cute.arch.warp_idx() == 0:
            if const_expr(spec.has_pdl):
                cute.arch.griddepcontrol_wait()
            row, clusters = Int32(0), Int32(0)
            self._write(Int32(0), row, clusters)
            for first in cutlass.range(0, self.groups, 32, unroll=1):
                group = cutlass.min(first + lane, self.groups - 1)
                if const_expr(spec.id_dtype):
                    end, count = group + 1, Int32(params.expert_of(spec, group) >= 0)
                elif const_expr(spec.masked_rows):
                    rows = cutlass.max(ptx.load_global(params.extras.offsets, Int32, group), 0)
                    rows = cutlass.min(rows, div_mod(m, self.groups)[0])
                    end = row + inclusive_scan(rows, operator.add)
                    count = ceil_div(rows, cluster_rows)
                else:
                    end = cutlass.min(ptx.load_global(params.extras.offsets, Int32, group), m)
                    end = inclusive_scan(cutlass.max(end, row), cutlass.max)
                    start = cutlass.select_(lane == 0, row, _shuffle_up(end, 1))
                    count = ceil_div(end - start, cluster_rows)
                total = clusters + inclusive_scan(count, operator.add)
                if first + lane < self.groups:
                    self._write(group + 1, end, total)
                row, clusters = cute.arch.shuffle_sync(end, 31), cute.arch.shuffle_sync(total, 31)
        cute.arch.sync_threads()

    @cute.jit
    def search(self, cluster_row: Int32) -> Int32:
        """The last group that starts at or before a row of clusters, which is never empty."""
        low, high = Int32(0), self.groups
        while high - low > 1:
            middle = (low + high) >> 1
            starts_before = self.entry(middle)[1] <= cluster_row
            low = cutlass.select_(starts_before, middle, low)
            high = cutlass.select_(starts_before, high, middle)
        return low

    def _write(self, group: Int32, row: Int32, cluster_row: Int32) -> None:
        entry = self.entry(group)
        entry[0], entry[1] = row, cluster_row


class StreamKPart(NamedTuple):
    """A cluster's work after the whole waves: the same part of K, of `turns` shared tiles."""

    whole_waves: Int32
    turns: Int32
    first: Int32
    stride: Int32
    k_begin: Int32
    k_tiles: Int32
    split: Int32
    splits: Int32

    @staticmethod
    def make(
        plan: StreamK, total: Int32, cluster: Int32, clusters: Int32, k_tiles: Int32
    ) -> "StreamKPart":
        tiles = total - plan.whole_waves * clusters
        split = cutlass.min(div_mod(cluster, tiles)[0], plan.splits)
        first, is_spare = cluster - split * tiles, split == plan.splits
        spares = cutlass.max(clusters - plan.splits * tiles, 1)
        has_rest = Int32(plan.splits * plan.k_tiles < k_tiles)
        turns = has_rest * ceil_div(cutlass.max(tiles - first, 0), spares)
        begin = split * plan.k_tiles
        end = cutlass.select_(is_spare, k_tiles, cutlass.min(begin + plan.k_tiles, k_tiles))
        return StreamKPart(
            plan.whole_waves, cutlass.select_(is_spare, turns, Int32(1)), first, spares, begin,
            end - begin, split, plan.splits + has_rest,
        )  # fmt: skip


@dataclass(frozen=True)
class TileScheduler:
    """The grid's x dimension holds the clusters, and its y dimension holds the splits of K.

    A cluster takes every `stride`-th block of tiles. The blocks are numbered in raster groups of a
    few rows, back and forth, so that those in flight together share their inputs in L2. In a
    grouped GEMM, each group's blocks are numbered in that way, after those of the previous group,
    and likewise in a batch. Under stream-K, all clusters share the blocks of the last wave.
    """

    spec: GemmSpec
    params: GemmParams
    cta_coord: tuple[Int32, Int32]  # of this CTA in its cluster
    clusters: tuple[Int32, Int32]  # how many clusters cover `mma_a`, and `mma_b`
    first: Int32
    stride: Int32
    num_tiles: Int32  # how many tiles this CTA computes
    m: Int32
    k_begin: Int32
    k_tiles: Int32
    table: GroupTable | None
    stream_k: "StreamKPart | None"

    @staticmethod
    def make(spec: GemmSpec, params: GemmParams, smem: SmemAllocator) -> "TileScheduler":
        """Every thread of the CTA calls this."""
        cluster, m = spec.config.cluster, params.operands[spec.m_mode].layout.rows
        first, rank = div_mod(cute.arch.block_idx()[0], spec.cluster_size)
        stride = div_mod(cute.arch.grid_dim()[0], spec.cluster_size)[0]
        column, row = div_mod(rank, cluster[0])
        extents = [params.tile_rows(spec, i) * cluster[i] for i in range(2)]
        down, across = (ceil_div(params.operands[i].layout.rows, extents[i]) for i in range(2))
        total = down * across * params.groups if spec.batched else down * across
        num_tiles, table, stream_k = ceil_div(total - first, stride), None, None
        k_begin, k_tiles = _k_range(spec, params)
        if spec.config.stream_k:
            stream_k = StreamKPart.make(params.stream_k, total, first, stride, k_tiles)
            num_tiles = stream_k.whole_waves + stream_k.turns
        if spec.grouped or spec.ragged_k:
            groups = m if spec.id_dtype else params.groups
            table = GroupTable(ptx.allocate_bytes(smem, GROUP_TABLE_BYTES), groups)
            table.fill(spec, params, params.k if spec.ragged_k else m, extents[spec.m_mode])
        if table and spec.grouped:
            total = table.entry(table.groups)[1] * (across, down)[spec.m_mode]
            # As in `plan_grid`: more CTAs would finish no sooner, and would only draw power.
            stride = ceil_div(cutlass.max(total, 1), ceil_div(cutlass.max(total, 1), stride))
            num_tiles = ceil_div(cutlass.max(total - first, 0), stride) * Int32(first < stride)
        return TileScheduler(
            spec, params, (row, column), (down, across), first, stride, num_tiles, m, k_begin,
            k_tiles, table, stream_k,
        )  # fmt: skip

    def work_tile(self, tile_iter: Int32) -> WorkTile:
        """This CTA's tile number `tile_iter`."""
        index, slot = self.first + tile_iter * self.stride, Int32(0)
        part = self.k_begin, self.k_tiles, cute.arch.block_idx()[1], cute.arch.grid_dim()[1]
        if (shared := self.stream_k) is not None:
            turn, whole = (
                tile_iter - shared.whole_waves,
                (Int32(0), self.k_tiles, Int32(0), Int32(1)),
            )
            tile = shared.first + turn * shared.stride
            index = cutlass.select_(turn < 0, index, shared.whole_waves * self.stride + tile)
            part = tuple(
                cutlass.select_(turn < 0, *x) for x in zip(whole, shared[-4:], strict=True)
            )
            slot = tile * self.spec.cluster_size + cute.arch.block_idx_in_cluster()
        clusters, mode = self.clusters, self.spec.m_mode
        group, m_begin, m_end, k_span = Int32(0), 0, self.m, (Int32(0), Int32(0))
        if self.spec.batched:
            group, index = div_mod(index, clusters[0] * clusters[1])
        if self.table is not None and self.spec.ragged_k:
            begin, end = self.group_rows(group)  # an empty group multiplies one K tile of zeros
            tile_k, first, start = self.spec.tile[2], Int32(0), begin
            if self.spec.starts_inside_k_tile:
                first = div_mod(begin, tile_k)[0]
                start = first * tile_k
            k_span = begin - start, end - start
            part = first, cutlass.max(ceil_div(k_span[1], tile_k), 1), *part[2:]
        elif self.table is not None:
            along_n = clusters[1 - mode]
            group = self.table.search(div_mod(index, along_n)[0])
            this, following = self.table.entry(group), self.table.entry(group + 1)
            along_m, m_begin, m_end = following[1] - this[1], this[0], following[0]
            if self.spec.masked_rows:
                first = group * div_mod(self.m, self.table.groups)[0]
                m_begin, m_end = first, first + m_end - m_begin
            clusters = (along_n, along_m) if mode else (along_m, along_n)
            index -= this[1] * along_n
            group = self.params.expert_of(self.spec, group) if self.spec.id_dtype else group
        origin = self._rasterize(index, clusters)
        origin[mode] += m_begin
        if self.spec.config.widths:
            m_end = cutlass.min(m_end, origin[mode] + self.params.tile_n)
        return WorkTile((origin[0], origin[1]), group, m_end, *part, slot, k_span)

    def group_rows(self, group: Int32) -> tuple[Int32, Int32]:
        """The group's first row, and the row that it ends before."""
        assert self.table is not None
        return self.table.entry(group)[0], self.table.entry(group + 1)[0]

    def groups_end(self) -> Int32:
        """The row that the last group of a grouped GEMM ends before."""
        assert self.table is not None
        return self.table.entry(self.table.groups)[0]

    def _rasterize(self, index: Int32, clusters: tuple[Int32, Int32]) -> list[Int32]:
        """The origin of this CTA's tile in block `index`, among so many rows and columns."""
        height = self.params.raster_group
        raster, within = div_mod(index, height * clusters[1])
        first_row = raster * height
        column, row = div_mod(within, cutlass.min(height, clusters[0] - first_row))
        column = cutlass.select_((raster & 1) == 1, clusters[1] - 1 - column, column)
        block, cluster = (first_row + row, column), self.spec.config.cluster
        tile = [self.params.tile_rows(self.spec, i) for i in range(2)]
        return [(block[i] * cluster[i] + self.cta_coord[i]) * tile[i] for i in range(2)]


def low_rank_k_tiles(spec: GemmSpec, params: GemmParams) -> Int32:
    """A low-rank term takes the first K tiles of each output tile."""
    return ceil_div(params.rank, spec.tile[2])


def _k_range(spec: GemmSpec, params: GemmParams) -> tuple[Int32, Int32]:
    """The first K tile of this CTA's split, and how many it has."""
    split, splits, tile_k = cute.arch.block_idx()[1], cute.arch.grid_dim()[1], spec.tile[2]
    k = params.k + low_rank_k_tiles(spec, params) * tile_k if spec.low_rank else params.k
    each, extra = div_mod(ceil_div(k, spec.split_k_multiple), splits)
    begin, count = split * each + cutlass.min(split, extra), each + Int32(split < extra)
    if (tiles := spec.split_k_multiple // tile_k) > 1:
        begin *= tiles
        count = cutlass.min(count * tiles, ceil_div(k, tile_k) - begin)
    return begin, count


def inclusive_scan(value: Int32, combine: Callable[[Int32, Int32], Int32]) -> Int32:
    for distance in (1, 2, 4, 8, 16):
        both = combine(value, _shuffle_up(value, distance))
        value = cutlass.select_(cute.arch.lane_idx() >= distance, both, value)
    return value


def _shuffle_up(value: Int32, distance: int) -> Int32:
    return cute.arch.shuffle_sync(value, (cute.arch.lane_idx() - distance) & 31)
