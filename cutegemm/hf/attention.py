"""`attn_implementation="cutegemm"`."""

import warnings
from functools import cache
from typing import cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from cutegemm.core.checks import MAX_HEAD_DIM, needs_gradient, softmax_scale
from cutegemm.core.torch_private import constant_when_traced, is_any_autocast_enabled
from cutegemm.formats.numeric import E4M3, HALVES
from cutegemm.hf.cache import Fp8States
from cutegemm.hf.deferred import described
from cutegemm.hf.masks import CausalMask, make_mask
from cutegemm.ops.attention.decode import decode_attention
from cutegemm.ops.attention.prefill import attention
from cutegemm.ops.declaration import autocast

NAME = "cutegemm"
REPLACED = "_replaced_attention"  # on a module for which we chose this back end, and not the user
MAX_DECODED = 8  # with so few queries, only a split of the keys fills the GPU
# Some models pass these in place of a mask or of `s_aux`, so they must never be passed over.
UNREAD = "indices", "block_indices", "sinks", "cu_seq_lens_q"
LARGE_HEADS = f"head sizes above {MAX_HEAD_DIM}"


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor | Fp8States,
    value: Tensor | Fp8States,
    attention_mask: Tensor | CausalMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    output_attentions: bool = False,
    **others: object,
) -> tuple[Tensor, Tensor | None]:
    """It takes `[B, H, S, D]`, and returns `[B, S, H, D]` with any probabilities."""
    key, value, mask = cast(tuple, map(described, (key, value, attention_mask)))
    unread = [name for name, x in others.items() if name in UNREAD and x is not None]
    # A packed batch whose position_ids restart gets a dense mask, which says the same.
    if unread and not (unread == ["cu_seq_lens_q"] and isinstance(mask, Tensor)):
        raise NotImplementedError(
            f"cutegemm's attention does not take {unread[0]}, which {type(module).__name__} "
            "passes. Use another attn_implementation."
        )
    if is_any_autocast_enabled():
        query, key, value = autocast(query), autocast(key), autocast(value)
    _, _, queries, size = query.shape
    if isinstance(mask, CausalMask) and mask.shape[2:] != (queries, key.shape[2]):
        mask = mask.dense()  # the model has added keys or queries since
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if mask is None and causal and queries > 1:  # it means what it does for `sdpa`
        lengths = query.new_full(query.shape[:1], queries, dtype=torch.int32)
        mask = CausalMask(lengths, queries, None, None, queries, key.shape[2], query.dtype)

    is_fp8, is_dense = isinstance(key, Fp8States), isinstance(mask, Tensor)
    has_offset = isinstance(key, Fp8States) and key.offset is not None
    refusals = {
        "this mask": is_dense or (mask is None and is_fp8),
        "FP8 keys beside other values": is_fp8 != isinstance(value, Fp8States),
        "a soft cap on keys with an offset": has_offset and softcap is not None,
        "a position bias": position_bias is not None,
        "gradients": needs_gradient(query, key, value, s_aux),
        "dropout": dropout > 0,
        # Checkpointing runs a layer with and without gradients, and both must give the same bits.
        "training": module.training and hasattr(module, REPLACED),
        "output_attentions": output_attentions,
        "FP32": query.dtype not in HALVES,
        LARGE_HEADS: size > MAX_HEAD_DIM or value.shape[3] > MAX_HEAD_DIM,
    }
    if not any(refusals.values()):
        return _by_kernels(query, key, value, mask, scaling, softcap, s_aux), None

    if not hasattr(module, REPLACED):
        _warn(next(reason for reason, applies in refusals.items() if applies))
    k, v = (x.dense().to(query.dtype) if isinstance(x, Fp8States) else x for x in (key, value))
    is_sdpa = softcap is None and s_aux is None and position_bias is None and not output_attentions
    if is_sdpa and isinstance(mask, CausalMask) and mask.is_triangle():  # which flash kernels take
        return sdpa_attention_forward(module, query, k, v, None, dropout, scaling, is_causal=True)
    mask = mask.dense() == 0 if isinstance(mask, CausalMask) else mask
    if is_sdpa:
        return sdpa_attention_forward(module, query, k, v, mask, dropout, scaling, is_causal=False)
    scores = query @ _repeat_heads(k, query).mT * (size**-0.5 if scaling is None else scaling)
    weights = _softmax(scores, mask, softcap, s_aux, position_bias).to(v.dtype)
    weights = nn.functional.dropout(weights, dropout)
    return (weights @ _repeat_heads(v, query)).transpose(1, 2).contiguous(), weights


def _by_kernels(
    query: Tensor,
    key: Tensor | Fp8States,
    value: Tensor | Fp8States,
    mask: CausalMask | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    q = query.transpose(1, 2)
    (k, k_scale), (v, v_scale) = _with_scale(key), _with_scale(value)
    if mask is None:
        return cast(Tensor, attention(q, k, v, scale=scale, softcap=softcap, sinks=sinks))
    lengths, length, key_mask, window, *_ = mask
    if length is not None and q.shape[1] > MAX_DECODED and k_scale is None:
        out = attention(
            q,
            k[:, :length],
            v[:, :length],
            causal=True,
            scale=scale,
            softcap=softcap,
            sinks=sinks,
            window=window,
            key_mask=None if key_mask is None else key_mask[:, :length],
        )
        return cast(Tensor, out)
    # An offset changes no softmax over the keys alone, but it changes the sinks' share.
    offset = key.offset if isinstance(key, Fp8States) and sinks is not None else None
    result = decode_attention(
        q,
        k,
        v,
        lengths,
        scale=scale,
        k_scale=k_scale,
        v_scale=v_scale,
        softcap=softcap,
        sinks=sinks if offset is None else None,
        window=window,
        key_mask=key_mask,
        return_lse=offset is not None,
    )
    if offset is None or sinks is None:
        return cast(Tensor, result)
    out, lse = result
    shift = (query.float() * _repeat_heads(offset, query)).sum(3).mT
    share = (lse + shift * softmax_scale(scale, q.shape[3]) - sinks).sigmoid()
    return (out * share[..., None]).to(out.dtype)


def _with_scale(x: Tensor | Fp8States) -> tuple[Tensor, Tensor | None]:
    return (x.data.view(E4M3), x.scale) if isinstance(x, Fp8States) else (x.transpose(1, 2), None)


def _repeat_heads(x: Tensor, query: Tensor) -> Tensor:
    return x.repeat_interleave(query.shape[1] // x.shape[1], 1)


def _softmax(
    scores: Tensor,
    mask: Tensor | None,
    softcap: float | None,
    sinks: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """The probabilities for what `scaled_dot_product_attention` lacks."""
    scores, keys = scores.float(), scores.shape[3]
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        mask, lowest = mask[..., :keys], torch.finfo(scores.dtype).min
        scores = scores.where(mask, lowest) if mask.dtype == torch.bool else scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], 3)
    return scores.softmax(3)[..., :keys]


@constant_when_traced
def _warn(reason: str) -> None:
    _warn_once(reason)


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"cutegemm's attention kernels do not support {reason}, so torch computes such calls.",
        stacklevel=2,
    )


AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, make_mask)
