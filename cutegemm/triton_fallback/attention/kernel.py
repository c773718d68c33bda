"""Attention over whole sequences. A program has one block of queries of one head.

Scores are kept in base 2, with an online softmax.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.core import attention
from cutegemm.triton_fallback.attention.inputs_kernel import bounds, find_sequence, quantize_block
from cutegemm.triton_fallback.attention.softmax import (
    LOG2_E,
    LOWEST,
    apply_softcap,
    load_sinks,
    normalize,
)
from cutegemm.triton_fallback.device import row_pointer

HUGE_SCORE, LARGEST_P = constexpr(attention.HUGE_SCORE), constexpr(2.0**attention.FP8_P_POWER)
SIZES = ["window", "blocks", "pairs", "heads_in_l2", "count", "queries", "keys"]


@triton.jit(do_not_specialize=SIZES)
def attend(
    out: tensor, q: tensor, k: tensor, v: tensor, k_map: tensor, v_map: tensor, k_scales: tensor,
    k_means: tensor, v_scales: tensor, q_starts: tensor, k_starts: tensor, window: tensor,
    softcap: tensor, sinks: tensor, key_mask: tensor, lse: tensor, scale: float,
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
    v_block = batch.to(tl.int64) * (keys // SPEC.tile_kv + count)
    if key_mask is not None:
        key_mask += batch.to(tl.int64) * keys
    if lse is not None:
        lse += batch.to(tl.int64) * queries * SPEC.heads + head
    first_query, first_key, sequence = 0, 0, batch
    if q_starts is not None:
        sequence, block = find_sequence(q_starts, count, block, SPEC.tile_q)
        first_query, queries = bounds(q_starts, sequence)
        first_key, keys = bounds(k_starts, sequence)
        if (block < 0) | (block * SPEC.tile_q >= queries):
            return
        if k_scales is not None:
            k_scales += first_key // SPEC.tile_kv + sequence
        v_block += first_key // SPEC.tile_kv + sequence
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
    if SPEC.fp8_pv:  # as [block][head][channel][key]
        v += (v_block * (SPEC.heads // SPEC.group) + kv_head) * (SPEC.padded_v_dim * SPEC.tile_kv)
    else:
        v = row_pointer(v, v_strides, batch, first_key, kv_head)
    v_blocks = (v_map, v, v_strides[1])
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
    if SPEC.fp8_pv:
        v_scales += (sequence.to(tl.int64) * (SPEC.heads // SPEC.group) + kv_head) * v_dims.shape[0]
        acc *= tl.load(v_scales + v_dims)[None, :]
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
    acc *= rescale[:, None]
    if SPEC.fp8_pv:  # P is relative to its own block's maximum, so small probabilities survive
        dims, steps = tl.arange(0, SPEC.padded_v_dim), tl.arange(0, SPEC.tile_kv)
        first = v_blocks[1] + tl.cast(start, tl.int64) * (SPEC.heads // SPEC.group * dims.shape[0])
        v = tl.load(first + dims[None, :] * SPEC.tile_kv + steps[:, None])
    else:
        v = load_keys(v_blocks, origin, start, is_key, SPEC.v_dim, SPEC.padded_v_dim, SPEC)
    if SPEC.fp8_pv:
        unit = tl.maximum(tl.max(p, 1), 1e-30)[:, None] / LARGEST_P
        acc += tl.dot((p * (1 / unit)).to(v.dtype), v) * unit
    elif SPEC.fp16_acc:  # weights that sum to a half can neither overflow FP16 nor all vanish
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
