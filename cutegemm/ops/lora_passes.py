"""LoRA's forward and backward passes as prepared calls, which its op and eager mode share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from cutegemm.core.compat import OperandType
from cutegemm.core.gemm import EpilogueInputs, GemmArgs, LowRank, LowRankInputs
from cutegemm.core.lora import Batch, LoraDownArgs, LoraDownBackwardArgs, LoraUpBackwardArgs
from cutegemm.core.torch_private import allocator, reinterpret
from cutegemm.dispatch.choice import KernelOption
from cutegemm.dispatch.launch import launch_for, lazy_launch
from cutegemm.dispatch.launch_cache import lazy_step
from cutegemm.formats.numeric import ceil_div
from cutegemm.formats.scaled import Scaled
from cutegemm.ops.arguments import check
from cutegemm.ops.eager_linear import prepare_linear
from cutegemm.ops.eager_mm import multiply
from cutegemm.ops.library import OperandKind
from cutegemm.ops.quantize import prepare_dequantize

# From this many rows on, dequantising the weight costs less than a second pass over the output.
MANY_ROWS = 512


class ForwardResult(NamedTuple):
    y: Tensor
    # What the backward pass needs, beside `x` and the weight.
    s: Tensor
    mask: Tensor
    down: Tensor  # all the A matrices, as [width, K] in the dtype of `x`
    up: Tensor  # all the B matrices, as [N, width]


def prepare_forward(
    x: Tensor, data: Tensor, scale: Tensor | None, aux: Tensor | None,
    bias: Tensor | None, seed: Tensor | None, n: int, kind: OperandKind, batch: Batch,
    activations: str | None, kernel: KernelOption,
) -> Callable[..., ForwardResult]:  # fmt: skip
    m, k, dtype = prod(x.shape[:-1]), x.shape[-1], x.dtype
    allocate_s = allocator((m, batch.width), dtype, x.device)
    allocate_mask = allocator((m, ceil_div(k, 32) * (seed is not None)), torch.int32, x.device)
    project_down, is_quantized = lazy_launch(), _is_quantized(kind)
    is_separate = is_quantized and (activations or m < MANY_ROWS)
    options = ("out_dtype", dtype), ("kernel", kernel)
    linear = lazy_step(prepare_linear, kind, None, activations, options)
    dequantize = lazy_step(prepare_dequantize, kind, dtype)
    product = lazy_step(_prepare_low_rank, True, (*x.shape[:-1], n), kernel)
    is_mixed = batch.is_mixed

    def forward(
        x: Tensor, data: Tensor, scale: Tensor | None, aux: Tensor | None,
        bias: Tensor | None, seed: Tensor | None, a: Sequence[Tensor], b: Sequence[Tensor],
    ) -> ForwardResult:  # fmt: skip
        s, mask = allocate_s(), allocate_mask()
        down, up = concatenate(a, 0, batch, dtype), concatenate(b, 1, batch, dtype)
        own, shared = _move_nans(down, up, 0) if is_mixed else (down, up)
        rows = x if x.dim() == 2 else x.reshape(m, k)
        if m * k:
            project_down(LoraDownArgs(s, mask, rows, own, seed, batch))
        else:
            s.zero_()
        if is_separate:
            term = multiply(s, shared.T)
            y = linear(x, data, None, scale, None, aux, bias, None, None)
            return ForwardResult(y.add_(term.view(y.shape)), s, mask, down, up)
        if is_quantized:
            data = dequantize(data, scale, aux)
        return ForwardResult(product(rows, data, bias, s, shared, None), s, mask, down, up)

    return forward


def prepare_backward(
    dy: Tensor, x: Tensor, data: Tensor, scale: Tensor | None, aux: Tensor | None,
    s: Tensor, mask: Tensor | None, down: Tensor, up: Tensor, kind: OperandKind, batch: Batch,
    dtypes: tuple[torch.dtype, torch.dtype], wants_dx: bool,
) -> Callable[..., tuple[Tensor | None, Tensor, Tensor]]:  # fmt: skip
    """It returns the gradient of `x`, then those of the A and B matrices, flat and in `dtypes`."""
    (m, _), n, k, rank = s.shape, dy.shape[-1], x.shape[-1], sum(batch.ranks)
    allocate_ds = allocator(s.shape, s.dtype, x.device)
    allocate_da = allocator((rank * k,), dtypes[0], x.device)
    allocate_db = allocator((rank * n,), dtypes[1], x.device)
    up_backward, down_backward, is_quantized = lazy_launch(), lazy_launch(), _is_quantized(kind)
    dequantize = lazy_step(prepare_dequantize, kind, x.dtype)
    product = lazy_step(_prepare_low_rank, False, x.shape, None)
    is_mixed = batch.is_mixed

    def backward(
        dy: Tensor, x: Tensor, data: Tensor, scale: Tensor | None, aux: Tensor | None,
        s: Tensor, mask: Tensor | None, down: Tensor, up: Tensor,
    ) -> tuple[Tensor | None, Tensor, Tensor]:  # fmt: skip
        dy, rows = dy.contiguous(), x
        if x.dim() != 2:
            dy, rows = dy.view(m, n), x.reshape(m, k)
        ds, da, db = allocate_ds(), allocate_da(), allocate_db()
        if is_mixed:
            up, down = _move_nans(up, down, 1)
        if m * n * k:
            up_backward(LoraUpBackwardArgs(ds, db, dy, s, up, batch))
            down_backward(LoraDownBackwardArgs(da, ds, rows, mask, batch))
        else:
            ds, da, db = ds.zero_(), da.zero_(), db.zero_()
        if not wants_dx:
            return None, da, db
        if is_quantized:
            data = dequantize(data, scale, aux)
        return product(dy, data, None, ds, down.T, mask), da, db

    return backward


def _prepare_low_rank(
    a: Tensor, b: Tensor, bias: Tensor | None, s: Tensor, up: Tensor, mask: Tensor | None,
    transposes_b: bool, shape: tuple[int, ...], kernel: KernelOption,
) -> Callable[..., Tensor]:  # fmt: skip
    """`a @ b + mask * (s @ up.T) + bias` in one pass, with a result of the given shape."""
    checked = check(a, b.T if transposes_b else b, bias=bias)
    problem = replace(checked.problem, low_rank=LowRank(s.shape[1], mask is not None))
    launch, allocate = launch_for(problem, a.device, kernel), allocator(shape, a.dtype, a.device)
    format, matrix, is_k_major = checked.a.format, (problem.m, problem.n), problem.b.is_k_major
    copies_up = not (up if is_k_major else up.T).is_contiguous()

    def call(
        a: Tensor, b: Tensor, bias: Tensor | None, s: Tensor, up: Tensor, mask: Tensor | None
    ) -> Tensor:
        if copies_up:
            up = up.contiguous() if is_k_major else up.T.contiguous().T
        out = allocate()
        inputs = (
            Scaled(format, a),
            Scaled(format, b),
            EpilogueInputs(bias),
            LowRankInputs(s, up, mask),
        )
        rows = out if len(shape) == 2 else reinterpret(out, matrix, problem.out_strides)
        launch(GemmArgs(rows, *inputs))
        return out

    return call


def _move_nans(own: Tensor, shared: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Moves what is not finite to the matrix that only an adapter's own rows are multiplied by.

    Other rows meet `shared` with zeros, which a NaN would survive. `dim` is the rank's in `own`.
    """
    return own + (0 * shared).sum(dim, dtype=own.dtype).unsqueeze(1 - dim), shared.nan_to_num(
        0, 0, 0
    )


def _is_quantized(kind: OperandKind) -> bool:
    return kind is not None and OperandType(*kind).format is not None


def concatenate(parts: Sequence[Tensor], dim: int, batch: Batch, dtype: torch.dtype) -> Tensor:
    """Joins matrices along the rank. The result is contiguous, aligned and in `dtype`."""
    whole = parts[0] if len(parts) == 1 else torch.cat(tuple(parts), dim)
    padding = batch.width - whole.shape[dim]
    if padding or whole.data_ptr() % 16:
        whole = torch.nn.functional.pad(whole, (0, padding * dim, 0, padding * (1 - dim)))
    return (whole if whole.dtype == dtype else whole.to(dtype)).contiguous()


def gradient_dtype(parts: Sequence[Tensor]) -> torch.dtype:
    return parts[0].dtype if all(x.dtype == parts[0].dtype for x in parts) else torch.float32


def split_like(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    if len(shapes) == 1:
        return [flat.view(*shapes[0])]
    pieces = flat.split([prod(shape) for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
