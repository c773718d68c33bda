"""Slices data and scales together."""

from math import lcm
from operator import index as as_integer
from typing import Any

from torch import Tensor

from cutegemm.formats.layouts import swizzle
from cutegemm.formats.names import ceil_div
from cutegemm.formats.scaled import Scaled


def take(parts: Scaled, index: Any, transposed: bool) -> Scaled:
    """Data and linear scales become views. A swizzled scale is copied."""
    format, shape = parts.format, parts.shape
    items = _one_per_dimension(index, len(shape))
    if transposed:
        items[-2:] = items[-1], items[-2]
    blocks = _blocks(parts)
    data_index: list[Any] = []
    scale_index: list[Any] = []
    for dim, (item, size, block) in enumerate(zip(items, shape, blocks, strict=True)):
        is_k = dim == len(shape) - 1
        if not is_k and block == 1 and (isinstance(item, slice) or dim < len(shape) - 2):
            data_index.append(item)
            scale_index.append(item)
            continue
        packing = format.packing if is_k else 1
        start, stop = _whole_blocks(item, size, lcm(block, packing), format.name)
        data_index.append(slice(start // packing, stop // packing))
        scales = slice(start // block, ceil_div(stop, block) if stop > start else start // block)
        scale_index.append(slice(None) if is_k and not format.group else scales)

    scale = parts.scale
    if isinstance(scale, Tensor) and format.rows:
        scale = parts.linear_scale()[tuple(scale_index)]
        scale = swizzle(scale.flatten(0, -2)) if parts.swizzled else scale
    return parts._replace(data=parts.data[tuple(data_index)], scale=scale)


def shard_index(parts: Scaled, transposed: bool, dim: int, rank: int, ranks: int) -> Any:
    sizes = list(zip(parts.shape, _blocks(parts), strict=True))
    if transposed:
        sizes[-2:] = sizes[-1], sizes[-2]
    if not (-len(sizes) <= dim < len(sizes) and 0 <= rank < ranks):
        came = f"dim={dim}, rank={rank} and ranks={ranks} do not fit {len(sizes)} dimensions"
        raise ValueError(f"{came}. Count dim and rank from 0.")
    size, block = sizes[dim]
    if ranks > 1 and size % (ranks * block):
        fits = [n for n in range(1, 65) if n == 1 or size % (n * block) == 0]
        raise ValueError(
            f"{size} values of {parts.format.name} do not make {ranks} equal shards of whole "
            f"blocks of {block}. Use the other dimension, or {', '.join(map(str, fits))} shards."
        )
    each = size // ranks
    return *[slice(None)] * (dim % len(sizes)), slice(rank * each, (rank + 1) * each)


def _blocks(parts: Scaled) -> list[int]:
    """How many values share a scale, along each dimension."""
    dims, format = len(parts.shape), parts.format
    return [*[1] * dims, max(format.rows, 1), max(format.group, 1)][-dims:]


def _one_per_dimension(index: Any, dims: int) -> list[Any]:
    items = list(index) if isinstance(index, tuple) else [index]
    gap = next((i for i, item in enumerate(items) if item is ...), len(items))
    before, after = items[:gap], items[gap + 1 :]
    if len(before) + len(after) > dims:
        raise IndexError(f"Too many indices for a Quantized of {dims} dimensions.")
    items = before + [slice(None)] * (dims - len(before) - len(after)) + after
    try:
        return [item if isinstance(item, slice) else as_integer(item) for item in items]
    except TypeError:
        raise TypeError(f"A Quantized takes slices and integers, not {index!r}.") from None


def _whole_blocks(item: Any, size: int, block: int, name: str) -> tuple[int, int]:
    if not isinstance(item, slice):
        raise ValueError(
            f"The index {item} would drop one of the last two dimensions. "
            f"Use a slice, such as {item}:{item + 1 or ''}."
        )
    start, stop, step = item.indices(size)
    stop = max(start, stop)
    if step != 1 or (start % block and start != size) or (stop % block and stop != size):
        raise ValueError(
            f"The slice {start}:{stop}:{step} cuts through the blocks of {name}. "
            f"Use a step of 1, and start and stop on multiples of {block}."
        )
    return start, stop
