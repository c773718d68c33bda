"""How a layer reads its quantised weight, in a way that Dynamo guards quickly.

Dynamo skips a module's guards for as long as none of the dictionaries that it read has changed.
It gives that up once it reads an attribute of a tensor, which makes a model's guards twice as slow.
So compiled code reaches the weight's attributes through plain dictionaries alone.
"""

from collections.abc import Callable, Mapping
from typing import TypedDict

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from cutegemm.core.torch_private import is_exporting
from cutegemm.nn.weight import MIRRORED, STORED, Stored, is_whole

# A quantised weight's description, bits, scale, aux, input amax and order, and the layer's bias.
LayerTensors = tuple[
    Stored, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None
]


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

    def __init__(self, parameters: Mapping[str, Tensor | None]) -> None:
        super().__init__(parameters)
        self.mirror = Mirror()
        self.refresh()

    def refresh(self) -> None:
        weight, attributes = self.get("weight"), None
        # Dynamo could leave a copy of the attributes in the mirror. A hook, such as that of
        # pruning, may have put a plain attribute in the bias's place.
        if not is_dynamo_compiling() and is_whole(weight) and "bias" in self:
            (attributes := vars(weight)).setdefault(MIRRORED, True)
        self.mirror["weight"], self.mirror["bias"] = attributes, self.get("bias")

    def __reduce__(self) -> tuple:
        return dict, (), None, None, iter(self.items())

    __setitem__, __delitem__, __ior__ = map(_mirrored, ("__setitem__", "__delitem__", "__ior__"))
    pop, popitem, clear = map(_mirrored, ("pop", "popitem", "clear"))
    update, setdefault = map(_mirrored, ("update", "setdefault"))


def layer_tensors(layer: Module) -> LayerTensors | None:
    """What a call reads, or None unless the layer's weight is quantised and is no view."""
    if is_dynamo_compiling() and not is_exporting():
        mirror: Mirror = layer._mirror  # type: ignore[assignment]
        if (found := mirror["weight"]) is not None and MIRRORED in found:
            _, _, names, _, aux = stored = STORED[found["key"]]
            return (
                stored, found["bits"], found["scale"], found[aux] if aux else None,
                found["input_amax"] if "input_amax" in names else None,
                found["order"] if "weight_order" in names else None, mirror["bias"],
            )  # fmt: skip
    parameters = layer._parameters  # torch's `__getattr__` is slow
    if not is_whole(weight := parameters.get("weight")):
        return None
    _, _, names, _, aux = stored = STORED[weight.key]
    return (
        stored, weight.bits, weight.scale, getattr(weight, aux) if aux else None,
        weight.input_amax if "input_amax" in names else None,
        weight.order if "weight_order" in names else None,
        parameters["bias"] if "bias" in parameters else layer.bias,  # type: ignore[return-value]  # noqa: SIM401
    )  # fmt: skip
