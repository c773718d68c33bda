"""`grouped_mm`, with its `torch.library` op and its gradients."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core.compat import OPERAND_TYPES
from cutegemm.core.gemm import EpilogueInputs, Experts, GemmArgs, GemmProblem, GroupedOuterArgs
from cutegemm.core.torch_private import is_any_autocast_enabled
from cutegemm.dispatch.choice import Forced, KernelOption, Plan, as_forced
from cutegemm.dispatch.launch import launch_for, run_step
from cutegemm.dispatch.launch_cache import find_call, run_cached
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.formats.scaled import RawScale, Scaled
from cutegemm.ops import mm_op
from cutegemm.ops.arguments import usual_dtype
from cutegemm.ops.checks import check_float, check_tensor, one_device
from cutegemm.ops.eager_mm import ProductOptions, as_result, result_allocator
from cutegemm.ops.library import (
    Arguments,
    Context,
    Gradients,
    OperandKind,
    Output,
    autocast,
    data_of,
    define_op,
    define_product,
    flatten_operand,
    restore_operand,
    split_operand,
    split_output,
)
from cutegemm.ops.operands import ScaleLayout
from cutegemm.ops.ordering import has_order, without_order


def grouped_mm(
    a: Tensor | Quantized, b: Tensor | Quantized, offsets: Tensor,
    scale_a: Tensor | float | None = None, scale_b: Tensor | None = None, *,
    scale_layout: ScaleLayout = None, bias: Tensor | None = None, activation: str | None = None,
    out_dtype: torch.dtype | None = None, out_format: str | None = None,
    kernel: str | Plan | None = None,
) -> Tensor:  # fmt: skip
    """Multiplies each group of rows of `a` by its own expert of `b`, in one launch.

    Args:
        a: `[T, K]`, a tensor or a `Quantized`.
        b: `[E, K, N]`. Quantised experts are `quantize(weights, format).mT`, from `[E, N, K]`.
        offsets: `[E]` in INT32, on the device: the row that each group ends before.
        scale_a: the scale of a raw `a`, as in `mm`.
        scale_b: the scale of a raw `b`. It is 3-D: E, then its shape in `mm`.
        scale_layout: as in `mm`.
        bias: `[E, N]`.
        activation: as in `mm`.
        out_dtype: as in `mm`.
        out_format: as in `mm`.
        kernel: a back end ("sm90", "triton"), a kernel's name or a `Plan`, to force that choice.

    Returns:
        `[T, N]`, or `[T, N / 2]` after a gate. The rows past the last group are zero.

    Example:
        >>> x, experts = torch.randn(10, 64), torch.randn(3, 32, 64)
        >>> offsets = torch.tensor([4, 4, 10], dtype=torch.int32)
        >>> cutegemm.grouped_mm(x, experts.mT, offsets).shape
        torch.Size([10, 32])
    """
    if has_order(b):
        a, b = without_order(a, b, scale_a)
    if is_any_autocast_enabled():
        a, b = autocast(a), autocast(b)
    if not is_compiling():
        kind_a, data_a, own_a, aux_a = split_operand(a, scale_a, "a")
        kind_b, data_b, own_b, aux_b = split_operand(b, scale_b, "b")
        values = data_a, data_b, own_a, own_b, aux_a, aux_b, bias, offsets
        options = kind_a, kind_b, scale_layout, activation, out_dtype, out_format, kernel
        if call := find_call(prepare_grouped, values, options):
            return call(*values)
    _check(a, b, offsets, scale_b, bias)
    output = mm_op.output_of(None, out_dtype, out_format)
    return _through_op(
        a, b, offsets, scale_a, scale_b, scale_layout, bias, activation, output, kernel
    )


def _check(
    a: Matrix, b: Matrix, offsets: Tensor, scale_b: Tensor | None, bias: Tensor | None
) -> None:
    for name, x, dims in (("a", a, "T, K"), ("b", b, "E, K, N")):
        if not isinstance(x, Tensor | Quantized):
            raise TypeError(f"{name} must be a tensor or Quantized, not {type(x).__name__}.")
        if len(x.shape) != len(dims.split()):
            raise ValueError(f"{name} has shape {list(x.shape)}, but must be [{dims}].")
    experts = b.shape[0]
    check_tensor("offsets", offsets, "E", (torch.int32,))
    if offsets.shape[0] != experts or experts == 0:
        raise ValueError(
            f"offsets has {offsets.shape[0]} entries, and b has {experts} experts. Give the end "
            "row of each of one or more groups, with no leading 0."
        )
    is_stack = isinstance(scale_b, Tensor) and scale_b.dim() == 3 and scale_b.shape[0] == experts
    if scale_b is not None and not is_stack:
        given = list(scale_b.shape) if isinstance(scale_b, Tensor) else type(scale_b).__name__
        raise ValueError(
            f"scale_b is {given}, but must be 3-D: E={experts}, then its shape in mm. That is "
            "[E, 1, 1] for a scale for each expert, and [E, 1, N] for a scale for each channel."
        )
    if bias is not None:
        check_float("bias", bias, {"E": experts, "N": b.shape[2]})
    one_device(a=a, offsets=offsets)


class Pairs(NamedTuple):
    """How the rows of one of `moe`'s products differ. See `Experts` and `GemmProblem`."""

    top_k: int = 0
    id_dtype: str | None = None
    interleaved: bool = False


