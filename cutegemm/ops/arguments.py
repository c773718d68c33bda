"""Checks the arguments of `mm`, and describes them as a `GemmProblem`."""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from cutegemm.core.gemm import EpilogueInputs, GemmArgs, GemmProblem, Operand, matrix_strides
from cutegemm.formats.descriptors import find_format
from cutegemm.formats.numeric import FLOATS, as_bytes, dtype_name, is_aligned
from cutegemm.formats.quantized import Matrix
from cutegemm.formats.scaled import RawScale, Scaled
from cutegemm.ops.checks import check_is_float, check_option, check_out, one_device
from cutegemm.ops.operands import ScaleLayout, read_operands

ACTIVATIONS = (None, "relu", "gelu", "silu")
ACCUMULATIONS = ("fp32", "fast", "fp16")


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

    def args(self, out: Tensor) -> GemmArgs:
        return GemmArgs(out, self.a, self.b, self.epilogue)


def check(
    a: Matrix, b: Matrix, scale_a: RawScale = None, scale_b: RawScale = None, *,
    scale_layout: ScaleLayout = None, bias: Tensor | None = None, activation: str | None = None,
    out: Tensor | None = None, out_dtype: torch.dtype | None = None, accumulate: str = "fp32",
    batch_invariant: bool = False,
) -> Checked:  # fmt: skip
    parts_a, parts_b = read_operands(a, b, scale_a, scale_b, scale_layout)
    *batch, k = parts_a.shape
    m, n = prod(batch), parts_b.shape[0]
    check_option("activation", activation, ACTIVATIONS)
    check_option("accumulate", accumulate, ACCUMULATIONS)
    _check_bias(bias, n)
    if out is not None:
        check_out(out, (*batch, n), out_dtype)
        _refuse_self_overlap(out)
    dtype = _result_dtype(parts_a, out_dtype if out is None else out.dtype, bias, activation)
    device = one_device(
        a=parts_a.data,
        b=parts_b.data,
        scale_a=parts_a.scale,
        scale_b=parts_b.scale,
        bias=bias,
        out=out,
    )

    # If a misaligned view were left to another kernel, its bits would differ.
    parts_a, copies = flatten(parts_a, align=batch_invariant)
    flat_out = None if out is None else as_matrix(out, m, align=batch_invariant)
    problem = GemmProblem(
        m, n, k, Operand.of(parts_a), Operand.of(parts_b), dtype_name(dtype),
        matrix_strides((m, n), (n, 1) if flat_out is None else flat_out.stride()),
        flat_out is None or is_aligned(flat_out, 16),
        None if bias is None else dtype_name(bias.dtype),
        1 if bias is None else bias.stride(-1),
        activation, accumulate, bool(batch_invariant),
    )  # fmt: skip
    stages_out, epilogue = out is not None and flat_out is None, EpilogueInputs(bias)
    return Checked(
        problem, parts_a, parts_b, epilogue, (*batch, n), dtype, device, copies, stages_out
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


def _result_dtype(
    a: Scaled, asked: torch.dtype | None, bias: Tensor | None, activation: str | None
) -> torch.dtype:
    integers = a.format.name == "int8"
    dtype: torch.dtype = asked or usual_dtype(a.data, a.scale)
    if dtype not in (*FLOATS, torch.int32):
        raise TypeError(
            f"The output cannot be {dtype!r}. Use torch.bfloat16, torch.float16 or torch.float32, "
            "or torch.int32 for unscaled int8."
        )
    if dtype == torch.int32 and (not integers or bias is not None or activation):
        raise ValueError(
            "int32 output is for unscaled int8, and takes no scale, bias or activation. "
            "Pass out_dtype=torch.float32 or torch.bfloat16."
        )
    return dtype


def flatten(a: Scaled, align: bool) -> tuple[Scaled, tuple[str, ...]]:
    """`a` as one `[M, K]` matrix, and the copies that this took."""
    if a.format.rows > 1 and prod(a.shape[:-2]) > 1 and a.shape[-2] % a.format.rows:
        repeated = a.linear_scale().float().repeat_interleave(a.format.rows, -2)
        repeated = repeated[..., : a.shape[-2], :].contiguous()
        by_row = find_format("fp8_group", a.format.group)
        a, copies = flatten(a._replace(format=by_row, scale=repeated), align)
        return a, (*copies, "scale_a, repeated for each row as its blocks end between batches")
    matrices: dict[str, Tensor] = {}
    copies = ()
    for name, x in a.tensors().items():
        if name == "data" or x.dim() > 2:
            rows = prod(x.shape[:-1])
            if (matrix := as_matrix(x, rows, align and name == "data")) is None:
                dense = as_bytes(x).clone(memory_format=torch.contiguous_format)
                matrix = dense.view(rows, x.shape[-1]).view(x.dtype)
                copies += (f"the {name} of a, whose strides do not make one aligned matrix",)
            matrices[name] = matrix
    return a._replace(data=matrices["data"], scale=matrices.get("scale", a.scale)), copies


def as_matrix(x: Tensor, rows: int, align: bool) -> Tensor | None:
    """A 2-D view, if there is one. With `align`, it must be as well aligned as a new tensor."""
    try:
        matrix = x.view(rows, x.shape[-1])
    except RuntimeError:
        return None
    is_dense = matrix.is_contiguous() or (matrix.stride(1) == 1 and matrix.stride(0) % 16 == 0)
    return matrix if not align or (is_dense and is_aligned(matrix, 16)) else None
