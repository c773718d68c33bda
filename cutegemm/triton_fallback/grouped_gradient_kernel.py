"""The gradient of grouped weights: a product whose K is each group's own rows."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.triton_fallback.operand_loads import load_block


@triton.jit(do_not_specialize=["m"])
def grouped_outer(
    out: tensor, left: tensor, right: tensor, offsets: tensor, m: int, height: int, width: int,
    left_strides: tl.tuple, right_strides: tl.tuple,
    GROUPS: constexpr, SIDE: constexpr, DEPTH: constexpr, PRECISION: constexpr,
) -> None:  # fmt: skip
    down, across = tl.cdiv(height, SIDE), tl.cdiv(width, SIDE)
    expert, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    row, column = tl.swizzle2d(tile // across, tile % across, down, across, 8)
    rows, columns = row * SIDE + tl.arange(0, SIDE), column * SIDE + tl.arange(0, SIDE)
    group = tl.arange(0, GROUPS)
    first = tl.maximum(tl.max(tl.load(offsets + group, group < expert, 0)), 0)
    end = tl.minimum(tl.load(offsets + expert), m)
    sums = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(first, end, DEPTH):
        lines = start + tl.arange(0, DEPTH)
        x = load_block(left, left_strides, lines, end, rows, height)
        y = load_block(right, right_strides, lines, end, columns, width)
        sums = tl.dot(x.T, y, sums, PRECISION)
    target = out + (expert.to(tl.int64) * height + rows)[:, None] * width + columns[None, :]
    tl.store(target, sums, (rows < height)[:, None] & (columns < width)[None, :])
