"""Version 1 of a state dict, whose keys lay beside `weight` and whose data kept its shape."""

import json

from torch import Tensor, tensor, uint8

PARTS = {
    "weight": "data",
    "weight_scale": "scale",
    "weight_scale_2": "global_scale",
    "input_amax": "input_amax",
    "weight_zero_point": "zero_point",
    "weight_order": "order",
}
NOTES = "quantization"
VERSION_1 = b'{"version": 1,'


def upgraded_notes(notes: dict) -> dict:
    """The notes of version 2, less their version and shape."""
    kept = {name: x for name, x in notes.items() if name not in ("version", "data_shape")}
    order = ("data", "scale", "global_scale", "zero_point", "order", "input_amax")
    dtypes = {PARTS[name]: x for name, x in notes["dtypes"].items()}
    return kept | {"dtypes": {name: dtypes[name] for name in order if name in dtypes}}


def upgrade_state_dict(state: dict[str, Tensor]) -> None:
    """Renames the keys of each weight in version 1, in place."""
    for key in [key for key in state if key.rpartition(".")[2] == NOTES]:
        stored, prefix = state[key], key.removesuffix(NOTES)
        if stored.dtype != uint8 or bytes(stored.flatten()[: len(VERSION_1)].tolist()) != VERSION_1:
            continue
        try:
            notes = json.loads(bytes(stored.tolist()))
            if lacking := [prefix + x for x in notes["dtypes"] if prefix + x not in state]:
                raise ValueError(f"{lacking[0]} is missing")
            shape = notes.get("data_shape") or list(state[f"{prefix}weight"].shape)
            text = json.dumps({"version": 2, **upgraded_notes(notes), "data_shape": shape})
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ValueError(f"{key} does not describe a weight: {error}") from None
        # A stack of experts had a prefix of its own.
        name = prefix[:-1] if len(shape) == 3 else f"{prefix}weight"
        parts = {PARTS[old]: state.pop(prefix + old) for old in notes["dtypes"]}
        del state[key]
        state[name] = parts.pop("data")
        state |= {f"{name}.{part}": x for part, x in parts.items()}
        state[f"{name}.{NOTES}"] = tensor(list(text.encode()), dtype=uint8, device="cpu")
