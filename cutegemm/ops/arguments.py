"""Checks the arguments of `mm`, and describes them as a `GemmProblem`."""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from cutegemm.core.gemm import (
    GATES,
    EpilogueInputs,
    GemmArgs,
    GemmProblem,
    Operand,
    allows_tf32,
    matrix_strides,
)
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.numeric import FLOATS, dtype_name, is_aligned
from cutegemm.formats.quantized import Matrix
from cutegemm.formats.scaled import RawScale, Scaled
from cutegemm.ops.batches import as_matrix, leading_shape, matrices
from cutegemm.ops.checks import check_is_float, check_option, check_out, one_device
from cutegemm.ops.operands import ScaleLayout, read_operand, read_operands
from cutegemm.reference.activations import ACTIVATIONS

ACCUMULATIONS = "fp32", "fast", "fp16"
OUT_FORMATS = None, "fp8_group", "mxfp8"


class Checked(NamedTuple):
    problem: GemmProblem
    a: Scaled  # as one [M, K] matrix
    b: Scaled  # as [N, K]
    epilogue: EpilogueInputs
    shape: tuple[int, ...]  # of the result
    dtype: torch.dtype
    device: torch.device
    input_copies: tuple[str, ...]
    stages_out: bool  # the result is computed elsewhere, then copied into `out`
    copies_residual: bool

    def args(self, out: Tensor) -> GemmArgs:
        return GemmArgs(out, self.a, self.b, self.epilogue)


def check(
    a: Matrix, b: Matrix, scale_a: RawScale = None, scale_b: RawScale = None, *,
    scale_layout: ScaleLayout = None, bias: Tensor | None = None, activation: str | None = None,
    residual: Tensor | None = None, out: Tensor | None = None, out_dtype: torch.dtype | None = None,
    out_format: str | None = None, accumulate: str = "fp32", batch_invariant: bool = False,
) -> Checked:  # fmt: skip
    parts_a, parts_b = read_operands(a, b, scale_a, scale_b, scale_layout)
    n, k = parts_b.shape[-2:]
    leading = leading_shape(parts_a.shape, parts_b.shape)
    shape = *leading, parts_a.shape[-2], out_columns(n, activation)
    check_option("accumulate", accumulate, ACCUMULATIONS)
    _check_bias(bias, n)
    check_residual(residual, shape)
    check_out_format(out_format, shape[-1], out, out_dtype)
    if out is not None:
        check_out(out, shape, out_dtype)
        _refuse_self_overlap(out)
    has_epilogue = bool(activation) or bias is not None or residual is not None
    asked = out_dtype if out is None else out.dtype
    dtype = (
        FORMATS[out_format].dtypes[0] if out_format else _result_dtype(parts_a, asked, has_epilogue)
    )
    device = one_device(
        a=parts_a.data, b=parts_b.data, scale_a=parts_a.scale, scale_b=parts_b.scale, bias=bias,
        residual=residual, out=out,
    )  # fmt: skip

    # If a misaligned view were left to another kernel, its bits would differ.
    parts_a, parts_b, batches, copies = matrices(parts_a, parts_b, align=batch_invariant)
    matrix = prod(shape[:-1]), shape[-1]
    flat_out = None if out is None else as_matrix(out, matrix[0], align=batch_invariant)
    rows = None if residual is None else as_matrix(residual, matrix[0], align=True)
    if copies_residual := residual is not None and rows is None:
        rows = dense_copy(residual).view(matrix)
    problem = GemmProblem(
        parts_a.shape[0], n, k, Operand.of(parts_a), Operand.of(parts_b), dtype_name(dtype),
        matrix_strides(matrix, (matrix[1], 1) if flat_out is None else flat_out.stride()),
        flat_out is None or is_aligned(flat_out, 16),
        None if bias is None else dtype_name(bias.dtype),
        1 if bias is None else bias.stride(-1),
        activation, accumulate, bool(batch_invariant), batches=batches,
        residual=None if rows is None else float_operand(rows), out_format=out_format,
        tf32=parts_a.data.dtype == torch.float32 and allows_tf32(),
    )  # fmt: skip
    return Checked(
        problem, parts_a, parts_b, EpilogueInputs(bias, rows), shape, dtype, device, copies,
        out is not None and flat_out is None, copies_residual,
    )  # fmt: skip


def float_operand(x: Tensor) -> Operand:
    return Operand.of(read_operand(x, None, None, "a"))


def dense_copy(x: Tensor | None) -> Tensor:
    assert x is not None
    return x.clone(memory_format=torch.contiguous_format)


def out_columns(n: int, activation: str | None) -> int:
    check_option("activation", activation, tuple(ACTIVATIONS))
    if activation in GATES and n % 2:
        raise ValueError(
            f"activation={activation!r} needs an even N, but N is {n}. The first half of the "
            'columns is the gate, and the second half is "up".'
        )
    return n // 2 if activation in GATES else n


def check_residual(residual: Tensor | None, shape: tuple[int, ...]) -> None:
    if residual is not None and check_is_float("residual", residual).shape != shape:
        raise ValueError(
            f"residual has shape {list(residual.shape)}, but must have the result's, "
            f"{list(shape)}. For one value for each column, use bias."
        )


def check_out_format(
    name: str | None, columns: int, out: Tensor | None, out_dtype: torch.dtype | None
) -> None:
    check_option("out_format", name, OUT_FORMATS)
    if name and not (out is None and out_dtype is None):
        other = "out_dtype" if out is None else "out"
        raise ValueError(
            f"out_format gives a new Quantized, so it takes no {other}. Leave one out."
        )
    if name and FORMATS[name].microscaled and columns % FORMATS[name].group:
        raise ValueError(
            f"out_format={name!r} needs the result's {columns} columns to be a multiple of "
            f'{FORMATS[name].group}. Pad the weight, or use "fp8_group".'
        )


def _check_bias(bias: Tensor | None, n: int) -> None:
    if bias is None:
        return
    check_is_float("bias", bias)
    if bias.shape not in ((n,), (1, n)):
        raise ValueError(
            f"bias has shape {list(bias.shape)}, but must be [{n}]: one for each column."
        )


def _refuse_self_overlap(out: Tensor) -> None:
    reach = 0
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride <= reach and out.numel():
            raise ValueError(
                f"out's strides {out.stride()} overlap its own elements. Use .clone()."
            )
        reach += stride * (size - 1)


def usual_dtype(data: Tensor, scale: RawScale) -> torch.dtype:
    """The dtype of the result, from the data and scale of `a`."""
    if data.dtype == torch.int8 and scale is None:
        return torch.int32
    return data.dtype if data.dtype in FLOATS else torch.bfloat16


def _result_dtype(a: Scaled, asked: torch.dtype | None, has_epilogue: bool) -> torch.dtype:
    integers = a.format.name == "int8"
    dtype: torch.dtype = asked or usual_dtype(a.data, a.scale)
    if dtype not in (*FLOATS, torch.int32):
        raise TypeError(
            f"The output cannot be {dtype!r}. Use torch.bfloat16, torch.float16 or torch.float32, "
            "or torch.int32 for unscaled int8. For FP8, pass out_format."
        )
    if dtype == torch.int32 and (not integers or has_epilogue):
        raise ValueError(
            "int32 output is for unscaled int8, and takes no scale, bias, activation or residual. "
            "Pass out_dtype=torch.float32 or torch.bfloat16."
        )
    return dtype
