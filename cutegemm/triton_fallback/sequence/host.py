"""Launches the causal convolution and the gated delta rule."""

import torch
from torch import Tensor

from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel
from cutegemm.core.memory_bound import (
    GATED_DELTA_CHUNK,
    Conv1dArgs,
    Conv1dBackwardArgs,
    Conv1dBackwardProblem,
    Conv1dProblem,
    GatedDeltaArgs,
    GatedDeltaProblem,
)
from cutegemm.formats.numeric import ceil_div
from cutegemm.triton_fallback.host import TritonKernel, fp32_precision


def conv1d(args: Conv1dArgs, gpu: Gpu) -> None:
    _convolve(args, direction=1)


def conv1d_backward(args: Conv1dBackwardArgs, gpu: Gpu) -> None:
    """The partial sums are added in a fixed order, so the result has the same bits on every run."""
    from cutegemm.triton_fallback.sequence import kernel

    dx, d_parameters, dy, x, weight, bias, activation = args
    (batches, channels, length), width, (grid, tile) = x.shape, weight.shape[1], _tiling(x)
    d_conv = torch.empty_like(x, dtype=torch.float32) if activation else dy
    partial_sums = d_parameters.new_empty(
        (batches * ceil_div(length, tile["STEPS"]), channels, width + 1)
    )
    kernel.convolve_backward[grid](
        d_conv, partial_sums, dy, x, weight, bias, channels, length, d_conv.stride(), dy.stride(),
        x.stride(), WIDTH=width, ACTIVATION=activation, **tile,
    )  # fmt: skip
    torch.sum(partial_sums, 0, out=d_parameters)
    _convolve(Conv1dArgs(dx, d_conv, weight, None, None), direction=-1)


def _convolve(args: Conv1dArgs, direction: int) -> None:
    from cutegemm.triton_fallback.sequence import kernel

    (out, x, weight, bias, activation), (grid, tile) = args, _tiling(args.out)
    (kernel.convolve_channel_last if _is_channel_last(out) else kernel.convolve)[grid](
        out, x, weight, bias, *x.shape[1:], out.stride(), x.stride(), WIDTH=weight.shape[1],
        ACTIVATION=activation, DIRECTION=direction, **tile,
    )  # fmt: skip


def _is_channel_last(x: Tensor) -> bool:
    return x.stride(1) < x.stride(2)


def _tiling(x: Tensor) -> tuple[tuple[int], dict[str, int]]:
    batches, channels, length = x.shape
    tile_channels, tile_steps = (512 // x.itemsize, 16) if _is_channel_last(x) else (1, 1024)
    while tile_steps >= 2 * max(length, 8):  # a short sequence leaves room for more channels
        tile_channels, tile_steps = 2 * tile_channels, tile_steps // 2
    tiles = batches * ceil_div(channels, tile_channels) * ceil_div(length, tile_steps)
    return (tiles,), {"CHANNELS": tile_channels, "STEPS": tile_steps}


def gated_delta_chunk_output(args: GatedDeltaArgs, gpu: Gpu) -> None:
    from cutegemm.triton_fallback.sequence import kernel

    out, q, k, v, h, g, scale = args
    (batches, length, heads, keys), values = q.shape, v.shape[3]
    # It takes 256 bytes of each row at a time, or half of that where shared memory is short.
    most = (256 if gpu.shared_kib > 64 else 128) // q.itemsize
    block_k, block_v = (
        next(n for n in (16, 32, 64, most) if n >= min(x, most)) for x in (keys, values)
    )
    grid = (batches * ceil_div(length, GATED_DELTA_CHUNK) * heads * ceil_div(values, block_v),)
    kernel.gated_delta_chunk_output[grid](
        out, q, k, v, h, g, scale, length, heads, *(x.stride() for x in (q, k, v, h, g)),
        KEYS=keys, VALUES=values, CHUNK=GATED_DELTA_CHUNK, BLOCK_K=block_k, BLOCK_V=block_v,
        PRECISION=fp32_precision(gpu), num_warps=4, num_stages=1,
    )  # fmt: skip


KERNELS: list[Kernel] = [
    TritonKernel(Conv1dProblem, conv1d),
    TritonKernel(Conv1dBackwardProblem, conv1d_backward),
    TritonKernel(GatedDeltaProblem, gated_delta_chunk_output),
]
