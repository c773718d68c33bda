"""`causal_conv1d` and `gated_delta_chunk_output`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cutegemm.core.checks import check_float, check_option, one_device, softmax_scale
from cutegemm.core.memory_bound import (
    GATED_DELTA_CHUNK,
    Conv1dArgs,
    Conv1dBackwardArgs,
    GatedDeltaArgs,
)
from cutegemm.core.records import record
from cutegemm.core.torch_private import allocator
from cutegemm.dispatch.choice import KernelOption, Plan
from cutegemm.dispatch.launch import do_nothing, lazy_launch
from cutegemm.formats.numeric import ceil_div, dtype_name
from cutegemm.ops.declaration import Context, Gradients, Op, Paths, casting
from cutegemm.reference.memory_bound import conv1d_gradients


@record
class Conv1d(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    activation: str | None
    kernel: KernelOption = None


@record
class Conv1dGradients(NamedTuple):
    dy: Tensor
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    activation: str | None


@record
class GatedDelta(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    h: Tensor
    g: Tensor
    scale: float | None
    kernel: KernelOption


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    kernel: str | Plan | None = None,
) -> Tensor:
    """Computes `y[t] = bias + sum(weight[j] * x[t - W + 1 + j])` for each channel, with gradients.

    Args:
        x: `[B, D, S]` in FP32, BF16 or FP16, with any strides.
        weight: `[D, W]`, with W from 2 to 8.
        bias: `[D]`.
        activation: "silu", or None.
        kernel: a back end ("sm90", "triton"), a kernel's name or a `Plan`, to force that choice.

    Returns:
        A tensor with the shape, dtype and memory layout of `x`.

    Example:
        >>> cutegemm.causal_conv1d(torch.ones(1, 1, 4), torch.ones(1, 3))
        tensor([[[1., 2., 3., 3.]]])
    """
    return CONV1D.run(Conv1d(x, weight, bias, activation, kernel))


def _check_conv1d(inputs: Conv1d) -> None:
    x, weight, bias, activation, _ = inputs
    check_float("x", x, {"B": None, "D": None, "S": None})
    if isinstance(weight, Tensor) and weight.dim() == 3 and weight.shape[1] == 1:
        raise ValueError(f"weight has shape {list(weight.shape)}. Pass weight.squeeze(1).")
    check_float("weight", weight, {"D": x.shape[1], "W": None})
    if not 2 <= weight.shape[1] <= 8:
        raise ValueError(f"weight has width {weight.shape[1]}, not 2 to 8. Use torch's conv1d.")
    if bias is not None:
        check_float("bias", bias, {"D": x.shape[1]})
    check_option("activation", activation, (None, "silu"))
    one_device(x=x, weight=weight, bias=bias)


def _contiguous(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return weight.contiguous(), bias if bias is None else bias.contiguous()


def _prepare_conv1d(like: Conv1d) -> Callable[[Conv1d], Tensor]:
    launch = lazy_launch(like.kernel) if like.x.numel() else do_nothing

    def call(inputs: Conv1d) -> Tensor:
        x, weight, bias, activation, _ = inputs
        launch(Conv1dArgs(out := torch.empty_like(x), x, *_contiguous(weight, bias), activation))
        return out

    return call


def _save_conv1d(ctx: Context, inputs: Conv1d, result: Tensor, needed: Paths) -> None:
    ctx.save_for_backward(inputs.x, inputs.weight, inputs.bias)
    ctx.activation = inputs.activation


def _conv1d_backward(ctx: Context, dy: Tensor, needed: Paths) -> Gradients:
    x, weight, bias = ctx.saved_tensors
    if torch.is_grad_enabled() or not x.numel():  # a second derivative needs torch's own operations
        dx, d_parameters = conv1d_gradients(dy, x, weight, bias, ctx.activation)
        found = dx.to(x.dtype), *_split(d_parameters, weight, bias)
    else:
        found = CONV1D_GRADIENTS.run(Conv1dGradients(dy, x, weight, bias, ctx.activation))
    return dict(zip(("x", "weight", "bias"), found, strict=False))


def _prepare_conv1d_gradients(like: Conv1dGradients) -> Callable[[Conv1dGradients], tuple]:
    (channels, width), launch = like.weight.shape, lazy_launch()

    def call(inputs: Conv1dGradients) -> tuple[Tensor, ...]:
        dy, x, weight, bias, activation = inputs
        dx = torch.empty_like(x)
        d_parameters = x.new_empty((channels, width + 1), dtype=torch.float32)
        launch(Conv1dBackwardArgs(dx, d_parameters, dy, x, *_contiguous(weight, bias), activation))
        return dx, *_split(d_parameters, weight, bias)

    return call


def _fake_conv1d_gradients(inputs: Conv1dGradients) -> tuple[Tensor, ...]:
    parameters = [x.new_empty(x.shape) for x in (inputs.weight, inputs.bias) if x is not None]
    return torch.empty_like(inputs.x), *parameters


def _split(d_parameters: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """The gradient of the weight, and of the bias if there is one. An op may not return views."""
    pairs = (d_parameters[:, :-1], weight), (d_parameters[:, -1], bias)
    return [
        d.to(x.dtype, copy=True, memory_format=torch.contiguous_format)
        for d, x in pairs
        if x is not None
    ]


def gated_delta_chunk_output(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    h: Tensor,
    g: Tensor,
    *,
    scale: float | None = None,
    kernel: str | Plan | None = None,
) -> Tensor:
    """Computes the gated delta rule's output within each chunk of 64 steps. It has no backward.

    Step `i` of a chunk gives `scale * (exp(g[i]) * q[i] @ h + s)`, where `s` is the sum over
    `j <= i` of `(q[i] @ k[j]) * exp(g[i] - g[j]) * v[j]`.

    Args:
        q: `[B, T, H, K]` in FP32, BF16 or FP16.
        k: `[B, T, H, K]`, in the same dtype.
        v: `[B, T, H, V]`, in the same dtype.
        h: `[B, ceil(T / 64), H, K, V]`: the state that each chunk starts with.
        g: `[B, T, H]`: the logarithms of the gates, summed cumulatively within each chunk.
        scale: the default is `K ** -0.5`.
        kernel: a back end ("sm90", "triton"), a kernel's name or a `Plan`, to force that choice.

    Returns:
        `[B, T, H, V]`.

    Example:
        >>> q, k, v = torch.randn(3, 1, 100, 2, 32)
        >>> h, g = torch.zeros(1, 2, 2, 32, 32), torch.zeros(1, 100, 2)
        >>> cutegemm.gated_delta_chunk_output(q, k, v, h, g).shape
        torch.Size([1, 100, 2, 32])
    """
    return GATED_DELTA.run(GatedDelta(q, k, v, h, g, scale, kernel))


def _check_gated_delta(inputs: GatedDelta) -> None:
    q, k, v, h, g, scale, _ = inputs
    check_float("q", q, {"B": None, "T": None, "H": None, "K": None})
    batches, length, heads, keys = q.shape
    leading: dict[str, int | None] = {"B": batches, "T": length, "H": heads}
    check_float("k", k, leading | {"K": keys})
    check_float("v", v, leading | {"V": None})
    check_float("g", g, leading)
    chunks = {"B": batches, "chunks": ceil_div(length, GATED_DELTA_CHUNK), "H": heads}
    check_float("h", h, {**chunks, "K": keys, "V": v.shape[3]})
    if not q.dtype == k.dtype == v.dtype:
        given = ", ".join(dtype_name(x.dtype) for x in (q, k, v))
        raise TypeError(
            f"q, k and v are {given}, but must share one dtype. Convert them with .to()."
        )
    one_device(q=q, k=k, v=v, h=h, g=g)
    softmax_scale(scale, 1)


def _prepare_gated_delta(like: GatedDelta) -> Callable[[GatedDelta], Tensor]:
    q, v, scale = like.q, like.v, softmax_scale(like.scale, max(like.q.shape[3], 1))
    allocate, launch = allocator(v.shape, v.dtype, v.device), lazy_launch(like.kernel)
    if not (q.numel() and v.numel()):
        return lambda inputs: allocate().zero_()

    def call(inputs: GatedDelta) -> Tensor:
        launch(GatedDeltaArgs(out := allocate(), *inputs[:5], scale))
        return out

    return call


CONV1D = Op(
    "causal_conv1d",
    Conv1d,
    _prepare_conv1d,
    lambda inputs: torch.empty_like(inputs.x),
    check=_check_conv1d,
    autocast=casting("x", "weight", "bias"),
    save=_save_conv1d,
    backward=_conv1d_backward,
)
CONV1D_GRADIENTS = Op(
    "causal_conv1d_backward", Conv1dGradients, _prepare_conv1d_gradients, _fake_conv1d_gradients
)
GATED_DELTA = Op(
    "gated_delta_chunk_output",
    GatedDelta,
    _prepare_gated_delta,
    lambda inputs: inputs.v.new_empty(inputs.v.shape),
    check=_check_gated_delta,
    autocast=casting("q", "k", "v"),
)
