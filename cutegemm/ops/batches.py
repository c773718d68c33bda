"""Turns operands with leading dimensions into the matrices that a kernel reads."""

from math import prod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.core.gemm import Batches, Stack
from cutegemm.core.kernel import T
from cutegemm.formats.descriptors import find_format
from cutegemm.formats.numeric import as_bytes, is_aligned
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.formats.scaled import Scaled


class Matrices(NamedTuple):
    a: Scaled  # `[M, K]`; in a batch, the first matrix
    b: Scaled  # `[N, K]`, likewise
    batches: Batches | None
    copies: tuple[str, ...]  # in words


class Vectors(NamedTuple):
    """Which operands are 1-D. As in `torch.matmul`, each is a matrix for the length of the call."""

    a: bool
    b: bool = False

    @staticmethod
    def of(a: object, b: object, scale_a: object = None, scale_b: object = None) -> "Vectors":
        return Vectors(
            isinstance(a, Tensor) and a.dim() == 1 and scale_a is None,
            isinstance(b, Tensor) and b.dim() == 1 and scale_b is None,
        )

    def operands(self, a: Matrix, b: Matrix) -> tuple[Matrix, Matrix]:
        return (
            cast(Tensor, a)[None] if self.a else a,
            cast(Tensor, b)[:, None] if self.b else b,
        )

    def expand(self, x: T) -> T:
        """For a tensor of the result's shape. Anything else is left for the checks."""
        if not isinstance(x, Tensor):
            return x
        matrix = x[..., None] if self.b else x
        return cast(T, matrix.unsqueeze(-2) if self.a and matrix.dim() else matrix)

    def squeeze(self, result: T) -> T:
        if isinstance(result, Quantized):
            if self.b:
                raise ValueError("out_format scales along N, which a 1-D b lacks. Use b[:, None].")
            format, data, scale, *_ = result.parts
            parts = Scaled(format, data.squeeze(-2), cast(Tensor, scale).squeeze(-2))
            return cast(T, Quantized.wrap(parts))
        rows = cast(Tensor, result).squeeze(-2) if self.a else cast(Tensor, result)
        return cast(T, rows.squeeze(-1) if self.b else rows)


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


def matrices(a: Scaled, b: Scaled, align: bool) -> Matrices:
    """If there is only one `b`, all the rows of `a` make one product."""
    leading = leading_shape(a.shape, b.shape)
    b, stack_b, copies_b = _as_stack(b, leading, "b")
    if stack_b.count == 1 and prod(a.shape[:-2]) == prod(leading):
        a, copies_a = flatten(a, align)
        return Matrices(a, b, None, copies_a + copies_b)
    a, stack_a, copies_a = _as_stack(a, leading, "a")
    return Matrices(a, b, Batches(prod(leading), stack_a, stack_b), copies_a + copies_b)


def _as_stack(
    x: Scaled, leading: tuple[int, ...], name: str
) -> tuple[Scaled, Stack, tuple[str, ...]]:
    """The first matrix, the way to the others, and the copies that this took."""
    if x.data.dim() == 2:
        return x, Stack(), ()
    copies: tuple[str, ...] = ()
    if x.swizzled:
        x = x._replace(scale=x.linear_scale(), swizzled=False)
        copies += (f"the scale of {name}, unswizzled",)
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
            if (stack := _view(wide, (count, *matrix))) is None:
                stack = wide.reshape(count, *matrix)
                copies += (f"the {part} of {name}, whose matrices have no common stride",)
            stacks[part] = (stack if count else stack.new_empty(1, *matrix)).view(tensor.dtype)
    data, scale = stacks["data"], stacks.get("scale")
    strides = data.stride(0), 0 if scale is None else scale.stride(0)
    layout = Stack(count, prod(leading[end:]), *strides) if count != 1 and any(strides) else Stack()
    return x.with_tensors({part: stack[0] for part, stack in stacks.items()}), layout, copies


def flatten(a: Scaled, align: bool) -> tuple[Scaled, tuple[str, ...]]:
    """`a` as one `[M, K]` matrix, and the copies that this took."""
    if a.format.rows > 1 and prod(a.shape[:-2]) > 1 and a.shape[-2] % a.format.rows:
        repeated = a.linear_scale().float().repeat_interleave(a.format.rows, -2)
        repeated = repeated[..., : a.shape[-2], :].contiguous()
        by_row = find_format("fp8_group", a.format.group)
        a, copies = flatten(a._replace(format=by_row, scale=repeated), align)
        return a, (*copies, "scale_a, repeated for each row as its blocks end between batches")
    found: dict[str, Tensor] = {}
    copies = ()
    for name, x in a.tensors().items():
        if name == "data" or x.dim() > 2:
            rows = prod(x.shape[:-1])
            if (matrix := as_matrix(x, rows, align and name == "data")) is None:
                dense = as_bytes(x).clone(memory_format=torch.contiguous_format)
                matrix = dense.view(rows, x.shape[-1]).view(x.dtype)
                copies += (f"the {name} of a, whose strides do not make one aligned matrix",)
            found[name] = matrix
    return a.with_tensors(found), copies


def as_matrix(x: Tensor, rows: int, align: bool) -> Tensor | None:
    """A 2-D view, if there is one. With `align`, it must be as well aligned as a new tensor."""
    if (matrix := _view(x, (rows, x.shape[-1]))) is None:
        return None
    is_dense = matrix.is_contiguous() or (matrix.stride(1) == 1 and matrix.stride(0) % 16 == 0)
    return matrix if not align or (is_dense and is_aligned(matrix, 16)) else None


def _view(x: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    try:
        return x.view(shape)
    except RuntimeError:
        return None
