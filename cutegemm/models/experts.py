"""The part of `quantize_model` that concerns stacks of experts."""

from collections.abc import Mapping
from typing import cast

from torch import Tensor
from torch.nn import Module

from cutegemm.formats.descriptors import find_format
from cutegemm.formats.quantized import Quantized
from cutegemm.models.target import Target
from cutegemm.nn import experts, offload
from cutegemm.nn.linear import convert
from cutegemm.nn.weight import QuantizedWeight
from cutegemm.ops.input_formats import activation_format

HOOKED = "accelerate has hooked it, so quantise the model before that"


def plan(
    model: Module, target: Target, activations: str | None, stored: Mapping[str, Quantized],
    reasons: dict[str, str],
) -> dict[str, Quantized | None]:  # fmt: skip
    """By name: each stack's weight from a checkpoint, or None if it is to be converted.

    It changes nothing in the model, and adds to `reasons`.
    """
    found: dict[str, Quantized | None] = {}
    is_scaled = target.format is not None and find_format(target.format).scale_dtypes
    for name, shape in experts.stack_shapes(model).items():
        module, owner = experts.owner_of(model, name)[0], name.rpartition(".")[0]
        if hasattr(module, "_hf_hook") and not isinstance(module, experts.Experts):
            reasons.setdefault(owner, HOOKED)  # its hook would go on calling the old `forward`
        if is_scaled and (reason := experts.misfit(module, cast(str, target.format))):
            reasons.setdefault(owner, reason)
        if (given := stored.get(f"{name}.weight")) is not None:
            if reasons.get(owner) == HOOKED:
                raise ValueError(f"{owner} cannot be filled: {HOOKED}.")
            found[name] = given
        elif is_scaled and owner not in reasons:
            weight = model.get_parameter(name)
            if offload.offload_hooks(getattr(module, "_hf_hook", None)):
                continue
            given = _converted(weight.new_empty(shape, device="meta"), target)
            found[name] = None
        if given is not None:
            try:
                activation_format(given, activations)
            except ValueError as error:
                raise ValueError(f"{owner}: {error} Or leave it out with skip.") from None
    return found


def convert_all(
    model: Module, stacks: Mapping[str, Quantized | None], target: Target, activations: str | None
) -> None:
    for name, given in stacks.items():
        (module, leaf), old = experts.owner_of(model, name), model.get_parameter(name)
        weight = old.mT if experts.is_transposed(module) else old
        if given is not None:
            new = given.to((given if old.is_meta else old).device)
        elif type(weight) is QuantizedWeight and target.holds(weight):
            new = weight.whole()
        else:
            new = _converted(weight, target)
        experts.hold(module, leaf, new, activations)


def _converted(weight: Tensor, target: Target) -> Quantized:
    format, group_size, symmetric = target
    return cast(Quantized, convert(weight, cast(str, format), group_size, symmetric))
