"""What a model folder's config.json adds to its tensors."""

import json
from pathlib import Path

from cutegemm.formats.numeric import ceil_div
from cutegemm.formats.quantized import Inputs, Quantized

METHODS = None, "fp8", "compressed-tensors", "modelopt", "modelopt_fp4", "mxfp4"


class Config:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "config.json"
        try:
            whole = json.loads(self.path.read_bytes()) if self.path.exists() else {}
            whole = (whole.get("text_config") or {}) | whole
            self.scheme = dict(whole.get("quantization_config") or {})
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
        """Refuses groups that only look like ours, and notes dynamic INT8 and MX activations."""
        kind = "int" if weight.format.startswith("int") else "float"
        groups = [g for g in self.groups if (g.get("weights") or {}).get("type") == kind]
        self._check_groups(name, weight, [group["weights"] for group in groups])
        wanted = [group.get("input_activations") or {} for group in groups]
        if kind == "int" and wanted and all(x.get("dynamic") is True for x in wanted):
            if any(x.get("symmetric") is False or x.get("num_bits") != 8 for x in wanted):
                raise ValueError(f"{name} declares activations that are not symmetric INT8.")
            by_tensor = all(x.get("strategy") == "tensor" for x in wanted)
            weight.inputs = Inputs("int8_tensor" if by_tensor else "int8_row")
        if weight.parts.format.family == "mx":
            weight.inputs = _mx_inputs(weight, groups)

    def _check_groups(self, name: str, weight: Quantized, declared: list[dict]) -> None:
        """Scales for another size can have the very shape that ours would."""
        ours = weight.group_size
        if weight.format == "fp8_block":
            blocks = [each.get("block_structure") for each in declared]
            for block in filter(None, [*blocks, self.scheme.get("weight_block_size")]):
                is_single = max(map(ceil_div, weight.shape[-2:], block)) == 1
                if list(block) != [ours, ours] and not is_single:
                    raise ValueError(f"{name} has blocks of {block}; only 128 and 64 are read.")
        if weight.format == "fp8_group":
            sizes = [each.get("group_size") for each in declared if each.get("num_bits") != 4]
            if any(sizes) and ours not in sizes:
                size = next(filter(None, sizes))
                raise ValueError(f"{name} has groups of {size}; only 128 and 64 are read.")


def _mx_inputs(weight: Quantized, groups: list[dict]) -> Inputs | None:
    """The MX activations that all groups of such weights declare, if they agree."""
    bits = 8 // weight.parts.format.packing
    wanted = [
        g.get("input_activations") or {} for g in groups if g["weights"].get("num_bits") == bits
    ]
    kinds = {(x.get("type"), x.get("group_size"), x.get("num_bits")) for x in wanted}
    for size in (4, 8):
        if kinds == {("float", 32, size)}:
            return Inputs(f"mxfp{size}")
    return None
