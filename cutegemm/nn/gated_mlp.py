"""Recognises an MLP that is `down(activation(gate(x)) * up(x))`, and runs it with a fused gate."""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import NamedTuple, cast

from torch import Tensor
from torch.nn import GELU, Module, SiLU

from cutegemm.core.checks import has_dtensor, needs_gradient
from cutegemm.core.norm import PostNorm
from cutegemm.core.torch_private import (
    has_global_hooks,
    has_hooks,
    is_any_autocast_enabled,
    is_exporting,
)
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.operand import Operand, new_tuple
from cutegemm.formats.quantized import as_operand
from cutegemm.nn.linear import Linear, is_from_transformers, layer_product
from cutegemm.nn.parameters import bias_in, layer_operands
from cutegemm.nn.projection import Projection, plain_class_of
from cutegemm.ops.gemm.fp8_mlp import FP8_MLP, Fp8Mlp
from cutegemm.ops.gemm.gated import GATED_PRODUCT, GatedProduct
from cutegemm.ops.gemm.product import PRODUCT, output_stages
from cutegemm.stages import RmsNorm

# transformers' modules for the activations that have a gated epilogue.
GATES = {
    "SiLUActivation": "swiglu",
    "GELUTanh": "geglu",
    "PytorchGELUTanh": "geglu",
    "NewGELUActivation": "geglu",
}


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


class Halves(NamedTuple):
    """What the gate and up layers of an MLP multiply by and add."""

    gate: Operand
    up: Operand | None  # None if the gate's layer has both
    gate_bias: Tensor | None
    up_bias: Tensor | None
    activations: str | None
    activation: str

    def run(self, x: Tensor) -> Tensor:
        gate, up, gate_bias, _, activations, activation = self
        after = output_stages(gate_bias, activation) if up is None else ()
        product = layer_product(x, gate, activations, after)
        if up is None:
            return cast(Tensor, PRODUCT.without_autocast(product))
        inputs = new_tuple(GatedProduct, (product.a, *self, product.out_dtype, None))
        return cast(Tensor, GATED_PRODUCT.run(inputs))


def fused_layers(mlp: Module, names: GatedMlp) -> Halves | None:
    """It gives None if the layers need their own calls.

    It does not ask whether two layers are the same object, which would slow Dynamo's guards.
    """
    children = mlp._modules
    gate, up, function = children[names.gate], children[names.up], children[names.activation]
    if gate.__class__ is not Linear or up.__class__ is not Linear or has_global_hooks():
        return None
    activation = gate_of(function)
    if not activation or has_hooks(gate) or has_hooks(up) or has_hooks(cast(Module, function)):
        return None
    if not ((first := layer_operands(gate)) and (second := layer_operands(up))):
        return None
    if not _take_one_input(first[0], second[0]) or gate.activations != up.activations:
        return None
    other = None if names.gate == names.up else second[0]
    return Halves(
        first[0], other, bias_in(first[1]), bias_in(second[1]), gate.activations, activation
    )


def _take_one_input(a: Operand, b: Operand) -> bool:
    if a.input_amax is not None or b.input_amax is not None:
        return False
    if a.order is not None or b.order is not None:
        return False
    return (a.format.name, a.input_format) == (b.format.name, b.input_format)


def hidden_states(mlp: Module, names: GatedMlp, x: Tensor) -> Tensor | None:
    """`activation(gate(x)) * up(x)`, or None where the layers must be called one by one."""
    is_plain = type(x) is Tensor or is_exporting()
    if not (found := fused_layers(mlp, names)) or not is_plain or x.dim() < 2:
        return None
    return None if needs_gradient(x, found.gate_bias, found.up_bias) else found.run(x)


def trained_in_fp8(mlp: Module, names: GatedMlp, x: Tensor) -> Tensor | None:
    """The whole MLP's result, or None unless its layers would only multiply in FP8."""
    children = cast(dict[str, Module], mlp._modules)
    layers = children[names.gate], children[names.up], children[names.down]
    recipe, function = getattr(layers[0], "fp8_training", False), children[names.activation]
    if not recipe or has_global_hooks() or has_hooks(function) or has_dtensor(x):
        return None
    for layer in layers:
        if layer.__class__ is not Linear or has_hooks(layer) or layer.fp8_training != recipe:
            return None
        if layer.bias is not None or has_dtensor(layer.weight):
            return None
    gate, up, down = (cast(Tensor, layer.weight) for layer in layers)
    if not (activation := gate_of(function)) or not (
        x.dtype == gate.dtype or is_any_autocast_enabled()
    ):
        return None
    rows, other = x.reshape(-1, x.shape[-1]), None if names.gate == names.up else up
    result = FP8_MLP.run(Fp8Mlp(rows, gate, other, down, activation, recipe))
    return cast(Tensor, result).view(*x.shape[:-1], down.shape[0])


@cache
def _recognized(forward: Callable[..., object], children: tuple[str, ...]) -> GatedMlp | None:
    return recognize(forward, set(children))


class Mlp(NamedTuple):
    """A whole MLP with separate gate and up layers, for a parent that has its norm and residual."""

    gate: Projection
    up: Projection
    down: Projection
    activation: str

    @staticmethod
    def of(module: Module, like: Tensor) -> "Mlp | None":
        """It gives None if the module needs its own call."""
        kind, children = plain_class_of(module), module._modules
        names = _recognized(kind.forward, tuple(children))
        if names is None or names.gate == names.up or has_hooks(module):
            return None
        activation = gate_of(function := children[names.activation])
        gate, up = (
            Projection.of(children[names.gate], like),
            Projection.of(children[names.up], like),
        )
        down = Projection.of(children[names.down], like)
        if not (activation and gate and up and down) or has_hooks(cast(Module, function)):
            return None
        is_alike = _take_one_input(gate.b, up.b) and gate.activations == up.activations
        return new_tuple(Mlp, (gate, up, down, activation)) if is_alike else None

    def run(
        self, x: Tensor, norm: RmsNorm, adds: bool, post_norm: tuple[PostNorm, ...] = ()
    ) -> Tensor:
        """If it `adds`, `x` is also the residual."""
        gate, up, down, activation = self
        a, residual = gate.normalized(x, norm, post_norm), x if adds else None
        format = down.format_in_groups(x)
        out_format = format.name if format and format is FORMATS[format.name] else None
        halves = gate.b, up.b, gate.bias, up.bias, gate.activations, activation
        hidden = GATED_PRODUCT.run(new_tuple(GatedProduct, (a, *halves, x.dtype, out_format)))
        hidden = hidden if isinstance(hidden, Operand) else as_operand(hidden)
        return down.after_kernel(hidden, x.dtype, residual)
