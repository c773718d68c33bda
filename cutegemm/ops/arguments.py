"""Checks the arguments of `mm`, and describes them as a `GemmProblem`."""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegemm.core.gemm import PYTHON_FLOAT, GemmProblem, Operand, Scale
from cutegemm.formats.descriptors import find_format
from cutegemm.formats.numeric import FLOATS, as_bytes, ceil_div, dtype_name
from cutegemm.formats.scaled import Scaled
from cutegemm.ops.operands import read_operands
from cutegemm.ops.tensors import check_is_float, check_option, check_out, one_device

ACTIVATIONS = (None, "relu", "gelu", "silu")
ACCUMULATIONS = ("fp32", "fast", "fp16")


class Checked(NamedTuple):
    problem: GemmProblem
    inputs: tuple[Any, ...]  # what a kernel's launch takes after `out`
    shape: tuple[int, ...]  # of the result
    dtype: torch.dtype
    device: torch.device
    input_copies: tuple[str, ...]
    stages_out: bool  # the result is computed elsewhere, then copied into `out`


def check(
    a: Any, b: Any, scale_a: Any = None, scale_b: Any = None, *, scale_layout: Any = None,
    bias: Any = None, activation: Any = None, out: Any = None, out_dtype: Any = None,
    accumulate: Any = "fp32", batch_invariant: bool = False,
) -> Checked:  # fmt: skip
    left, right = read_operands(a, b, scale_a, scale_b, scale_layout)
    *batch, k = left.shape
    m, n = prod(batch), right.shape[0]
    check_option("activation", activation, ACTIVATIONS)
    check_option("accumulate", accumulate, ACCUMULATIONS)
    _check_bias(bias, n)
    if out is not None:
        check_out(out, (*batch, n), out_dtype)
        _refuse_self_overlap(out)
    dtype = _result_dtype(left, out_dtype if out is None else out.dtype, bias, activation)
    device = one_device(
        a=left.data, b=right.data, scale_a=left.scale, scale_b=right.scale, bias=bias, out=out
    )

    # Were a misaligned view left to another kernel, its bits would differ.
    left, copies = flatten(left, align=batch_invariant)
    flat_out = None if out is None else _as_matrix(out, m, align=batch_invariant)
    problem = GemmProblem(
        m, n, k, describe(left), describe(right), dtype_name(dtype),
        _strides((m, n), (n, 1) if flat_out is None else flat_out.stride()),
        flat_out is None or _is_aligned(flat_out, 16),
        None if bias is None else dtype_name(bias.dtype),
        1 if bias is None else bias.stride(-1),
        activation, accumulate, bool(batch_invariant),
    )  # fmt: skip
    inputs = left.data, right.data, left.scale, right.scale, left.global_scale, right.global_scale
    stages_out = out is not None and flat_out is None
    return Checked(problem, (*inputs, bias), (*batch, n), dtype, device, copies, stages_out)


def _check_bias(bias: Any, n: int) -> None:
    if bias is None:
        return
    check_is_float("bias", bias)
    if bias.shape not in ((n,), (1, n)):
        raise ValueError(f"bias has shape {list(bias.shape)}, but must be [{n}]: one a column.")


def _refuse_self_overlap(out: Tensor) -> None:
    reach = 0
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride <= reach and out.numel():
            raise ValueError(
                f"out's strides {out.stride()} overlap its own elements. Use .clone()."
            )
        reach += stride * (size - 1)


def usual_dtype(data: Tensor, scale: Any) -> torch.dtype:
    """Of the result, from the data and scale of `a`."""
    if data.dtype == torch.int8 and scale is None:
        return torch.int32
    return data.dtype if data.dtype in FLOATS else torch.bfloat16


def _result_dtype(a: Scaled, asked: Any, bias: Any, activation: Any) -> torch.dtype:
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
        spread = a.linear_scale().float().repeat_interleave(a.format.rows, -2)
        spread = spread[..., : a.shape[-2], :].contiguous()
        by_row = find_format("fp8_group", a.format.group)
        a, copies = flatten(a._replace(format=by_row, scale=spread), align)
        return a, (*copies, "scale_a, repeated for each row as its blocks end between batches")
    matrices: dict[str, Any] = {"data": a.data}
    if isinstance(a.scale, Tensor) and a.scale.dim() > 2:
        matrices["scale"] = a.scale
    copies = ()
    for name, x in matrices.items():
        rows = prod(x.shape[:-1])
        matrices[name] = _as_matrix(x, rows, align and name == "data")
        if matrices[name] is None:
            dense = as_bytes(x).clone(memory_format=torch.contiguous_format)
            matrices[name] = dense.view(rows, x.shape[-1]).view(x.dtype)
            copies += (f"the {name} of a, whose strides do not make one aligned matrix",)
    return a._replace(**matrices), copies


def _as_matrix(x: Tensor, rows: int, align: bool) -> Tensor | None:
    """A 2-D view, if there is one; with `align`, one laid out no worse than a new tensor."""
    try:
        matrix = x.view(rows, x.shape[-1])
    except RuntimeError:
        return None
    tidy = matrix.is_contiguous() or (matrix.stride(1) == 1 and matrix.stride(0) % 16 == 0)
    return matrix if not align or (tidy and _is_aligned(matrix, 16)) else None


def describe(x: Scaled) -> Operand:
    format, scale = x.format, None
    if isinstance(x.scale, Tensor):
        strides: Any = (0, 0, *x.scale.stride())[-2:]
        name, aligned = dtype_name(x.scale.dtype), _is_aligned(x.scale, 4)
        scale = Scale(name, format.rows, format.group, strides, x.swizzled, aligned)
    elif x.scale is not None:
        scale = Scale(PYTHON_FLOAT, 0, 0)
    return Operand(
        format.name, dtype_name(x.data.dtype), _strides(x.data.shape, x.data.stride()),
        _is_aligned(x.data, 16), scale, x.global_scale is not None,
    )  # fmt: skip


def _strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    """A dimension of size 1 may have any stride, so give it the one that suits kernels."""
    (rows, columns), (down, across) = shape, strides
    if columns == 1:
        across = 16 * ceil_div(rows, 16) if down == 1 and rows > 1 else 1
    if rows == 1:
        down = 16 * ceil_div(columns, 16) if across == 1 else 1
    return down, across


def _is_aligned(x: Tensor, size: int) -> bool:
    return (x.storage_offset() * x.itemsize if x.is_meta else x.data_ptr()) % size == 0
