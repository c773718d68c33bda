"""A layer's call, in a form that `warmup` can plan at any number of rows."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from cutegemm.formats.quantized import Matrix, Quantized


class Call(NamedTuple):
    """One kind of layer, as `op(x, weight, *tensors, **options)`."""

    op: Callable[..., Tensor]
    weight: Matrix
    tensors: tuple[Matrix | None, ...]
    options: dict[str, object]
    dtype: torch.dtype  # of `x`
    covers: Sequence[Module] = ()  # the layers whose own calls it stands in for
    is_same_at_any_m: bool = False

    def inputs(self, m: int, device: torch.device | str) -> tuple[Matrix | None, ...]:
        x = torch.zeros(m, self.weight.shape[-1], dtype=self.dtype, device=device)
        return x, self.weight, *self.tensors

    def key(self) -> Hashable:
        def describe(x: object) -> object:
            if isinstance(x, tuple):
                return tuple(map(describe, x))
            if isinstance(x, Quantized):
                return describe(x.parts)
            if callable(x):  # by name, which is the same for every layer and in every process
                return getattr(x, "__qualname__", type(x).__qualname__)
            return (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x

        values = self.op, self.weight, *self.tensors, *self.options.values()
        return self.dtype, *map(describe, values)
