"""The dequantiser that gradients, LoRA and a `QuantizedWeight` use."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.core.memory_bound import DequantizeArgs
from cutegemm.core.records import record
from cutegemm.core.torch_private import allocator
from cutegemm.dispatch.launch import lazy_launch
from cutegemm.formats.numeric import FP4
from cutegemm.formats.operand import Operand, in_original_order
from cutegemm.ops.declaration import Op
from cutegemm.ops.gemm.batches import flatten
from cutegemm.ops.gemm.operands import read_operand


@record
class Dequantize(NamedTuple):
    """Its result is contiguous, with K last."""

    x: Operand
    dtype: torch.dtype
    role: str = "a"  # whether a raw `x` is the "a" or the "b" of a product
    scale_layout: str | None = None


def values_of(
    x: Operand, dtype: torch.dtype, role: str = "a", scale_layout: str | None = None
) -> Tensor:
    """What `Quantized.dequantize` gives, but in one pass. It can be traced."""
    if x.is_float:
        return (x.data.mT if x.transposed else x.data).to(dtype)
    inputs = Dequantize(x._replace(order=None, input_amax=None), dtype, role, scale_layout)
    values = in_original_order(DEQUANTIZE.run(inputs), x.order)
    return values.mT if (x.transposed if x.is_quantized else role == "b") else values


def _read(inputs: Dequantize) -> Operand:
    x, _, role, scale_layout = inputs
    return (
        x.typed()._replace(transposed=False)
        if x.is_quantized
        else read_operand(x, scale_layout, role)
    )


def prepare_dequantize(inputs: Dequantize) -> Callable[[Dequantize], Tensor]:
    x, dtype, role, _ = inputs
    is_stack = isinstance(x.scale, Tensor) and x.data.dim() == x.scale.dim() == 3
    if is_stack and role == "b" and not x.is_quantized and 0 < len(x.data) == len(x.scale):  # type: ignore[arg-type]
        return _one_expert_at_a_time
    like = _read(inputs)
    if x.is_quantized:
        like.check()
    if like.scale is None or not like.data.numel():
        return lambda inputs: _read(inputs).values(torch.float32).to(dtype).contiguous()
    allocate, launch = allocator(like.shape, dtype, like.data.device), lazy_launch()

    def call(inputs: Dequantize) -> Tensor:
        x, out = _read(inputs), allocate()
        matrix = x if out.dim() == 2 else flatten(x, align=False)[0]
        launch(DequantizeArgs(out.view(matrix.shape), matrix))
        return out

    return call


def _one_expert_at_a_time(inputs: Dequantize) -> Tensor:
    """Each expert's raw scale is swizzled on its own."""
    x = inputs.x
    experts = (
        x._replace(data=data, scale=scale)
        for data, scale in zip(x.data, cast(Tensor, x.scale), strict=True)
    )
    return torch.stack([DEQUANTIZE.run(inputs._replace(x=each)) for each in experts])


def _fake(inputs: Dequantize) -> Tensor:
    x, shape = inputs.x, list(inputs.x.shape)
    if not x.is_quantized:
        if inputs.role == "b":
            shape[-2:] = shape[-1], shape[-2]
        shape[-1] *= 2 if x.dtypes and x.dtypes[0] == FP4 else 1
    return x.data.new_empty(shape, dtype=inputs.dtype)


DEQUANTIZE = Op("dequantize", Dequantize, prepare_dequantize, _fake)
