"""Launches the causal convolution and the gated delta rule."""

import torch
from torch import Tensor

from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel, Launch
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
from cutegemm.triton_fallback.host import Launcher, TritonKernel, fp32_precision


def conv1d(like: Conv1dArgs, gpu: Gpu) -> Launch[Conv1dArgs]:
    run = _convolver(like, direction=1)
    return lambda args: run(args.out, args.x, args.weight, args.bias)


def conv1d_backward(like: Conv1dBackwardArgs, gpu: Gpu) -> Launch[Conv1dBackwardArgs]:
    """The partial sums are added in a fixed order, so the result has the same bits on every run."""
    from cutegemm.triton_fallback.sequence import kernel

    def allocate_d_conv(args: Conv1dBackwardArgs) -> Tensor:
        return torch.empty_like(args.x, dtype=torch.float32) if args.activation else args.dy

    (batches, channels, length), width = like.x.shape, like.weight.shape[1]
    (grid, tile), d_conv = _tiling(like.x), allocate_d_conv(like)
    sum_up = Launcher(
        kernel.convolve_backward,
        grid,
        channels,
        length,
        d_conv.stride(),
        like.dy.stride(),
        like.x.stride(),
        width,
        like.activation,
        *tile,
    )
    convolve = _convolver(Conv1dArgs(like.out, d_conv, like.weight, None, None), direction=-1)

    def launch(args: Conv1dBackwardArgs) -> None:
        (dx, d_parameters, dy, x, weight, bias, _), d_conv = args, allocate_d_conv(args)
        spans = batches * ceil_div(length, tile[1])
        partial_sums = d_parameters.new_empty((spans, channels, width + 1))
        sum_up(d_conv, partial_sums, dy, x, weight, bias)
        torch.sum(partial_sums, 0, out=d_parameters)
        convolve(dx, d_conv, weight, None)

    return launch


def _convolver(like: Conv1dArgs, direction: int) -> Launcher:
    from cutegemm.triton_fallback.sequence import kernel

    (out, x, weight, _, activation), (grid, tile) = like, _tiling(like.out)
    return Launcher(
        kernel.convolve_channel_last if _is_channel_last(out) else kernel.convolve,
        grid,
        *x.shape[1:],
        out.stride(),
        x.stride(),
        weight.shape[1],
        activation,
        direction,
        *tile,
    )


def _is_channel_last(x: Tensor) -> bool:
    return x.stride(1) < x.stride(2)


def _tiling(x: Tensor) -> tuple[tuple[int], tuple[int, int]]:
    """The grid, and a tile's channels and time steps."""
    batches, channels, length = x.shape
    tile_channels, tile_steps = (512 // x.itemsize, 16) if _is_channel_last(x) else (1, 1024)
    while tile_steps >= 2 * max(length, 8):  # a short sequence leaves room for more channels
        tile_channels, tile_steps = 2 * tile_channels, tile_steps // 2
    tiles = batches * ceil_div(channels, tile_channels) * ceil_div(length, tile_steps)
    return (tiles,), (tile_channels, tile_steps)


def gated_delta_chunk_output(like: GatedDeltaArgs, gpu: Gpu) -> Launch[GatedDeltaArgs]:
    from cutegemm.triton_fallback.sequence import kernel

    _, q, k, v, h, g, _ = like
    (batches, length, heads, keys), values = q.shape, v.shape[3]
    # It takes 256 bytes of each row at a time, or half of that where shared memory is short.
    most = (256 if gpu.shared_kib > 64 else 128) // q.itemsize
    block_k, block_v = (
        next(n for n in (16, 32, 64, most) if n >= min(x, most)) for x in (keys, values)
    )
    grid = (batches * ceil_div(length, GATED_DELTA_CHUNK) * heads * ceil_div(values, block_v),)
    run = Launcher(
        kernel.gated_delta_chunk_output,
        grid,
        length,
        heads,
        *(x.stride() for x in (q, k, v, h, g)),
        keys,
        values,
        GATED_DELTA_CHUNK,
        block_k,
        block_v,
        fp32_precision(gpu),
        num_warps=4,
        num_stages=1,
    )
    return lambda args: run(*args)


KERNELS: list[Kernel] = [
    TritonKernel(Conv1dProblem, conv1d),
    TritonKernel(Conv1dBackwardProblem, conv1d_backward),
    TritonKernel(GatedDeltaProblem, gated_delta_chunk_output),
]
