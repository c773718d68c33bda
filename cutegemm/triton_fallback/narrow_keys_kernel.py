"""Quantises keys to 8 bits, for attention's first product."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.sequences import bounds, find_sequence, line_of


@triton.jit
def narrow(values: tensor, DTYPE: constexpr, AXIS: constexpr) -> tl.tuple:
    """As INT8 or FP8, with a scale for each row, or with no axis one for all."""
    LARGEST: constexpr = 127.0 if tl.int8 == DTYPE else 240.0  # which every E4M3 has
    # The sum is zero, unless it passes on a NaN that the maximum would drop.
    scale = tl.maximum(tl.max(tl.abs(values), AXIS), 1e-10) / LARGEST + tl.sum(values * 0, AXIS)
    values = values / (scale if AXIS is None else scale[:, None])
    if tl.int8 == DTYPE:
        values = tl.floor(values + 0.5)
    return values.to(DTYPE), scale


@triton.jit
def average_keys(
    means: tensor, k: tensor, starts: tensor, keys: int, strides: tl.tuple, SIZE: constexpr
) -> None:
    """A program takes 16 channels of one head of one sequence."""
    sequence, head, first = tl.program_id(0), tl.program_id(1), 0
    batch, dims = sequence, tl.program_id(2) * 16 + tl.arange(0, 16)
    if starts is not None:
        first, keys = bounds(starts, sequence, keys)
        batch *= 0
    sums = tl.zeros((1024, 16), tl.float32)
    for start in range(0, keys, 1024):
        rows = start + tl.arange(0, 1024)
        source = line_of(k, strides, batch, first + rows, head)[:, None] + dims
        sums += tl.load(source, (rows < keys)[:, None] & (dims < SIZE), 0).to(tl.float32)
    target = means + (sequence.to(tl.int64) * tl.num_programs(1) + head) * tl.num_programs(2) * 16
    tl.store(target + dims, tl.sum(sums, 0) / tl.maximum(keys, 1))


@triton.jit
def narrow_keys(
    out: tensor, scales: tensor, k: tensor, means: tensor, starts: tensor, count: int, keys: int,
    out_strides: tl.tuple, strides: tl.tuple, SIZE: constexpr, PADDED: constexpr,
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
    rows, dims = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, PADDED)
    inside = ((rows >= 0) & (rows < keys))[:, None] & (dims < SIZE)[None, :]
    values = tl.load(line_of(k, strides, batch, first + rows, head)[:, None] + dims, inside, 0)
    mean = tl.load(means + (sequence.to(tl.int64) * tl.num_programs(1) + head) * PADDED + dims)
    values, scale = narrow(tl.where(inside, values - mean, 0.0), out.dtype.element_ty, None)
    tl.store(line_of(out, out_strides, batch, first + rows, head)[:, None] + dims, values, inside)
    tl.store(scales, scale)
