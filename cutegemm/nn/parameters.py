"""How a layer reads its quantised weight, in a way that Dynamo guards quickly.

Dynamo skips a module's guards for as long as none of the dictionaries that it read has changed.
It gives that up once it reads an attribute of a tensor, which makes a model's guards twice as slow.
So compiled code reaches the weight's attributes through plain dictionaries alone.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import TypedDict, cast

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Module

from cutegemm.core.gemm import Stage
from cutegemm.core.torch_private import is_exporting
from cutegemm.formats.operand import Operand
from cutegemm.nn.weight import AS_B, KINDS, MIRRORED, is_whole
from cutegemm.ops.gemm.product import output_stages
from cutegemm.stages import Bias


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
        self.after = output_stages(self.get("bias"))
        # `torch.export` gives the layer a copy of its mirror, which holds fake tensors.
        if not is_dynamo_compiling() and (layer := self.layer()) is not None:
            vars(layer)["_mirror"] = self.mirror

    def __reduce__(self) -> tuple:
        return dict, (), None, None, iter(self.items())

    __setitem__, __delitem__, __ior__ = map(_mirrored, ("__setitem__", "__delitem__", "__ior__"))
    pop, popitem, clear = map(_mirrored, ("pop", "popitem", "clear"))
    update, setdefault = map(_mirrored, ("update", "setdefault"))


def layer_operands(layer: Module) -> tuple[Operand, tuple[Stage, ...]] | None:
    """The transpose of a layer's weight, and its bias as a stage; or None for a plain weight."""
    if is_dynamo_compiling():
        mirror: Mirror = layer._mirror  # type: ignore[assignment]
        if not is_exporting() and (found := mirror["weight"]) is not None and MIRRORED in found:
            return KINDS[found["key"]].operand(found, True), output_stages(mirror["bias"])
    else:
        parameters: Parameters = layer._parameters  # type: ignore[assignment]
        attributes = parameters.mirror["weight"]
        if attributes and MIRRORED in attributes and (b := attributes.get(AS_B)):
            return b, parameters.after
    if not is_whole(weight := layer._parameters.get("weight")):
        return None
    b = weight.stored(True)
    if not is_compiling():
        vars(weight)[AS_B] = b
    return b, output_stages(cast(Tensor | None, layer.bias))


def bias_in(after: tuple[Stage, ...]) -> Tensor | None:
    """The bias in the stages that `layer_operands` gives."""
    return cast(Bias, after[0]).bias if after else None
