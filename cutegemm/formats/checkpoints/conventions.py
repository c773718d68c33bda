"""What each `quant_method` adds to the tensors that `schemes.py` and `integers.py` read."""

from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatch, translate
from types import MappingProxyType
from typing import NamedTuple

NOTHING = ()  # as the accepted values of a key: it must be absent, null, false or empty


class Convention(NamedTuple):
    """A key's path has dots between its parts, and "*" stands for every key or item."""

    # Its own names for the tensors beside an 8-bit or 4-bit `weight`, with those that are read.
    names: Mapping[str, str] = MappingProxyType({})
    # The keys that change the arithmetic, with the values that are followed. Others are refused.
    accepted: Mapping[str, tuple[object, ...]] = MappingProxyType({})
    # Gives the keys that the readers know: those of GPTQ, AWQ and compressed-tensors.
    translate: Callable[[dict], dict] = lambda scheme: {}


def _auto_round(scheme: dict) -> dict:
    """Only its `auto_gptq` packing stores one less than each zero point."""
    packing = scheme.get("packing_format") or scheme.get("backend") or "auto_round:auto_gptq"
    if "awq" in packing:
        return {"quant_method": "awq"}
    is_first = "gptq" in packing and "gptqmodel" not in packing
    return {"quant_method": "gptq", "checkpoint_format": "gptq" if is_first else "gptq_v2"}


def _quark(scheme: dict) -> dict:
    named = {f"re:{translate(x)}": y for x, y in (scheme.get("layer_quant_config") or {}).items()}
    groups = {
        target: {
            "targets": [target],
            "weights": _quark_arguments(each.get("weight")),
            "input_activations": _quark_arguments(each.get("input_tensors")),
        }
        for target, each in (named | {"Linear": scheme.get("global_quant_config")}).items()
        if each and each.get("weight")
    }
    return {"config_groups": groups}


def _quark_arguments(spec: dict | None) -> dict | None:
    return spec and {
        "type": "int" if spec.get("dtype") == "int8" else "float",
        "num_bits": 4 if spec.get("dtype") == "fp4" else 8,
        "strategy": "tensor" if spec.get("qscheme") == "per_tensor" else None,
        "group_size": spec.get("group_size"),
        "dynamic": spec.get("is_dynamic"),
        "symmetric": spec.get("symmetric") is not False,
    }


def _quark_keys(*configs: str) -> Iterator[tuple[str, tuple[object, ...]]]:
    for config in configs:
        for tensor in ("weight", "input_tensors"):
            yield f"{config}.{tensor}.dtype", ("fp4", "fp8_e4m3", "int8")
            yield f"{config}.{tensor}.scale_format", ("e8m0", "float32")
        yield f"{config}.weight.ch_axis", (0, 1, -1)
        yield f"{config}.input_tensors.scale_calculation_mode", ("even",)
        yield f"{config}.bias", NOTHING


