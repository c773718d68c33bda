"""Finds a program's sequence, in a batch of equal ones or among packed ones of any length.

Packed sequence `i` owns the blocks from `starts[i] // BLOCK + i` on. That leaves room for
its partial last block, and needs no sum over the sequences before it.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def find_sequence(starts: tensor, count: int, block: tensor, BLOCK: constexpr) -> tl.tuple:
    """The packed sequence that a block belongs to, and which of its blocks that is."""
    low, high = block * 0, block * 0 + count
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(starts + middle) // BLOCK + middle <= block
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    return low, block - (tl.load(starts + low) // BLOCK + low)


@triton.jit
def bounds(starts: tensor, sequence: tensor, total: int) -> tl.tuple:
    """A packed sequence's first position and length, held inside the tensor."""
    first = tl.minimum(tl.maximum(tl.load(starts + sequence), 0), total)
    return first, tl.minimum(tl.maximum(tl.load(starts + sequence + 1), first), total) - first


@triton.jit
def line_of(x: tensor, strides: tl.tuple, batch: tensor, position: tensor, head: tensor) -> tensor:
    """Where a position's values start, in `[B, S, H, D]`."""
    start = x + tl.cast(batch, tl.int64) * strides[0] + tl.cast(head, tl.int64) * strides[2]
    return start + tl.cast(position, tl.int64) * strides[1]
