"""Attention and its cache, in float64."""

from itertools import pairwise
from typing import TypeAlias, cast

import torch
from torch import Tensor

from cutegemm.core.attention import (
    FP8_P_POWER,
    LARGEST_8_BIT,
    AppendKvArgs,
    AppendKvProblem,
    AttentionArgs,
    AttentionProblem,
    DecodeArgs,
    DecodeProblem,
    Factor,
    KvCache,
    RotateArgs,
    RotateProblem,
    SoftmaxOptions,
)
from cutegemm.core.rotary import Rotary
from cutegemm.formats.numeric import E4M3, FP8, as_bytes, dtype_name, encode, largest
from cutegemm.reference.memory_bound import quantize
from cutegemm.stages import RmsNorm

DTYPES_8_BIT = {"int8": torch.int8, "fp8": E4M3}
KEY_BLOCK = 128  # the keys that share a scale; on a GPU, the kernel's tile decides this

Slots: TypeAlias = tuple[Tensor, Tensor]  # the pages, and the rows in them


def attention(problem: AttentionProblem, args: AttentionArgs) -> None:
    """`fp16_acc` only permits FP16 accumulators, so it changes nothing here."""
    if args.cu_seqlens_q is None or args.cu_seqlens_k is None:
        spans = [(batch, slice(None), slice(None)) for batch in range(len(args.q))]
    else:
        args.out.zero_()
        if args.softmax.lse is not None:
            args.softmax.lse[:] = -torch.inf if args.softmax.sinks is None else args.softmax.sinks
        given = args.cu_seqlens_q, args.cu_seqlens_k
        starts = (x.clamp(min=0).cummax(0).values.tolist() for x in given)
        pairs = zip(*map(pairwise, starts), strict=True)
        spans = [(0, slice(*rows), slice(*keys)) for rows, keys in pairs]
    key_mask, lse = args.softmax.key_mask, args.softmax.lse
    for batch, rows, keys in spans:
        q = args.q[batch, rows].double()
        k = args.k[batch, keys].double()
        v = args.v[batch, keys].double()
        is_key = k.new_ones(len(k), dtype=torch.bool) if key_mask is None else key_mask[batch, keys]
        offsets = q.new_zeros(q.shape[:2])
        if args.qk and len(k):
            offsets = (q * k.mean(0).repeat_interleave(q.shape[1] // k.shape[1], 0)).sum(2)
            q = _rounded(q, args.qk, (2,))
            blocks = (k - k.mean(0)).split(KEY_BLOCK)
            k = torch.cat([_rounded(block, args.qk, (0, 2)) for block in blocks])
        scores = args.scale * (_products(q, k) + offsets[..., None])
        args.out[batch, rows], logs = _attend(scores, v, is_key, args.causal, args.softmax, args.pv)
        if lse is not None:
            lse[batch, rows] = logs


def decode_attention(problem: DecodeProblem, args: DecodeArgs) -> None:
    key_mask, lse = args.softmax.key_mask, args.softmax.lse
    if (new := args.new) and new.rotary:
        q, k = rotated(args.q, new.k, new.rotary)
        args = args._replace(q=q, new=new._replace(k=k))
    if new:
        append_kv(args.appending().problem(), args.appending())
    for batch, length in enumerate(args.lengths.tolist()):
        pages, rows = _slots(args.k, args.block_table, batch, 0, length)
        is_key = _exist(pages, args.k)
        slots = pages.where(is_key, 0), rows
        if key_mask is not None:
            is_key &= key_mask[batch, : len(pages)]
        scores = args.scale * _products(args.q[batch].double(), _read(args.k, slots))
        args.out[batch], logs = _attend(scores, _read(args.v, slots), is_key, True, args.softmax)
        if lse is not None:
            lse[batch] = logs
    if args.quantized:
        quantize(args.quantizing().problem(), args.quantizing())


def append_kv(problem: AppendKvProblem, args: AppendKvArgs) -> None:
    for batch, length in enumerate(args.lengths.tolist()):
        first = length - args.new_k.shape[1]
        pages, rows = _slots(args.k, args.block_table, batch, max(first, 0), length)
        kept = _exist(pages, args.k)
        for new, cache in ((args.new_k, args.k), (args.new_v, args.v)):
            _write(
                cache, (pages[kept], rows[kept]), new[batch, max(-first, 0) :][: len(kept)][kept]
            )


def rotate(problem: RotateProblem, args: RotateArgs) -> None:
    for out, values in zip(args[:2], rotated(args.q, args.k, args.rotary), strict=True):
        out.copy_(values)


def rotated(q: Tensor, k: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor]:
    """The rotary embedding in FP32, in operations that autograd can differentiate."""
    repeats = q.shape[3] // rotary.cos.shape[2]
    cos, sin = (x.float().repeat(1, 1, repeats)[:, :, None] for x in (rotary.cos, rotary.sin))

    def turn(x: Tensor, gain: Tensor | None) -> Tensor:
        y = x.float() if gain is None else RmsNorm(gain, rotary.eps, rotary.offset).reference(x)
        first, second = y.chunk(2, 3)
        return (y * cos + torch.cat([-second, first], 3) * sin).to(x.dtype)

    return turn(q, rotary.q_gain), turn(k, rotary.k_gain)


def _products(q: Tensor, k: Tensor) -> Tensor:
    """`[queries, H, keys]`, from one sequence as `[S, H, D]`."""
    return torch.einsum("qhd,khd->qhk", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1))


def _attend(
    scores: Tensor,
    v: Tensor,
    is_key: Tensor,
    causal: bool,
    options: SoftmaxOptions,
    pv: str | None = None,
) -> tuple[Tensor, Tensor]:
    """One sequence's output, and the log of each denominator."""
    queries, heads, keys = scores.shape
    seen = is_key.expand(queries, keys)
    if causal:
        seen = seen.tril(keys - queries)
    if options.window:
        seen = seen.triu(keys - queries - options.window + 1)
    if options.softcap:
        scores = options.softcap * (scores / options.softcap).tanh()
    scores = scores.where(seen[:, None], -torch.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.double()[:, None].expand(queries, heads, 1)], 2)
    weights = scores.softmax(2)[..., :keys].where(seen[:, None], 0)
    if pv and keys:
        blocks = [_rounded(x, pv, (2,), 2.0**FP8_P_POWER) for x in weights.split(KEY_BLOCK, 2)]
        weights, v = torch.cat(blocks, 2), _rounded(v, pv, (0,))
    v = v.where(seen.any(0)[:, None, None], 0).repeat_interleave(heads // v.shape[1], 1)
    return torch.einsum("qhk,khd->qhd", weights, v), scores.logsumexp(2)


def _rounded(x: Tensor, format: str, dims: tuple[int, ...], most: float | None = None) -> Tensor:
    dtype = DTYPES_8_BIT[format]
    scale = x.abs().amax(dims, keepdim=True).clamp(min=1e-30)
    scale /= most or LARGEST_8_BIT[dtype_name(dtype)]
    return encode((x / scale).float(), dtype).double() * scale


def _slots(cache: KvCache, table: Tensor | None, batch: int, first: int, end: int) -> Slots:
    page = cache.data.shape[1]
    end = min(end, page * (1 if table is None else table.shape[1]))
    keys = torch.arange(first, max(end, first), device=cache.data.device)
    pages = torch.full_like(keys, batch) if table is None else table[batch, keys // page].long()
    return pages, keys % max(page, 1)


def _exist(pages: Tensor, cache: KvCache) -> Tensor:
    return (pages >= 0) & (pages < len(cache.data))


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
