"""What a model folder's config.json adds to its tensors."""

import re
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from reprlib import repr as short_repr

import torch

from cutegemm.formats.checkpoints.conventions import CONVENTIONS, refusal
from cutegemm.formats.numeric import ceil_div
from cutegemm.formats.operand import WEIGHT_ONLY
from cutegemm.formats.quantized import Inputs, Quantized
from cutegemm.formats.reading import MIB, read_object

MAX_CONFIG_BYTES = 64 * MIB
# Each layer is compared with these. Layers that are named one by one have no limit.
MAX_GROUPS, MAX_PATTERNS = 256, 1024
# Early GPTQ and AWQ models have their config in a file of its own.
OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# The values that the readers take apart. A list stands for its items, and "*" for every key.
GROUP_PART = {"type": str, "strategy": str, "num_bits": int, "group_size": int}
GROUP_TYPES = {
    "weights": GROUP_PART | {"block_structure": [int]},
    "input_activations": GROUP_PART,
    "targets": [str],
}
QUARK_TYPES = {"weight": {"group_size": int}, "input_tensors": {"group_size": int}}
SCHEME_TYPES = {
    "global_quant_config": QUARK_TYPES,
    "layer_quant_config": {"*": QUARK_TYPES},
    "packing_format": str,
    "activation_scale_ub": Real,
    "config_groups": {"*": GROUP_TYPES},
    "transform_config": dict,
    "weight_block_size": [int],
    "bits": int,
    "group_size": int,
    "meta": dict,
}
JSON_NAMES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "an integer",
    Real: "a number",
}


def check_types(value: object, wanted: object, path: Path | str, key: str = "") -> None:
    """Names the first key of a config whose value is neither null nor of the wanted type."""
    kind = wanted if isinstance(wanted, type) else type(wanted)
    if value is not None and not isinstance(value, (list, tuple) if kind is list else kind):
        raise ValueError(f"{path}: {key} is {short_repr(value)}, but must be {JSON_NAMES[kind]}.")
    if isinstance(wanted, list) and isinstance(value, list):
        for item in value:
            check_types("null" if item is None else item, wanted[0], path, f"an item of {key}")
    if isinstance(wanted, Mapping) and isinstance(value, dict):
        for name, each in value.items():
            # compressed-tensors also lets a group be the list of a preset's targets.
            if name in wanted or ("*" in wanted and not isinstance(each, list)):
                check_types(each, wanted.get(name, wanted.get("*")), path, name)


def read_config(path: Path) -> dict:
    return read_object(path, MAX_CONFIG_BYTES, "a model's config")


def _check_block(block: list[int] | None, path: Path | str, key: str) -> None:
    if block and (len(block) != 2 or min(block) < 1):
        raise ValueError(f"{path}: {key} is {short_repr(block)}, but must be two sizes above 0.")


class Targets:
    """compressed-tensors' groups with "int" or "float" weights, by the layers that they name."""

    def __init__(self, groups: list[dict], kind: str, path: Path | str) -> None:
        self.groups = [x for x in groups if (x.get("weights") or {}).get("type") == kind]
        self.by_name: dict[str, list[dict]] = defaultdict(list)
        for group in self.groups:
            for target in dict.fromkeys(group.get("targets") or ()):
                self.by_name[target].append(group)
        patterns = [target for target in self.by_name if target.startswith("re:")]
        if len(groups) > MAX_GROUPS or len(patterns) > MAX_PATTERNS:
            raise ValueError(
                f"{path}: config_groups is over the limit of {MAX_GROUPS} groups and "
                f"{MAX_PATTERNS} patterns. Join the groups that are alike, and name their layers."
            )
        self.patterns = {target: _compile(target, path) for target in patterns}

    def of(self, layer: str) -> list[dict]:
        """As in compressed-tensors, a name comes before a pattern, and that before a class."""
        if layer in self.by_name:
            return self.by_name[layer]
        found = [target for target, pattern in self.patterns.items() if pattern.match(layer)]
        matches = [group for target in found for group in self.by_name[target]]
        return matches or self.by_name.get("Linear") or self.groups


def _compile(target: str, path: Path | str) -> re.Pattern[str]:
    try:
        return re.compile(target.removeprefix("re:"))
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(
            f"{path}: targets has {short_repr(target)}, which is no regular expression ({error}). "
            'Write one such as "re:.*up_proj".'
        ) from None


