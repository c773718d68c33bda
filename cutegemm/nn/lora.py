"""`cutegemm.nn.LoRALinear` and `patch_peft`."""

from typing import Any

import torch
from torch import Tensor

from cutegemm.nn.layers import Model, is_linear, weight_of
from cutegemm.nn.linear import compute_dtype
from cutegemm.ops.lora import LoRA, multi_lora_linear


class LoRALinear(torch.nn.Module):
    """A frozen linear layer with an adapter. Its members and its state dict's keys are PEFT's."""

    def __init__(
        self, base_layer: torch.nn.Module, rank: int, alpha: float | None = None,
        dropout: float = 0.0,
    ) -> None:  # fmt: skip
        super().__init__()
        if not is_linear(base_layer):
            raise TypeError(f"base_layer must be a linear layer, not {type(base_layer).__name__}.")
        if rank < 1:
            raise ValueError(f"rank must be 1 or more, not {rank}.")
        weight = weight_of(base_layer)
        (n, k), where = weight.shape, {"bias": False, "device": weight.device}
        self.base_layer: Any = base_layer.requires_grad_(False)
        self.lora_dropout = torch.nn.ModuleDict({"default": torch.nn.Dropout(dropout)})
        self.lora_A: Any = torch.nn.ModuleDict({"default": torch.nn.Linear(k, rank, **where)})
        up = torch.nn.Linear(rank, n, **where)
        torch.nn.init.zeros_(up.weight)
        self.lora_B: Any = torch.nn.ModuleDict({"default": up})
        self.scaling = {"default": 1.0 if alpha is None else alpha / rank}

    def forward(self, x: Tensor) -> Tensor:
        return self.fused(x, ["default"], [(0, x.numel() // x.shape[-1])])

    def fused(self, x: Tensor, names: list[str], segments: list[tuple[Any, int]]) -> Tensor:
        """`segments` refers to the adapters by their places among `names`."""
        adapters = []
        for name in names:
            dropout: Any = self.lora_dropout[name]
            p = dropout.p if isinstance(dropout, torch.nn.Dropout) and dropout.training else 0.0
            halves = self.lora_A[name].weight, self.lora_B[name].weight
            adapters.append(LoRA(*halves, self.scaling[name], p))
        weight, bias = weight_of(self.base_layer), self.base_layer.bias
        if torch.is_autocast_enabled(x.device.type):
            return multi_lora_linear(x, weight, adapters, segments, bias=bias)
        inner = x.to(compute_dtype(x, weight))
        return multi_lora_linear(inner, weight, adapters, segments, bias=bias).to(x.dtype)


def patch_peft(model: Model) -> Model:
    """Make each LoRA linear layer of a PEFT model a `LoRALinear`, in place."""
    from cutegemm.nn.peft_layer import PeftLinear, PeftLoRALinear

    layers = [x for x in model.modules() if type(x) in (PeftLinear, PeftLoRALinear)]
    if not (layers := [layer for layer in layers if is_linear(layer.get_submodule("base_layer"))]):
        raise ValueError("The model has no LoRA linear layer. Call peft.get_peft_model first.")
    for layer in layers:
        layer.__class__ = PeftLoRALinear
    return model
