"""The KV cache of the steps after a prompt. Its tensors stay in place, as a CUDA graph needs."""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

from torch import Tensor
from torch.nn import Module
from transformers import Cache, DynamicCache, StaticLayer

from cutegemm.core.torch_private import version_of
from cutegemm.formats.operand import Operand
from cutegemm.hf.cache import Fp8Cache, Fp8Layer

Caches = tuple[Tensor, Tensor, Tensor | None, Tensor | None]  # keys, values and their scales


class StepLayer(StaticLayer):
    """It takes one token at a time. The loop advances the position, which all layers share."""

    keys: Tensor  # [B, H, capacity, D]
    values: Tensor

    def __init__(self, position: Tensor, capacity: int) -> None:
        super().__init__(capacity)
        self.cumulative_length, self.is_initialized = position, True

    def hold(self, keys: Tensor, values: Tensor, end: int, capacity: int) -> None:
        """Copies these to just before `end`. A sliding window has dropped any earlier ones."""
        self.max_cache_len, held = capacity, []
        for x in (keys, values):
            held.append(x.new_zeros(*x.shape[:2], capacity, x.shape[3]))
            held[-1][:, :, end - x.shape[2] : end] = x
        self.keys, self.values = held

    def update(
        self, keys: Tensor, values: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self.cumulative_length.view(1), keys)
        self.values.index_copy_(2, self.cumulative_length.view(1), values)
        return self.keys, self.values

    def for_decoding(self) -> Caches | None:
        """Its tensors, for a `decode_attention` that appends to them itself."""
        return self.keys.transpose(1, 2), self.values.transpose(1, 2), None, None


class Fp8StepLayer(StepLayer):
    """It works on the tensors of the user's own layer."""

    def __init__(self, position: Tensor, layer: Fp8Layer) -> None:
        super().__init__(position, layer.max_cache_len)
        self.layer = layer

    def update(
        self, keys: Tensor, values: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        return self.layer.append(keys, values, self.cumulative_length + 1)

    def for_decoding(self) -> Caches | None:
        return self.layer.caches() if self.layer.offset is None else None


class StepCache(Cache):
    """It takes over from the cache that holds the prompt, and hands the new keys back to it."""

    def __init__(
        self,
        source: DynamicCache | Fp8Cache,
        position: Tensor,
        length: int,
        capacity: int,
        keeps: bool,
        chain: Sequence[Module],
    ) -> None:
        """Unless it `keeps` the source, that is emptied a layer at a time.

        Each decoder layer of `chain` may normalise the input of the one that follows it.
        """
        self.source, self.start, self.position, layers = source, length, position, []
        for each in source.layers:
            if isinstance(each, Fp8Layer):
                layers.append(cast(StepLayer, Fp8StepLayer(position, each)))
                continue
            layers.append(layer := StepLayer(position, capacity))
            layer.hold(each.keys, each.values, length, capacity)
            held = slice(length - each.keys.shape[2], length)
            own = layer.keys[:, :, held], layer.values[:, :, held]
            each.keys, each.values = own if keeps else (None, None)
        super().__init__(layers=layers)
        self.following = dict(pairwise(chain))
        self.inputs: dict[Module, tuple[Tensor, int, Operand]] = {}

    def leave_input(self, layer: Module, x: Tensor, normalized: Operand) -> None:
        """Keeps what a layer's first norm makes of `x`, which the layer before has computed."""
        self.inputs[layer] = x, version_of(x), normalized

    def take_input(self, layer: Module, x: Tensor) -> Operand | None:
        """It gives None if the model has replaced or changed `x` between the two layers."""
        left, version, normalized = self.inputs.pop(layer, (None, 0, None))
        return normalized if left is x and version == version_of(x) else None

    def grow(self, length: int, capacity: int) -> None:
        for layer in self.layers:
            layer.hold(layer.keys[:, :, :length], layer.values[:, :, :length], length, capacity)

    def hand_back(self, length: int) -> None:
        for index, layer in enumerate(self.layers):
            if isinstance(layer, Fp8StepLayer):
                layer.layer.cumulative_length.fill_(length)
            else:
                new = (x[:, :, self.start : length] for x in (layer.keys, layer.values))
                self.source.update(*new, index)
