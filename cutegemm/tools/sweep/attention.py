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
from cutegemm.ops.attention import attention
from cutegemm.ops.decode import append_kv, decode_attention
from cutegemm.tools import timing
from cutegemm.tools.timing import Timing, Work, contest, random, require_close

CAPACITY, GROUP, PAGES = 32768, 5, (16, 64)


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
    for qk, length in product((None, "int8", "fp8"), (4096, 8192, 16384)):
        inputs = [random(2, length, heads, 128) for heads in (32, 8, 8)]
        ours = cast(Callable[..., Tensor], partial(attention, causal=True, qk=qk))
        require_close(ours(*inputs), cudnn(*inputs), 0.06 if qk else 0.01)
        yield contest(f"{qk or 'bf16'}, S={length}", ours, peers, inputs)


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
            cast(Callable[..., Tensor], decode_attention), self.q, parts[0], parts[1],
            self.lengths, k_scale=k_scale, v_scale=v_scale, block_table=block_table,
        )  # fmt: skip
