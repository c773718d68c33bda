"""Slices, shards and joins an operand, with its data and scales together."""

from collections.abc import Sequence
from math import gcd, lcm
from operator import index as as_integer
from types import EllipsisType
from typing import cast

import torch
from torch import Tensor

from cutegemm.formats.descriptors import WHOLE_ROW, find_format
from cutegemm.formats.layouts import swizzle, swizzled_size
from cutegemm.formats.numeric import as_bytes, ceil_div, unpack_nibbles
from cutegemm.formats.operand import Operand

Index = int | slice | EllipsisType | tuple[int | slice | EllipsisType, ...]


def take(parts: Operand, index: Index) -> Operand:
    """Slices an operand. Data and linear scales become views, and a swizzled scale is copied."""
    format, shape = parts.format, parts.shape
    items = _one_per_dimension(index, len(shape))
    if parts.transposed:
        items[-2:] = items[-1], items[-2]
    data_index: list[int | slice] = []
    scale_index: list[int | slice] = []
    for dim, (item, size, block) in enumerate(zip(items, shape, _blocks(parts), strict=True)):
        is_k = dim == len(shape) - 1
        if not is_k and block == 1 and (isinstance(item, slice) or dim < len(shape) - 2):
            data_index.append(item)
            scale_index.append(item)
            continue
        packing = format.packing if is_k else 1
        start, stop = _whole_blocks(item, size, lcm(block, packing), format.name)
        if is_k and parts.order is not None and stop - start != size:
            raise ValueError(
                "A weight with activation ordering has its groups scattered along K, so it cannot "
                "be cut there. Slice or shard it along N."
            )
        data_index.append(slice(start // packing, stop // packing))
        scales = slice(start // block, ceil_div(stop, block) if stop > start else start // block)
        scale_index.append(slice(None) if is_k and not format.group else scales)

    scale = parts.scale
    if isinstance(scale, Tensor) and format.rows:
        scale = parts.linear_scale()[tuple(scale_index)]
        scale = swizzle(scale.flatten(0, -2)) if parts.swizzled else scale
    zero_point = None if parts.zero_point is None else parts.zero_point[tuple(scale_index)]
    if parts.has_global_rows:
        parts = parts._replace(
            global_scale=cast(Tensor, parts.global_scale)[tuple(data_index[:-1])]
        )
    if parts.input_amax is not None and parts.input_amax.shape == shape[:-2]:
        parts = parts._replace(input_amax=parts.input_amax[tuple(data_index[:-2])])
    return parts._replace(data=parts.data[tuple(data_index)], scale=scale, zero_point=zero_point)


def take_view(parts: Operand, dim: int, item: int | slice) -> Operand | None:
    """A slice that shares all its memory with the whole, or None if there is none."""
    try:
        part = take(parts, (*[slice(None)] * dim, item))
    except ValueError:
        return None
    if not parts.swizzled:
        return part
    is_rows = len(parts.shape) == 2 and dim == parts.transposed and isinstance(item, slice)
    if not is_rows or (start := cast(slice, item).indices(parts.shape[0])[0]) % 128:
        return None
    first = swizzled_size(start, parts.format.scale_shape(parts.shape)[1])
    whole, size = cast(Tensor, parts.scale), cast(Tensor, part.scale).numel()
    return part._replace(scale=whole[first : first + size])


def shard_index(parts: Operand, dim: int, rank: int, ranks: int) -> Index:
    """The index of one of `ranks` equal shards along `dim`."""
    sizes = list(zip(parts.shape, _blocks(parts), strict=True))
    if parts.transposed:
        sizes[-2:] = sizes[-1], sizes[-2]
    if not (-len(sizes) <= dim < len(sizes) and 0 <= rank < ranks):
        given = f"dim={dim}, rank={rank} and ranks={ranks} do not fit {len(sizes)} dimensions"
        raise ValueError(f"{given}. Count dim and rank from 0.")
    size, block = sizes[dim]
    if ranks > 1 and size % (ranks * block):
        fits = [n for n in range(1, 65) if n == 1 or size % (n * block) == 0]
        raise ValueError(
            f"{size} values of {parts.format.name} do not make {ranks} equal shards of whole "
            f"blocks of {block}. Use the other dimension, or {', '.join(map(str, fits))} shards."
        )
    each = size // ranks
    return *[slice(None)] * (dim % len(sizes)), slice(rank * each, (rank + 1) * each)


def _blocks(parts: Operand) -> list[int]:
    """How many values share a scale, along each dimension."""
    dims, format = len(parts.shape), parts.format
    return [*[1] * dims, max(format.rows, 1), max(format.group, 1)][-dims:]


def _one_per_dimension(index: Index, dims: int) -> list[int | slice]:
    items = list(index) if isinstance(index, tuple) else [index]
    gap = next((i for i, item in enumerate(items) if item is ...), len(items))
    before, after = items[:gap], items[gap + 1 :]
    if len(before) + len(after) > dims:
        raise IndexError(f"Too many indices for a Quantized of {dims} dimensions.")
    items = [*before, *[slice(None)] * (dims - len(before) - len(after)), *after]
    try:
        return [x if isinstance(x, slice) else as_integer(cast(int, x)) for x in items]
    except TypeError:
        raise TypeError(f"A Quantized takes slices and integers, not {index!r}.") from None


def _whole_blocks(item: int | slice, size: int, block: int, name: str) -> tuple[int, int]:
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


def join(operands: Sequence[Operand], dim: int) -> Operand | None:
    """Concatenates along a stored dimension, or gives None if no one format holds all the values.

    Along any dimension but K, scales that a seam would cut are repeated for each row.
    """
    is_k = dim % len(operands[0].shape) == len(operands[0].shape) - 1
    has_zero_points = any(x.zero_point is not None for x in operands)
    parts = [_for_joining(x, has_zero_points) for x in operands]
    block = _blocks(parts[0])[dim]
    if any(x.shape[dim] % block for x in parts[:-1]):
        if is_k:
            return None
        parts = list(map(by_row, parts))
    if not (is_k or _are_equal([x.global_scale for x in parts], scalars_only=True)):
        parts = list(map(with_global_rows, parts))
    first = parts[0]
    names = [
        "data",
        "scale",
        "zero_point",
        *["global_scale"] * (first.has_global_rows and not is_k),
    ]
    is_leading = dim % len(first.shape) < len(first.shape) - 2
    if is_leading and first.input_amax is not None and first.input_amax.dim():
        names.append("input_amax")
    if is_k and (not first.format.group or first.order is not None):
        return None
    if not all(_can_join(first, x, dim, names) for x in parts[1:]):
        return None
    joined = {
        name: torch.cat([as_bytes(x.tensors()[name]) for x in parts], dim).view(like.dtype)
        for name, like in first.tensors().items()
        if name in names
    }
    return first.with_tensors(joined)


def in_one_format(parts: list[Operand]) -> list[Operand]:
    """Where they differ, the widest codes and scales and the smallest group hold them all."""
    kinds = {(x.format, cast(Tensor, x.scale).dtype) for x in parts}
    formats = {format for format, _ in kinds}
    is_fp8 = all(x.family == "scaled fp8" for x in formats)
    if len(kinds) == 1 or not (is_fp8 or all(x.has_zero_point for x in formats)):
        return parts
    group = gcd(*(x.group for x in formats))
    if is_fp8:
        format = find_format("fp8_group", group) if group else find_format("fp8_row")
    else:
        format = find_format(min(formats, key=lambda x: x.packing).name, group or WHOLE_ROW)
    found = []
    for x in map(by_row, parts):
        k, scale, zero_point = x.shape[-1], x.linear_scale().float(), x.zero_point
        if x.format.packing > format.packing:
            shift = format.middle - x.format.middle
            x = x._replace(data=unpack_nibbles(as_bytes(x.data)) + shift)
            zero_point = None if zero_point is None else zero_point + shift
        columns = torch.arange(ceil_div(k, group or k)) * group // (x.format.group or k)
        zero_point = None if zero_point is None else zero_point[:, columns]
        found.append(x._replace(format=format, scale=scale[:, columns], zero_point=zero_point))
    return found


def by_row(x: Operand) -> Operand:
    """The same values with scales of their own for each row, so that any row can be cut out."""
    scale, format = x.linear_scale(), x.format
    if not format.rows:
        name = format.name.replace("tensor", "row")
        return x._replace(format=find_format(name), scale=scale.expand(*x.shape[:-1], 1))
    if format.rows == 1:
        return x
    repeated = as_bytes(scale).repeat_interleave(format.rows, -2)[..., : x.shape[-2], :]
    groups = find_format("fp8_group", format.group)
    return x._replace(format=groups, scale=repeated.view(scale.dtype))


def with_own_blocks(x: Operand, first_row: int) -> Operand:
    """For some rows of a matrix, which came with the block scales of all its rows."""
    (block, within), rows = divmod(first_row, x.format.rows), x.shape[-2]
    scale = cast(Tensor, x.scale)[..., block : block + ceil_div(within + rows, x.format.rows), :]
    if not within:
        return x._replace(scale=scale)
    repeated = scale.repeat_interleave(x.format.rows, -2)[..., within : within + rows, :]
    return x._replace(format=find_format("fp8_group", x.format.group), scale=repeated)


def with_global_rows(x: Operand) -> Operand:
    """The same values, with a global scale for each row."""
    own = x.data.new_ones((), dtype=torch.float32) if x.global_scale is None else x.global_scale
    return x._replace(global_scale=own.expand(*x.shape[:-1], 1))


def with_one_global_scale(x: Operand) -> Operand:
    """The inverse, wherever all the rows have the same one."""
    if not (x.has_global_rows and (own := cast(Tensor, x.global_scale)).numel()):
        return x
    first = own.flatten()[0].clone()
    return x._replace(global_scale=first) if own.is_meta or (own == first).all() else x


def _for_joining(x: Operand, has_zero_points: bool) -> Operand:
    if not x.format.rows:
        return by_row(x)
    scale = x.linear_scale()
    if has_zero_points and x.zero_point is None:
        middle = torch.full_like(scale, x.format.middle, dtype=torch.uint8)
        x = x._replace(zero_point=middle)
    return x._replace(scale=scale, swizzled=False)


def _can_join(first: Operand, other: Operand, dim: int, joined: list[str]) -> bool:
    def layout(x: Operand) -> object:
        shape, dtypes = list(x.shape), {name: y.dtype for name, y in x.tensors().items()}
        del shape[dim]
        return x.format, x.input_format, x.transposed, shape, dtypes

    shared = first.tensors().keys() - set(joined)
    return layout(first) == layout(other) and all(
        _are_equal([first.tensors()[name], other.tensors()[name]]) for name in shared
    )


def _are_equal(tensors: Sequence[Tensor | None], scalars_only: bool = False) -> bool:
    first = tensors[0]
    if first is None or any(x is None for x in tensors):
        return all(x is None for x in tensors)
    if scalars_only and first.dim():
        return False
    others = cast(Sequence[Tensor], tensors[1:])
    return all(x.shape == first.shape and (x.is_meta or torch.equal(x, first)) for x in others)
