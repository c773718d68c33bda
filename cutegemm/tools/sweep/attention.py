"""Causal prefill and decode, against cuDNN's BF16."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from statistics import median
from typing import cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from cutegemm.formats.numeric import E4M3, ceil_div
from cutegemm.ops.attention.decode import append_kv, decode_attention
from cutegemm.ops.attention.prefill import attention
from cutegemm.tools import timing
from cutegemm.tools.timing import Timing, Work, contest, random, require_close

CAPACITY, GROUP, PAGES = 32768, 5, (16, 64)
HEADS, OTHER_BATCHES = ((GROUP, 1), (32, 8)), ((32, 8192), (128, 8192), (256, 4096))


def by_torch(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(backend):
        out = scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
    return out.transpose(1, 2)


cudnn = partial(by_torch, SDPBackend.CUDNN_ATTENTION)


def prefill() -> Iterator[Timing]:
    peers: dict[str, Work] = {
        "cuDNN": cudnn,
        "FlashAttention-2": partial(by_torch, SDPBackend.FLASH_ATTENTION),
    }
    modes = (None, None), ("int8", None), ("fp8", None), ("int8", "fp8"), ("fp8", "fp8")
    for (qk, pv), length in product(modes, (4096, 8192, 16384)):
        inputs = _heads(2, length, 128)
        ours = cast(Work, partial(attention, causal=True, qk=qk, pv=pv))
        require_close(cast(Tensor, ours(*inputs)), cudnn(*inputs), 0.08 if qk else 0.01)
        yield contest(f"{qk or 'bf16'}{', pv=fp8' * bool(pv)}, S={length}", ours, peers, inputs)
    yield from other_prefills()


def other_prefills() -> Iterator[Timing]:
    """Other head sizes, short sequences, and the options. Each batch has 8192 tokens."""
    causal = cast(Callable[..., Tensor], partial(attention, causal=True))
    for size, length in ((64, 4096), (256, 4096), (128, 1024), (128, 256)):
        inputs = _heads(8192 // length, length, size)
        require_close(causal(*inputs), cudnn(*inputs), 0.01)
        yield contest(f"bf16, D={size}, S={length}", causal, {"cuDNN": cudnn}, inputs)

    starts, inputs = torch.arange(0, 8193, 1024, device="cuda").int(), _heads(8, 1024, 128)

    def packed(*qkv: Tensor) -> Tensor:
        return causal(*(x.flatten(0, 1) for x in qkv), cu_seqlens_q=starts, cu_seqlens_k=starts)

    require_close(packed(*inputs), cudnn(*inputs).flatten(0, 1), 0.01)
    yield contest("bf16, S=1024, cu_seqlens", packed, {"cuDNN": cudnn}, inputs)
    inputs = _heads(1, 8192, 128)
    for name, value in {"window": 1024, "softcap": 30.0, "sinks": random(32)}.items():
        ours = partial(causal, **{name: value})
        require_close(ours(*inputs), ours(*inputs, kernel="triton"), 0.01)
        yield contest(f"bf16, S=8192, {name}", ours, {"ours without it": causal}, inputs)


def _heads(batch: int, length: int, size: int) -> list[Tensor]:
    return [random(batch, length, heads, size) for heads in (32, 8, 8)]


def decode() -> Iterator[Timing]:
    cases = [(16, 1024), (128, 1024), (16, 8190), (32, 8190), (128, 4096), (64, 8190), (48, 12000)]
    cases += [(120, 5000), (96, 6000), (89, 6000), (67, 8000), (32, 16384), (24, 24000)]
    cases += [(16, 32760), (64, 32760), (128, 32760)]
    for batch, length in cases:
        copies = ceil_div(timing.ROTATION_BYTES, batch * length * 256)
        sets = [_Caches(batch, length) for _ in range(copies)]
        for fp8 in (False, True):
            runs = [caches.runs(fp8) for caches in sets]
            for run in runs[0].values():
                require_close(run(), runs[0]["cuDNN"](), 0.06 if fp8 else 0.01)
            ours, *others = timing.race([[each[name] for each in runs] for name in runs[0]])
            ratios = dict(
                zip(list(runs[0])[1:], (timing.ratio(x, ours) for x in others), strict=True)
            )
            case = f"{'fp8' if fp8 else 'bf16'}, B={batch}, S={length}"
            yield Timing(f"{case} ({batch * length * 512 / 1e6:.0f} MB)", median(ours), ratios)
    yield from other_decodes()


def other_decodes() -> Iterator[Timing]:
    """Other head sizes, and a ragged batch beside an even one with as many keys."""
    ours = cast(Callable[..., Tensor], decode_attention)
    for size, (batch, length), (heads, kv_heads) in product((64, 256), OTHER_BATCHES, HEADS):
        batch = ceil_div(batch, kv_heads)
        inputs = [random(batch, 1, heads, size), *random(2, batch, length, kv_heads, size)]
        even = partial(ours, lengths=torch.full((batch,), length, dtype=torch.int32, device="cuda"))
        require_close(even(*inputs), cudnn(*inputs), 0.01)
        case = f"bf16, D={size}, B={batch}, S={length}, {heads}:{kv_heads} heads"
        yield contest(case, even, {"cuDNN": cudnn}, inputs)
    lengths = [torch.tensor(x).int().cuda() for x in ([512] * 63 + [CAPACITY], [1016] * 64)]
    for heads, kv_heads in HEADS:
        q = random(64, 1, heads, 128)
        sets = [random(2, 64, CAPACITY, kv_heads, 128) for _ in range(ceil_div(5, kv_heads))]
        last = cudnn(q[-1:], *sets[0][:, -1:])
        require_close(ours(q, *sets[0], lengths[0])[-1:], last, 0.01)
        ragged, flat = timing.race([[partial(ours, q, *kv, x) for kv in sets] for x in lengths])
        case = f"bf16, 63 of 512 and one of {CAPACITY}, {heads}:{kv_heads} heads"
        yield Timing(case, median(ragged), {"ours on 64 of 1016": timing.ratio(flat, ragged)})


class _Caches:
    """One KV head in BF16 and in FP8, with a scale for each token."""

    def __init__(self, batch: int, length: int) -> None:
        self.q, self.length = random(batch, 1, GROUP, 128), length
        self.lengths = torch.full((batch,), length, dtype=torch.int32, device="cuda")
        self.bf16 = [random(batch, CAPACITY, 1, 128) for _ in range(2)]
        self.fp8 = [torch.empty_like(x, dtype=E4M3) for x in self.bf16]
        self.fp8 += [x.new_empty((batch, CAPACITY, 1, 1), dtype=torch.float32) for x in self.bf16]
        k, v, k_scale, v_scale = self.fp8
        new = [x[:, :length] for x in self.bf16]
        append_kv(new[0], new[1], k, v, self.lengths, k_scale=k_scale, v_scale=v_scale)

    def runs(self, fp8: bool) -> dict[str, Callable[[], Tensor]]:
        """Our own run comes first."""
        parts = self.fp8 if fp8 else self.bf16
        found = {"ours": self._ours(parts)}
        found["cuDNN"] = partial(cudnn, self.q, *(x[:, : self.length] for x in self.bf16))
        if fp8:
            found["our BF16"] = self._ours(self.bf16)
        found["stride 0"] = self._ours([x.expand(-1, -1, GROUP, -1) for x in parts])
        return found | {f"pages of {page}": self._paged(parts, page) for page in PAGES}

    def _paged(self, parts: list[Tensor], page: int) -> Callable[[], Tensor]:
        """The pages in use, in random order."""
        used = page * ceil_div(self.length, page)
        pools = [x[:, :used].reshape(-1, page, *x.shape[2:]) for x in parts]
        order = torch.randperm(len(pools[0]), device="cuda")
        table = self.lengths.new_zeros((len(self.q), CAPACITY // page))
        table[:, : used // page] = order.argsort().view(len(self.q), -1)
        return self._ours(
            [x.view(torch.uint8)[order].view(x.dtype) for x in pools], block_table=table
        )

    def _ours(self, parts: list[Tensor], block_table: Tensor | None = None) -> Callable[[], Tensor]:
        k_scale, v_scale = parts[2:] or (None, None)
        return partial(
            cast(Callable[..., Tensor], decode_attention),
            self.q,
            parts[0],
            parts[1],
            self.lengths,
            k_scale=k_scale,
            v_scale=v_scale,
            block_table=block_table,
        )
