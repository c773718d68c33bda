"""Turns a checkpoint's tensors into a transformers model's layers, as transformers reads them."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter, rename_source_key
from transformers.integrations.accelerate import get_device

from cutegemm.formats.checkpoints import files, schemes, state_dict
from cutegemm.formats.checkpoints.config import Config as CheckpointConfig
from cutegemm.formats.checkpoints.experts import joined, match_expert
from cutegemm.formats.checkpoints.files import Lazy
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.hf.accounting import check_is_ignored, check_is_values
from cutegemm.hf.config import METHOD, Config
from cutegemm.nn import experts, swap
from cutegemm.nn.conversion import Slot, Target, install, slots_of
from cutegemm.nn.holder import WeightHolder
from cutegemm.nn.summary import REASON
from cutegemm.nn.weight import QuantizedWeight

T = TypeVar("T")
# The endings of names that only a quantised checkpoint has.
MARKS = ".weight_scale", ".weight_scale_inv", ".weight_packed", ".qweight", ".SCB", "proj_blocks"
UNJOINED = "no one format holds all its experts, as when they have activation ordering"
UNPLACED = "the model has no such expert, or the checkpoint lacks the others of its layer"
REARRANGED = "transformers rearranges its weight as it loads"


@dataclass(frozen=True)
class Slice:
    """Stands for a slice of a file, which transformers reads when it comes to that parameter."""

    read: Callable[[], Tensor]

    def __getitem__(self, index: object) -> Tensor:
        return self.read()


class Loader(ConversionOps):
    """One load. transformers calls `convert` with each weight that is quantised, or will be."""

    def __init__(self, model: PreTrainedModel, config: Config) -> None:
        self.model, self.config, self.reasons = model, config, swap.left_out(model, config.skip)
        self.slots = slots_of(model)
        self.target = Target(config.format, config.group_size, config.symmetric)
        # The weights that are tied to something other than a linear layer.
        self.tied = {
            x for tie in swap.tied_names(model) if not tie <= self.slots.keys() for x in tie
        }
        self.is_saved = (config.checkpoint or {}).get("quant_method") == METHOD
        for slot in () if self.is_saved else self.slots.values():
            if why := self.target.misfit(slot):
                self.reasons.setdefault(slot.owner, why)
        self.chosen = {name for name, x in self.slots.items() if x.owner not in self.reasons}
        self.incoming: set[str] | None = None  # the weights that the checkpoint has quantised
        self.formats: set[str] = set()  # theirs
        self.error: ValueError | None = None
        self.device_map: dict | None = None
        self.offload_folder: str | None = None
        self.offload_index: dict[str, dict[str, str]] = {}
        self.activations_of = config.activations_finder()

    def handles(self, name: str) -> bool:
        if self.incoming:
            return name in self.incoming
        return bool(self.config.format) and not self.is_saved and name in self.chosen

    def read(self, state: dict[str, Tensor], mapping: list) -> Mapping[str, "Tensor | Slice"]:
        """Puts each quantised weight with its scales. transformers then treats it as a tensor."""
        self.incoming = set()
        config = CheckpointConfig(self.config.checkpoint or {}, "config.json")
        rename = _renamer(self.model, deepcopy(mapping))
        known = self.model.state_dict(keep_vars=True)
        has_marks = any(name.endswith((*MARKS, f".{state_dict.NOTES}")) for name in state)
        if not (has_marks or any(map(_may_be_codes, state.values()))):
            config.check()
            return state
        found = files.combine({name: x[...] for name, x in state.items()}, config)
        self._stack(found, mapping)
        result: dict[str, Tensor | Slice] = {}
        for name, value in found.items():
            target = rename(name)
            if isinstance(value, Tensor):
                if target in known or not schemes.is_spare(name, value):
                    check_is_values(name, value, known.get(target))
                    result[name] = value
                continue
            stem = name.removesuffix(".weight")  # a stack is a parameter of its own
            if target not in known and rename(stem) in known:
                name, target = stem, rename(stem)
            if match_expert(name) and target not in known:
                check_is_ignored(self.model, target, UNPLACED)
                continue
            result[name] = Slice(partial(self._read, value, self.slots.get(target)))
            self.incoming.add(target)
        return result

    def _stack(self, found: dict[str, Tensor | Lazy], mapping: list) -> None:
        # transformers undoes only the conversions that it has used, and `export` needs these.
        use, rename = _renamer(self.model, mapping), _renamer(self.model, deepcopy(mapping), True)
        shapes = {name: x.shape for name, x in self.slots.items() if x.is_stack}
        for stack, names in experts.stacks_in(self.model, shapes, found, rename).items():
            is_plain = all(isinstance(found[name], Tensor) for each in names for name in each)
            if not is_plain or rename(names[0][0]):  # or else transformers stacks them itself
                use(names[0][0])
                parts = [[found.pop(name) for name in each] for each in names]
                found[f"{stack}.weight"] = partial(_stacked, parts)

    def _read(self, lazy: Lazy, slot: Slot | None) -> Tensor:
        value = lazy()
        if isinstance(value, Quantized):
            self.formats.add(value.format)
            value = QuantizedWeight(value, torch.float32).detach()
        # transformers holds a stack that it is to rearrange as `[E, K, N]`.
        return value.mT if value.dim() == 3 and (slot is None or slot.is_transposed) else value

    def check(self) -> None:
        if self.error:
            raise self.error
        if self.config.format and self.formats and self.config.format not in self.formats:
            raise ValueError(
                f"The checkpoint is in {' and '.join(sorted(self.formats))} already. Leave out the "
                f"format, or load the 16-bit model to quantise it to {self.config.format}."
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
        """Returns the parameter's new value, after giving its slot a weight that is quantised."""
        slot, is_quantized = self.slots.get(name), isinstance(value, QuantizedWeight)
        if slot is None:
            shape, rows = tuple(self.model.get_parameter(name).shape), value
        else:  # the files hold a layer's quantised weight as `[N, K]`, even for a `Conv1D`
            shape = slot.shape
            rows = (
                value
                if type(value) is QuantizedWeight and not slot.is_stack
                else slot.as_rows(value)
            )
        if rows.shape != shape:
            raise ValueError(f"It is {list(rows.shape)}, but the model has {list(shape)}.")
        self.offload_index.pop(name, None)  # which points at the checkpoint's own file
        if slot is None or (weight := self._quantized(slot, rows)) is None:
            rows = cast(QuantizedWeight, rows).dequantize() if is_quantized else rows
            return (slot.as_rows(rows) if slot else rows).contiguous()
        install(self.model, slot, weight, value.dtype, self.activations_of(slot.owner))
        if self.device_map and get_device(self.device_map, name) == "disk":
            self._offload(slot)
        return cast(Tensor, getattr(self.model.get_submodule(slot.owner), slot.leaf))

    def _quantized(self, slot: Slot, rows: Tensor) -> Matrix | None:
        """The slot's quantised weight, or None if it is to hold plain values."""
        is_skipped = self.reasons.get(slot.owner) == swap.SKIPPED
        if type(rows) is QuantizedWeight and not is_skipped and slot.name not in self.tied:
            # The checkpoint's tensors map its file, and would change if it were overwritten.
            return rows.map_parts(torch.clone)
        if self.config.format and not self.incoming and slot.name in self.chosen:
            return self.target.convert(slot, rows)
        self.reasons.setdefault(slot.owner, UNJOINED if slot.is_stack else REARRANGED)
        return None

    def _offload(self, slot: Slot) -> None:
        if self.offload_folder is None:
            raise ValueError("The device map puts it on the disk. Pass offload_folder too.")
        module = self.model.get_submodule(slot.owner)
        weight = cast(QuantizedWeight, getattr(module, slot.leaf))
        file = str(Path(self.offload_folder, f"{slot.name}.safetensors"))
        save_file(entries := state_dict.entries(slot.name, weight.stored()), file)
        self.offload_index |= {x: {"safetensors_file": file, "weight_name": x} for x in entries}
        setattr(module, slot.leaf, QuantizedWeight(weight.map_parts(lambda x: x.to("meta"))))

    def finish(self) -> None:
        """Swaps the layers that transformers has since tied to a quantised one."""
        for slot in self.slots.values():
            module = self.model.get_submodule(slot.owner)
            weight = getattr(module, slot.leaf)
            if not isinstance(weight, QuantizedWeight):
                if slot.owner in self.reasons or self.incoming:
                    vars(module)[REASON] = self.reasons.get(slot.owner, swap.IN_CHECKPOINT)
            elif not isinstance(module, WeightHolder):
                install(self.model, slot, weight, weight.dtype, self.activations_of(slot.owner))
        for parameter in self.model.parameters():
            if parameter.is_cpu and type(parameter) is torch.nn.Parameter:
                parameter.data = parameter.data.clone()  # it may map the checkpoint's file


