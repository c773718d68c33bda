"""The accumulators in tensor memory: one thread fills them, and the epilogue warps empty them."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, const_expr, cute

from cutegemm.dsl import ptx
from cutegemm.dsl.block_scales import Place
from cutegemm.dsl.feed import Feed
from cutegemm.dsl.ring import Cursor, Ring
from cutegemm.dsl.slab import sum_dtype
from cutegemm.dsl.tile import Tile
from cutegemm.sm100 import tcgen05
from cutegemm.sm100.config import ATOM_ROWS, Variant
from cutegemm.sm100.inputs import LEADER


@dataclass(frozen=True)
class Accumulators:
    """They are used in turn: one for each tile, or with promotion one for each group of K.

    Two that overlap have one slot in the ring, which stands for the piece that they share.
    """

    variant: Variant
    ring: Ring
    base: Int32  # in tensor memory

    def address(self, use: Int32) -> Int32:
        return self.base + (use & (self.variant.accumulators - 1)) * self.variant.accumulator_pitch

    # The thread that multiplies.

    def acquire(self, use: Int32) -> None:
        self.ring.wait_empty(self.ring.at(use))
        tcgen05.after_sync()

    def publish(self, use: Int32) -> None:
        tcgen05.commit(self.ring.full(self.ring.at(use)), self.variant.ctas)

    def multiply(
        self, use: Int32, tiles: Any, feed: Feed, place: Place, span: range, add: Any
    ) -> None:
        """Start the MMAs over a span of one stage's K."""
        variant, slot = self.variant, place.stage.slot
        for k in span[:: 256 // variant.left.bits]:
            left, right = (self._operand(tiles[i], feed.bases[i], slot, k) for i in range(2))
            scales = self._scales(feed, place, k) if variant.packed_scales else ()
            first = add if k == span.start else 1
            tcgen05.mma(variant, self.address(use), left, right, first, *scales)

    def _operand(self, tile: Tile, base: Int32, slot: Int32, k: int) -> Any:
        return tcgen05.operand(tile, base + slot * tile.bytes, k)

    def _scales(self, feed: Feed, place: Place, k: int) -> tuple[Any, int]:
        """Both operands' scales in tensor memory, and their byte for `k`.

        A copy runs before the MMAs that follow it. Each stage reuses the last one's columns,
        as NVIDIA's kernels do: the tensor core takes both kinds of work in order.
        """
        variant = self.variant
        word, within = divmod(k, variant.word_k)
        left = self.base + variant.first_scale_column + 4 * variant.atoms * word
        if within == 0:
            word += place.step * (variant.tile[2] // variant.word_k)
            shared = feed.scales.address(place.chunk, word, 0, 0)
            for atom in range(variant.atoms):
                tcgen05.copy_scales(left + 4 * atom, shared + 4 * ATOM_ROWS * atom, variant.ctas)
        return (left, left + 4), 4 * within // variant.word_k

    # The epilogue warps. Each has one slab, of the lanes that it may read.

    def wait(self, use: Int32) -> None:
        self.ring.wait_full(self.ring.at(use))
        tcgen05.after_sync()

    def read(self, use: Int32, top: Int32, left: Any) -> tuple[Any, ...]:
        address = self.address(use) + (top << 16) + left
        return tcgen05.load_slab(address, self.variant.piece, sum_dtype(self.variant))

    @cute.jit
    def release(self, use: Int32) -> None:
        cursor: Cursor = self.ring.at(use)
        tcgen05.before_sync()
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            rank = LEADER if const_expr(self.variant.config.pair) else None
            cute.arch.mbarrier_arrive(self.ring.empty(cursor), rank)

    def promote(self, sums: cute.Tensor, use: Int32, top: Int32, factor: Any) -> None:
        """Add one group's products to `sums`, times their FP32 scales."""
        columns, piece = self.variant.tile[1], self.variant.piece
        self.wait(use)
        for left in range(0, columns, piece):
            partial = self.read(use, top, left)
            if left + piece == columns:
                self.release(use)
            for i, value in enumerate(partial, left // 2):
                sums[i] = ptx.add_product(sums[i], value, factor(i))
