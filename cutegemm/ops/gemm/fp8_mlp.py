"""A gated MLP under `fp8_training`, dense or of experts, as one op.

The quantiser applies the gate and its gradient, so neither goes through memory in 16 bits. The
gate's layer and "up" share the quantised input.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.core.checks import has_tangent, refuse_backward
from cutegemm.core.memory_bound import FUSED_GATES
from cutegemm.core.records import record
from cutegemm.formats.descriptors import RAW
from cutegemm.formats.operand import Operand
from cutegemm.formats.slicing import take
from cutegemm.ops.declaration import Context, Gradients, Op, Paths, casting
from cutegemm.ops.gemm.arguments import Product
from cutegemm.ops.gemm.both_ways import (
    BothWays,
    allocate,
    as_weight,
    kept_transposes,
    recipe_of,
    weight_rows,
)
from cutegemm.ops.gemm.fp8_training import fp8_product, valid_rows, weight_gradient
from cutegemm.ops.gemm.grouped import GROUPED_PRODUCT, GroupedProduct
from cutegemm.ops.gemm.product import PRODUCT, output_stages
from cutegemm.stages import Gate

BLOCK = 128  # the quantiser takes this many columns at a time, from one half


@record
class Fp8Mlp(NamedTuple):
    """`(activation(x @ gate.T) * (x @ up.T)) @ down.T`, with no biases."""

    x: Tensor  # [T, H]
    gate: Tensor  # [I, H], or [2I, H] if it also has "up". Experts have E before that
    up: Tensor | None
    down: Tensor
    activation: str
    fp8_training: bool | str
    offsets: Tensor | None = None  # of each expert's rows, where one weight has both halves

    @property
    def recipe(self) -> str:
        return recipe_of(self.fp8_training)

    def first_weights(self) -> list[Tensor]:
        return [self.gate] if self.up is None else [self.gate, self.up]

    def is_served(self) -> bool:
        (rows, hidden), inner = self.x.shape, self.down.shape[-1]
        widths = [x.shape[-2] for x in self.first_weights()]
        fits = widths in ([inner, inner], [2 * inner]) and self.gate.shape[-1] == hidden
        is_whole = inner % BLOCK == hidden % 32 == self.down.shape[-2] % 32 == 0 < rows * inner
        return self.activation in FUSED_GATES and fits and is_whole


def _multiply(
    a: Operand, weight: Operand, offsets: Tensor | None, out: Tensor, adds: bool = False
) -> Tensor:
    if offsets is None:
        after = output_stages(None, None, out if adds else None)
        PRODUCT.without_autocast(Product(a, weight.T, (), after, out))
    else:
        GROUPED_PRODUCT.without_autocast(GroupedProduct(a, weight.T, offsets, out=out))
    return out


def _quantizers(mlp: Fp8Mlp, halves: Tensor) -> list[BothWays]:
    """Those of the input, of the hidden states and of each weight."""
    recipe, rows = mlp.recipe, valid_rows(mlp.offsets)
    weights = [BothWays(weight_rows(x), "weight", recipe) for x in (*mlp.first_weights(), mlp.down)]
    hidden = BothWays(halves, "x", recipe, rows, mlp.activation)
    return [BothWays(mlp.x, "x", recipe, rows), hidden, *weights]


def _results(mlp: Fp8Mlp) -> tuple[Tensor, Tensor]:
    (rows, _), (*_, n, inner) = mlp.x.shape, mlp.down.shape
    return mlp.x.new_empty(rows, n), mlp.x.new_empty(rows, 2 * inner)


@torch.no_grad()
def _forward(mlp: Fp8Mlp) -> tuple[Tensor | Operand, ...]:
    """The result, the two halves before the gate, and the transpose from each quantiser."""
    y, halves = _results(mlp)
    of_x, of_hidden, *of_weights = _quantizers(mlp, halves)
    (x, x_transposed), weights = of_x.run(True), [each.run(True) for each in of_weights]
    parts = halves.chunk(len(weights) - 1, 1)
    for given, (weight, _), out in zip(mlp.first_weights(), weights, parts, strict=False):
        _multiply(x, as_weight(weight, given.shape, False), mlp.offsets, out)
    hidden, hidden_transposed = of_hidden.run(True)
    _multiply(hidden, as_weight(weights[-1][0], mlp.down.shape, False), mlp.offsets, y)
    return y, halves, x_transposed, hidden_transposed, *(each[1] for each in weights)


def _fake(mlp: Fp8Mlp) -> tuple[Tensor | Operand, ...]:
    y, halves = _results(mlp)
    return y, halves, *(allocate(each)[1] for each in _quantizers(mlp, halves))


def _in_steps(mlp: Fp8Mlp) -> Tensor:
    def linear(x: Tensor, weight: Tensor) -> Tensor:
        a, b = Operand(RAW, x), Operand(RAW, weight).T
        product = Product(a, b) if mlp.offsets is None else GroupedProduct(a, b, mlp.offsets)
        return cast(Tensor, fp8_product(product, mlp.fp8_training))

    gate, halves = Gate(mlp.activation), [linear(mlp.x, x) for x in mlp.first_weights()]
    return linear(gate.reference(*halves) if mlp.up is None else gate.combine(*halves), mlp.down)


def _simplify(op: Op, mlp: Fp8Mlp, is_direct: bool) -> Callable[[Fp8Mlp], Tensor] | None:
    return None if mlp.is_served() and not has_tangent(*mlp[:4]) else _in_steps


def _save(ctx: Context, mlp: Fp8Mlp, result: tuple, needed: Paths) -> None:
    """Only a second derivative reads `x`, and experts have too many rows to keep for that."""
    ctx.options = mlp.activation, mlp.fp8_training
    kept = [x for operand in result[2:] for x in operand.as_bits()[1:3]]
    x = mlp.x if mlp.offsets is None else None
    ctx.save_for_backward(x, mlp.gate, mlp.up, mlp.down, mlp.offsets, result[1], *kept)


def _backward(ctx: Context, dy: Tensor, needed: Paths) -> Gradients:
    x, gate, up, down, offsets, halves, *kept = ctx.saved_tensors
    mlp = Fp8Mlp(x, gate, up, down, ctx.options[0], ctx.options[1], offsets)
    if torch.is_grad_enabled():
        if offsets is not None:
            refuse_backward("moe", "the gradients of fp8_training")
        names = sorted(needed)
        inputs = [getattr(mlp, name) for name in names]
        found = torch.autograd.grad(_in_steps(mlp), inputs, dy, create_graph=True)
        return dict(zip(names, found, strict=True))
    x_transposed, hidden_transposed, *weights = kept_transposes(kept, mlp.recipe)
    rows, gradients = valid_rows(offsets), Gradients()
    by_row, *by_column = BothWays(dy, "dy", mlp.recipe, rows).run("down" in needed)
    if "down" in needed:
        gradients["down"] = weight_gradient(by_column[0], hidden_transposed, offsets, down.dtype)
    d_hidden = halves.new_empty(halves.shape[0], down.shape[-1])
    _multiply(by_row, as_weight(weights[-1], down.shape, True), offsets, d_hidden)
    by_row, transposed = BothWays(halves, "dy", mlp.recipe, rows, mlp.activation, d_hidden).run(
        True
    )
    dx, width = halves.new_empty(halves.shape[0], gate.shape[-1]), gate.shape[-2]
    for i, (name, given) in enumerate(zip(("gate", "up"), mlp.first_weights(), strict=False)):
        own = slice(i * width, (i + 1) * width)
        if name in needed:
            factors = take(transposed, own), x_transposed
            gradients[name] = weight_gradient(*factors, offsets, given.dtype)
        if "x" in needed:
            factors = take(by_row, (..., own)), as_weight(weights[i], given.shape, True)
            gradients["x"] = _multiply(*factors, offsets, dx, adds=i > 0)
    return gradients


FP8_MLP: Op = Op(
    "fp8_mlp",
    Fp8Mlp,
    lambda like: _forward,
    _fake,
    autocast=casting("x"),
    simplify=cast(Callable, _simplify),
    save=_save,
    backward=_backward,
    unpack=lambda mlp, tensors: (*tensors[:2], *kept_transposes(tensors[2:], mlp.recipe)),
    keeps_more=True,
)
