"""`cutegemm.nn.LoRALinear`."""

from typing import cast

import torch
from torch import Tensor

from cutegemm.core.torch_private import has_hooks
from cutegemm.nn.linear import compute_dtype, is_linear, weight_of
from cutegemm.ops.lora import LoRA, multi_lora_linear


class LoRALinear(torch.nn.Module):
    """A frozen linear layer with an FP32 adapter, which maps `[..., K]` to `[..., N]`.

    Its attributes and the keys of its state dict are those of PEFT.

    Args:
        base_layer: a `torch.nn.Linear` or a `cutegemm.nn.Linear`, which is frozen in place.
        rank: the adapter's rank.
        alpha: the adapter's term is scaled by `alpha / rank`. The default scaling is 1.
        dropout: the probability of dropping each input of the adapter, in training mode.

    Example:
        >>> layer = cutegemm.nn.LoRALinear(torch.nn.Linear(512, 256), rank=8)
        >>> layer(torch.randn(16, 512)).shape
        torch.Size([16, 256])
    """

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
        (n, k), device = weight.shape, weight.device
        self.base_layer = base_layer.requires_grad_(False)
        self.lora_dropout = torch.nn.ModuleDict({"default": torch.nn.Dropout(dropout)})
        self.lora_A = torch.nn.ModuleDict({"default": torch.nn.Linear(k, rank, False, device)})
        up = torch.nn.Linear(rank, n, False, device)
        torch.nn.init.zeros_(up.weight)
        self.lora_B = torch.nn.ModuleDict({"default": up})
        self.scaling = {"default": 1.0 if alpha is None else alpha / rank}

    def forward(self, x: Tensor) -> Tensor:
        if self.can_fuse(["default"]):
            return self.fused(x, ["default"], [(0, x.numel() // x.shape[-1])])
        y, down, up = self.base_layer(x), self.lora_A["default"], self.lora_B["default"]
        dropped = self.lora_dropout["default"](x.to(cast(Tensor, down.weight).dtype))
        return (y + self.scaling["default"] * up(down(dropped))).to(y.dtype)

    def can_fuse(self, names: list[str]) -> bool:
        """The fused call passes over the inner layers, and so over any hooks that they have."""
        inner = self._modules  # torch's `__getattr__` is slow
        if has_hooks(self.base_layer):
            return False
        parts = (cast(torch.nn.ModuleDict, inner[x]) for x in ("lora_A", "lora_B", "lora_dropout"))
        return not any(has_hooks(part[name]) for part in parts for name in names)

    def fused(self, x: Tensor, names: list[str], segments: list[tuple[int | None, int]]) -> Tensor:
        """Runs the named adapters. `segments` refers to them by their indices in `names`."""
        adapters = []
        for name in names:
            dropout = self.lora_dropout[name]
            p = dropout.p if isinstance(dropout, torch.nn.Dropout) and dropout.training else 0.0
            a, b = cast(Tensor, self.lora_A[name].weight), cast(Tensor, self.lora_B[name].weight)
            adapters.append(LoRA(a, b, self.scaling[name], p))
        weight, bias = weight_of(self.base_layer), cast(Tensor | None, self.base_layer.bias)
        if torch.is_autocast_enabled(x.device.type):
            return multi_lora_linear(x, weight, adapters, segments, bias=bias)
        inner = x.to(compute_dtype(x, weight))
        return multi_lora_linear(inner, weight, adapters, segments, bias=bias).to(x.dtype)
