"""Quantises a language model's output head, which a decoding step reads in full."""

from collections.abc import Iterable
from typing import cast

from torch.nn import Module

from cutegemm.nn import offload, swap
from cutegemm.nn.conversion import Slot, install, slots_of
from cutegemm.nn.linear import convert
from cutegemm.nn.weight import QuantizedWeight

# A head's rows have few outliers, so INT8 rounds them several times more finely than FP8 does.
FORMAT = "int8_row"


def head_slot(model: Module, skip: Iterable[str]) -> Slot:
    owners = filter(swap.is_transformers_model, model.modules())
    heads = [x.get_output_embeddings() for x in owners]  # type: ignore[operator]
    reasons = swap.left_out(model, skip)
    for slot in slots_of(model).values():
        is_output = model.get_submodule(slot.owner) in heads or swap.matches(
            slot.owner, ["lm_head"]
        )
        if is_output and reasons.get(slot.owner) == swap.HEAD:
            return slot
    raise ValueError(
        "head=True needs an output head that is a plain linear layer, such as lm_head, and that is "
        "not named in skip. Leave it out."
    )


def quantize_head(model: Module, slot: Slot | None) -> None:
    """An embedding that it was tied to keeps its values, and the tie ends."""
    if slot is None:
        return
    weight = offload.loaded(model.get_submodule(slot.owner), slot.leaf)
    if isinstance(weight, QuantizedWeight):
        return
    install(model, slot, convert(slot.as_rows(weight), FORMAT), weight.dtype, None)
    for prefix, owner in model.named_modules():
        if swap.is_transformers_model(owner) and slot.name.startswith(prefix):
            _untie(owner, slot.name.removeprefix(prefix).lstrip("."))


def _untie(model: Module, name: str) -> None:
    ties = cast(dict[str, str], getattr(model, "all_tied_weights_keys", {}))
    if ties.pop(name, None):
        for config in (model.config, model.config.get_text_config(decoder=True)):  # type: ignore[union-attr, operator]
            config.tie_word_embeddings = False  # type: ignore[union-attr]
