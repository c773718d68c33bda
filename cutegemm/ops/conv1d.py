"""`causal_conv1d`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from cutegemm.ops.tensors import check_float, check_option, one_device
from cutegemm.reference import sequence as reference
from cutegemm.triton_fallback import conv1d as kernels

WIDTHS = range(2, 9)


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """`y[t] = bias + sum(weight[j] * x[t - W + 1 + j])`, for `[B, D, S]` and `[D, W]`."""
    check_float("x", x, {"B": None, "D": None, "S": None})
    if isinstance(weight, Tensor) and weight.dim() == 3 and weight.shape[1] == 1:
        raise ValueError(f"weight has shape {list(weight.shape)}. Pass weight.squeeze(1).")
    check_float("weight", weight, {"D": x.shape[1], "W": None})
    if weight.shape[1] not in WIDTHS:
        raise ValueError(f"weight has width {weight.shape[1]}, not 2 to 8. Use torch's conv1d.")
    if bias is not None:
        check_float("bias", bias, {"D": x.shape[1]})
    check_option("activation", activation, (None, "silu"))
    if one_device(x=x, weight=weight, bias=bias).type != "cuda" or not x.numel():
        return reference.causal_conv1d(x, weight, bias, activation)
    return Convolution.apply(
        x, weight.contiguous(), bias if bias is None else bias.contiguous(), activation
    )


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, activation: Any) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.activation = activation
        with torch.cuda.device_of(x):
            return kernels.forward(x, weight, bias, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight, bias = ctx.saved_tensors
        with torch.cuda.device_of(x):
            return *kernels.backward(gradient, x, weight, bias, ctx.activation), None
