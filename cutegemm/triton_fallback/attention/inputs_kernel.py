"""What comes before attention: the bounds of packed sequences, and K and V in 8 bits.

Packed sequence `i` owns the blocks from `starts[i] // BLOCK + i` on, which leaves room for its
partial last block and needs no prefix sum.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.core.attention import LARGEST_8_BIT
from cutegemm.triton_fallback.device import load_block, maximum, pdl_wait, row_pointer

LARGEST_INT8, LARGEST_FP8 = (constexpr(LARGEST_8_BIT[x]) for x in ("int8", "float8_e4m3fn"))
SAMPLES = constexpr(1024)


@triton.jit(do_not_specialize=["count", "queries", "keys"])
def bound_sequences(
    q_starts: tensor, k_starts: tensor, given_q: tensor, given_k: tensor, out: tensor, lse: tensor,
    sinks: tensor, q_stride: int, k_stride: int, count: int, queries: int, keys: int,
    HEADS: constexpr, V_DIM: constexpr,
) -> None:  # fmt: skip
    """Makes starts that never fall or leave their tensor, and fills the rows of no sequence."""
    running_maximum(k_starts, given_k, k_stride, count, keys)
    end = running_maximum(q_starts, given_q, q_stride, count, queries)
    first = tl.minimum(tl.maximum(tl.load(given_q), 0), queries)
    for spare in range(tl.program_id(0), first + queries - end, tl.num_programs(0)):
        row = tl.where(spare < first, spare, spare - first + end).to(tl.int64)
        for start in range(0, HEADS * V_DIM, 1024):
            i = start + tl.arange(0, 1024)
            tl.store(out + row * (HEADS * V_DIM) + i, 0, i < HEADS * V_DIM)
            if lse is not None:
                logs = -float("inf") if sinks is None else tl.load(sinks + i, i < HEADS)
                tl.store(lse + row * HEADS + i, logs, i < HEADS)


@triton.jit
def running_maximum(out: tensor, given: tensor, stride: int, count: int, most: int) -> tensor:
    """The first program stores it. All return the last value."""
    last = count * 0
    for start in range(0, count, 1024):
        i = start + tl.arange(0, 1024)
        values = tl.minimum(tl.maximum(tl.load(given + i * stride, i < count, 0), last), most)
        tl.store(
            out + i, tl.associative_scan(values, 0, maximum), i < count * (tl.program_id(0) == 0)
        )
        last = tl.max(values)
    return last


@triton.jit
def quantize_block(values: tensor, DTYPE: constexpr, AXIS: constexpr) -> tl.tuple:
    """Quantises to INT8 or FP8, with a scale for each row, or with one scale if AXIS is None."""
    LARGEST: constexpr = LARGEST_INT8 if tl.int8 == DTYPE else LARGEST_FP8
    # As integers, magnitudes keep their order, and NaN is the largest. Infinity becomes NaN too.
    amax = tl.max(tl.abs(values).to(tl.int32, bitcast=True), AXIS).to(tl.float32, bitcast=True)
    scale = tl.maximum(amax, 1e-10) / LARGEST + amax * 0
    values = values * (1 / (scale if AXIS is None else scale[:, None]))
    if tl.int8 == DTYPE:
        values = tl.floor(values + 0.5)
    return values.to(DTYPE), scale


@triton.jit
def key_means(
    out: tensor, k: tensor, starts: tensor, keys: int, strides: tl.tuple, HEAD_DIM: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    """A program takes 16 channels of one head of one sequence."""
    pdl_wait(PDL)
    k, keys = own_rows(k, starts, keys, strides)
    # Any vector can be taken from the keys, so the mean of an even sample of them will do.
    step, dims = tl.maximum(tl.cdiv(keys, SAMPLES), 1), tl.program_id(2) * 16 + tl.arange(0, 16)
    values = load_block(k, (strides[1], 1), step * tl.arange(0, SAMPLES), keys, dims, HEAD_DIM)
    out += (
        (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1))
        * tl.num_programs(2)
        * 16
    )
    tl.store(out + dims, tl.sum(values.to(tl.float32), 0) / tl.maximum(tl.cdiv(keys, step), 1))


@triton.jit
def value_maxima(
    out: tensor, v: tensor, starts: tensor, keys: int, strides: tl.tuple, HEAD_DIM: constexpr,
    PADDED_DIM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """Each channel's largest magnitude, among one program's part of a sequence's keys."""
    pdl_wait(PDL)
    v, keys = own_rows(v, starts, keys, strides)
    ROWS: constexpr = 2**15 // PADDED_DIM
    acc, dims = tl.zeros((ROWS, PADDED_DIM), tl.float32), tl.arange(0, PADDED_DIM)
    for start in range(tl.program_id(2) * ROWS, keys, tl.num_programs(2) * ROWS):
        values = load_block(v, (strides[1], 1), start + tl.arange(0, ROWS), keys, dims, HEAD_DIM)
        acc = tl.maximum(acc, tl.abs(values.to(tl.float32)))
    head = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tl.store(
        out + (head * tl.num_programs(2) + tl.program_id(2)) * PADDED_DIM + dims, tl.max(acc, 0)
    )


