"""Dropout masks, at one bit a value: column `c` is bit `c % 32` of word `c // 32`."""

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def draw_words(seed: tensor, rows: tensor, words: tensor, keep: tensor) -> tensor:
    """Words whose bits are each set with a chance of `keep / 2^16`.

    Bit `j` of 16 random words makes one 16-bit number, so all 32 are compared with `keep` at
    once, from the lowest place up. Seven rounds of Philox are the fewest that pass BigCrush.
    """
    zeros = tl.zeros((rows.shape[0], words.shape[0]), tl.uint32)
    row, word = zeros + rows.to(tl.uint32)[:, None], zeros + words.to(tl.uint32)[None, :]
    below = zeros
    for call in tl.static_range(4):
        randoms = tl.philox(seed, word, row, zeros + call, zeros, 7)
        for i in tl.static_range(4):
            place = (0 - ((keep >> (4 * call + i)) & 1)).to(tl.uint32)
            below = (below & randoms[i]) | (place & (below | randoms[i]))
    return (below | (0 - (keep >> 16)).to(tl.uint32)).to(tl.int32)


@triton.jit
def drawn_once(words: tensor) -> tensor:
    """The same words. Without a gather between, each thread that uses one would draw it again."""
    return tl.gather(words, tl.zeros(words.shape, tl.int32) + tl.arange(0, words.shape[1]), 1)


@triton.jit
def apply_words(values: tensor, words: tensor) -> tensor:
    """Zero the values of `[rows, 32 * words]` whose bits are clear."""
    bits = words[:, :, None] & (1 << tl.arange(0, 32))[None, None, :]
    return tl.where(bits.reshape(values.shape) != 0, values, 0)
