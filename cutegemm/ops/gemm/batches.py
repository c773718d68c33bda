"""Turns operands with leading dimensions into the matrices that a kernel reads."""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from cutegemm.core.gemm import Batches, Stack
from cutegemm.core.kernel import Copy, copy_of
from cutegemm.core.views import as_matrix, dense_copy, try_view
from cutegemm.formats.numeric import as_bytes
from cutegemm.formats.operand import Operand
from cutegemm.formats.slicing import by_row


class Matrices(NamedTuple):
    a: Operand  # `[M, K]`; in a batch, the first matrix
    b: Operand  # `[N, K]`, likewise
    batches: Batches | None
    copies: tuple[Copy, ...]


def leading_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """The broadcast of the dimensions before two operands' last two."""
    if len(b) == 2:
        return tuple(a[:-2])
    try:
        return tuple(torch.broadcast_shapes(a[:-2], b[:-2]))
    except RuntimeError:
        raise ValueError(
            f"a has the leading dimensions {list(a[:-2])} and b has {list(b[:-2])}, which do not "
            "broadcast. Each pair of sizes must be equal, or one of them must be 1."
        ) from None


def matrices(a: Operand, b: Operand, align: bool) -> Matrices:
    """If there is only one `b`, all the rows of `a` make one product."""
    leading = leading_shape(a.shape, b.shape)
    b, stack_b, copies_b = _as_stack(b, leading, "b")
    if stack_b.count == 1 and prod(a.shape[:-2]) == prod(leading):
        a, copies_a = flatten(a, align)
        return Matrices(a, b, None, copies_a + copies_b)
    a, stack_a, copies_a = _as_stack(a, leading, "a")
    return Matrices(a, b, Batches(prod(leading), stack_a, stack_b), copies_a + copies_b)


def _as_stack(
    x: Operand, leading: tuple[int, ...], name: str
) -> tuple[Operand, Stack, tuple[Copy, ...]]:
    """The first matrix, the way to the others, and the copies that this took."""
    if x.data.dim() == 2:
        return x, Stack(), ()
    copies: tuple[Copy, ...] = ()
    if x.swizzled:
        x = x._replace(scale=x.linear_scale(), swizzled=False)
        copies += (copy_of(name, "whose scale is unswizzled"),)
    own = (1,) * (len(leading) + 2 - x.data.dim()) + x.shape[:-2]
    # Broadcast dimensions before or after those that the operand has cost nothing.
    has = [i for i, size in enumerate(own) if size != 1]
    first, end = (has[0], has[-1] + 1) if has else (0, 0)
    count, stacks = prod(leading[first:end]), {}
    for part, tensor in x.tensors().items():
        if tensor.dim() > 2:
            matrix = tensor.shape[-2:]
            wide = (
                as_bytes(tensor).view(*own[first:end], *matrix).expand(*leading[first:end], *matrix)
            )
            if (stack := try_view(wide, (count, *matrix))) is None:
                stack = wide.reshape(count, *matrix)
                copies += (copy_of(name, f"whose matrices' {part} has no common stride"),)
            stacks[part] = (stack if count else stack.new_empty(1, *matrix)).view(tensor.dtype)
    strides = [stacks[x].stride(0) if x in stacks else 0 for x in ("data", "scale", "global_scale")]
    layout = Stack(count, prod(leading[end:]), *strides) if count != 1 and any(strides) else Stack()
    return x.with_tensors({part: stack[0] for part, stack in stacks.items()}), layout, copies


def flatten(a: Operand, align: bool) -> tuple[Operand, tuple[Copy, ...]]:
    """`a` as one `[M, K]` matrix, and the copies that this took."""
    if a.format.rows > 1 and prod(a.shape[:-2]) > 1 and a.shape[-2] % a.format.rows:
        a, copies = flatten(by_row(a._replace(scale=a.linear_scale().float())), align)
        return a, (
            *copies,
            copy_of("scale_a", "repeated for each row as blocks end between batches"),
        )
    found: dict[str, Tensor] = {}
    copies = ()
    for name, x in a.tensors().items():
        if name == "data" or x.dim() > 2:
            rows = prod(x.shape[:-1])
            if (matrix := as_matrix(x, rows, align and name == "data")) is None:
                matrix = dense_copy(x).view(rows, x.shape[-1])
                copies += (copy_of("a", f"whose {name} is not one aligned matrix"),)
            found[name] = matrix
    return a.with_tensors(found), copies
