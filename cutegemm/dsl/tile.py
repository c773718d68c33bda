"""How one stage of an operand lies in shared memory, whoever put it there."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32

from cutegemm.dsl import ptx
from cutegemm.dsl.schedule import divide
from cutegemm.dsl.spec import Side, Spec


def swizzle_bytes(line_bytes: int) -> int:
    """The widest swizzle that divides a tile's contiguous side."""
    return next(n for n in (128, 64, 32) if line_bytes % n == 0)


@dataclass(frozen=True)
class Tile:
    """A line is contiguous in global memory. The lines are cut into strips one swizzle wide."""

    side: Side
    rows: int
    depth: int  # in elements, which for FP4 are bytes

    @staticmethod
    def of(spec: Spec, index: int) -> "Tile":
        side = spec.sides[index]
        return Tile(side, spec.tile[index], spec.tile[2] // side.packing)

    @property
    def size(self) -> int:
        """Bytes in an element."""
        return max(self.side.bits // 8, 1)

    @property
    def lines(self) -> int:
        return self.rows if self.side.k_major else self.depth

    @property
    def bytes(self) -> int:
        return self.rows * self.depth * self.size

    @property
    def line_bytes(self) -> int:
        return self.bytes // self.lines

    @property
    def strip_width(self) -> int:
        """In bytes."""
        return swizzle_bytes(self.line_bytes)

    @property
    def strip_bytes(self) -> int:
        return self.lines * self.strip_width

    def offset(self, line: Int32, byte: Int32) -> Int32:
        strip, byte = divide(byte, self.strip_width)
        within = ptx.swizzle(line * self.strip_width + byte, self.strip_width)
        return strip * self.strip_bytes + within

    def moved(self, offset: Int32, lines: int, bytes: int) -> Any:
        """`offset`, a multiple of 8 lines down and some bytes along, in few instructions.

        `bytes` may share no bit with the byte that `offset` was made from.
        """
        strip, byte = divmod(bytes, self.strip_width)
        ahead = strip * self.strip_bytes + lines * self.strip_width + (byte & 15)
        return (offset ^ (byte & -16)) + ahead
