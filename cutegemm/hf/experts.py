"""Splits a model's stacks of experts into the weight for each expert that files hold."""

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from cutegemm.formats.checkpoints.experts import split
from cutegemm.formats.quantized import Quantized
from cutegemm.nn import experts, offload
from cutegemm.nn.weight import QuantizedWeight


def split_for_export(
    model: PreTrainedModel, name: str, module: experts.Experts
) -> dict[str, Quantized] | None:
    """Each expert's weights under the 16-bit file's names, or None if that has whole stacks."""
    found = {}
    for leaf in module.weight_names():
        weight, parts = offload.loaded(module, leaf), 2 if leaf == "gate_up_proj" else 1
        if not isinstance(weight, QuantizedWeight) or experts.is_transposed(module):
            return None
        pieces = split(weight.whole(), parts)
        # Each part is marked with its number, to see which name transformers would give it.
        marks = torch.arange(weight.shape[0] * parts).view(-1, parts, 1)
        for key, mark in revert_weight_conversion(model, {f"{name}.{leaf}": marks}).items():
            if mark.numel() != 1 or not key.endswith(".weight"):
                return None
            found[key.removesuffix(".weight")] = pieces[int(mark)]
    return found
