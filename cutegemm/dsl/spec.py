"""What the shared kernel parts are compiled for. Plain Python, with no DSL import."""

from dataclasses import dataclass
from math import gcd

from cutegemm.dispatch.problem import BITS

CHUNK_WORDS = 8  # scales travel 8 words a row at a time: one 32-byte sector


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


def scale_line(left: int, right: int) -> tuple[int, int]:
    """In one group's line of scales: where the right side's start, and the line's words.

    The start is even, for reads in pairs. An odd multiple of 4 words avoids bank conflicts.
    """
    start = left + left % 2
    return start, (start + right + 3) // 8 * 8 + 4
