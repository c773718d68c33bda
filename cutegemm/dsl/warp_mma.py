"""How a warp multiplies its part of a tile with `ldmatrix` and `mma.sync`, a stage at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any

from cutlass import Float16, Float32, Int32, cute

from cutegemm.dsl import decode, ptx, weights
from cutegemm.dsl.block_scales import BlockScales, Place
from cutegemm.dsl.mma_sync import Scales, mma
from cutegemm.dsl.schedule import divide
from cutegemm.dsl.slab import SLAB_ROWS, sum_dtype
from cutegemm.dsl.tile import Tile
from cutegemm.dsl.warp_spec import WarpSpec


@dataclass(frozen=True)
class WarpMma:
    spec: WarpSpec
    bases: tuple[Int32, Int32]  # the shared addresses of each operand's stages
    scales: BlockScales
    corner: tuple[Int32, Int32]  # this warp's first row and column in the tile

    @staticmethod
    def make(spec: WarpSpec, bases: Any, scales: Any, warp: Int32) -> "WarpMma":
        (row, column), (rows, columns) = divide(warp, spec.config.warps[1]), spec.warp_tile
        return WarpMma(spec, bases, scales, (row * rows, column * columns))

    def zeros(self) -> cute.Tensor:
        """The warp's sums, as (register, slab). FP16 sums lie two to a register."""
        spec, (rows, columns) = self.spec, self.spec.warp_tile
        shape = columns // (4 if spec.half_sums else 2), rows // SLAB_ROWS
        sums = cute.make_rmem_tensor(shape, Int32 if spec.half_sums else sum_dtype(spec))
        sums.fill(sums.element_type(0))
        return sums

    def multiply(
        self, sums: cute.Tensor, place: Place, chores: Sequence[Callable[[], None]] = ()
    ) -> None:
        """Add one stage's products to `sums`. `chores` are spread out among the MMAs."""
        spec, (values, slabs) = self.spec, sums.shape
        depth, mma_k, every = spec.tile[2], 256 // spec.right.bits, spec.promote_every
        totals = [[sums[i, slab] for i in range(values)] for slab in range(slabs)]
        for start in range(0, depth, every or depth):
            part = [[Float32(0.0)] * values for _ in range(slabs)] if every else totals
            for k in range(start, start + (every or depth), mma_k):
                self._multiply_slice(part, place, k)
                for chore in chores[k // mma_k :: depth // mma_k]:
                    chore()
            for slab in range(slabs if every else 0):
                top, left = self.corner[0] + SLAB_ROWS * slab, self.corner[1]
                factor = self.scales.factors(place, start, top, left)
                for i, value in enumerate(part[slab]):
                    totals[slab][i] = ptx.add_product(totals[slab][i], value, factor(i))
        for slab, i in product(range(slabs), range(values)):
            sums[i, slab] = totals[slab][i]

    def result(self, sums: cute.Tensor) -> cute.Tensor:
        """The finished sums, one to a register."""
        if self.spec.half_sums:
            halves = cute.recast_tensor(sums, Float16)
            sums = cute.make_rmem_tensor(halves.shape, Float32)
            sums.store(halves.load().to(Float32))
        if decode.shortfall(self.spec) != 1:
            sums.store(sums.load() * decode.shortfall(self.spec))
        return sums

    def _multiply_slice(self, totals: list[list[Any]], place: Place, k: int) -> None:
        """One MMA for each slab and each piece of 8 columns."""
        spec, each = self.spec, 2 if self.spec.half_sums else 4
        left = [self._left(place, k, slab) for slab in range(len(totals))]
        word = cache(partial(self._scale_word, place, k))
        for piece in range(spec.warp_tile[1] // 8):
            if piece % 2 == 0:
                both = self._matrices(1, place, k, 8 * piece)
            right, cells = both[2 * (piece % 2) :][:2], slice(each * piece, each * (piece + 1))
            for slab, total in enumerate(totals):
                scales = []
                if spec.mma_scales:
                    scales.append(Scales(*word(0, slab // 2), slab % 2))
                    scales.append(Scales(*word(1, piece // 4), piece % 4))
                total[cells] = mma(spec, left[slab], right, total[cells], scales)

    def _left(self, place: Place, k: int, slab: int) -> Sequence[Int32]:
        if self.spec.expands:
            top = self.corner[0] + SLAB_ROWS * slab
            return weights.widen(self.bases[0], self.scales, place, k, top)
        return self._matrices(0, place, k, SLAB_ROWS * slab)

    def _matrices(self, side: int, place: Place, k: int, row: int) -> Sequence[Int32]:
        """16 rows by 32 bytes of K. The MMA takes the left rows first, and the right K first."""
        tile, lane = Tile.of(self.spec, side), cute.arch.lane_idx()
        lower, later = ((lane >> 3) & 1, lane >> 4)[:: -1 if side else 1]
        top = self.corner[side] + 8 * lower
        if tile.side.k_major:
            first = tile.offset(top + (lane & 7), 16 * later)
            offset = tile.moved(first, row, k * tile.side.bits // 8)
        else:
            offset = tile.moved(tile.offset(8 * later + (lane & 7), 2 * top), k, 2 * row)
        stage = self.bases[side] + place.stage.slot * tile.bytes
        return ptx.load_matrices(stage + offset, transpose=not tile.side.k_major)

    def _scale_word(self, place: Place, k: int, side: int, group: int) -> tuple[Int32, int]:
        """Scales for 32 rows. Each four lanes hold those of rows r, r + 8, r + 16 and r + 24."""
        lane = cute.arch.lane_idx()
        row = ((lane >> 2) + 8 * (lane & 3)) & (self.spec.warp_tile[side] - 1)
        return self.scales.packed_word(place, k, side, self.corner[side] + 32 * group + row)
