"""`linear(..., fp8_training=True)`, in which all three products run in block-scaled FP8.

Each tensor is a factor of two products, along different dimensions. So it is quantised both ways
in one pass, and the backward pass keeps the transposes of `x` and of the weight in FP8.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.core.checks import check_option
from cutegemm.core.memory_bound import QuantizeBothWaysArgs
from cutegemm.core.records import record
from cutegemm.dispatch.launch import do_nothing, lazy_launch
from cutegemm.formats.descriptors import FORMATS, RAW
from cutegemm.formats.numeric import ceil_div
from cutegemm.formats.operand import Operand
from cutegemm.ops.declaration import Context, Gradients, Op, Paths, autocast
from cutegemm.ops.gemm import gradients
from cutegemm.ops.gemm.arguments import Product, check_types, out_format
from cutegemm.ops.gemm.calls import Result
from cutegemm.ops.gemm.product import PRODUCT, fake_product, unpack_result
from cutegemm.ops.gemm.simplify import simplify
from cutegemm.ops.quantize import QUANTIZE, Quantize, operand_of

GROUPS, BLOCKS = FORMATS["fp8_group"], FORMATS["fp8_block"]
# The format of each tensor, and that of its transpose. The second factor of each product is in
# blocks, because a scale for each of its rows would slow the GEMM by a fifth.
RECIPE = {"x": (GROUPS, BLOCKS), "weight": (BLOCKS, BLOCKS), "dy": (GROUPS, GROUPS)}
PITCH = 16  # the rows of a transpose are padded to a multiple of this, for TMA


@record
class QuantizeBoth(NamedTuple):
    """The input stage that quantises both operands, and the transposes that gradients need."""

    wants_dx: bool
    wants_dw: bool


@record
class BothWays(NamedTuple):
    """Its results are `x`, and the transpose of all its rows."""

    x: Tensor
    role: str  # in RECIPE


def check_recipe(fp8_training: object) -> None:
    check_option("fp8_training", fp8_training, (False, True, None))


def fp8_product(product: Product, fp8_training: bool) -> Result:
    check_recipe(fp8_training)
    if not fp8_training:
        return PRODUCT.run(product)
    check_types(product)
    x, weight = product.a, product.b
    if x.is_quantized or weight.is_quantized or not (x.is_float and weight.is_float):
        raise TypeError("fp8_training quantises x and weight itself. Pass both unquantised.")
    if product.scale_layout not in (None, "linear"):
        raise ValueError("fp8_training makes its own scales. Leave out scale_layout.")
    return cast(Result, FP8_PRODUCT.run(_for_gradients(product)))


def _for_gradients(product: Product) -> Product:
    trains, x, weight = torch.is_grad_enabled(), product.a.data, product.b.data
    both = QuantizeBoth(trains and x.requires_grad, trains and weight.requires_grad)
    return product._replace(before=(both,))  # type: ignore[arg-type]


def _simplify(op: Op, product: Product, is_direct: bool) -> Callable[[Product], Result] | None:
    """A call may be traced with no gradients, and need them when it is run."""
    wanted, kept = _for_gradients(product).before[0], product.before[0]
    if (wanted[0] and not kept[0]) or (wanted[1] and not kept[1]):  # type: ignore[misc]
        return lambda product: op.without_autocast(_for_gradients(product))
    return simplify(op, product, is_direct)


def _allocate(inputs: BothWays) -> tuple[Operand, Operand]:
    x, (format, other) = inputs.x, RECIPE[inputs.role]
    rows, columns = x.flatten(0, -2).shape
    transposed = x.new_empty(()).expand(columns, PITCH * ceil_div(rows, PITCH))
    return Operand.empty_like(x, format), Operand.empty_like(transposed, other)


def _prepare_both_ways(like: BothWays) -> Callable[[BothWays], tuple[Operand, Operand]]:
    launch = lazy_launch() if like.x.numel() else do_nothing

    def call(inputs: BothWays) -> tuple[Operand, Operand]:
        result, transposed = _allocate(inputs)
        rows = result._replace(data=result.data.flatten(0, -2))
        launch(QuantizeBothWaysArgs(rows, transposed, inputs.x.flatten(0, -2)))
        return result, transposed

    return call


def _unpack_both_ways(inputs: BothWays, tensors: list[Tensor]) -> tuple[Operand, Operand]:
    format, other = RECIPE[inputs.role]
    return operand_of(tensors[:2], format), operand_of(tensors[2:], other)


def _quantized(x: Tensor, role: str, both_ways: bool) -> tuple[Operand, ...]:
    if both_ways:
        return BOTH_WAYS.run(BothWays(x.detach(), role))
    return (QUANTIZE.run(Quantize.to(x, RECIPE[role][0])),)


def _forward(product: Product) -> tuple[Result, ...]:
    """The result, then each transpose that a gradient needs."""
    wants_dx, wants_dw = cast(QuantizeBoth, product.before[0])
    a, *kept_x = _quantized(product.a.data, "x", wants_dw)
    b, *kept_weight = _quantized(product.b.data, "weight", wants_dx)
    is_free = product.out is None and not out_format(product.after)
    dtype = product.out_dtype or (product.a.data.dtype if is_free else None)
    quantized = product._replace(a=a, b=b.T, before=(), out_dtype=dtype)
    with torch.no_grad():
        return PRODUCT.without_autocast(quantized), *kept_x, *kept_weight


def _fake_forward(product: Product) -> tuple[Result, ...]:
    wants_dx, wants_dw = cast(QuantizeBoth, product.before[0])
    kept = [BothWays(product.a.data, "x")] * wants_dw
    kept += [BothWays(product.b.data, "weight")] * wants_dx
    return fake_product(product), *(_allocate(each)[1] for each in kept)


def _unpack_forward(product: Product, tensors: list[Tensor]) -> tuple[Result, ...]:
    if out_format(product.after):
        return (unpack_result(product, tensors),)
    kept = [operand_of(tensors[i : i + 2], BLOCKS) for i in range(1, len(tensors), 2)]
    return tensors[0], *kept


def _cast_input(product: Product) -> Product:
    """The weight is quantised from its own dtype."""
    return product if product.out is not None else product._replace(a=autocast(product.a))


def _save(ctx: Context, product: Product, result: tuple, needed: Paths) -> None:
    gradients.save_addends(ctx, product.after)
    ctx.dtype = product.a.data.dtype
    kept = [x for operand in result[1:] for x in operand.as_bits()[1:3]]
    ctx.save_for_backward(product.b.data, *kept)


def _backward(ctx: Context, dy: Tensor, needed: Paths) -> Gradients:
    """The weight's gradient is returned to autograd, which orders it among streams and hooks."""
    weight, *kept = ctx.saved_tensors
    found = gradients.addend_gradients(ctx, dy, needed)
    if not needed & {"a.data", "b.data"}:
        return found
    by_row, *by_column = _quantized(dy, "dy", "b.data" in needed)

    def multiply(a: Operand, b: Operand, dtype: torch.dtype) -> Tensor:
        return cast(Tensor, PRODUCT.without_autocast(Product(a, b.T, out_dtype=dtype)))

    if "a.data" in needed and torch.is_grad_enabled():  # it may be differentiated in turn
        product = _for_gradients(
            Product(Operand(RAW, dy), Operand(RAW, weight.T).T, out_dtype=ctx.dtype)
        )
        found["a.data"] = cast(Tensor, FP8_PRODUCT.without_autocast(product))
    elif "a.data" in needed:
        transposed = operand_of([kept[-2][:, : weight.shape[0]], kept[-1]], BLOCKS)
        found["a.data"] = multiply(by_row, transposed, ctx.dtype)
    if "b.data" in needed:
        found["b.data"] = multiply(by_column[0], operand_of(kept[:2], BLOCKS), weight.dtype)
    return found


BOTH_WAYS = Op(
    "quantize_both_ways", BothWays, _prepare_both_ways, _allocate, unpack=_unpack_both_ways
)
FP8_PRODUCT: Op[Product, tuple] = Op(
    "fp8_linear",
    Product,
    lambda like: _forward,
    _fake_forward,
    autocast=_cast_input,
    simplify=cast(Callable, _simplify),
    save=_save,
    backward=_backward,
    tangent=gradients.tangent,
    unpack=_unpack_forward,
    keeps_more=True,
)
