"""A `Quantized` weight in compressed-tensors' layout, as `export` writes it."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from cutegemm.formats.checkpoints.integers import to_words
from cutegemm.formats.checkpoints.schemes import NVFP4_RANGE, joined_with
from cutegemm.formats.descriptors import FORMATS, WHOLE_ROW, Format, Int8, find_format
from cutegemm.formats.numeric import E8M0, as_bytes, dtype_name, largest, pack_nibbles
from cutegemm.formats.quantized import Quantized, as_quantized
from cutegemm.formats.rewrite import with_global_scale
from cutegemm.formats.slicing import by_row, with_one_global_scale

MOST_MOVED = 1e-4  # of a weight's scales, when its smallest ones leave E4M3's normal range

# compressed-tensors' name for the way that each format is stored.
COMPRESSORS = {
    **{name: "float-quantized" for name, x in FORMATS.items() if x.family == "scaled fp8"},
    **{name: "int-quantized" for name, x in FORMATS.items() if x.family == "scaled int8"},
    "mxfp8": "mxfp8-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "int4_group": "pack-quantized",
    "int8_group": "pack-quantized",
}


def with_shared_global_scales(weights: Mapping[str, Quantized]) -> dict[str, Quantized]:
    """A server keeps one global scale for the layers that it joins, so they are given one here."""
    weights = {name: as_quantized(with_one_global_scale(x.parts)) for name, x in weights.items()}
    if uneven := next((name for name, x in weights.items() if x.parts.has_global_rows), None):
        raise ValueError(
            f"{uneven} has several global scales, and compressed-tensors has one for a layer. "
            "Use save_pretrained instead."
        )
    found, siblings = dict(weights), defaultdict(list)
    for name, weight in weights.items():
        if weight.parts.format.has_global_scale and (joined := joined_with(name)):
            siblings[joined].append(name)
    for names in siblings.values():
        scales = [_global_scale(weights[name]) for name in names]
        for name, own in zip(names, scales, strict=True):
            if own != max(scales):
                found[name] = _with_global_scale(name, weights[name], own, max(scales))
    return found


def _global_scale(weight: Quantized) -> Tensor:
    return torch.ones(()) if weight.global_scale is None else weight.global_scale.cpu()


def _with_global_scale(name: str, weight: Quantized, own: Tensor, shared: Tensor) -> Quantized:
    old = weight.to("cpu").parts._replace(global_scale=own)
    new = with_global_scale(old, shared)
    before, after = old.linear_scale().float() * own, new.linear_scale().float() * shared
    if (after - before).norm() > MOST_MOVED * before.norm():
        raise ValueError(
            f"{name} cannot share a global scale with the layers that servers join it to, without "
            "being rounded again. Quantise the 16-bit model with quantize_model or "
            "from_pretrained, which allow for that, or use save_pretrained."
        )
    return as_quantized(new)


def encode(weight: Quantized, activations: str | None) -> tuple[dict, dict[str, Tensor]]:
    """Returns the layer's config group, less its targets, and its tensors by name."""
    if weight.parts.format.family == "scaled int8" and activations is None:
        weight = _as_unsigned(weight)
    format, tensors = weight.parts.format, _weight_tensors(weight)
    inputs = None
    if activations is not None:
        group = format.group if format.group in FORMATS[activations].group_sizes else None
        is_declared = weight.inputs is not None and weight.inputs.format == activations
        amax = weight.input_amax if is_declared else None
        inputs = _inputs(find_format(activations, group), amax, tensors)
    weights = _arguments(format, "channel") | {
        "dynamic": False,
        "symmetric": weight.zero_point is None,
    }
    group_config = {"weights": weights, "input_activations": inputs}
    return group_config | {"format": COMPRESSORS[format.name]}, tensors


def _as_unsigned(weight: Quantized) -> Quantized:
    """Servers read INT8 beside 16-bit activations only where it is packed."""
    rows = by_row(weight.parts)
    scale = rows.linear_scale() * (1 if rows.global_scale is None else rows.global_scale)
    data = as_bytes(rows.data).view(torch.uint8) ^ Int8.middle
    return Quantized(data, scale, "int8_group", group_size=WHOLE_ROW)


def _weight_tensors(weight: Quantized) -> dict[str, Tensor]:
    format, data, scale = weight.parts.format, weight.data, weight.parts.linear_scale()
    if format.has_zero_point:
        return _packed_tensors(weight)
    factor = torch.ones(1) if weight.global_scale is None else weight.global_scale.cpu().view(1)
    if data.dtype != format.dtypes[0]:
        raise ValueError(f"compressed-tensors has no {dtype_name(data.dtype)} weights.")
    name, data = ("weight_packed", as_bytes(data)) if format.packing > 1 else ("weight", data)
    if format.has_global_scale:
        return {name: data, "weight_scale": scale, "weight_global_scale": 1 / factor}
    if not format.microscaled:
        return {name: data, "weight_scale": scale.float().cpu() * factor}
    if factor != 1:
        raise ValueError(f"compressed-tensors has no global scale for {format.name}.")
    return {name: data, "weight_scale": as_bytes(scale)}


def _packed_tensors(weight: Quantized) -> dict[str, Tensor]:
    if weight.order is not None:
        raise ValueError("compressed-tensors no longer reads activation ordering.")
    if weight.shape[-1] % cast(int, weight.group_size):
        raise ValueError(f"compressed-tensors needs whole groups, but K is {weight.shape[-1]}.")
    tensors = {
        "weight_packed": to_words(weight.data),
        "weight_scale": weight.parts.linear_scale(),
        "weight_shape": torch.tensor(weight.shape),
    }
    if (zeros := weight.zero_point) is not None:  # they are packed along N
        columns = pad(zeros.T, (0, len(zeros) % 2))
        columns = pack_nibbles(columns) if weight.parts.format.packing == 2 else columns
        tensors["weight_zero_point"] = to_words(columns).T.contiguous()
    return tensors


def _inputs(format: Format, amax: Tensor | None, tensors: dict[str, Tensor]) -> dict | None:
    """The activations' config. A calibrated scale is added to `tensors`."""
    arguments = _arguments(format, "token")
    if amax is None and format.has_global_scale:
        warnings.warn(
            f"compressed-tensors needs a calibrated scale for {format.name} activations, so the "
            "exported layers keep their activations in 16 bits.",
            stacklevel=1,
        )
        return None
    if amax is None:
        return arguments | {"dynamic": True}
    if format.has_global_scale:
        tensors["input_global_scale"] = NVFP4_RANGE / amax.cpu().view(1)
        return arguments | {"dynamic": "local"}
    if format.rows:
        raise ValueError("compressed-tensors has no upper bound on the scales of activations.")
    tensors["input_scale"] = amax.cpu().view(1) / largest(format.dtypes[0])
    return arguments | {"dynamic": False}


def _arguments(format: Format, by_row: str) -> dict[str, object]:
    """`by_row` is the name of the strategy with one scale for each row."""
    kind = "float" if format.dtypes[0].is_floating_point else "int"
    found: dict[str, object] = {"type": kind, "num_bits": 8 // format.packing, "symmetric": True}
    if format.microscaled:
        dtype = format.scale_dtypes[0]
        found["scale_dtype"] = str(torch.uint8 if dtype == E8M0 else dtype)
    if format.rows > 1:
        return found | {"strategy": "block", "block_structure": [format.rows, format.group]}
    if format.group:
        strategy = "tensor_group" if format.has_global_scale else "group"
        return found | {"strategy": strategy, "group_size": format.group}
    return found | {"strategy": by_row if format.rows else "tensor"}