@triton.jit
def own_rows(x: tensor, starts: tensor, keys: int, strides: tl.tuple) -> tl.tuple:
    """Where this program's head of its sequence starts, and how many keys it has."""
    batch, first = tl.program_id(0), 0
    if starts is not None:
        first, keys = bounds(starts, batch)
        batch *= 0
    return row_pointer(x, strides, batch, first, tl.program_id(1)), keys


@triton.jit
def quantize_blocks(
    out: tensor, scales: tensor, x: tensor, channels: tensor, maxima: tensor, starts: tensor,
    count: int, keys: int, out_strides: tl.tuple, strides: tl.tuple, HEAD_DIM: constexpr,
    PADDED_DIM: constexpr, BLOCK: constexpr, REORDERS: constexpr, PARTS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """K loses its mean, which shifts all of a query's scores alike, and has `scales` by block.

    V has a scale for each channel instead, and each of its blocks is stored transposed.
    """
    pdl_wait(PDL)
    blocks, head, first = keys // BLOCK + count, tl.program_id(1), 0
    batch, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    if scales is not None:
        scales += (batch.to(tl.int64) * tl.num_programs(1) + head) * blocks + block
    sequence = batch
    if starts is not None:
        sequence, block = find_sequence(starts, count, block, BLOCK)
        first, keys = bounds(starts, sequence)
    steps, dims = tl.arange(0, BLOCK), tl.arange(0, PADDED_DIM)
    rows = block * BLOCK + steps
    if REORDERS:  # a lane's four consecutive values of P are two pairs, eight keys apart
        rows = (rows & -15) + (steps & 12) // 2 + (steps & 2) * 4
    in_bounds = ((rows >= 0) & (rows < keys))[:, None] & (dims < HEAD_DIM)[None, :]
    values = tl.load(
        row_pointer(x, strides, batch, first + rows, head)[:, None] + dims, in_bounds, 0
    )
    place = (sequence.to(tl.int64) * tl.num_programs(1) + head) * PADDED_DIM
    if scales is None:
        parts = tl.load(maxima + place * PARTS + tl.arange(0, PARTS)[:, None] * PADDED_DIM + dims)
        own = tl.maximum(tl.max(parts, 0), 1e-30) / LARGEST_FP8
        tl.store(channels + place + dims, own, block == 0)
        out += (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + head) * (PADDED_DIM * BLOCK)
        values = (values * (1 / own)).to(out.dtype.element_ty)
        tl.store(out + dims[None, :] * BLOCK + steps[:, None], values)
    else:
        centred = tl.where(in_bounds, values - tl.load(channels + place + dims), 0.0)
        quantized, scale = quantize_block(centred, out.dtype.element_ty, None)
        target = row_pointer(out, out_strides, batch, first + rows, head)[:, None] + dims
        tl.store(target, quantized, in_bounds)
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
def bounds(starts: tensor, sequence: tensor) -> tl.tuple:
    """A packed sequence's first position and length."""
    first = tl.load(starts + sequence)
    return first, tl.load(starts + sequence + 1) - first
