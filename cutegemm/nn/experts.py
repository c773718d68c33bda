"""transformers' modules of experts, with quantised weights.

Such a module keeps its class's name, and its parameters keep their names, shapes and values. It
gets a subclass, which runs `moe` and holds its weights as a linear layer does.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import ClassVar, SupportsIndex, cast

import torch
from torch import Tensor
from torch.nn import Module, ReLU

from cutegemm.core.gemm import OAI_ALPHA, OAI_LIMIT
from cutegemm.core.torch_private import has_hooks
from cutegemm.formats.checkpoints.experts import by_stack
from cutegemm.formats.descriptors import RAW
from cutegemm.formats.operand import Operand
from cutegemm.formats.quantized import Quantized
from cutegemm.nn.gated_mlp import gate_of
from cutegemm.nn.holder import WeightHolder
from cutegemm.nn.linear import is_from_transformers
from cutegemm.nn.projection import plain_class_of
from cutegemm.nn.weight import QuantizedWeight
from cutegemm.ops.declaration import is_under_autocast
from cutegemm.ops.moe.fused import Moe
from cutegemm.ops.moe.moe import MOE, Adapter, Adapters, moe_with
from cutegemm.stages import QuantizeInput

LLAMA_4 = "Llama4TextExperts"  # it takes every token once for each expert, in their order

Gate = str | Callable[[Tensor], Tensor]  # the name of an epilogue, or a module's own function


def weight_names(module: Module) -> tuple[str, ...]:
    """The names of a module's two stacks of weights, or none if we do not know what it computes.

    A class under transformers' experts interface has declared that, as any back end may run it.
    """
    kind = plain_class_of(module)
    is_declared = hasattr(kind, "_apply_gate") and "is_transposed" in vars(module)
    is_known = is_from_transformers(kind, kind.__name__ if is_declared else LLAMA_4)
    if not is_known or getattr(module, "has_post_expert_norm", False):
        return ()
    names = _stack_names(module)
    return names if all(name in module._parameters for name in names) else ()


def _stack_names(module: Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def expert_modules(model: Module) -> dict[str, Module]:
    return {name: x for name, x in model.named_modules() if weight_names(x)}


def is_transposed(module: Module) -> bool:
    """Whether its weights are `[E, K, N]`."""
    return bool(getattr(module, "is_transposed", True))


def stacks_in(
    model: Module,
    shapes: Mapping[str, tuple[int, ...]],
    names: Iterable[str],
    rename: Callable[[str], str] = str,
) -> dict[str, list[list[str]]]:
    """The stacks that these weights make, wherever the model holds one with its rows in order."""
    found = {}
    for stack, experts in by_stack(names).items():
        if len(experts) == shapes.get(target := rename(stack), [0])[0]:
            module = model.get_submodule(target.rpartition(".")[0])
            if getattr(module, "is_concatenated", True):
                found[stack] = experts
    return found


def hold(
    module: Module,
    name: str,
    weight: Quantized | QuantizedWeight,
    activations: str | None,
    dtype: torch.dtype,
) -> None:
    """Makes `[E, N, K]` weights one of the module's parameters."""
    operand = weight.parts if isinstance(weight, Quantized) else weight.stored()
    QuantizeInput(activations).name_for(operand)  # raises unless they pair
    as_experts(module).activations, as_experts(module).fp8_training = activations, False
    as_experts(module).hold(name, weight, dtype)


def as_experts(module: Module) -> "Experts":
    if not isinstance(module, Experts):
        module.__class__ = _class_for(type(module))
    return cast(Experts, module)


def restore_class(module: Module) -> None:
    if isinstance(module, Experts):
        for name in ("activations", "fp8_training", "adapters"):
            vars(module).pop(name, None)
        module.__class__ = module.plain_class  # type: ignore[assignment]


def run_experts(inputs: Moe, gate: Gate, adapters: Adapters = ((), ())) -> Tensor:
    """It uses `gate` in place of the inputs' activation."""
    if inputs.activations != "auto" and not (
        inputs.gate_up.is_quantized and inputs.down.is_quantized
    ):
        inputs = inputs._replace(activations=None)  # a named format needs both to be quantised
    if not isinstance(gate, str):
        return moe_with(inputs, gate, adapters)
    inputs = inputs._replace(activation=gate)
    return moe_with(inputs, None, adapters) if adapters[0] or adapters[1] else MOE.run(inputs)


