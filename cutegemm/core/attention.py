"""The problems and arguments of the attention ops, and the host rules that their kernels share.

Tensors are `[B, S, H, D]` and contiguous along D. No problem holds a sequence length, so a growing
cache keeps its kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import gcd
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from cutegemm.core.kernel import Problem
from cutegemm.core.memory_bound import QuantizeArgs, QuantizeProblem
from cutegemm.core.rotary import Rotary, RotaryKind
from cutegemm.core.torch_private import allocator
from cutegemm.formats.numeric import dtype_name, is_aligned, next_power_of_two
from cutegemm.formats.operand import Operand

L2_BYTES = 24 * 2**20  # the part of L2 that keys and values may take
LOWEST = -1e30  # a score that is finite, so that a row with no keys yet gives no NaN
MAX_SPLITS = 128
# An FMA subtracts the rounded maximum from an unrounded scaled score. Above this maximum, the
# difference could overflow exp2. Such a row is scaled by a power of two instead, which is exact,
# and only the blocks that hold its maximum count. Its scores' own rounding errors are larger.
HUGE_SCORE = 2.0**26
LARGEST_8_BIT = {"int8": 127.0, "float8_e4m3fn": 240.0}  # both kinds of E4M3 hold 240
FP8_P_POWER = 7  # in FP8, the largest probability of a block is 2 to this power

Factor: TypeAlias = Tensor | float | None  # a scale or a shift, which broadcasts over D


class SoftmaxOptions(NamedTuple):
    """What both attention ops may add to a plain softmax."""

    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [H]
    key_mask: Tensor | None = None  # [B, keys], which is false for padding
    lse: Tensor | None = None  # receives the log of each denominator: [B, S, H] in FP32

    def names(self) -> str:
        """The options in use, as a problem holds them."""
        return ", ".join(name for name, value in self._asdict().items() if value is not None)

    @property
    def sinks_dtype(self) -> str | None:
        return None if self.sinks is None else dtype_name(self.sinks.dtype)


PLAIN_SOFTMAX = SoftmaxOptions()


@dataclass(frozen=True)
class AttentionProblem(Problem):
    op = "attention"

    dtype: str
    head_dim: int
    qk: str | None = None
    packed: bool = False
    positive_scale: bool = True
    aligned: bool = True  # TMA can read q, k and v
    options: str = ""
    v_dim: int = 0  # V's head size, if that is not `head_dim`
    sinks_dtype: str | None = None
    pv: str | None = None
    group: int = 1  # 1, 2 or 4: each run of this many query heads has one KV head

    @property
    def restores_mean(self) -> bool:
        """Whether the softmax would notice that `qk` removes the keys' mean."""
        return bool(self.qk) and any(x in self.options for x in ("softcap", "sinks", "lse"))