ROTATIONS = dict.fromkeys(("transform_config.config_groups", "rotation"), NOTHING)
GPTQ_PACKINGS, AWQ_PACKINGS = ("gptq", "gptq_v2"), ("gemm",)
AUTO_ROUND_PACKINGS = ("auto_round", *(f"auto_round:{x}" for x in ("auto_gptq", "gptqmodel")))
COMPRESSIONS = "float", "int", "naive", "pack", "mxfp8", "mxfp4-pack", "nvfp4-pack"
FP8 = Convention(
    names={
        "scale": "weight_scale_inv",  # DeepSeek-V4
        "activation_scale": "input_scale",  # Ministral 3
        "qscale_weight": "weight_scale",  # Mistral's own files
        "qscale_act": "input_scale",
    },
    accepted={"activation_scheme": ("dynamic", "static"), "scale_fmt": ("float", "ue8m0")},
)
GROUPS = Convention(
    accepted={
        "format": ("dense", "mixed-precision", *(f"{x}-quantized" for x in COMPRESSIONS)),
        "config_groups.*.output_activations": NOTHING,
        "config_groups.*.input_activations.num_bits": (4, 8),
        "sparsity_config.format": ("dense",),
    }
)
CONVENTIONS: dict[str | None, Convention] = {
    None: Convention(),
    "cutegemm": Convention(),
    "mxfp4": Convention(),
    "fbgemm_fp8": Convention(),
    "fp8": FP8,
    "mxfp8": FP8,
    "compressed-tensors": GROUPS,
    "modelopt": GROUPS,
    "modelopt_fp4": GROUPS,
    "gptq": Convention(
        accepted={
            "bits": (4, 8),
            "checkpoint_format": GPTQ_PACKINGS,
            "format": GPTQ_PACKINGS,
            "is_marlin_format": NOTHING,
            "adapter": NOTHING,
        }
    ),
    "awq": Convention(accepted={"bits": (4,), "version": AWQ_PACKINGS, "format": AWQ_PACKINGS}),
    "auto-round": Convention(
        accepted={
            "packing_format": (*AUTO_ROUND_PACKINGS, "auto_round:auto_awq"),
            "bits": (4, 8),
            "data_type": ("int",),
            "act_bits": (16, 32),
            "extra_config.*.act_bits": (16, 32),
            "rotation_config": NOTHING,
            "hadamard_config": NOTHING,
        },
        translate=_auto_round,
    ),
    "quark": Convention(
        names={"output_scale": "kv_scale"},  # the results of K and V go to a cache
        accepted={
            **dict(_quark_keys("global_quant_config", "layer_quant_config.*")),
            "global_quant_config.output_tensors": NOTHING,
            "layer_type_quant_config": NOTHING,
            "softmax_quant_spec": NOTHING,
            # These are folded into the weights. A rotation is partly applied at run time.
            "algo_config.*.name": ("awq", "gptq", "gptaq", "qronos", "smooth", "autosmoothquant"),
        },
        translate=_quark,
    ),
}


def refusal(scheme: dict) -> str | None:
    """What a `quantization_config` asks for that is not followed."""
    method = scheme.get("quant_method")
    if not isinstance(method, str | None) or method not in CONVENTIONS:
        known = ", ".join(filter(None, CONVENTIONS))
        return f"names the scheme {method!r}, which is not read. Use a checkpoint in {known}"
    for path, accepted in {**ROTATIONS, **CONVENTIONS[method].accepted}.items():
        for key, value in _values(scheme, path.split(".")):
            plain = getattr(value, "value", value)  # transformers holds some as enums
            if plain and (plain.lower() if isinstance(plain, str) else plain) not in accepted:
                fix = f"with {' or '.join(map(str, accepted))}" if accepted else "without it"
                named = _meaning(str(method), key, plain)
                return (
                    f"has {key} = {plain!r:.60}{named}, which is not read. Use a checkpoint {fix}"
                )
    for pattern, each in _values(scheme, ["layer_quant_config", "*", "output_tensors"]):
        if each and not fnmatch(pattern, "*[qkv]_proj.output_tensors"):
            return f"has {pattern}, which is not read. Use a checkpoint without it"
    return None


def _meaning(method: str, key: str, value: object) -> str:
    """The name that users know the commonest refusals by."""
    if "marlin" in f"{key} {value}".lower():
        return " (Marlin packing)"
    if key == "bits":
        return f" ({value}-bit {method.upper()})"
    if key in ("version", "format"):
        return f" ({method} {value}".upper() + " packing)"
    return " (rotations)" * (key in ROTATIONS)


def _values(node: object, path: list[str], found: str = "") -> Iterator[tuple[str, object]]:
    if not path:
        yield found[1:], node
    elif isinstance(node, dict | list):
        items = node if isinstance(node, dict) else dict(enumerate(node))
        for key in items if path[0] == "*" else items.keys() & path[:1]:
            yield from _values(items[key], path[1:], f"{found}.{key}")
