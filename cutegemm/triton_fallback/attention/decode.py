"""Launches attention over a KV cache, and the appending to that cache."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from cutegemm.core.attention import (
    AppendKvArgs,
    AppendKvProblem,
    DecodeArgs,
    DecodeProblem,
    KvCache,
    fills_gpu,
    padded_head_dim,
    tma_strides,
)
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel, Launch
from cutegemm.formats.numeric import (
    FP8,
    ceil_div,
    dtype_name,
    largest,
    next_power_of_two,
    with_dtype,
)
from cutegemm.triton_fallback.attention.host import prepare_maps
from cutegemm.triton_fallback.host import (
    Launcher,
    TritonKernel,
    argument_dtype,
    as_argument,
    pdl_option,
)

SPLITS_PER_WARP = 16  # in the kernel that combines them
MAX_FIXED_QUERIES = 8  # larger numbers of positions share one compiled kernel


class DecodeTile(NamedTuple):
    tile_kv: int
    warps: int
    stages: int
    ctas_per_sm: int


# Each pair has the usual tile, then one for when that would load the SMs unevenly.
FP8_TILES = DecodeTile(128, 4, 3, 2), DecodeTile(64, 2, 3, 4)
HALF_TILES = DecodeTile(128, 4, 3, 1), DecodeTile(128, 4, 3, 2)


@dataclass(frozen=True)
class TritonDecodeSpec:
    head_dim: int
    padded_dim: int
    v_dim: int
    padded_v_dim: int
    kv_heads: int
    page_size: int
    fp8: str | None  # the cache's dtype, if it is FP8
    largest: float  # of that dtype
    pdl: bool
    tile_q: int
    tile_kv: int = 0
    stages: int = 0
    queries: int = 0  # the positions of each sequence, or 0 if an argument gives them
    paired: bool = False  # V is loaded as pairs of FP8 values
    group: int = 0  # the query heads for each KV head


def decode_attention(like: DecodeArgs, gpu: Gpu) -> Launch[DecodeArgs]:
    from cutegemm.triton_fallback.attention import decode_kernel

    _, q, k, v, _, table, scale, softmax, _, _ = like
    (batch, queries, heads, head_dim), kv_heads = q.shape, k.data.shape[2]
    capacity, group = k.capacity(table), heads // kv_heads
    spec = _spec(k, v, table, next_power_of_two(max(queries * group, 16)), gpu)
    spec = replace(spec, tile_q=min(spec.tile_q, _most_rows(spec)))
    pairs, blocks = batch * kv_heads, ceil_div(queries * group, spec.tile_q)
    tile = _tile(spec, pairs * blocks, gpu)
    splits, allocate_workspace = like.plan_splits(
        min(gpu.sms * tile.ctas_per_sm // (pairs * blocks), capacity // tile.tile_kv)
    )

    has_cvt = gpu.arch == "gfx942" if "fnuz" in str(k.data.dtype) else gpu.has_fp8
    paired = bool(spec.fp8 and has_cvt and gpu.vendor == "nvidia" and tma_strides(v.data))
    paired &= spec.v_dim % 16 == 0
    spec = replace(
        spec,
        tile_kv=tile.tile_kv,
        stages=tile.stages,
        group=group,
        paired=paired,
        queries=queries if queries <= MAX_FIXED_QUERIES else 0,
    )
    k_dtype = k.data.dtype if has_cvt else argument_dtype(k.data.dtype)
    v_dtype = torch.int16 if paired else k_dtype
    k, v = _typed(k, k_dtype), _typed(v, v_dtype)
    # TMA would also load the values of hidden keys, which may be NaN.
    hides_keys = not (table is softmax.window is softmax.key_mask is None)
    has_tma = not hides_keys and gpu.capability >= 90 and min(head_dim, spec.v_dim) > 32
    make_maps = prepare_maps(k.data, v.data, tile.tile_kv, has_tma)
    attend = Launcher(
        decode_kernel.attend_to_cache,
        (pairs * splits, blocks),
        scale,
        capacity,
        len(k.data),
        splits,
        queries,
        q.stride()[:3],
        _strides(k, spec),
        _strides(v, spec),
        0 if table is None else table.stride(0),
        spec,
        num_warps=tile.warps,
        **pdl_option(gpu),
    )
    padded_splits = next_power_of_two(splits)
    combine = Launcher(
        decode_kernel.combine_splits,
        (batch * queries * heads,),
        splits,
        padded_splits,
        spec.v_dim,
        spec.padded_v_dim,
        gpu.has_pdl,
        num_warps=ceil_div(padded_splits, SPLITS_PER_WARP),
        **pdl_option(gpu),
    )

    def launch(args: DecodeArgs) -> None:
        k, v, workspace = _typed(args.k, k_dtype), _typed(args.v, v_dtype), allocate_workspace()
        attend(
            args.out,
            workspace,
            args.q,
            tuple(k),
            tuple(v),
            args.lengths,
            args.block_table,
            *make_maps(k.data, v.data),
            *args.softmax,
        )
        if workspace is not None:
            combine(args.out, args.softmax.lse, workspace)

    return launch


def append_kv(like: AppendKvArgs, gpu: Gpu) -> Launch[AppendKvArgs]:
    from cutegemm.triton_fallback.attention import decode_kernel

    (new_k, new_v, k, v, _, table), (batch, count, heads, _) = like, like.new_k.shape
    spec, dtype = _spec(k, v, table, 1 if count == 1 else 8, gpu), argument_dtype(k.data.dtype)
    written = [cache.is_per_token(x) for cache in (k, v) for x in (cache.scale, cache.shift)]
    run = Launcher(
        decode_kernel.append,
        (batch * ceil_div(count, spec.tile_q), heads),
        k.capacity(table),
        len(k.data),
        count,
        new_k.stride()[:3],
        new_v.stride()[:3],
        _strides(k, spec),
        _strides(v, spec),
        0 if table is None else table.stride(0),
        spec,
        sum(is_written << i for i, is_written in enumerate(written)),
        num_warps=1 if count == 1 else 4,
    )

    def launch(args: AppendKvArgs) -> None:
        caches = tuple(_typed(args.k, dtype)), tuple(_typed(args.v, dtype))
        run(args.new_k, args.new_v, *caches, args.lengths, args.block_table)

    return launch


def _spec(k: KvCache, v: KvCache, table: Tensor | None, tile_q: int, gpu: Gpu) -> TritonDecodeSpec:
    (_, page_size, heads, head_dim), dtype, v_dim = k.data.shape, k.data.dtype, v.data.shape[3]
    return TritonDecodeSpec(
        head_dim,
        padded_head_dim(head_dim),
        v_dim,
        padded_head_dim(v_dim),
        heads,
        0 if table is None else page_size,
        dtype_name(dtype) if dtype in FP8 else None,
        largest(dtype),
        gpu.has_pdl,
        tile_q,
    )


def _most_rows(spec: TritonDecodeSpec) -> int:
    """A tile of 64 rows uses wgmma, and that is safe only if K and V have the same swizzle.

    Triton stages both in one buffer of shared memory. Given two kinds of descriptor for one
    address, the ptxas of CUDA 12.8 computes the second kind from registers that it never set.
    """
    v_columns = spec.padded_v_dim // 2 if spec.fp8 else spec.padded_v_dim  # FP8 may be paired
    return 64 if min(spec.padded_dim, v_columns) >= 64 else 32


def _tile(spec: TritonDecodeSpec, programs: int, gpu: Gpu) -> DecodeTile:
    if gpu.shared_kib < 227:
        return DecodeTile(64 if gpu.shared_kib > 160 else 32, 4, 2, 2)
    usual, small = FP8_TILES if spec.fp8 else HALF_TILES
    tile = usual if fills_gpu(programs, gpu.sms * usual.ctas_per_sm) else small
    return tile._replace(
        tile_kv=tile.tile_kv // ceil_div(max(spec.padded_dim, spec.padded_v_dim), 128),
        warps=max(tile.warps, spec.tile_q // 16),
    )


def _typed(cache: KvCache, dtype: torch.dtype | None) -> KvCache:
    return KvCache(
        with_dtype(cache.data, dtype), as_argument(cache.scale), as_argument(cache.shift)
    )


def _strides(cache: KvCache, spec: TritonDecodeSpec) -> tuple[tuple[int, ...] | None, ...]:
    """The strides that do not change while a cache grows are compile-time constants."""
    from triton.language import constexpr

    def of(x: Tensor) -> tuple[int, ...]:
        first, second, third, _ = x.stride()
        return constexpr(first) if spec.page_size else first, constexpr(second), third

    return tuple(of(x) if isinstance(x, Tensor) else None for x in cache.expanded())


KERNELS: list[Kernel] = [
    TritonKernel(DecodeProblem, decode_attention),
    TritonKernel(AppendKvProblem, append_kv),
]
