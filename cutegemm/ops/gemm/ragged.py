"""The product whose groups lie along K, as in the gradient of experts' weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.core.checks import check_out, check_tensor, one_device
from cutegemm.core.gemm import Batches, GemmArgs, Stack, Stage
from cutegemm.core.records import record
from cutegemm.core.torch_private import allocator, reinterpret
from cutegemm.core.views import as_matrix
from cutegemm.dispatch.choice import KernelOption
from cutegemm.formats.descriptors import RAW
from cutegemm.formats.numeric import FP4
from cutegemm.formats.operand import Operand
from cutegemm.ops.declaration import Gradients, Op
from cutegemm.ops.gemm.arguments import Checked, Product, check, check_types, usual_dtype
from cutegemm.ops.gemm.calls import gemm_launch, into_out
from cutegemm.ops.gemm.dequantize import values_of
from cutegemm.ops.gemm.operands import ScaleLayout, layout_pair
from cutegemm.ops.gemm.product import cast_operands
from cutegemm.ops.gemm.simplify import simplify
from cutegemm.stages import QuantizeInput


@record
class RaggedProduct(NamedTuple):
    """`a[:, group] @ b[group]` for each group of K. A group that is empty gives zeros."""

    a: Operand  # [M, K]
    b: Operand  # [K, N]
    offsets: Tensor
    scale_layout: ScaleLayout = None
    out_dtype: torch.dtype | None = None
    kernel: KernelOption = None
    out: Tensor | None = None
    accumulate: str = "fp32"
    # It has no stages.
    before: tuple[QuantizeInput, ...] = ()
    after: tuple[Stage, ...] = ()


def _has_scale_stack(x: Operand) -> bool:
    return not x.is_quantized and isinstance(x.scale, Tensor) and x.scale.dim() == 3


def _check(product: RaggedProduct) -> None:
    a, b, offsets = product[:3]
    check_types(Product(a, b))
    check_tensor("offsets", offsets, "E", (torch.int32,))
    if not offsets.shape[0]:
        raise ValueError("offsets is empty. Give the end of each of one or more groups.")
    for name, x in (("scale_a", a), ("scale_b", b)):
        if _has_scale_stack(x) and (count := cast(Tensor, x.scale).shape[0]) != offsets.shape[0]:
            raise ValueError(
                f"{name} has {count} matrices, but there are {offsets.shape[0]} groups. Give one "
                "for each group, or a 2-D scale for them all."
            )
    one_device(a=a.data, offsets=offsets)


def check_ragged(product: RaggedProduct) -> Checked:
    """The first group is checked as `mm` checks it. Each other one is a stride further on."""
    count, out, operands, stacks = len(product.offsets), product.out, [], []
    for x in product[:2]:
        scale = cast(Tensor, x.scale) if _has_scale_stack(x) else None
        operands.append(x if scale is None else x._replace(scale=scale[0]))
        stacks.append(Stack() if scale is None else Stack(count, scale_stride=scale.stride(0)))
    shape = _shape(product)
    if out is not None:
        check_out(out, shape, product.out_dtype)
    rows = None if out is None else as_matrix(out, count * shape[1], align=False)
    first = Product(
        operands[0],
        operands[1],
        out=None if rows is None else rows[: shape[1]],
        scale_layout=product.scale_layout,
        out_dtype=product.out_dtype if out is None else out.dtype,
        accumulate=product.accumulate,
    )
    checked = check(first)
    strides = (shape[2], 1) if rows is None else cast(tuple[int, int], rows.stride())
    batches = Batches(count, *stacks)
    problem = replace(checked.problem, batches=batches, ragged_k=True, out_strides=strides)
    stages_out = out is not None and rows is None
    return checked._replace(problem=problem, shape=shape, stages_out=stages_out)


def _prepare(like: RaggedProduct) -> Callable[[RaggedProduct], Tensor]:
    checked = check_ragged(like)
    launch, problem = gemm_launch(checked, like.kernel, like.scale_layout), checked.problem
    allocate = allocator(checked.shape, checked.dtype, checked.device)

    def call(product: RaggedProduct) -> Tensor:
        out = allocate() if product.out is None else product.out
        rows = reinterpret(out, problem.out_shape, problem.out_strides)
        launch(GemmArgs(rows, product.a, product.b, offsets=product.offsets.contiguous()))
        return out

    return call if like.out is None else into_out(checked, call, cast(Product, like))


def _shape(product: RaggedProduct) -> tuple[int, int, int]:
    return product.offsets.shape[0], product.a.shown_shape[0], product.b.shown_shape[1]


def _fake(product: RaggedProduct) -> Tensor:
    dtype = product.out_dtype or usual_dtype(product.a)
    return product.a.data.new_empty(_shape(product), dtype=dtype)


def _is_plain_8_bit(x: Operand) -> bool:
    """Whether it is FP8 or INT8, with float scales or none."""
    if x.is_quantized:
        return x.format.routine in ("float", "plain") and x.order is None
    has_narrow_scale = isinstance(x.scale, Tensor) and x.scale.dtype.itemsize == 1
    return not (x.is_float or has_narrow_scale or x.data.dtype == FP4)


def _simplify(
    op: Op, product: RaggedProduct, is_direct: bool
) -> Callable[[RaggedProduct], Tensor] | None:
    a, b = product[:2]
    if (a.is_float and b.is_float) or (_is_plain_8_bit(a) and _is_plain_8_bit(b)):
        return cast(Callable, simplify(op, cast(Product, product), is_direct))
    return partial(_dequantized, op)


def _dequantized(op: Op, product: RaggedProduct) -> Tensor:
    """A group may start inside a byte or a block. BF16 holds MX values exactly."""
    operands = product[:2]
    if any(map(_has_scale_stack, operands)):
        raise ValueError("Only FP8 and INT8 take a scale for each group of K. Pass 2-D scales.")
    fits = all(x.format.family == "mx" or x.data.dtype == torch.bfloat16 for x in operands)
    a, b = (
        Operand(RAW, values_of(x, torch.bfloat16 if fits else torch.float32, role, layout))
        for x, role, layout in zip(operands, "ab", layout_pair(product.scale_layout), strict=True)
    )
    out_dtype = product.out_dtype or (usual_dtype(product.a) if product.out is None else None)
    plain = product._replace(a=a, b=b, scale_layout=None, out_dtype=out_dtype)
    return cast(Tensor, op.without_autocast(plain))


def declare(
    save: Callable[..., None], backward: Callable[..., Gradients]
) -> Op[RaggedProduct, Tensor]:
    """Its gradients are grouped products, whose own gradient is this op."""
    return Op(
        "grouped_outer",
        RaggedProduct,
        _prepare,
        _fake,
        check=_check,
        autocast=cast(Callable, cast_operands),
        simplify=_simplify,
        save=save,
        backward=backward,
    )
