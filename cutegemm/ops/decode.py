"""`decode_attention` and `append_kv`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core.attention import AppendKvArgs, DecodeArgs, Factor, KvCache
from cutegemm.dispatch.choice import Forced, Plan, as_forced
from cutegemm.dispatch.launch import run
from cutegemm.formats.numeric import FLOATS, FP8, HALVES
from cutegemm.ops.attention import contiguous_rows
from cutegemm.ops.checks import (
    check_heads,
    check_tensor,
    one_device,
    refuse_gradients,
    softmax_scale,
)
from cutegemm.ops.library import define_op

FACTORS = "k_scale", "k_shift", "v_scale", "v_shift"


def decode_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, *, scale: float | None = None,
    k_scale: Factor = None, v_scale: Factor = None, k_shift: Factor = None, v_shift: Factor = None,
    block_table: Tensor | None = None, kernel: str | Plan | None = None,
) -> Tensor:  # fmt: skip
    """Attends from the last few positions of each sequence to its KV cache. It has no backward.

    Args:
        q: `[B, Sq, H, D]` in BF16 or FP16: the last Sq positions, under a causal mask.
        k_cache: `[B, S, Hkv, D]`, or `[pages, page size, Hkv, D]`, in FP8 or the dtype of `q`.
        v_cache: the same shape and dtype as `k_cache`.
        lengths: `[B]` in INT32, on the device. Each length includes the positions of `q`.
        scale: the factor of the scores. The default is `D ** -0.5`.
        k_scale: for an FP8 cache, which stands for `value * scale + shift`. It is a number, one
            element, `[1, 1, Hkv, 1]`, or the cache's shape with D = 1.
        v_scale: the same for the values.
        k_shift: the shift of the keys, in any of those shapes.
        v_shift: the shift of the values.
        block_table: `[B, pages for each sequence]` in INT32, for a paged cache.
        kernel: a back end ("sm90", "triton"), a kernel's name or a `Plan`, to force that choice.

    Returns:
        A tensor with the shape and dtype of `q`.

    Example:
        >>> q = torch.randn(2, 1, 8, 128, dtype=torch.bfloat16)
        >>> k_cache, v_cache = torch.randn(2, 2, 100, 2, 128, dtype=torch.bfloat16)
        >>> lengths = torch.tensor([100, 37], dtype=torch.int32)
        >>> cutegemm.decode_attention(q, k_cache, v_cache, lengths).shape
        torch.Size([2, 1, 8, 128])
    """
    q = _like_cache(q, k_cache)
    check_tensor("q", q, "B, Sq, H, D", HALVES)
    cache = _checked(q, k_cache, v_cache, lengths, block_table, k_scale, k_shift, v_scale, v_shift)
    refuse_gradients("decode_attention", q, *cache)
    call: Callable[..., Tensor] = _decode_op if is_compiling() else _decode
    return call(q, softmax_scale(scale, q.shape[3]), *cache, *as_forced(kernel))


def append_kv(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, *,
    k_scale: Factor = None, v_scale: Factor = None, k_shift: Factor = None, v_shift: Factor = None,
    block_table: Tensor | None = None, kernel: str | Plan | None = None,
) -> None:  # fmt: skip
    """Writes the last positions of each sequence into its KV cache, quantised if that is FP8.

    A scale or shift that has an entry for each token is written too. Any other one is only read.

    Args:
        k: `[B, S, Hkv, D]` in BF16 or FP16.
        v: the same shape and dtype as `k`.
        k_cache: `[B, capacity, Hkv, D]`, or `[pages, page size, Hkv, D]`.
        v_cache: the same shape and dtype as `k_cache`.
        lengths: `[B]` in INT32, on the device. Each length already includes the S new positions.
        k_scale: for an FP8 cache, which stands for `value * scale + shift`. It is a number, one
            element, `[1, 1, Hkv, 1]`, or the cache's shape with D = 1.
        v_scale: the same for the values.
        k_shift: the shift of the keys, in any of those shapes.
        v_shift: the shift of the values.
        block_table: `[B, pages for each sequence]` in INT32, for a paged cache.
        kernel: a back end ("sm90", "triton"), a kernel's name or a `Plan`, to force that choice.

    Example:
        >>> k, v = torch.ones(2, 1, 1, 2, 128, dtype=torch.bfloat16)
        >>> k_cache, v_cache = torch.zeros(2, 1, 4, 2, 128, dtype=torch.bfloat16)
        >>> cutegemm.append_kv(k, v, k_cache, v_cache, torch.tensor([3], dtype=torch.int32))
        >>> k_cache[0, :, 0, 0].tolist()
        [0.0, 0.0, 1.0, 0.0]
    """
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
    refuse_gradients("append_kv", k, v, *cache)
    call: Callable[..., object] = _append_op if is_compiling() else _append
    call(k, v, *cache, *as_forced(kernel))


def _like_cache(x: Tensor, cache: Tensor) -> Tensor:
    """Under autocast, converts `x` to a 16-bit cache's dtype, or else to autocast's."""
    if not isinstance(x, Tensor) or x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return x
    is_half = isinstance(cache, Tensor) and cache.dtype in HALVES
    return x.to(cache.dtype if is_half else torch.get_autocast_dtype(x.device.type))


def _checked(
    x: Tensor, k: Tensor, v: Tensor, lengths: Tensor, table: Tensor | None, *factors: Factor
) -> tuple[Factor, ...]:
    """Checks the cache, and returns it as the arguments that both ops take."""
    dims = "B, S, H, D" if table is None else "pages, page size, H, D"
    check_tensor("k_cache", k, dims, (x.dtype, *FP8))
    check_tensor("v_cache", v, dims, (k.dtype,))
    check_heads(x, k, v)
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


def _factor(name: str, value: Factor, cache: Tensor) -> Factor:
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


def _decode(
    q: Tensor, scale: float, k: Tensor, v: Tensor, lengths: Tensor, table: Tensor | None,
    k_scale: Tensor | None, k_shift: Tensor | None, v_scale: Tensor | None, v_shift: Tensor | None,
    kernel_name: str | None = None, config: str | None = None,
) -> Tensor:  # fmt: skip
    out = q.new_empty(q.shape)
    keys = KvCache(k, k_scale, k_shift)
    values = KvCache(v, v_scale, v_shift)
    if not (q.numel() and k.numel()):
        return out.zero_()
    if k.stride(2) == 0 and keys.repeats_heads and values.repeats_heads:
        keys, values = keys.first_head(), values.first_head()
    args = DecodeArgs(out, contiguous_rows(q), keys, values, *_indices(lengths, table), scale)
    run(args, Forced(kernel_name, config))
    return out


def _append(
    new_k: Tensor, new_v: Tensor, k: Tensor, v: Tensor, lengths: Tensor, table: Tensor | None,
    k_scale: Tensor | None, k_shift: Tensor | None, v_scale: Tensor | None, v_shift: Tensor | None,
    kernel_name: str | None = None, config: str | None = None,
) -> None:  # fmt: skip
    if new_k.numel() and k.numel():
        new = contiguous_rows(new_k), contiguous_rows(new_v)
        caches = KvCache(k, k_scale, k_shift), KvCache(v, v_scale, v_shift)
        run(AppendKvArgs(*new, *caches, *_indices(lengths, table)), Forced(kernel_name, config))


def _indices(lengths: Tensor, table: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return lengths.contiguous(), table if table is None else contiguous_rows(table)


_decode_op = define_op("decode_attention", _decode, lambda op: op.q.new_empty(op.q.shape))
_append_op = define_op("append_kv", _append, lambda op: None, mutates=("k", "v", *FACTORS))
