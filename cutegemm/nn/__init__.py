"""Layers for torch models."""

from cutegemm.nn import shard_rules, weight_rules  # noqa: F401  (importing it registers them)
from cutegemm.nn.linear import Linear
from cutegemm.nn.lora import LoRALinear
from cutegemm.nn.weight import QuantizedWeight

__all__ = ["Linear", "LoRALinear", "QuantizedWeight"]
