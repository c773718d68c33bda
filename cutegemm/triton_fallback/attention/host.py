"""Launches attention over whole sequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from cutegemm.common.host.launch import ensure_context
from cutegemm.core.attention import (
    AttentionArgs,
    AttentionProblem,
    KeyQuantizer,
    heads_in_l2,
    padded_head_dim,
    quantized_keys_like,
    tma_strides,
)
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel, Launch
from cutegemm.formats.numeric import E4M3, ceil_div
from cutegemm.triton_fallback.host import Launcher, TritonKernel

if TYPE_CHECKING:
    from triton.tools.tensor_descriptor import TensorDescriptor


class AttentionTile(NamedTuple):
    tile_q: int
    tile_kv: int
    warps: int
    stages: int
    tma: bool = False
    masked_stages: int = 1  # of the loop over the blocks that need a mask


@dataclass(frozen=True)
class TritonAttentionSpec:
    tile_q: int
    tile_kv: int
    masked_stages: int
    head_dim: int
    padded_dim: int
    v_dim: int
    padded_v_dim: int
    heads: int
    group: int  # the query heads for each KV head
    causal: bool
    negative: bool  # the scale is below zero
    fp16_acc: bool
    packed: bool


class TritonAttention(TritonKernel[AttentionProblem, AttentionArgs]):
    def refusal(self, problem: AttentionProblem, gpu: Gpu) -> str | None:
        if reason := super().refusal(problem, gpu):
            return reason
        if problem.qk == "fp8" and not (gpu.has_fp8 or gpu.arch == "gfx942"):
            return f'{gpu.name} has no FP8 tensor cores. Use qk="int8"'
        return None


def attention(like: AttentionArgs, gpu: Gpu) -> Launch[AttentionArgs]:
    from cutegemm.triton_fallback.attention import kernel

    out, q, k, v, scale, causal, qk, fp16_acc, q_starts, _, softmax = like
    (batch, queries, heads, head_dim), (_, keys, kv_heads, _) = q.shape, k.shape
    v_dim = v.shape[3]
    tile = _tile(max(head_dim, v_dim), qk is not None, gpu)
    spec = TritonAttentionSpec(
        tile.tile_q, tile.tile_kv, tile.masked_stages, head_dim, padded_head_dim(head_dim), v_dim,
        padded_head_dim(v_dim), heads, heads // kv_heads, causal, scale < 0, fp16_acc,
        q_starts is not None,
    )  # fmt: skip
    needs_means = any(x is not None for x in (softmax.softcap, softmax.sinks, softmax.lse))
    quantize_keys = prepare_keys(like, tile.tile_kv, gpu) if qk else None
    k = quantized_keys_like(k) if qk else k
    sequences = 1 if q_starts is None else len(q_starts) - 1
    blocks = queries // tile.tile_q + sequences if spec.packed else ceil_div(queries, tile.tile_q)
    make_maps = prepare_maps(k, v, tile.tile_kv, tile.tma and softmax.key_mask is None)
    run = Launcher(
        kernel.attend, (blocks * batch * heads,), scale, blocks, batch * heads,
        heads_in_l2(q, k, sequences), sequences, queries, keys,
        *(x.stride()[:3] for x in (out, q, k, v)), spec,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip

    def launch(args: AttentionArgs) -> None:
        k, k_scales, means = quantize_keys(args) if quantize_keys else (args.k, None, None)
        run(
            args.out, args.q, k, args.v, *make_maps(k, args.v), k_scales,
            means if needs_means else None, args.cu_seqlens_q, args.cu_seqlens_k, *args.softmax,
        )  # fmt: skip

    return launch


def prepare_keys(like: AttentionArgs, block: int, gpu: Gpu) -> KeyQuantizer:
    """It removes the keys' mean first. The scales are `[B, H, S // block + sequences]`."""
    from cutegemm.triton_fallback.attention import kernel

    (batch, keys, heads, head_dim), strides = like.k.shape, like.k.stride()[:3]
    sequences = 1 if like.cu_seqlens_k is None else len(like.cu_seqlens_k) - 1
    blocks, padded = keys // block + sequences, padded_head_dim(head_dim)
    fp8 = torch.float8_e4m3fnuz if gpu.arch == "gfx942" else E4M3
    average = Launcher(
        kernel.average_keys, (batch * sequences, heads, padded // 16), keys, strides, head_dim,
        num_warps=8,
    )  # fmt: skip
    quantize = Launcher(
        kernel.quantize_keys, (batch * blocks, heads), sequences, keys,
        quantized_keys_like(like.k).stride()[:3], strides, head_dim, padded, block, num_warps=8,
    )  # fmt: skip

    def quantize_keys(args: AttentionArgs) -> tuple[Tensor, Tensor, Tensor]:
        k, starts = args.k, args.cu_seqlens_k
        means = k.new_empty((batch * sequences, heads, padded), dtype=torch.float32)
        scales = k.new_empty((batch, heads, blocks), dtype=torch.float32)
        out = k.new_empty(k.shape, dtype=torch.int8 if args.qk == "int8" else fp8)
        with torch.cuda.device_of(k):
            average(means, k, starts)
            quantize(out, scales, k, means, starts)
        return out, scales, means

    return quantize_keys


def prepare_maps(
    like_k: Tensor, like_v: Tensor, keys: int, has_tma: bool
) -> Callable[[Tensor, Tensor], Sequence["TensorDescriptor | None"]]:
    """What makes tensor maps for blocks of so many keys. They are None unless TMA can read both."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    strides = tma_strides(like_k), tma_strides(like_v)
    if not (has_tma and all(strides)):
        return lambda k, v: (None, None)

    def make_maps(*tensors: Tensor) -> list[TensorDescriptor]:
        ensure_context()
        return [
            TensorDescriptor(x, list(x.shape), [*own, 1], [1, keys, 1, padded_head_dim(x.shape[3])])
            for x, own in zip(tensors, strides, strict=True)
        ]

    return make_maps


def _tile(head_dim: int, quantized: bool, gpu: Gpu) -> AttentionTile:
    if gpu.arch != "sm90":
        warps = 8 if head_dim > 64 else 4
        return AttentionTile(64, 32, 4, 2) if head_dim > 128 else AttentionTile(128, 64, warps, 2)
    if head_dim > 128:
        return AttentionTile(128, 64, 8, 2, True)
    return (
        AttentionTile(64, 64, 4, 3, True) if quantized else AttentionTile(128, 128, 8, 3, True, 2)
    )


KERNELS: list[Kernel] = [TritonAttention(AttentionProblem, attention)]
