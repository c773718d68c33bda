"""Gives a model's MLPs the gated epilogue, and the layers that share an input one quantiser.

A module that gains a fusion gets a subclass of its class, with the same name and another `forward`.
Its children and its state stay as they are, and each call checks again that the fusion is safe.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, wraps
from typing import ClassVar, SupportsIndex, cast

from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from cutegemm.core.torch_private import has_hooks
from cutegemm.nn import shared_input
from cutegemm.nn.calls import Call
from cutegemm.nn.gated_mlp import GatedMlp, gate_of, hidden_states, recognize, trained_in_fp8
from cutegemm.nn.linear import Linear, is_from_transformers
from cutegemm.nn.weight import QuantizedWeight
from cutegemm.stages import QuantizeInput

# transformers' names for the layers that take one input.
SIBLINGS = (
    "q_proj",
    "k_proj",
    "v_proj",
    "query",
    "key",
    "value",
    "q",
    "k",
    "v",
    "q_a_proj",
    "kv_a_proj_with_mqa",
    "gate_proj",
    "up_proj",
    "wi_0",
    "wi_1",
)


class Fused:
    """The mark of a fused module's class."""

    plain_class: ClassVar[type[Module]]
    gated_mlp: ClassVar[GatedMlp | None] = None

    def calls(self) -> Iterable[Call]:
        """Those that its children would not make."""
        return ()

    def release(self) -> None:
        """Undoes whatever came with the fusion, other than its class."""


def fuse(model: Module) -> None:
    unfuse(model)
    for module in model.modules():
        kind, children = type(module), dict(module.named_children())
        layers = {k: v for k, v in children.items() if type(v) is Linear}
        layers = {
            k: v for k, v in layers.items() if type(v.weight) is QuantizedWeight or v.fp8_training
        }
        mlp = recognize(kind.forward, set(children)) if layers else None
        if mlp and not (gate_of(children[mlp.activation]) and {mlp.gate, mlp.up} <= layers.keys()):
            mlp = None
        siblings = tuple(x for x in SIBLINGS if x in layers and _quantizes_inputs(layers[x]))
        # Other code may change a tensor in ways that its version does not show, as through `.data`.
        if len(siblings) < 2 or not is_from_transformers(kind, kind.__name__):
            siblings = ()
        if mlp or siblings:
            module.__class__ = _fused_class(kind, kind.forward, mlp, siblings)


def unfuse(model: Module) -> None:
    for module in model.modules():
        if "plain_class" in vars(type(module)) and isinstance(module, Fused):
            module.release()
            module.__class__ = module.plain_class  # type: ignore[assignment]


def _quantizes_inputs(layer: Linear) -> bool:
    if layer.fp8_training:
        return False
    weight = cast(QuantizedWeight, layer.weight).stored()
    return bool(QuantizeInput(layer.activations).name_for(weight))


def _make_class(
    kind: type[Module],
    proved: Callable[..., object],
    mlp: GatedMlp | None,
    siblings: tuple[str, ...],
) -> type[Module]:
    @wraps(proved)
    def forward(self: Module, *args: Tensor, **kwargs: object) -> object:
        if mlp and len(args) == 1 and not kwargs and kind.forward is proved:
            if (result := trained_in_fp8(self, mlp, args[0])) is not None:
                return result
            if (hidden := hidden_states(self, mlp, args[0])) is not None:
                return cast(Module, self._modules[mlp.down])(hidden)
        if is_compiling() or not siblings:
            return kind.forward(self, *args, **kwargs)
        sharing = [self._modules.get(name) for name in siblings]
        is_safe = not any(layer is None or has_hooks(layer) for layer in sharing)
        token = shared_input.current.set(shared_input.SharedInput(sharing) if is_safe else None)
        try:
            return kind.forward(self, *args, **kwargs)
        finally:
            shared_input.current.reset(token)

    rebuild = _new_module, (kind, mlp and tuple(mlp), siblings)
    return fused_subclass(kind, Fused, rebuild, {"forward": forward, "gated_mlp": mlp})


def fused_subclass(
    kind: type[Module], mark: type[Fused], rebuild: tuple, members: Mapping[str, object]
) -> type[Module]:
    """Pickle cannot find the class by its name, so it makes the call `rebuild` for an instance."""

    def reduce(self: Module, protocol: SupportsIndex) -> object:
        if type(self) is not fused:
            return kind.__reduce_ex__(self, protocol)
        return *rebuild, self.__getstate__()

    own = {"__reduce_ex__": reduce, "__module__": kind.__module__, "plain_class": kind}
    fused = type(kind.__name__, (kind, mark), {**members, **own})
    return fused


_fused_class: Callable[..., type[Module]] = cache(_make_class)


def _new_module(
    kind: type[Module], names: tuple[str, ...] | None, siblings: tuple[str, ...]
) -> Module:
    """Pickles name this function. The class may have changed since, so its form is proved again."""
    mlp = recognize(kind.forward, set(names)) if names else None
    return kind.__new__(_fused_class(kind, kind.forward, mlp, siblings))
