"""What FSDP2 asks of one rank's part of a quantised weight: new tensors like it, and its gather."""

import json
from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from cutegemm.core.checks import is_inside
from cutegemm.formats.numeric import ceil_div
from cutegemm.nn.shards import is_split
from cutegemm.nn.weight import SHARD_RULES, QuantizedWeight, wrap

aten = torch.ops.aten


def _by_rows(x: QuantizedWeight) -> dict[str, Tensor]:
    """The tensors that are split with its first dimension."""
    return {name: part for name, part in x.parts.items() if is_split(name, x.held(), 0)}


def _like(
    x: QuantizedWeight,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor | None:
    if dtype not in (None, x.dtype):
        return None
    return x.map_parts(lambda part: torch.zeros_like(part, device=device))


def _new_zeros(x: QuantizedWeight, size: Sequence[int], **options: object) -> Tensor | None:
    """FSDP2 pads a short shard. While it splits a shard further, it works with the values."""
    is_alike = tuple(size[1:]) == x.shape[1:] and options.get("dtype") in (None, x.dtype)
    if not is_alike or is_inside("fully_shard"):
        return None
    parts = {name: torch.zeros_like(part) for name, part in x.parts.items()}
    parts |= {name: y.new_zeros(size[0], *y.shape[1:]) for name, y in _by_rows(x).items()}
    return wrap(x.key, parts, x.dtype)


def _slice(
    x: QuantizedWeight,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor | None:
    if dim or start or step != 1:
        return None
    with torch.inference_mode(x.is_inference()):  # torch requires that of a view
        return wrap(x.key, x.parts | {k: y[:end] for k, y in _by_rows(x).items()}, x.dtype)


class Gathering(NamedTuple):
    """What a gather's two hooks share."""

    shape: torch.Size  # of the result
    is_packed: bool


def _before_gather(
    x: QuantizedWeight, shape: torch.Size, ranks: int
) -> tuple[list[Tensor], Gathering]:
    if shape[1:] != x.shape[1:]:
        raise ValueError("FSDP2 can shard a quantised weight only along its first dimension.")
    parts = [part.view(torch.uint8) for part in map(_flat_rows, _by_rows(x).values())]
    if ranks > 1 and shape[0] % ranks == 0:
        return parts, Gathering(shape, False)
    # If the shards differ in size, FSDP2 takes only tensors with the shape of the largest. On one
    # rank, it takes only one tensor.
    widths, values = [part.shape[1] for part in parts], prod(shape[1:])
    dtype = torch.uint8 if sum(widths) <= values else torch.float16
    packed = parts[0].new_zeros(ceil_div(shape[0], ranks), *shape[1:], dtype=dtype)
    packed.flatten(1).view(torch.uint8)[: len(x), : sum(widths)] = torch.cat(parts, 1)
    return [packed], Gathering(shape, True)


def _flat_rows(x: Tensor) -> Tensor:
    return x.view(len(x), prod(x.shape[1:]))


def _after_gather(
    x: QuantizedWeight,
    gathered: Sequence[Tensor],
    how: Gathering,
    dtype: torch.dtype,
    out: QuantizedWeight | None,
) -> tuple[Tensor, list[Tensor]] | None:
    """FSDP2 frees the tensors that this returns, and later passes their weight to be filled."""
    own, rows = _by_rows(x), how.shape[0]
    if how.is_packed:
        ends = accumulate(prod(part.shape[1:]) * part.itemsize for part in own.values())
        pieces = gathered[0].flatten(1).view(torch.uint8)[:rows].tensor_split(list(ends), 1)
        gathered = [piece.clone(memory_format=torch.contiguous_format) for piece in pieces[:-1]]
    parts = {
        name: data.view(like.dtype).view(rows, *like.shape[1:])
        for (name, like), data in zip(own.items(), gathered, strict=True)
    }
    if out is not None:
        for name, part in (x.parts | parts).items():
            if name not in parts or how.is_packed:
                out.parts[name].data.copy_(part)  # a new version would stop the backward pass
        return None
    notes = json.loads(x.key)
    if shards := notes.pop("shards")[:-1]:
        notes["shards"] = shards
    whole = {name: parts[name] if name in parts else y.clone() for name, y in x.parts.items()}
    return wrap(json.dumps(notes), whole, dtype), list(parts.values())


SHARD_RULES.update(
    {
        "before gather": _before_gather,
        "after gather": _after_gather,
        aten.empty_like.default: _like,
        aten.zeros_like.default: _like,
        aten.new_zeros.default: _new_zeros,
        aten.slice.Tensor: _slice,
        aten.clone.default: lambda x, **_: x.map_parts(Tensor.clone),
        aten.is_pinned.default: lambda x, *_: x.bits.is_pinned(),
        aten._pin_memory.default: lambda x, *_: x.map_parts(Tensor.pin_memory),
    }
)
