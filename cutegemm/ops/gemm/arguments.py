"""The inputs of a product. It checks them, and describes them as a `GemmProblem`."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from cutegemm.core.checks import check_option, check_out, one_device
from cutegemm.core.gemm import (
    MAX_INT32_K,
    GemmProblem,
    OperandType,
    Stage,
    allows_tf32,
    float_type,
    matrix_strides,
)
from cutegemm.core.kernel import Copy, copy_of
from cutegemm.core.records import named_tensors, record
from cutegemm.core.views import as_matrix
from cutegemm.dispatch.choice import KernelOption
from cutegemm.dispatch.launch import gpu_for
from cutegemm.formats.descriptors import FORMATS, Format
from cutegemm.formats.numeric import FLOATS, dtype_name, is_aligned
from cutegemm.formats.operand import Operand
from cutegemm.ops.gemm.batches import leading_shape, matrices
from cutegemm.ops.gemm.operands import ScaleLayout, check_is_operand, read_operands
from cutegemm.ops.quantize import check_input
from cutegemm.stages import Fusable, QuantizeInput, QuantizeOutput, Residual
from cutegemm.stages.quantize import swizzles_input

ACCUMULATIONS = "fp32", "fast", "fp16"


@record
class Product(NamedTuple):
    """`after(before(a) @ b)`, with the options of `mm`."""

    a: Operand  # [..., M, K]
    b: Operand  # [..., K, N]
    before: tuple[QuantizeInput, ...] = ()  # a layer has one, even if it changes nothing
    after: tuple[Stage, ...] = ()
    out: Tensor | None = None
    scale_layout: ScaleLayout = None
    out_dtype: torch.dtype | None = None
    accumulate: str = "fp32"
    batch_invariant: bool = False
    kernel: KernelOption = None


class Checked(NamedTuple):
    problem: GemmProblem
    shape: tuple[int, ...]  # of the result
    dtype: torch.dtype
    device: torch.device
    input_copies: tuple[Copy, ...]
    copies_residual: bool
    stages_out: bool  # the result is computed elsewhere, then copied into `out`

    @property
    def copies(self) -> tuple[Copy, ...]:
        strides = "whose strides do not make one aligned matrix"
        residual = (copy_of("residual", strides),) * self.copies_residual
        result = (copy_of("out", strides),) * self.stages_out
        return self.input_copies + residual + result


def check_types(product: Product) -> None:
    """What can be checked while tracing."""
    if product.before:
        check_layer(product.a, product.b)
        product.before[0].name_for(product.b)
    check_is_operand(product.a, "a")
    check_is_operand(product.b, "b")
    if out_format(product.after) and not (product.out is None and product.out_dtype is None):
        other = "out_dtype" if product.out is None else "out"
        raise ValueError(
            f"out_format gives a new Quantized, so it takes no {other}. Leave one out."
        )


def check_layer(x: Operand, b: Operand) -> None:
    """`b` is the transpose of a layer's weight."""
    for name, operand in (("x", x), ("weight", b)):
        if not isinstance(operand.data, Tensor):
            given = type(operand.data).__name__
            raise TypeError(f"{name} must be a tensor or Quantized, not {given}.")
    shape, weight = x.shown_shape, b.T.shown_shape
    if len(weight) != 2 or shape[-1:] != weight[1:]:
        raise ValueError(
            f"x has shape {list(shape)} and weight {list(weight)}, but they must be "
            "[..., K] and [N, K]. For a weight of [K, N], use mm."
        )


def out_format(after: tuple[Stage, ...]) -> str | None:
    return after[-1].format if after and isinstance(after[-1], QuantizeOutput) else None


def result_shape(shape: tuple[int, ...], after: tuple[Stage, ...]) -> tuple[int, ...]:
    """It checks each stage against what the one before it gives."""
    for stage in after:
        shape = stage.check(shape)
    return shape


def input_format(product: Product) -> Format | None:
    """What the product quantises `a` to. One that is quantised already is used as it is."""
    if not product.before or product.a.is_quantized:
        return None
    return product.before[0].format_for(product.b, gpu_for(product.a.data.device))


