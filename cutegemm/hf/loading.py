"""Turns a checkpoint's tensors into a transformers model's layers, as transformers reads them."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import TypeVar, cast

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter, rename_source_key
from transformers.integrations.accelerate import get_device

from cutegemm.formats.checkpoints import files, schemes, state_dict
from cutegemm.formats.checkpoints.config import Config as CheckpointConfig
from cutegemm.formats.checkpoints.experts import EXPERT_WEIGHT
from cutegemm.formats.descriptors import find_format
from cutegemm.formats.quantized import Quantized
from cutegemm.hf.config import METHOD, Config
from cutegemm.nn import experts, swap
from cutegemm.nn.linear import convert, is_linear, is_transposed, weight_of
from cutegemm.nn.summary import REASON
from cutegemm.nn.weight import QuantizedWeight

T = TypeVar("T")
# The endings of names that only a quantised checkpoint has.
MARKS = ".weight_scale", ".weight_scale_inv", ".weight_packed", ".qweight", ".SCB", "proj_blocks"
UNJOINED = "no one format holds all its experts, as when their global scales or orders differ"


class Loader(ConversionOps):
    """One load. transformers calls `convert` with each weight that is quantised, or will be."""

    def __init__(self, model: PreTrainedModel, config: Config) -> None:
        self.model, self.config, self.reasons = model, config, swap.left_out(model, config.skip)
        layers = swap.linear_layers(model)
        self.layers = set(map(swap.weight_name, layers))
        # The weights that are tied to something other than a linear layer.
        self.tied = {x for tie in swap.tied_names(model) if not tie <= self.layers for x in tie}
        self.is_saved = (config.checkpoint or {}).get("quant_method") == METHOD
        for name, layer in layers.items():
            if config.format and not self.is_saved and name not in self.reasons:
                try:
                    find_format(config.format).check_k(weight_of(layer).shape[1])
                except ValueError:
                    group = find_format(config.format).k_multiple
                    self.reasons[name] = f"{config.format} needs K to be a multiple of {group}"
        self.stacks = experts.stack_shapes(model).keys()
        for name, module in experts.expert_modules(model).items():
            if (
                config.format
                and not self.is_saved
                and (why := experts.misfit(module, config.format))
            ):
                self.reasons.setdefault(name, why)
        self.chosen = self.layers - set(map(swap.weight_name, self.reasons))
        self.chosen |= {x for x in self.stacks if x.rpartition(".")[0] not in self.reasons}
        self.incoming: set[str] | None = None  # the weights that the checkpoint has quantised
        self.error: ValueError | None = None
        self.device_map: dict | None = None
        self.offload_folder: str | None = None
        self.offload_index: dict[str, dict[str, str]] = {}

    def handles(self, name: str) -> bool:
        if self.incoming:
            return name in self.incoming
        return bool(self.config.format) and not self.is_saved and name in self.chosen

    def read(self, state: dict[str, Tensor], mapping: list) -> dict[str, Tensor]:
        """Joins each quantised weight with its scales. transformers then treats it as a tensor."""
        self.incoming = set()
        config = CheckpointConfig(self.config.checkpoint or {}, "config.json")
        if not any(name.endswith((*MARKS, f".{state_dict.NOTES}")) for name in state):
            config.check()
            return state
        found = files.combine({name: x[...] for name, x in state.items()}, config)
        rename, known = _renamer(self.model, mapping), self.model.state_dict()
        found, result = (
            experts.with_stacks(self.model, found, _renamer(self.model, mapping, True)),
            {},
        )
        for name, value in found.items():
            if isinstance(value, Quantized):
                result[name] = QuantizedWeight(value, torch.float32).detach()
                if len(value.shape) == 3:
                    stack, name = result.pop(name), name.removesuffix(".weight")
                    result[name] = stack.mT if self._is_transposed(rename(name)) else stack
                elif EXPERT_WEIGHT.fullmatch(name) and rename(name) not in known:
                    raise ValueError(f"{name} has no place in the model, because {UNJOINED}.")
                self.incoming.add(rename(name))
            elif rename(name) in known or not schemes.is_spare(name, value):
                result[name] = value
        formats = {x.format for x in found.values() if isinstance(x, Quantized)}
        if self.config.format and formats and self.config.format not in formats:
            raise ValueError(
                f"The checkpoint is in {' and '.join(sorted(formats))} already. Leave out the "
                f"format, or load the 16-bit model to quantise it to {self.config.format}."
            )
        return result

    def _is_transposed(self, name: str) -> bool:
        """Whether the model holds a stack as `[E, K, N]`, as gpt-oss does."""
        return name not in self.stacks or experts.is_transposed(
            experts.owner_of(self.model, name)[0]
        )

    def convert(
        self, tensors: dict[str, Tensor | list[Tensor]], missing_keys: set[str], **_: object
    ) -> dict[str, Tensor]:
        result = {}
        for name, value in tensors.items():
            try:
                weight = self._place(name, value[0] if isinstance(value, list) else value)
            except ValueError as error:  # transformers would only log it
                self.error = self.error or ValueError(f"{name}: {error}")
                continue
            if isinstance(weight, QuantizedWeight) and weight.is_meta:
                missing_keys.discard(name)
            else:
                result[name] = weight
        return result

    def _place(self, name: str, value: Tensor) -> Tensor:
        """Returns the parameter's new value, after swapping its layer if that is quantised."""
        layer_name = name.rpartition(".")[0]
        layer, old = self.model.get_submodule(layer_name), self.model.get_parameter(name)
        if name in self.stacks:
            return self._place_stack(name, value)
        operand = value.operand if isinstance(value, QuantizedWeight) else None
        if is_transposed(layer) and name in self.layers:
            value, old = value if operand else value.T, old.T
        if value.shape != old.shape:
            raise ValueError(f"It is {list(value.shape)}, but the model has {list(old.shape)}.")
        self.offload_index.pop(name, None)  # which points at the checkpoint's own file
        if operand and not operand.transposed and self._can_stay_quantized(name):
            # The checkpoint's tensors map its file, and would change if it were overwritten.
            weight: Tensor = QuantizedWeight(operand, value.dtype).map_parts(torch.clone)
        elif self.config.format and not self.incoming and name in self.chosen:
            config = self.config
            quantized = convert(value, self.config.format, config.group_size, config.symmetric)
            weight = QuantizedWeight(cast(Quantized, quantized), value.dtype)
        else:
            if is_linear(layer) and layer_name not in self.reasons:
                self.reasons[layer_name] = "transformers rearranges its weight as it loads"
            value = value.dequantize() if isinstance(value, QuantizedWeight) else value
            return (value.T if is_transposed(layer) else value).contiguous()
        activations = self.config.activations_of(layer_name)
        new = swap.swapped(layer, weight, value.dtype, activations)
        self.model.set_submodule(layer_name, new)
        if self.device_map and get_device(self.device_map, name) == "disk":
            self._offload(layer_name, new, "weight")
        return new.weight

    def _place_stack(self, name: str, value: Tensor) -> Tensor:
        (module, leaf), owner, config = (
            experts.owner_of(self.model, name),
            name.rpartition(".")[0],
            self.config,
        )
        if value.shape != (shape := getattr(module, leaf).shape):
            raise ValueError(f"It is {list(value.shape)}, but the model has {list(shape)}.")
        self.offload_index.pop(name, None)
        rows = value.mT if experts.is_transposed(module) else value
        if type(rows) is QuantizedWeight and self.reasons.get(owner) != swap.SKIPPED:
            weight = rows.map_parts(torch.clone).whole()
        elif config.format and not self.incoming and name in self.chosen:
            weight = cast(
                Quantized, convert(rows, config.format, config.group_size, config.symmetric)
            )
        else:
            self.reasons.setdefault(owner, UNJOINED)
            return (
                value.dequantize() if isinstance(value, QuantizedWeight) else value
            ).contiguous()
        experts.hold(module, leaf, weight, config.activations_of(owner), value.dtype)
        if self.device_map and get_device(self.device_map, name) == "disk":
            self._offload(name, module, leaf)
        return getattr(module, leaf)

    def _can_stay_quantized(self, name: str) -> bool:
        is_skipped = self.reasons.get(name.rpartition(".")[0]) == swap.SKIPPED
        return name in self.layers and not is_skipped and name not in self.tied

    def _offload(self, prefix: str, layer: Module, leaf: str) -> None:
        if self.offload_folder is None:
            raise ValueError("The device map puts it on the disk. Pass offload_folder too.")
        weight = cast(QuantizedWeight, getattr(layer, leaf))
        file = str(Path(self.offload_folder, f"{prefix}.safetensors"))
        save_file({name: x.data for name, x in weight.parts.items()}, file)
        for name in weight.parts:
            entry = {"safetensors_file": file, "weight_name": name}
            self.offload_index[f"{prefix}.{name}"] = entry
        setattr(layer, leaf, QuantizedWeight(weight.map_parts(lambda x: x.to("meta"))))

    def finish(self) -> None:
        """Swaps the layers that transformers has since tied to a quantised one."""
        for name, layer in swap.linear_layers(self.model).items():
            weight = layer.weight
            if isinstance(weight, QuantizedWeight) and not hasattr(layer, "operand"):
                new = swap.swapped(layer, weight, weight.dtype, self.config.activations_of(name))
                self.model.set_submodule(name, new)
            elif not isinstance(weight, QuantizedWeight) and (
                name in self.reasons or self.incoming
            ):
                vars(layer)[REASON] = self.reasons.get(name, swap.IN_CHECKPOINT)
        for name, module in experts.expert_modules(self.model).items():
            if name in self.reasons or self.incoming:
                vars(module)[REASON] = self.reasons.get(name, swap.IN_CHECKPOINT)
        for parameter in self.model.parameters():
            if parameter.is_cpu and type(parameter) is torch.nn.Parameter:
                parameter.data = parameter.data.clone()  # it may map the checkpoint's file


