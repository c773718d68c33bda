"""Recognises an MLP that is `down(activation(gate(x)) * up(x))`, and runs it with a fused gate."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple, cast

from torch import Tensor, float32
from torch.compiler import is_compiling
from torch.nn import GELU, Module, SiLU

from cutegemm.core.compat import OPERAND_TYPES
from cutegemm.core.torch_private import has_global_hooks, has_hooks, is_any_autocast_enabled
from cutegemm.dispatch.launch_cache import find_call
from cutegemm.formats.quantized import Quantized
from cutegemm.nn.linear import Linear, is_from_transformers
from cutegemm.nn.parameters import LayerTensors, layer_tensors
from cutegemm.nn.weight import resolve_activations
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
    if kind is SiLU:
        return "swiglu"
    if kind is GELU:
        return "geglu" if cast(GELU, activation).approximate == "tanh" else None
    return GATES.get(kind.__name__) if is_from_transformers(kind, kind.__name__) else None


def fused_layers(mlp: Module, names: GatedMlp) -> tuple[LayerTensors, LayerTensors, str] | None:
    """The gate and up layers' tensors and the gate's name, unless the layers need their own calls.

    It does not ask whether two layers are the same object, which would slow Dynamo's guards.
    """
    children = mlp._modules
    gate, up, function = children[names.gate], children[names.up], children[names.activation]
    if gate.__class__ is not Linear or up.__class__ is not Linear or has_global_hooks():
        return None
    activation = gate_of(function)
    if not activation or has_hooks(gate) or has_hooks(up) or has_hooks(cast(Module, function)):
        return None
    if not ((first := layer_tensors(gate)) and (second := layer_tensors(up))):
        return None
    stored, _, _, _, amax, order, _ = first
    is_alike = stored[:3] == second[0][:3] and gate.activations == up.activations
    return (first, second, activation) if is_alike and amax is order is None else None


def hidden_states(mlp: Module, names: GatedMlp, x: Tensor) -> Tensor | None:
    """`activation(gate(x)) * up(x)`, or None where the layers must be called one by one."""
    if not (found := fused_layers(mlp, names)):
        return None
    own, other, activation = found
    (label, declared, _, _, _), first, bias = own[0], own[1:4], own[-1]
    second, up_bias = other[1:4], other[-1]
    gate = cast(Linear, mlp._modules[names.gate])
    if type(x) is not Tensor or x.dim() < 2 or needs_gradient(x, bias, up_bias):
        return None
    x = autocast(x) if is_any_autocast_enabled() else x
    activations, out_dtype = resolve_activations(declared, gate.activations), x.dtype
    x = x.bfloat16() if out_dtype is float32 else x
    if names.gate == names.up:
        if is_compiling():
            options = activations, activation, out_dtype, "fp32", False, None, None
            return linear_op(x, *first, label, bias, *options)
        weight = cast(Quantized, restore_operand(OPERAND_TYPES[label], *first)[0])
        return linear(
            x, weight, bias, activations=activations, activation=activation, out_dtype=out_dtype
        )
    values = x, *first, bias, *second, up_bias
    choices = label, activations, activation, out_dtype
    if not is_compiling() and (
        call := find_call(gated_linear.prepare_gated_linear, values, choices)
    ):
        return call(*values)
    return gated_linear.op(*values, *choices)
