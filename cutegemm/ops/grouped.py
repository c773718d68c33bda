"""`grouped_mm`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.formats.quantized import Quantized
from cutegemm.ops import grouped_op
from cutegemm.ops.gradients import needs_gradient
from cutegemm.ops.library import autocast, tensors_of
from cutegemm.ops.tensors import check_float, check_tensor, one_device


def grouped_mm(
    a: Tensor | Quantized, b: Tensor | Quantized, offsets: Tensor,
    scale_a: Tensor | float | None = None, scale_b: Tensor | None = None, *,
    scale_layout: Any = None, bias: Tensor | None = None, out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor:  # fmt: skip
    """Rows `offsets[e - 1]` to `offsets[e]` of `[T, K]`, times `b[e]` of `[E, K, N]`."""
    a, b = autocast(a, b)
    for name, x, dims in (("a", a, "T, K"), ("b", b, "E, K, N")):
        if not isinstance(x, Tensor | Quantized):
            raise TypeError(f"{name} must be a tensor or Quantized, not {type(x).__name__}.")
        if len(x.shape) != len(dims.split()):
            raise ValueError(f"{name} has shape {list(x.shape)}, but must be [{dims}].")
    experts = b.shape[0]
    check_tensor("offsets", offsets, "E", (torch.int32,))
    if offsets.shape[0] != experts or experts == 0:
        raise ValueError(
            f"offsets has {offsets.shape[0]} entries, and b has {experts} experts. Give the end "
            "row of each of one or more groups, with no leading 0."
        )
    is_stack = isinstance(scale_b, Tensor) and scale_b.dim() == 3 and scale_b.shape[0] == experts
    if scale_b is not None and not is_stack:
        given = list(scale_b.shape) if isinstance(scale_b, Tensor) else type(scale_b).__name__
        raise ValueError(
            f"scale_b is {given}, but must be 3-D: E={experts}, then its shape in mm. That is "
            "[E, 1, 1] for a scale an expert, and [E, 1, N] for a scale a channel."
        )
    if bias is not None:
        check_float("bias", bias, {"E": experts, "N": b.shape[2]})
    one_device(a=a, offsets=offsets)
    parts = *tensors_of(a), *tensors_of(b), scale_a, scale_b, bias
    run = grouped_op.product if is_compiling() or needs_gradient(*parts) else grouped_op.multiply
    return run(a, b, offsets, scale_a, scale_b, scale_layout, bias, out_dtype, kernel)
