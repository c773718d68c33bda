"""How a layer reads its quantised weight, in a way that Dynamo guards quickly.

Dynamo skips a module's guards for as long as none of the dictionaries that it read has changed.
It gives that up once it reads an attribute of a tensor, which makes a model's guards twice as slow.
So compiled code reaches the weight's attributes through plain dictionaries alone.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import TypedDict

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Module

from cutegemm.core.torch_private import is_exporting
from cutegemm.formats.operand import Operand
from cutegemm.nn.weight import AS_B, KINDS, MIRRORED, QuantizedWeight, is_whole


class Mirror(TypedDict, total=False):
    weight: dict | None  # the `__dict__` of a whole quantised weight
    bias: Tensor | None


def _mirrored(name: str) -> Callable:
    def method(self: "Parameters", /, *args: object, **kwargs: object) -> object:
        result = getattr(super(Parameters, self), name)(*args, **kwargs)
        self.refresh()
        return result

    return method


class Parameters(dict):
    """A layer's `_parameters`, which torch, accelerate and FSDP all write to directly."""

    def __init__(self, parameters: Mapping[str, Tensor | None], layer: Module) -> None:
        super().__init__(parameters)
        self.mirror, self.layer = Mirror(), weakref.ref(layer)
        self.refresh()

    def refresh(self) -> None:
        weight, attributes = self.get("weight"), None
        # Dynamo could leave a copy of the attributes in the mirror. A hook, such as that of
        # pruning, may have put a plain attribute in the bias's place.
        if not is_dynamo_compiling() and is_whole(weight) and "bias" in self:
            (attributes := vars(weight)).setdefault(MIRRORED, True)
        self.mirror["weight"], self.mirror["bias"] = attributes, self.get("bias")
        # `torch.export` gives the layer a copy of its mirror, which holds fake tensors.
        if not is_dynamo_compiling() and (layer := self.layer()) is not None:
            vars(layer)["_mirror"] = self.mirror

    def __reduce__(self) -> tuple:
        return dict, (), None, None, iter(self.items())

    __setitem__, __delitem__, __ior__ = map(_mirrored, ("__setitem__", "__delitem__", "__ior__"))
    pop, popitem, clear = map(_mirrored, ("pop", "popitem", "clear"))
    update, setdefault = map(_mirrored, ("update", "setdefault"))


def layer_operands(layer: Module) -> tuple[Operand, Tensor | None] | None:
    """The transpose of a layer's weight, and its bias; or None unless that weight is quantised."""
    if is_dynamo_compiling() and not is_exporting():
        mirror: Mirror = layer._mirror  # type: ignore[assignment]
        if (found := mirror["weight"]) is not None and MIRRORED in found:
            return KINDS[found["key"]].operand(found, True), mirror["bias"]
    parameters = layer._parameters  # torch's `__getattr__` is slow
    weight = parameters.get("weight")
    if type(weight) is not QuantizedWeight and not is_whole(weight):
        return None
    bias = parameters["bias"] if "bias" in parameters else layer.bias  # noqa: SIM401
    if is_compiling():
        return weight.stored(True), bias  # type: ignore[return-value]
    if (b := weight.__dict__.get(AS_B)) is None:
        b = weight.__dict__[AS_B] = weight.stored(True)
    return b, bias  # type: ignore[return-value]
