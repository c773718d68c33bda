"""Attention of a few queries over a KV cache, and the appending of keys and values to it.

A program takes one split of a sequence's keys for one KV head, with all that head's queries as
the rows of one tile. A cache comes as (data, scale, shift), with the strides of each.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.attention.softmax import (
    LOG2_E,
    LOWEST,
    apply_softcap,
    load_sinks,
    normalize,
)
from cutegemm.triton_fallback.device import dequant, encode_fp8, pdl_wait, row_pointer


@triton.jit(do_not_specialize=["window", "capacity", "page_count", "splits", "queries"])
def attend_to_cache(
    out: tensor, workspace: tensor, q: tensor, k: tl.tuple, v: tl.tuple, lengths: tensor,
    table: tensor, k_map: tensor, v_map: tensor, window: tensor, softcap: tensor, sinks: tensor,
    key_mask: tensor, lse: tensor, scale: float, capacity: int, page_count: int, splits: int,
    queries: int, q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, table_stride: int,
    SPEC: constexpr,
) -> None:  # fmt: skip
    ROWS: constexpr = SPEC.tile_q
    KEYS: constexpr = SPEC.tile_kv
    pdl_wait(SPEC.pdl)
    if SPEC.queries:
        queries = SPEC.queries
    pair, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    batch, kv_head = pair // SPEC.kv_heads, pair % SPEC.kv_heads
    rows, dims = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, SPEC.padded_dim)
    position, head = rows // SPEC.group, kv_head * SPEC.group + rows % SPEC.group
    in_bounds = (position < queries)[:, None] & (dims < SPEC.head_dim)[None, :]
    query = tl.load(row_pointer(q, q_strides, batch, position, head)[:, None] + dims, in_bounds, 0)
    length = tl.minimum(tl.maximum(tl.load(lengths + batch), 0), capacity)
    last_keys = length - queries + tl.minimum(position, queries - 1)
    # The splits share the blocks that some row of this tile sees.
    first_key, end = 0, tl.cdiv(length if SPEC.queries else tl.max(last_keys) + 1, KEYS)
    if window is not None:
        first_key = tl.maximum(tl.min(last_keys) + 1 - window, 0)
    blocks_per_split = tl.cdiv(tl.maximum(end - first_key // KEYS, 0), splits)
    first_block = first_key // KEYS + split * blocks_per_split
    end = tl.minimum(first_block + blocks_per_split, end)

    score_scale = tl.full((ROWS, 1), LOG2_E, tl.float32) * scale
    query_sum = tl.sum(query.to(tl.float32), 1, keep_dims=True) * score_scale
    if SPEC.fp8 is not None and query.dtype != tl.float16:
        # FP8 converts to FP16 at a quarter of the cost of BF16. A power of two brings q in range.
        power = power_of_two(tl.max(tl.abs(query.to(tl.float32)), 1, keep_dims=True)) - 8
        query, score_scale = (query * tl.exp2(-power)).to(tl.float16), score_scale * tl.exp2(power)

    v_dims = tl.arange(0, SPEC.padded_v_dim)
    acc = tl.zeros((ROWS, v_dims.shape[0] // (2 if SPEC.paired else 1)), tl.float32)
    odd_acc = acc
    p_sums = tl.zeros((ROWS, KEYS), tl.float32)
    shifts = tl.zeros((ROWS, KEYS), tl.float32)
    row_max = tl.full((ROWS, 1), LOWEST, tl.float32)
    if table is not None:  # it is read a block ahead, so that the loads can be pipelined
        table += batch.to(tl.int64) * table_stride
        ahead = first_block * KEYS + tl.arange(0, KEYS)
        pages = tl.load(table + ahead // SPEC.page_size, ahead < capacity, 0)
    for block in tl.range(first_block, end, num_stages=SPEC.stages):
        tl.assume(block >= 0)  # which makes the pages' arithmetic cheap
        # TMA cannot stop at the length, past which there may be NaN. So its last block moves back.
        start = block * KEYS if k_map is None else tl.minimum(block * KEYS, length - KEYS)
        keys = start + tl.arange(0, KEYS)
        cached = keys < length if k_map is None else keys >= block * KEYS
        if window is not None:
            cached &= keys >= first_key
        if key_mask is not None:
            cached &= tl.load(key_mask + batch.to(tl.int64) * capacity + keys, cached, 0) != 0
        if table is None:
            coord = batch, keys, kv_head
        else:
            cached &= (pages >= 0) & (pages < page_count)
            coord, later = (pages, keys % SPEC.page_size, kv_head), keys + KEYS
            pages = tl.load(table + later // SPEC.page_size, later < length, 0, volatile=True)
        values = load_values(k[0], k_map, k_strides[0], coord, start, cached, SPEC, False)
        scores = tl.dot(query, values.T) * score_scale
        if k[1] is not None:
            scores *= load_factors(k[1], k_strides[1], coord, cached)
        if k[2] is not None:
            scores += query_sum * load_factors(k[2], k_strides[2], coord, cached)
        if softcap is not None:
            scores = apply_softcap(scores, softcap)
        seen = cached[None, :] & (keys[None, :] <= last_keys[:, None])
        if window is not None:
            seen &= keys[None, :] > (last_keys - window)[:, None]
        scores = tl.where(seen, scores, -float("inf"))

        bounds = scores
        if v[1] is not None:  # with V's scale in the maximum, the scaled p fits FP16's range
            v_scales = load_factors(v[1], v_strides[1], coord, cached)
            bounds += power_of_two(v_scales)
        new_max = tl.maximum(row_max, tl.max(bounds, 1, keep_dims=True))
        p, rescale, row_max = tl.exp2(scores - new_max), tl.exp2(row_max - new_max), new_max
        p_sums = p_sums * rescale + p
        if v[2] is not None:
            shifts = shifts * rescale + p * load_factors(v[2], v_strides[2], coord, cached)
        if v[1] is not None:
            p *= v_scales
        values = load_values(v[0], v_map, v_strides[0], coord, start, cached, SPEC, True)
        if SPEC.paired:
            values, odd = dequant_pairs(values, constexpr(SPEC.fp8))
            odd_acc = tl.dot(p.to(tl.float16), odd, odd_acc * rescale)
        acc = tl.dot(p.to(values.dtype), values, acc * rescale)

    if SPEC.paired:
        acc = tl.interleave(acc, odd_acc)
    row_sum = tl.sum(p_sums, 1, keep_dims=True)
    if v[2] is not None:
        acc += tl.sum(shifts, 1, keep_dims=True)
    sink = None
    if sinks is not None:  # it counts in the first split alone
        sink = tl.where(split == 0, load_sinks(sinks, head)[:, None], -float("inf"))
    factors, logs = normalize(row_max, row_sum, sink)
    tokens = batch.to(tl.int64) * queries + position
    lines, is_query = (tokens * (SPEC.kv_heads * SPEC.group) + head)[:, None], position < queries
    if workspace is None:
        in_v_bounds = is_query[:, None] & (v_dims < SPEC.v_dim)
        tl.store(out + lines * SPEC.v_dim + v_dims, acc * factors, in_v_bounds)
        if lse is not None:
            tl.store(lse + lines, logs / LOG2_E, is_query[:, None])
    else:  # each split's own output, then its log-sum-exp
        target = workspace + (lines * splits + split) * (SPEC.padded_v_dim + 4)
        tl.store(target + v_dims, acc * factors, is_query[:, None])
        tl.store(target + SPEC.padded_v_dim, logs, is_query[:, None])


@triton.jit(do_not_specialize=["splits"])
def combine_splits(
    out: tensor, lse: tensor, workspace: tensor, splits: int, SPLITS: constexpr,
    HEAD_DIM: constexpr, PADDED_DIM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    line, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)[:, None]
    target, dims = workspace + (line * splits + split) * (PADDED_DIM + 4), tl.arange(0, PADDED_DIM)
    weights = tl.load(target + PADDED_DIM, split < splits, -float("inf"))
    values = tl.load(target + dims, split < splits, 0)
    largest = tl.maximum(tl.max(weights), LOWEST)
    weights = tl.exp2(weights - largest)
    factor, log = normalize(largest, tl.sum(weights), None)
    tl.store(out + line * HEAD_DIM + dims, tl.sum(values * weights, 0) * factor, dims < HEAD_DIM)
    if lse is not None:
        tl.store(lse + line, log / LOG2_E)


@triton.jit
def load_values(
    data: tensor, tensor_map: tensor, strides: tl.tuple, coord: tl.tuple, start: tensor,
    is_valid: tensor, SPEC: constexpr, IS_V: constexpr,
) -> tensor:  # fmt: skip
    if tensor_map is None:
        PACKING: constexpr = 2 if data.dtype.element_ty == tl.int16 else 1
        dims = tl.arange(0, (SPEC.padded_v_dim if IS_V else SPEC.padded_dim) // PACKING)
        source = row_pointer(data, strides, coord[0], coord[1], coord[2])[:, None] + dims
        in_bounds = is_valid[:, None] & (dims < (SPEC.v_dim if IS_V else SPEC.head_dim) // PACKING)
        values = tl.load(source, in_bounds, 0.0, eviction_policy="evict_first")
    else:
        values = tensor_map.load([coord[0], start, coord[2], 0])
        values = values.reshape(values.shape[1], values.shape[3])
    if values.dtype == tl.uint8:
        values = dequant(values, constexpr(SPEC.fp8))
    return values if SPEC.fp8 is None or values.dtype == tl.int16 else values.to(tl.float16)


@triton.jit
def dequant_pairs(pairs: tensor, DTYPE: constexpr) -> tl.tuple:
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
def load_factors(x: tensor, strides: tl.tuple, coord: tl.tuple, is_valid: tensor) -> tensor:
    """`[1, keys]` scales or shifts. With no strides, `x` is the number itself."""
    if strides is None:
        factors = tl.zeros((1, is_valid.shape[0]), tl.float32) + x
    else:
        source = row_pointer(x, strides, coord[0], coord[1], coord[2])
        factors = tl.load(source[None, :], is_valid[None, :], 0).to(tl.float32)
    return factors


@triton.jit
def power_of_two(x: tensor) -> tensor:
    """The exponent of each value, as a float, and no less than -60."""
    return tl.maximum(((x.to(tl.int32, bitcast=True) >> 23) & 255) - 127, -60).to(tl.float32)


@triton.jit(do_not_specialize=["capacity", "page_count", "count"])
def append(
    new_k: tensor, new_v: tensor, k: tl.tuple, v: tl.tuple, lengths: tensor, table: tensor,
    capacity: int, page_count: int, count: int, new_k_strides: tl.tuple, new_v_strides: tl.tuple,
    k_strides: tl.tuple, v_strides: tl.tuple, table_stride: int, SPEC: constexpr,
    WRITTEN: constexpr,
) -> None:  # fmt: skip
    """A program takes a few new positions of one head. `WRITTEN` has a bit for each factor."""
    blocks, head = tl.cdiv(count, SPEC.tile_q), tl.program_id(1)
    batch = tl.program_id(0) // blocks
    rows = tl.program_id(0) % blocks * SPEC.tile_q + tl.arange(0, SPEC.tile_q)
    keys = tl.load(lengths + batch) - count + rows
    is_valid = (rows < count) & (keys >= 0) & (keys < capacity)
    if table is None:
        coord = batch, keys, head
    else:
        pages = tl.load(
            table + batch.to(tl.int64) * table_stride + keys // SPEC.page_size, is_valid, 0
        )
        is_valid &= (pages >= 0) & (pages < page_count)
        coord = pages, keys % SPEC.page_size, head
    source = row_pointer(new_k, new_k_strides, batch, rows, head)
    write(source, k, k_strides, coord, is_valid, SPEC, SPEC.head_dim, SPEC.padded_dim, WRITTEN & 3)
    source = row_pointer(new_v, new_v_strides, batch, rows, head)
    write(source, v, v_strides, coord, is_valid, SPEC, SPEC.v_dim, SPEC.padded_v_dim, WRITTEN >> 2)


@triton.jit
def write(
    source: tensor, cache: tl.tuple, strides: tl.tuple, coord: tl.tuple, is_valid: tensor,
    SPEC: constexpr, DIM: constexpr, PADDED_DIM: constexpr, WRITTEN: constexpr,
) -> None:  # fmt: skip
    dims = tl.arange(0, PADDED_DIM)
    in_bounds = is_valid[:, None] & (dims < DIM)
    values = tl.load(source[:, None] + dims, in_bounds, 0)
    if SPEC.fp8 is not None:
        values = values.to(tl.float32)
        if WRITTEN & 2:
            high = tl.max(tl.where(in_bounds, values, -float("inf")), 1)
            low = tl.min(tl.where(in_bounds, values, float("inf")), 1)
            values -= store_factors(cache[2], strides[2], coord, is_valid, 0.5 * high + 0.5 * low)
        elif cache[2] is not None:
            values -= load_factors(cache[2], strides[2], coord, is_valid).T
        if WRITTEN & 1:
            amax = tl.maximum(tl.max(tl.where(in_bounds, tl.abs(values), 0.0), 1), 1e-10)
            scale = store_factors(
                cache[1], strides[1], coord, is_valid, tl.div_rn(amax, SPEC.largest)
            )
            values = tl.div_rn(values, scale)
        elif cache[1] is not None:
            values = tl.div_rn(values, load_factors(cache[1], strides[1], coord, is_valid).T)
        values = encode_fp8(values, constexpr(SPEC.fp8))
    tl.store(
        row_pointer(cache[0], strides[0], coord[0], coord[1], coord[2])[:, None] + dims,
        values,
        in_bounds,
    )


@triton.jit
def store_factors(
    x: tensor, strides: tl.tuple, coord: tl.tuple, is_valid: tensor, factors: tensor
) -> tensor:
    """Stores scales or shifts, and returns them as they will be read back."""
    stored = factors.to(x.dtype.element_ty)
    tl.store(row_pointer(x, strides, coord[0], coord[1], coord[2]), stored, is_valid)
    return stored.to(tl.float32)[:, None]
