"""transformers' modules of experts, with quantised weights.

Such a module keeps its class's name, and its parameters keep their names, shapes and values. It
gets a subclass, which runs `moe` and stores each weight as a linear layer's state dict does.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import chain
from typing import ClassVar, SupportsIndex, cast

import torch
from torch import Tensor
from torch.nn import Module

from cutegemm.core.gemm import OAI_ALPHA, OAI_LIMIT
from cutegemm.core.torch_private import has_hooks
from cutegemm.formats.checkpoints import state_dict
from cutegemm.formats.checkpoints.experts import by_stack, joined
from cutegemm.formats.descriptors import find_format
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.nn.gated_mlp import gate_of
from cutegemm.nn.linear import is_from_transformers
from cutegemm.nn.offload import read_quantized_weights
from cutegemm.nn.weight import STORED, QuantizedTranspose, QuantizedWeight, is_whole
from cutegemm.ops.input_formats import activation_format
from cutegemm.ops.moe import run_experts

LLAMA_4 = "Llama4TextExperts"  # it takes every token once for each expert, in their order


def weight_names(module: Module) -> tuple[str, ...]:
    """The names of a module's two stacks of weights, or none if we do not know what it computes.

    A class under transformers' experts interface has declared that, as any back end may run it.
    """
    kind = getattr(module, "plain_class", type(module))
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


def misfit(module: Module, format: str) -> str | None:
    """Why its weights cannot take this format."""
    step, dim = find_format(format).k_multiple, 1 if is_transposed(module) else 2
    fits = all(getattr(module, name).shape[dim] % step == 0 for name in weight_names(module))
    return None if fits else f"{format} needs K to be a multiple of {step}"


def stack_shapes(model: Module) -> dict[str, tuple[int, ...]]:
    """The `[E, N, K]` of each stack of weights, by its parameter's name."""
    shapes = {}
    for name, module in expert_modules(model).items():
        for leaf in weight_names(module):
            count, *matrix = getattr(module, leaf).shape
            shapes[f"{name}.{leaf}".lstrip(".")] = (
                count,
                *matrix[:: -1 if is_transposed(module) else 1],
            )
    return shapes


def with_stacks(
    model: Module, weights: Mapping[str, Matrix], rename: Callable[[str], str] = str
) -> dict[str, Matrix]:
    """A checkpoint with its experts' quantised weights joined, wherever the model can hold that."""
    shapes, found = stack_shapes(model), dict(weights)
    for stack, names in by_stack(weights).items():
        if (target := rename(stack)) not in shapes:
            continue
        is_interleaved = not getattr(owner_of(model, target)[0], "is_concatenated", True)
        whole = None if is_interleaved else joined([[found[x] for x in each] for each in names])
        if whole is not None and whole.shape == shapes[target]:
            for name in chain(*names):
                del found[name]
            found[f"{stack}.weight"] = whole
    return found


def owner_of(model: Module, name: str) -> tuple[Module, str]:
    """A parameter's module, and its name there."""
    module, _, leaf = name.rpartition(".")
    return model.get_submodule(module), leaf


def hold(
    module: Module,
    name: str,
    weight: Quantized,
    activations: str | None,
    dtype: torch.dtype | None = None,
) -> None:
    """Makes `[E, N, K]` weights one of the module's parameters."""
    activation_format(weight, activations)  # raises unless they pair
    if not isinstance(module, Experts):
        module.__class__ = _class_for(type(module))
    cast(Experts, module).activations = activations
    new = _as_parameter(module, weight, dtype or getattr(module, name).dtype)
    setattr(module, name, new.prepared(activations, new.device))


def _as_parameter(module: Module, weight: Quantized, dtype: torch.dtype) -> QuantizedWeight:
    new = QuantizedWeight(weight, dtype)
    return QuantizedWeight(cast(QuantizedWeight, new.mT)) if is_transposed(module) else new


def restore_class(module: Module) -> None:
    if isinstance(module, Experts):
        vars(module).pop("activations", None)
        module.__class__ = module.plain_class  # type: ignore[assignment]


