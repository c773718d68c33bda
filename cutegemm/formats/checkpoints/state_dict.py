"""A `Quantized` weight as the tensors of a state dict. docs/models.md has the format.

They are integers, so that safetensors takes them all and `module.half()` changes none.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cutegemm.formats.descriptors import find_format
from cutegemm.formats.numeric import dtype_name
from cutegemm.formats.quantized import Inputs, Quantized
from cutegemm.formats.scaled import Scaled

VERSION = 1
NOTES = "quantization"  # JSON, as bytes
PARTS = "weight", "weight_scale", "weight_scale_2", "input_amax"
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def encode(weight: Quantized) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The notes and the tensors."""
    parts = zip(PARTS, (*weight.parts[1:4], weight.input_amax), strict=True)
    tensors = {name: part.detach() for name, part in parts if isinstance(part, Tensor)}
    notes = {
        "version": VERSION,
        "format": weight.format,
        "group_size": weight.group_size,
        "layout": weight.layout,
        "activations": weight.inputs and weight.inputs.format,
        "dtypes": {name: dtype_name(part.dtype) for name, part in tensors.items()},
    }
    return notes, {name: x.view(INTEGERS[x.itemsize]).contiguous() for name, x in tensors.items()}


def assemble(notes: dict[str, Any], tensors: Mapping[str, Any]) -> Quantized:
    """From what `encode` gave. It checks nothing, and can be traced."""
    views = {name: tensors[name].view(getattr(torch, x)) for name, x in notes["dtypes"].items()}
    format = find_format(notes["format"], notes["group_size"])
    swizzled = notes["layout"] != "linear"
    parts = Scaled(format, views[PARTS[0]], views[PARTS[1]], views.get(PARTS[2]), swizzled)
    declared = notes["activations"]
    return Quantized.wrap(parts, False, Inputs(declared, views.get(PARTS[3])) if declared else None)


def as_tensor(notes: dict[str, Any]) -> Tensor:
    return torch.tensor(list(json.dumps(notes).encode()), dtype=torch.uint8, device="cpu")


def decode(state: Mapping[str, Tensor], prefix: str) -> tuple[Quantized, list[str]]:
    """The weight whose keys start with `prefix`, checked; and those keys."""
    try:
        notes = json.loads(bytes(state[prefix + NOTES].tolist()))
        if notes["version"] > VERSION:
            raise ValueError("it comes from a newer cutegemm, so upgrade")
        if lacking := [name for name in notes["dtypes"] if prefix + name not in state]:
            raise ValueError(f"{prefix}{lacking[0]} is missing")
        found = assemble(notes, {name: state[prefix + name] for name in notes["dtypes"]})
        weight = Quantized(
            found.data, found.scale, found.format, global_scale=found.global_scale,
            layout=found.layout, group_size=found.group_size,
        )  # fmt: skip
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{prefix}{NOTES} does not describe a weight: {error}") from None
    weight.inputs = found.inputs
    return weight, [prefix + name for name in (NOTES, *notes["dtypes"])]