def _renamer(model: PreTrainedModel, mapping: list, as_it_is: bool = False) -> Callable[[str], str]:
    """Gives the model's name for a name in a checkpoint.

    With `as_it_is`, a tensor that transformers would rearrange gets an empty name.
    """
    mapping, state = deepcopy(mapping), model.state_dict()
    converters = [x for x in mapping if isinstance(x, WeightConverter)]
    renamings = [x for x in mapping if not isinstance(x, WeightConverter)]

    def rename(name: str) -> str:
        prefix = model.base_model_prefix
        new, converter = rename_source_key(name, renamings, converters, prefix, state)
        if as_it_is and converter:
            return ""
        return name if new not in state and name in state else str(new)

    return rename


def renamed(model: PreTrainedModel, weights: Mapping[str, T]) -> dict[str, T]:
    """A checkpoint under the model's own names. Those that need converting keep theirs."""
    mapping = get_model_conversion_mapping(model)
    rename = _renamer(model, [x for x in mapping if not isinstance(x, WeightConverter)])
    return {rename(name): value for name, value in weights.items()}


def compute_meta_buffers(model: PreTrainedModel) -> None:
    """Computes the buffers that no checkpoint holds, such as rotary frequencies."""
    saved = model.state_dict().keys()
    modules = dict(model.named_modules())
    # A later model in this order lies inside an earlier one, and knows its own modules best.
    models = [x for x in modules.values() if isinstance(x, PreTrainedModel)]
    owners = {module: each for each in models for module in each.modules()}
    for prefix, module in modules.items():
        buffers = module.named_buffers(recurse=False)
        empty = {k: x for k, x in buffers if x.is_meta and f"{prefix}.{k}".lstrip(".") not in saved}
        for name, buffer in empty.items():
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        if empty:
            with torch.no_grad():
                owners[module]._init_weights(module)
