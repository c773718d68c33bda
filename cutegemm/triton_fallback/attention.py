"""Launches attention. Tensors are `[B, S, H, D]`, contiguous along D; packed ones have B = 1."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import E4M3, ceil_div, next_power_of_two
from cutegemm.native.heads import heads_together, tma_strides
from cutegemm.native.launch import ensure_context
from cutegemm.triton_fallback import chips


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    tma: bool = False
    edge_stages: int = 1


@dataclass(frozen=True)
class Constants:
    queries: int
    keys: int
    edge_stages: int
    size: int
    padded: int
    heads: int
    group: int  # query heads for each KV head
    causal: bool
    negative: bool
    half_sums: bool
    packed: bool


def tile_for(size: int, narrowed: bool, gpu: Gpu) -> Tile:
    if gpu.arch != "sm90":
        return Tile(64, 32, 4, 2) if size > 128 else Tile(128, 64, 8 if size > 64 else 4, 2)
    if size > 128:
        return Tile(128, 64, 8, 2, True)
    return Tile(64, 64, 4, 3, True) if narrowed else Tile(128, 128, 8, 3, True, 2)


def attention(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, starts: tuple[Any, Any], causal: bool,
    scale: float, qk: str | None, half_sums: bool, gpu: Gpu,
) -> None:  # fmt: skip
    from cutegemm.triton_fallback.attention_kernel import attend

    (batches, queries, heads, size), keys = q.shape, k.shape[1]
    padded, tile = padded_size(size), tile_for(size, qk is not None, gpu)
    plan = Constants(
        tile.queries, tile.keys, tile.edge_stages, size, padded, heads, heads // k.shape[2], causal,
        scale < 0, half_sums, starts[0] is not None,
    )  # fmt: skip
    count, scales = 1 if starts[0] is None else len(starts[0]) - 1, None
    if qk:
        k, scales = narrowed(k, starts[1], qk, tile.keys, gpu)
    blocks = queries // tile.queries + count if plan.packed else ceil_div(queries, tile.queries)
    maps = describe((k, v), tile.keys) if tile.tma else (None, None)
    attend[(blocks * batches * heads,)](
        out, q, k, v, *maps, scales, *starts, scale, blocks, batches * heads,
        heads_together(q, k, count), count, queries, keys,
        *(x.stride()[:3] for x in (out, q, k, v)), plan,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def narrowed(
    k: Tensor, starts: Tensor | None, qk: str, block: int, gpu: Gpu
) -> tuple[Tensor, Tensor]:
    """The keys less their mean, in 8 bits; and `[B, H, S // block + sequences]` scales."""
    from cutegemm.triton_fallback.narrow_keys_kernel import average_keys, narrow_keys

    fp8 = torch.float8_e4m3fnuz if gpu.arch == "gfx942" else E4M3
    if qk == "fp8" and not (chips.has_fp8(gpu) or gpu.arch == "gfx942"):
        raise ValueError(f'{gpu.name} has no FP8 tensor cores. Use qk="int8".')
    (batches, keys, heads, size), count = k.shape, 1 if starts is None else len(starts) - 1
    blocks, padded, strides = keys // block + count, padded_size(size), k.stride()[:3]
    means = k.new_empty((batches * count, heads, padded), dtype=torch.float32)
    scales = k.new_empty((batches, heads, blocks), dtype=torch.float32)
    out = k.new_empty(k.shape, dtype=torch.int8 if qk == "int8" else fp8)
    grid = batches * count, heads, padded // 16
    average_keys[grid](means, k, starts, keys, strides, size, num_warps=8)
    narrow_keys[batches * blocks, heads](
        out, scales, k, means, starts, count, keys, out.stride()[:3], strides, size, padded, block,
        num_warps=8,
    )  # fmt: skip
    return out, scales


def padded_size(size: int) -> int:
    return max(next_power_of_two(size), 32)


def describe(tensors: tuple[Tensor, ...], keys: int) -> tuple[Any, ...]:
    """Tensor maps for blocks of so many keys; or all None, unless TMA can read every tensor."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    ensure_context()
    strides = [tma_strides(x) for x in tensors]
    return tuple(
        TensorDescriptor(x, list(x.shape), [*steps, 1], [1, keys, 1, padded_size(x.shape[3])])
        if all(strides) else None
        for x, steps in zip(tensors, strides, strict=True)
    )  # fmt: skip
