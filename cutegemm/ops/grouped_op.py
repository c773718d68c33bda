"""Runs `grouped_mm`, directly or as a `torch.library` op with gradients."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cutegemm.core.gemm import Experts, GemmProblem
from cutegemm.core.torch_private import untraced
from cutegemm.formats.quantized import Quantized
from cutegemm.ops import mm_op
from cutegemm.ops.arguments import check, usual_dtype
from cutegemm.ops.devices import run_on
from cutegemm.ops.keys import key_of, remember
from cutegemm.ops.launch import launch_for
from cutegemm.ops.library import put_together, take_apart, tensors_of
from cutegemm.reference import gemm as reference
from cutegemm.triton_fallback import grouped_gradient as kernels

_calls: dict[Any, Any] = {}


@untraced
def multiply(
    a: Any, b: Any, offsets: Tensor, scale_a: Any, scale_b: Any, scale_layout: Any, bias: Any,
    out_dtype: Any, kernel: Any,
) -> Tensor:  # fmt: skip
    if isinstance(b, Quantized) and b.parts.swizzled and b.parts.shape[1] % 128:
        # The experts' scales share swizzled blocks.
        linear = b.parts._replace(scale=b.parts.linear_scale(), swizzled=False)
        b = Quantized.wrap(linear, b.transposed)
    left, right = tensors_of(a), tensors_of(b)
    stacks = right[0], _stacked(b) if scale_b is None else scale_b, bias
    key = (*map(key_of, (a, b, scale_a, scale_b, bias)), repr(scale_layout), out_dtype, kernel)
    if (call := _calls.get(key)) is None:
        problem = problem_of(a, b, scale_a, scale_b, scale_layout, bias, out_dtype)
        launch = launch_for(problem, offsets.device, kernel)
        call = remember(_calls, key, (launch, (problem.m, problem.n), problem.out_dtype))
    out = offsets.new_empty(call[1], dtype=getattr(torch, call[2]))
    scales = left[1] if scale_a is None else scale_a, stacks[1]
    call[0](out, left[0], stacks[0], *scales, left[2], right[2], bias, offsets.contiguous())
    return out


def problem_of(
    a: Any, b: Any, scale_a: Any, scale_b: Any, scale_layout: Any, bias: Any, out_dtype: Any
) -> GemmProblem:
    """The first expert is checked as `mm` checks it. The others lie a stride further on."""
    stacks = tensors_of(b)[0], _stacked(b) if scale_b is None else scale_b, bias
    firsts: Any = (x if x is None else x[0] for x in stacks)
    data, scale, first_bias = firsts
    if isinstance(b, Quantized):
        data = Quantized.wrap(b.parts._replace(data=data, scale=scale), b.transposed)
    options = {"scale_layout": scale_layout, "bias": first_bias, "out_dtype": out_dtype}
    problem = check(a, data, scale_a, None if scale_b is None else scale, **options).problem
    strides: Any = tuple(0 if x is None else x.stride(0) for x in stacks)
    weights, count = problem.b, len(stacks[0])
    if weights.scale and strides[1] * scale.itemsize % 4:
        weights = replace(weights, scale=replace(weights.scale, aligned=False))
    return replace(problem, b=weights, experts=Experts(count, strides))


def _stacked(b: Any) -> Tensor | None:
    """A Quantized's scale, with the experts along its first dimension."""
    scale = tensors_of(b)[1]
    if scale is None or scale.dim() == 3:
        return scale
    return scale.view(b.shape[0], -1) if b.parts.swizzled else scale.expand(b.shape[0])


def product(
    a: Any, b: Any, offsets: Tensor, scale_a: Any = None, scale_b: Any = None,
    scale_layout: Any = None, bias: Any = None, out_dtype: Any = None, kernel: Any = None,
) -> Tensor:  # fmt: skip
    left, right = take_apart(a, scale_a), take_apart(b, scale_b)
    dtype = out_dtype or usual_dtype(tensors_of(a)[0], left[1])
    return op(*left, *right, bias, *mm_op.layouts(scale_layout), offsets, dtype, kernel)


@torch.library.custom_op("cutegemm::grouped_mm", mutates_args=())
def op(
    a: Tensor, scale_a: Tensor | None, global_a: Tensor | None, label_a: str,
    b: Tensor, scale_b: Tensor | None, global_b: Tensor | None, label_b: str,
    bias: Tensor | None, layout_a: str | None, layout_b: str | None, one_layout: bool,
    offsets: Tensor, out_dtype: torch.dtype, kernel: str | None,
) -> Tensor:  # fmt: skip
    left = put_together(a, scale_a, global_a, label_a)
    right = put_together(b, scale_b, global_b, label_b)
    layout = layout_a if one_layout else (layout_a, layout_b)
    return multiply(left[0], right[0], offsets, left[1], right[1], layout, bias, out_dtype, kernel)


@torch.library.custom_op("cutegemm::grouped_outer", mutates_args=())
def outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """`left.T @ right` over each group's rows, which is zero for a group with none."""
    out = left.new_empty((len(offsets), left.shape[1], right.shape[1]))
    if not (out.numel() and len(left)):
        return out.zero_()
    arguments = out, left, right, offsets.contiguous()
    return run_on(out, reference.grouped_outer, kernels.grouped_outer, *arguments)


@op.register_fake
def _(*arguments: Any) -> Tensor:
    a, b = put_together(*arguments[:4])[0], put_together(*arguments[4:8])[0]
    return arguments[0].new_empty((a.shape[0], b.shape[2]), dtype=arguments[13])


@outer.register_fake
def _(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    return left.new_empty((offsets.shape[0], left.shape[1], right.shape[1]))


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    mm_op.save_operands(ctx, inputs, output, inputs[12])


def _differentiate(ctx: Any, gradient: Tensor) -> Any:
    found: list[Any] = [None] * len(ctx.needs_input_grad)
    a, b, dy, offsets = mm_op.saved_operands(ctx, "grouped_mm", gradient)
    if b is not None:
        found[0] = product(dy, b.mT, offsets)
    if a is not None:
        found[4] = outer(dy, a, offsets).mT if ctx.b_is_k_major else outer(a, dy, offsets)
    if ctx.needs_input_grad[8]:
        found[8] = outer(dy.new_ones((dy.shape[0], 1)), dy, offsets)[:, 0]
    return tuple(found)


op.register_autograd(_differentiate, setup_context=_save)
