"""`grouped_mm`."""

from typing import cast

import torch
from torch import Tensor

from cutegemm.dispatch.choice import Plan
from cutegemm.formats.operand import Operand
from cutegemm.formats.quantized import Quantized, as_operand, as_quantized
from cutegemm.ops.gemm.arguments import Product
from cutegemm.ops.gemm.fp8_training import fp8_product
from cutegemm.ops.gemm.grouped import RAGGED_PRODUCT, GroupedProduct
from cutegemm.ops.gemm.operands import ScaleLayout, check_is_operand
from cutegemm.ops.gemm.product import PRODUCT, output_stages
from cutegemm.ops.gemm.ragged import RaggedProduct


def grouped_mm(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    offsets: Tensor | None = None,
    scale_a: Tensor | float | None = None,
    scale_b: Tensor | float | None = None,
    *,
    counts: Tensor | None = None,
    scale_layout: ScaleLayout = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | None = None,
    accumulate: str = "fp32",
    fp8_training: bool | str = False,
    kernel: str | Plan | None = None,
) -> Tensor:
    """Computes one product for each of E groups, in one launch.

    | `a` | `b` | the groups | the result |
    |---|---|---|---|
    | `[T, K]` | `[E, K, N]` | rows of `a`, by `offsets` | `[T, N]`, with zeros past the last |
    | `[M, T]` | `[T, N]` | parts of K, by `offsets` | `[E, M, N]` |
    | `[E, M, K]` | `[E, K, N]` | matrices, or their first `counts` rows | `[E, M, N]` |

    Args:
        a: a tensor or a `Quantized`.
        b: likewise. Quantised experts are `quantize(weights, format).mT`, from `[E, N, K]`.
        offsets: `[E]` in INT32, on the device: where each group ends.
        scale_a: the scale of a raw `a`, as in `mm`. With groups along K, it may also be a stack.
        scale_b: the scale of a raw `b`, likewise. For experts it is 3-D: E, then its shape in `mm`.
        counts: `[E]` in INT32, on the device: the valid rows of each matrix of `a`. The others are
            not multiplied, and are zero in a new result.
        scale_layout: as in `mm`.
        bias: `[E, N]`.
        activation: as in `mm`. A gate halves N.
        out: as in `mm`.
        out_dtype: as in `mm`.
        out_format: as in `mm`.
        accumulate: as in `mm`.
        fp8_training: as in `linear`, for groups of rows.
        kernel: a back end ("sm90", "triton"), a kernel's name or a `Plan`, to force that choice.

    Returns:
        The products, in the shape that the table gives.

    Example:
        >>> x, experts = torch.randn(10, 64), torch.randn(3, 32, 64)
        >>> offsets = torch.tensor([4, 4, 10], dtype=torch.int32)
        >>> cutegemm.grouped_mm(x, experts.mT, offsets).shape
        torch.Size([10, 32])
        >>> cutegemm.grouped_mm(x.T, x, offsets).shape
        torch.Size([3, 64, 64])
    """
    left, right = as_operand(a, scale_a, "a"), as_operand(b, scale_b, "b")
    check_is_operand(left, "a")
    check_is_operand(right, "b")
    after = output_stages(bias, activation, None, out_format)
    dims = left.data.dim(), right.data.dim()
    _check_form(left, right, offsets, counts)
    if fp8_training and dims != (2, 3):
        raise ValueError("fp8_training needs a of [T, K] and b of [E, K, N]. Leave it out.")
    options: dict = {"scale_layout": scale_layout, "out": out, "out_dtype": out_dtype}
    options |= {"accumulate": accumulate, "kernel": kernel}
    if dims == (2, 2):
        if after:
            raise ValueError("Groups along K take no bias, activation or out_format. Drop them.")
        return RAGGED_PRODUCT.run(RaggedProduct(left, right, cast(Tensor, offsets), **options))
    if offsets is None and counts is None and bias is None:
        result = PRODUCT.run(Product(left, right, after=after, **options))
    else:
        groups = counts if offsets is None else offsets
        if groups is None:  # only a grouped product has a bias for each matrix
            groups = left.data.new_full(a.shape[:1], a.shape[1], dtype=torch.int32)
        product = GroupedProduct(left, right, groups, (), after, masked=offsets is None, **options)
        result = fp8_product(product, fp8_training)
    return cast(Tensor, as_quantized(result) if isinstance(result, Operand) else result)


def _check_form(a: Operand, b: Operand, offsets: Tensor | None, counts: Tensor | None) -> None:
    dims = a.data.dim(), b.data.dim()
    if dims not in ((2, 3), (2, 2), (3, 3)):
        raise ValueError(
            f"a has shape {list(a.shown_shape)} and b has {list(b.shown_shape)}, but they must be "
            "[T, K] and [E, K, N]; [M, T] and [T, N]; or [E, M, K] and [E, K, N]."
        )
    if dims == (3, 3) and offsets is not None:
        raise ValueError("Two stacks take no offsets. For each matrix's valid rows, pass counts.")
    if dims != (3, 3) and (offsets is None or counts is not None):
        raise ValueError("A 2-D a needs offsets, and takes no counts. Pass where each group ends.")
