"""Weights with activation ordering, whose columns are stored group by group.

A product does not depend on the order of K. So a call gathers the columns of its other operands
into the stored order, and then goes on with a weight that has none.
"""

from torch import Tensor

from cutegemm.core.kernel import copy_of
from cutegemm.dispatch.launch import note_copies
from cutegemm.formats.numeric import as_bytes
from cutegemm.formats.operand import Operand

GATHERED = copy_of("a", "gathered into the weight's order")


def has_order(a: Operand, b: Operand) -> bool:
    """Whether `b` has one. It raises unless `a` can be gathered into it."""
    if a.order is not None:
        raise ValueError("a has activation ordering, so it must be the weight. Pass its .T as b.")
    if b.order is None:
        return False
    scale = a.scale if a.format.group or not a.is_quantized else None
    has_groups = isinstance(scale, Tensor) and scale.dim() > 1 and scale.shape[-1] > 1
    if has_groups or a.transposed:
        raise ValueError(
            "The weight has activation ordering, which would break up the groups of quantised "
            "activations. Pass them unquantised, or as [M, K] with a scale for each row."
        )
    return True


def in_stored_order(a: Operand, b: Operand) -> tuple[Operand, Operand]:
    assert b.order is not None
    note_copies(GATHERED)
    return a._replace(data=gather(a.data, b.order)), b._replace(order=None)


def gather(x: Tensor, order: Tensor) -> Tensor:
    """An `x` that does not fit is left for the call's own checks."""
    if not isinstance(x, Tensor) or x.shape[-1:] != order.shape or x.device != order.device:
        return x
    if x.itemsize == 1:
        return as_bytes(x).index_select(-1, order).view(x.dtype)
    return x.index_select(-1, order)
