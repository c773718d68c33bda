"""What the shared kernel parts are compiled for. Plain Python, with no DSL import."""

from dataclasses import dataclass
from math import gcd
from typing import Any

from cutegemm.core.gemm import BITS

CHUNK_WORDS = 8  # scales travel 8 words a row at a time: one 32-byte sector
BARRIER_BYTES = 384
MAX_STAGES = 12


@dataclass(frozen=True)
class BlockScale:
    """A scale that changes along K, and so is applied inside the main loop."""

    dtype: str
    rows: int
    group: int
    swizzled: bool = False
    whole_words: bool = False  # each word can be copied as it lies in memory


@dataclass(frozen=True)
class Side:
    """One operand of the MMA, seen as `[rows, K]`."""

    dtype: str
    k_major: bool = True
    block_scale: BlockScale | None = None
    row_scale: str | None = None  # the dtype of a scale that the epilogue applies
    uniform: bool = False  # the epilogue's factor is the same for every row
    global_scale: bool = False
    bias: str | None = None  # the dtype of a bias that runs along these rows

    @property
    def bits(self) -> int:
        return BITS[self.dtype]

    @property
    def packing(self) -> int:
        """Values in one element. FP4 travels as bytes."""
        return 2 if self.bits == 4 else 1

    @property
    def has_factor(self) -> bool:
        return self.row_scale is not None or self.global_scale

    def scale_run(self, tile: int) -> int:
        """How many of a tile's rows share a block scale, wherever the tile lies."""
        return gcd(tile, self.block_scale.rows) if self.block_scale else tile

    def scale_entries(self, tile: int) -> int:
        """Block scales that a tile needs for one group of K."""
        return tile // self.scale_run(tile) if self.block_scale else 0

    def vector_entries(self, tile: int) -> int:
        """Factors and biases that a tile's epilogue needs."""
        return tile * (self.has_factor + (self.bias is not None))


@dataclass(frozen=True)
class Spec:
    """One compiled kernel. Each back end adds what follows from its own kind of config."""

    config: Any  # has rows, columns, depth, cluster and swap
    left: Side
    right: Side
    out_dtype: str
    activation: str | None
    promote_every: int  # values of K between additions into FP32 registers; 0 for never

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.left, self.right

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.config.rows, self.config.columns, self.config.depth

    @property
    def ctas(self) -> int:
        """CTAs that share their loads."""
        return int(self.config.cluster[0] * self.config.cluster[1])

    @property
    def tile_warps(self) -> int:
        """Warps that hold one tile's sums."""
        raise NotImplementedError

    @property
    def stages(self) -> int:
        raise NotImplementedError

    @property
    def expands(self) -> bool:
        """Whether the left operand is a weight that is widened in registers."""
        return self.left.bits < self.right.bits

    @property
    def converts_fp8(self) -> bool:
        """Whether the instructions that widen FP8 may be used."""
        return True

    @property
    def packed_scales(self) -> bool:
        """Whether there are MX or NVFP4 scales, which travel four to a word."""
        return self.left.block_scale is not None and self.left.block_scale.group <= 32

    @property
    def word_k(self) -> int:
        """How many values of K one word of scales covers."""
        scale = self.left.block_scale
        return 4 * scale.group if scale and self.packed_scales else self.promote_every

    @property
    def chunk_steps(self) -> int:
        """How many steps one chunk of scales serves."""
        return CHUNK_WORDS * (self.word_k or self.tile[2]) // self.tile[2]

    @property
    def split_grain(self) -> int:
        """K is split on multiples of this: whole steps, and whole words of scales."""
        return max(self.tile[2], self.word_k)

    # Shared memory holds the stages, block scales and the epilogue's vectors.

    @property
    def stage_bytes(self) -> int:
        rows, columns, depth = self.tile
        return (rows * self.left.bits + columns * self.right.bits) * depth // 8

    @property
    def scale_entries(self) -> tuple[int, int]:
        return self.left.scale_entries(self.tile[0]), self.right.scale_entries(self.tile[1])

    @property
    def scale_line(self) -> tuple[int, int]:
        """In one group's line of scales: where the right side's start, and the line's words.

        The start is even, for reads in pairs. An odd multiple of 4 words avoids bank conflicts.
        """
        left, right = self.scale_entries
        start = left + left % 2
        return start, (start + right + 3) // 8 * 8 + 4

    @property
    def scale_slots(self) -> int:
        return 3 if self.expands or self.packed_scales else 2

    @property
    def scale_bytes(self) -> int:
        return 4 * self.scale_slots * CHUNK_WORDS * self.scale_line[1] * any(self.scale_entries)

    @property
    def vector_slots(self) -> int:
        return 1

    @property
    def vector_bytes(self) -> int:
        entries = self.left.vector_entries(self.tile[0]) + self.right.vector_entries(self.tile[1])
        return 4 * self.vector_slots * entries

    @property
    def spare_bytes(self) -> int:
        """All but the stages and store buffers."""
        return BARRIER_BYTES + self.scale_bytes + self.vector_bytes

    def can_split(self, splits: int) -> bool:
        """A CTA that splits K has one tile, and receives partial sums where its stages were."""
        parts = -(-self.tile_warps // splits) * (splits - 1)
        inbox = parts * 4 * self.tile[0] * self.tile[1] // self.tile_warps
        return inbox <= self.stages * self.stage_bytes


def describe(config: Any, extras: dict[str, Any]) -> str:
    """A config in words: its tile, then each of the `extras` that holds."""
    extras = {"swapped": config.swap, **extras, f"split_k={config.split_k}": config.split_k > 1}
    tile = f"{config.rows}x{config.columns}x{config.depth}"
    return " ".join([tile, *(text for text, shown in extras.items() if shown)])
