"""`decode_attention` and `append_kv`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core.attention import KvCache
from cutegemm.core.gpu import Gpu
from cutegemm.dispatch.binding import load_or_fall_back
from cutegemm.formats.numeric import FLOATS, FP8, HALVES
from cutegemm.ops import heads
from cutegemm.ops.devices import run_on
from cutegemm.ops.library import traced_as
from cutegemm.ops.tensors import check_tensor, one_device
from cutegemm.reference import attention as reference
from cutegemm.sm90 import decode as sm90
from cutegemm.triton_fallback import decode as kernels

Factor = Tensor | float | None
FACTORS = "k_scale", "k_shift", "v_scale", "v_shift"


def decode_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, *, scale: float | None = None,
    k_scale: Factor = None, v_scale: Factor = None, k_shift: Factor = None, v_shift: Factor = None,
    block_table: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`q` is `[B, Sq, H, D]`: the last Sq of each sequence's `lengths`. See docs/attention.md."""
    q = _like_cache(q, k_cache)
    check_tensor("q", q, "B, Sq, H, D", HALVES)
    cache = _checked(q, k_cache, v_cache, lengths, block_table, k_scale, k_shift, v_scale, v_shift)
    heads.refuse_gradients("decode_attention", q, *cache)
    return _decode(q, heads.softmax_scale(scale, q.shape[3]), *cache)


def append_kv(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, *,
    k_scale: Factor = None, v_scale: Factor = None, k_shift: Factor = None, v_shift: Factor = None,
    block_table: Tensor | None = None,
) -> None:  # fmt: skip
    """Write `[B, S, H, D]` as the last S positions. `lengths` counts them already."""
    k, v = _like_cache(k, k_cache), _like_cache(v, k_cache)
    check_tensor("k", k, "B, S, H, D", HALVES)
    check_tensor("v", v, "B, S, H, D", (k.dtype,))
    cache = _checked(k, k_cache, v_cache, lengths, block_table, k_scale, k_shift, v_scale, v_shift)
    if k.shape != v.shape or k.shape[2] != k_cache.shape[2]:
        given = f"k has shape {list(k.shape)} and v {list(v.shape)}"
        raise ValueError(
            f"{given}, but they must match, with the cache's {k_cache.shape[2]} heads."
        )
    for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        if KvCache(k_cache).is_per_token(scale) and getattr(scale, "dtype", None) != torch.float32:
            raise TypeError(f"A {name} that is written for each token must be float32.")
    heads.refuse_gradients("append_kv", k, v, *cache)
    _append(k, v, *cache)


def _like_cache(x: Any, cache: Any) -> Any:
    """Under autocast, in a 16-bit cache's dtype, or else in autocast's."""
    if not isinstance(x, Tensor) or x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return x
    is_half = isinstance(cache, Tensor) and cache.dtype in HALVES
    return x.to(cache.dtype if is_half else torch.get_autocast_dtype(x.device.type))


def _checked(x: Tensor, k: Tensor, v: Tensor, lengths: Tensor, table: Any, *factors: Any) -> Any:
    """The arguments that both ops end on."""
    dims = "B, S, H, D" if table is None else "pages, page size, H, D"
    check_tensor("k_cache", k, dims, (x.dtype, *FP8))
    check_tensor("v_cache", v, dims, (k.dtype,))
    heads.check_heads(x, k, v)
    if k.stride(3) != 1 or v.stride(3) != 1:
        raise ValueError("The caches must be contiguous along D. Allocate them with D last.")
    check_tensor("lengths", lengths, "B", (torch.int32,))
    if table is not None:
        check_tensor("block_table", table, "B, pages", (torch.int32,))
    owner = ("k_cache", k) if table is None else ("block_table", table)
    for name, each in (("lengths", lengths), owner):
        if each.shape[0] != x.shape[0]:
            raise ValueError(f"{name} has {each.shape[0]} rows, but the batch is {x.shape[0]}.")
    named = dict(zip(FACTORS, factors, strict=True))
    one_device(the_input=x, k_cache=k, v_cache=v, lengths=lengths, block_table=table, **named)
    return k, v, lengths, table, *(_factor(name, value, k) for name, value in named.items())


def _factor(name: str, value: Any, cache: Tensor) -> Any:
    if value is None:
        return None
    if cache.dtype not in FP8:
        raise ValueError(f"{name} is for an FP8 cache, and this one is not. Leave it out.")
    if isinstance(value, int | float):  # an op takes no number where it takes a tensor
        return cache.new_full((), value, dtype=torch.float32) if is_compiling() else float(value)
    if not isinstance(value, Tensor) or value.dtype not in FLOATS:
        raise TypeError(f"{name} must be a number, or a float32, bfloat16 or float16 tensor.")
    fits = [*cache.shape[:3], 1]
    pairs = zip(value.shape, fits, strict=False)
    if value.dim() == 4 and all(size == 1 or size == wanted for size, wanted in pairs):
        return value
    if value.numel() != 1:
        raise ValueError(f"{name} has shape {list(value.shape)}. Give it one element, or {fits}.")
    return value.view(())


@traced_as("decode_attention", lambda q, *_: q.new_empty(q.shape))
def _decode(
    q: Tensor, scale: float, k: Tensor, v: Tensor, lengths: Tensor, table: Tensor | None,
    k_scale: Tensor | None, k_shift: Tensor | None, v_scale: Tensor | None, v_shift: Tensor | None,
) -> Tensor:  # fmt: skip
    out, keys, values = (
        q.new_empty(q.shape),
        KvCache(k, k_scale, k_shift),
        KvCache(v, v_scale, v_shift),
    )
    if q.is_meta or not (q.numel() and k.numel()):
        return out.zero_()
    if k.stride(2) == 0 and keys.repeats_heads and values.repeats_heads:
        keys, values = keys.first_head(), values.first_head()
    arguments = out, heads.along_d(q), keys, values, *_indices(lengths, table), scale
    run_on(q, reference.decode_attention, _on_gpu, *arguments)
    return out


def _on_gpu(
    out: Tensor, q: Tensor, k: KvCache, v: KvCache, lengths: Tensor, table: Tensor | None,
    scale: float, gpu: Gpu,
) -> None:  # fmt: skip
    if sm90.serves(q, k, v, table, gpu):
        build, splits = sm90.plan(q, k, table, gpu)
        if run := load_or_fall_back(build):
            parts = kernels.parts_for(q, splits)
            sm90.launch(run, out, parts, q, k, v, lengths, table, scale)
            return kernels.merge(out, parts, gpu)
    return kernels.decode_attention(out, q, k, v, lengths, table, scale, gpu)


@traced_as("append_kv", lambda *_: None, mutates=("k", "v", *FACTORS))
def _append(
    new_k: Tensor, new_v: Tensor, k: Tensor, v: Tensor, lengths: Tensor, table: Tensor | None,
    k_scale: Tensor | None, k_shift: Tensor | None, v_scale: Tensor | None, v_shift: Tensor | None,
) -> None:  # fmt: skip
    if new_k.numel() and k.numel() and not k.is_meta:
        caches = KvCache(k, k_scale, k_shift), KvCache(v, v_scale, v_shift)
        arguments = heads.along_d(new_k), heads.along_d(new_v), *caches, *_indices(lengths, table)
        run_on(k, reference.append, kernels.append, *arguments)


def _indices(lengths: Tensor, table: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return lengths.contiguous(), table if table is None else heads.along_d(table)
