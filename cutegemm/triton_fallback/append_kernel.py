"""Writes new keys and values into their caches, quantised if those are FP8."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.decode_kernel import load_factors
from cutegemm.triton_fallback.numbers import encode_fp8
from cutegemm.triton_fallback.sequences import line_of


@triton.jit(do_not_specialize=["capacity", "count"])
def append(
    new_k: tensor, new_v: tensor, k: tl.tuple, v: tl.tuple, lengths: tensor, table: tensor,
    capacity: int, count: int, new_k_strides: tl.tuple, new_v_strides: tl.tuple,
    k_strides: tl.tuple, v_strides: tl.tuple, table_stride: int, PLAN: constexpr,
    WRITTEN: constexpr,
) -> None:  # fmt: skip
    """A program takes a few new positions of one head. `WRITTEN` has a bit for each factor."""
    blocks, head = tl.cdiv(count, PLAN.rows), tl.program_id(1)
    batch = tl.program_id(0) // blocks
    rows = tl.program_id(0) % blocks * PLAN.rows + tl.arange(0, PLAN.rows)
    keys = tl.load(lengths + batch) - count + rows
    wanted = (rows < count) & (keys >= 0) & (keys < capacity)
    if table is None:
        place = batch, keys, head
    else:
        pages = tl.load(table + batch.to(tl.int64) * table_stride + keys // PLAN.page, wanted, 0)
        place = pages, keys % PLAN.page, head
    source = line_of(new_k, new_k_strides, batch, rows, head)
    write(source, k, k_strides, place, wanted, PLAN, WRITTEN & 3)
    source = line_of(new_v, new_v_strides, batch, rows, head)
    write(source, v, v_strides, place, wanted, PLAN, WRITTEN >> 2)


@triton.jit
def write(
    source: tensor, cache: tl.tuple, strides: tl.tuple, place: tl.tuple, wanted: tensor,
    PLAN: constexpr, WRITTEN: constexpr,
) -> None:  # fmt: skip
    dims = tl.arange(0, PLAN.padded)
    inside = wanted[:, None] & (dims < PLAN.size)
    values = tl.load(source[:, None] + dims, inside, 0)
    if PLAN.fp8 is not None:
        values = values.to(tl.float32)
        if WRITTEN & 2:
            high = tl.max(tl.where(inside, values, -float("inf")), 1)
            low = tl.min(tl.where(inside, values, float("inf")), 1)
            values -= keep(cache[2], strides[2], place, wanted, 0.5 * high + 0.5 * low)
        elif cache[2] is not None:
            values -= load_factors(cache[2], strides[2], place, wanted).T
        if WRITTEN & 1:
            amax = tl.maximum(tl.max(tl.where(inside, tl.abs(values), 0.0), 1), 1e-10)
            scale = keep(cache[1], strides[1], place, wanted, tl.div_rn(amax, PLAN.largest))
            values = tl.div_rn(values, scale)
        elif cache[1] is not None:
            values = tl.div_rn(values, load_factors(cache[1], strides[1], place, wanted).T)
        values = encode_fp8(values, constexpr(PLAN.fp8))
    tl.store(
        line_of(cache[0], strides[0], place[0], place[1], place[2])[:, None] + dims, values, inside
    )


@triton.jit
def keep(x: tensor, strides: tl.tuple, place: tl.tuple, wanted: tensor, factors: tensor) -> tensor:
    """Store scales or shifts, and give them as they will be read back."""
    stored = factors.to(x.dtype.element_ty)
    tl.store(line_of(x, strides, place[0], place[1], place[2]), stored, wanted)
    return stored.to(tl.float32)[:, None]
