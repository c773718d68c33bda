"""An operand's tensors as one named bundle, and the slicing of its data and scales together."""

from collections.abc import Callable, Mapping
from math import lcm, prod
from operator import index as as_integer
from types import EllipsisType
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.formats.descriptors import Format
from cutegemm.formats.layouts import swizzle, swizzled_size, unswizzle
from cutegemm.formats.numeric import as_bytes, ceil_div

RawScale = Tensor | float | None
Index = int | slice | EllipsisType | tuple[int | slice | EllipsisType, ...]


class Scaled(NamedTuple):
    """Checked data with its scales, seen as `[..., rows, K]`. It goes from `ops` to the kernel.

    A linear scale has the shape `format.scale_shape`, and a swizzled one is 1-D. A zero point has
    the shape and the strides of the scale.
    """

    format: Format
    data: Tensor
    scale: Tensor | float | None = None
    global_scale: Tensor | None = None
    swizzled: bool = False
    zero_point: Tensor | None = None
    order: Tensor | None = None  # the index along K of each stored column. No kernel takes it

    @staticmethod
    def of(
        format: Format, data: Tensor, scale: RawScale, aux: Tensor | None, swizzled: bool = False
    ) -> "Scaled":
        if format.has_zero_point:
            return Scaled(format, data, scale, zero_point=aux)
        return Scaled(format, data, scale, aux, swizzled)

    @property
    def aux(self) -> Tensor | None:
        """The global scale or the zero point, which share one place among flat arguments."""
        return self.global_scale if self.zero_point is None else self.zero_point

    @staticmethod
    def empty_like(
        x: Tensor, format: Format, swizzled: bool = False, symmetric: bool = True
    ) -> "Scaled":
        """Allocates what a quantiser fills for `x`."""
        data = x.new_empty((*x.shape[:-1], x.shape[-1] // format.packing), dtype=format.dtypes[0])
        shape, scale = format.scale_shape(x.shape), None
        if swizzled:
            size = swizzled_size(prod(shape[:-1]), shape[-1])
            make = x.new_zeros if size > prod(shape) else x.new_empty  # the padding is zero
            scale = make(size, dtype=torch.uint8).view(format.scale_dtypes[0])
        elif format.scale_dtypes:
            scale = x.new_empty(shape, dtype=format.scale_dtypes[0])
        global_scale = x.new_empty((), dtype=torch.float32) if format.has_global_scale else None
        zero_point = None if symmetric else x.new_empty(shape, dtype=torch.uint8)
        return Scaled(format, data, scale, global_scale, swizzled, zero_point)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape in values, not in packed bytes."""
        return *self.data.shape[:-1], self.data.shape[-1] * self.format.packing

    def check(self) -> None:
        """Parts that were checked once can change, as when a tensor's `.data` is assigned."""
        format, data, scale, global_scale, swizzled, zero_point, _ = self
        fits = data.dtype in format.dtypes and isinstance(scale, Tensor) == bool(
            format.scale_dtypes
        )
        if fits and isinstance(scale, Tensor):
            shape = format.scale_shape(self.shape)
            shape = (swizzled_size(prod(shape[:-1]), shape[-1]),) if swizzled else shape
            fits = scale.shape == shape and scale.dtype in format.scale_dtypes
            if zero_point is not None:
                fits &= zero_point.dtype == torch.uint8 and have_one_layout(scale, zero_point)
        if global_scale is not None:
            fits &= global_scale.dtype == torch.float32 and global_scale.numel() == 1
        if not fits:
            parts = [
                f"{x.dtype} {list(x.shape)} as its {name}" for name, x in self.tensors().items()
            ]
            raise ValueError(
                f"An operand in {format.name} has {' and '.join(parts)}, which do not fit that "
                "format. If one of them was replaced, make a new Quantized or layer instead."
            )

    def tensors(self) -> dict[str, Tensor]:
        """The fields that hold a tensor, by name."""
        return {
            name: x for name, x in zip(self._fields, self, strict=True) if isinstance(x, Tensor)
        }

    def copied(self, copy: Callable[[Tensor], Tensor]) -> "Scaled":
        """The same operand, with `copy` applied to each tensor."""
        new = {name: copy(as_bytes(x)).view(x.dtype) for name, x in self.tensors().items()}
        return self.with_tensors(new)

    def with_tensors(self, new: Mapping[str, Tensor]) -> "Scaled":
        return self._replace(**new)  # type: ignore[arg-type]

    def linear_scale(self) -> Tensor:
        assert isinstance(self.scale, Tensor)
        if not self.swizzled:
            return self.scale
        shape = self.format.scale_shape(self.shape)
        return unswizzle(self.scale, prod(shape[:-1]), shape[-1]).reshape(shape)

    def values(self, dtype: torch.dtype) -> Tensor:
        """The dequantised values, computed in plain PyTorch."""
        values = self.format.decode(self.data, dtype, self.zero_point)
        if isinstance(self.scale, Tensor):
            values = values * self.format.broadcast(self.linear_scale().to(dtype), values.shape)
        elif isinstance(self.scale, float | int):  # kernels receive it as FP32
            values = values * torch.tensor(self.scale, dtype=torch.float32).item()
        values = in_original_order(values, self.order)
        return values if self.global_scale is None else values * self.global_scale.to(dtype)


def have_one_layout(x: Tensor, y: Tensor) -> bool:
    strides = zip(x.shape, x.stride(), y.stride(), strict=False)
    return x.shape == y.shape and all(size < 2 or a == b for size, a, b in strides)


def in_original_order(columns: Tensor, order: Tensor | None) -> Tensor:
    return columns if order is None else columns.index_select(-1, order.argsort())


def take(parts: Scaled, index: Index, transposed: bool) -> Scaled:
    """Slices an operand. Data and linear scales become views, and a swizzled scale is copied."""
    format, shape = parts.format, parts.shape
    items = _one_per_dimension(index, len(shape))
    if transposed:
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
    return parts._replace(data=parts.data[tuple(data_index)], scale=scale, zero_point=zero_point)


def shard_index(parts: Scaled, transposed: bool, dim: int, rank: int, ranks: int) -> Index:
    """The index of one of `ranks` equal shards along `dim`."""
    sizes = list(zip(parts.shape, _blocks(parts), strict=True))
    if transposed:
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


def _blocks(parts: Scaled) -> list[int]:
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
