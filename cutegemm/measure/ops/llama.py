"""One block of Llama-3-8B, with QKV and gate/up fused, against the same block in BF16 torch."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from cutegemm.measure import timing
from cutegemm.measure.ops.common import Timing, random, require_close
from cutegemm.nn.models import quantize_model

HIDDEN, INNER, HEADS, KV_HEADS, SIZE, CONTEXT = 4096, 14336, 32, 8, 128, 2048
COPIES = 2  # of the weights, so that even 4-bit ones never stay in L2


class Block(torch.nn.Module):
    """All that is not a linear layer is eager torch. Rotary embeddings are left out."""

    def __init__(self) -> None:
        super().__init__()
        linear = partial(torch.nn.Linear, bias=False, device="cuda", dtype=torch.bfloat16)
        self.qkv, self.out = linear(HIDDEN, (HEADS + 2 * KV_HEADS) * SIZE), linear(HIDDEN, HIDDEN)
        self.gate_up, self.down = linear(HIDDEN, 2 * INNER), linear(INNER, HIDDEN)

    def layers(self, x: Tensor, inner: Tensor, cache: Tensor) -> Tensor:
        self.qkv(x), self.out(x), self.gate_up(x)
        return self.down(inner)

    def forward(self, x: Tensor, inner: Tensor, cache: Tensor) -> Tensor:
        """One token attends to the cache, and more to each other."""
        heads = self.qkv(rms_norm(x, [HIDDEN])).view(1, len(x), -1, SIZE).transpose(1, 2)
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
        k, v = (k, v) if len(x) > 1 else cache
        mixed = scaled_dot_product_attention(q, k, v, is_causal=len(x) > 1, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        gate, up = self.gate_up(rms_norm(x, [HIDDEN])).chunk(2, 1)
        return x + self.down(silu(gate) * up)


def block() -> Iterator[Timing]:
    plain = [Block().requires_grad_(False) for _ in range(COPIES)]
    cache = random(2, 1, KV_HEADS, CONTEXT, SIZE)
    for format in ("fp8_block", "nvfp4"):
        ours = [quantize_model(deepcopy(each), format) for each in plain]
        for rows in (1, 4096):
            inputs = random(rows, HIDDEN), random(rows, INNER), cache
            for part, run in (("linear layers", Block.layers), ("whole block", Block.forward)):
                require_close(run(ours[0], *inputs), run(plain[0], *inputs), 0.15)
                mine, theirs = timing.race(
                    [[partial(run, x, *inputs) for x in xs] for xs in (ours, plain)]
                )
                memory = _peak(partial(run, plain[0], *inputs), plain[0])
                memory /= _peak(partial(run, ours[0], *inputs), ours[0])
                ratios = {"BF16 torch": timing.ratio(theirs, mine), "its peak memory": memory}
                yield Timing(f"{format}, {part}, M={rows}", median(mine), ratios)


def _peak(run: Any, model: Block) -> float:
    """The weights' bytes, and the most that a call allocates."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    weights = sum(x.nbytes for x in model.state_dict().values())
    return float(weights + torch.cuda.max_memory_allocated() - before)
