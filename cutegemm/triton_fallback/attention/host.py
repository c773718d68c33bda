"""Launches attention over whole sequences."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from cutegemm.common.host.launch import ensure_context
from cutegemm.core.attention import (
    AttentionArgs,
    AttentionProblem,
    heads_in_l2,
    padded_head_dim,
    tma_strides,
)
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel
from cutegemm.formats.numeric import E4M3, ceil_div
from cutegemm.triton_fallback.host import TritonKernel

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


def attention(args: AttentionArgs, gpu: Gpu) -> None:
    from cutegemm.triton_fallback.attention import kernel

    out, q, k, v, scale, causal, qk, fp16_acc, q_starts, k_starts = args
    (batch, queries, heads, head_dim), (_, keys, kv_heads, _) = q.shape, k.shape
    tile, k_scales = _tile(head_dim, qk is not None, gpu), None
    spec = TritonAttentionSpec(
        tile.tile_q, tile.tile_kv, tile.masked_stages, head_dim, padded_head_dim(head_dim), heads,
        heads // kv_heads, causal, scale < 0, fp16_acc, q_starts is not None,
    )  # fmt: skip
    if qk:
        k, k_scales = quantize_keys(args, tile.tile_kv, gpu)
    sequences = 1 if q_starts is None else len(q_starts) - 1
    blocks = queries // tile.tile_q + sequences if spec.packed else ceil_div(queries, tile.tile_q)
    maps = tensor_maps((k, v), tile.tile_kv) if tile.tma else (None, None)
    kernel.attend[(blocks * batch * heads,)](
        out, q, k, v, *maps, k_scales, q_starts, k_starts, scale, blocks, batch * heads,
        heads_in_l2(q, k, sequences), sequences, queries, keys,
        *(x.stride()[:3] for x in (out, q, k, v)), spec,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def quantize_keys(args: AttentionArgs, block: int, gpu: Gpu) -> tuple[Tensor, Tensor]:
    """The keys less their mean, in 8 bits, and their scales: `[B, H, S // block + sequences]`."""
    from cutegemm.triton_fallback.attention import kernel

    k = args.k
    starts = args.cu_seqlens_k
    fp8 = torch.float8_e4m3fnuz if gpu.arch == "gfx942" else E4M3
    (batch, keys, heads, head_dim), sequences = k.shape, 1 if starts is None else len(starts) - 1
    blocks, padded, strides = keys // block + sequences, padded_head_dim(head_dim), k.stride()[:3]
    means = k.new_empty((batch * sequences, heads, padded), dtype=torch.float32)
    scales = k.new_empty((batch, heads, blocks), dtype=torch.float32)
    out = k.new_empty(k.shape, dtype=torch.int8 if args.qk == "int8" else fp8)
    with torch.cuda.device_of(k):
        grid = batch * sequences, heads, padded // 16
        kernel.average_keys[grid](means, k, starts, keys, strides, head_dim, num_warps=8)
        kernel.quantize_keys[batch * blocks, heads](
            out, scales, k, means, starts, sequences, keys, out.stride()[:3], strides, head_dim,
            padded, block, num_warps=8,
        )  # fmt: skip
    return out, scales


def tensor_maps(tensors: tuple[Tensor, ...], keys: int) -> tuple["TensorDescriptor | None", ...]:
    """Maps for blocks of so many keys. They are all None unless TMA can read every tensor."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    ensure_context()
    strides = [tma_strides(x) for x in tensors]
    return tuple(
        TensorDescriptor(x, list(x.shape), [*own, 1], [1, keys, 1, padded_head_dim(x.shape[3])])
        if all(strides) else None
        for x, own in zip(tensors, strides, strict=True)
    )  # fmt: skip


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
