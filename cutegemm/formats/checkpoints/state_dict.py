"""A `Quantized` weight as the tensors of a state dict. docs/checkpoints.md has the format.

They are integers, so that safetensors takes them all and `module.half()` changes none.
"""

import json
from collections.abc import Mapping
from typing import TypedDict, cast

import torch
from torch import Tensor

from cutegemm.formats.descriptors import Format, find_format, fnuz_safe
from cutegemm.formats.numeric import dtype_name
from cutegemm.formats.quantized import Inputs, Quantized
from cutegemm.formats.scaled import Scaled

VERSION = 1
NOTES = "quantization"  # JSON, as bytes
PARTS = (
    "weight",
    "weight_scale",
    "weight_scale_2",
    "input_amax",
    "weight_zero_point",
    "weight_order",
)
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class _InMemory(TypedDict, total=False):
    fnuz_safe: bool  # it is never saved, because a file's bytes could change


class Notes(_InMemory):
    version: int
    format: str
    group_size: int | None
    layout: str
    activations: str | None
    dtypes: dict[str, str]  # of the tensors that it has, by their names in PARTS


def encode(weight: Quantized) -> tuple[Notes, dict[str, Tensor]]:
    """Returns the notes, and the tensors by name."""
    format, data, scale, global_scale, _, zero_point, order = weight.parts
    parts = zip(
        PARTS, (data, scale, global_scale, weight.input_amax, zero_point, order), strict=True
    )
    tensors = {name: part.detach() for name, part in parts if isinstance(part, Tensor)}
    notes: Notes = {
        "version": VERSION,
        "format": weight.format,
        "group_size": format.group_size,
        "layout": weight.layout,
        "activations": weight.inputs.format if weight.inputs else None,
        "dtypes": {name: dtype_name(part.dtype) for name, part in tensors.items()},
    }
    if format.fnuz_safe:
        notes["fnuz_safe"] = True
    return notes, {name: x.view(INTEGERS[x.itemsize]).contiguous() for name, x in tensors.items()}


def format_of(notes: Notes) -> Format:
    format = find_format(notes["format"], notes["group_size"])
    return fnuz_safe(format) if "fnuz_safe" in notes else format


def assemble(notes: Notes, tensors: Mapping[str, Tensor | None]) -> Quantized:
    """The inverse of `encode`. It checks nothing, and can be traced."""
    views = {
        name: cast(Tensor, tensors[name]).view(getattr(torch, x))
        for name, x in notes["dtypes"].items()
    }
    format = format_of(notes)
    swizzled = notes["layout"] != "linear"
    parts = Scaled(
        format, views["weight"], views["weight_scale"], views.get("weight_scale_2"), swizzled,
        views.get("weight_zero_point"), views.get("weight_order"),
    )  # fmt: skip
    declared = notes["activations"]
    return Quantized.wrap(
        parts, False, Inputs(declared, views.get("input_amax")) if declared else None
    )


def as_tensor(notes: Notes) -> Tensor:
    saved = {name: x for name, x in notes.items() if name != "fnuz_safe"}
    return torch.tensor(list(json.dumps(saved).encode()), dtype=torch.uint8, device="cpu")


def flattened(weight: Quantized) -> dict[str, Tensor]:
    """Its state with 1-D data, which a loader that lacks cutegemm cannot take for the values."""
    notes, tensors = encode(weight)
    with_shape = cast(Notes, {**notes, "data_shape": list(tensors["weight"].shape)})
    return tensors | {"weight": tensors["weight"].flatten(), NOTES: as_tensor(with_shape)}


def decode(state: Mapping[str, Tensor], prefix: str) -> tuple[Quantized, list[str]]:
    """Checks and returns the weight whose keys start with `prefix`, together with those keys."""
    try:
        notes = json.loads(bytes(state[prefix + NOTES].tolist()))
        if notes["version"] > VERSION:
            raise ValueError("it comes from a newer cutegemm, so upgrade")
        if lacking := [name for name in notes["dtypes"] if prefix + name not in state]:
            raise ValueError(f"{prefix}{lacking[0]} is missing")
        tensors = {name: state[prefix + name] for name in notes["dtypes"]}
        if "data_shape" in notes:
            tensors["weight"] = tensors["weight"].view(notes["data_shape"])
        found = assemble(notes, tensors)
        weight = Quantized(
            found.data, found.scale, found.format, global_scale=found.global_scale,
            layout=found.layout, group_size=notes["group_size"], zero_point=found.zero_point,
            order=found.order,
        )  # fmt: skip
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{prefix}{NOTES} does not describe a weight: {error}") from None
    weight.inputs = found.inputs
    return weight, [prefix + name for name in (NOTES, *notes["dtypes"])]
