"""The choices that shape the tcgen05 kernel, and all that follows from them."""

from dataclasses import dataclass
from math import gcd
from typing import ClassVar

from cutegemm.core.gemm import BITS
from cutegemm.dsl.spec import MAX_STAGES, Spec, describe

SHARED_BYTES = 227 * 1024
TENSOR_COLUMNS = 512  # of 128 lanes each. A CTA has its SM to itself, and takes them all
PIECE = 64  # the most columns that an epilogue warp reads from there at a time
ATOM_ROWS = 128  # the MMA takes scales in atoms of 128 words, each in 4 columns


@dataclass(frozen=True)
class Config:
    """One CTA's tile. Its rows come from the left operand: `a`, or `b` where they are swapped."""

    columns: int
    depth: int  # values of K in one pipeline stage
    pair: bool = False  # two CTAs make one MMA of 256 rows, and each loads half the right tile
    swap: bool = False
    split_k: int = 1  # a run-time argument: a change compiles nothing

    rows: ClassVar[int] = 128
    resident: ClassVar[int] = 1

    @property
    def cluster(self) -> tuple[int, int]:
        return 2 if self.pair else 1, 1

    def __str__(self) -> str:
        return describe(self, {"pair": self.pair})


@dataclass(frozen=True)
class Variant(Spec):
    config: Config

    @property
    def tile_warps(self) -> int:
        return 8

    @property
    def piece(self) -> int:
        return gcd(self.tile[1], PIECE)

    def can_split(self, splits: int) -> bool:
        """Splits exchange sums that are in registers, so a warp must hold all of its own."""
        held = self.promote_every or self.piece == self.tile[1]
        return bool(held) and not self.config.pair and super().can_split(splits)

    # Tensor memory holds the accumulators, then one stage's scales.

    @property
    def atoms(self) -> int:
        """For one word of K: the left operand's, then the right's."""
        return 1 + -(-self.tile[1] // ATOM_ROWS)

    @property
    def scale_columns(self) -> int:
        return 4 * self.atoms * self.tile[2] // self.word_k if self.packed_scales else 0

    @property
    def overlaps(self) -> bool:
        """Whether two accumulators must share a piece, to leave room for the scales."""
        return 2 * self.tile[1] + self.scale_columns > TENSOR_COLUMNS

    @property
    def accumulators(self) -> int:
        return 4 if self.promote_every else 2

    @property
    def accumulator_pitch(self) -> int:
        return self.tile[1] - PIECE * self.overlaps

    @property
    def first_scale_column(self) -> int:
        return max(self.accumulator_pitch + self.tile[1], 32)

    # Shared memory.

    @property
    def stage_bytes(self) -> int:
        rows, columns, depth = self.tile
        return (rows + columns // self.ctas) * depth * self.left.bits // 8

    @property
    def scale_line(self) -> tuple[int, int]:
        return (ATOM_ROWS, ATOM_ROWS * self.atoms) if self.packed_scales else super().scale_line

    @property
    def spare_bytes(self) -> int:
        return super().spare_bytes + 256  # for the barriers of tensor memory and of the relay

    @property
    def vector_slots(self) -> int:
        return 2

    @property
    def store_shape(self) -> tuple[int, int]:
        """How many store buffers each warp has, and how many columns each holds."""
        return 1, min(self.piece, 1024 // BITS[self.out_dtype])

    @property
    def stages(self) -> int:
        stores = self.tile_warps * 16 * self.store_shape[1] * BITS[self.out_dtype] // 8
        return min((SHARED_BYTES - self.spare_bytes - stores) // self.stage_bytes, MAX_STAGES)
