"""`save_pretrained` for any model that holds one of our layers.

A quantiser's hook cannot do this. It is not shown the caller's `state_dict`, it is not found when
only a part of the model was quantised, and transformers writes into the folder file by file.
"""

import inspect
import re
from collections import Counter
from collections.abc import Mapping
from copy import copy, deepcopy
from functools import wraps
from pathlib import Path
from typing import cast

from torch import Tensor
from transformers import PreTrainedModel

from cutegemm.core.files import staged_folder
from cutegemm.formats.checkpoints import state_dict
from cutegemm.hf.config import Config, forget_stored_config
from cutegemm.migrations.state_dicts import upgrade_state_dict
from cutegemm.nn import offload
from cutegemm.nn.holder import WeightHolder
from cutegemm.nn.linear import Linear, is_conv1d
from cutegemm.nn.weight import QuantizedWeight

# The files of a model's weights, with their variant. A save replaces all of one kind together.
WEIGHT_FILE = re.compile(
    r"(model|adapter_model)(\.[^.]+?)?(?:-\d+-of-\d+)?\.safetensors(?:\.index(\.[^.]+)?\.json)?"
)

_save = PreTrainedModel.save_pretrained


def twin_of(model: PreTrainedModel) -> PreTrainedModel:
    """A shallow copy, which takes the changes that saving makes, so the model stays as it is."""
    twin = copy(model)
    twin.config, twin.hf_quantizer = deepcopy(twin.config), None
    twin._weight_conversions = getattr(twin, "_weight_conversions", None) or None
    forget_stored_config(twin.config)
    return twin


def write_folder(twin: PreTrainedModel, folder: str | Path, **options: object) -> None:
    """transformers' own `save_pretrained`, which writes all its files or changes none."""
    if options.get("push_to_hub"):
        options.setdefault("repo_id", Path(folder).name)
    with staged_folder(Path(folder), _kind_of_weights, last="config.json") as draft:
        _save(twin, draft, **options)


def _kind_of_weights(name: str) -> tuple[str, str | None] | None:
    found = WEIGHT_FILE.fullmatch(name)
    return found and (found[1], found[2] or found[3])


@wraps(_save)
def _save_pretrained(self: PreTrainedModel, *arguments: object, **options: object) -> None:
    holders = {
        k: x for k, x in self.named_modules(remove_duplicate=False) if isinstance(x, WeightHolder)
    }
    if not holders:
        return _save(self, *arguments, **options)
    given = inspect.signature(_save).bind(self, *arguments, **options).arguments
    options = given.pop("kwargs", {}) | {k: x for k, x in given.items() if k != "self"}
    folder, twin = cast(str, options.pop("save_directory")), twin_of(self)
    state = _state(
        self, holders, cast(Mapping[str, Tensor] | None, options.pop("state_dict", None))
    )
    if names := state_dict.stored_names(state):
        twin.config.quantization_config = _config(self, holders, state, names)
        twin._weight_conversions = []  # transformers cannot rearrange stored bits
    if options.get("distributed_checkpoint"):  # every rank writes into the one folder
        return _save(twin, folder, state_dict=state, **options)
    return write_folder(twin, folder, state_dict=state, **options)


def _state(
    model: PreTrainedModel, holders: Mapping[str, WeightHolder], given: Mapping[str, Tensor] | None
) -> dict[str, Tensor]:
    """What the file is to hold, under the model's own names."""
    state = dict(model.state_dict() if given is None else given)
    upgrade_state_dict(state)
    for owner, holder in holders.items():
        for leaf in holder.weight_names():
            if (value := state.get(name := f"{owner}.{leaf}")) is None:
                continue
            if value.is_meta and leaf in holder.stored():
                value = offload.loaded(holder, leaf)
            if holder.is_stored(value):
                operand = cast(QuantizedWeight, value).stored()
                state |= state_dict.entries(name, operand, holder.activations)
            elif isinstance(holder, Linear) and is_conv1d(holder.plain_class):
                state[name] = value.T.contiguous() if value.shape == holder.weight.shape else value
    _separate_tied_parts(state)
    return state


def _separate_tied_parts(state: dict[str, Tensor]) -> None:
    """safetensors refuses shared memory, and transformers knows only of ties between weights."""
    seen = set()
    for name in state_dict.stored_names(state):
        parts = state_dict.read_notes(state, state_dict.key_of(name, state_dict.NOTES))["dtypes"]
        for key in (state_dict.key_of(name, part) for part in parts):
            if (address := state[key].untyped_storage().data_ptr()) in seen:
                state[key] = state[key].clone()
            seen.add(address)


def _config(
    model: PreTrainedModel,
    holders: Mapping[str, WeightHolder],
    state: Mapping[str, Tensor],
    names: list[str],
) -> Config:
    keys = (state_dict.key_of(name, state_dict.NOTES) for name in names)
    formats = Counter(state_dict.read_notes(state, key)["format"] for key in keys)
    usual = formats.most_common(1)[0][0]
    marks = (getattr(x, "hf_quantizer", None) for x in model.modules())
    own = next((x.quantization_config for x in marks if x is not None), None)
    config = copy(own) if isinstance(own, Config) else Config()
    if config.format != usual:
        config.format, config.group_size, config.symmetric = usual, None, True
    chosen = {name: x.activations for name, x in holders.items() if x.stored()}
    config.activations = Counter(chosen.values()).most_common(1)[0][0] if chosen else "auto"
    config.layer_activations = {k: x for k, x in chosen.items() if x != config.activations}
    return config


PreTrainedModel.save_pretrained = _save_pretrained
