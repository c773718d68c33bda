"""Launches attention over whole sequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from cutegemm.common.host.launch import ensure_context
from cutegemm.core.attention import (
    AttentionArgs,
    AttentionProblem,
    PreparedInputs,
    heads_in_l2,
    padded_head_dim,
    quantized_keys_like,
    tma_strides,
)
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel, Launch
from cutegemm.formats.numeric import ceil_div
from cutegemm.triton_fallback.attention.inputs import prepare_inputs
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
    fp8_pv: bool


class TritonAttention(TritonKernel[AttentionProblem, AttentionArgs]):
    def refusal(self, problem: AttentionProblem, gpu: Gpu) -> str | None:
        if reason := super().refusal(problem, gpu):
            return reason
        if "fp8" in (problem.qk, problem.pv) and not (gpu.has_fp8 or gpu.arch == "gfx942"):
            return f'{gpu.name} has no FP8 tensor cores. Use qk="int8", and no pv'
        return None


def attention(like: AttentionArgs, gpu: Gpu) -> Launch[AttentionArgs]:
    from cutegemm.triton_fallback.attention import kernel

    out, q, k, v, scale, causal, qk, fp16_acc, q_starts, _, softmax, pv = like
    (batch, queries, heads, head_dim), (_, keys, kv_heads, _) = q.shape, k.shape
    v_dim = v.shape[3]
    tile = _tile(max(head_dim, v_dim), qk is not None, gpu)
    spec = TritonAttentionSpec(
        tile.tile_q,
        tile.tile_kv,
        tile.masked_stages,
        head_dim,
        padded_head_dim(head_dim),
        v_dim,
        padded_head_dim(v_dim),
        heads,
        heads // kv_heads,
        causal,
        scale < 0,
        fp16_acc,
        q_starts is not None,
        bool(pv),
    )
    prepare, needs_means = prepare_inputs(like, gpu, tile.tile_kv), like.problem().restores_mean
    k = quantized_keys_like(k) if qk else k
    sequences = 1 if q_starts is None else len(q_starts) - 1
    blocks = queries // tile.tile_q + sequences if spec.packed else ceil_div(queries, tile.tile_q)
    make_maps = prepare_maps(k, v, tile.tile_kv, tile.tma and softmax.key_mask is pv is None)
    run = Launcher(
        kernel.attend,
        (blocks * batch * heads,),
        scale,
        blocks,
        batch * heads,
        heads_in_l2(q, k, sequences),
        sequences,
        queries,
        keys,
        *(x.stride()[:3] for x in (out, q, k, v)),
        spec,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )

    def launch(args: AttentionArgs) -> None:
        k, v, k_scales, means, *rest = prepare(args) if prepare else PreparedInputs(args.k, args.v)
        run(
            args.out,
            args.q,
            k,
            v,
            *make_maps(k, v),
            k_scales,
            means if needs_means else None,
            *rest,
            *args.softmax,
        )

    return launch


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
    """The largest that leaves room for its stages. Only Hopper's have been timed."""
    has_tma = gpu.capability >= 90
    if gpu.arch == "sm90" and quantized and head_dim <= 128:
        return AttentionTile(64, 64, 4, 3, True)
    if gpu.shared_kib >= 227:  # Hopper, and Blackwell with tcgen05
        if head_dim > 128:
            return AttentionTile(128, 64, 8, 2, has_tma)
        return AttentionTile(128, 128, 8, 3, has_tma, 2)
    stages = 3 if gpu.vendor == "nvidia" and (gpu.shared_kib > 128 or head_dim <= 64) else 2
    if head_dim > 128:
        return AttentionTile(64, 64 if gpu.shared_kib > 160 else 32, 4, 2, has_tma)
    # AMD's warps have 64 lanes.
    warps = 8 if head_dim > 64 and gpu.vendor == "nvidia" else 4
    return AttentionTile(128, 64, warps, stages, has_tma)


KERNELS: list[Kernel] = [TritonAttention(AttentionProblem, attention)]
