"""What comes before attention: the bounds of packed sequences, and K and V in 8 bits.

Packed sequence `i` owns the blocks from `starts[i] // BLOCK + i` on, which leaves room for its
partial last block and needs no prefix sum.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.core.attention import LARGEST_8_BIT
from cutegemm.triton_fallback.device import maximum, row_pointer

LARGEST_INT8, LARGEST_FP8 = (constexpr(LARGEST_8_BIT[x]) for x in ("int8", "float8_e4m3fn"))
REDUCED_ROWS = constexpr(2048)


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
    # The sum is zero, unless it passes on a NaN that the maximum would drop.
    scale = tl.maximum(tl.max(tl.abs(values), AXIS), 1e-10) / LARGEST + tl.sum(values * 0, AXIS)
    values = values / (scale if AXIS is None else scale[:, None])
    if tl.int8 == DTYPE:
        values = tl.floor(values + 0.5)
    return values.to(DTYPE), scale


@triton.jit
def reduce_channels(
    out: tensor, x: tensor, starts: tensor, keys: int, strides: tl.tuple, HEAD_DIM: constexpr,
    IS_V: constexpr,
) -> None:  # fmt: skip
    """K's means, or V's scales. A program takes 16 channels of one head of one sequence."""
    sequence, head, first = tl.program_id(0), tl.program_id(1), 0
    batch, dims = sequence, tl.program_id(2) * 16 + tl.arange(0, 16)
    if starts is not None:
        first, keys = bounds(starts, sequence)
        batch *= 0
    # Any vector can be taken from the keys, so the mean of an even sample of them will do.
    step = 1 if IS_V else tl.maximum(tl.cdiv(keys, REDUCED_ROWS), 1)
    acc = tl.zeros((REDUCED_ROWS, 16), tl.float32)
    for start in range(0, keys, REDUCED_ROWS * step):
        rows = start + step * tl.arange(0, REDUCED_ROWS)
        source = row_pointer(x, strides, batch, first + rows, head)[:, None] + dims
        values = tl.load(source, (rows < keys)[:, None] & (dims < HEAD_DIM), 0).to(tl.float32)
        acc = tl.maximum(acc, tl.abs(values)) if IS_V else values
    out += (sequence.to(tl.int64) * tl.num_programs(1) + head) * tl.num_programs(2) * 16
    if IS_V:
        tl.store(out + dims, tl.maximum(tl.max(acc, 0), 1e-30) / LARGEST_FP8)
    else:
        tl.store(out + dims, tl.sum(acc, 0) / tl.maximum(tl.cdiv(keys, step), 1))


@triton.jit
def quantize_blocks(
    out: tensor, scales: tensor, x: tensor, channels: tensor, starts: tensor, count: int, keys: int,
    out_strides: tl.tuple, strides: tl.tuple, HEAD_DIM: constexpr, PADDED_DIM: constexpr,
    BLOCK: constexpr, REORDERS: constexpr,
) -> None:  # fmt: skip
    """K loses its mean, which shifts all of a query's scores alike, and has `scales` by block.

    V has a scale for each channel instead, and each of its blocks is stored transposed.
    """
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
    own = tl.load(
        channels + (sequence.to(tl.int64) * tl.num_programs(1) + head) * PADDED_DIM + dims
    )
    if scales is None:
        out += (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + head) * (PADDED_DIM * BLOCK)
        values = (values * (1 / own)).to(out.dtype.element_ty)
        tl.store(out + dims[None, :] * BLOCK + steps[:, None], values)
    else:
        centred = tl.where(in_bounds, values - own, 0.0)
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
