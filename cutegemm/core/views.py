"""Views of tensors and allocators for operands, which several layers of the host need."""

from collections.abc import Callable
from math import prod
from types import NoneType

import torch
from torch import Tensor

from cutegemm.core.torch_private import allocator
from cutegemm.formats.numeric import as_bytes, is_aligned
from cutegemm.formats.operand import Operand, new_tuple


def as_matrix(x: Tensor, rows: int, align: bool) -> Tensor | None:
    """A 2-D view, if there is one. With `align`, it must be as well aligned as a new tensor."""
    if (matrix := try_view(x, (rows, x.shape[-1]))) is None:
        return None
    is_dense = matrix.is_contiguous() or (matrix.stride(1) == 1 and matrix.stride(0) % 16 == 0)
    return matrix if not align or (is_dense and is_aligned(matrix, 16)) else None


def try_view(x: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    try:
        return x.view(shape)
    except RuntimeError:
        return None


def dense_copy(x: Tensor) -> Tensor:
    return as_bytes(x).clone(memory_format=torch.contiguous_format).view(x.dtype)


def span(x: object) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if not isinstance(x, Tensor) or x.numel() == 0:
        return 0
    return x.itemsize * (1 + sum(s * (n - 1) for s, n in zip(x.stride(), x.shape, strict=True)))


def operand_allocator(like: Operand, device: torch.device) -> Callable[[], Operand]:
    """A quick `Operand.empty_like`, for operands like this one."""
    format, swizzled, rest = like.format, like.swizzled, like[6:]
    data, scale, global_scale, zero_point = (
        allocator(part.shape, part.dtype, device) if isinstance(part, Tensor) else NoneType
        for part in (like.data, like.scale, like.global_scale, like.zero_point)
    )
    is_padded = swizzled and like.tensors()["scale"].numel() > prod(format.scale_shape(like.shape))

    def allocate() -> Operand:
        scales = scale()
        if is_padded and scales is not None:
            as_bytes(scales).zero_()
        parts = format, data(), scales, global_scale(), swizzled, zero_point()
        return new_tuple(Operand, parts + rest)

    return allocate
