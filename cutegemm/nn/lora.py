"""`cutegemm.nn.LoRALinear`."""

from typing import cast

import torch
from torch import Tensor

from cutegemm.core.torch_private import has_hooks
from cutegemm.formats.quantized import as_operand
from cutegemm.nn.linear import Linear, is_linear, weight_of
from cutegemm.nn.parameters import layer_operands
from cutegemm.ops.declaration import is_under_autocast
from cutegemm.ops.lora.inputs import LoRA, LoraProduct
from cutegemm.ops.lora.op import LORA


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
        self,
        base_layer: torch.nn.Module,
        rank: int,
        alpha: float | None = None,
        dropout: float = 0.0,
    ) -> None:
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
        base, activations = self.base_layer, None
        bias = cast(Tensor | None, base.bias)
        if isinstance(base, Linear) and (found := layer_operands(base)):
            weight, activations = found[0].T, base.activations
            dtype = torch.bfloat16 if x.dtype == torch.float32 else x.dtype
        else:
            weight = as_operand(weight_of(base))
            dtype = weight.data.dtype
        is_autocast = is_under_autocast(x)
        inner = as_operand(x if is_autocast else x.to(dtype))
        inputs = LoraProduct(
            inner, weight, bias, None, tuple(adapters), tuple(segments), activations
        )
        result = cast(Tensor, LORA.run(inputs))
        return result if is_autocast else result.to(x.dtype)
