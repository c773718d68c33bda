"""Checkpoints hold a weight for each expert, and `moe` takes them all as one."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from cutegemm.formats.descriptors import Int4, find_format
from cutegemm.formats.numeric import as_bytes
from cutegemm.formats.quantized import Inputs, Quantized
from cutegemm.formats.scaled import Scaled

# For the name of an expert's layer: the stack that it is in, and its place among an expert's rows.
PLACES = {
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
    "down_proj": ("down_proj", 0),
}
PLACES |= {"w1": PLACES["gate_proj"], "w3": PLACES["up_proj"], "w2": PLACES["down_proj"]}
EXPERT_WEIGHT = re.compile(rf"(.*experts)\.(\d+)\.({'|'.join(PLACES)})\.weight")


def by_stack(weights: Mapping[str, Tensor | Quantized]) -> dict[str, list[list[str]]]:
    """For each whole stack: the names of each expert's gate and "up" weights, or of its "down"."""
    found: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)
    for name in weights:
        if match := EXPERT_WEIGHT.fullmatch(name):
            stack, place = PLACES[match[3]]
            found[f"{match[1]}.{stack}"][int(match[2]), place] = name
    stacks = {}
    for stack, names in found.items():
        places, experts = (
            range(2 if stack.endswith("gate_up_proj") else 1),
            range(max(names)[0] + 1),
        )
        if len(names) == len(places) * len(experts):
            stacks[stack] = [[names[expert, place] for place in places] for expert in experts]
    return stacks


def joined(experts: Sequence[Sequence[Tensor | Quantized]]) -> Quantized | None:
    """The same values as one `[E, N, K]` weight, or None if one format cannot hold them all."""
    weights = [x for expert in experts for x in expert]
    quantized = [x for x in weights if isinstance(x, Quantized)]
    if len(quantized) < len(weights):
        return None
    has_zero_points = any(x.zero_point is not None for x in quantized)
    parts = [_for_joining(x.parts, has_zero_points) for x in quantized]
    if len(set(map(_kind, parts))) > 1 or parts[0].order is not None:
        return None
    if len(experts[0]) > 1 and parts[0].shape[0] % parts[0].format.rows:
        parts = list(map(_by_row, parts))
    stacks = {}
    for name, first in parts[0].tensors().items():
        if name != "global_scale":
            rows = torch.cat([as_bytes(x.tensors()[name]) for x in parts]).view(first.dtype)
            stacks[name] = rows.unflatten(0, (len(experts), -1))
    return Quantized.wrap(parts[0].with_tensors(stacks), False, _inputs(quantized[0].inputs))


def split(stack: Quantized, parts: int) -> list[Quantized]:
    """The inverse of `joined`, as a flat list. Each expert's rows make this many equal parts."""
    rows, pieces = stack.shape[1] // parts, []
    for expert in (stack[i].parts for i in range(stack.shape[0])):
        fits = parts == 1 or rows % max(expert.format.rows, 1) == 0
        whole = Quantized.wrap(expert if fits else _by_row(expert), False, stack.inputs)
        pieces += [whole[part * rows : (part + 1) * rows] for part in range(parts)]
    return pieces


def _for_joining(x: Scaled, has_zero_points: bool) -> Scaled:
    scale = x.linear_scale()
    if not x.format.rows:  # each row takes its matrix's scale
        by_row = find_format(x.format.name.replace("tensor", "row"))
        return x._replace(format=by_row, scale=scale.expand(x.shape[0], 1))
    if has_zero_points and x.zero_point is None:
        x = x._replace(
            zero_point=torch.full_like(scale, Int4.SYMMETRIC_ZERO_POINT, dtype=torch.uint8)
        )
    return x._replace(scale=scale, swizzled=False)


def _by_row(x: Scaled) -> Scaled:
    """For a gate that ends inside a block of scales, where its "up" starts."""
    scale = as_bytes(x.linear_scale()).repeat_interleave(x.format.rows, 0)[: x.shape[0]]
    format = find_format("fp8_group", x.format.group)
    return x._replace(format=format, scale=scale.view(x.linear_scale().dtype))


def _kind(x: Scaled) -> tuple[object, ...]:
    layouts = [(name, y.dtype, y.shape) for name, y in x.tensors().items()]
    return x.format, None if x.global_scale is None else float(x.global_scale), *layouts


def _inputs(declared: Inputs | None) -> Inputs | None:
    """Each expert had its own calibrated range. A scale for each token takes their place."""
    return declared and Inputs(declared.format.replace("tensor", "row"))
