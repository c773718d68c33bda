"""The product's op. `mm`, `linear`, a layer and a `QuantizedWeight` all call it."""

from typing import cast

import torch
from torch import Tensor

from cutegemm.core.gemm import Stage
from cutegemm.formats.descriptors import FORMATS, RAW
from cutegemm.formats.operand import Operand, new_tuple
from cutegemm.ops.declaration import Context, Gradients, Op, Paths, autocast
from cutegemm.ops.gemm import gradients
from cutegemm.ops.gemm.arguments import Product, check_types, out_format, result_shape, usual_dtype
from cutegemm.ops.gemm.batches import leading_shape
from cutegemm.ops.gemm.calls import Result, prepare_product
from cutegemm.ops.gemm.simplify import simplify
from cutegemm.ops.quantize import operand_of
from cutegemm.stages import Bias, QuantizeOutput, Residual, activation_stage


def output_stages(
    bias: Tensor | None,
    activation: str | None = None,
    residual: Tensor | None = None,
    out_format: str | None = None,
) -> tuple[Stage, ...]:
    """The stages that a public call's options stand for, in the order in which they apply."""
    stages: tuple[Stage, ...] = () if bias is None else (new_tuple(Bias, (bias,)),)
    if activation is not None:
        stages += (activation_stage(activation),)
    if residual is not None:
        stages += (new_tuple(Residual, (residual,)),)
    if out_format is not None:
        stages += (QuantizeOutput(out_format),)
    return stages


def multiply(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    """`a @ b`, as a step of a gradient."""
    product = Product(Operand(RAW, a), Operand(RAW, b), out_dtype=out_dtype)
    return cast(Tensor, PRODUCT.without_autocast(product))


def cast_operands(product: Product) -> Product:
    if product.out is not None:
        return product
    return new_tuple(type(product), (autocast(product.a), autocast(product.b), *product[2:]))


def fake_result(product: Product, shape: tuple[int, ...]) -> Result:
    """`shape` is that of the product before its output stages."""
    shape, like = result_shape(shape, product.after), product.a.data
    if format := out_format(product.after):
        return Operand.empty_like(like.new_empty(shape, dtype=torch.float32), FORMATS[format])
    return like.new_empty(shape, dtype=product.out_dtype or usual_dtype(product.a))


def unpack_result(product: Product, tensors: list[Tensor]) -> Result:
    format = out_format(product.after)
    return operand_of(tensors, FORMATS[format]) if format else tensors[0]


def fake_product(product: Product) -> Result:
    a, b = product.a.shown_shape, product.b.shown_shape
    return fake_result(product, (*leading_shape(a, b), a[-2], b[-1]))


def _save(ctx: Context, product: Product, result: Result, needed: Paths) -> None:
    ctx.name = "linear" if product.before else "mm"
    gradients.save_operands(ctx, product, needed)


def _backward(ctx: Context, gradient: Tensor, needed: Paths) -> Gradients:
    a, b, dy, _ = gradients.saved_operands(ctx, gradient, needed, ctx.name)
    found = gradients.addend_gradients(ctx, gradient, needed)
    if b is not None:
        found["a.data"] = _summed_product(dy, b.mT, ctx.leading_shapes[0], ctx.dtype)
    if a is not None:  # it gets the orientation of `b`, so that a weight's gradient needs no copy
        if not ctx.leading_shapes[1]:
            a, dy = a.flatten(0, -2), dy.flatten(0, -2)
        factors = (dy.mT, a) if ctx.b_is_k_major else (a.mT, dy)
        db = _summed_product(*factors, ctx.leading_shapes[1], ctx.dtype)
        found["b.data"] = gradients.as_stored(ctx, db.mT if ctx.b_is_k_major else db)
    return found


def _summed_product(a: Tensor, b: Tensor, leading: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An operand that was broadcast gets the sum of its gradients, which is taken in FP32."""
    if leading_shape(a.shape, b.shape) == tuple(leading):
        return multiply(a, b, dtype)
    each = multiply(a, b, torch.float32)
    return each.sum_to_size(*leading, *each.shape[-2:]).to(dtype)


PRODUCT: Op[Product, Result] = Op(
    "mm",
    Product,
    prepare_product,
    fake_product,
    check=check_types,
    autocast=cast_operands,
    simplify=simplify,
    save=_save,
    backward=_backward,
    tangent=gradients.tangent,
    unpack=unpack_result,
)
