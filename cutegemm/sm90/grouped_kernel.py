"""The Hopper GEMM for groups of rows. A tile may end inside its group, where TMA cannot store."""

from dataclasses import replace
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, const_expr, cute
from cutlass.memory import SmemAllocator

from cutegemm.core.gemm import BITS
from cutegemm.dsl import arguments, loads, ptx
from cutegemm.dsl.arguments import Sizes, Source, sources_of
from cutegemm.dsl.direct_store import Output
from cutegemm.dsl.epilogue import Epilogue, allocate_buffers
from cutegemm.dsl.feed import Feed
from cutegemm.dsl.groups import Experts, GroupedSchedule, GroupTile
from cutegemm.dsl.loads import Boxes, Loader, Share, TensorMap
from cutegemm.dsl.schedule import divide
from cutegemm.dsl.slab import SLAB_ROWS
from cutegemm.sm90.config import GroupedVariant
from cutegemm.sm90.gemm_kernel import Gemm


def entry(variant: GroupedVariant) -> tuple[Any, ...]:
    extra = Int32(0), Int64(0), Int64(0), Int64(0), Int64(0)
    return GroupedGemm(variant), *arguments.examples(variant), *extra, arguments.current_stream()


class GroupedGemm(Gemm):
    spec: GroupedVariant

    @cute.jit
    def __call__(
        self, out: cute.Tensor, a: Int64, b: Int64, scale_a: Any, scale_b: Any,
        global_a: Int64, global_b: Int64, bias: Int64, sizes: Sizes, count: Int32,
        stride: Int64, scale_stride: Int64, bias_stride: Int64, offsets: Int64, stream: CUstream,
    ) -> None:  # fmt: skip
        sources = sources_of(self.spec, sizes, a, b, scale_a, scale_b, global_a, global_b, bias)
        stacks = (
            ((count, stride), None) if const_expr(self.config.swap) else (None, (count, stride))
        )
        left = self.boxes[0].map(sources[0], sizes.k, self.boxes[0].height, stacks[0])
        right = self.boxes[1].map(sources[1], sizes.k, self.boxes[1].height, stacks[1])
        output = Output.of(out, sizes.out_pitch)
        experts = Experts(count, scale_stride, bias_stride, offsets)
        kernel = self.gemm(left, right, output, sources, sizes.k, sizes.band, experts)
        self.launch(kernel, sizes, stream)

    @cute.kernel
    def gemm(
        self, left: TensorMap, right: TensorMap, out: Output, sources: tuple[Source, Source],
        k: Int32, band: Int32, experts: Experts,
    ) -> None:  # fmt: skip
        self.run([loads.address_of(left), loads.address_of(right)], out, sources, k, band, experts)

    def allocate(self, out: Output, sources: Any, k: Int32, band: Int32, experts: Experts) -> Any:
        smem, spec = SmemAllocator(), self.spec
        tiles = self.allocate_stages(smem)
        buffers = allocate_buffers(smem, spec, 4 * self.config.consumers)
        feed = GroupedFeed.allocate(smem, spec, tiles, sources, k, band)
        table = ptx.allocate_bytes(smem, spec.table_bytes)
        schedule = GroupedSchedule.extend(feed.schedule, spec, experts, table, out.rows)
        self.clear_rows(out, schedule.entry(experts.count)[0])
        return tiles, replace(feed, schedule=schedule), (out, buffers.iterator.toint())

    def prefetch(self, maps: list[Int64], out: Output) -> None:
        loads.prefetch_maps(maps)

    def epilogue(self, feed: Feed, output: Any) -> Any:
        spec, (out, base), width = self.spec, output, self.spec.store_shape[1]
        return GroupedEpilogue(out, base, 1, width, spec.out_dtype, spec.config.swap, feed.vectors)

    def has_rows(self, feed: Feed, tile: GroupTile, top: Int32) -> Any:
        return tile.origin[0] + top < tile.end

    @cute.jit
    def clear_rows(self, out: Output, first: Int32) -> None:
        """Rows past the last group are zero. A CTA takes a row at a time."""
        size, thread = BITS[self.spec.out_dtype] // 8, cute.arch.thread_idx()[0]
        mine, ctas = first + cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        for row in cutlass.range(mine, out.rows, ctas, unroll=1):
            line = out.address + Int64(row) * out.pitch * size
            for i in cutlass.range(thread, out.columns // (16 // size), 32 * self.warps, unroll=1):
                ptx.global_values(line + 16 * Int64(i), Int32, 4).fill(0)


class GroupedFeed(Feed):
    schedule: GroupedSchedule

    def corner(self, turn: Int32) -> Any:
        """Each side's first row, and its layer."""
        tile = self.schedule.index(turn)
        layers = ((), (tile.expert,))[:: -1 if self.spec.config.swap else 1]
        return tuple(zip(tile.origin, layers, strict=True))

    def loader(self, side: int, boxes: Boxes, maps: list[Int64], *sharing: Any) -> Loader:
        rows, pair = self.sources[side].extent.rows, (maps[side], maps[side])
        policy = Int64(loads.EVICT_NORMAL)  # a group may turn out to need a second tile
        return GroupedLoader(boxes, pair, rows, self.bases[side], policy, *sharing)


class GroupedLoader(Loader):
    def share(self, corner: Any) -> Share:
        """A group starts on any row, so every box is whole, and TMA fills what is outside."""
        (top, layer), tile = corner, self.boxes.tile
        row = top + self.place * self.boxes.height * tile.side.k_major
        return Share(self.maps[0], row, True, Int32(tile.bytes), layer)


class GroupedEpilogue(Epilogue):
    """`stores` is the `Output`. A warp reads its own buffer back, and stores 16 bytes a lane."""

    def store(
        self, sums: cute.Tensor, warp: Int32, turn: Int32, tile: Any, top: Int32, left: Any = 0
    ) -> None:
        finish, size = self.vectors.finisher(turn, top), BITS[self.dtype] // 8
        buffer = self.base + warp * (SLAB_ROWS * self.width * size)
        for first in range(0, 2 * cute.size(sums), self.width):
            indices = range(first // 2, (first + self.width) // 2)
            self.stage([finish(sums[i, 0], i) for i in indices], buffer)
            cute.arch.sync_warp()
            corner = tile.origin[0] + top, tile.origin[1] + first
            self._drain(buffer, corner[:: -1 if self.transposed else 1], tile.end)
            cute.arch.sync_warp()

    def _drain(self, buffer: Int32, corner: Any, end: Int32) -> None:
        out, size = self.stores, BITS[self.dtype] // 8
        row_bytes = size * (SLAB_ROWS if self.transposed else self.width)
        for first in range(0, SLAB_ROWS * self.width * size, 32 * 16):
            offset = first + 16 * cute.arch.lane_idx()
            line, byte = divide(offset, row_bytes)
            row, column = corner[0] + line, corner[1] + divide(byte, size)[0]
            words = ptx.shared_values(buffer + ptx.swizzle(offset, row_bytes), Int32, 4).load()
            target = out.address + (Int64(row) * out.pitch + Int64(column)) * size
            cute.arch.inline_ptx(
                f"st.global.v4.b32 [{{$r0}}], {ptx.vector('r', 1, 4)};",
                read_only_args=[target, *(words[i] for i in range(4))],
                predicate=(row < end) & (column < out.columns),
            )