class Config:
    """`scheme` is the `quantization_config`, and messages say that it came from `path`."""

    def __init__(self, scheme: dict, path: Path | str) -> None:
        check_types(scheme, SCHEME_TYPES, path)
        self.path, self.refusal = path, refusal(scheme)
        convention = CONVENTIONS[None if self.refusal else scheme.get("quant_method")]
        self.scheme, self.names = scheme | convention.translate(scheme), convention.names
        groups = (self.scheme.get("config_groups") or {}).values()
        self.groups = [group for group in groups if isinstance(group, dict)]
        blocks = [(x.get("weights") or {}).get("block_structure") for x in self.groups]
        _check_block(scheme.get("weight_block_size"), path, "weight_block_size")
        for block in blocks:
            _check_block(block, path, "block_structure")
        self.targets = {kind: Targets(self.groups, kind, path) for kind in ("int", "float")}

    @staticmethod
    def read(folder: Path) -> "Config":
        path = folder / "config.json"
        whole = read_config(path) if path.exists() else {}
        check_types(whole, {"text_config": dict}, path)
        whole = (whole.get("text_config") or {}) | whole
        check_types(whole, {"quantization_config": dict}, path)
        scheme = dict(whole.get("quantization_config") or {})
        for name, method in OWN_FILES.items():
            if not scheme and (folder / name).exists():
                path = folder / name
                scheme = {"quant_method": method} | read_config(path)
        return Config(scheme, path)

    def check(self) -> None:
        if self.refusal:
            raise ValueError(f"{self.path} {self.refusal}.")

    def group_of(self, prefix: str, kind: str) -> dict:
        """compressed-tensors' group for a layer with "int" or "float" weights."""
        return next(iter(self.targets[kind].of(prefix.removesuffix("."))), {})

    def fp8_inputs(self, prefix: str, weight: Quantized) -> dict | None:
        """The activations of a 4-bit weight, if they are declared as FP8 with float scales."""
        kind = "int" if weight.parts.format.has_zero_point else "float"
        group = self.group_of(prefix, kind)
        inputs = group.get("input_activations") or {}
        is_fp8 = (inputs.get("type"), inputs.get("num_bits")) == ("float", 8)
        is_own = group.get("weights", {}).get("num_bits") == 4
        return inputs if is_fp8 and is_own and inputs.get("group_size") != 32 else None

    def _check_weight_only(self, name: str) -> None:
        if self.group_of(name.removesuffix(".weight"), "int").get("input_activations"):
            raise ValueError(
                f"{name} has 8-bit groups beside quantised activations, which is not read. Use a "
                "checkpoint with a scale for each channel, or one with weights only."
            )

    def apply(self, name: str, weight: Quantized) -> None:
        """Refuses groups that only look like ours, and notes the activations that are declared."""
        format = weight.parts.format
        if self.scheme.get("activation_scheme") == "static" and weight.input_amax is None:
            raise ValueError(
                f"{name} has no input_scale or activation_scale beside it, but {self.path} says "
                "that its activation_scheme is static. Check that the checkpoint is whole."
            )
        if (bound := self.scheme.get("activation_scale_ub")) is not None:
            if not (bound > 0 and format.family == "scaled fp8"):
                raise ValueError(f"{self.path}: activation_scale_ub must be above 0, beside FP8.")
            weight.inputs = Inputs("fp8_row", torch.tensor(float(bound), device=weight.device))
        if format.name == "int8_group":
            self._check_weight_only(name)
        if format.has_zero_point or (format.takes_fp8 and weight.inputs):
            return  # its reader has done both
        kind = "int" if weight.format.startswith("int") else "float"
        groups = self.targets[kind].of(name.removesuffix(".weight"))
        self._check_groups(name, weight, [group["weights"] for group in groups])
        wanted = [group.get("input_activations") or {} for group in groups]
        if kind == "int" and wanted and all(x.get("dynamic") is True for x in wanted):
            if any(x.get("symmetric") is False or x.get("num_bits") != 8 for x in wanted):
                raise ValueError(f"{name} declares activations that are not symmetric INT8.")
            by_tensor = all(x.get("strategy") == "tensor" for x in wanted)
            weight.inputs = Inputs("int8_tensor" if by_tensor else "int8_row")
        if format.family == "mx":
            weight.inputs = _mx_inputs(weight, groups)
        if groups and all(group.get("input_activations", {}) is None for group in groups):
            weight.inputs = Inputs(WEIGHT_ONLY) if format.auto_activations else None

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
