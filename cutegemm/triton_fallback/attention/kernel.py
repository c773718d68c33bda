"""Attention over whole sequences. A program has one block of queries of one head.

Scores are kept in base 2, with an online softmax. Packed sequence `i` owns the blocks from
`starts[i] // BLOCK + i` on, which leaves room for its partial last block and needs no prefix sum.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.core import attention
from cutegemm.triton_fallback.attention.softmax import (
    LOG2_E,
    LOWEST,
    apply_softcap,
    load_sinks,
    normalize,
)
from cutegemm.triton_fallback.device import row_pointer

HUGE_SCORE = constexpr(attention.HUGE_SCORE)
SIZES = ["window", "blocks", "pairs", "heads_in_l2", "count", "queries", "keys"]


@triton.jit(do_not_specialize=SIZES)
def attend(
    out: tensor, q: tensor, k: tensor, v: tensor, k_map: tensor, v_map: tensor, k_scales: tensor,
    k_means: tensor, q_starts: tensor, k_starts: tensor, window: tensor, softcap: tensor,
    sinks: tensor, key_mask: tensor, lse: tensor, scale: float,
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
    if key_mask is not None:
        key_mask += batch.to(tl.int64) * keys
    if lse is not None:
        lse += batch.to(tl.int64) * queries * SPEC.heads + head
    first_query, first_key, sequence = 0, 0, batch
    if q_starts is not None:
        sequence, block = find_sequence(q_starts, count, block, SPEC.tile_q)
        first_query, queries = bounds(q_starts, sequence, queries)
        first_key, keys = bounds(k_starts, sequence, keys)
        if (block < 0) | (block * SPEC.tile_q >= queries):
            return
        if k_scales is not None:
            k_scales += first_key // SPEC.tile_kv + sequence
        if key_mask is not None:
            key_mask += first_key

    rows, dims = block * SPEC.tile_q + tl.arange(0, SPEC.tile_q), tl.arange(0, SPEC.padded_dim)
    in_bounds = (rows < queries)[:, None] & (dims < SPEC.head_dim)[None, :]
    query = tl.load(
        row_pointer(q, q_strides, batch, first_query + rows, head)[:, None] + dims, in_bounds, 0
    )
    score_scale = tl.full(rows.shape, LOG2_E, tl.float32) * tl.abs(scale)
    if SPEC.negative:  # the maximum is taken before the scale
        query = -query
    offsets = None  # what removing the keys' mean took from each row's scores, if that matters
    if k_means is not None:
        k_means += (sequence.to(tl.int64) * (SPEC.heads // SPEC.group) + kv_head) * SPEC.padded_dim
        offsets = tl.sum(query.to(tl.float32) * tl.load(k_means + dims), 1) * score_scale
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
    scoring, mask = (query, score_scale, k_scales, softcap), (keys, last_keys, window, key_mask)
    inputs = k_blocks, v_blocks, origin, scoring, mask

    v_dims, row_max = tl.arange(0, SPEC.padded_v_dim), tl.full(rows.shape, LOWEST, tl.float32)
    state = tl.zeros((rows.shape[0], v_dims.shape[0]), tl.float32), tl.zeros_like(row_max), row_max
    unmasked_start = 0
    if window is not None:  # the blocks that the window's edge crosses need a mask too
        edge = tl.maximum(first_diagonal + 1 - window, 0) // SPEC.tile_kv * SPEC.tile_kv
        edge_end = tl.cdiv(tl.maximum(first_diagonal + SPEC.tile_q - window, 0), SPEC.tile_kv)
        unmasked_start = tl.minimum(edge_end * SPEC.tile_kv, unmasked_end)
        for start in tl.range(edge, unmasked_start, SPEC.tile_kv, num_stages=SPEC.masked_stages):
            state = attend_to_block(state, inputs, offsets, start, True, SPEC)
    for start in range(unmasked_start, unmasked_end, SPEC.tile_kv):
        state = attend_to_block(state, inputs, offsets, start, key_mask is not None, SPEC)
    for start in tl.range(unmasked_end, end, SPEC.tile_kv, num_stages=SPEC.masked_stages):
        state = attend_to_block(state, inputs, offsets, start, True, SPEC)

    acc, row_sum, row_max = state
    if offsets is not None and softcap is None:
        row_max += offsets
    factors, logs = normalize(row_max, row_sum, None if sinks is None else load_sinks(sinks, head))
    target = row_pointer(out, out_strides, batch, first_query + rows, head)[:, None] + v_dims
    tl.store(target, acc * factors[:, None], (rows < queries)[:, None] & (v_dims < SPEC.v_dim))
    if lse is not None:
        tl.store(
            lse + (first_query + rows).to(tl.int64) * SPEC.heads, logs / LOG2_E, rows < queries
        )


@triton.jit
def attend_to_block(
    state: tl.tuple, inputs: tl.tuple, offsets: tensor, start: int, MASKED: constexpr,
    SPEC: constexpr,
) -> tl.tuple:  # fmt: skip
    """Adds a block of keys to the output, row_sum and row_max."""
    acc, row_sum, row_max = state
    k_blocks, v_blocks, origin, scoring, mask = inputs
    query, scale, k_scales, softcap = scoring
    is_key = None
    if MASKED:
        keys, last_keys, window, key_mask = mask
        columns = start + tl.arange(0, SPEC.tile_kv)
        is_key, seen = columns < keys, columns[None, :] <= last_keys[:, None]
        if window is not None:
            seen &= columns[None, :] > (last_keys - window)[:, None]
        if key_mask is not None:
            is_key = tl.load(key_mask + columns, is_key, 0) != 0
            seen &= is_key[None, :]
    k = load_keys(k_blocks, origin, start, is_key, SPEC.head_dim, SPEC.padded_dim, SPEC)
    scores = tl.dot(query, k.T).to(tl.float32)
    if k_scales is not None:
        scale *= tl.load(k_scales + start // SPEC.tile_kv)
    if not MASKED and softcap is None:
        new_max, p = exponentiate(scores, scale, row_max)
    else:
        scores *= scale[:, None]
        if softcap is not None:
            scores = apply_softcap(
                scores if offsets is None else scores + offsets[:, None], softcap
            )
        if MASKED:
            scores = tl.where(seen, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p = tl.exp2(scores - new_max[:, None])

    rescale, block_sum = tl.exp2(row_max - new_max), tl.sum(p, 1)
    v = load_keys(v_blocks, origin, start, is_key, SPEC.v_dim, SPEC.padded_v_dim, SPEC)
    acc *= rescale[:, None]
    if SPEC.fp16_acc:  # weights that sum to a half can neither overflow FP16 nor all vanish
        total = 2 * tl.maximum(block_sum, 1e-30)[:, None]
        acc += tl.dot((p * (1 / total)).to(tl.float16), v, out_dtype=tl.float16) * total
    else:
        acc = tl.dot(p.to(v.dtype), v, acc)
    return acc, row_sum * rescale + block_sum, new_max


@triton.jit
def exponentiate(scores: tensor, scale: tensor, row_max: tensor) -> tl.tuple:
    """The new row_max and the probabilities, with one FMA for each score: see `HUGE_SCORE`."""
    block_max = tl.max(scores, 1)
    row_max = tl.maximum(row_max, block_max * scale)
    power = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    exact = tl.where(block_max * scale == row_max, -block_max * power, -float("inf"))
    is_huge = tl.abs(row_max) > HUGE_SCORE
    scale, offset = tl.where(is_huge, power, scale), tl.where(is_huge, exact, -row_max)
    return row_max, tl.exp2(scores * scale[:, None] + offset[:, None])


@triton.jit
def load_keys(
    blocks: tl.tuple, origin: tl.tuple, start: int, is_key: tensor, DIM: constexpr,
    PADDED_DIM: constexpr, SPEC: constexpr,
) -> tensor:  # fmt: skip
    """A block of keys or values, with zeros for the others. TMA cannot stop at a sequence's end."""
    tensor_map, first, stride = blocks
    if tensor_map is not None and (is_key is None or not SPEC.packed):
        block = tensor_map.load([origin[0], origin[1] + start, origin[2], 0])
        block = block.reshape(block.shape[1], block.shape[3])
    else:
        steps, dims = tl.arange(0, SPEC.tile_kv)[:, None], tl.arange(0, PADDED_DIM)[None, :]
        in_bounds = dims < DIM
        if is_key is not None:
            in_bounds &= is_key[:, None]
        first += tl.cast(start, tl.int64) * stride
        block = tl.load(first + (steps.to(tl.int64) * stride + dims), in_bounds, 0.0)
    return block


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
        is_before = tl.maximum(tl.load(starts + middle), 0) // BLOCK + middle <= block
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    return low, block - (tl.maximum(tl.load(starts + low), 0) // BLOCK + low)


@triton.jit
def bounds(starts: tensor, sequence: tensor, total: int) -> tl.tuple:
    """A packed sequence's first position and length, clamped to the tensor."""
    first = tl.minimum(tl.maximum(tl.load(starts + sequence), 0), total)
    return first, tl.minimum(tl.maximum(tl.load(starts + sequence + 1), first), total) - first
