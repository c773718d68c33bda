"""Attention of a few queries over a KV cache.

A program takes one part of a sequence's keys for one KV head, with all that head's queries as
the rows of one tile. A cache comes as (data, scale, shift), with the strides of each.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.attention_kernel import LOWEST
from cutegemm.triton_fallback.numbers import decode
from cutegemm.triton_fallback.overlap import overlap_launches
from cutegemm.triton_fallback.sequences import line_of


@triton.jit(do_not_specialize=["capacity", "splits"])
def attend_to_cache(
    out: tensor, parts: tensor, q: tensor, k: tl.tuple, v: tl.tuple, lengths: tensor,
    table: tensor, k_map: tensor, v_map: tensor, scale: float, capacity: int, splits: int,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, table_stride: int,
    PLAN: constexpr,
) -> None:  # fmt: skip
    ROWS: constexpr = PLAN.rows
    KEYS: constexpr = PLAN.keys
    overlap_launches(PLAN.overlaps)
    pair, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    batch, kv_head = pair // PLAN.kv_heads, pair % PLAN.kv_heads
    rows, dims = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, PLAN.padded)
    position, head = rows // PLAN.group, kv_head * PLAN.group + rows % PLAN.group
    inside = (position < PLAN.queries)[:, None] & (dims < PLAN.size)[None, :]
    query = tl.load(line_of(q, q_strides, batch, position, head)[:, None] + dims, inside, 0)
    length = tl.minimum(tl.load(lengths + batch), capacity)
    share = tl.cdiv(tl.maximum(length, 0), splits * KEYS)
    end = tl.minimum((split + 1) * share, tl.cdiv(length, KEYS))
    last = length - PLAN.queries + tl.minimum(position, PLAN.queries - 1)

    factor = tl.full((ROWS, 1), 1.4426950408889634, tl.float32) * scale
    query_sum = tl.sum(query.to(tl.float32), 1, keep_dims=True) * factor
    if PLAN.fp8 is not None and query.dtype != tl.float16:
        # FP8 widens to FP16 at a quarter of the cost of BF16. A power of two brings q in range.
        size = power_of_two(tl.max(tl.abs(query.to(tl.float32)), 1, keep_dims=True)) - 8
        query, factor = (query * tl.exp2(-size)).to(tl.float16), factor * tl.exp2(size)

    sums = tl.zeros((ROWS, dims.shape[0] // (2 if PLAN.paired else 1)), tl.float32)
    odd_sums = sums
    totals = tl.zeros((ROWS, KEYS), tl.float32)
    shifts = tl.zeros((ROWS, KEYS), tl.float32)
    peak = tl.full((ROWS, 1), LOWEST, tl.float32)
    if table is not None:  # read a block ahead, or the loads that need it could not be early
        table += batch.to(tl.int64) * table_stride
        ahead = split * share * KEYS + tl.arange(0, KEYS)
        pages = tl.load(table + ahead // PLAN.page, ahead < capacity, 0)
    for block in tl.range(split * share, end, num_stages=PLAN.stages):
        tl.assume(block >= 0)  # which makes the pages' arithmetic cheap
        # TMA cannot stop at the length, past which may lie NaN. So its last block moves back.
        start = block * KEYS if k_map is None else tl.minimum(block * KEYS, length - KEYS)
        keys = start + tl.arange(0, KEYS)
        cached = keys < length if k_map is None else keys >= block * KEYS
        if table is None:
            place = batch, keys, kv_head
        else:
            place, later = (pages, keys % PLAN.page, kv_head), keys + KEYS
            pages = tl.load(table + later // PLAN.page, later < length, 0, volatile=True)
        values = load_values(k[0], k_map, k_strides[0], place, start, cached, PLAN)
        scores = tl.dot(query, values.T) * factor
        if k[1] is not None:
            scores *= load_factors(k[1], k_strides[1], place, cached)
        if k[2] is not None:
            scores += query_sum * load_factors(k[2], k_strides[2], place, cached)
        scores = tl.where(cached[None, :] & (keys[None, :] <= last[:, None]), scores, -float("inf"))

        heights = scores
        if v[1] is not None:  # with V's scale in the peak, the scaled weights suit FP16's range
            v_scales = load_factors(v[1], v_strides[1], place, cached)
            heights += power_of_two(v_scales)
        new_peak = tl.maximum(peak, tl.max(heights, 1, keep_dims=True))
        weights, fade, peak = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak), new_peak
        totals = totals * fade + weights
        if v[2] is not None:
            shifts = shifts * fade + weights * load_factors(v[2], v_strides[2], place, cached)
        if v[1] is not None:
            weights *= v_scales
        values = load_values(v[0], v_map, v_strides[0], place, start, cached, PLAN)
        if PLAN.paired:
            values, odd = widen_pairs(values, constexpr(PLAN.fp8))
            odd_sums = tl.dot(weights.to(tl.float16), odd, odd_sums * fade)
        sums = tl.dot(weights.to(values.dtype), values, sums * fade)

    if PLAN.paired:
        sums = tl.interleave(sums, odd_sums)
    total = tl.sum(totals, 1, keep_dims=True)
    if v[2] is not None:
        sums += tl.sum(shifts, 1, keep_dims=True)
    sums *= tl.where(total == 0, 0.0, 1 / total)
    tokens = batch.to(tl.int64) * PLAN.queries + position
    lines = (tokens * (PLAN.kv_heads * PLAN.group) + head)[:, None]
    if parts is None:
        tl.store(out + lines * PLAN.size + dims, sums, inside)
    else:  # each part's own result, then the logarithm of its weight
        part = parts + (lines * splits + split) * (PLAN.padded + 4)
        tl.store(part + dims, sums, (position < PLAN.queries)[:, None])
        weight = tl.where(total == 0, LOWEST, peak + tl.log2(total))
        tl.store(part + PLAN.padded, weight, (position < PLAN.queries)[:, None])


@triton.jit(do_not_specialize=["splits"])
def merge_parts(
    out: tensor, parts: tensor, splits: int, SPLITS: constexpr, SIZE: constexpr, PADDED: constexpr,
    OVERLAPS: constexpr,
) -> None:  # fmt: skip
    overlap_launches(OVERLAPS)
    line, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)[:, None]
    part, dims = parts + (line * splits + split) * (PADDED + 4), tl.arange(0, PADDED)
    weights = tl.load(part + PADDED, split < splits, -float("inf"))
    values = tl.load(part + dims, split < splits, 0)
    weights = tl.exp2(weights - tl.max(weights))
    tl.store(out + line * SIZE + dims, tl.sum(values * weights, 0) / tl.sum(weights), dims < SIZE)


@triton.jit
def load_values(
    data: tensor, tensor_map: tensor, strides: tl.tuple, place: tl.tuple, start: tensor,
    wanted: tensor, PLAN: constexpr,
) -> tensor:  # fmt: skip
    if tensor_map is None:
        PACKING: constexpr = 2 if data.dtype.element_ty == tl.int16 else 1
        dims = tl.arange(0, PLAN.padded // PACKING)
        source = line_of(data, strides, place[0], place[1], place[2])[:, None] + dims
        inside = wanted[:, None] & (dims < PLAN.size // PACKING)
        values = tl.load(source, inside, 0.0, eviction_policy="evict_first")
    else:
        values = tensor_map.load([place[0], start, place[2], 0])
        values = values.reshape(values.shape[1], values.shape[3])
    if values.dtype == tl.uint8:
        values = decode(values, constexpr(PLAN.fp8))
    return values if PLAN.fp8 is None or values.dtype == tl.int16 else values.to(tl.float16)


@triton.jit
def widen_pairs(pairs: tensor, DTYPE: constexpr) -> tl.tuple:
    """The even and odd channels. V must be transposed, which is quick only in units of 16 bits."""
    CONVERT: constexpr = (
        "cvt.rn.f16x2.e4m3x2" if DTYPE == "float8_e4m3fn" else "cvt.rn.f16x2.e5m2x2"
    )
    SPLIT: constexpr = (
        "{ .reg .b32 t; .reg .b16 x, y; prmt.b32 t, $2, 0, 0x3120; mov.b32 {x, y}, t; "
    )
    code: constexpr = SPLIT + CONVERT + " $0, x; " + CONVERT + " $1, y; }"
    return tl.inline_asm_elementwise(code, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2)


@triton.jit
def load_factors(x: tensor, strides: tl.tuple, place: tl.tuple, wanted: tensor) -> tensor:
    """`[1, keys]` scales or shifts. With no strides, `x` is the number itself."""
    if strides is None:
        factors = tl.zeros((1, wanted.shape[0]), tl.float32) + x
    else:
        source = line_of(x, strides, place[0], place[1], place[2])
        factors = tl.load(source[None, :], wanted[None, :], 0).to(tl.float32)
    return factors


@triton.jit
def power_of_two(x: tensor) -> tensor:
    """The exponent of each value, as a float, and no less than -60."""
    return tl.maximum(((x.to(tl.int32, bitcast=True) >> 23) & 255) - 127, -60).to(tl.float32)
