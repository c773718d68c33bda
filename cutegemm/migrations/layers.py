"""Version 1 of a pickled layer, which held its weight as notes and buffers, with no dtype."""

import json
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from cutegemm.migrations.state_dicts import PARTS, upgraded_notes


def upgrade_layer(state: dict[str, object], make_weight: Callable[..., Tensor]) -> None:
    """`make_weight` takes a weight's key, its parts and its dtype."""
    notes, _ = state.pop("_notes", None), state.pop("_stored", None)
    if isinstance(notes, dict):
        buffers, parameters = cast(dict, state["_buffers"]), cast(dict, state["_parameters"])
        parts = {new: x for old, new in PARTS.items() if (x := buffers.pop(old, None)) is not None}
        dtype = getattr(parameters.get("bias"), "dtype", torch.bfloat16)
        parameters["weight"] = make_weight(json.dumps(upgraded_notes(notes)), parts, dtype)
