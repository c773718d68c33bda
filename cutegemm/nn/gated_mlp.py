"""Recognises an MLP that is `down(activation(gate(x)) * up(x))`, and runs it with a fused gate."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from cutegemm.core.compat import OPERAND_TYPES
from cutegemm.core.torch_private import has_global_hooks, has_hooks, is_any_autocast_enabled
from cutegemm.dispatch.launch_cache import find_call
from cutegemm.formats.quantized import Quantized
from cutegemm.nn.linear import Linear, is_from_transformers
from cutegemm.nn.weight import STORED, QuantizedWeight, is_whole, resolve_activations
from cutegemm.ops import gated_linear
from cutegemm.ops.checks import needs_gradient
from cutegemm.ops.library import autocast, restore_operand
from cutegemm.ops.linear import linear
from cutegemm.ops.linear import op as linear_op

# transformers' modules for the activations that have a gated epilogue.
GATES = {
    "SiLUActivation": "swiglu", "GELUTanh": "geglu", "PytorchGELUTanh": "geglu",
    "NewGELUActivation": "geglu",
}  # fmt: skip


class GatedMlp(NamedTuple):
    """The names of an MLP's children. `gate` and `up` are the same if one layer has both."""

    gate: str
    up: str
    activation: str
    down: str


class Term:
    """A value in a symbolic run of a `forward`, which allows only what a gated MLP does."""

    def __init__(self, *parts: "str | Term") -> None:
        self.parts = parts

    def __mul__(self, other: "Term") -> "Term":
        return Term("*", self, other)

    def chunk(self, chunks: int, dim: int) -> tuple["Term", ...]:
        return (
            (Term("first half", self), Term("second half", self))
            if (chunks, dim) == (2, -1)
            else ()
        )

    def __bool__(self) -> bool:
        raise TypeError("The result depends on a value.")

    def expression(self) -> tuple:
        return tuple(x.expression() if isinstance(x, Term) else x for x in self.parts)


def recognize(forward: Callable[..., object], children: set[str]) -> GatedMlp | None:
    """It proves the form of a `forward` that can reach nothing but its input and these children."""
    code, calls = getattr(forward, "__code__", None), []
    if code is None or code.co_freevars or not set(code.co_names) <= children | {"chunk"}:
        return None
    if code.co_argcount != 2 or code.co_kwonlyargcount:
        return None

    def call(name: str, x: Term) -> Term:
        calls.append(name)
        return Term(name, x)

    stand_in = SimpleNamespace(**{name: partial(call, name) for name in children})
    try:
        down, (sign, *factors) = cast(Term, forward(stand_in, Term())).expression()
    except (AttributeError, NameError, TypeError, ValueError):
        return None
    for first, second in (factors, factors[::-1]) if sign == "*" else ():
        match first, second:
            case (activation, (gate, ())), (up, ()) if len(calls) == 4 and gate != up:
                return GatedMlp(gate, up, activation, down)
            case (activation, ("first half", (gate, ()))), ("second half", (up, ())) if (
                len(calls) == 3
            ):
                return GatedMlp(gate, up, activation, down)
    return None


def gate_of(activation: Module | None) -> str | None:
    kind = activation.__class__
    if kind is torch.nn.SiLU:
        return "swiglu"
    if kind is torch.nn.GELU:
        return "geglu" if cast(torch.nn.GELU, activation).approximate == "tanh" else None
    return GATES.get(kind.__name__) if is_from_transformers(kind, kind.__name__) else None


def fused_layers(mlp: Module, names: GatedMlp) -> tuple[Linear, Linear, str] | None:
    """The gate and up layers and the gate's name, unless something would miss their own calls."""
    children = mlp._modules
    gate, up, activation = children[names.gate], children[names.up], children[names.activation]
    if (
        gate.__class__ is not Linear
        or up.__class__ is not Linear
        or not (name := gate_of(activation))
    ):
        return None
    if (
        has_hooks(gate)
        or has_hooks(up)
        or has_hooks(cast(Module, activation))
        or has_global_hooks()
    ):
        return None
    weight, other = gate._parameters.get("weight"), up._parameters.get("weight")
    if not (is_whole(weight) and is_whole(other)):
        return None
    if (gate is up) != (names.gate == names.up):  # one layer under both names is no pair of halves
        return None
    is_alike = weight.key == other.key and gate.activations == up.activations
    return (gate, up, name) if is_alike and "input_amax" not in STORED[weight.key].parts else None


def hidden_states(x: Tensor, gate: Linear, up: Linear, activation: str) -> Tensor | None:
    """`activation(gate(x)) * up(x)`, or None where the layers must be called one by one."""
    weights = cast(
        tuple[QuantizedWeight, ...], (gate._parameters["weight"], up._parameters["weight"])
    )
    label, declared, names, _ = STORED[weights[0].key]
    first, second = (
        (w.bits, w.scale, w.global_scale if "weight_scale_2" in names else None, layer.bias)
        for w, layer in zip(weights, (gate, up), strict=True)
    )
    if type(x) is not Tensor or x.dim() < 2 or needs_gradient(x, first[3], second[3]):
        return None
    x = autocast(x) if is_any_autocast_enabled() else x
    activations, out_dtype = resolve_activations(declared, gate.activations), x.dtype
    x = x.bfloat16() if out_dtype is torch.float32 else x
    if gate is up:
        if is_compiling():
            options = activations, activation, out_dtype, "fp32", False, None, None
            return linear_op(x, *first[:3], label, first[3], *options)
        weight = cast(Quantized, restore_operand(OPERAND_TYPES[label], *first[:3])[0])
        return linear(
            x, weight, first[3], activations=activations, activation=activation, out_dtype=out_dtype
        )
    values, choices = (x, *first, *second), (label, activations, activation, out_dtype)
    if not is_compiling() and (
        call := find_call(gated_linear.prepare_gated_linear, values, choices)
    ):
        return call(*values)
    return gated_linear.op(*values, *choices)