class Experts(Module):
    """What a module of experts gains once a weight of it is quantised."""

    plain_class: ClassVar[type[Module]]
    activations: str | None = "auto"

    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        """It takes the experts' ids and their weights, under whatever names its class has."""
        first, second = self.operands()
        x, found = hidden_states.flatten(0, -2), [*routing, *named.values()]
        if self.plain_class.__name__ == LLAMA_4:
            each = torch.arange(first.shape[0], device=x.device)
            found = [each[:, None].expand(-1, len(x) // len(each)).reshape(-1, 1)]
            found.append(x.new_ones(len(x), 1))
        ids, weights = found[::-1] if found[0].is_floating_point() else found
        if x.dtype == torch.float32 and not torch.is_autocast_enabled(x.device.type):
            x = x.bfloat16()  # as in a quantised `Linear`
        first, second = (w.to(x.dtype) if isinstance(w, Tensor) else w for w in (first, second))
        result = run_experts(
            x, first, second, ids, weights, self.gate(), self.input_format(first, second),
            self.biases(), interleaved=self.is_gpt_oss(),
        )  # fmt: skip
        return result.to(hidden_states.dtype)

    def operands(self) -> list[Matrix]:
        """Both weights as `[E, N, K]`. One that was replaced, as by an adapter, is a tensor."""
        found: list[Matrix] = []
        for name in self.names():
            if self.is_stored(weight := getattr(self, name)):
                found.append(weight.whole())
            else:
                weight = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight
                found.append(weight.mT if is_transposed(self) else weight)
        return found

    def names(self) -> tuple[str, str]:
        return _stack_names(self)

    def is_stored(self, weight: object) -> bool:
        """Whether it shows all of a quantised weight, in this module's orientation."""
        return isinstance(weight, QuantizedTranspose) if is_transposed(self) else is_whole(weight)

    def input_format(self, *weights: Matrix) -> str | None:
        """A named format needs both weights to be quantised."""
        is_quantized = all(isinstance(x, Quantized) for x in weights)
        return self.activations if is_quantized or self.activations == "auto" else None

    def biases(self) -> tuple[Tensor | None, Tensor | None]:
        first, second = (getattr(self, f"{name}_bias", None) for name in self.names())
        return (first, second) if getattr(self, "has_bias", False) else (None, None)

    def gate(self) -> str | Callable[[Tensor], Tensor]:
        """The name of a gated epilogue, or else the module's own function."""
        own, function = getattr(self.plain_class, "_apply_gate", None), self._modules.get("act_fn")
        if not getattr(self, "has_gate", True):
            return cast(Module, self.act_fn)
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

    def stored(self) -> dict[str, QuantizedWeight]:
        return {
            k: cast(QuantizedWeight, x) for k, x in self._parameters.items() if self.is_stored(x)
        }

    def __setattr__(self, name: str, value: object) -> None:
        if name == "_hf_hook":
            for key in self.stored():
                read_quantized_weights(value, self, key)
        super().__setattr__(name, value)  # type: ignore[arg-type]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Experts":
        """A quantised weight's tensors are moved as integer buffers would be."""
        weights = self.stored()
        self._parameters.update(dict.fromkeys(weights))
        try:
            with torch.no_grad():
                for name, weight in weights.items():
                    dtype = fn(torch.empty(0, dtype=weight.dtype, device=weight.device)).dtype
                    new = QuantizedWeight(weight.map_parts(fn, dtype))
                    weights[name] = new.prepared(self.activations, new.device)
            return super()._apply(fn, recurse)
        finally:
            self._parameters.update(weights)  # type: ignore[arg-type]

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self.stored().items():
            del destination[prefix + name]
            parts = weight.parts | {
                state_dict.NOTES: state_dict.as_tensor(STORED[weight.key].notes)
            }
            destination |= {
                f"{prefix}{name}.{k}": x if keep_vars else x.data for k, x in parts.items()
            }

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: object) -> None:
        """A stored weight brings its own format."""
        for name in self.names():
            if f"{prefix}{name}.{state_dict.NOTES}" not in state:
                continue
            (stored, keys), old = state_dict.decode(state, f"{prefix}{name}."), getattr(self, name)
            new = _as_parameter(self, stored, old.dtype).prepared(self.activations, old.device)
            if new.shape != old.shape:
                raise ValueError(f"{prefix}{name} is {list(new.shape)}, not {list(old.shape)}.")
            if not (self.is_stored(old) and old.key == new.key):
                empty = new.map_parts(partial(torch.zeros_like, device=old.device))
                setattr(self, name, QuantizedWeight(empty))
            for key in keys:
                del state[key]
            state[prefix + name] = new
        super()._load_from_state_dict(state, prefix, *rest)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple:
        """Pickle cannot find this class by its name."""
        return _new_module, (self.plain_class,), self.__getstate__()


def _make_class(kind: type[Module]) -> type[Module]:
    return type(
        kind.__name__, (Experts, kind), {"plain_class": kind, "__module__": kind.__module__}
    )


_class_for: Callable[..., type[Module]] = cache(_make_class)


def _new_module(kind: type[Module]) -> Module:
    """Pickles name this function."""
    return kind.__new__(_class_for(kind))
