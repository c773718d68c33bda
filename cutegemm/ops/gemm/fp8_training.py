"""`fp8_training`, in which a plain or grouped product and both its gradients run in FP8.

The backward pass keeps only the quantised transposes of `x` and of the weight.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias, cast

import torch
from torch import Tensor

from cutegemm.core.checks import check_option
from cutegemm.core.records import record
from cutegemm.formats.descriptors import RAW
from cutegemm.formats.operand import Operand
from cutegemm.ops.declaration import Context, Gradients, Op, Paths, autocast
from cutegemm.ops.gemm import gradients
from cutegemm.ops.gemm.arguments import Product, out_format
from cutegemm.ops.gemm.both_ways import (
    BothWays,
    allocate,
    as_weight,
    kept_transposes,
    recipe_of,
    weight_rows,
)
from cutegemm.ops.gemm.calls import Result
from cutegemm.ops.gemm.grouped import GROUPED_PRODUCT, RAGGED_PRODUCT, GroupedProduct, bias_gradient
from cutegemm.ops.gemm.product import PRODUCT, unpack_result
from cutegemm.ops.gemm.ragged import RaggedProduct
from cutegemm.ops.gemm.simplify import simplify

AnyProduct: TypeAlias = Product | GroupedProduct


@record
class QuantizeBoth(NamedTuple):
    """The input stage that quantises both operands, and the transposes that gradients need."""

    wants_dx: bool
    wants_dw: bool
    recipe: str = "fp8"


def check_recipe(fp8_training: object) -> None:
    check_option("fp8_training", fp8_training, (False, True, "mxfp8", None))


def check_sizes(fp8_training: object, n: int, k: int) -> None:
    if fp8_training == "mxfp8" and (n % 32 or k % 32):
        raise ValueError(
            f'fp8_training="mxfp8" needs N and K to be multiples of 32, but they are {n} and {k}. '
            "Pad the weight, or pass fp8_training=True."
        )


def fp8_product(product: AnyProduct, fp8_training: bool | str) -> Result:
    check_recipe(fp8_training)
    plain, op = _ops(product)
    if not fp8_training:
        return cast(Result, plain.run(product))
    cast(Callable, plain.check)(product)
    x, weight = product.a, product.b
    if x.is_quantized or weight.is_quantized or not (x.is_float and weight.is_float):
        raise TypeError("fp8_training quantises x and weight itself. Pass both unquantised.")
    if product.scale_layout not in (None, "linear"):
        raise ValueError("fp8_training makes its own scales. Leave out scale_layout.")
    weight = weight if weight.transposed else Operand(RAW, weight.data.mT).T
    check_sizes(fp8_training, *weight.shape[-2:])
    recipe = recipe_of(fp8_training)
    return cast(Result, op.run(_for_gradients(product._replace(b=weight), recipe)))


def _ops(product: AnyProduct) -> tuple[Op, Op]:
    """The op for such a product, and the one that trains it in FP8."""
    if isinstance(product, GroupedProduct):
        return GROUPED_PRODUCT, FP8_GROUPED_PRODUCT
    return PRODUCT, FP8_PRODUCT


def _stage(product: AnyProduct) -> QuantizeBoth:
    return cast(QuantizeBoth, product.before[0])


def _for_gradients(product: AnyProduct, recipe: str) -> AnyProduct:
    trains, x, weight = torch.is_grad_enabled(), product.a.data, product.b.data
    both = QuantizeBoth(trains and x.requires_grad, trains and weight.requires_grad, recipe)
    return product._replace(before=(both,))  # type: ignore[arg-type]


def _simplify(op: Op, product: Product, is_direct: bool) -> Callable[[Product], Result] | None:
    """A call may be traced with no gradients, and need them when it is run."""
    kept = _stage(product)
    wanted = _stage(_for_gradients(product, kept.recipe))
    if (wanted.wants_dx and not kept.wants_dx) or (wanted.wants_dw and not kept.wants_dw):
        return lambda product: op.without_autocast(_for_gradients(product, kept.recipe))
    return simplify(op, product, is_direct)


def valid_rows(offsets: Tensor | None) -> Tensor | None:
    """Rows past the last group may hold anything, and must not reach a transpose's scales."""
    return None if offsets is None else offsets.amax()


def _inputs(product: AnyProduct) -> tuple[BothWays, BothWays]:
    """How `x` and the weight are quantised."""
    recipe = _stage(product).recipe
    rows = valid_rows(product.offsets if isinstance(product, GroupedProduct) else None)
    x = BothWays(product.a.data, "x", recipe, rows)
    return x, BothWays(weight_rows(product.b.data), "weight", recipe)


