"""torch's scaled, grouped and INT8 products, as ours. Each function has its op's arguments.

One that lacks a call returns None or raises, before it has launched anything.
"""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from cutegemm.dispatch.launch import gpu_for
from cutegemm.formats.descriptors import FORMATS, RAW
from cutegemm.formats.numeric import E4M3, FLOATS, FP4, FP8, ceil_div
from cutegemm.formats.operand import Operand, new_tuple
from cutegemm.formats.quantized import as_operand
from cutegemm.ops.declaration import Op
from cutegemm.ops.gemm.arguments import Product
from cutegemm.ops.gemm.grouped import GROUPED_PRODUCT, RAGGED_PRODUCT, GroupedProduct
from cutegemm.ops.gemm.product import PRODUCT, output_stages
from cutegemm.ops.gemm.ragged import RaggedProduct

TENSOR, ROW = ScalingType.TensorWise.value, ScalingType.RowWise.value
GROUP, BLOCK = ScalingType.BlockWise1x128.value, ScalingType.BlockWise128x128.value
MX, NVFP4 = ScalingType.BlockWise1x32.value, ScalingType.BlockWise1x16.value
GROUPS = FORMATS["fp8_group"]
SWIZZLED = SwizzleType.SWIZZLE_32_4_4.value


def int_mm(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor | None:
    if not (a.dtype == b.dtype == torch.int8 and a.dim() == b.dim() == 2):
        return None
    return _multiply(as_operand(a), as_operand(b), None, torch.int32, False, out)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor | None:
    """The scales' dtypes and shapes say what they cover. Only an FP8 result has `scale_result`."""
    if out_dtype not in FLOATS or not a.dim() == b.dim() == 2:
        return None
    if scale_a.itemsize == 1:
        if torch.version.hip:  # its scales are not swizzled
            return None
        operands = _microscaled(a, [scale_a]), _microscaled(b.T, [scale_b]).T
    elif scale_a.numel() == scale_b.numel() == 1 or (
        scale_a.shape == (len(a), 1) and scale_b.shape == (1, b.shape[1])
    ):
        operands = as_operand(a, scale_a), as_operand(b, scale_b)
    else:
        operands = _block_scaled(a, scale_a), _block_scaled(b.T, scale_b.mT).T
    return _multiply(*operands, bias, out_dtype, use_fast_accum, out) if _is_narrow(a, b) else None


def scaled_mm_v2(
    a: Tensor,
    b: Tensor,
    scales_a: Sequence[Tensor],
    recipes_a: Sequence[int],
    swizzles_a: Sequence[int],
    scales_b: Sequence[Tensor],
    recipes_b: Sequence[int],
    swizzles_b: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor | None:
    if out_dtype not in FLOATS or not (a.dim() == b.dim() == 2 and _is_narrow(a, b)):
        return None
    left = _by_recipe(a, scales_a, list(recipes_a), swizzles_a)
    right = _by_recipe(b.T, scales_b, list(recipes_b), swizzles_b)
    if left is None or right is None or list(contraction_dim) not in ([], [1, 0], [-1, -2]):
        return None
    return _multiply(left, right.T, bias, out_dtype, use_fast_accum, out)


def grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | None:
    if bias is not None or a.dtype not in FLOATS or out_dtype not in (None, a.dtype):
        return None
    return _multiply_groups(as_operand(a), as_operand(b), offs, a.dtype, False)


def scaled_grouped_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor | None:
    """It serves scales by row. With groups along K, those of each group follow one another."""
    has_more = bias is not None or scale_result is not None
    if has_more or scale_a.dtype != torch.float32 or out_dtype not in (None, torch.bfloat16):
        return None
    if a.dim() == b.dim() == 2 and offs is not None:
        scale_a, scale_b = (x.view(len(offs), -1) for x in (scale_a, scale_b))
    operands = as_operand(a, scale_a.unsqueeze(-1)), as_operand(b, scale_b.unsqueeze(-2))
    return _multiply_groups(*operands, offs, torch.bfloat16, use_fast_accum)


def scaled_grouped_mm_v2(
    a: Tensor,
    b: Tensor,
    scales_a: Sequence[Tensor],
    recipes_a: Sequence[int],
    swizzles_a: Sequence[int],
    scales_b: Sequence[Tensor],
    recipes_b: Sequence[int],
    swizzles_b: Sequence[int],
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor | None:
    if not list(recipes_a) == list(recipes_b) == [ROW] or contraction_dim:
        return None
    options = offs, bias, None, out_dtype, use_fast_accum
    return scaled_grouped_mm(a, b, scales_a[0], scales_b[0], *options)


def _is_narrow(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype == FP4 or (a.dtype in FP8 and b.dtype in FP8)


# These take an operand as `[rows, K]`.


def _block_scaled(x: Tensor, scale: Tensor) -> Operand:
    return Operand(FORMATS["fp8_group" if len(scale) == len(x) else "fp8_block"], x, scale)


def _microscaled(x: Tensor, scales: Sequence[Tensor]) -> Operand:
    name = "nvfp4" if scales[0].dtype == E4M3 else "mxfp4" if x.dtype == FP4 else "mxfp8"
    global_scale = scales[1].reshape(()) if len(scales) > 1 else None
    return Operand(FORMATS[name], x, scales[0].reshape(-1), global_scale, swizzled=True)


def _by_recipe(
    x: Tensor, scales: Sequence[Tensor], recipes: list[int], swizzles: Sequence[int]
) -> Operand | None:
    if len(scales) != len(recipes):
        return None
    if recipes in ([MX], [NVFP4], [NVFP4, TENSOR]):
        is_named = (scales[0].dtype == E4M3) == (recipes[0] == NVFP4)
        return _microscaled(x, scales) if is_named and list(swizzles[:1]) == [SWIZZLED] else None
    if recipes == [TENSOR] and scales[0].numel() == 1:
        return Operand(RAW, x, scales[0])
    if recipes == [ROW]:
        return Operand(FORMATS["fp8_row"], x, scales[0].reshape(-1, 1))
    if recipes == [GROUP]:
        return Operand(FORMATS["fp8_group"], x, scales[0])
    if recipes == [BLOCK]:  # its scale has K first, padded to a multiple of 4
        return Operand(FORMATS["fp8_block"], x, scales[0].mT[:, : ceil_div(x.shape[1], 128)])
    return None


def _torch_is_faster(a: Operand, b: Operand) -> bool:
    """With scales by row and group on both sides, ours lose on Hopper if they must split K."""
    (m, k), n, gpu = a.shape, b.shown_shape[1], gpu_for(a.data.device)
    is_one_wave = ceil_div(m, 128) * ceil_div(n, 128) < gpu.sms
    return gpu.arch == "sm90" and is_one_wave and min(m, n) >= 512 and k >= 4096


def _multiply(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    dtype: torch.dtype,
    is_fast: bool,
    out: Tensor | None,
) -> Tensor | None:
    if a.format is b.format is GROUPS and _torch_is_faster(a, b):
        return None
    after, accumulate = () if bias is None else output_stages(bias), "fast" if is_fast else "fp32"
    product = new_tuple(Product, (a, b, (), after, out, None, dtype, accumulate, False, None))
    return cast(Tensor, PRODUCT.below_autograd(product))


def _multiply_groups(
    a: Operand, b: Operand, offs: Tensor | None, dtype: torch.dtype, is_fast: bool
) -> Tensor | None:
    dims, options = (a.data.dim(), b.data.dim()), dict[str, object](out_dtype=dtype)
    if dims not in ((2, 3), (2, 2), (3, 3)) or (offs is None) != (dims == (3, 3)):
        return None
    if dims == (3, 3) and len(a.data) != len(b.data):  # torch does not broadcast these
        return None
    options["accumulate"] = "fast" if is_fast else "fp32"
    if b.data.shape[-1] * dtype.itemsize % 16 and a.data.is_cuda and not torch.version.hip:
        options["out"] = _with_padded_rows(a.data, b.data, offs, dtype)
    op, kind = GROUPED_FORMS[dims]
    return cast(Tensor, op.below_autograd(kind(a, b, *[offs] * (offs is not None), **options)))


def _with_padded_rows(a: Tensor, b: Tensor, offs: Tensor | None, dtype: torch.dtype) -> Tensor:
    """torch starts each row of a grouped result on 16 bytes."""
    leading = (len(cast(Tensor, offs)), len(a)) if b.dim() == 2 else a.shape[:-1]
    n, step = b.shape[-1], 16 // dtype.itemsize
    strides = torch.empty(*leading, step * ceil_div(n, step), device="meta").stride()
    return a.new_empty_strided((*leading, n), strides, dtype=dtype)


GROUPED_FORMS: dict[tuple[int, int], tuple[Op, Callable[..., tuple]]] = {
    (2, 3): (GROUPED_PRODUCT, GroupedProduct),
    (2, 2): (RAGGED_PRODUCT, RaggedProduct),
    (3, 3): (PRODUCT, Product),
}
OVERLOADS: dict[str, Callable[..., Tensor | None]] = {
    "_int_mm": int_mm,
    "_int_mm.out": int_mm,
    "_scaled_mm": scaled_mm,
    "_scaled_mm.out": scaled_mm,
    "_scaled_mm_v2": scaled_mm_v2,
    "_scaled_mm_v2.out": scaled_mm_v2,
    "_grouped_mm": grouped_mm,
    "_scaled_grouped_mm": scaled_grouped_mm,
    "_scaled_grouped_mm_v2": scaled_grouped_mm_v2,
}