class Experts(WeightHolder):
    """What a module of experts gains once a weight of it is quantised, or trains in FP8."""

    plain_class: ClassVar[type[Module]]
    fp8_training: bool | str = False
    adapters: Mapping[str, Sequence[Adapter]] = {}  # by weight, during a call through PEFT

    def weight_names(self) -> tuple[str, ...]:
        return _stack_names(self)

    def holds_transposes(self) -> bool:
        return is_transposed(self)

    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        """It takes the experts' ids and their weights, under whatever names its class has."""
        x, found = hidden_states.flatten(0, -2), [*routing, *named.values()]
        if self.plain_class.__name__ == LLAMA_4:
            each = torch.arange(cast(Tensor, self.down_proj).shape[0], device=x.device)
            found = [each[:, None].expand(-1, len(x) // len(each)).reshape(-1, 1)]
            found.append(x.new_ones(len(x), 1))
        ids, weights = found[::-1] if found[0].is_floating_point() else found
        is_cast = self.fp8_training or is_under_autocast(x)
        if x.dtype == torch.float32 and not is_cast:
            x = x.bfloat16()  # as in a quantised `Linear`
        names = self.weight_names()
        first, second = (self.operand(name, x.dtype) for name in names)
        inputs = Moe(
            x, ids, weights, first, second, *self.biases(), "", self.is_gpt_oss(), self.activations
        )._replace(fp8_training=self.fp8_training)
        adapters = self.adapters.get(names[0], ()), self.adapters.get(names[1], ())
        return run_experts(inputs, self.gate(), adapters).to(hidden_states.dtype)

    def operand(self, name: str, dtype: torch.dtype) -> Operand:
        """A stack as `[E, N, K]`. One that was replaced, as by an adapter, is in this dtype."""
        if self.is_stored(weight := getattr(self, name)):
            return cast(QuantizedWeight, weight).stored()
        weight = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight
        rows = weight.mT if is_transposed(self) else weight
        return Operand(RAW, rows if self.fp8_training else rows.to(dtype))

    def biases(self) -> tuple[Tensor | None, Tensor | None]:
        first, second = (getattr(self, f"{name}_bias", None) for name in self.weight_names())
        return (first, second) if getattr(self, "has_bias", False) else (None, None)

    def gate(self) -> Gate:
        own, function = getattr(self.plain_class, "_apply_gate", None), self._modules.get("act_fn")
        if not getattr(self, "has_gate", True):
            return activation_of(function) or cast(Module, self.act_fn)
        if self.is_gpt_oss():
            return "swiglu_oai"
        if own is not None and own.__name__ != "_default_apply_gate":
            return cast(Module, self._apply_gate)
        if function is not None and not has_hooks(function) and (name := gate_of(function)):
            return name
        return self._gate_halves

    def is_gpt_oss(self) -> bool:
        """Whether it has gpt-oss's own gate, whose rows alternate with those of "up"."""
        is_usual = self.plain_class.__name__ == "GptOssExperts" and "_apply_gate" not in vars(self)
        return is_usual and (self.alpha, self.limit) == (OAI_ALPHA, OAI_LIMIT)

    def _gate_halves(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return cast(Module, self.act_fn)(gate) * up

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple:
        """Pickle cannot find this class by its name."""
        return _new_module, (self.plain_class,), self.__getstate__()


def activation_of(module: Module | None) -> str | None:
    """The epilogue that a module stands for."""
    if module is None or has_hooks(module):
        return None
    if is_from_transformers(type(module), "ReLUSquaredActivation"):
        return "relu2"
    if type(module) is ReLU:
        return "relu"
    return {"swiglu": "silu", "geglu": "gelu_tanh"}.get(str(gate_of(module)))


def _make_class(kind: type[Module]) -> type[Module]:
    return type(
        kind.__name__, (Experts, kind), {"plain_class": kind, "__module__": kind.__module__}
    )


_class_for: Callable[..., type[Module]] = cache(_make_class)


def _new_module(kind: type[Module]) -> Module:
    """Pickles name this function."""
    return kind.__new__(_class_for(kind))
