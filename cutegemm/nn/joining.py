"""Lays the weights of layers that take one input end to end, so that one launch serves them all.

Each layer keeps its parameters, whose tensors become parts of one allocation. Each part has a
storage of its own, so whatever saves, ties or copies tensors sees nothing shared. A scale of a
whole weight is repeated for each row, and every write to the weight keeps that up to date.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from cutegemm.core.torch_private import version_of
from cutegemm.formats.descriptors import VARIANTS
from cutegemm.nn.holder import on_sharding
from cutegemm.nn.projection import Projection
from cutegemm.nn.weight import ATTRIBUTES, BY_ROW, QuantizedWeight, refresh_by_row

SWIZZLED_ROWS = 128


class Joined(NamedTuple):
    projection: Projection
    layouts: list[object]  # of the layers, for as long as it stands for them
    versions: list[int]


_joined: WeakKeyDictionary[Module, Joined] = WeakKeyDictionary()  # by the first layer


def join(layers: Sequence[Module]) -> None:
    """Moves the layers' tensors into place, if one product can stand for theirs."""
    weight = getattr(layers[0], "weight", None)
    found = [Projection.of(x, weight) for x in layers] if isinstance(weight, Tensor) else [None]
    if not all(found):
        return forget(layers[0])
    parts = cast(list[Projection], found)
    tensors, wholes = list(map(_tensors, parts)), {}
    addresses = [x.data_ptr() for each in tensors for x in each.values()]
    is_apart = all(addresses) and len(set(addresses)) == len(addresses)  # not on meta, and not tied
    if joined(layers[0], parts) or not (is_apart and _can_join(parts)):
        return
    with torch.inference_mode(parts[0].b.data.is_inference()), torch.no_grad():
        for name in tensors[0]:
            pieces = [_by_row(each, name) for each in tensors]
            wholes[name] = whole = torch.cat(pieces)
            ends, views = accumulate(x.nbytes for x in pieces), whole.split(list(map(len, pieces)))
            for layer, own, view, end in zip(layers, tensors, views, ends, strict=True):
                if own[name].dim():
                    storage = whole.untyped_storage()[end - view.nbytes : end]
                    _replace(layer, name, whole.new_empty(0).set_(storage).view(view.shape))
                else:
                    _replace(layer, name, scale := own[name].clone())
                    vars(scale.untyped_storage())[BY_ROW] = view
    parts = [cast(Projection, Projection.of(x, cast(Tensor, weight))) for x in layers]
    _joined[layers[0]] = Joined(_with_tensors(parts[0], wholes), _layouts(parts), _versions(parts))


def joined_on_meta(parts: Sequence[Projection]) -> Projection | None:
    """What `join` would make of them."""
    if not _can_join(parts):
        return None
    tensors = list(map(_tensors, parts))
    wholes = {
        name: torch.cat([_by_row(x, name).to("meta") for x in tensors]) for name in tensors[0]
    }
    return _with_tensors(parts[0], wholes)


def joined(first_layer: Module, parts: Sequence[Projection]) -> Projection | None:
    """The one projection for these, unless a tensor of theirs has been replaced since `join`."""
    if (found := _joined.get(first_layer)) is None:
        return None
    if _layouts(parts) != found.layouts:
        return forget(first_layer)  # type: ignore[func-returns-value]
    if (versions := _versions(parts)) != found.versions:
        found.versions[:] = versions  # what is known of a weight's values goes by its version
        torch.autograd.graph.increment_version(found.projection.b.data)
        refresh_by_row(x for each in parts for x in each.b)
    return found.projection


def forget(first_layer: Module) -> None:
    _joined.pop(first_layer, None)


def _tensors(projection: Projection) -> dict[str, Tensor]:
    bias = projection.bias
    return projection.b.tensors() | ({} if bias is None else {"bias": bias})


def _by_row(tensors: dict[str, Tensor], name: str) -> Tensor:
    x = tensors[name]
    return x if x.dim() else x.expand(len(tensors["data"]), 1)


def _with_tensors(like: Projection, tensors: dict[str, Tensor]) -> Projection:
    bias = tensors.pop("bias", None)
    b = like.b.with_tensors(tensors)
    if b.is_quantized and not b.format.rows:
        b = b._replace(
            format=VARIANTS[b.format.name.replace("tensor", "row"), 0, b.format.fnuz_safe]
        )
    return Projection(b, bias, like.activations)


def _layouts(parts: Sequence[Projection]) -> list[object]:
    """Each eager call of a layer runs this, and `isinstance` is slow for what is no tensor."""
    found: list[object] = []
    for b, bias, activations in parts:
        found.append((b.format, b.swizzled, b.input_format, b.dtypes, b.transposed, activations))
        for x in (b.data, b.scale, b.global_scale, b.zero_point, b.order, b.input_amax, bias):
            found.append(x if x is None else (x.data_ptr(), x.dtype, x.shape, x.stride()))  # type: ignore[union-attr]
    return found


def _versions(parts: Sequence[Projection]) -> list[int]:
    return [version_of(x) for b, _, _ in parts for x in b[1:4] if x is not None]  # type: ignore[arg-type]


def _can_join(parts: Sequence[Projection]) -> bool:
    def kind(projection: Projection) -> list[object]:
        b, bias, activations = projection
        return [
            (x.dtype, x.device, x.dim(), x.shape[1:]) if isinstance(x, Tensor) else x
            for x in (*b, bias, activations)
        ]

    first = parts[0].b
    rows = SWIZZLED_ROWS if first.swizzled else max(first.format.rows, 1)
    tensors = [x for each in parts for x in _tensors(each).values()]
    return (
        all(kind(x) == kind(parts[0]) and x.b.shape[0] % rows == 0 for x in parts)
        and first.order is first.input_amax is None
        and all(x.b.data.nbytes % 16 == 0 for x in parts)
        and all(x.nbytes for x in tensors)
    )


def _replace(layer: Module, name: str, x: Tensor) -> None:
    if name == "bias":
        cast(Tensor, layer.bias).data = x
    elif isinstance(layer.weight, QuantizedWeight):
        setattr(layer.weight, ATTRIBUTES[name], x)
    else:
        cast(Tensor, layer.weight).data = x


on_sharding.append(forget)
