"""The Triton GEMM. A program has one output tile, and one part of K if that is split."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.numbers import activate
from cutegemm.triton_fallback.operand_loads import (
    load_scales,
    load_tile,
    point_at,
    row_factors,
    step_factors,
)
from cutegemm.triton_fallback.schedule import find_group, locate


@triton.jit(do_not_specialize=["m", "steps"])
def gemm(
    out: tensor, a: tensor, b: tensor, scale_a: tensor, scale_b: tensor,
    global_a: tensor, global_b: tensor, bias: tensor, parts: tensor,
    low_rank: tl.tuple, experts: tl.tuple, m: int, n: int, k: int, steps: int,
    a_strides: tl.tuple, b_strides: tl.tuple, out_strides: tl.tuple, bias_stride: int,
    A: constexpr, B: constexpr, PLAN: constexpr, PRECISION: constexpr,
) -> None:  # fmt: skip
    if PLAN.extension != "grouped":
        top, side, rows, columns = locate(tl.program_id(0), 0, m, n, PLAN)
    else:
        offsets, count, strides = experts
        expert, tile, first_row, m = find_group(offsets, count, m, n, PLAN)
        top, side, rows, columns = locate(tile, first_row, m, n, PLAN)
        if expert >= count:  # rows past the last group are zero, and a spare program has an M of 0
            target = out + rows[:, None] * out_strides[0] + columns[None, :] * out_strides[1]
            tl.store(target, 0, (rows < m)[:, None] & (columns < n)[None, :])
            return
        b += expert * strides[0]
        if B.scales != "none":
            scale_b += expert * strides[1]
        if bias is not None:
            bias += expert * strides[2]
    first = tl.program_id(1) * steps * PLAN.depth
    if not PLAN.tma:
        a = point_at(a, rows, first, a_strides, A, PLAN.depth)
        b = point_at(b, columns, first, b_strides, B, PLAN.depth)

    sums = tl.zeros((rows.shape[0], columns.shape[0]), tl.dtype(PLAN.sums))
    if PLAN.extension == "low_rank":
        sums = low_rank_product(low_rank, rows, columns, m, n, PRECISION)
    tl.assume(steps > 0)  # with a way round the loop, ptxas waits for every wgmma
    for step in range(steps):
        start = first + step * PLAN.depth
        if PLAN.tma:
            x, y = a.load([top, start]), b.load([side, start]).T
        else:
            x = load_tile(a, scale_a, rows, m, start, k, a_strides, A, PLAN)
            y = load_tile(b, scale_b, columns, n, start, k, b_strides, B, PLAN).T
            a += tl.cast(a_strides[1], tl.int64) * (PLAN.depth // A.packing)
            b += tl.cast(b_strides[1], tl.int64) * (PLAN.depth // B.packing)
        if A.scales == "in the dot":
            down = load_scales(scale_a, rows, m, start, k, a_strides, A, PLAN.depth // A.group)
            across = load_scales(scale_b, columns, n, start, k, b_strides, B, PLAN.depth // B.group)
            sums = tl.dot_scaled(
                x, down, constexpr(A.element), y, across, constexpr(B.element), sums
            )
        elif A.scales == "on the sums" or B.scales == "on the sums":
            down = step_factors(scale_a, rows, m, start, k, a_strides, A)
            across = step_factors(scale_b, columns, n, start, k, b_strides, B)
            sums += tl.dot(x, y) * (down * across.T)
        else:
            sums = tl.dot(
                x, y, sums, PRECISION, max_num_imprecise_acc=PLAN.imprecise, out_dtype=sums.dtype
            )

    if parts is None:
        finish(
            out, sums, scale_a, scale_b, global_a, global_b, bias, rows, columns, m, n,
            a_strides, b_strides, out_strides, bias_stride, A, B, PLAN,
        )  # fmt: skip
    else:
        part = parts + (tl.program_id(1) * m + rows)[:, None] * n + columns[None, :]
        tl.store(part, sums, (rows < m)[:, None] & (columns < n)[None, :])


@triton.jit(do_not_specialize=["m", "splits"])
def add_splits(
    out: tensor, scale_a: tensor, scale_b: tensor, global_a: tensor, global_b: tensor,
    bias: tensor, parts: tensor, splits: int, m: int, n: int,
    a_strides: tl.tuple, b_strides: tl.tuple, out_strides: tl.tuple, bias_stride: int,
    A: constexpr, B: constexpr, PLAN: constexpr,
) -> None:  # fmt: skip
    """In a fixed order, so that the total has the same bits on every run."""
    _, _, rows, columns = locate(tl.program_id(0), 0, m, n, PLAN)
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    sums = tl.zeros((rows.shape[0], columns.shape[0]), parts.dtype.element_ty)
    for split in range(splits):
        sums += tl.load(parts + (split * m + rows)[:, None] * n + columns[None, :], inside, 0)
    finish(
        out, sums, scale_a, scale_b, global_a, global_b, bias, rows, columns, m, n,
        a_strides, b_strides, out_strides, bias_stride, A, B, PLAN,
    )  # fmt: skip


@triton.jit
def low_rank_product(
    low_rank: tl.tuple, rows: tensor, columns: tensor, m: int, n: int, PRECISION: constexpr
) -> tensor:
    """LoRA's `s @ up`, under its mask. It starts the sums of the first part of K."""
    s, up, mask, rank, up_strides = low_rank
    sums = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in tl.range(0, tl.where(tl.program_id(1) == 0, rank, 0), 16, num_stages=1):
        depth = start + tl.arange(0, 16)[None, :]
        x = tl.load(s + rows[:, None] * rank + depth, (rows < m)[:, None] & (depth < rank), 0)
        source = up + columns[:, None] * up_strides[0] + depth.to(tl.int64) * up_strides[1]
        y = tl.load(source, (columns < n)[:, None] & (depth < rank), 0)
        sums = tl.dot(x, y.T, sums, PRECISION)
    if mask is not None:
        inside = (rows < m)[:, None] & (columns < n)[None, :]
        words = tl.load(mask + rows[:, None] * tl.cdiv(n, 32) + columns[None, :] // 32, inside, 0)
        sums = tl.where((words >> (columns % 32).to(tl.int32)[None, :]) & 1 != 0, sums, 0.0)
    return sums


@triton.jit
def finish(
    out: tensor, sums: tensor, scale_a: tensor, scale_b: tensor, global_a: tensor,
    global_b: tensor, bias: tensor, rows: tensor, columns: tensor, m: int, n: int,
    a_strides: tl.tuple, b_strides: tl.tuple, out_strides: tl.tuple, bias_stride: int,
    A: constexpr, B: constexpr, PLAN: constexpr,
) -> None:  # fmt: skip
    if out.dtype.element_ty != tl.int32:
        down = row_factors(scale_a, global_a, rows, m, a_strides, A)
        across = row_factors(scale_b, global_b, columns, n, b_strides, B)
        sums = sums.to(tl.float32) * (down[:, None] * across[None, :])
        if bias is not None:
            sums += tl.load(bias + columns * bias_stride, columns < n, 0).to(tl.float32)[None, :]
        sums = activate(sums, constexpr(PLAN.activation))
    target = out + rows[:, None] * out_strides[0] + columns[None, :] * out_strides[1]
    tl.store(target, sums, (rows < m)[:, None] & (columns < n)[None, :])
