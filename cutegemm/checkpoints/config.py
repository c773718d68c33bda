"""What a model folder's config.json adds to its tensors."""

import json
from pathlib import Path
from typing import Any

from cutegemm.formats.quantized import Inputs, Quantized

METHODS = None, "fp8", "compressed-tensors", "modelopt", "modelopt_fp4", "mxfp4"


class Config:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "config.json"
        try:
            whole = json.loads(self.path.read_bytes()) if self.path.exists() else {}
            whole = (whole.get("text_config") or {}) | whole
            self.scheme: dict[str, Any] = dict(whole.get("quantization_config") or {})
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{self.path} is not a model's config: {error}.") from None
        groups = (self.scheme.get("config_groups") or {}).values()
        self.groups = [group for group in groups if isinstance(group, dict)]

    def check(self) -> None:
        if (method := self.scheme.get("quant_method")) not in METHODS:
            raise ValueError(f"{self.path} names the scheme {method!r}, which is not read.")
        if (self.scheme.get("transform_config") or {}).get("config_groups"):
            raise ValueError(f"{self.path} has a transform_config, whose rotations are not read.")

    def apply(self, name: str, weight: Quantized) -> None:
        """Refuse blocks that only look like ours, and note INT8 activations that are dynamic."""
        kind = "int" if weight.format.startswith("int") else "float"
        groups = [g for g in self.groups if (g.get("weights") or {}).get("type") == kind]
        if weight.format == "fp8_block":
            named = [g["weights"].get("block_structure") for g in groups]
            for block in filter(None, [*named, self.scheme.get("weight_block_size")]):
                blocks = [-(-n // side) for n, side in zip(weight.shape[-2:], block, strict=True)]
                if list(block) != [weight.group_size] * 2 and max(blocks) > 1:
                    raise ValueError(f"{name} has blocks of {block}; only 128 and 64 are read.")
        wanted = [group.get("input_activations") or {} for group in groups]
        if kind == "int" and wanted and all(x.get("dynamic") is True for x in wanted):
            if any(x.get("symmetric") is False or x.get("num_bits") != 8 for x in wanted):
                raise ValueError(f"{name} declares activations that are not symmetric INT8.")
            by_tensor = all(x.get("strategy") == "tensor" for x in wanted)
            weight.inputs = Inputs("int8_tensor" if by_tensor else "int8_row")
