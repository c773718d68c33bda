"""Activations, and gates, which multiply one half of the columns by a function of the other."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from cutegemm.core.checks import check_option
from cutegemm.core.gemm import GATES, OAI_ALPHA, OAI_LIMIT, GemmProblem
from cutegemm.core.records import record

gelu_tanh = partial(gelu, approximate="tanh")


def _swiglu_oai(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=OAI_LIMIT)
    return gate * torch.sigmoid(OAI_ALPHA * gate) * (up.clamp(-OAI_LIMIT, OAI_LIMIT) + 1)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "relu2": lambda x: torch.relu(x).square(),
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "silu": silu,
}
GATE_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "swiglu": lambda gate, up: silu(gate) * up,
    "geglu": lambda gate, up: gelu_tanh(gate) * up,
    "swiglu_oai": _swiglu_oai,
}


@record
class Activation(NamedTuple):
    name: str

    def check(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        check_option("activation", self.name, (None, *ACTIVATIONS, *GATES))
        return shape

    def reference(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.name](x)

    def describe(self, problem: GemmProblem) -> GemmProblem:
        return replace(problem, activation=self.name)

    @staticmethod
    def is_in(problem: GemmProblem) -> bool:
        return problem.activation is not None and not problem.gated

    @staticmethod
    def remove(problem: GemmProblem) -> GemmProblem:
        return replace(problem, activation=None)


@record
class Gate(NamedTuple):
    """The gate is the first half of the columns, and "up" is the second."""

    name: str
    interleaved: bool = False  # their columns alternate instead, as gpt-oss has them

    def check(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape[-1] % 2:
            raise ValueError(
                f"activation={self.name!r} needs an even N, but N is {shape[-1]}. The first half "
                'of the columns is the gate, and the second half is "up".'
            )
        return *shape[:-1], shape[-1] // 2

    def reference(self, x: Tensor) -> Tensor:
        if self.interleaved:
            return self.combine(x[..., ::2], x[..., 1::2])
        return self.combine(*x.split([x.shape[-1] // 2] * 2, -1))  # slices have slower gradients

    def combine(self, gate: Tensor, up: Tensor) -> Tensor:
        return GATE_FUNCTIONS[self.name](gate, up)

    def values(self, x: Tensor, dy: Tensor | None) -> Tensor:
        """For SwiGLU and GeGLU: the result, or else the gradient of `x`. It rounds once."""
        gate, up = x.float().chunk(2, -1)
        if dy is None:
            return self.combine(gate, up).to(x.dtype)
        if self.name == "swiglu":
            d_gate = torch.ops.aten.silu_backward(dy * up, gate)
        else:
            d_gate = torch.ops.aten.gelu_backward(dy * up, gate, approximate="tanh")
        return torch.cat([d_gate, self.combine(gate, dy.float())], -1).to(x.dtype)

    def describe(self, problem: GemmProblem) -> GemmProblem:
        return replace(problem, activation=self.name, interleaved=self.interleaved)

    @staticmethod
    def is_in(problem: GemmProblem) -> bool:
        return problem.gated

    @staticmethod
    def remove(problem: GemmProblem) -> GemmProblem:
        return replace(problem, activation=None, interleaved=False)


def activation_stage(name: str) -> Activation | Gate:
    """The stage for a call's `activation`."""
    return Gate(name) if name in GATES else Activation(name)
