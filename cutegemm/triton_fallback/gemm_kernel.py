"""One output tile a program. Narrow floats are widened to 16 bits before the dot."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

BAND = constexpr(8)  # rows of tiles that run together, to share `b` in L2


@triton.jit(do_not_specialize=["m"])
def gemm(
    out: tensor, a: tensor, b: tensor, scale_a: tensor, scale_b: tensor,
    global_a: tensor, global_b: tensor, bias: tensor,
    m: int, n: int, k: int, out_row_stride: int, out_column_stride: int, bias_stride: int,
    a_row_stride: int, a_k_stride: int, a_scale_row_stride: int, a_scale_k_stride: int,
    b_row_stride: int, b_k_stride: int, b_scale_row_stride: int, b_scale_k_stride: int,
    A_DTYPE: constexpr, A_SCALE: constexpr, A_RUN: constexpr, A_GROUP: constexpr,
    A_SWIZZLED: constexpr,
    B_DTYPE: constexpr, B_SCALE: constexpr, B_RUN: constexpr, B_GROUP: constexpr,
    B_SWIZZLED: constexpr,
    ACTIVATION: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    down, across = tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS)
    tile = tl.program_id(0)
    tile_row, tile_column = tl.swizzle2d(tile // across, tile % across, down, across, BAND)
    rows = tile_row.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tile_column.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)

    if A_DTYPE == "int8":
        sums = tl.zeros((ROWS, COLUMNS), tl.int32)
    else:
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, DEPTH):
        depth = start + tl.arange(0, DEPTH).to(tl.int64)
        left = load_values(a, rows, depth, m, k, a_row_stride, a_k_stride, A_DTYPE)
        right = load_values(b, columns, depth, n, k, b_row_stride, b_k_stride, B_DTYPE)
        right = right.to(left.dtype).T
        if A_GROUP or B_GROUP:
            part = tl.dot(left, right)
            factor = tl.full((1, 1), 1.0, tl.float32)
            if A_GROUP:
                factor *= load_scales(
                    scale_a, rows, start // A_GROUP, m, tl.cdiv(k, A_GROUP),
                    a_scale_row_stride, a_scale_k_stride, A_SCALE, A_RUN, A_SWIZZLED,
                )[:, None]  # fmt: skip
            if B_GROUP:
                factor *= load_scales(
                    scale_b, columns, start // B_GROUP, n, tl.cdiv(k, B_GROUP),
                    b_scale_row_stride, b_scale_k_stride, B_SCALE, B_RUN, B_SWIZZLED,
                )[None, :]  # fmt: skip
            sums += part * factor
        else:
            sums = tl.dot(left, right, sums, input_precision="ieee", out_dtype=sums.dtype)

    result = sums
    if out.dtype.element_ty != tl.int32:
        down_factor = row_factors(scale_a, global_a, rows, m, a_scale_row_stride, A_SCALE, A_GROUP)
        across_factor = row_factors(
            scale_b, global_b, columns, n, b_scale_row_stride, B_SCALE, B_GROUP
        )
        result = sums.to(tl.float32) * (down_factor[:, None] * across_factor[None, :])
        if bias is not None:
            result += tl.load(bias + columns * bias_stride, columns < n, 0).to(tl.float32)[None, :]
        result = activate(result, ACTIVATION)
    target = out + rows[:, None] * out_row_stride + columns[None, :] * out_column_stride
    tl.store(target, result, (rows < m)[:, None] & (columns < n)[None, :])


@triton.jit
def load_values(
    data: tensor, rows: tensor, depth: tensor, height: int, k: int,
    row_stride: int, k_stride: int, DTYPE: constexpr,
) -> tensor:  # fmt: skip
    """A `[rows, depth]` tile in a dtype that `tl.dot` takes, with zeros past the edges."""
    inside = (rows < height)[:, None] & (depth < k)[None, :]
    line = data + rows[:, None] * row_stride
    if DTYPE == "float4_e2m1fn_x2":
        pairs = tl.load(line + (depth // 2)[None, :] * k_stride, inside, 0)
        values = pairs >> (4 * (depth % 2)).to(tl.uint8)[None, :]
    else:
        values = tl.load(line + depth[None, :] * k_stride, inside, 0)
    if values.dtype == tl.uint8:
        values = decode(values, DTYPE).to(tl.bfloat16)
    return values


@triton.jit
def load_scales(
    scale: tensor, rows: tensor, column: int, height: int, columns: int, row_stride: int,
    k_stride: int, DTYPE: constexpr, RUN: constexpr, SWIZZLED: constexpr,
) -> tensor:  # fmt: skip
    if SWIZZLED:
        block = rows // 128 * tl.cdiv(columns, 4) + column // 4
        offset = (block * 512 + rows % 32 * 16 + rows % 128 // 32 * 4 + column % 4) * k_stride
    else:
        offset = rows // RUN * row_stride + tl.cast(column, tl.int64) * k_stride
    values = tl.load(scale + offset, rows < height, 0)
    if values.dtype == tl.uint8:
        values = decode(values, DTYPE)
    return values.to(tl.float32)


@triton.jit
def row_factors(
    scale: tensor, global_scale: tensor, rows: tensor, height: int, stride: int,
    DTYPE: constexpr, GROUP: constexpr,
) -> tensor:  # fmt: skip
    """The product of an operand's scales that do not change along K."""
    factors = tl.full(rows.shape, 1.0, tl.float32)
    if DTYPE == "python":
        factors *= scale
    elif DTYPE is not None and GROUP == 0:
        factors *= tl.load(scale + rows * stride, rows < height, 0).to(tl.float32)
    if global_scale is not None:
        factors *= tl.load(global_scale)
    return factors


@triton.jit
def decode(byte: tensor, DTYPE: constexpr) -> tensor:
    """The FP32 value of each narrow float."""
    code = byte.to(tl.int32)
    if DTYPE == "float8_e8m0fnu":
        # The top mantissa bit makes 2^-127 of byte 0, and NaN of byte 255.
        special = tl.where((code == 0) | (code == 255), 1 << 22, 0)
        value = ((code << 23) | special).to(tl.float32, bitcast=True)
    elif DTYPE == "float4_e2m1fn_x2":
        value = rebias(code, 4, 1, 1)
    elif DTYPE == "float8_e4m3fn":
        value = tl.where((code & 127) == 127, float("nan"), rebias(code, 8, 3, 7))
    elif DTYPE == "float8_e5m2":
        value = (code << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif DTYPE == "float8_e4m3fnuz":
        value = tl.where(code == 128, float("nan"), rebias(code, 8, 3, 8))
    else:
        value = tl.where(code == 128, float("nan"), rebias(code, 8, 2, 16))
    return value


@triton.jit
def rebias(code: tensor, BITS: constexpr, MANTISSA: constexpr, BIAS: constexpr) -> tensor:
    """Put the bits where FP32 has its own; one multiplication then mends the exponent."""
    magnitude = (code & ((1 << (BITS - 1)) - 1)) << (23 - MANTISSA)
    sign = (code >> (BITS - 1)) << 31
    return (sign | magnitude).to(tl.float32, bitcast=True) * 2.0 ** (127 - BIAS)


@triton.jit
def activate(x: tensor, ACTIVATION: constexpr) -> tensor:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # keeps NaN, as torch does
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.5**0.5))
    elif ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    return x
