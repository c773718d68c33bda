"""Attention over whole sequences. A program has one block of queries of one head.

Scores are kept in base 2, and the softmax is rescaled as each block of keys comes in.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.narrow_keys_kernel import narrow
from cutegemm.triton_fallback.sequences import bounds, find_sequence, line_of

LOWEST = constexpr(-1e30)  # finite, so that a row with no keys yet gives no NaN


@triton.jit(do_not_specialize=["blocks", "pairs", "together", "count", "queries", "keys"])
def attend(
    out: tensor, q: tensor, k: tensor, v: tensor, k_map: tensor, v_map: tensor, k_scales: tensor,
    q_starts: tensor, k_starts: tensor, scale: float,
    blocks: int, pairs: int, together: int, count: int, queries: int, keys: int,
    out_strides: tl.tuple, q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    PLAN: constexpr,
) -> None:  # fmt: skip
    # So many pairs of a batch and a head run together that their keys fit in L2. Among
    # them the last queries go first, as they take the longest.
    section = tl.program_id(0) // (together * blocks)
    within = tl.program_id(0) % (together * blocks)
    size = tl.minimum(together, pairs - section * together)
    pair, block = section * together + within % size, blocks - 1 - within // size
    batch, head = pair // PLAN.heads, pair % PLAN.heads
    kv_head = head // PLAN.group
    if k_scales is not None:
        k_scales += (pair // PLAN.group).to(tl.int64) * (keys // PLAN.keys + count)
    first_query, first_key = 0, 0
    if q_starts is not None:
        sequence, block = find_sequence(q_starts, count, block, PLAN.queries)
        first_query, queries = bounds(q_starts, sequence, queries)
        first_key, keys = bounds(k_starts, sequence, keys)
        if (block < 0) | (block * PLAN.queries >= queries):
            return
        if k_scales is not None:
            k_scales += first_key // PLAN.keys + sequence

    rows, dims = block * PLAN.queries + tl.arange(0, PLAN.queries), tl.arange(0, PLAN.padded)
    inside = (rows < queries)[:, None] & (dims < PLAN.size)[None, :]
    query = tl.load(
        line_of(q, q_strides, batch, first_query + rows, head)[:, None] + dims, inside, 0
    )
    factor = tl.full(rows.shape, 1.4426950408889634, tl.float32) * tl.abs(scale)
    if PLAN.negative:  # the maximum is taken before the scale
        query = -query
    if k_scales is not None:
        query, row_scales = narrow(query.to(tl.float32), k.dtype.element_ty, 1)
        factor *= row_scales

    # Every row sees the keys before `whole`, so those need no mask.
    last = rows + keys - queries if PLAN.causal else tl.zeros_like(rows) + keys - 1
    top = block * PLAN.queries + keys - queries if PLAN.causal else keys - 1
    whole = tl.maximum(tl.minimum(top + 1, keys), 0) // PLAN.keys * PLAN.keys
    end = tl.minimum(top + PLAN.queries, keys) if PLAN.causal else keys
    k_blocks = (k_map, line_of(k, k_strides, batch, first_key, kv_head), k_strides[1])
    v_blocks = (v_map, line_of(v, v_strides, batch, first_key, kv_head), v_strides[1])
    corner = batch, first_key, kv_head

    sums, total = tl.zeros(query.shape, tl.float32), tl.zeros(rows.shape, tl.float32)
    peak = tl.full(rows.shape, LOWEST, tl.float32)
    for start in range(0, whole, PLAN.keys):
        scores = tl.dot(query, load_keys(k_blocks, corner, start, None, PLAN).T)
        weights, fade, total, peak = weigh(scores, total, peak, factor, k_scales, start, None, PLAN)
        sums = add_values(sums, fade, weights, load_keys(v_blocks, corner, start, None, PLAN), PLAN)
    for start in tl.range(whole, end, PLAN.keys, num_stages=PLAN.edge_stages):
        scores = tl.dot(query, load_keys(k_blocks, corner, start, keys, PLAN).T)
        weights, fade, total, peak = weigh(scores, total, peak, factor, k_scales, start, last, PLAN)
        sums = add_values(sums, fade, weights, load_keys(v_blocks, corner, start, keys, PLAN), PLAN)

    target = line_of(out, out_strides, batch, first_query + rows, head)[:, None] + dims
    tl.store(target, sums * tl.where(total == 0, 0.0, 1 / total)[:, None], inside)


@triton.jit
def load_keys(blocks: tl.tuple, corner: tl.tuple, start: int, keys: int, PLAN: constexpr) -> tensor:
    """A block of keys or values, with zeros past `keys`. TMA knows no packed sequence's end."""
    tensor_map, first, stride = blocks
    if tensor_map is not None and (keys is None or not PLAN.packed):
        block = tensor_map.load([corner[0], corner[1] + start, corner[2], 0])
        block = block.reshape(block.shape[1], block.shape[3])
    else:
        steps, dims = tl.arange(0, PLAN.keys)[:, None], tl.arange(0, PLAN.padded)[None, :]
        inside = dims < PLAN.size
        if keys is not None:
            inside &= start + steps < keys
        first += tl.cast(start, tl.int64) * stride
        block = tl.load(first + (steps.to(tl.int64) * stride + dims), inside, 0.0)
    return block


@triton.jit
def weigh(
    scores: tensor, total: tensor, peak: tensor, factor: tensor, k_scales: tensor, start: int,
    last: tensor, PLAN: constexpr,
) -> tl.tuple:  # fmt: skip
    """A block's weights, how much all earlier ones fade, and the new total and highest score."""
    if k_scales is not None:
        factor *= tl.load(k_scales + start // PLAN.keys)
    scores = scores.to(tl.float32)
    if last is None:
        new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
        scores *= factor[:, None]
    else:
        seen = (start + tl.arange(0, PLAN.keys))[None, :] <= last[:, None]
        scores = tl.where(seen, scores * factor[:, None], -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    return weights, fade, total * fade + tl.sum(weights, 1), new_peak


@triton.jit
def add_values(
    sums: tensor, fade: tensor, weights: tensor, values: tensor, PLAN: constexpr
) -> tensor:
    sums *= fade[:, None]
    if PLAN.half_sums:  # over one block only, and scaled down so that they cannot overflow
        part = tl.dot((weights * (1 / PLAN.keys)).to(tl.float16), values, out_dtype=tl.float16)
        sums += part.to(tl.float32) * PLAN.keys
    else:
        sums = tl.dot(weights.to(values.dtype), values, sums)
    return sums
