"""A quantised weight as the tensors of a state dict. docs/checkpoints.md has the format.

They are integers, so that safetensors takes them all and `module.half()` changes none. The data has
the parameter's own name and one dimension more, so a loader that lacks cutegemm finds a mismatch.
"""

import json
from collections.abc import Mapping, Sequence
from typing import TypedDict, cast

import torch
from torch import Tensor

from cutegemm.formats.descriptors import find_format, fnuz_safe
from cutegemm.formats.numeric import dtype_name
from cutegemm.formats.operand import WEIGHT_ONLY, Operand
from cutegemm.formats.quantized import Quantized

VERSION = 2
NOTES = "quantization"  # JSON, as bytes
# They are padded to one size, because a distributed checkpoint is loaded into tensors that exist.
NOTES_BYTES = 512
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class _InMemory(TypedDict, total=False):
    fnuz_safe: bool  # it is never saved, because a file's bytes could change
    global_rows: bool  # each row has a global scale. In a file, that tensor's shape shows it


class Notes(_InMemory):
    """All of a weight but its tensors and its shape."""

    format: str
    group_size: int | None
    layout: str
    activations: str | None
    dtypes: dict[str, str]  # of the tensors that it has, by their names in `Operand`


def encode(weight: Operand) -> tuple[Notes, dict[str, Tensor]]:
    """Returns the notes, and the tensors by name. They share the weight's memory."""
    weight = weight.typed()
    tensors = {name: x.detach() for name, x in weight.tensors().items()}
    notes: Notes = {
        "format": weight.format.name,
        "group_size": weight.format.group_size,
        "layout": "swizzled" if weight.swizzled else "linear",
        "activations": weight.input_format,
        "dtypes": {name: dtype_name(x.dtype) for name, x in tensors.items()},
    }
    if weight.format.fnuz_safe:
        notes["fnuz_safe"] = True
    if weight.has_global_rows:
        notes["global_rows"] = True
    return notes, {name: x.view(INTEGERS[x.itemsize]) for name, x in tensors.items()}


def template(notes: Notes) -> Operand:
    """The operand that the notes describe, before it is given its tensors as integers."""
    format = find_format(notes["format"], notes["group_size"])
    data, scale = (getattr(torch, notes["dtypes"][name]) for name in ("data", "scale"))
    return Operand(
        fnuz_safe(format) if "fnuz_safe" in notes else format,
        cast(Tensor, None),
        swizzled=notes["layout"] != "linear",
        input_format=notes["activations"],
        dtypes=(data, scale),
    )


def key_of(name: str, part: str) -> str:
    """The key for a part of the parameter with this name."""
    return name if part == "data" else f"{name}.{part}"


def entries(
    name: str, weight: Operand, activations: str | None = "auto", shape: Sequence[int] = ()
) -> dict[str, Tensor]:
    """`activations` is the choice of the weight's layer, which the stored weight then declares.

    For a shard, `shape` is that of the whole data.
    """
    chosen = weight.input_format if activations == "auto" else activations or WEIGHT_ONLY
    if chosen != weight.input_format:
        weight = weight._replace(input_format=chosen, input_amax=None)
    notes, tensors = encode(weight)
    notes.pop("fnuz_safe", None)
    notes.pop("global_rows", None)
    text = json.dumps({"version": VERSION, **notes, "data_shape": list(shape or weight.data.shape)})
    stored = {key_of(name, part): x.contiguous() for part, x in tensors.items()}
    return stored | {name: stored[name][..., None], key_of(name, NOTES): as_tensor(text)}


def as_tensor(text: str) -> Tensor:
    return torch.tensor(list(text.encode().ljust(NOTES_BYTES)), dtype=torch.uint8, device="cpu")


def read_notes(state: Mapping[str, Tensor], key: str) -> dict:
    try:
        if state[key].numel() > 8 * NOTES_BYTES:
            raise ValueError(f"it is over the limit of {8 * NOTES_BYTES} bytes")
        notes = json.loads(bytes(state[key].tolist()))
        if notes["version"] > VERSION:
            raise ValueError("it comes from a newer cutegemm, so upgrade")
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise ValueError(f"{key} does not describe a weight: {error}") from None
    return dict(notes)


def stored_names(state: Mapping[str, object]) -> list[str]:
    """The names of the quantised parameters in a state dict."""
    return [key.removesuffix(f".{NOTES}") for key in state if key.endswith(f".{NOTES}")]


def decode(state: Mapping[str, Tensor], name: str) -> tuple[Quantized, list[str]]:
    """Checks and returns the parameter with this name, together with its keys."""
    notes = read_notes(state, key_of(name, NOTES))
    try:
        keys = {part: key_of(name, part) for part in notes["dtypes"]}
        if lacking := [key for key in keys.values() if key not in state]:
            raise ValueError(f"{lacking[0]} is missing")
        tensors = {part: state[key] for part, key in keys.items()}
        if floats := [keys[part] for part, x in tensors.items() if x.is_floating_point()]:
            raise ValueError(f"{floats[0]} was converted to floats, but must keep its integers")
        tensors["data"] = tensors["data"].reshape(notes["data_shape"])
        found = template(cast(Notes, notes)).with_tensors(tensors).typed()
        if found.input_format not in (None, WEIGHT_ONLY):
            find_format(cast(str, found.input_format))
        weight = Quantized(
            found.data,
            found.scale,
            found.format.name,
            global_scale=found.global_scale,
            layout=notes["layout"],
            group_size=notes["group_size"],
            zero_point=found.zero_point,
            order=found.order,
        )
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{key_of(name, NOTES)} does not describe a weight: {error}") from None
    weight.parts = weight.parts._replace(
        input_format=found.input_format, input_amax=found.input_amax
    )
    return weight, [key_of(name, NOTES), *keys.values()]
