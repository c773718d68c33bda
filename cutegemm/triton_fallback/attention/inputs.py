"""Launches what comes before attention on every back end: packing's bounds, and the quantisers."""

from collections.abc import Callable
from math import prod

import torch
from torch import Tensor

from cutegemm.core.attention import (
    AttentionArgs,
    InputPreparer,
    PreparedInputs,
    padded_head_dim,
    quantized_keys_like,
)
from cutegemm.core.gpu import Gpu
from cutegemm.core.torch_private import allocator
from cutegemm.formats.numeric import E4M3, ceil_div, next_power_of_two
from cutegemm.triton_fallback.host import Launcher, pdl_option

PADDING_PROGRAMS = 128
MAX_PARTS = 16  # of a sequence's values, whose maxima different programs find
# It takes the keys or the values, and `cu_seqlens_k`. It returns them in 8 bits, then any scales of
# their blocks, then the means or the scales of their channels.
Quantizer = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor | None, Tensor]]


def prepare_inputs(
    like: AttentionArgs, gpu: Gpu, block: int, reorders: bool = False
) -> InputPreparer | None:
    """A block has this many keys. With `reorders`, V's keys are in the order of wgmma's results."""
    if not (like.qk or like.pv or like.cu_seqlens_q is not None):
        return None
    fp8 = torch.float8_e4m3fnuz if gpu.arch == "gfx942" else E4M3
    bound = None if like.cu_seqlens_q is None else _bounder(like, len(like.cu_seqlens_q))
    keys = like.qk and _quantizer(like, gpu, block, torch.int8 if like.qk == "int8" else fp8, None)
    values = like.pv and _quantizer(like, gpu, block, fp8, reorders)

    def prepare(args: AttentionArgs) -> PreparedInputs:
        with torch.cuda.device_of(args.q):
            starts = bound(args) if bound else (None, None)
            k, k_scales, means = keys(args.k, starts[1]) if keys else (args.k, None, None)
            v, _, v_scales = values(args.v, starts[1]) if values else (args.v, None, None)
        return PreparedInputs(k, v, k_scales, means, v_scales, *starts)

    return prepare


def _bounder(like: AttentionArgs, count: int) -> Callable[[AttentionArgs], tuple[Tensor, Tensor]]:
    from cutegemm.triton_fallback.attention import inputs_kernel

    _, queries, heads, v_dim = like.out.shape
    allocate = allocator([count], torch.int32, like.q.device)
    strides = (x.stride(0) for x in (like.cu_seqlens_q, like.cu_seqlens_k) if x is not None)
    run = Launcher(
        inputs_kernel.bound_sequences,
        (PADDING_PROGRAMS,),
        *strides,
        count,
        queries,
        like.k.shape[1],
        heads,
        v_dim,
    )

    def bound(args: AttentionArgs) -> tuple[Tensor, Tensor]:
        found, (_, _, sinks, _, lse) = (allocate(), allocate()), args.softmax
        run(*found, args.cu_seqlens_q, args.cu_seqlens_k, args.out, lse, sinks)
        return found

    return bound


def _quantizer(
    like: AttentionArgs, gpu: Gpu, block: int, dtype: torch.dtype, reorders: bool | None
) -> Quantizer:
    """That of the keys if `reorders` is None, and otherwise that of the values."""
    from cutegemm.triton_fallback.attention import inputs_kernel

    is_v = reorders is not None
    x = like.v if is_v else like.k
    (batch, keys, heads, size), strides, device = x.shape, x.stride()[:3], x.device
    sequences = 1 if like.cu_seqlens_k is None else len(like.cu_seqlens_k) - 1
    blocks, padded = keys // block + sequences, padded_head_dim(size)
    last: tuple[int, ...] = (gpu.has_pdl,)
    grid = batch * sequences, heads
    parts = min(next_power_of_two(ceil_div(gpu.sms, max(prod(grid), 1))), MAX_PARTS)
    kernel, programs = inputs_kernel.key_means, padded // 16
    if is_v:
        kernel, programs, last = inputs_kernel.value_maxima, parts, (padded, *last)
    options = pdl_option(gpu)
    by_channel = Launcher(
        kernel, (*grid, programs), keys, strides, size, *last, num_warps=16, **options
    )
    by_block = Launcher(
        inputs_kernel.quantize_blocks,
        (batch * blocks, heads),
        sequences,
        keys,
        quantized_keys_like(x).stride()[:3],
        strides,
        size,
        padded,
        block,
        bool(reorders),
        parts,
        gpu.has_pdl,
        num_warps=8,
        **options,
    )
    allocate_maxima = allocator((*grid, parts, padded), torch.float32, device)
    allocate = allocator((batch * blocks, heads, padded, block) if is_v else x.shape, dtype, device)
    allocate_channels = allocator((batch * sequences, heads, padded), torch.float32, device)
    allocate_scales = allocator((batch, heads, blocks), torch.float32, device)

    def quantize(x: Tensor, starts: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor]:
        out, scales, channels = allocate(), None if is_v else allocate_scales(), allocate_channels()
        maxima = allocate_maxima() if is_v else channels
        by_channel(maxima, x, starts)
        by_block(out, scales, x, channels, maxima, starts)
        return out, scales, channels

    return quantize
