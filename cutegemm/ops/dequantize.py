"""A weight's values in a float dtype, for the products that cannot read its scales."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutegemm.formats.numeric import FP4
from cutegemm.formats.quantized import Quantized
from cutegemm.ops import devices
from cutegemm.ops.arguments import describe, flatten
from cutegemm.ops.library import is_plain, put_together
from cutegemm.ops.operands import read_operand
from cutegemm.triton_fallback import dequantize as kernels


def dequantize(x: Tensor | Quantized, dtype: torch.dtype) -> Tensor:
    """As `Quantized.dequantize` gives them, but on a GPU in one pass."""
    if isinstance(x, Tensor):
        return x.to(dtype)
    if not (devices.has_kernels(x.data) and x.data.numel()) or x.scale is None:
        return x.dequantize(dtype)
    parts, _ = flatten(x.parts, align=False)
    out = torch.empty(parts.shape, dtype=dtype, device=x.device)
    with torch.cuda.device_of(out):
        kernels.dequantize(out, describe(parts), parts.data, parts.scale, parts.global_scale)
    return out.view(x.parts.shape).mT if x.transposed else out.view(x.parts.shape)


def values_of(parts: Sequence[Any], layout: str | None, name: str, dtype: torch.dtype) -> Tensor:
    """The operand `name` of a product, from `take_apart`. It can be traced."""
    return parts[0].to(dtype) if is_plain(parts[3]) else _values(*parts, layout, name, dtype)


@torch.library.custom_op("cutegemm::dequantize", mutates_args=())
def _values(
    data: Tensor, scale: Tensor | None, global_scale: Tensor | None, label: str,
    layout: str | None, name: str, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """K is contiguous in the result."""
    x, raw = put_together(data, scale, global_scale, label)
    if name == "b" and isinstance(x, Tensor) and x.dim() == 3:  # an expert at a time
        scales = [None] * len(x) if raw is None else raw
        experts = [read_operand(*each, layout, name) for each in zip(x, scales, strict=True)]
        return torch.stack([dequantize(Quantized.wrap(each), dtype) for each in experts]).mT
    if isinstance(x, Tensor):
        x = Quantized.wrap(read_operand(x, raw, layout, name), name == "b")
    values = dequantize(x, dtype)
    return values.mT.contiguous().mT if name == "b" else values.contiguous()


@_values.register_fake
def _(data: Tensor, scale: Any, global_scale: Any, label: str, *rest: Any) -> Tensor:
    _, name, dtype = rest
    x, _ = put_together(data, scale, global_scale, label)
    shape = list(x.shape)
    if name == "b":
        shape[-2:] = shape[-1], shape[-2]
    shape[-1] *= 2 if isinstance(x, Tensor) and x.dtype == FP4 else 1
    values = data.new_empty(shape, dtype=dtype)
    return values.mT if name == "b" else values
