"""The one conversion of a model's weights, for `quantize_model` and the transformers loader."""

from collections.abc import Iterable
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Module

from cutegemm.formats.checkpoints.schemes import NVFP4_RANGE, joined_with
from cutegemm.formats.descriptors import MIN_AMAX, find_format
from cutegemm.formats.numeric import E4M3, largest
from cutegemm.formats.quantized import Matrix, Quantized, as_quantized
from cutegemm.nn import experts, swap
from cutegemm.nn.linear import convert, is_transposed
from cutegemm.nn.swap import Model
from cutegemm.nn.weight import QuantizedWeight
from cutegemm.ops.quantize import QUANTIZE, Quantize

# The formats in which one scale covers a layer, with the largest value that it multiplies.
JOINED_RANGES = {"nvfp4": NVFP4_RANGE, "fp8_tensor": largest(E4M3)}


class Slot(NamedTuple):
    """A parameter that can be quantised: a linear layer's weight, or a stack of experts'."""

    owner: str  # the name of its module
    leaf: str
    shape: tuple[int, ...]  # as `[..., N, K]`
    is_transposed: bool  # the module holds it as `[..., K, N]`

    @property
    def name(self) -> str:
        return f"{self.owner}.{self.leaf}".lstrip(".")

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3

    @property
    def key(self) -> str:
        """Its name among what `load` returns, where it is quantised."""
        return f"{self.name}.weight" if self.is_stack else self.name

    def as_rows(self, x: Tensor) -> Tensor:
        """Turns the parameter into `[..., N, K]`, or back."""
        return x.mT if self.is_transposed else x


def slots_of(model: Module) -> dict[str, Slot]:
    """By the parameter's name. A layer with several names appears under each."""
    places = [(k, x, "weight", is_transposed(x)) for k, x in swap.linear_layers(model).items()]
    for name, module in experts.expert_modules(model).items():
        flips = experts.is_transposed(module)
        places += [(name, module, leaf, flips) for leaf in experts.weight_names(module)]
    slots = []
    for name, module, leaf, flips in places:
        *leading, rows, columns = getattr(module, leaf).shape
        shape = (*leading, columns, rows) if flips else (*leading, rows, columns)
        slots.append(Slot(name, leaf, shape, flips))
    return {slot.name: slot for slot in slots}


class Target(NamedTuple):
    """What the weights are to be quantised to."""

    format: str | None
    group_size: int | None
    symmetric: bool

    @property
    def is_scaled(self) -> bool:
        return self.format is not None and bool(find_format(self.format).scale_dtypes)

    def misfit(self, slot: Slot) -> str | None:
        """Why the slot cannot take this format."""
        step = find_format(self.format).k_multiple if self.format else 1
        return (
            f"{self.format} needs K to be a multiple of {step}" if slot.shape[-1] % step else None
        )

    def holds(self, weight: QuantizedWeight) -> bool:
        parts = weight.stored()
        if self.format is None or self.symmetric != (parts.zero_point is None):
            return False
        wanted = find_format(self.format, self.group_size, parts.shape[-1])
        return (parts.format.name, parts.format.group) == (wanted.name, wanted.group)

    def convert(self, slot: Slot, rows: Tensor) -> Matrix:
        """`rows` is the slot's weight, as `[..., N, K]`."""
        if self.format is None or (isinstance(rows, QuantizedWeight) and self.holds(rows)):
            return rows
        is_joined = not slot.is_stack and joined_with(slot.owner)
        if not (is_joined and self.format in JOINED_RANGES) or rows.is_meta:
            return convert(rows, self.format, self.group_size, self.symmetric)
        # A server keeps one scale for all the layers that it joins. If each is a power of two, then
        # they can all take the largest, and no value is rounded again.
        top = JOINED_RANGES[self.format]
        rows = rows.dequantize() if isinstance(rows, QuantizedWeight) else rows.detach()
        least = torch.linalg.vector_norm(rows, torch.inf).float().clamp(min=MIN_AMAX) / top
        amax = torch.ldexp(torch.full_like(least, top), torch.frexp(least).exponent)
        amax = amax.where(least.isfinite(), least)
        inputs = Quantize(rows, amax, self.format, self.group_size, symmetric=self.symmetric)
        return as_quantized(QUANTIZE.run(inputs))


def install(
    model: Model,
    slot: Slot,
    weight: Matrix,
    dtype: torch.dtype,
    activations: str | None,
    fp8_training: bool | str = False,
) -> Model:
    """Gives the slot a weight of `[..., N, K]`. Returns the model, or what takes its place."""
    module = model.get_submodule(slot.owner)
    if slot.is_stack and fp8_training:
        experts.as_experts(module).fp8_training = fp8_training
        return model
    if slot.is_stack:
        experts.hold(
            module, slot.leaf, cast(Quantized | QuantizedWeight, weight), activations, dtype
        )
        return model
    return swap.replace(
        model, slot.owner, swap.swapped(module, weight, dtype, activations, fp8_training)
    )


def train_in_fp8(model: Module, skip: Iterable[str], fp8_training: bool | str) -> None:
    """For a model that has just been loaded. Layers that are quantised stay so."""
    reasons = swap.left_out(model, skip)
    for slot in slots_of(model).values():
        module = model.get_submodule(slot.owner)
        is_frozen = any(isinstance(x, QuantizedWeight) for x in module.parameters())
        if not (is_frozen or slot.owner in reasons):
            weight = getattr(module, slot.leaf)
            install(model, slot, slot.as_rows(weight), weight.dtype, "auto", fp8_training)