def _stacked(parts: list[list[Tensor | Lazy]]) -> Matrix:
    """One layer's experts, as plain values if no format holds them all."""
    weights = [list(map(files.value_of, each)) for each in parts]
    if (whole := joined(weights)) is not None:
        return whole
    values = ([x if isinstance(x, Tensor) else x.dequantize() for x in each] for each in weights)
    return torch.stack([torch.cat(each) for each in values])


def _may_be_codes(x: Tensor) -> bool:
    """It reads only the header of a file's tensor. Masks and positions are not codes."""
    if isinstance(x, Tensor):
        return schemes.is_code(x) and x.dtype not in (torch.bool, torch.int64)
    return x.get_dtype() not in ("F64", "F32", "F16", "BF16", "BOOL", "I64")


def _renamer(model: PreTrainedModel, mapping: list, as_it_is: bool = False) -> Callable[[str], str]:
    """Gives the model's name for a name in a checkpoint.

    With `as_it_is`, a tensor that transformers would rearrange gets an empty name.
    """
    state = model.state_dict()
    converters = [x for x in mapping if isinstance(x, WeightConverter)]
    renamings = [x for x in mapping if not isinstance(x, WeightConverter)]
    # Such a transpose leaves a tensor alone if it has the model's shape already.
    converters = [x for x in converters if not getattr(x.operations[0], "check_dims", False)]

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
