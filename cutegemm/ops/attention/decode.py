"""`decode_attention` and `append_kv`."""

from collections.abc import Callable
from dataclasses import replace
from types import NoneType
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.core.attention import (
    PLAIN_SOFTMAX,
    AppendKvArgs,
    DecodeArgs,
    Factor,
    KvCache,
    NewTokens,
)
from cutegemm.core.checks import (
    check_heads,
    check_tensor,
    one_device,
    refuse_gradients,
    softmax_scale,
)
from cutegemm.core.records import record
from cutegemm.core.rotary import Rotary
from cutegemm.core.torch_private import allocator
from cutegemm.core.views import operand_allocator
from cutegemm.dispatch.choice import KernelOption, Plan
from cutegemm.dispatch.launch import lazy_launch
from cutegemm.formats.descriptors import Format
from cutegemm.formats.numeric import FLOATS, FP8, HALVES
from cutegemm.formats.operand import Operand, new_tuple
from cutegemm.ops.attention import rotate
from cutegemm.ops.attention.prefill import contiguous_rows, needs_copies
from cutegemm.ops.attention.softmax_options import (
    Attended,
    attended,
    check_softmax,
    fake_results,
    prepare_results,
)
from cutegemm.ops.declaration import Op, is_under_autocast

FACTORS = "k_scale", "k_shift", "v_scale", "v_shift"
CACHE = slice(1, 9)  # the fields that both records have for the cache


