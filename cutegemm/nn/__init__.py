"""Layers for torch models."""

from cutegemm.nn.linear import Linear
from cutegemm.nn.lora import LoRALinear

__all__ = ["Linear", "LoRALinear"]
