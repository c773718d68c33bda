"""What the products' gradients share. Quantised operands are frozen."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.core.checks import refuse_backward
from cutegemm.core.gemm import Stage
from cutegemm.core.records import map_tensors, named_tensors
from cutegemm.formats.operand import Operand
from cutegemm.ops.declaration import Context, Gradients, Op, Paths, refuse_tangent
from cutegemm.ops.gemm.arguments import Product
from cutegemm.ops.gemm.dequantize import values_of
from cutegemm.ops.gemm.operands import layout_pair
from cutegemm.stages.addends import Addend


def parts_of(x: Operand) -> tuple[Tensor | None, ...]:
    """Its tensors, for `save_for_backward`. `without_parts` has the rest."""
    scale = x.scale if isinstance(x.scale, Tensor) else None
    return x.data, scale, x.global_scale, x.zero_point


def without_parts(x: Operand) -> Operand:
    scale = None if isinstance(x.scale, Tensor) else x.scale
    empty = cast(Tensor, None)
    return Operand(
        x.format, empty, scale, swizzled=x.swizzled, dtypes=x.dtypes, transposed=x.transposed
    )


def with_parts(x: Operand, parts: tuple) -> Operand:
    data, scale, global_scale, zero_point = parts
    return Operand(
        x.format,
        data,
        x.scale if scale is None else scale,
        global_scale,
        x.swizzled,
        zero_point,
        *x[6:],
    )


def refuse_frozen(name: str, needed: Paths, **is_float: bool) -> None:
    """The keywords say which operands are float tensors."""
    for path in needed:
        operand, _, part = path.partition(".")
        if operand in is_float and not (is_float[operand] and part == "data"):
            refuse_backward(name, "quantised data or scales")


def save_addends(ctx: Context, after: tuple[Stage, ...]) -> None:
    """Only addends are left in a product that needs a gradient."""
    named = named_tensors(after, ".after")
    ctx.addends = [(path, type(x), y.shape) for x, (path, y) in zip(after, named, strict=True)]


def addend_gradients(ctx: Context, dy: Tensor, needed: Paths) -> Gradients:
    return {path: kind.gradient(dy, shape) for path, kind, shape in ctx.addends if path in needed}


def save_operands(ctx: Context, product: Product, needed: Paths, *more: Tensor) -> None:
    """Each operand is kept only for the other's gradient."""
    a, b = product.a, product.b
    save_addends(ctx, product.after)
    ctx.operands, ctx.layouts = (without_parts(a), without_parts(b)), product.scale_layout
    ctx.is_float = {"a": a.is_float, "b": b.is_float}
    ctx.dtype = next((x.data.dtype for x in (a, b) if x.is_float), None)
    ctx.leading_shapes = a.data.shape[:-2], b.data.shape[:-2]
    ctx.b_is_k_major = b.data.stride(-2 if b.transposed else -1) != 1
    kept_a = parts_of(a) if "b.data" in needed else (None,) * 4
    kept_b = parts_of(b) if "a.data" in needed else (None,) * 4
    ctx.save_for_backward(*kept_a, *kept_b, *more)


class Saved(NamedTuple):
    """What the gradients are computed from, in one float dtype."""

    a: Tensor | None  # None if `b` needs no gradient
    b: Tensor | None  # None if `a` needs no gradient
    dy: Tensor
    more: tuple[Tensor, ...]


def saved_operands(ctx: Context, dy: Tensor, needed: Paths, name: str) -> Saved:
    refuse_frozen(name, needed, **ctx.is_float)
    saved, dtype = ctx.saved_tensors, ctx.dtype or dy.dtype
    if dtype == torch.float32 and ctx.is_float["a"] and not ctx.is_float["b"]:
        dtype = torch.bfloat16  # the forward pass had quantised `a`
    found = [
        None if parts[0] is None else values_of(with_parts(x, parts), dtype, role, layout)
        for x, parts, role, layout in zip(
            ctx.operands, (saved[:4], saved[4:8]), "ab", layout_pair(ctx.layouts), strict=True
        )
    ]
    return Saved(found[0], found[1], dy.to(dtype).contiguous(), saved[8:])


def as_stored(ctx: Context, db: Tensor) -> Tensor:
    """The gradient of `b`, in the orientation of its data."""
    return db.mT if ctx.operands[1].transposed else db


def tangent(op: Op, product: Product, tangents: dict[str, Tensor], result: Tensor) -> Tensor:
    """A product is linear in each factor and in each addend."""
    # A calibrated range says nothing about the size of a tangent.
    b = product.b._replace(input_amax=None)
    bare = product._replace(b=b, after=(), out_dtype=torch.float32)
    addends = {
        path: x
        for x, (path, _) in zip(product.after, named_tensors(product.after, ".after"), strict=True)
        if isinstance(x, Addend)
    }
    if refused := tangents.keys() - {"a.data", "b.data", *addends}:
        refuse_tangent(op.name, sorted(refused))
    terms = [
        x if path in addends else op.without_autocast(_with_tensor(bare, path, x))
        for path, x in tangents.items()
    ]
    return cast(Tensor, sum(terms, torch.zeros_like(result, dtype=torch.float32)))


def _with_tensor(product: Product, path: str, new: Tensor) -> Product:
    return map_tensors(product, lambda each, x: new if each == path else x)
