"""What `Linear` and a module of experts share: how they hold, move and store quantised weights."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Module

from cutegemm.core.checks import has_dtensor
from cutegemm.formats.checkpoints import state_dict
from cutegemm.formats.operand import WEIGHT_ONLY
from cutegemm.formats.quantized import Matrix, Quantized, as_quantized
from cutegemm.migrations.state_dicts import upgrade_state_dict
from cutegemm.nn import shards
from cutegemm.nn.offload import read_quantized_weights
from cutegemm.nn.weight import QuantizedTranspose, QuantizedWeight, is_whole
from cutegemm.stages import QuantizeInput

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Holder = TypeVar("Holder", bound="WeightHolder")

# These run when a module first holds a quantised weight, so that an import changes nothing.
on_first_weight: list[Callable[[], object]] = []
on_sharding: list[Callable[[Module], object]] = []  # these let go of a module's whole weight


class WeightHolder(Module):
    activations: str | None = "auto"

    def weight_names(self) -> tuple[str, ...]:
        """The parameters that may be quantised."""
        raise NotImplementedError

    def holds_transposes(self) -> bool:
        """Whether those are `[..., K, N]`."""
        return False

    def is_stored(self, weight: object) -> bool:
        """Whether it shows all of a quantised weight, in this module's orientation."""
        return (
            isinstance(weight, QuantizedTranspose) if self.holds_transposes() else is_whole(weight)
        )

    def stored(self) -> dict[str, QuantizedWeight]:
        found = ((name, self._parameters.get(name)) for name in self.weight_names())
        return {name: cast(QuantizedWeight, x) for name, x in found if self.is_stored(x)}

    def matrix(self, name: str) -> Matrix:
        """A weight as `[..., N, K]`. One that was replaced, as by an adapter, is a tensor."""
        if self.is_stored(weight := getattr(self, name)):
            return cast(QuantizedWeight, weight).whole()
        return cast(Tensor, weight.mT if self.holds_transposes() else weight)

    def hold(
        self, name: str, weight: Quantized | QuantizedWeight, dtype: torch.dtype | None
    ) -> None:
        """Makes a weight of `[..., N, K]` a parameter, once it pairs with the activations."""
        new = self._as_parameter(weight, dtype)
        QuantizeInput(self.activations).name_for(new.stored())
        setattr(self, name, new)
        self._prepare(new)

    def _as_parameter(
        self, weight: Quantized | QuantizedWeight, dtype: torch.dtype | None
    ) -> QuantizedWeight:
        is_one = isinstance(weight, QuantizedWeight) and isinstance(weight, torch.nn.Parameter)
        new = cast(QuantizedWeight, weight) if is_one else QuantizedWeight(weight, dtype)
        return QuantizedWeight(cast(QuantizedWeight, new.mT)) if self.holds_transposes() else new

    def _prepare(self, weight: QuantizedWeight) -> None:
        if (new := weight.prepared(self.activations, weight.device)) is not weight:
            weight.data = new  # other layers may share it

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(value, QuantizedWeight):
            value = value.requires_grad_(value.requires_grad)  # a parameter warns, and stays frozen
            _note_a_weight()
        elif name == "_hf_hook":
            for each in self.stored():
                read_quantized_weights(value, self, each)
        super().__setattr__(name, value)  # type: ignore[arg-type]

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        """Both `parallelize_module` and `fully_shard` give a module its shards through this."""
        if has_dtensor(param) and name in self.weight_names():
            shards.keep_quantized(self._parameters.get(name), cast("DTensor", param))
            if shards.quantized_shard(param) is not None:
                cast(Tensor, param).requires_grad_(False)
                for forget in on_sharding:
                    forget(self)
        super().register_parameter(name, param)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        _note_a_weight()

    def _apply(self: Holder, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Holder:
        """A quantised weight's tensors are moved as integer buffers would be."""
        weights = self.stored()
        for name, weight in weights.items():
            dtype = fn(torch.empty(0, dtype=weight.dtype, device=weight.device)).dtype
            with torch.no_grad():
                new = weight.map_parts(fn, dtype)
            if new.is_meta == weight.is_meta:
                weight.data = new
            else:  # torch makes a new parameter here too
                weights[name] = QuantizedWeight(new)
        self._parameters.update(dict.fromkeys(weights))
        try:
            return cast(Holder, super()._apply(fn, recurse))
        finally:
            self._parameters.update(weights)  # type: ignore[arg-type]
            for weight in weights.values():
                self._prepare(weight)

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        """`keep_vars` asks for the parameters themselves."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in () if keep_vars else self.weight_names():
            if self.is_stored(weight := self._parameters.get(name)):
                operand = cast(QuantizedWeight, weight).stored()
                destination |= state_dict.entries(prefix + name, operand, self.activations)
            elif shards.quantized_shard(weight) is not None:
                sharded = cast("DTensor", weight)
                destination |= shards.entries(prefix + name, sharded, self.activations)
            elif isinstance(weight, QuantizedWeight):
                destination[prefix + name] = weight.dequantize()

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: object) -> None:
        """A stored weight brings its own format. Its bytes are never read as another's."""
        upgrade_state_dict(state)
        for name in self.weight_names():
            key = prefix + name
            if (
                key in state
                and shards.quantized_shard(own := self._parameters.get(name)) is not None
            ):
                for each in shards.load(key, cast("DTensor", own), self.activations, state):
                    del state[each]
                state[key] = cast(Tensor, own)
            elif key in state and state_dict.key_of(key, state_dict.NOTES) in state:
                stored, keys = state_dict.decode(state, key)
                for each in keys:
                    del state[each]
                state[key] = self._make_room(name, stored, key)
            elif self.is_stored(given := state.get(key)):
                state[key] = self._make_room(name, cast(QuantizedWeight, given).whole(), key)
            elif key in state and (name in self.stored() or not state[key].is_floating_point()):
                raise ValueError(
                    f"{key}.{state_dict.NOTES} is missing, so {key} is not one of ours. Load it "
                    "before quantising, or use quantize_model(model, weights=load(path))."
                )
        super()._load_from_state_dict(state, prefix, *rest)

    def _make_room(self, name: str, stored: Quantized, key: str) -> QuantizedWeight:
        """Gives the parameter the stored weight's format, and returns what to copy into it."""
        old = getattr(self, name)
        # Where the file only repeats this module's choice, the weight can keep its memory.
        declared, amax = stored.inputs or (None, None)
        if self.is_stored(old) and amax is None and declared == (self.activations or WEIGHT_ONLY):
            stored = as_quantized(stored.parts._replace(input_format=old.stored().input_format))
        new = self._as_parameter(stored, old.dtype)
        if new.shape != old.shape:
            raise ValueError(f"{key} is {list(new.shape)}, not {list(old.shape)}.")
        new = new.prepared(self.activations, old.device)
        if not (self.is_stored(old) and old.key == new.key):
            empty = new.map_parts(partial(torch.zeros_like, device=old.device))
            if isinstance(old, QuantizedWeight):  # other layers may share it
                old.data = empty
            else:
                setattr(self, name, QuantizedWeight(empty))
        return new


def _note_a_weight() -> None:
    while on_first_weight:
        on_first_weight.pop()()
