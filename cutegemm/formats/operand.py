"""The operand: a tensor with its scales, by name, from the public call to the launch."""

from collections.abc import Callable, Mapping
from math import prod
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from cutegemm.formats.descriptors import RAW, Format
from cutegemm.formats.layouts import swizzled_size, unswizzle
from cutegemm.formats.numeric import FLOATS, as_bytes

RawScale = Tensor | float | None
WEIGHT_ONLY = "none"  # as an `input_format`, it says that the activations stay as they are

T = TypeVar("T")
new_tuple = tuple.__new__  # this makes a named tuple in half the time of its constructor


class Operand(NamedTuple):
    """Data with its scales, stored as `[..., rows, K]`.

    A linear scale has the shape `format.scale_shape`, and a swizzled one is 1-D. A zero point has
    the shape and the strides of the scale. In the format `RAW`, the data and the scale are as a
    caller gave them, and `ops/gemm/operands.py` works out what they mean.
    """

    format: Format
    data: Tensor
    scale: Tensor | float | None = None
    global_scale: Tensor | None = None  # one float, or `[..., rows, 1]`
    swizzled: bool = False
    zero_point: Tensor | None = None
    order: Tensor | None = None  # the index along K of each stored column. No kernel takes it
    input_format: str | None = None  # what a checkpoint declares for this weight's activations
    # Their calibrated range, in place of each input's own. Under scales by row, it is only a bound.
    input_amax: Tensor | None = None  # one float, or one for each matrix
    # Those of the data and the scale, where parts are held as integers. Layers and traced programs
    # hold them so, because torch can neither trace nor save every narrow float.
    dtypes: tuple[torch.dtype, torch.dtype | None] | None = None
    transposed: bool = False  # it stands for the transpose of what is stored

    @property
    def T(self) -> "Operand":
        return new_tuple(Operand, self[:-1] + ((False,) if self[-1] else (True,)))

    @property
    def is_float(self) -> bool:
        """Whether it is an unquantised tensor, which can have a gradient."""
        return self.dtypes is None and self.scale is None and self.data.dtype in FLOATS

    @property
    def is_quantized(self) -> bool:
        """Whether it came as a `Quantized`."""
        return self.format is not RAW

    @property
    def scale_dtype(self) -> torch.dtype | None:
        """The true dtype of a scale that is a tensor."""
        if self.dtypes is not None:
            return self.dtypes[1]
        return self.scale.dtype if isinstance(self.scale, Tensor) else None

    @property
    def has_global_rows(self) -> bool:
        """Whether each row has a global scale of its own."""
        return self.global_scale is not None and self.global_scale.dim() > 0

    def typed(self) -> "Operand":
        """The same operand with every part in its true dtype."""
        if self.dtypes is None:
            return self
        return self._replace(
            data=_from_bits(self.data, self.dtypes[0]),
            scale=_from_bits(self.scale, self.dtypes[1]),
            global_scale=_from_bits(self.global_scale, torch.float32),
            zero_point=_from_bits(self.zero_point, torch.uint8),
            input_amax=_from_bits(self.input_amax, torch.float32),
            dtypes=None,
        )

    def as_bits(self) -> "Operand":
        """The same operand with narrow floats as bytes, unless that would drop a gradient."""
        data, scale = _to_bits(self.data), _to_bits(self.scale)
        if data is self.data and scale is self.scale:
            return self
        dtypes = self.data.dtype, self.scale.dtype if isinstance(self.scale, Tensor) else None
        return self._replace(data=data, scale=scale, dtypes=dtypes)

    @staticmethod
    def empty_like(
        x: Tensor, format: Format, swizzled: bool = False, symmetric: bool = True
    ) -> "Operand":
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
        return Operand(format, data, scale, global_scale, swizzled, zero_point)

    @property
    def shape(self) -> tuple[int, ...]:
        """The stored shape, in values and not in packed bytes."""
        return *self.data.shape[:-1], self.data.shape[-1] * self.format.packing

    @property
    def shown_shape(self) -> tuple[int, ...]:
        """The shape of what it stands for. That of a raw tensor counts bytes."""
        shape = self.shape if self.data.dim() else ()
        return (*shape[:-2], *shape[-2:][::-1]) if self.transposed else shape

    def check(self) -> None:
        """Parts that were checked once can change, as when a tensor's `.data` is assigned."""
        format, data, scale, global_scale, swizzled, zero_point, *_ = self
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
            fits &= global_scale.dtype == torch.float32
            fits &= global_scale.shape in ((), (*data.shape[:-1], 1))
        if self.input_amax is not None:
            fits &= self.input_amax.dtype == torch.float32
            fits &= self.input_amax.numel() == 1 or self.input_amax.shape == data.shape[:-2]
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

    def copied(self, copy: Callable[[Tensor], Tensor]) -> "Operand":
        """The same operand, with `copy` applied to each tensor."""
        new = {name: copy(as_bytes(x)).view(x.dtype) for name, x in self.tensors().items()}
        return self.with_tensors(new)

    def with_tensors(self, new: Mapping[str, Tensor]) -> "Operand":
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


def _from_bits(x: T, dtype: torch.dtype | None) -> T:
    """Anything but integers of the right size is left for the checks."""
    if not isinstance(x, Tensor) or x.is_floating_point() or dtype is None:
        return x
    return cast(T, x.view(dtype)) if x.itemsize == dtype.itemsize and x.dtype != dtype else x


def _to_bits(x: T) -> T:
    if isinstance(x, Tensor) and x.is_floating_point() and x.dtype.itemsize == 1:
        return x if x.requires_grad else cast(T, x.view(torch.uint8))
    return x


def have_one_layout(x: Tensor, y: Tensor) -> bool:
    strides = zip(x.shape, x.stride(), y.stride(), strict=False)
    return x.shape == y.shape and all(size < 2 or a == b for size, a, b in strides)


def in_original_order(columns: Tensor, order: Tensor | None) -> Tensor:
    return columns if order is None else columns.index_select(-1, order.argsort())
