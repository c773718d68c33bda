"""RMSNorm of a row, and the rotary embedding with its norm of each head."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.device import pdl_wait, row_pointer


@triton.jit
def rms_norm(
    out: tensor, x: tensor, gain: tensor, residual: tensor, k: int, eps: float, offset: float,
    BLOCK: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """A program takes one row, and reads it a second time from the cache."""
    row, squares = tl.program_id(0).to(tl.int64) * k, tl.zeros([BLOCK], tl.float32)
    pdl_wait(PDL)
    for start in range(0, k, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = load_floats(x + row + columns, columns < k)
        squares += values * values
    inverse = tl.rsqrt(tl.sum(squares) / k + eps)
    for start in range(0, k, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = load_floats(x + row + columns, columns < k) * inverse
        values *= load_floats(gain + columns, columns < k) + offset
        if residual is not None:
            values += load_floats(residual + row + columns, columns < k)
        tl.store(out + row + columns, values, columns < k)


@triton.jit(do_not_specialize=["positions", "table_stride"])
def rotate(
    out_q: tensor, out_k: tensor, q: tensor, k: tensor, cos: tensor, sin: tensor, q_gain: tensor,
    k_gain: tensor, q_strides: tl.tuple, k_strides: tl.tuple, positions: int, table_stride: int,
    eps: float, offset: float, SPEC: constexpr,
) -> None:  # fmt: skip
    """A program takes some heads of the queries or of the keys, at one position."""
    token, block = tl.program_id(0), tl.program_id(1)
    batch, position = token // positions, token % positions
    entry = batch.to(tl.int64) * table_stride + position.to(tl.int64) * SPEC.width
    blocks: constexpr = (SPEC.heads + SPEC.tile_heads - 1) // SPEC.tile_heads
    tables, numbers = (cos + entry, sin + entry), (eps, offset)
    pdl_wait(SPEC.pdl)
    if block < blocks:
        heads = block * SPEC.tile_heads + tl.arange(0, SPEC.tile_heads)[:, None]
        queries = row_pointer(q, q_strides, batch, position, heads)
        rotate_heads(out_q, queries, heads, tables, q_gain, numbers, SPEC.heads, SPEC)
    else:
        heads = (block - blocks) * SPEC.tile_heads + tl.arange(0, SPEC.tile_heads)[:, None]
        keys = row_pointer(k, k_strides, batch, position, heads)
        rotate_heads(out_k, keys, heads, tables, k_gain, numbers, SPEC.kv_heads, SPEC)


@triton.jit
def rotate_heads(
    out: tensor, x: tensor, heads: tensor, tables: tl.tuple, gain: tensor, numbers: tl.tuple,
    COUNT: constexpr, SPEC: constexpr,
) -> None:  # fmt: skip
    half: constexpr = SPEC.head_dim // 2
    channels = tl.arange(0, SPEC.padded_half)[None, :]
    is_channel = channels < half
    is_inside = is_channel & (heads < COUNT)
    first = load_floats(x + channels, is_inside)
    second = load_floats(x + half + channels, is_inside)
    if gain is not None:
        squares = tl.sum(first * first + second * second, 1, keep_dims=True)
        inverse = tl.rsqrt(squares / SPEC.head_dim + numbers[0])
        first *= inverse * (load_floats(gain + channels, is_channel) + numbers[1])
        second *= inverse * (load_floats(gain + half + channels, is_channel) + numbers[1])
    cos, sin = tables[0] + channels, tables[1] + channels
    target = out + (tl.program_id(0).to(tl.int64) * COUNT + heads) * SPEC.head_dim + channels
    result = first * load_floats(cos, is_channel) - second * load_floats(sin, is_channel)
    tl.store(target, result, is_inside)
    cos, sin = cos + (SPEC.width - half), sin + (SPEC.width - half)
    result = second * load_floats(cos, is_channel) + first * load_floats(sin, is_channel)
    tl.store(target + half, result, is_inside)


@triton.jit
def load_floats(pointers: tensor, is_inside: tensor) -> tensor:
    return tl.load(pointers, is_inside, 0).to(tl.float32)
