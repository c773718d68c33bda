"""The recipes of FP8 training, and their quantiser.

Each tensor is a factor of two products, along different dimensions. So it is quantised both ways
in one pass.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from cutegemm.core.memory_bound import QuantizeBothWaysArgs
from cutegemm.core.records import record
from cutegemm.dispatch.launch import do_nothing, lazy_launch
from cutegemm.formats.descriptors import FORMATS, Format
from cutegemm.formats.numeric import ceil_div
from cutegemm.formats.operand import Operand
from cutegemm.ops.declaration import Op
from cutegemm.ops.quantize import QUANTIZE, Quantize, operand_of

GROUPS, BLOCKS, MX = FORMATS["fp8_group"], FORMATS["fp8_block"], FORMATS["mxfp8"]
# The format of each tensor, and that of its transpose. In FP8, the second factor of each product is
# in blocks, because a scale for each of its rows would slow the GEMM by a fifth.
RECIPES = {
    "fp8": {"x": (GROUPS, BLOCKS), "weight": (BLOCKS, BLOCKS), "dy": (GROUPS, GROUPS)},
    "mxfp8": dict.fromkeys(("x", "weight", "dy"), (MX, MX)),
}
PITCH = 16  # the rows of a transpose are padded to a multiple of this, for TMA
BLOCK_ROWS = 128  # each expert is padded to a multiple of this, so that it has blocks of its own


@record
class BothWays(NamedTuple):
    """Its results are `x`, and the transpose of all its rows."""

    x: Tensor
    role: str
    recipe: str = "fp8"
    valid_rows: Tensor | None = None  # this and the next two are as in `QuantizeBothWaysArgs`
    gate: str | None = None
    dy: Tensor | None = None

    def formats(self) -> tuple[Format, Format]:
        return RECIPES[self.recipe][self.role]

    def run(self, wants_transpose: bool) -> tuple[Operand, ...]:
        if wants_transpose:
            return BOTH_WAYS.run(self._replace(x=self.x.detach()))
        return (QUANTIZE.run(Quantize.to(self.x, self.formats()[0])),)


def recipe_of(fp8_training: bool | str) -> str:
    return "mxfp8" if fp8_training == "mxfp8" else "fp8"


def kept_transposes(tensors: list[Tensor], recipe: str) -> list[Operand]:
    """Those of inputs and weights, which have one format, from the data and the scale of each."""
    format = RECIPES[recipe]["weight"][1]
    return [operand_of(tensors[i : i + 2], format) for i in range(0, len(tensors), 2)]


def weight_rows(weight: Tensor) -> Tensor:
    """The matrix that is quantised. Experts lie one below another."""
    if weight.dim() == 2:
        return weight
    spare = -weight.shape[1] % BLOCK_ROWS
    return (pad(weight, (0, 0, 0, spare)) if spare else weight).flatten(0, 1)


def as_weight(x: Operand, shape: torch.Size, is_transpose: bool) -> Operand:
    """A quantised weight of this shape or its transpose, without the padding."""
    n, format, scale = shape[-2], x.format, cast(Tensor, x.scale)
    if len(shape) == 2:
        return x._replace(data=x.data[:, :n]) if is_transpose else x
    if is_transpose:
        data, scale = (y.unflatten(1, (shape[0], -1)).transpose(0, 1) for y in (x.data, scale))
        return Operand(format, data[..., :n], scale[..., : ceil_div(n, format.group)])
    data, scale = (y.unflatten(0, (shape[0], -1)) for y in (x.data, scale))
    return Operand(format, data[:, :n], scale[:, : ceil_div(n, format.rows)])


def allocate(inputs: BothWays) -> tuple[Operand, Operand]:
    x, (format, other) = inputs.x, inputs.formats()
    x = x[:, : x.shape[1] // 2] if inputs.gate and inputs.dy is None else x
    (rows, columns), step = x.flatten(0, -2).shape, max(PITCH, other.k_multiple)
    transposed = x.new_empty(()).expand(columns, step * ceil_div(rows, step))
    return Operand.empty_like(x, format), Operand.empty_like(transposed, other)


def _prepare(like: BothWays) -> Callable[[BothWays], tuple[Operand, Operand]]:
    launch = lazy_launch() if like.x.numel() else do_nothing

    def call(inputs: BothWays) -> tuple[Operand, Operand]:
        result, transposed = allocate(inputs)
        rows = result._replace(data=result.data.flatten(0, -2))
        launch(QuantizeBothWaysArgs(rows, transposed, inputs.x.flatten(0, -2), *inputs[3:]))
        return result, transposed

    return call


def _unpack(inputs: BothWays, tensors: list[Tensor]) -> tuple[Operand, Operand]:
    format, other = inputs.formats()
    return operand_of(tensors[:2], format), operand_of(tensors[2:], other)


BOTH_WAYS = Op("quantize_both_ways", BothWays, _prepare, allocate, unpack=_unpack)
