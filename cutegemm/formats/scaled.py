"""Data with its scales, checked and seen as `[..., rows, K]`."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegemm.formats.layouts import unswizzle
from cutegemm.formats.names import Format
from cutegemm.formats.values import as_bytes, decode, spread


class Scaled(NamedTuple):
    """A linear scale has the shape `format.scale_shape`; a swizzled one is 1-D."""

    format: Format
    data: Tensor
    scale: Tensor | float | None = None
    global_scale: Tensor | None = None
    swizzled: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """In values, not packed bytes."""
        return *self.data.shape[:-1], self.data.shape[-1] * self.format.packing

    def copied(self, copy: Callable[[Tensor], Tensor]) -> "Scaled":
        """These parts, with `copy` applied to each tensor."""
        copies: Any = {
            name: copy(as_bytes(part)).view(part.dtype)
            for name, part in self._asdict().items()
            if isinstance(part, Tensor)
        }
        return self._replace(**copies)

    def linear_scale(self) -> Tensor:
        assert isinstance(self.scale, Tensor)
        if not self.swizzled:
            return self.scale
        shape = self.format.scale_shape(self.shape)
        return unswizzle(self.scale, prod(shape[:-1]), shape[-1]).reshape(shape)

    def values(self, dtype: torch.dtype) -> Tensor:
        values = decode(self.data, dtype)
        if isinstance(self.scale, Tensor):
            values = values * spread(self.linear_scale().to(dtype), self.format, self.shape)
        elif self.scale is not None:
            values = values * torch.tensor(self.scale, dtype=torch.float32).item()
        return values if self.global_scale is None else values * self.global_scale.to(dtype)
