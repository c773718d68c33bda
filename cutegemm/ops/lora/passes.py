"""LoRA's forward and backward passes as prepared calls."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.core.gemm import GemmArgs, LowRank, LowRankInputs
from cutegemm.core.lora import Batch, LoraDownArgs, LoraDownBackwardArgs, LoraUpBackwardArgs
from cutegemm.core.torch_private import allocator, reinterpret
from cutegemm.dispatch.choice import KernelOption
from cutegemm.dispatch.launch import launch_for, lazy_launch
from cutegemm.dispatch.launch_cache import lazy_step
from cutegemm.formats.descriptors import RAW
from cutegemm.formats.numeric import ceil_div
from cutegemm.formats.operand import Operand, new_tuple
from cutegemm.formats.quantized import as_operand
from cutegemm.ops.gemm.arguments import Product, check
from cutegemm.ops.gemm.calls import prepare_product
from cutegemm.ops.gemm.dequantize import Dequantize, prepare_dequantize
from cutegemm.ops.gemm.product import multiply, output_stages
from cutegemm.ops.lora.inputs import LoraGradients, LoraProduct
from cutegemm.stages import QuantizeInput
from cutegemm.stages.quantize import bounded

# From this many rows on, dequantising the weight costs less than a second pass over the output.
MANY_ROWS = 512


class ForwardResult(NamedTuple):
    y: Tensor
    # What the backward pass needs, beside `x` and the weight.
    s: Tensor
    mask: Tensor
    down: Tensor  # all the A matrices, as [width, K] in the dtype of `x`
    up: Tensor  # all the B matrices, as [N, width]


def prepare_forward(like: LoraProduct) -> Callable[[LoraProduct], ForwardResult]:
    x, batch, kernel = like.x.data, Batch.make(*like.settings), like.kernel
    (n, k), m, dtype = like.weight.shown_shape, prod(x.shape[:-1]), x.dtype
    allocate_s = allocator((m, batch.width), dtype, x.device)
    allocate_mask = allocator((m, ceil_div(k, 32) * (like.seed is not None)), torch.int32, x.device)
    before = (QuantizeInput(like.activations),)
    rounds_x = before[0].name_for(like.weight) is not None
    is_bounded = before[0].is_bounded(like.weight)
    is_separate = like.weight.scale is not None and (rounds_x or m < MANY_ROWS)
    project_down, linear = lazy_launch(), lazy_step(prepare_product)
    weight_values, is_mixed = _values(like.weight, dtype), batch.is_mixed
    product = lazy_step(_prepare_low_rank, True, (*x.shape[:-1], n), kernel)

    def forward(inputs: LoraProduct) -> ForwardResult:
        operand, weight, bias, seed, adapters = inputs[:5]
        x, s, mask = operand.data, allocate_s(), allocate_mask()
        down = concatenate([each.a for each in adapters], 0, batch, dtype)
        up = concatenate([each.b for each in adapters], 1, batch, dtype)
        own, shared = _move_nans(down, up, 0) if is_mixed else (down, up)
        rows = x if x.dim() == 2 else x.reshape(m, k)
        if m * k:
            project_down(new_tuple(LoraDownArgs, (s, mask, rows, own, seed, batch)))
        else:
            s.zero_()
        if not is_separate:
            y = product(new_tuple(Factors, (rows, weight_values(weight), bias, s, shared, None)))
            return new_tuple(ForwardResult, (y, s, mask, down, up))
        a = operand if x.dim() > 1 else Operand(RAW, rows)
        if is_bounded:
            clamped, weight = bounded(a.data, weight)
            a = a._replace(data=clamped)
        base = linear(Product(a, weight.T, before, output_stages(bias), kernel=kernel))
        y = cast(Tensor, base) if x.dim() > 1 else cast(Tensor, base)[0].clone()
        return ForwardResult(y.add_(multiply(s, shared.T).view(y.shape)), s, mask, down, up)

    return forward


def prepare_backward(
    like: LoraGradients,
) -> Callable[[LoraGradients], tuple[Tensor, Tensor, Tensor]]:
    x, s, batch, wants_dx = like.x, like.s, Batch.make(*like.settings), like.wants_dx
    m, n, k, rank = len(s), like.dy.shape[-1], x.shape[-1], sum(batch.ranks)
    allocate_ds = allocator(s.shape, s.dtype, x.device)
    allocate_da = allocator((rank * k,), like.dtypes[0], x.device)
    allocate_db = allocator((rank * n,), like.dtypes[1], x.device)
    up_backward, down_backward = lazy_launch(), lazy_launch()
    weight_values, is_mixed = _values(like.weight, x.dtype), batch.is_mixed
    product = lazy_step(_prepare_low_rank, False, x.shape, None)

    def backward(inputs: LoraGradients) -> tuple[Tensor, Tensor, Tensor]:
        weight, dy, x, s, mask, down, up = inputs[:7]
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
            return x.new_empty(0), da, db
        return product(Factors(dy, weight_values(weight), None, ds, down.T, mask)), da, db

    return backward


def _values(like: Operand, dtype: torch.dtype) -> Callable[[Operand], Tensor]:
    """What gives a weight as a float tensor of `[N, K]`."""
    dequantize, is_float = lazy_step(prepare_dequantize), like.scale is None

    def values(weight: Operand) -> Tensor:
        stored = weight.data if is_float else dequantize(Dequantize(weight, dtype))
        return stored.T if weight.transposed else stored

    return values


class Factors(NamedTuple):
    a: Tensor
    b: Tensor
    bias: Tensor | None
    s: Tensor
    up: Tensor
    mask: Tensor | None


def _prepare_low_rank(
    like: Factors, transposes_b: bool, shape: tuple[int, ...], kernel: KernelOption
) -> Callable[[Factors], Tensor]:
    """`a @ b + mask * (s @ up.T) + bias` in one pass, with a result of the given shape."""
    a, b, bias, s, up, mask = like
    operands = Operand(RAW, a), Operand(RAW, b, transposed=transposes_b)
    checked = check(Product(*operands, after=output_stages(bias)))
    problem = replace(checked.problem, low_rank=LowRank(s.shape[1], mask is not None))
    launch, allocate = launch_for(problem, a.device, kernel), allocator(shape, a.dtype, a.device)
    matrix, is_k_major = (problem.m, problem.n), problem.b.is_k_major
    copies_up = not (up if is_k_major else up.T).is_contiguous()

    def call(factors: Factors) -> Tensor:
        a, b, bias, s, up, mask = factors
        if copies_up:
            up = up.contiguous() if is_k_major else up.T.contiguous().T
        out = allocate()
        inputs = as_operand(a), as_operand(b), output_stages(bias)
        rows = out if len(shape) == 2 else reinterpret(out, matrix, problem.out_strides)
        low_rank = new_tuple(LowRankInputs, (s, up, mask))
        launch(new_tuple(GemmArgs, (rows, *inputs, None, low_rank, None, None, ())))
        return out

    return call


def _move_nans(own: Tensor, shared: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Moves what is not finite to the matrix that only an adapter's own rows are multiplied by.

    Other rows meet `shared` with zeros, which a NaN would survive. `dim` is the rank's in `own`.
    """
    return own + (0 * shared).sum(dim, dtype=own.dtype).unsqueeze(1 - dim), shared.nan_to_num(
        0, 0, 0
    )


def concatenate(parts: Sequence[Tensor], dim: int, batch: Batch, dtype: torch.dtype) -> Tensor:
    """Joins matrices along the rank. The result is contiguous, aligned and in `dtype`."""
    whole = parts[0] if len(parts) == 1 else torch.cat(tuple(parts), dim)
    padding = batch.width - whole.shape[dim]
    if padding or whole.data_ptr() % 16:
        whole = torch.nn.functional.pad(whole, (0, padding * dim, 0, padding * (1 - dim)))
    return (whole if whole.dtype == dtype else whole.to(dtype)).contiguous()