def check(product: Product, may_swizzle: bool = True) -> Checked:
    x, b, _, after, out, scale_layout, out_dtype, accumulate, batch_invariant, _ = product
    a, source = x, None
    copies: tuple[Copy, ...] = ()
    if format := input_format(product):
        swizzled = may_swizzle and swizzles_input(format, b, gpu_for(x.data.device))
        a, source, copies = _quantized_like(x.data, format, swizzled, scale_layout)
    a, weight = read_operands(a, b, scale_layout)
    n, k = weight.shape[-2:]
    rows = x.shape[:-1] if format else (*leading_shape(a.shape, weight.shape), a.shape[-2])
    shape = result_shape((*rows, n), after)
    check_option("accumulate", accumulate, ACCUMULATIONS)
    if out is not None:
        check_out(out, shape, out_dtype)
        _refuse_self_overlap(out)
    if name := out_format(after):
        dtype = FORMATS[name].dtypes[0]
    else:
        asked = out_dtype if out is None else out.dtype
        dtype = _checked_dtype(a, asked or usual_dtype(x), bool(after))
    by_stage = {path.rpartition(".")[2]: each for path, each in named_tensors(after)}
    scales = {"scale_a": x.scale, "scale_b": b.scale, "input_amax": b.input_amax}
    device = one_device(a=x.data, b=b.data, **scales, **by_stage, out=out)

    # If a misaligned view were left to another kernel, its bits would differ.
    a, weight, batches, operand_copies = matrices(a, weight, align=batch_invariant)
    matrix = prod(shape[:-1]), shape[-1]
    flat_out = None if out is None else as_matrix(out, matrix[0], align=batch_invariant)
    is_calibrated = bool(format) and product.before[0].is_calibrated(b)
    problem = GemmProblem(
        m=a.shape[0],
        n=n,
        k=k,
        a=OperandType.of(a),
        b=OperandType.of(weight),
        out_dtype=dtype_name(dtype),
        out_strides=matrix_strides(
            matrix, (matrix[1], 1) if flat_out is None else flat_out.stride()
        ),
        out_aligned=flat_out is None or is_aligned(flat_out, 16),
        accumulate=accumulate,
        batch_invariant=bool(batch_invariant),
        batches=batches,
        unquantized_a=source,
        finds_amax=format is not None and format.needs_tensor_amax and not is_calibrated,
        tf32=a.data.dtype == torch.float32 and allows_tf32(),
    )
    return Checked(
        _with_stages(problem, after),
        shape,
        dtype,
        device,
        input_copies=copies + operand_copies,
        copies_residual=any(isinstance(x, Residual) and x.as_matrix() is None for x in after),
        stages_out=out is not None and flat_out is None,
    )


def _quantized_like(
    x: Tensor, format: Format, swizzled: bool, scale_layout: ScaleLayout
) -> tuple[Operand, OperandType, tuple[Copy, ...]]:
    """What the quantiser will write, what it reads, and the copy that this takes."""
    if scale_layout not in (None, "linear"):
        raise ValueError(
            "linear quantises x itself here, so it takes no scale_layout. Leave it out."
        )
    check_input(x, format)
    like = x.new_empty((prod(x.shape[:-1]), x.shape[-1]), device="meta")
    matrix = as_matrix(x, len(like), align=False)
    if matrix is not None and matrix.stride(1) == 1:
        return Operand.empty_like(like, format, swizzled), float_type(matrix), ()
    copies = (copy_of("a", "whose strides do not make one matrix that is contiguous along K"),)
    return Operand.empty_like(like, format, swizzled), float_type(like), copies


def _with_stages(problem: GemmProblem, after: tuple[Stage, ...]) -> GemmProblem:
    chained: list[str] = []
    for stage in after:
        if isinstance(stage, Fusable):
            problem = stage.describe(problem)
        if chained or not isinstance(stage, Fusable):
            chained.append(type(stage).__name__)
    return replace(problem, chained=tuple(chained)) if chained else problem


def _refuse_self_overlap(out: Tensor) -> None:
    reach = 0
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride <= reach and out.numel():
            raise ValueError(
                f"out's strides {out.stride()} overlap its own elements. Use .clone()."
            )
        reach += stride * (size - 1)


def usual_dtype(a: Operand) -> torch.dtype:
    """The dtype of the result, unless the caller names one."""
    dtype = a.dtypes[0] if a.dtypes else a.data.dtype
    if dtype == torch.int8 and a.scale is None:
        return torch.int32
    return dtype if dtype in FLOATS else torch.bfloat16


def _checked_dtype(a: Operand, dtype: torch.dtype, has_stages: bool) -> torch.dtype:
    if dtype not in (*FLOATS, torch.int32):
        raise TypeError(
            f"The output cannot be {dtype!r}. Use torch.bfloat16, torch.float16 or torch.float32, "
            "or torch.int32 for unscaled int8. For FP8, pass out_format."
        )
    if dtype == torch.int32 and (a.format.name != "int8" or has_stages):
        raise ValueError(
            "int32 output is for unscaled int8, and takes no scale, bias, activation or residual. "
            "Pass out_dtype=torch.float32 or torch.bfloat16."
        )
    if dtype == torch.int32 and a.shape[-1] >= MAX_INT32_K:
        raise ValueError(
            f"K is {a.shape[-1]}, and from {MAX_INT32_K} on a sum of int8 products can overflow "
            "int32. Pass out_dtype=torch.float32, or split K."
        )
    return dtype
