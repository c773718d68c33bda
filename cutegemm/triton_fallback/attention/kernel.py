"""Attention over whole sequences. A program has one block of queries of one head.

Scores are kept in base 2, with an online softmax. Packed sequence `i` owns the blocks from
`starts[i] // BLOCK + i` on, which leaves room for its partial last block and needs no prefix sum.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.device import row_pointer

LOWEST = constexpr(-1e30)  # finite, so that a row with no keys yet gives no NaN


@triton.jit(do_not_specialize=["blocks", "pairs", "heads_in_l2", "count", "queries", "keys"])
def attend(
    out: tensor, q: tensor, k: tensor, v: tensor, k_map: tensor, v_map: tensor, k_scales: tensor,
    q_starts: tensor, k_starts: tensor, scale: float,
    blocks: int, pairs: int, heads_in_l2: int, count: int, queries: int, keys: int,
    out_strides: tl.tuple, q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    SPEC: constexpr,
) -> None:  # fmt: skip
    # The (batch, head) pairs whose keys fit in L2 run together. Among them the last queries go
    # first, because they take the longest.
    section = tl.program_id(0) // (heads_in_l2 * blocks)
    within = tl.program_id(0) % (heads_in_l2 * blocks)
    size = tl.minimum(heads_in_l2, pairs - section * heads_in_l2)
    pair, block = section * heads_in_l2 + within % size, blocks - 1 - within // size
    batch, head = pair // SPEC.heads, pair % SPEC.heads
    kv_head = head // SPEC.group
    if k_scales is not None:
        k_scales += (pair // SPEC.group).to(tl.int64) * (keys // SPEC.tile_kv + count)
    first_query, first_key = 0, 0
    if q_starts is not None:
        sequence, block = find_sequence(q_starts, count, block, SPEC.tile_q)
        first_query, queries = bounds(q_starts, sequence, queries)
        first_key, keys = bounds(k_starts, sequence, keys)
        if (block < 0) | (block * SPEC.tile_q >= queries):
            return
        if k_scales is not None:
            k_scales += first_key // SPEC.tile_kv + sequence

    rows, dims = block * SPEC.tile_q + tl.arange(0, SPEC.tile_q), tl.arange(0, SPEC.padded_dim)
    in_bounds = (rows < queries)[:, None] & (dims < SPEC.head_dim)[None, :]
    query = tl.load(
        row_pointer(q, q_strides, batch, first_query + rows, head)[:, None] + dims, in_bounds, 0
    )
    score_scale = tl.full(rows.shape, 1.4426950408889634, tl.float32) * tl.abs(scale)
    if SPEC.negative:  # the maximum is taken before the scale
        query = -query
    if k_scales is not None:
        query, row_scales = quantize_block(query.to(tl.float32), k.dtype.element_ty, 1)
        score_scale *= row_scales

    # Every row sees the keys before `unmasked_end`, so those need no mask.
    last_keys = rows + keys - queries if SPEC.causal else tl.zeros_like(rows) + keys - 1
    first_diagonal = block * SPEC.tile_q + keys - queries if SPEC.causal else keys - 1
    unmasked_end = (
        tl.maximum(tl.minimum(first_diagonal + 1, keys), 0) // SPEC.tile_kv * SPEC.tile_kv
    )
    end = tl.minimum(first_diagonal + SPEC.tile_q, keys) if SPEC.causal else keys
    k_blocks = (k_map, row_pointer(k, k_strides, batch, first_key, kv_head), k_strides[1])
    v_blocks = (v_map, row_pointer(v, v_strides, batch, first_key, kv_head), v_strides[1])
    origin = batch, first_key, kv_head

    acc, row_sum = tl.zeros(query.shape, tl.float32), tl.zeros(rows.shape, tl.float32)
    row_max = tl.full(rows.shape, LOWEST, tl.float32)
    for start in range(0, unmasked_end, SPEC.tile_kv):
        scores = tl.dot(query, load_keys(k_blocks, origin, start, None, SPEC).T)
        p, rescale, row_sum, row_max = update_softmax(
            scores, row_sum, row_max, score_scale, k_scales, start, None, SPEC
        )
        acc = accumulate_pv(acc, rescale, p, load_keys(v_blocks, origin, start, None, SPEC), SPEC)
    for start in tl.range(unmasked_end, end, SPEC.tile_kv, num_stages=SPEC.masked_stages):
        scores = tl.dot(query, load_keys(k_blocks, origin, start, keys, SPEC).T)
        p, rescale, row_sum, row_max = update_softmax(
            scores, row_sum, row_max, score_scale, k_scales, start, last_keys, SPEC
        )
        acc = accumulate_pv(acc, rescale, p, load_keys(v_blocks, origin, start, keys, SPEC), SPEC)

    target = row_pointer(out, out_strides, batch, first_query + rows, head)[:, None] + dims
    tl.store(target, acc * tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None], in_bounds)


@triton.jit
def load_keys(blocks: tl.tuple, origin: tl.tuple, start: int, keys: int, SPEC: constexpr) -> tensor:
    """A block of keys or values, with zeros past `keys`. TMA cannot stop where a sequence ends."""
    tensor_map, first, stride = blocks
    if tensor_map is not None and (keys is None or not SPEC.packed):
        block = tensor_map.load([origin[0], origin[1] + start, origin[2], 0])
        block = block.reshape(block.shape[1], block.shape[3])
    else:
        steps, dims = tl.arange(0, SPEC.tile_kv)[:, None], tl.arange(0, SPEC.padded_dim)[None, :]
        in_bounds = dims < SPEC.head_dim
        if keys is not None:
            in_bounds &= start + steps < keys
        first += tl.cast(start, tl.int64) * stride
        block = tl.load(first + (steps.to(tl.int64) * stride + dims), in_bounds, 0.0)
    return block


@triton.jit
def update_softmax(
    scores: tensor, row_sum: tensor, row_max: tensor, score_scale: tensor, k_scales: tensor,
    start: int, last_keys: tensor, SPEC: constexpr,
) -> tl.tuple:  # fmt: skip
    """A block's probabilities, the factor for earlier results, and the new row_sum and row_max."""
    if k_scales is not None:
        score_scale *= tl.load(k_scales + start // SPEC.tile_kv)
    scores = scores.to(tl.float32)
    if last_keys is None:
        new_max = tl.maximum(row_max, tl.max(scores, 1) * score_scale)
        scores *= score_scale[:, None]
    else:
        seen = (start + tl.arange(0, SPEC.tile_kv))[None, :] <= last_keys[:, None]
        scores = tl.where(seen, scores * score_scale[:, None], -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
    p, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
    return p, rescale, row_sum * rescale + tl.sum(p, 1), new_max


@triton.jit
def accumulate_pv(
    acc: tensor, rescale: tensor, p: tensor, values: tensor, SPEC: constexpr
) -> tensor:
    acc *= rescale[:, None]
    if SPEC.fp16_acc:  # it covers one block only, and is scaled down so that it cannot overflow
        partial_acc = tl.dot((p * (1 / SPEC.tile_kv)).to(tl.float16), values, out_dtype=tl.float16)
        acc += partial_acc.to(tl.float32) * SPEC.tile_kv
    else:
        acc = tl.dot(p.to(values.dtype), values, acc)
    return acc


@triton.jit
def quantize_block(values: tensor, DTYPE: constexpr, AXIS: constexpr) -> tl.tuple:
    """Quantises to INT8 or FP8, with a scale for each row, or with one scale if AXIS is None."""
    LARGEST: constexpr = 127.0 if tl.int8 == DTYPE else 240.0  # both kinds of E4M3 hold 240
    # The sum is zero, unless it passes on a NaN that the maximum would drop.
    scale = tl.maximum(tl.max(tl.abs(values), AXIS), 1e-10) / LARGEST + tl.sum(values * 0, AXIS)
    values = values / (scale if AXIS is None else scale[:, None])
    if tl.int8 == DTYPE:
        values = tl.floor(values + 0.5)
    return values.to(DTYPE), scale


@triton.jit
def average_keys(
    means: tensor, k: tensor, starts: tensor, keys: int, strides: tl.tuple, HEAD_DIM: constexpr
) -> None:
    """A program takes 16 channels of one head of one sequence."""
    sequence, head, first = tl.program_id(0), tl.program_id(1), 0
    batch, dims = sequence, tl.program_id(2) * 16 + tl.arange(0, 16)
    if starts is not None:
        first, keys = bounds(starts, sequence, keys)
        batch *= 0
    acc = tl.zeros((1024, 16), tl.float32)
    for start in range(0, keys, 1024):
        rows = start + tl.arange(0, 1024)
        source = row_pointer(k, strides, batch, first + rows, head)[:, None] + dims
        acc += tl.load(source, (rows < keys)[:, None] & (dims < HEAD_DIM), 0).to(tl.float32)
    target = means + (sequence.to(tl.int64) * tl.num_programs(1) + head) * tl.num_programs(2) * 16
    tl.store(target + dims, tl.sum(acc, 0) / tl.maximum(keys, 1))


@triton.jit
def quantize_keys(
    out: tensor, scales: tensor, k: tensor, means: tensor, starts: tensor, count: int, keys: int,
    out_strides: tl.tuple, strides: tl.tuple, HEAD_DIM: constexpr, PADDED_DIM: constexpr,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """One scale for each block. Removing the mean shifts all of a query's scores alike."""
    blocks, head, first = keys // BLOCK + count, tl.program_id(1), 0
    batch, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    scales += (batch.to(tl.int64) * tl.num_programs(1) + head) * blocks + block
    sequence = batch
    if starts is not None:
        sequence, block = find_sequence(starts, count, block, BLOCK)
        first, keys = bounds(starts, sequence, keys)
    rows, dims = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, PADDED_DIM)
    in_bounds = ((rows >= 0) & (rows < keys))[:, None] & (dims < HEAD_DIM)[None, :]
    values = tl.load(
        row_pointer(k, strides, batch, first + rows, head)[:, None] + dims, in_bounds, 0
    )
    mean = tl.load(means + (sequence.to(tl.int64) * tl.num_programs(1) + head) * PADDED_DIM + dims)
    values, scale = quantize_block(
        tl.where(in_bounds, values - mean, 0.0), out.dtype.element_ty, None
    )
    tl.store(
        row_pointer(out, out_strides, batch, first + rows, head)[:, None] + dims, values, in_bounds
    )
    tl.store(scales, scale)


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
def bounds(starts: tensor, sequence: tensor, row_sum: int) -> tl.tuple:
    """A packed sequence's first position and length, clamped to the tensor."""
    first = tl.minimum(tl.maximum(tl.load(starts + sequence), 0), row_sum)
    return first, tl.minimum(tl.maximum(tl.load(starts + sequence + 1), first), row_sum) - first
