"""What the sequence kernels compute, in float64. CPU tensors run this."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cutegemm.reference.gemm import ACTIVATIONS


def causal_conv1d(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    width, length = weight.shape[1], x.shape[2]
    padded = pad(x.double(), (width - 1, 0))
    total = torch.zeros_like(x, dtype=torch.float64)  # which lies the way `x` does
    for j in range(width):
        total = total + weight[:, j, None].double() * padded[..., j : j + length]
    if bias is not None:
        total = total + bias[:, None]
    result: Tensor = ACTIVATIONS[activation](total)
    return result.to(x.dtype)


def gated_delta_chunk_output(
    q: Tensor, k: Tensor, v: Tensor, h: Tensor, g: Tensor, scale: float, chunk: int
) -> Tensor:
    out = torch.empty_like(v, memory_format=torch.contiguous_format)
    for number, start in enumerate(range(0, q.shape[1], chunk)):
        # As [B, H, time, ...].
        parts = (x[:, start : start + chunk].double().transpose(1, 2) for x in (q, k, v, g))
        queries, keys, values, gate = parts
        causal = torch.ones(gate.shape[-1], gate.shape[-1], device=q.device).tril() > 0
        decay = (gate[..., None] - gate[..., None, :]).where(causal, -torch.inf).exp()
        carried = gate.exp()[..., None] * (queries @ h[:, number].double())
        total = carried + (queries @ keys.mT * decay) @ values
        out[:, start : start + chunk] = scale * total.transpose(1, 2)
    return out
