"""A layer of experts, and its reference."""

import torch
from exact import DEVICE, explain

from cutegemm import Quantized, moe, quantize
from cutegemm.stages import Gate

E, H, INNER = 6, 256, 128


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def layer(format="bf16", tokens=37, k=3, experts=E, hidden=H, inner=INNER, **options):
    """The positional arguments. Some ids are repeated, and some belong to no expert."""
    dtype = torch.float16 if format == "fp16" else torch.bfloat16
    stacks = noise(experts, 2 * inner, hidden) / 16, noise(experts, hidden, inner, seed=1) / 11
    stacks = [
        w.to(dtype) if format.endswith("16") else quantize(w, format, **options) for w in stacks
    ]
    ids = torch.randint(-1, experts + 1, (tokens, k), generator=torch.Generator().manual_seed(0))
    return [
        noise(tokens, hidden, seed=2).to(dtype),
        *stacks,
        ids.to(DEVICE),
        noise(tokens, k, seed=3),
    ]


def by_loop(x, gate_up, down, ids, weights, activation="swiglu", biases=(None, None), rounded=None):
    gate_up, down = (
        w.dequantize(torch.float64) if isinstance(w, Quantized) else w.double()
        for w in (gate_up, down)
    )

    def product(row, stack, bias, e):
        row = quantize(row[None].float(), rounded).dequantize()[0] if rounded else row
        return stack[e] @ row.double() + (0 if bias is None else bias[e])

    rows = [0 * row.double().nan_to_num() for row in x]
    for t, j in ((ids >= 0) & (ids < len(down))).nonzero().tolist():
        hidden = Gate(activation).reference(product(x[t], gate_up, biases[0], ids[t, j]))
        rows[t] = rows[t] + weights[t, j] * product(hidden, down, biases[1], ids[t, j])
    return torch.stack(rows)


def kernels(*inputs, **options):
    plan = explain(moe, *inputs, **options)
    return [x.kernel for x in (*plan.preceded_by, plan, *plan.followed_by)]
