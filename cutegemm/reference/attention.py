"""Attention and its cache, in float64."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from cutegemm.core.attention import KvCache
from cutegemm.formats.numeric import E4M3, FP8, as_bytes, encode, largest

NARROW = {"int8": (torch.int8, 127), "fp8": (E4M3, 240)}
KEY_BLOCK = 128  # keys that share a scale; a GPU's own tile decides there


def attention(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, starts: tuple[Any, Any], causal: bool,
    scale: float, qk: str | None, half_sums: bool,
) -> None:  # fmt: skip
    """`half_sums` only allows them, so it changes nothing here."""
    if starts[0] is None:
        spans = [(batch, slice(None), slice(None)) for batch in range(len(q))]
    else:
        pairs = zip(*(pairwise(x.tolist()) for x in starts), strict=True)
        spans = [(0, slice(*rows), slice(*keys)) for rows, keys in pairs]
    for batch, rows, keys in spans:
        query, key = q[batch, rows].double(), k[batch, keys].double()
        if qk and len(key):
            query = _rounded(query, qk, (2,))
            blocks = (key - key.mean(0)).split(KEY_BLOCK)
            key = torch.cat([_rounded(block, qk, (0, 2)) for block in blocks])
        out[batch, rows] = _attend(query, key, v[batch, keys].double(), causal, scale)


def decode_attention(
    out: Tensor,
    q: Tensor,
    k: KvCache,
    v: KvCache,
    lengths: Tensor,
    table: Tensor | None,
    scale: float,
) -> None:
    for batch, length in enumerate(lengths.tolist()):
        slots = _slots(k, table, batch, 0, length)
        out[batch] = _attend(q[batch].double(), _read(k, slots), _read(v, slots), True, scale)


def append(
    new_k: Tensor, new_v: Tensor, k: KvCache, v: KvCache, lengths: Tensor, table: Tensor | None
) -> None:
    for batch, length in enumerate(lengths.tolist()):
        first = length - new_k.shape[1]
        slots = _slots(k, table, batch, max(first, 0), length)
        for new, cache in ((new_k, k), (new_v, v)):
            _write(cache, slots, new[batch, max(-first, 0) :][: len(slots[0])])


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    """One sequence, as `[S, H, D]`."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = scale * torch.einsum("qhd,khd->hqk", q, k)
    seen = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device)
    seen = seen.tril(len(k) - len(q)) if causal else seen
    weights = scores.where(seen, -torch.inf).softmax(2).where(seen, 0)
    return torch.einsum("hqk,khd->qhd", weights, v)


def _rounded(x: Tensor, qk: str, dims: tuple[int, ...]) -> Tensor:
    dtype, most = NARROW[qk]
    scale = x.abs().amax(dims, keepdim=True).clamp(min=1e-10) / most
    return encode((x / scale).float(), dtype).double() * scale


def _slots(cache: KvCache, table: Tensor | None, batch: int, first: int, end: int) -> Any:
    page = cache.data.shape[1]
    end = min(end, page * (1 if table is None else table.shape[1]))
    keys = torch.arange(first, max(end, first), device=cache.data.device)
    pages = torch.full_like(keys, batch) if table is None else table[batch, keys // page].long()
    return pages, keys % max(page, 1)


def _factor(cache: KvCache, factor: Any, slots: Any, usual: float) -> Tensor:
    if isinstance(factor, Tensor):
        return cache.spread(factor)[slots].float()
    return torch.tensor(usual if factor is None else factor, device=cache.data.device).float()


def _read(cache: KvCache, slots: Any) -> Tensor:
    values = as_bytes(cache.data)[slots].view(cache.data.dtype).double()
    return values * _factor(cache, cache.scale, slots, 1) + _factor(cache, cache.shift, slots, 0)


def _write(cache: KvCache, slots: Any, values: Tensor) -> None:
    dtype = cache.data.dtype
    if dtype in FP8:
        values = values.float()
        if cache.is_per_token(cache.shift):
            middle = 0.5 * values.amax(2, keepdim=True) + 0.5 * values.amin(2, keepdim=True)
            cache.shift[slots] = middle.to(cache.shift.dtype)
        values = values - _factor(cache, cache.shift, slots, 0)
        if cache.is_per_token(cache.scale):
            amax = values.abs().amax(2, keepdim=True).clamp(min=1e-10)
            cache.scale[slots] = (amax.double() / largest(dtype)).float()
        values = values / _factor(cache, cache.scale, slots, 1)
    as_bytes(cache.data)[slots] = as_bytes(encode(values, dtype))
