"""`causal_conv1d`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core.torch_private import untraced
from cutegemm.ops.gradients import needs_gradient
from cutegemm.ops.library import autocast
from cutegemm.ops.tensors import check_float, check_option, one_device
from cutegemm.reference import sequence as reference
from cutegemm.triton_fallback import conv1d as kernels


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """`y[t] = bias + sum(weight[j] * x[t - W + 1 + j])`, for `[B, D, S]` and `[D, W]`."""
    x, weight, bias = autocast(x, weight, bias)
    check_float("x", x, {"B": None, "D": None, "S": None})
    if isinstance(weight, Tensor) and weight.dim() == 3 and weight.shape[1] == 1:
        raise ValueError(f"weight has shape {list(weight.shape)}. Pass weight.squeeze(1).")
    check_float("weight", weight, {"D": x.shape[1], "W": None})
    if not 2 <= weight.shape[1] <= 8:
        raise ValueError(f"weight has width {weight.shape[1]}, not 2 to 8. Use torch's conv1d.")
    if bias is not None:
        check_float("bias", bias, {"D": x.shape[1]})
    check_option("activation", activation, (None, "silu"))
    if one_device(x=x, weight=weight, bias=bias).type != "cuda" or not x.numel():
        return reference.causal_conv1d(x, weight, bias, activation)
    weight, bias = weight.contiguous(), bias if bias is None else bias.contiguous()
    run = _op if is_compiling() or needs_gradient(x, weight, bias) else _forward
    return run(x, weight, bias, activation)


@untraced
def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    with torch.cuda.device_of(x):
        return kernels.forward(x, weight, bias, activation)


@torch.library.custom_op("cutegemm::causal_conv1d_backward", mutates_args=())
def _backward(
    gradient: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> list[Tensor]:
    with torch.cuda.device_of(x):
        dx, *sums = kernels.backward(gradient, x, weight, bias, activation)
    return [
        dx,
        *(each.clone(memory_format=torch.contiguous_format) for each in sums if each is not None),
    ]


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.activation = inputs[3]


def _differentiate(ctx: Any, gradient: Tensor) -> Any:
    return (*_backward(gradient, *ctx.saved_tensors, ctx.activation), None, None)[:4]


_op = torch.library.custom_op("cutegemm::causal_conv1d", _forward, mutates_args=())
_op.register_fake(lambda x, *_: torch.empty_like(x))
_op.register_autograd(_differentiate, setup_context=_save)
_backward.register_fake(lambda _, *xs: [torch.empty_like(x) for x in xs[:3] if x is not None])
