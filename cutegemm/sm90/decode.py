"""Hopper's decode kernel on the host."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cutegemm.core.attention import KvCache
from cutegemm.core.build import Build
from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import ceil_div, dtype_name
from cutegemm.native.heads import keeps_busy, tma_strides
from cutegemm.native.launch import ensure_context

SIZE = 128  # of a head
BLOCK = 16  # keys that a warp takes in one step
QUERIES = 8  # the most that a KV head may have, over all positions
BYTES_UNDER_WAY = 64 * 1024  # on one SM. More makes memory slower, and so does less
HALF_NAMES, FP8 = ("bfloat16", "float16"), ("float8_e4m3fn", "float8_e5m2")


@dataclass(frozen=True)
class Variant:
    dtype: str
    cache_dtype: str
    resident: int  # CTAs that share an SM

    @property
    def is_fp8(self) -> bool:
        return self.cache_dtype in FP8

    @property
    def itemsize(self) -> int:
        return 1 if self.is_fp8 else 2

    @property
    def warps(self) -> int:
        return BYTES_UNDER_WAY // (2 * BLOCK * SIZE * self.itemsize * self.resident)


def serves(q: Tensor, k: KvCache, v: KvCache, table: Tensor | None, gpu: Gpu) -> bool:
    (_, positions, heads, size), (_, page, kv_heads, _) = q.shape, k.data.shape
    return (
        gpu.arch == "sm90"
        and size == SIZE
        and positions * heads <= QUERIES * kv_heads
        and (table is None or (page >= BLOCK and page.bit_count() == 1))
        and dtype_name(k.data.dtype) in HALF_NAMES + FP8
        and all(tma_strides(x) for x in (q, k.data, v.data))  # 16-byte loads need the same
        and all(x.shift is None for x in (k, v))
        and all(x.scale.dtype == torch.float32 for x in (k, v) if isinstance(x.scale, Tensor))
    )


def plan(q: Tensor, k: KvCache, table: Tensor | None, gpu: Gpu) -> tuple[Build, int]:
    """The kernel, and how many ways to split the keys.

    CTAs are of half the size where whole ones would leave a tenth of the SMs idle.
    """
    pairs = len(q) * k.data.shape[2]
    resident = 1 if keeps_busy(pairs, gpu.sms) else 2
    variant = Variant(dtype_name(q.dtype), dtype_name(k.data.dtype), resident)
    splits = min(gpu.sms * resident // pairs, k.capacity(table) // (variant.warps * BLOCK))
    return build(variant, gpu), splits


def build(variant: Variant, gpu: Gpu) -> Build:
    return Build("sm90.decode", "cutegemm.sm90.decode_kernel", variant, gpu.target)


def builds(gpu: Gpu) -> list[Build]:
    dtypes = [(dtype, cache) for dtype in HALF_NAMES for cache in (dtype, *FP8)]
    return [build(Variant(*each, resident), gpu) for each in dtypes for resident in (1, 2)]


def launch(
    run: Any, out: Tensor, parts: Tensor | None, q: Tensor, k: KvCache, v: KvCache, lengths: Tensor,
    table: Tensor | None, scale: float,
) -> None:  # fmt: skip
    """With `parts`, each split writes its own result there, and `out` is left alone."""
    (batches, positions, heads, _), (_, page, kv_heads, _) = q.shape, k.data.shape
    pages = (0, 0) if table is None else (table.data_ptr(), table.stride(0))
    group, page_bits = heads // kv_heads, 31 if table is None else page.bit_length() - 1
    address, splits = (0, 1) if parts is None else (parts.data_ptr(), parts.shape[1])
    sizes = batches, positions, kv_heads, group, ceil_div(256, group), page_bits
    k_number, v_number = (x.scale if isinstance(x.scale, float) else 1.0 for x in (k, v))
    inputs = q, k.data, k.spread(k.scale), v.data, v.spread(v.scale)
    ensure_context()
    run(
        out.view(-1, SIZE), address, *map(_heads, inputs), lengths.data_ptr(), pages,
        scale * k_number, v_number, (*sizes, k.capacity(table), splits),
    )  # fmt: skip


def _heads(x: Any) -> tuple[int, ...]:
    return (x.data_ptr(), *x.stride()[:3]) if isinstance(x, Tensor) else (0, 0, 0, 0)
