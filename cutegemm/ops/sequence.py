"""`causal_conv1d` and `gated_delta_chunk_output`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core.memory_bound import (
    GATED_DELTA_CHUNK,
    Conv1dArgs,
    Conv1dBackwardArgs,
    GatedDeltaArgs,
)
from cutegemm.core.torch_private import allocator, is_any_autocast_enabled
from cutegemm.dispatch.choice import Forced, KernelOption, Plan, as_forced
from cutegemm.dispatch.launch import do_nothing, lazy_launch, run_step
from cutegemm.dispatch.launch_cache import find_call, run_cached
from cutegemm.formats.numeric import ceil_div, dtype_name
from cutegemm.ops.checks import (
    check_float,
    check_option,
    one_device,
    refuse_backward,
    softmax_scale,
)
from cutegemm.ops.library import Arguments, Context, Gradients, autocast, define_op
from cutegemm.reference.memory_bound import conv1d_gradients


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None,
    kernel: str | Plan | None = None,
) -> Tensor:  # fmt: skip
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
    if is_any_autocast_enabled():
        x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    if not is_compiling():
        if call := find_call(_prepare_conv1d, (x, weight, bias), (activation, kernel)):
            return call(x, weight, bias)
    _check_conv1d(x, weight, bias, activation)
    return _conv1d_op(x, *_contiguous(weight, bias), activation, *as_forced(kernel))


def _check_conv1d(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> None:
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


def _conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None,
    kernel_name: str | None = None, config: str | None = None,
) -> Tensor:  # fmt: skip
    return run_cached(_prepare_conv1d, (x, weight, bias), activation, Forced(kernel_name, config))


def _prepare_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, kernel: KernelOption
) -> Callable[..., Tensor]:
    _check_conv1d(x, weight, bias, activation)
    launch = lazy_launch(kernel) if x.numel() else do_nothing

    def call(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        launch(Conv1dArgs(out := torch.empty_like(x), x, *_contiguous(weight, bias), activation))
        return out

    return call


def _save_conv1d(ctx: Context, op: Arguments, needed: set[str]) -> None:
    ctx.save_for_backward(op.x, op.weight, op.bias)
    ctx.activation = op.activation


def _conv1d_backward(ctx: Context, dy: Tensor, needed: set[str]) -> Gradients:
    x, weight, bias = ctx.saved_tensors
    if torch.is_grad_enabled() or not x.numel():  # a second derivative needs torch's own operations
        dx, d_parameters = conv1d_gradients(dy, x, weight, bias, ctx.activation)
        found = [dx.to(x.dtype), *_split(d_parameters, weight, bias)]
    else:
        found = _conv1d_gradients_op(dy, x, weight, bias, ctx.activation)
    return dict(zip(("x", "weight", "bias"), found, strict=False))


def _conv1d_gradients(
    gradient: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> list[Tensor]:
    channels, width = weight.shape
    dx, d_parameters = torch.empty_like(x), x.new_empty((channels, width + 1), dtype=torch.float32)
    run_step(Conv1dBackwardArgs, (dx, d_parameters, gradient, x, weight, bias), activation)
    return [dx, *_split(d_parameters, weight, bias)]


def _fake_conv1d_gradients(op: Arguments) -> list[Tensor]:
    return [torch.empty_like(x) for x in (op.x, op.weight, op.bias) if x is not None]


def _split(d_parameters: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """The gradient of the weight, and of the bias if there is one. An op may not return views."""
    pairs = (d_parameters[:, :-1], weight), (d_parameters[:, -1], bias)
    return [
        d.to(x.dtype, copy=True, memory_format=torch.contiguous_format)
        for d, x in pairs
        if x is not None
    ]


def gated_delta_chunk_output(
    q: Tensor, k: Tensor, v: Tensor, h: Tensor, g: Tensor, *, scale: float | None = None,
    kernel: str | Plan | None = None,
) -> Tensor:  # fmt: skip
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
    if is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    values = q, k, v, h, g
    if not is_compiling() and (call := find_call(_prepare_gated_delta, values, (scale, kernel))):
        return call(*values)
    return _gated_delta_op(*values, _check_gated_delta(*values, scale), *as_forced(kernel))


def _check_gated_delta(
    q: Tensor, k: Tensor, v: Tensor, h: Tensor, g: Tensor, scale: float | None
) -> float:
    """Returns the scale."""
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
    return softmax_scale(scale, max(keys, 1))


def _gated_delta(
    q: Tensor, k: Tensor, v: Tensor, h: Tensor, g: Tensor, scale: float,
    kernel_name: str | None = None, config: str | None = None,
) -> Tensor:  # fmt: skip
    return run_cached(_prepare_gated_delta, (q, k, v, h, g), scale, Forced(kernel_name, config))


def _prepare_gated_delta(
    q: Tensor, k: Tensor, v: Tensor, h: Tensor, g: Tensor, given_scale: float | None,
    kernel: KernelOption,
) -> Callable[..., Tensor]:  # fmt: skip
    scale = _check_gated_delta(q, k, v, h, g, given_scale)
    allocate, launch = allocator(v.shape, v.dtype, v.device), lazy_launch(kernel)
    if not (q.numel() and v.numel()):
        return lambda *_: allocate().zero_()

    def call(q: Tensor, k: Tensor, v: Tensor, h: Tensor, g: Tensor) -> Tensor:
        launch(GatedDeltaArgs(out := allocate(), q, k, v, h, g, scale))
        return out

    return call


_conv1d_op = define_op(
    "causal_conv1d", _conv1d, lambda op: torch.empty_like(op.x), _save_conv1d, _conv1d_backward
)
_conv1d_gradients_op = define_op(
    "causal_conv1d_backward", _conv1d_gradients, _fake_conv1d_gradients
)
_gated_delta_op = define_op(
    "gated_delta_chunk_output", _gated_delta, lambda op: op.v.new_empty(op.v.shape),
    backward=lambda *_: refuse_backward("gated_delta_chunk_output", "its inputs"),
)  # fmt: skip
