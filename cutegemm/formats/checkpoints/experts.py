"""Checkpoints hold a weight for each expert, or whole stacks, and `moe` takes `[E, N, K]`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from cutegemm.formats.operand import Operand
from cutegemm.formats.quantized import Matrix, Quantized, as_quantized
from cutegemm.formats.slicing import by_row, in_one_format, join, take

# Each stack, with the names of the layers that make one expert's rows. The first that fits counts.
STACKS = (
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("gate_up_proj", ("w1", "w3")),
    ("gate_up_proj", ("gate_up_proj",)),
    ("up_proj", ("up_proj",)),
    ("down_proj", ("down_proj",)),
    ("down_proj", ("w2",)),
)
LAYER = "(?P<layer>{})".format("|".join({name for _, names in STACKS for name in names}))
NUMBER = r"(?P<number>\d{1,9})"
# ModelOpt may put the number last.
EXPERT_WEIGHTS = [
    re.compile(rf"(?P<owner>.*experts)\.{first}\.{second}\.weight")
    for first, second in ((NUMBER, LAYER), (LAYER, NUMBER))
]
# The names beside a whole stack's, such as `down_proj_scale_inv`, with those beside a weight.
STACK_PARTS = {
    "": "weight",
    "_scale_inv": "weight_scale_inv",
    "_scale": "weight_scale",
    "_weight_scale": "weight_scale",
    "_activation_scale": "input_scale",
    "_input_scale": "input_scale",
}


def match_expert(name: str) -> re.Match[str] | None:
    return EXPERT_WEIGHTS[0].fullmatch(name) or EXPERT_WEIGHTS[1].fullmatch(name)


def by_stack(weights: Iterable[str]) -> dict[str, list[list[str]]]:
    """For each stack that is complete, the names of each expert's weights in order."""
    owners: dict[str, dict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    for match in filter(None, map(match_expert, weights)):
        owners[match["owner"]][match["layer"]][int(match["number"])] = match[0]
    stacks = {}
    for owner, layers in owners.items():
        for stack, names in STACKS:
            if all(name in layers for name in names):
                parts = [layers.pop(name) for name in names]
                numbers = range(len(parts[0]))
                if all(part.keys() == set(numbers) for part in parts):
                    stacks[f"{owner}.{stack}"] = [[part[i] for part in parts] for i in numbers]
    return stacks


def are_transposed(tensors: Mapping[str, Tensor]) -> bool | None:
    """Whether a module's whole stacks are `[E, K, N]`, or None if their shapes do not show it."""
    first, second = (tensors.get(name) for name in ("gate_up_proj", "down_proj"))
    if first is None or second is None or (first.dim(), second.dim()) != (3, 3):
        return None
    (rows, columns), (hidden, inner) = first.shape[1:], second.shape[1:]
    if (rows, columns) == (2 * inner, hidden):
        return False
    return True if (rows, columns) == (inner, 2 * hidden) else None


def joined(experts: Sequence[Sequence[Matrix]]) -> Quantized | None:
    """The same values as one `[E, N, K]` weight, or None if one format cannot hold them all."""
    weights = [x for expert in experts for x in expert]
    if not all(isinstance(x, Quantized) and x.order is None for x in weights):
        return None
    given, count = [cast(Quantized, x).parts for x in weights], len(experts[0])
    parts = [x._replace(input_format=None, input_amax=None) for x in in_one_format(given)]
    whole = join([_as_stack(x) for x in parts], 0) if _have_one_shape(parts) else None
    if whole is None:
        return None
    # One expert's parts follow each other, so they need no copy of their own.
    if count > 1 and whole.shape[1] % whole.format.rows:
        whole = by_row(whole)
    rows = {name: x for name, x in whole.tensors().items() if x.dim() == 3}
    whole = whole.with_tensors(
        {k: x.reshape(len(experts), -1, x.shape[2]) for k, x in rows.items()}
    )
    return as_quantized(_with_inputs(whole, given, count))


def split(stack: Quantized, parts: int) -> list[Quantized]:
    """The inverse of `joined`, as a flat list. Each expert's rows make this many equal parts."""
    rows, pieces = stack.shape[1] // parts, []
    for expert in (take(stack.parts, i) for i in range(stack.shape[0])):
        fits = parts == 1 or rows % max(expert.format.rows, 1) == 0
        whole = as_quantized(expert if fits else by_row(expert))
        pieces += [whole[part * rows : (part + 1) * rows] for part in range(parts)]
    return pieces


def _have_one_shape(parts: list[Operand]) -> bool:
    return len({x.shape for x in parts}) == 1 and len(parts[0].shape) == 2


def _as_stack(x: Operand) -> Operand:
    x = x._replace(scale=x.linear_scale(), swizzled=False)
    return x.with_tensors({name: y[None] for name, y in x.tensors().items() if y.dim() > 1})


def _with_inputs(whole: Operand, given: list[Operand], count: int) -> Operand:
    """Each expert keeps its calibrated range. If any lacks one, each token gets its own scale."""
    declared, ranges = given[0].input_format, [x.input_amax for x in given]
    if any(x.input_amax is None or x.input_format != declared for x in given):
        return whole._replace(input_format=declared and declared.replace("tensor", "row"))
    amax = torch.stack([cast(Tensor, x).view(()) for x in ranges]).view(-1, count).amax(1)
    return whole._replace(input_format=declared, input_amax=amax)
