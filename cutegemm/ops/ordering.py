"""Weights with activation ordering, whose columns are stored group by group.

A product does not depend on the order of K. So a public call gathers the columns of its other
operands into the stored order, and then goes on with a weight that has none.
"""

from typing import cast

from torch import Tensor

from cutegemm.formats.numeric import as_bytes
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.formats.scaled import RawScale


def has_order(weight: object) -> bool:
    return isinstance(weight, Quantized) and weight.parts.order is not None


def as_stored(weight: Quantized) -> Quantized:
    return Quantized.wrap(weight.parts._replace(order=None), weight.transposed, weight.inputs)


def without_order(x: Matrix, weight: Matrix, scale: RawScale = None) -> tuple[Matrix, Quantized]:
    """`x`, whose raw scale is `scale`, and a weight that `has_order`, both in the stored order."""
    order, stored = cast(Tensor, cast(Quantized, weight).order), as_stored(cast(Quantized, weight))
    if isinstance(x, Quantized):
        scale = x.parts.scale if x.parts.format.group else None
    has_groups = isinstance(scale, Tensor) and scale.dim() > 1 and scale.shape[-1] > 1
    if has_groups or (isinstance(x, Quantized) and x.transposed):
        raise ValueError(
            "The weight has activation ordering, which would break up the groups of quantised "
            "activations. Pass them unquantised, or as [M, K] with a scale for each row."
        )
    if isinstance(x, Quantized):
        return Quantized.wrap(x.parts._replace(data=gather(x.parts.data, order))), stored
    return gather(x, order), stored


def gather(x: Tensor, order: Tensor) -> Tensor:
    """An `x` that does not fit is left for the call's own checks."""
    if not isinstance(x, Tensor) or x.shape[-1:] != order.shape or x.device != order.device:
        return x
    if x.itemsize == 1:
        return as_bytes(x).index_select(-1, order).view(x.dtype)
    return x.index_select(-1, order)
