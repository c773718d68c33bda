"""Checkpoints hold a weight for each expert, and `moe` takes them all as one."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import cast

from torch import Tensor

from cutegemm.formats.operand import Operand
from cutegemm.formats.quantized import Quantized, as_quantized
from cutegemm.formats.slicing import by_row, join, take

# For the name of an expert's layer: the stack that it is in, and its place among an expert's rows.
PLACES = {
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
    "down_proj": ("down_proj", 0),
}
PLACES |= {"w1": PLACES["gate_proj"], "w3": PLACES["up_proj"], "w2": PLACES["down_proj"]}
EXPERT_WEIGHT = re.compile(rf"(.*experts)\.(\d{{1,9}})\.({'|'.join(PLACES)})\.weight")


def by_stack(weights: Mapping[str, Tensor | Quantized]) -> dict[str, list[list[str]]]:
    """For each whole stack: the names of each expert's gate and "up" weights, or of its "down"."""
    found: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)
    for name in weights:
        if match := EXPERT_WEIGHT.fullmatch(name):
            stack, place = PLACES[match[3]]
            found[f"{match[1]}.{stack}"][int(match[2]), place] = name
    stacks = {}
    for stack, names in found.items():
        places, count = range(2 if stack.endswith("gate_up_proj") else 1), max(names)[0] + 1
        if len(names) == len(places) * count:
            stacks[stack] = [[names[expert, place] for place in places] for expert in range(count)]
    return stacks


def joined(experts: Sequence[Sequence[Tensor | Quantized]]) -> Quantized | None:
    """The same values as one `[E, N, K]` weight, or None if one format cannot hold them all."""
    weights = [x for expert in experts for x in expert]
    quantized = [x for x in weights if isinstance(x, Quantized)]
    if len(quantized) < len(weights):
        return None
    first, matrices = quantized[0].parts, []
    for expert in experts:
        matrix = join([_with_dynamic_inputs(cast(Quantized, x).parts, first) for x in expert], 0)
        if matrix is None or matrix.order is not None:
            return None
        stacked = {name: x[None] for name, x in matrix.tensors().items() if x.dim() > 1}
        matrices.append(matrix.with_tensors(stacked))
    whole = join(matrices, 0)
    return None if whole is None else as_quantized(whole)


def split(stack: Quantized, parts: int) -> list[Quantized]:
    """The inverse of `joined`, as a flat list. Each expert's rows make this many equal parts."""
    rows, pieces = stack.shape[1] // parts, []
    for expert in (take(stack.parts, i) for i in range(stack.shape[0])):
        fits = parts == 1 or rows % max(expert.format.rows, 1) == 0
        whole = as_quantized(expert if fits else by_row(expert))
        pieces += [whole[part * rows : (part + 1) * rows] for part in range(parts)]
    return pieces


def _with_dynamic_inputs(x: Operand, first: Operand) -> Operand:
    """Each expert had its own calibrated range. A scale for each token takes their place."""
    declared = first.input_format and first.input_format.replace("tensor", "row")
    return x._replace(input_format=declared, input_amax=None)