def _forward(product: AnyProduct) -> tuple[Result, ...]:
    """The result, then each transpose that a gradient needs."""
    with torch.no_grad():
        stage, (x, weight) = _stage(product), _inputs(product)
        a, *kept_x = x.run(stage.wants_dw)
        b, *kept_weight = weight.run(stage.wants_dx)
        is_free = product.out is None and not out_format(product.after)
        dtype = product.out_dtype or (product.a.data.dtype if is_free else None)
        b = as_weight(b, product.b.data.shape, False)
        quantized = product._replace(a=a, b=b.T, before=(), out_dtype=dtype)
        return _ops(product)[0].without_autocast(quantized), *kept_x, *kept_weight


def _fake_forward(product: AnyProduct) -> tuple[Result, ...]:
    stage, (x, weight) = _stage(product), _inputs(product)
    kept = [x] * stage.wants_dw + [weight] * stage.wants_dx
    return _ops(product)[0].fake(product), *(allocate(each)[1] for each in kept)


def _unpack_forward(product: Product, tensors: list[Tensor]) -> tuple[Result, ...]:
    if out_format(product.after):
        return (unpack_result(product, tensors),)
    return tensors[0], *kept_transposes(tensors[1:], _stage(product).recipe)


def _cast_input(product: Product) -> Product:
    """The weight is quantised from its own dtype."""
    return product if product.out is not None else product._replace(a=autocast(product.a))


def _save(ctx: Context, product: AnyProduct, result: tuple, needed: Paths) -> None:
    gradients.save_addends(ctx, product.after)
    ctx.dtype, ctx.recipe = product.a.data.dtype, _stage(product).recipe
    kept = [x for operand in result[1:] for x in operand.as_bits()[1:3]]
    offsets = product.offsets if isinstance(product, GroupedProduct) else None
    ctx.save_for_backward(product.b.data, offsets, *kept)


def _backward(ctx: Context, dy: Tensor, needed: Paths) -> Gradients:
    """The weight's gradient is returned to autograd, which orders it among streams and hooks."""
    weight, offsets, *kept = ctx.saved_tensors
    found = gradients.addend_gradients(ctx, dy, needed) if offsets is None else {}
    if offsets is not None and "after.0.bias" in needed:
        found["after.0.bias"] = bias_gradient(dy, offsets)
    if not needed & {"a.data", "b.data"}:
        return found
    rows = BothWays(dy, "dy", ctx.recipe, valid_rows(offsets))
    by_row, *by_column = rows.run("b.data" in needed)
    transposes = kept_transposes(kept, ctx.recipe)

    def like_forward(a: Operand, b: Operand) -> AnyProduct:
        if offsets is None:
            return Product(a, b.T, out_dtype=ctx.dtype)
        return GroupedProduct(a, b.T, offsets, out_dtype=ctx.dtype)

    if "a.data" in needed and torch.is_grad_enabled():  # it may be differentiated in turn
        product = like_forward(Operand(RAW, dy), Operand(RAW, weight.mT))
        found["a.data"] = _ops(product)[1].without_autocast(_for_gradients(product, ctx.recipe))
    elif "a.data" in needed:
        transposed = as_weight(transposes[-1], weight.shape, True)
        product = like_forward(by_row, transposed)
        found["a.data"] = _ops(product)[0].without_autocast(product)
    if "b.data" in needed:
        found["b.data"] = weight_gradient(by_column[0], transposes[0], offsets, weight.dtype)
    return found


def weight_gradient(dy: Operand, x: Operand, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
    """From the two quantised transposes."""
    if offsets is None:
        return cast(Tensor, PRODUCT.without_autocast(Product(dy, x.T, out_dtype=dtype)))
    return RAGGED_PRODUCT.without_autocast(RaggedProduct(dy, x.T, offsets, out_dtype=dtype))


def _declare(name: str, inputs: type[AnyProduct], tangent: Callable | None) -> Op:
    return Op(
        name,
        cast(type[Product], inputs),
        lambda like: _forward,
        _fake_forward,
        autocast=_cast_input,
        simplify=cast(Callable, _simplify),
        save=_save,
        backward=_backward,
        tangent=tangent,
        unpack=_unpack_forward,
        keeps_more=True,
    )


FP8_PRODUCT = _declare("fp8_linear", Product, gradients.tangent)
FP8_GROUPED_PRODUCT = _declare("fp8_grouped_mm", GroupedProduct, None)
