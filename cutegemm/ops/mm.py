"""`mm`."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core.torch_private import is_any_autocast_enabled
from cutegemm.dispatch.choice import Plan
from cutegemm.formats.quantized import Quantized
from cutegemm.ops import mm_op
from cutegemm.ops.eager_mm import multiply
from cutegemm.ops.gradients import refuse_out
from cutegemm.ops.library import autocast, tensors_of
from cutegemm.ops.tensors import copy_out


def mm(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    scale_a: Tensor | float | None = None,
    scale_b: Tensor | float | None = None,
    *,
    scale_layout: str | tuple[str | None, str | None] | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: str = "fp32",
    batch_invariant: bool = False,
    kernel: str | Plan | None = None,
) -> Tensor:
    """`activation((a * scale_a) @ (b * scale_b) + bias)` for `[..., M, K]` and `[K, N]`.

    `weight.T` is the fastest layout of `b`. docs/api.md describes each option, and
    docs/formats.md the scales.
    """
    if is_any_autocast_enabled() and out is None:
        a, b = autocast(a, b)
    if not is_compiling():
        result = multiply(
            a, b, scale_a, scale_b, scale_layout, bias, activation, out, out_dtype, accumulate,
            batch_invariant, kernel,
        )  # fmt: skip
        if result is not None:
            return result
    refuse_out(out, *tensors_of(a), *tensors_of(b), scale_a, scale_b, bias)
    result = mm_op.product(
        a, b, scale_a, scale_b, scale_layout=scale_layout, bias=bias, activation=activation,
        out_dtype=out_dtype if out is None else out.dtype, accumulate=accumulate,
        batch_invariant=batch_invariant, kernel=kernel,
    )  # fmt: skip
    return copy_out(result, out, out_dtype)
