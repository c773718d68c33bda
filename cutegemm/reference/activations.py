"""The activations, in plain PyTorch. A gate is the first half of the columns, and "up" the rest."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from cutegemm.core.gemm import OAI_ALPHA, OAI_LIMIT

gelu_tanh = partial(gelu, approximate="tanh")


def _swiglu_oai(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=OAI_LIMIT)
    return gate * torch.sigmoid(OAI_ALPHA * gate) * (up.clamp(-OAI_LIMIT, OAI_LIMIT) + 1)


GATE_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "swiglu": lambda gate, up: silu(gate) * up,
    "geglu": lambda gate, up: gelu_tanh(gate) * up,
    "swiglu_oai": _swiglu_oai,
}


def _on_halves(name: str, x: Tensor) -> Tensor:
    return GATE_FUNCTIONS[name](x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :])


ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "silu": silu,
    **{name: partial(_on_halves, name) for name in GATE_FUNCTIONS},
}


def finish(
    x: Tensor, activation: str | None, residual: Tensor | None, interleaved: bool = False
) -> Tensor:
    """The epilogue's steps after the bias."""
    x = ACTIVATIONS[activation](torch.cat([x[..., ::2], x[..., 1::2]], -1) if interleaved else x)
    return x if residual is None else x + residual
