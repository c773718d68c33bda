"""The paths that pickles of earlier releases name. Importing this module provides them."""

import json
import sys
from types import ModuleType

import torch
from torch import Tensor

from cutegemm.formats.descriptors import Format, with_group
from cutegemm.formats.operand import Operand
from cutegemm.formats.quantized import Inputs, Quantized, as_quantized
from cutegemm.migrations.state_dicts import PARTS, upgraded_notes
from cutegemm.nn import weight
from cutegemm.ops import lora
from cutegemm.ops.lora.inputs import LoRA


class FormatFields:
    """Version 0.1.0 pickled a format's fields."""

    name: str
    group: int


class Scaled:
    def __new__(cls, format: Format | FormatFields, *parts: Tensor) -> Operand:  # type: ignore[misc]
        return Operand(with_group(format.name, format.group), *parts)  # type: ignore[arg-type]


def wrap_quantized(parts: Operand, transposed: bool, inputs: Inputs | None) -> Quantized:
    found = as_quantized(parts._replace(transposed=transposed))
    found.inputs = inputs
    return found


def wrap_weight(
    key: str, parts: dict[str, Tensor], dtype: torch.dtype, geometry: weight.Geometry | None = None
) -> weight.QuantizedWeight:
    """Version 2 of a pickled layer named its parts as version 1 of a state dict does."""
    renamed = {PARTS[name]: x for name, x in parts.items()}
    return weight.wrap(json.dumps(upgraded_notes(json.loads(key))), renamed, dtype, geometry)


def _provide_module(name: str, **members: object) -> None:
    vars(sys.modules.setdefault(name, ModuleType(name))).update(members)


_provide_module("cutegemm.formats.names", Format=FormatFields)
_provide_module("cutegemm.formats.scaled", Scaled=Scaled)
_provide_module(weight.__name__, _wrap=wrap_weight)
_provide_module(lora.__name__, LoRA=LoRA)
Quantized.wrap = staticmethod(wrap_quantized)  # type: ignore[attr-defined]
