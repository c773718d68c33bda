"""The products that are computed through a simpler one, on every route."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor

from cutegemm.core.checks import copy_out, has_dtensor, needs_gradient, refuse_out
from cutegemm.formats.operand import Operand
from cutegemm.ops.declaration import Op
from cutegemm.ops.gemm import sharded
from cutegemm.ops.gemm.arguments import Product, out_format, usual_dtype
from cutegemm.ops.gemm.calls import Result
from cutegemm.ops.gemm.ordering import has_order, in_stored_order
from cutegemm.stages import Residual
from cutegemm.stages.addends import Addend
from cutegemm.stages.quantize import bounded


def simplify(op: Op, product: Product, is_direct: bool) -> Callable[[Product], Result] | None:
    """It serves any record with the fields of a `Product`."""
    if has_order(product.a, product.b):
        return partial(_in_stored_order, op)
    if product.b.input_amax is not None and _is_bounded(product):
        return partial(_bounded, op)
    if _is_vector(product.a) or _is_vector(product.b):
        return partial(_as_matrices, op)
    if is_direct:
        return None
    tensors = [*product.a, *product.b, *[x for stage in product.after for x in stage]]
    if product.out is not None:
        refuse_out(product.out, *tensors)
        return partial(_copied_out, op)
    if has_dtensor(*tensors):
        return partial(sharded.product, op)
    if not needs_gradient(*tensors) or all(isinstance(x, Addend) for x in product.after):
        return None
    return partial(_with_stages_apart, op)


def _with_stages_apart(op: Op, product: Product) -> Tensor:
    """An activation's gradient needs the product before it, so it runs after the kernel."""
    if out_format(product.after):
        raise ValueError(
            "out_format cannot be used with gradients. Use torch.no_grad(), or leave it out."
        )
    count = [isinstance(x, Addend) for x in product.after].index(False)
    first = product._replace(after=product.after[:count], out_dtype=torch.float32)
    result = op.without_autocast(first)
    for stage in product.after[count:]:
        stage.check(tuple(result.shape))
        result = stage.reference(result)
    return result.to(product.out_dtype or usual_dtype(product.a))


def _in_stored_order(op: Op, product: Product) -> Result:
    a, b = in_stored_order(product.a, product.b)
    return op.without_autocast(product._replace(a=a, b=b))


def _is_bounded(product: Product) -> bool:
    return product.a.is_float and any(x.is_bounded(product.b) for x in product.before)


def _bounded(op: Op, product: Product) -> Result:
    x, b = bounded(product.a.data, product.b)
    return op.without_autocast(product._replace(a=product.a._replace(data=x), b=b))


def _copied_out(op: Op, product: Product) -> Tensor:
    dtype = getattr(product.out, "dtype", None)
    result = op.without_autocast(product._replace(out=None, out_dtype=dtype))
    return copy_out(result, product.out, product.out_dtype)


def _is_vector(x: Operand) -> bool:
    return not x.is_quantized and x.scale is None and x.data.dim() == 1


def _as_matrices(op: Op, product: Product) -> Result:
    """As in `torch.matmul`, a vector is a matrix for the length of the call."""
    a, b, is_row, is_column = product.a, product.b, _is_vector(product.a), _is_vector(product.b)
    if is_column and out_format(product.after):
        raise ValueError("out_format scales along N, which a 1-D b lacks. Use b[:, None].")

    def expand(x: Tensor | None) -> Tensor | None:
        """For a tensor of the result's shape. Anything else is left for the checks."""
        if not isinstance(x, Tensor):
            return x
        matrix = x[..., None] if is_column else x
        return matrix.unsqueeze(-2) if is_row and matrix.dim() else matrix

    after = [
        Residual(cast(Tensor, expand(x.residual))) if isinstance(x, Residual) else x
        for x in product.after
    ]
    result = op.without_autocast(
        product._replace(
            a=a._replace(data=a.data[None]) if is_row else a,
            b=b._replace(data=b.data[:, None]) if is_column else b,
            after=tuple(after),
            out=expand(product.out),
        )
    )
    if product.out is not None:
        return product.out
    if isinstance(result, Operand):
        scale = cast(Tensor, result.scale).squeeze(-2)
        return result._replace(data=result.data.squeeze(-2), scale=scale)
    result = result.squeeze(-2) if is_row else result
    return result.squeeze(-1) if is_column else result
