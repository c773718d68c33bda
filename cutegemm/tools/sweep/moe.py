"""`moe` on real models' layers with random routing, against the same from `torch._grouped_mm`."""

from collections.abc import Iterator
from functools import partial
from statistics import median

import torch
from torch import Tensor
from torch.nn.functional import silu

from cutegemm.core import torch_private
from cutegemm.ops.moe.moe import moe
from cutegemm.ops.quantize import quantize
from cutegemm.tools.cases import ExpertLayer
from cutegemm.tools.timing import Timing, race, random, ratio, require_close, size_in_bytes

LAYERS = {
    "Qwen3-30B-A3B": ExpertLayer(128, 8, 2048, 768),
    "Mixtral-8x7B": ExpertLayer(8, 2, 4096, 14336),
    "DeepSeek-V3": ExpertLayer(256, 8, 7168, 2048),
    "gpt-oss-20b": ExpertLayer(32, 4, 2880, 2880),
}
TOKENS = 1, 64, 4096
TOLERANCES = {"bf16": 0.01, "fp8_block": 0.09, "mxfp4": 0.25}  # beside the BF16 layer


def by_torch(gate_up: Tensor, down: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    keys, order = ids.flatten().sort()
    each = torch.arange(len(down), device=x.device)
    offsets = torch.searchsorted(keys, each, right=True, out_int32=True)
    gate, up = torch_private.grouped_mm(x[order // ids.shape[1]], gate_up.mT, offsets).chunk(2, -1)
    results = torch_private.grouped_mm(silu(gate) * up, down.mT, offsets)
    by_token = torch.empty_like(results).index_copy_(0, order, results).view(*ids.shape, -1)
    return (by_token * weights.to(x.dtype)[..., None]).sum(1)


def layers() -> Iterator[Timing]:
    """Each set of inputs has its own routing, so few tokens do not find their experts in L2."""
    for name, (experts, top_k, hidden, inner) in LAYERS.items():
        plain = [
            random(experts, n, k).mul_(k**-0.5) for n, k in ((2 * inner, hidden), (hidden, inner))
        ]
        for format, tolerance in TOLERANCES.items():
            stacks = [w if format == "bf16" else quantize(w, format) for w in plain]
            for tokens in TOKENS:
                sets = []
                for _ in range(16 if tokens < 4096 else 2):
                    weights, ids = random(tokens, experts).float().softmax(-1).topk(top_k)
                    sets.append((random(tokens, hidden), ids, weights))
                own = [partial(moe, x, stacks[0], stacks[1], *routing) for x, *routing in sets]
                peer = [partial(by_torch, plain[0], plain[1], *each) for each in sets]
                require_close(own[0](), peer[0](), tolerance)
                ours, theirs = race([own, peer])
                time, used = median(ours), len(sets[0][1].unique()) / experts
                tflops = 6 * tokens * top_k * hidden * inner / time / 1e6
                terabytes = used * sum(map(size_in_bytes, stacks)) / time / 1e6
                case = (
                    f"{name}, {format}, {tokens} tokens: {tflops:.0f} TFLOPS, {terabytes:.2f} TB/s"
                )
                yield Timing(case, time, {"torch's BF16": ratio(theirs, ours)})
