"""Sorts the pairs of a token and an expert, and adds up each token's results."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.device import pdl_wait

IN_FLIGHT = constexpr(8)  # how many of a token's results are loaded together


@triton.jit(do_not_specialize=["pairs", "top_k", "experts"])
def sort(
    offsets: tensor, tokens: tensor, rows: tensor, ids: tensor, pairs: int, top_k: int,
    experts: int, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A program places one expert's pairs, and the last one places those that have none.

    Each reads all the ids twice, from L2. That needs no second launch, no atomics and no workspace.
    Every lane of a block counts for itself, so the lanes meet only once.
    """
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    pdl_wait(PDL)
    earlier, own = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, pairs, BLOCK):
        found = load_experts(ids, start + lanes, pairs, experts)
        earlier += (found < expert).to(tl.int32)
        own += ((found == expert) & (start + lanes < pairs)).to(tl.int32)
    ends = tl.sum(earlier) + tl.cumsum(own, 0)
    tl.store(offsets + expert + 0 * lanes, ends, lanes == tl.where(expert < experts, BLOCK - 1, -1))
    row = ends - own
    for start in range(0, pairs, BLOCK):
        pair = start + lanes
        is_own = (load_experts(ids, pair, pairs, experts) == expert) & (pair < pairs)
        tl.store(tokens + row, pair // top_k, is_own)
        tl.store(rows + pair, row, is_own)
        row += is_own.to(tl.int32)


@triton.jit(do_not_specialize=["top_k", "experts"])
def add_up(
    out: tensor, results: tensor, rows: tensor, ids: tensor, weights: tensor, top_k: int,
    experts: int, width: int, BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    end, total = (token + 1) * top_k, tl.zeros([BLOCK], tl.float32)
    pdl_wait(PDL)
    for first in range(0, top_k, IN_FLIGHT):
        for i in tl.static_range(IN_FLIGHT):
            pair = token * top_k + first + i
            counts = load_experts(ids, pair, end, experts) < experts
            row = pair if rows is None else tl.load(rows + pair, pair < end, 0).to(tl.int64)
            values = tl.load(results + row * width + columns, (columns < width) & counts, 0)
            total += values.to(tl.float32) * tl.load(weights + pair, counts, 0).to(tl.float32)
    tl.store(out + token * width + columns, total, columns < width)


@triton.jit(do_not_specialize=["top_k", "experts"])
def add_up_backward(
    d_results: tensor, d_weights: tensor, dy: tensor, results: tensor, rows: tensor, ids: tensor,
    weights: tensor, top_k: int, experts: int, width: int, BLOCK: constexpr,
) -> None:  # fmt: skip
    """A program takes one pair."""
    pair, total = tl.program_id(0).to(tl.int64), tl.zeros([BLOCK], tl.float32)
    counts = load_experts(ids, pair, pair + 1, experts) < experts
    row, weight = tl.load(rows + pair).to(tl.int64), tl.load(weights + pair, counts, 0)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        is_read = (columns < width) & counts
        gradient = tl.load(dy + pair // top_k * width + columns, is_read, 0).to(tl.float32)
        total += gradient * tl.load(results + row * width + columns, is_read, 0).to(tl.float32)
        tl.store(
            d_results + row * width + columns, gradient * weight.to(tl.float32), columns < width
        )
    tl.store(d_weights + pair, tl.sum(total))


@triton.jit
def load_experts(ids: tensor, pair: tensor, end: int, experts: int) -> tensor:
    """`experts` stands for none."""
    found = tl.load(ids + pair, pair < end, -1)
    return tl.where((found >= 0) & (found < experts), found, experts).to(tl.int32)
