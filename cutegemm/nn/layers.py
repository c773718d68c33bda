"""Recognises the linear layers of a model."""

from typing import Any, TypeVar

import torch

from cutegemm.nn.linear import Linear

Model = TypeVar("Model", bound=torch.nn.Module)


def is_linear(module: torch.nn.Module) -> bool:
    """A subclass may do more than multiply, or have its weight read by its parent."""
    return type(module) in (torch.nn.Linear, Linear) or is_transposed(module)


def is_transposed(module: torch.nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer with a weight of `[K, N]`."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def weight_of(layer: Any) -> Any:
    """As `[N, K]`."""
    if isinstance(layer, Linear):
        return layer.operand
    return layer.weight.T if is_transposed(layer) else layer.weight
