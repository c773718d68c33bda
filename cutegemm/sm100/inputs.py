"""Where tcgen05 wants its inputs otherwise than Hopper does: in pairs of CTAs, and in atoms."""

from typing import Any

import cutlass
from cutlass import Int32, Int64, const_expr, cute

from cutegemm.dsl import ptx
from cutegemm.dsl.block_scales import BlockScales
from cutegemm.dsl.feed import Feed
from cutegemm.dsl.loads import Boxes, Loader
from cutegemm.dsl.ring import Cursor
from cutegemm.dsl.scale_loads import ScaleLoader
from cutegemm.dsl.schedule import ceil_div, divide
from cutegemm.dsl.spec import CHUNK_WORDS
from cutegemm.sm100.config import ATOM_ROWS

LEADER = 0  # the rank of the CTA that starts a pair's MMAs


class PairFeed(Feed):
    """Each CTA loads its own rows and half the columns. The leader's barrier counts both."""

    def loaders(self, boxes: list[Boxes], maps: list[Int64]) -> list[Loader]:
        return [self.loader(i, boxes[i], maps, 0, 0, True) for i in range(2)]

    def corner(self, turn: Int32) -> tuple[Int32, Int32]:
        top, left = self.schedule.origin(turn)
        return top, left + self.schedule.place[0] * (self.spec.tile[1] // 2)

    def expect(self, stage: Cursor, size: Int32) -> Int32:
        cute.arch.mbarrier_arrive_and_expect_tx(self.stages.full(stage), size, LEADER)
        return ptx.peer_address(self.stages.full(stage).toint(), Int32(LEADER))


class Atoms(BlockScales):
    """MX and NVFP4 scales, in the order of NVIDIA's swizzled layout."""

    def order(self, entry: Any) -> Any:
        return (entry & -ATOM_ROWS) + 4 * (entry & 31) + ((entry >> 5) & 3)


class AtomLoader(ScaleLoader):
    """Swizzled scales are already in that order, so whole atoms go 16 bytes at a time."""

    @cute.jit
    def copy_side(self, chunk: Cursor, side: int, top: Int32, start: Int32) -> None:
        spec = self.scales.spec
        scale: Any = spec.sides[side].block_scale
        whole = cutlass.Boolean(False)
        if const_expr(scale.swizzled and scale.whole_words and spec.tile[side] % ATOM_ROWS == 0):
            # The last atom along K may hold NaN in its padding, which must not be copied.
            inside = CHUNK_WORDS * spec.word_k <= self.k - start
            whole = inside & ((self.sources[side].scale & 15) == 0)
            if whole:
                self._copy_atoms(chunk, side, top, start)
        if not whole:
            self.copy_words(chunk, side, top, start)

    def _copy_atoms(self, chunk: Cursor, side: int, top: Int32, start: Int32) -> None:
        spec, source, lane = self.scales.spec, self.sources[side], cute.arch.lane_idx()
        first = cute.arch.warp_idx() & 1  # each warp takes every other word
        for entry in range(0, spec.tile[side], ATOM_ROWS):
            down = divide(cutlass.min(top + entry, source.extent.rows - 1), ATOM_ROWS)[0]
            atom = down * ceil_div(self.k, spec.word_k) + divide(start, spec.word_k)[0] + first
            address = source.scale + Int64(atom) * 512 + Int64(16 * lane)
            for word in range(0, CHUNK_WORDS, 2):
                target = self.scales.address(chunk, first + word, side, entry) + 16 * lane
                ptx.copy_line_async(target, address + 512 * word)