@record
class Decode(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    lengths: Tensor
    block_table: Tensor | None
    k_scale: Factor
    k_shift: Factor
    v_scale: Factor
    v_shift: Factor
    sinks: Tensor | None
    key_mask: Tensor | None
    scale: float | None
    window: int | None
    softcap: float | None
    return_lse: bool
    kernel: KernelOption
    k: Tensor | None = None
    v: Tensor | None = None
    rotary: tuple[Rotary, ...] = ()
    # With a format, the result is `[B, Sq, H * D]`, quantised for the output layer.
    out_format: Format | None = None
    swizzled: bool = False

    def appending(self) -> "AppendKv":
        return AppendKv._make((self.k, *cast(tuple, self)[CACHE], self.v, None))


@record
class AppendKv(NamedTuple):
    k: Tensor
    k_cache: Tensor
    v_cache: Tensor
    lengths: Tensor
    block_table: Tensor | None
    k_scale: Factor
    k_shift: Factor
    v_scale: Factor
    v_shift: Factor
    v: Tensor
    kernel: KernelOption


def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
    k_scale: Factor = None,
    v_scale: Factor = None,
    k_shift: Factor = None,
    v_shift: Factor = None,
    block_table: Tensor | None = None,
    kernel: str | Plan | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    return_lse: bool = False,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary: Rotary | None = None,
) -> Attended:
    """Attends from the last positions of each sequence to its KV cache. It has no backward.

    Args:
        q: `[B, Sq, H, D]` in BF16 or FP16: the last Sq positions, under a causal mask.
        k_cache: `[B, S, Hkv, D]`, or `[pages, page size, Hkv, D]`, in FP8 or the dtype of `q`.
        v_cache: the same shape and dtype as `k_cache`, except that its D may differ.
        lengths: `[B]` in INT32, on the device. Each length includes the positions of `q`.
        scale: the factor of the scores. The default is `D ** -0.5`.
        k_scale: for an FP8 cache, which stands for `value * scale + shift`. It is a number, one
            element, `[1, 1, Hkv, 1]`, or the cache's shape with D = 1.
        v_scale: the same for the values.
        k_shift: the shift of the keys, in any of those shapes.
        v_shift: the shift of the values.
        block_table: `[B, pages for each sequence]` in INT32, for a paged cache.
        kernel: a back end ("sm90", "triton"), a kernel's name or a `Plan`, to force that choice.
        window: how many keys a query sees, ending with its own position.
        softcap: a number c, which turns each scaled score s into `c * tanh(s / c)`.
        sinks: `[H]`: one more logit for each head, which counts only in the softmax's denominator.
        key_mask: `[B, the most positions of a sequence]` booleans, which are false for padding.
        return_lse: whether to also return the natural log of each softmax's denominator.
        k: `[B, Sq, Hkv, D]`: the keys of those positions, to write first, as `append_kv` does.
        v: their values.
        rotary: a rotary embedding for `q` and `k`, to apply before that, as `rotate` does.

    Returns:
        A tensor like `q`, with the D of `v_cache`. With `return_lse`, also `[B, Sq, H]` in FP32.

    Example:
        >>> q = torch.randn(2, 1, 8, 128, dtype=torch.bfloat16)
        >>> k_cache, v_cache = torch.randn(2, 2, 100, 2, 128, dtype=torch.bfloat16)
        >>> lengths = torch.tensor([100, 37], dtype=torch.int32)
        >>> cutegemm.decode_attention(q, k_cache, v_cache, lengths).shape
        torch.Size([2, 1, 8, 128])
    """
    cache = k_cache, v_cache, lengths, block_table, k_scale, k_shift, v_scale, v_shift
    options = scale, window, softcap, return_lse, kernel
    new = k, v, () if rotary is None else (rotary,), None, False
    op = DECODE if k is v is rotary is None else APPEND_AND_DECODE
    return op.run(new_tuple(Decode, (q, *cache, sinks, key_mask, *options, *new)))  # type: ignore[return-value]


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    k_scale: Factor = None,
    v_scale: Factor = None,
    k_shift: Factor = None,
    v_shift: Factor = None,
    block_table: Tensor | None = None,
    kernel: str | Plan | None = None,
) -> None:
    """Writes the last positions of each sequence into its KV cache, quantised if that is FP8.

    A scale or shift that has an entry for each token is written too. Any other one is only read.

    Args:
        k: `[B, S, Hkv, D]` in BF16 or FP16.
        v: the same shape and dtype as `k`, except that its D may differ.
        k_cache: `[B, capacity, Hkv, D]`, or `[pages, page size, Hkv, D]`.
        v_cache: the same shape and dtype as `k_cache`, but with the D of `v`.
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
    cache = k_cache, v_cache, lengths, block_table, k_scale, k_shift, v_scale, v_shift
    APPEND_KV.run(new_tuple(AppendKv, (k, *cache, v, kernel)))


def _like_cache(x: Tensor, cache: Tensor) -> Tensor:
    """Under autocast, converts `x` to a 16-bit cache's dtype, or else to autocast's."""
    if not isinstance(x, Tensor) or not is_under_autocast(x):
        return x
    is_half = isinstance(cache, Tensor) and cache.dtype in HALVES
    return x.to(cache.dtype if is_half else torch.get_autocast_dtype(x.device.type))


def _check_decode(inputs: Decode) -> None:
    q = inputs.q
    check_tensor("q", q, "B, Sq, H, D", HALVES)
    _check_cache(q, *cast(tuple, inputs)[CACHE])
    keys = q.shape[0], KvCache(inputs.k_cache).capacity(inputs.block_table)
    check_softmax(q, keys, inputs.sinks, inputs.key_mask, inputs.window, inputs.softcap)
    softmax_scale(inputs.scale, q.shape[3])
    refuse_gradients("decode_attention", *inputs)


def _check_append_and_decode(inputs: Decode) -> None:
    if inputs.k is None or inputs.v is None:
        raise ValueError("Pass both k and v. To rotate q with no new keys, call rotate first.")
    _check_decode(inputs)
    _check_append(inputs.appending())
    q, k = inputs.q, inputs.k
    check_tensor("k", k, "B, Sq, Hkv, D", (q.dtype,))
    if k.shape[1] != q.shape[1]:
        raise ValueError(f"k has {k.shape[1]} positions, but must have the {q.shape[1]} of q.")
    for rotary in inputs.rotary:
        rotate.check_rotary(rotary, q)
        refuse_gradients("decode_attention", *rotary)


def _check_append(inputs: AppendKv) -> None:
    new_k, new_v, k, v = inputs.k, inputs.v, inputs.k_cache, inputs.v_cache
    check_tensor("k", new_k, "B, S, H, D", HALVES)
    check_tensor("v", new_v, "B, S, H, D", (new_k.dtype,))
    _check_cache(new_k, *cast(tuple, inputs)[CACHE])
    one_device(k=new_k, v=new_v)
    if new_v.shape != (*new_k.shape[:3], v.shape[3]) or new_k.shape[2] != k.shape[2]:
        raise ValueError(
            f"k has shape {list(new_k.shape)} and v {list(new_v.shape)}, but they must match, with "
            f"the cache's {k.shape[2]} heads and its head sizes of {k.shape[3]} and {v.shape[3]}."
        )
    for name, scale in (("k_scale", inputs.k_scale), ("v_scale", inputs.v_scale)):
        if KvCache(k).is_per_token(scale) and getattr(scale, "dtype", None) != torch.float32:
            raise TypeError(f"A {name} that is written for each token must be float32.")
    refuse_gradients("append_kv", *inputs)


def _check_cache(
    x: Tensor, k: Tensor, v: Tensor, lengths: Tensor, table: Tensor | None, *factors: Factor
) -> None:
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
    for name, value in named.items():
        if value is not None:
            _check_factor(name, value, k)


def _check_factor(name: str, value: Factor, cache: Tensor) -> None:
    if cache.dtype not in FP8:
        raise ValueError(f"{name} is for an FP8 cache, and this one is not. Leave it out.")
    if isinstance(value, int | float):
        return
    if not isinstance(value, Tensor) or value.dtype not in FLOATS:
        raise TypeError(f"{name} must be a number, or a float32, bfloat16 or float16 tensor.")
    fits = [*cache.shape[:3], 1]
    pairs = zip(value.shape, fits, strict=False)
    broadcasts = value.dim() == 4 and all(size == 1 or size == wanted for size, wanted in pairs)
    if not broadcasts and value.numel() != 1:
        raise ValueError(f"{name} has shape {list(value.shape)}. Give it one element, or {fits}.")


def _fake_decode(inputs: Decode) -> Attended | Operand:
    found = fake_results(inputs.q, inputs.v_cache, inputs.return_lse)
    if inputs.out_format is None:
        return found
    return Operand.empty_like(cast(Tensor, found).flatten(2), inputs.out_format, inputs.swizzled)


def _prepare_decode(like: Decode) -> Callable[[Decode], Attended | Operand]:
    q, k, v, lengths, table, k_scale, k_shift, v_scale, v_shift, sinks, key_mask = like[:11]
    given_scale, window, softcap, return_lse, kernel, new_k, new_v, rotary = like[11:19]
    scale = softmax_scale(given_scale, q.shape[3])
    allocate = allocator((*q.shape[:3], v.shape[3]), q.dtype, q.device)
    results, launch = prepare_results(q, allocate, window, softcap, return_lse), lazy_launch(kernel)
    if not (q.numel() and k.numel()):
        return lambda inputs: attended(*results(inputs.sinks, None, True))
    is_plain = sinks is key_mask is window is softcap is None and not return_lse
    caches = KvCache(k, k_scale, k_shift), KvCache(v, v_scale, v_shift)
    repeats_heads = k.stride(2) == 0 and all(cache.repeats_heads for cache in caches)
    repeats_heads &= new_k is None
    copies = needs_copies(q, lengths, table, new_k, new_v)
    copies |= not all(map(rotate.is_contiguous, rotary))

    allocate_codes: Callable[[], Operand | None] = NoneType
    if like.out_format:
        allocate_codes = operand_allocator(cast(Operand, _fake_decode(like)), q.device)

    def call(inputs: Decode) -> Attended | Operand:
        q, k, v, lengths, table, k_scale, k_shift, v_scale, v_shift, sinks, key_mask = inputs[:11]
        keys = new_tuple(KvCache, (k, k_scale, k_shift))
        values = new_tuple(KvCache, (v, v_scale, v_shift))
        if repeats_heads:
            keys, values = keys.first_head(), values.first_head()
        new = None if inputs.k is None else NewTokens(inputs.k, inputs.v, *inputs.rotary)  # type: ignore[arg-type]
        if copies:
            q, (lengths, table) = contiguous_rows(q), _indices(lengths, table)
            new = None if new is None else _contiguous(new)
        out, softmax = (allocate(), PLAIN_SOFTMAX) if is_plain else results(sinks, key_mask, False)
        fields = out, q, keys, values, lengths, table, scale, softmax, new
        launch(new_tuple(DecodeArgs, (*fields, quantized := allocate_codes())))
        return quantized or (out if is_plain else attended(out, softmax))

    return call


def _prepare_append(like: AppendKv) -> Callable[[AppendKv], None]:
    if not (like.k.numel() and like.k_cache.numel()):
        return lambda inputs: None
    launch = lazy_launch(like.kernel)
    copies = needs_copies(like.k, like.v, like.lengths, like.block_table)

    def call(inputs: AppendKv) -> None:
        new_k, k, v, lengths, table, k_scale, k_shift, v_scale, v_shift, new_v, _ = inputs
        keys = new_tuple(KvCache, (k, k_scale, k_shift))
        values = new_tuple(KvCache, (v, v_scale, v_shift))
        if copies:
            new_k, new_v = contiguous_rows(new_k), contiguous_rows(new_v)
            lengths, table = _indices(lengths, table)
        launch(new_tuple(AppendKvArgs, (new_k, new_v, keys, values, lengths, table)))

    return call


def _contiguous(new: NewTokens) -> NewTokens:
    rotary = None if new.rotary is None else rotate.contiguous(new.rotary)
    return NewTokens(contiguous_rows(new.k), contiguous_rows(new.v), rotary)


def _autocast(inputs: Decode) -> Decode:
    q, k, v = (_like_cache(cast(Tensor, x), inputs.k_cache) for x in (inputs.q, inputs.k, inputs.v))
    return inputs._replace(q=q, k=k, v=v)


def _indices(lengths: Tensor, table: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return lengths.contiguous(), table if table is None else contiguous_rows(table)


DECODE = Op(
    "decode_attention",
    Decode,
    _prepare_decode,
    _fake_decode,
    check=_check_decode,
    autocast=_autocast,
)
APPEND_KV = Op(
    "append_kv",
    AppendKv,
    _prepare_append,
    lambda inputs: None,
    check=_check_append,
    autocast=lambda x: x._replace(k=_like_cache(x.k, x.k_cache), v=_like_cache(x.v, x.k_cache)),
    writes=("k_cache", "v_cache", *FACTORS),
)
APPEND_AND_DECODE = replace(
    DECODE, name="append_and_decode", check=_check_append_and_decode, writes=APPEND_KV.writes
)
