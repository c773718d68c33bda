"""The Hopper GEMM with LoRA's low-rank product as the first steps along K of every tile.

They come first so that a dropout mask can be applied to the sums while these hold nothing else.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, const_expr, cute
from cutlass.cute.nvgpu import cpasync, warpgroup

from cutegemm.dsl import arguments, loads, ptx
from cutegemm.dsl.arguments import Sizes, Source, sources_of
from cutegemm.dsl.feed import Feed
from cutegemm.dsl.loads import Loader, TensorMap
from cutegemm.dsl.schedule import ceil_div
from cutegemm.dsl.slab import lane_origin, position
from cutegemm.sm90.config import LowRankVariant
from cutegemm.sm90.gemm_kernel import Gemm
from cutegemm.sm90.mainloop import Mainloop
from cutegemm.sm90.wgmma import Wgmma


class Lead(NamedTuple):
    steps: Int32
    mask: Int64


def entry(variant: LowRankVariant) -> tuple[Any, ...]:
    extra = Int32(0), Int64(0), Int64(0), Int64(0)
    return LowRankGemm(variant), *arguments.examples(variant), *extra, arguments.current_stream()


class LowRankGemm(Gemm):
    spec: LowRankVariant

    @cute.jit
    def __call__(
        self, out: cute.Tensor, a: Int64, b: Int64, scale_a: Any, scale_b: Any,
        global_a: Int64, global_b: Int64, bias: Int64, sizes: Sizes,
        rank: Int32, s: Int64, up: Int64, mask: Int64, stream: CUstream,
    ) -> None:  # fmt: skip
        sources = sources_of(self.spec, sizes, a, b, scale_a, scale_b, global_a, global_b, bias)
        factors = (up, s) if const_expr(self.config.swap) else (s, up)
        maps = self.describe_inputs(sources, sizes.k, factors, rank)
        lead = Lead(ceil_div(rank, self.spec.tile[2]), mask)
        k = lead.steps * self.spec.tile[2] + sizes.k
        store = self.describe_output(out, sizes.out_pitch)
        self.launch(self.gemm(*maps, store, sources, k, sizes.band, lead), sizes, stream)

    def describe_inputs(self, sources: Any, k: Int32, factors: Any, rank: Int32) -> list[Any]:
        """Each factor lies the way its operand does, so both fill a stage alike."""
        main, lead = [], []
        for boxes, source, data in zip(self.boxes, sources, factors, strict=True):
            pitch = Int64(rank if boxes.tile.side.k_major else source.extent.rows)
            factor = source._replace(data=data, extent=source.extent._replace(pitch=pitch))
            main += boxes.describe(source, k)
            lead += boxes.describe(factor, rank)
        return main + lead

    @cute.kernel
    def gemm(
        self, left: TensorMap, left_edge: TensorMap, right: TensorMap, right_edge: TensorMap,
        first: TensorMap, first_edge: TensorMap, second: TensorMap, second_edge: TensorMap,
        store: cpasync.TmaInfo, sources: tuple[Source, Source], k: Int32, band: Int32, lead: Lead,
    ) -> None:  # fmt: skip
        maps = left, left_edge, right, right_edge, first, first_edge, second, second_edge
        self.run([loads.address_of(map) for map in maps], store, sources, k, band, lead)

    def loaders(self, feed: Feed, maps: list[Int64], lead: Lead) -> list[Any]:
        pairs = zip(feed.loaders(self.boxes, maps), feed.loaders(self.boxes, maps[4:]), strict=True)
        return [LeadLoader(main, factor, lead.steps) for main, factor in pairs]

    def mainloop(self, feed: Feed, wgmma: Wgmma, lead: Lead) -> Mainloop:
        if not self.spec.masked:
            return super().mainloop(feed, wgmma, lead)
        size = feed.sources[0].extent.rows, feed.sources[1].extent.rows
        return MaskedMainloop(self.spec, feed.schedule, feed.stages, feed.scales, wgmma, lead, size)


@dataclass(frozen=True)
class LeadLoader:
    """Loads a factor for the first steps, and then its operand."""

    main: Loader
    factor: Loader
    steps: Int32

    def share(self, top: Int32) -> Any:
        share = self.main.share(top)
        return share._replace(map=(share.map, self.factor.share(top).map))

    def load(self, share: Any, step: Int32, slot: Int32, barrier: Int32) -> None:
        is_main = step >= self.steps
        share = share._replace(map=cutlass.select_(is_main, *share.map))
        self.main.load(share, cutlass.select_(is_main, step - self.steps, step), slot, barrier)


@dataclass(frozen=True)
class MaskedMainloop(Mainloop):
    lead: Lead
    size: tuple[Int32, Int32]  # M and N

    @cute.jit
    def multiply(self, sums: cute.Tensor, turn: Int32, steps: Int32) -> None:
        start, lead = turn * self.schedule.steps, cutlass.min(self.lead.steps, steps)
        words, stage = self._read_mask(turn), self.stages.at(start)
        stage = self._steps(sums, sums, stage, stage, Int32(0), lead)
        warpgroup.wait_group(0)
        if lead > 0:
            self.stages.release(self.stages.at(start + lead - 1), self.variant.ctas)
        self._apply_mask(sums, words)
        self._steps(sums, sums, stage, stage, lead, steps - lead)

    def _read_mask(self, turn: Int32) -> cute.Tensor:
        """This lane's words, by row and by word. Past the edges any word will do."""
        (top, left), pitch = self.schedule.origin(turn), ceil_div(self.size[1], 32)
        words = cute.make_rmem_tensor((2 * self.variant.slabs, self.variant.tile[1] // 32), Int32)
        for i in range(words.shape[0]):
            row = top + self.wgmma.top + lane_origin()[0] + 64 * (i // 2) + 8 * (i % 2)
            line = self.lead.mask + 4 * Int64(cutlass.min(row, self.size[0] - 1)) * Int64(pitch)
            for j in range(words.shape[1]):
                words[i, j] = ptx.load_global(line, Int32, cutlass.min((left >> 5) + j, pitch - 1))
        return words

    def _apply_mask(self, sums: cute.Tensor, words: cute.Tensor) -> None:
        for slab in range(self.variant.slabs):
            for i in range(cute.size(sums, mode=[0])):
                down, across = position(i)
                word = words[2 * slab + down // 8, across // 32] >> lane_origin()[1]
                kept = (word & (1 << across % 32)) != 0
                sums[i, slab] = cutlass.select_(kept, sums[i, slab], Float32(0.0))
