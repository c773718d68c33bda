"""Launches the causal convolution. `weight` and `bias` are contiguous, and nothing is empty."""

from typing import Any

import torch
from torch import Tensor

from cutegemm.formats.numeric import ceil_div


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return _convolve(torch.empty_like(x), x, weight, bias, activation, 1)


def backward(
    gradient: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of `x`, `weight` and `bias`, with the same bits on every run."""
    from cutegemm.triton_fallback.conv1d_kernel import differentiate

    (batches, channels, length), width = x.shape, weight.shape[1]
    grid, tile = _tiling(x)
    inner = torch.empty_like(x, dtype=torch.float32) if activation else gradient
    spans = batches * ceil_div(length, tile["STEPS"])
    parts = x.new_empty((spans, channels, width + 1), dtype=torch.float32)
    differentiate[grid](
        inner, parts, gradient, x, weight, bias, channels, length, inner.stride(),
        gradient.stride(), x.stride(), WIDTH=width, ACTIVATION=activation, **tile,
    )  # fmt: skip
    sums = parts.sum(0)
    return (
        _convolve(torch.empty_like(x), inner, weight, None, None, -1),
        sums[:, :width].to(weight.dtype),
        None if bias is None else sums[:, width].to(bias.dtype),
    )


def _convolve(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None,
    direction: int,
) -> Tensor:  # fmt: skip
    from cutegemm.triton_fallback.conv1d_kernel import convolve, convolve_channel_last

    grid, tile = _tiling(out)
    (convolve_channel_last if _is_channel_last(out) else convolve)[grid](
        out, x, weight, bias, *x.shape[1:], out.stride(), x.stride(), WIDTH=weight.shape[1],
        ACTIVATION=activation, DIRECTION=direction, **tile,
    )  # fmt: skip
    return out


def _is_channel_last(x: Tensor) -> bool:
    return x.stride(1) < x.stride(2)


def _tiling(x: Tensor) -> tuple[tuple[int], dict[str, Any]]:
    batches, channels, length = x.shape
    down, along = (512 // x.itemsize, 16) if _is_channel_last(x) else (1, 1024)
    while along >= 2 * max(length, 8):  # a short sequence leaves room for more channels
        down, along = 2 * down, along // 2
    tiles = batches * ceil_div(channels, down) * ceil_div(length, along)
    return (tiles,), {"CHANNELS": down, "STEPS": along}
