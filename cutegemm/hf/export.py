"""Writes a transformers model in compressed-tensors' layout."""

import json
import os
import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from cutegemm.formats.checkpoints import compressed, state_dict
from cutegemm.formats.checkpoints.servers import as_served
from cutegemm.hf.experts import split_for_export
from cutegemm.hf.saving import twin_of, write_folder
from cutegemm.nn import experts, offload, swap
from cutegemm.nn.holder import WeightHolder
from cutegemm.nn.linear import Linear, is_conv1d
from cutegemm.nn.weight import QuantizedWeight
from cutegemm.stages import QuantizeInput

WHOLE_STACKS = (
    "compressed-tensors has no layout for this model's experts, which its files hold in whole "
    "stacks, so they are exported in 16 bits. save_pretrained keeps them quantised."
)


def write(model: Module, folder: str) -> None:
    layers = _quantized_layers(model)
    source = Path(cast(PreTrainedModel, model).name_or_path or os.devnull)
    if source.is_dir() and Path(folder).exists() and source.samefile(folder):
        raise ValueError(f"The model was loaded from {folder}. Export it to another folder.")
    twin = twin_of(model)
    vars(twin).pop("hf_device_map", None)
    stacks = {k: x for k, x in model.named_modules() if isinstance(x, experts.Experts)}
    pieces = {name: split_for_export(twin, name, module) for name, module in stacks.items()}
    state, names = _as_in_a_16_bit_file(
        twin, layers, {stacks[k]: bool(x) for k, x in pieces.items()}
    )

    ignore = [k for k, x in twin.named_modules() if isinstance(x, torch.nn.Linear)]
    embeddings = {x.weight.data_ptr() for x in twin.modules() if isinstance(x, torch.nn.Embedding)}
    ignore += [
        key.removesuffix(".weight")
        for key, x in state.items()
        if key.endswith(".weight") and x.dim() == 2 and x.data_ptr() not in embeddings
    ]
    ignore += _plain_experts(twin, state, [k for k, x in pieces.items() if x])
    targets: dict[str, list[str]] = defaultdict(list)  # by config group, as JSON
    weights = {
        name: (cast(QuantizedWeight, state.pop(f"{names[name]}.weight")).whole(), layer.activations)
        for name, layer in layers.items()
    }
    for owner, split in pieces.items():
        weights |= {name: (x, stacks[owner].activations) for name, x in (split or {}).items()}
        names |= {name: name for name in split or {}}
    shared = compressed.with_shared_global_scales({names[k]: x for k, (x, _) in weights.items()})
    for name, (_, chosen) in weights.items():
        weight = shared[names[name]]
        activations, format = QuantizeInput(chosen).name_for(weight.parts), weight.parts.format
        if activations == "auto":  # few GPUs have an MMA for MX, and a declared format binds all
            activations = None if format.microscaled else format.auto_activations
        try:
            weight = as_served(names[name], weight, activations, name not in layers)
            group, tensors = compressed.encode(weight, activations)
        except ValueError as error:
            raise ValueError(f"{name}: {error} save_pretrained can store it as it is.") from None
        # Copies, because safetensors refuses the shared memory of tied layers.
        state |= {f"{names[name]}.{k}": x.to("cpu", copy=True) for k, x in tensors.items()}
        targets[json.dumps(group)] += dict.fromkeys([name, names[name]])

    twin.config.quantization_config = _config(targets, set(ignore) - {*layers, *names.values()})
    write_folder(twin, folder, state_dict=state, save_original_format=False)


def _plain_experts(model: Module, state: dict[str, Tensor], split: list[str]) -> list[str]:
    """Names for `ignore`. A server asks for whole stacks by the names of their experts' layers."""
    plain = experts.expert_modules(model).keys() - set(split)
    stacks = (key.rpartition(".")[0] for key, x in state.items() if x.dim() == 3)
    owners = plain | {name for name in stacks if name.endswith("experts")}
    return [*owners, *(rf"re:{re.escape(name)}\..*" for name in owners)]


def _quantized_layers(model: Module) -> dict[str, Linear]:
    names = [name for name, _ in model.named_modules()]
    if any(swap.matches(name, swap.ADAPTER_NAMES) for name in names):
        raise ValueError("The model has PEFT adapters. Export model.merge_and_unload() instead.")
    if not isinstance(model, PreTrainedModel):
        raise TypeError("export takes a transformers model. For another, save its state_dict().")
    layers = {k: x for k, x in swap.linear_layers(model).items() if isinstance(x, Linear)}
    if name := next((k for k, x in layers.items() if is_conv1d(x.plain_class)), None):
        raise ValueError(
            f"{name} is a Conv1D, which compressed-tensors does not load. Use save_pretrained."
        )
    layers = {k: x for k, x in layers.items() if type(x.weight) is QuantizedWeight}
    if not layers and not any(isinstance(x, experts.Experts) for x in model.modules()):
        raise ValueError("The model has no quantised layer. Call cutegemm.quantize_model first.")
    return layers


def _as_in_a_16_bit_file(
    model: PreTrainedModel, layers: dict[str, Linear], is_split: dict[experts.Experts, bool]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The state, with each quantised weight as one tensor; and the layers' names in it.

    It leaves out the experts that `is_split`, and has the values of any others.
    """
    state, stored = {}, set()
    for name, module in model.named_modules(remove_duplicate=False):
        for leaf, weight in module.stored().items() if isinstance(module, WeightHolder) else ():
            key = f"{name}.{leaf}"
            stored |= {state_dict.key_of(key, x) for x in (*weight.parts, state_dict.NOTES)}
            if isinstance(module, experts.Experts) and not is_split[module]:
                warnings.warn(WHOLE_STACKS, stacklevel=1)
                state[key] = offload.loaded(module, leaf).dequantize().contiguous().cpu()
    for key, value in model.state_dict().items():
        if key not in stored:
            owner, _, leaf = key.rpartition(".")
            is_away = value.is_meta
            state[key] = offload.loaded(model.get_submodule(owner), leaf).data if is_away else value
    state = remove_tied_weights_from_state_dict(state, model)
    weights = {name: offload.loaded(layer, "weight").detach() for name, layer in layers.items()}
    state |= {f"{name}.weight": weight for name, weight in weights.items()}
    renamed = revert_weight_conversion(model, state)
    keys = {id(x): key for key, x in renamed.items()}
    if all(id(weight) in keys for weight in weights.values()):
        return renamed, {name: keys[id(x)].removesuffix(".weight") for name, x in weights.items()}
    # The file would join or split a quantised weight. transformers reads its own names too.
    return state, {name: name for name in layers}


def _config(targets: dict[str, list[str]], ignore: set[str]) -> dict[str, object]:
    groups = [
        json.loads(group) | {"targets": names if len(targets) > 1 else ["Linear"]}
        for group, names in targets.items()
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": sorted(ignore),
    }
