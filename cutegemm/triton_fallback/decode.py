"""Launches decode attention and the appending to its cache. Everything is contiguous along D."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegemm.core.attention import KvCache
from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import FP8, as_bytes, ceil_div, dtype_name, largest, next_power_of_two
from cutegemm.native.heads import keeps_busy, tma_strides
from cutegemm.triton_fallback import chips
from cutegemm.triton_fallback.attention import describe, padded_size

MAX_SPLITS = 128
MERGE = 16  # parts for each warp that merges them


class Tile(NamedTuple):
    keys: int
    warps: int
    stages: int
    resident: int  # programs that an SM is to have


FP8_TILES = Tile(128, 4, 3, 2), Tile(64, 2, 3, 4)
HALF_TILES = Tile(128, 4, 3, 1), Tile(128, 4, 3, 2)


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
    paired: bool = False  # V comes as pairs of FP8 values
    group: int = 0  # query heads for each KV head


def tile_for(plan: Constants, programs: int, gpu: Gpu) -> Tile:
    """More and shorter programs, where few would leave the SMs unevenly loaded."""
    if gpu.shared_kib < 227:
        return Tile(64 if gpu.shared_kib > 160 else 32, 4, 2, 2)
    coarse, fine = FP8_TILES if plan.fp8 else HALF_TILES
    keys, warps, *rest = coarse if keeps_busy(programs, gpu.sms * coarse.resident) else fine
    return Tile(keys // ceil_div(plan.padded, 128), max(warps, plan.rows // 16), *rest)


def decode_attention(
    out: Tensor, q: Tensor, k: KvCache, v: KvCache, lengths: Tensor, table: Tensor | None,
    scale: float, gpu: Gpu,
) -> None:  # fmt: skip
    from cutegemm.triton_fallback.decode_kernel import attend_to_cache

    (batches, queries, heads, _), plan = q.shape, _constants(k, table, gpu)
    group, capacity = heads // plan.kv_heads, k.capacity(table)
    plan = replace(plan, rows=min(next_power_of_two(max(queries * group, 16)), 64))
    pairs, blocks = batches * plan.kv_heads, ceil_div(queries * group, plan.rows)
    tile = tile_for(plan, pairs * blocks, gpu)
    parts = parts_for(q, min(gpu.sms * tile.resident // (pairs * blocks), capacity // tile.keys))
    splits = 1 if parts is None else parts.shape[1]

    converts, early = _converts(k, gpu), chips.early(plan.overlaps)
    paired = bool(plan.fp8 and converts and gpu.vendor == "nvidia" and tma_strides(v.data))
    paired &= plan.size % 16 == 0
    plan = replace(
        plan, keys=tile.keys, stages=tile.stages, queries=queries, group=group, paired=paired
    )
    keys, values = _parts(k, converts), _parts(v, converts)
    values = values._replace(data=v.data.view(torch.int16)) if paired else values
    has_tma = table is None and chips.capability(gpu) >= 90 and plan.padded > 32
    maps = describe((keys.data, values.data), tile.keys) if has_tma else (None, None)
    attend_to_cache[pairs * splits, blocks](
        out, parts, q, tuple(keys), tuple(values), lengths, table, *maps, scale, capacity, splits,
        q.stride()[:3], _strides(keys, plan), _strides(values, plan),
        0 if table is None else table.stride(0), plan, num_warps=tile.warps, **early,
    )  # fmt: skip
    merge(out, parts, gpu)


def parts_for(q: Tensor, splits: int) -> Tensor | None:
    """Room for each split's result and weight, if there are several.

    The lengths are on the device, so the count of splits cannot depend on them.
    """
    shape = q.shape[:3].numel(), min(splits, MAX_SPLITS), padded_size(q.shape[3]) + 4
    return q.new_empty(shape, dtype=torch.float32) if splits > 1 else None


def merge(out: Tensor, parts: Tensor | None, gpu: Gpu) -> None:
    if parts is not None:
        from cutegemm.triton_fallback.decode_kernel import merge_parts

        (lines, splits, _), size, overlaps = parts.shape, out.shape[3], chips.overlaps(gpu)
        most = next_power_of_two(splits)
        merge_parts[(lines,)](
            out, parts, splits, most, size, padded_size(size), overlaps,
            num_warps=ceil_div(most, MERGE), **chips.early(overlaps),
        )  # fmt: skip


def append(
    new_k: Tensor, new_v: Tensor, k: KvCache, v: KvCache, lengths: Tensor, table: Tensor | None,
    gpu: Gpu,
) -> None:  # fmt: skip
    from cutegemm.triton_fallback.append_kernel import append as kernel

    batches, count, heads, _ = new_k.shape
    plan = replace(_constants(k, table, gpu), rows=1 if count == 1 else 8)
    factors = [cache.is_per_token(x) for cache in (k, v) for x in cache[1:]]
    kernel[batches * ceil_div(count, plan.rows), heads](
        new_k, new_v, tuple(_parts(k, False)), tuple(_parts(v, False)), lengths, table,
        k.capacity(table), count, new_k.stride()[:3], new_v.stride()[:3],
        _strides(k, plan), _strides(v, plan), 0 if table is None else table.stride(0), plan,
        sum(is_written << i for i, is_written in enumerate(factors)),
        num_warps=1 if count == 1 else 4,
    )  # fmt: skip


def _constants(k: KvCache, table: Tensor | None, gpu: Gpu) -> Constants:
    (_, page, heads, size), dtype = k.data.shape, k.data.dtype
    return Constants(
        size, padded_size(size), heads, 0 if table is None else page,
        dtype_name(dtype) if dtype in FP8 else None, largest(dtype), chips.overlaps(gpu),
    )  # fmt: skip


def _converts(k: KvCache, gpu: Gpu) -> bool:
    """Whether the GPU has an instruction to widen this cache's values."""
    return gpu.arch == "gfx942" if "fnuz" in str(k.data.dtype) else chips.has_fp8(gpu)


def _parts(cache: KvCache, converts: bool) -> KvCache:
    return cache if converts else cache._replace(data=as_bytes(cache.data))


def _strides(cache: KvCache, plan: Constants) -> tuple[Any, ...]:
    """Those that stay as they are while a cache grows are compiled in."""
    from triton.language import constexpr

    def of(x: Tensor) -> tuple[Any, ...]:
        first, second, third, _ = x.stride()
        return constexpr(first) if plan.page else first, constexpr(second), third

    parts = cache.data, cache.spread(cache.scale), cache.spread(cache.shift)
    return tuple(of(x) if isinstance(x, Tensor) else None for x in parts)