class AttentionArgs(NamedTuple):
    """Packed sequences have B = 1, and the rows that belong to none get the result of no keys."""

    out: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    causal: bool = False
    qk: str | None = None
    fp16_acc: bool = False  # P @ V may accumulate in FP16
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    softmax: SoftmaxOptions = PLAIN_SOFTMAX
    pv: str | None = None

    def problem(self) -> AttentionProblem:
        return AttentionProblem(
            dtype_name(self.q.dtype),
            self.q.shape[3],
            self.qk,
            self.cu_seqlens_q is not None,
            self.scale > 0,
            all(map(tma_strides, (self.q, self.k, self.v))),
            self.softmax.names(),
            _v_dim(self.k, self.v),
            self.softmax.sinks_dtype,
            self.pv,
            gcd(self.q.shape[2] // self.k.shape[2], 4),
        )


class PreparedInputs(NamedTuple):
    """What an attention kernel reads. Each sequence starts a new block of keys."""

    k: Tensor  # contiguous, if it is quantised
    v: Tensor  # [B * blocks, H, padded D, keys in a block], if it is quantised
    k_scales: Tensor | None = None  # [B, H, blocks]
    k_means: Tensor | None = None  # [sequences, H, padded D]
    v_scales: Tensor | None = None  # likewise
    q_starts: Tensor | None = None  # these never fall, and stay inside their tensors
    k_starts: Tensor | None = None


InputPreparer: TypeAlias = Callable[[AttentionArgs], PreparedInputs]


class KvCache(NamedTuple):
    """The keys or the values of a cache, which stand for `data * scale + shift`."""

    data: Tensor  # [B, S, H, D], or [pages, page size, H, D]
    scale: Factor = None
    shift: Factor = None

    def capacity(self, block_table: Tensor | None) -> int:
        """The most positions that one sequence can have."""
        return self.data.shape[1] * (1 if block_table is None else block_table.shape[1])

    def is_per_token(self, factor: Factor) -> bool:
        return isinstance(factor, Tensor) and factor.shape == (*self.data.shape[:3], 1)

    def expand(self, factor: Factor) -> Factor:
        if not isinstance(factor, Tensor):
            return factor
        return (factor if factor.dim() == 4 else factor.view(())).expand(*self.data.shape[:3], 1)

    def expanded(self) -> tuple[Tensor, Factor, Factor]:
        """The three fields, with an entry for every token and head in each tensor."""
        return self.data, self.expand(self.scale), self.expand(self.shift)

    @property
    def repeats_heads(self) -> bool:
        """Whether it was expanded from one head."""
        return all(x.stride(2) == 0 for x in self.expanded() if isinstance(x, Tensor))

    def first_head(self) -> "KvCache":
        return KvCache._make(x[:, :, :1] if isinstance(x, Tensor) else x for x in self.expanded())


@dataclass(frozen=True)
class DecodeProblem(Problem):
    op = "decode_attention"

    dtype: str
    cache_dtype: str
    head_dim: int
    batch: int
    kv_heads: int
    queries: int  # for each KV head, over all positions
    page_size: int = 0  # 0 for a contiguous cache
    fp32_scales_only: bool = True  # the cache has no shift, and no scale of another dtype
    aligned: bool = True  # every row of q and of the cache starts on 16 bytes
    options: str = ""
    v_dim: int = 0  # as in `AttentionProblem`
    sinks_dtype: str | None = None
    appends: bool = False  # the keys and values of the queries' positions are written first
    rotary: RotaryKind | None = None  # of the queries and those keys
    quantizer: QuantizeProblem | None = None  # of the result, with each position's heads as one row
    has_whole_groups: bool = False  # none of its groups has the results of two KV heads

    def bare(self) -> "DecodeProblem":
        return replace(self.unquantized(), appends=False, rotary=None)

    def unquantized(self) -> "DecodeProblem":
        return replace(self, quantizer=None, has_whole_groups=False)


class NewTokens(NamedTuple):
    """The keys and values at the positions of the queries."""

    k: Tensor
    v: Tensor
    rotary: Rotary | None = None


class DecodeArgs(NamedTuple):
    out: Tensor
    q: Tensor
    k: KvCache
    v: KvCache
    lengths: Tensor
    block_table: Tensor | None
    scale: float
    softmax: SoftmaxOptions = PLAIN_SOFTMAX
    new: NewTokens | None = None
    quantized: Operand | None = None  # [B, S, H * D]. It receives `out`, quantised

    def quantizing(self) -> QuantizeArgs:
        assert self.quantized is not None
        return QuantizeArgs(self.quantized, self.out.flatten(2))

    def appending(self) -> "AppendKvArgs":
        assert self.new is not None
        return AppendKvArgs(self.new.k, self.new.v, self.k, self.v, self.lengths, self.block_table)

    def problem(self) -> DecodeProblem:
        q, k, v, new = self.q, self.k, self.v, self.new
        rotary, aligned = new.rotary if new else None, all(map(tma_strides, (q, k.data, v.data)))
        if new:
            aligned &= self.appending().problem().aligned
        if new and rotary:
            aligned &= RotateArgs(q, new.k, q, new.k, rotary).problem().aligned
        (batch, positions, heads, head_dim), (_, page_size, kv_heads, _) = q.shape, k.data.shape
        quantizer = self.quantizing().problem() if self.quantized else None
        group = quantizer.group if quantizer else 0
        return DecodeProblem(
            dtype_name(q.dtype),
            dtype_name(k.data.dtype),
            head_dim,
            batch,
            kv_heads,
            positions * heads // kv_heads,
            0 if self.block_table is None else page_size,
            _has_fp32_scales_only(k, v),
            aligned,
            self.softmax.names(),
            _v_dim(k.data, v.data),
            self.softmax.sinks_dtype,
            new is not None,
            rotary.kind() if rotary else None,
            quantizer,
            group > 0 and heads // kv_heads * v.data.shape[3] % group == 0,
        )

    def plan_splits(self, most: int) -> tuple[int, Callable[[], Tensor | None]]:
        """How many ways to split the keys, and what allocates each split's output and log-sum-exp.

        The lengths are on the device, so the number of splits cannot depend on them.
        """
        if most <= 1:
            return 1, lambda: None
        out, splits = self.out, min(most, MAX_SPLITS)
        shape = out.shape[:3].numel(), splits, padded_head_dim(out.shape[3]) + 4
        return splits, allocator(shape, torch.float32, out.device)


@dataclass(frozen=True)
class AppendKvProblem(Problem):
    op = "append_kv"

    dtype: str
    cache_dtype: str
    fp32_scales_only: bool = True
    aligned: bool = True  # every row starts on 16 bytes, and has a multiple of 8 values


class AppendKvArgs(NamedTuple):
    new_k: Tensor
    new_v: Tensor
    k: KvCache
    v: KvCache
    lengths: Tensor
    block_table: Tensor | None

    @property
    def out(self) -> Tensor:
        return self.k.data

    def problem(self) -> AppendKvProblem:
        new_k, new_v, k, v, _, _ = self
        aligned = all(
            x.shape[3] % 8 == 0 and tma_strides(x) for x in (new_k, new_v, k.data, v.data)
        )
        return AppendKvProblem(
            dtype_name(new_k.dtype), dtype_name(k.data.dtype), _has_fp32_scales_only(k, v), aligned
        )


@dataclass(frozen=True)
class RotateProblem(Problem):
    op = "rotate"

    dtype: str
    rotary: RotaryKind
    aligned: bool = True  # every row starts on 16 bytes, and has a multiple of 16 values


class RotateArgs(NamedTuple):
    out: Tensor  # the rotated queries. Both results are contiguous, as are the rotary's tensors
    out_k: Tensor
    q: Tensor
    k: Tensor
    rotary: Rotary

    def problem(self) -> RotateProblem:
        _, _, q, k, rotary = self
        aligned = q.shape[3] % 16 == 0 and rotary.is_aligned() and all(map(tma_strides, (q, k)))
        return RotateProblem(dtype_name(q.dtype), rotary.kind(), aligned)


def _v_dim(k: Tensor, v: Tensor) -> int:
    return 0 if k.shape[3] == v.shape[3] else v.shape[3]


def _has_fp32_scales_only(k: KvCache, v: KvCache) -> bool:
    scales = [x for x in (k.scale, v.scale) if isinstance(x, Tensor)]
    return k.shift is v.shift is None and all(x.dtype == torch.float32 for x in scales)


def quantized_keys_like(k: Tensor) -> Tensor:
    """A meta tensor with the layout of the keys that `qk` quantises."""
    return torch.empty(k.shape, dtype=torch.int8, device="meta")


def padded_head_dim(head_dim: int) -> int:
    return max(next_power_of_two(head_dim), 32)


def heads_in_l2(q: Tensor, k: Tensor, sequences: int = 1) -> int:
    """How many query heads, counted over the batch, have their keys and values in L2 at once."""
    (batch, _, heads, head_dim), (_, keys, kv_heads, _) = q.shape, k.shape
    fit = max(L2_BYTES * sequences // (4 * keys * head_dim), 1)
    return min(fit * (heads // kv_heads), batch * heads)


def fills_gpu(ctas: int, capacity: int) -> bool:
    """Whether these CTAs, each split the same number of ways, leave under a tenth of it idle."""
    return ctas > capacity or capacity % ctas < 0.1 * capacity


def tma_strides(x: Tensor) -> list[int]:
    """The first three strides, or an empty list if TMA cannot read the tensor."""
    strides = [
        stride if size > 1 else 16 for size, stride in zip(x.shape[:3], x.stride(), strict=False)
    ]
    return (
        strides
        if is_aligned(x, 16) and all(n and n * x.itemsize % 16 == 0 for n in strides)
        else []
    )