def prepare_grouped(
    data_a: Tensor, data_b: Tensor, scale_a: RawScale, scale_b: Tensor | None,
    aux_a: Tensor | None, aux_b: Tensor | None, bias: Tensor | None, offsets: Tensor,
    kind_a: OperandKind, kind_b: OperandKind, scale_layout: ScaleLayout, activation: str | None,
    out_dtype: torch.dtype | None, out_format: str | None, kernel: KernelOption,
    pairs: Pairs | None = None,
) -> Callable[..., Tensor]:  # fmt: skip
    a, raw_a = restore_operand(kind_a, data_a, scale_a, aux_a)
    b, raw_b = restore_operand(kind_b, data_b, scale_b, aux_b)
    if pairs is None:
        _check(a, b, offsets, raw_b, bias)
    is_quantized = isinstance(b, Quantized)
    options = ProductOptions(scale_layout, activation, out_dtype, out_format)
    problem = grouped_problem(a, b, raw_a, raw_b, bias, options, pairs or Pairs())
    launch = launch_for(problem, offsets.device, kernel)
    dtype = getattr(torch, problem.out_dtype)
    allocate = result_allocator(problem.out_shape, dtype, out_format, offsets.device)
    format_a, format_b = problem.a.descriptor, problem.b.descriptor

    def call(
        a: Tensor, b: Tensor, scale_a: RawScale, scale_b: Tensor | None, aux_a: Tensor | None,
        aux_b: Tensor | None, bias: Tensor | None, offsets: Tensor, tokens: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        (out, out_scale), experts = allocate(), Scaled.of(format_b, b, scale_b, aux_b)
        if is_quantized and scale_b is not None and scale_b.dim() < 3:
            experts = _stacked(cast(Quantized, restore_operand(kind_b, b, scale_b, aux_b)[0]).parts)
        rows = Scaled(format_a, a, scale_a, aux_a)
        epilogue = EpilogueInputs(bias, None, out_scale)
        launch(GemmArgs(out, rows, experts, epilogue, None, offsets.contiguous(), tokens))
        return as_result(out, out_scale, out_format) if out_format else out

    return call


def grouped_problem(
    a: Matrix, b: Matrix, scale_a: RawScale, scale_b: Tensor | None, bias: Tensor | None,
    options: ProductOptions, pairs: Pairs,
) -> GemmProblem:  # fmt: skip
    """The first expert is checked as `mm` checks it. Each other one is a stride further on."""

    def first(x: Tensor | None) -> Tensor | None:
        return None if x is None else x[0]

    def stride(x: Tensor | None) -> int:
        return 0 if x is None else x.stride(0)

    if isinstance(b, Quantized):
        b.parts.check()
        b = Quantized.wrap(_stacked(b.parts), b.transposed)
    data, scales = data_of(b), scale_b
    expert: Matrix = data[0]
    if isinstance(b, Quantized):
        scales = cast(Tensor | None, b.parts.scale)
        parts = b.parts._replace(
            data=data[0], scale=first(scales), zero_point=first(b.parts.zero_point)
        )
        expert = Quantized.wrap(parts, b.transposed)
    problem = options.check(a, expert, scale_a, first(scale_b), first(bias), None, None).problem
    weight = problem.b
    if weight.scale and scales is not None and stride(scales) * scales.itemsize % 4:
        weight = replace(weight, scale=replace(weight.scale, aligned=False))
    experts = Experts(len(data), (stride(data), stride(scales), stride(bias)), *pairs[:2])
    problem = replace(problem, b=weight, experts=experts, interleaved=pairs.interleaved)
    if pairs.top_k > 1:
        return replace(problem, m=problem.m * pairs.top_k, out_strides=(problem.out_shape[1], 1))
    return problem


def _stacked(parts: Scaled) -> Scaled:
    """The same experts, along the first dimension of their scale."""
    scale, count = parts.scale, len(parts.data)
    if not isinstance(scale, Tensor) or scale.dim() == 3:
        return parts
    if parts.swizzled and parts.shape[1] % 128:
        # The experts' scales share swizzled blocks, so they have no common stride.
        return parts._replace(scale=parts.linear_scale(), swizzled=False)
    return parts._replace(scale=scale.view(count, -1) if parts.swizzled else scale.expand(count))


def _through_op(
    a: Matrix, b: Matrix, offsets: Tensor, scale_a: RawScale = None, scale_b: Tensor | None = None,
    scale_layout: ScaleLayout = None, bias: Tensor | None = None, activation: str | None = None,
    output: Output | None = None, kernel: KernelOption = None,
) -> Tensor:  # fmt: skip
    flat_a, flat_b = flatten_operand(a, scale_a), flatten_operand(b, scale_b)
    inputs = *flat_a, *flat_b, bias, *mm_op.flatten_layout(scale_layout), offsets
    return mm_op.with_epilogue(
        lambda activation, output, _: _op(*inputs, output, *as_forced(kernel), activation),
        inputs, activation, None, output or usual_dtype(data_of(a), flat_a.scale),
    )  # fmt: skip


def _grouped_mm(
    a: Tensor, scale_a: Tensor | None, global_a: Tensor | None, label_a: str,
    b: Tensor, scale_b: Tensor | None, global_b: Tensor | None, label_b: str,
    bias: Tensor | None, layout_a: str | None, layout_b: str | None, one_layout: bool,
    offsets: Tensor, out_dtype: torch.dtype, kernel: str | None, config: str | None = None,
    activation: str | None = None,
) -> Tensor:  # fmt: skip
    return run_cached(
        prepare_grouped, (a, b, scale_a, scale_b, global_a, global_b, bias, offsets),
        OPERAND_TYPES.get(label_a), OPERAND_TYPES.get(label_b),
        layout_a if one_layout else (layout_a, layout_b), activation, *split_output(out_dtype),
        Forced(kernel, config),
    )  # fmt: skip


def _backward(ctx: Context, gradient: Tensor, needed: set[str]) -> Gradients:
    a, b, dy, offsets = mm_op.saved_operands(ctx, gradient, needed, "grouped_mm")
    found: Gradients = {}
    if b is not None:
        found["a"] = _through_op(dy, b.mT, offsets)
    if a is not None:
        found["b"] = _outer_op(dy, a, offsets).mT if ctx.b_is_k_major else _outer_op(a, dy, offsets)
    if "bias" in needed:
        found["bias"] = _outer_op(dy.new_ones((dy.shape[0], 1)), dy, offsets)[:, 0]
    return found


def _outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """`left.T @ right` over each group's rows, which is zero for a group that has none."""
    out = left.new_empty((len(offsets), left.shape[1], right.shape[1]))
    if not (out.numel() and len(left)):
        return out.zero_()
    run_step(GroupedOuterArgs, (out, left, right, offsets.contiguous()))
    return out


def _fake_outer(op: Arguments) -> Tensor:
    return op.left.new_empty((op.offsets.shape[0], op.left.shape[1], op.right.shape[1]))


_op = define_product("grouped_mm", _grouped_mm, mm_op.fake_product, mm_op.save_operands, _backward)
_outer_op = define_op("grouped_outer", _outer, _fake_outer)
