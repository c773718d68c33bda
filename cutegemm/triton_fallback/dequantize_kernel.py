"""Writes out a quantised matrix's values, read just as the GEMM reads them."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.operand_loads import load_tile, point_at, row_factors, step_factors


@triton.jit
def dequantize(
    out: tensor, data: tensor, scale: tensor, global_scale: tensor, height: int, k: int,
    strides: tl.tuple, X: constexpr, PLAN: constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(k, PLAN.depth)
    rows = (tl.program_id(0) // across).to(tl.int64) * PLAN.rows + tl.arange(0, PLAN.rows)
    start = tl.program_id(0) % across * PLAN.depth
    pointers = point_at(data, rows, start, strides, X, PLAN.depth)
    values = load_tile(pointers, scale, rows, height, start, k, strides, X, PLAN)
    values *= step_factors(scale, rows, height, start, k, strides, X)
    values *= row_factors(scale, global_scale, rows, height, strides, X)[:, None]
    columns = start + tl.arange(0, PLAN.depth)[None, :]
    tl.store(out + rows[:, None] * k + columns, values, (rows < height)[:, None] & (columns < k))
