"""Attention and its cache, in float64."""

from itertools import pairwise
from typing import TypeAlias, cast

import torch
from torch import Tensor

from cutegemm.core.attention import (
    AppendKvArgs,
    AppendKvProblem,
    AttentionArgs,
    AttentionProblem,
    DecodeArgs,
    DecodeProblem,
    Factor,
    KvCache,
)
from cutegemm.formats.numeric import E4M3, FP8, as_bytes, encode, largest

QK_FORMATS = {"int8": (torch.int8, 127), "fp8": (E4M3, 240)}
KEY_BLOCK = 128  # the keys that share a scale; on a GPU, the kernel's tile decides this

Slots: TypeAlias = tuple[Tensor, Tensor]  # the pages, and the rows in them


def attention(problem: AttentionProblem, args: AttentionArgs) -> None:
    """`fp16_acc` only permits FP16 accumulators, so it changes nothing here."""
    if args.cu_seqlens_q is None or args.cu_seqlens_k is None:
        spans = [(batch, slice(None), slice(None)) for batch in range(len(args.q))]
    else:
        pairs = zip(
            *(pairwise(x.tolist()) for x in (args.cu_seqlens_q, args.cu_seqlens_k)), strict=True
        )
        spans = [(0, slice(*rows), slice(*keys)) for rows, keys in pairs]
    for batch, rows, keys in spans:
        q = args.q[batch, rows].double()
        k = args.k[batch, keys].double()
        v = args.v[batch, keys].double()
        if args.qk and len(k):
            q = _rounded(q, args.qk, (2,))
            blocks = (k - k.mean(0)).split(KEY_BLOCK)
            k = torch.cat([_rounded(block, args.qk, (0, 2)) for block in blocks])
        args.out[batch, rows] = _attend(q, k, v, args.causal, args.scale)


def decode_attention(problem: DecodeProblem, args: DecodeArgs) -> None:
    for batch, length in enumerate(args.lengths.tolist()):
        slots = _slots(args.k, args.block_table, batch, 0, length)
        k, v = _read(args.k, slots), _read(args.v, slots)
        args.out[batch] = _attend(args.q[batch].double(), k, v, True, args.scale)


def append_kv(problem: AppendKvProblem, args: AppendKvArgs) -> None:
    for batch, length in enumerate(args.lengths.tolist()):
        first = length - args.new_k.shape[1]
        slots = _slots(args.k, args.block_table, batch, max(first, 0), length)
        for new, cache in ((args.new_k, args.k), (args.new_v, args.v)):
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
    dtype, most = QK_FORMATS[qk]
    scale = x.abs().amax(dims, keepdim=True).clamp(min=1e-10) / most
    return encode((x / scale).float(), dtype).double() * scale


def _slots(cache: KvCache, table: Tensor | None, batch: int, first: int, end: int) -> Slots:
    page = cache.data.shape[1]
    end = min(end, page * (1 if table is None else table.shape[1]))
    keys = torch.arange(first, max(end, first), device=cache.data.device)
    pages = torch.full_like(keys, batch) if table is None else table[batch, keys // page].long()
    return pages, keys % max(page, 1)


def _factor(cache: KvCache, factor: Factor, slots: Slots, default: float) -> Tensor:
    if isinstance(factor, Tensor):
        return cast(Tensor, cache.expand(factor))[slots].float()
    return torch.tensor(default if factor is None else factor, device=cache.data.device).float()


def _read(cache: KvCache, slots: Slots) -> Tensor:
    values = as_bytes(cache.data)[slots].view(cache.data.dtype).double()
    return values * _factor(cache, cache.scale, slots, 1) + _factor(cache, cache.shift, slots, 0)


def _write(cache: KvCache, slots: Slots, values: Tensor) -> None:
    dtype = cache.data.dtype
    if dtype in FP8:
        values = values.float()
        if isinstance(cache.shift, Tensor) and cache.is_per_token(cache.shift):
            middle = 0.5 * values.amax(2, keepdim=True) + 0.5 * values.amin(2, keepdim=True)
            cache.shift[slots] = middle.to(cache.shift.dtype)
        values = values - _factor(cache, cache.shift, slots, 0)
        if isinstance(cache.scale, Tensor) and cache.is_per_token(cache.scale):
            amax = values.abs().amax(2, keepdim=True).clamp(min=1e-10)
            cache.scale[slots] = (amax.double() / largest(dtype)).float()
        values = values / _factor(cache, cache.scale, slots, 1)
    as_bytes(cache.data)[slots] = as_bytes(encode(values, dtype))
