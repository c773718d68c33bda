"""What a model folder's config.json adds to its tensors."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from cutegemm.formats.numeric import ceil_div
from cutegemm.formats.quantized import WEIGHT_ONLY, Inputs, Quantized

METHODS = None, "fp8", "compressed-tensors", "modelopt", "modelopt_fp4", "mxfp4", "cutegemm"


class Config:
    """`scheme` is the `quantization_config`, and messages say that it came from `path`."""

    def __init__(self, scheme: dict, path: Path | str) -> None:
        self.scheme, self.path = scheme, path
        groups = (self.scheme.get("config_groups") or {}).values()
        self.groups = [group for group in groups if isinstance(group, dict)]

    @staticmethod
    def read(folder: Path) -> "Config":
        path = folder / "config.json"
        try:
            whole = json.loads(path.read_bytes()) if path.exists() else {}
            whole = (whole.get("text_config") or {}) | whole
            return Config(dict(whole.get("quantization_config") or {}), path)
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a model's config: {error}.") from None

    def check(self) -> None:
        if (method := self.scheme.get("quant_method")) not in METHODS:
            raise ValueError(f"{self.path} names the scheme {method!r}, which is not read.")
        if (self.scheme.get("transform_config") or {}).get("config_groups"):
            raise ValueError(f"{self.path} has a transform_config, whose rotations are not read.")

    def apply(self, name: str, weight: Quantized) -> None:
        """Refuses groups that only look like ours, and notes the activations that are declared."""
        kind = "int" if weight.format.startswith("int") else "float"
        groups = [g for g in self.groups if (g.get("weights") or {}).get("type") == kind]
        groups = _groups_of(name.removesuffix(".weight"), groups)
        self._check_groups(name, weight, [group["weights"] for group in groups])
        wanted = [group.get("input_activations") or {} for group in groups]
        if kind == "int" and wanted and all(x.get("dynamic") is True for x in wanted):
            if any(x.get("symmetric") is False or x.get("num_bits") != 8 for x in wanted):
                raise ValueError(f"{name} declares activations that are not symmetric INT8.")
            by_tensor = all(x.get("strategy") == "tensor" for x in wanted)
            weight.inputs = Inputs("int8_tensor" if by_tensor else "int8_row")
        if weight.parts.format.family == "mx":
            weight.inputs = _mx_inputs(weight, groups)
        if groups and all(group.get("input_activations", {}) is None for group in groups):
            weight.inputs = Inputs(WEIGHT_ONLY) if weight.parts.format.auto_activations else None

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


def _groups_of(layer: str, groups: list[dict]) -> list[dict]:
    """As in compressed-tensors, a layer's name comes before a pattern, and that before a class."""
    tests: list[Callable[[str], object]] = [
        lambda target: target == layer,
        lambda target: target.startswith("re:") and re.match(target[3:], layer),
        lambda target: target == "Linear",
    ]
    for test in tests:
        if found := [group for group in groups if any(map(test, group.get("targets") or ()))]:
            return found
    return groups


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
