"""Layers that accelerate has offloaded. Their weights are on the meta device between calls."""

from collections.abc import Iterator, Mapping
from copy import copy
from typing import Protocol, cast

import torch
from torch import Tensor

from cutegemm.formats.checkpoints import state_dict
from cutegemm.nn.weight import KINDS, QuantizedWeight, wrap

HOOK_ATTRIBUTES = "_hf_hook", "_old_forward", "forward"  # what accelerate sets on a module


class OffloadHook(Protocol):
    weights_map: Mapping[str, Tensor] | None


class _AssembledWeights(Mapping[str, Tensor]):
    """accelerate offloads a state dict, so it would take a weight's bits for its values."""

    def __init__(self, state: Mapping[str, Tensor], name: str, like: QuantizedWeight) -> None:
        self.state, self.name, self.key = state, name, like.key
        self.dtype, self.geometry, self.data_shape = like.dtype, like.geometry(), like.bits.shape

    def __getitem__(self, name: str) -> Tensor:
        data = self.state[name]
        if (
            name != self.name or data.is_floating_point()
        ):  # a hook may collect the parameters itself
            return data
        names = (part for part in KINDS[self.key].parts if part != "data")
        parts = {part: self.state[state_dict.key_of(name, part)] for part in names}
        return wrap(
            self.key, parts | {"data": data.view(self.data_shape)}, self.dtype, self.geometry
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self.state)

    def __len__(self) -> int:
        return len(self.state)


def offload_hooks(hook: object) -> list[OffloadHook]:
    """Those in a module's `_hf_hook`, which may be a sequence of hooks."""
    hooks = getattr(hook, "hooks", [hook])
    return [cast(OffloadHook, x) for x in hooks if getattr(x, "offload", False)]


def read_quantized_weights(hook: object, layer: torch.nn.Module, name: str) -> None:
    """Makes a hook that is being attached to a layer give it whole quantised weights."""
    if isinstance(weight := getattr(layer, name), QuantizedWeight):
        for each in offload_hooks(hook):
            each.weights_map = _AssembledWeights(each.weights_map or {}, name, weight)


def loaded(layer: torch.nn.Module, name: str) -> Tensor:
    """One of a module's own tensors, read from where it was offloaded to if need be."""
    value = getattr(layer, name)
    for hook in offload_hooks(getattr(layer, "_hf_hook", None)):
        if value is not None and value.is_meta and hook.weights_map is not None:
            found = hook.weights_map[name]
            found = found if found.dtype == value.dtype else found.to(value.dtype)
            return torch.nn.Parameter(found, value.requires_grad)
    return cast(Tensor, value)


def move_hook(old: torch.nn.Module, new: torch.nn.Module) -> None:
    """Gives a layer's replacement its hook, which offloads the new tensors to the CPU."""
    if not hasattr(old, "_hf_hook"):
        return
    from accelerate.hooks import add_hook_to_module

    for hook in map(copy, getattr(old._hf_hook, "hooks", [old._hf_hook])):
        for each in offload_hooks(hook):
            each.weights_map = None
        add_hook_to_module(new, hook, append=True)
