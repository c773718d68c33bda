"""Launches decode attention and the appending to its cache. Everything is contiguous along D."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegemm.dispatch.gpu import Gpu
from cutegemm.formats.kv_cache import Cache
from cutegemm.formats.names import FP8, ceil_div, dtype_name, next_power_of_two
from cutegemm.formats.values import as_bytes, largest
from cutegemm.triton_fallback import chips
from cutegemm.triton_fallback.attention import describe, padded_size

MAX_SPLITS = 128
MERGE = 16  # parts for each warp that merges them


class Tile(NamedTuple):
    keys: int
    warps: int
    stages: int
    resident: int  # programs that an SM is to have
    tma: int = 0


@dataclass(frozen=True)
class Constants:
    size: int
    padded: int
    kv_heads: int
    page: int
    fp8: str | None
    largest: float
    overlaps: bool
    rows: int = 16
    keys: int = 0
    stages: int = 0
    queries: int = 0
    carry: bool = False
    group: int = 0  # query heads for each KV head


def tile_for(plan: Constants, gpu: Gpu) -> Tile:
    if gpu.shared_kib < 160:
        return Tile(32, 4, 2, 2)
    keys = (128 if plan.fp8 else 64) * 128 // max(plan.padded, 128)
    return Tile(keys, 4, 5 if plan.page else 3, 2)


def decode_attention(
    out: Tensor, q: Tensor, k: Cache, v: Cache, lengths: Tensor, table: Tensor | None,
    scale: float, gpu: Gpu,
) -> None:  # fmt: skip
    from cutegemm.triton_fallback.decode_kernel import attend_to_cache, merge_parts

    (batches, queries, heads, _), plan = q.shape, _constants(k, table, gpu)
    group, capacity = heads // plan.kv_heads, _capacity(k, table)
    plan = replace(plan, rows=min(next_power_of_two(max(queries * group, 16)), 64))
    tile, grid = (
        tile_for(plan, gpu),
        (batches * plan.kv_heads, ceil_div(queries * group, plan.rows)),
    )
    plan = replace(
        plan,
        keys=tile.keys,
        stages=tile.stages,
        queries=queries,
        group=group,
        carry=bool(tile.tma and plan.page),
    )
    # The lengths are on the device, so the count of parts cannot depend on them.
    splits = gpu.sms * tile.resident // (grid[0] * grid[1])
    splits = max(min(splits, capacity // tile.keys, MAX_SPLITS), 1)
    lines, parts = batches * queries * heads, None
    if splits > 1:
        parts = q.new_empty((lines, splits, plan.padded + 4), dtype=torch.float32)
    converts, early = _converts(k, gpu), chips.early(plan.overlaps)
    data = _parts(k, converts)[0], _parts(v, converts)[0]
    maps = describe(data, tile.keys) if tile.tma and table is None else (None, None)
    attend_to_cache[grid[0] * splits, grid[1]](
        out, parts, q, _parts(k, converts), _parts(v, converts), lengths, table, *maps, scale,
        capacity, splits, q.stride()[:3], _strides(k, plan), _strides(v, plan),
        0 if table is None else table.stride(0),
        plan, num_warps=tile.warps, **early,
    )  # fmt: skip
    if splits > 1:
        merge_parts[(lines,)](
            out,
            parts,
            splits,
            plan,
            next_power_of_two(splits),
            num_warps=ceil_div(next_power_of_two(splits), MERGE),
            **early,
        )


def append(
    new_k: Tensor,
    new_v: Tensor,
    k: Cache,
    v: Cache,
    lengths: Tensor,
    table: Tensor | None,
    gpu: Gpu,
) -> None:
    from cutegemm.triton_fallback.append_kernel import append as kernel

    batches, count, heads, _ = new_k.shape
    plan = replace(_constants(k, table, gpu), rows=1 if count == 1 else 8)
    factors = [cache.is_per_token(x) for cache in (k, v) for x in cache[1:]]
    kernel[batches * ceil_div(count, plan.rows), heads](
        new_k, new_v, _parts(k, False), _parts(v, False), lengths, table, _capacity(k, table),
        count, new_k.stride()[:3], new_v.stride()[:3], _strides(k, plan), _strides(v, plan),

        0 if table is None else table.stride(0), plan,
        sum(is_written << i for i, is_written in enumerate(factors)),
        num_warps=1 if count == 1 else 4,
    )  # fmt: skip


def _constants(k: Cache, table: Tensor | None, gpu: Gpu) -> Constants:
    (_, page, heads, size), dtype = k.data.shape, k.data.dtype
    return Constants(
        size, padded_size(size), heads, 0 if table is None else page,
        dtype_name(dtype) if dtype in FP8 else None, largest(dtype), chips.overlaps(gpu),
    )  # fmt: skip


def _capacity(k: Cache, table: Tensor | None) -> int:
    return k.data.shape[1] * (1 if table is None else table.shape[1])


def _converts(k: Cache, gpu: Gpu) -> bool:
    """Whether the GPU has an instruction to widen this cache's values."""
    return gpu.arch == "gfx942" if "fnuz" in str(k.data.dtype) else chips.has_fp8(gpu)


def _parts(cache: Cache, converts: bool) -> tuple[Any, ...]:
    return cache.data if converts else as_bytes(cache.data), cache.scale, cache.shift


def _strides(cache: Cache, plan: Constants) -> tuple[Any, ...]:
    """Those that stay as they are while a cache grows are compiled in."""
    from triton.language import constexpr

    def of(x: Tensor) -> tuple[Any, ...]:
        first, second, third, _ = x.stride()
        return constexpr(first) if plan.page else first, constexpr(second), third

    parts = cache.data, cache.spread(cache.scale), cache.spread(cache.shift)
    return tuple(of(x) if isinstance(x, Tensor) else None for x in parts)
