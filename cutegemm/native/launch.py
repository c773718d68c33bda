"""Turns a problem into a call of a compiled kernel."""

import threading
from collections.abc import Callable
from typing import Any

import torch
import tvm_ffi
from torch import Tensor

from cutegemm.core.gemm import PYTHON_FLOAT, GemmProblem, Operand
from cutegemm.core.kernel import Launch
from cutegemm.native.sides import pitch


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def ensure_context() -> None:
    """The driver encodes tensor maps, and a new thread has no context until a runtime call."""
    if not _thread.has_context and torch.cuda.is_available():
        torch.cuda.is_current_stream_capturing()  # which is allowed during graph capture
        _thread.has_context = True


def extent(operand: Operand, rows: int, bias_stride: int = 0) -> tuple[int, ...]:
    """The fields of the kernel's `Extent`."""
    scale_strides = operand.scale.strides if operand.scale else (0, 0)
    return rows, pitch(operand), *scale_strides, bias_stride


def bind(
    run: Callable[..., None], problem: GemmProblem, ctas: int, splits: int, band: int
) -> Launch:
    extents = extent(problem.a, problem.m), extent(problem.b, problem.n, problem.bias_stride)
    # The kernel's `Sizes`, converted once so that a call passes one handle.
    sizes = tvm_ffi.convert((*extents, problem.k, problem.out_strides[0], ctas, splits, band))
    numbers = _extension_sizes(problem)
    pass_a, pass_b = _scale_passer(problem.a), _scale_passer(problem.b)

    def launch(
        out: Tensor, a: Tensor, b: Tensor, scale_a: Any, scale_b: Any,
        global_a: Any, global_b: Any, bias: Any, *more: Any,
    ) -> None:  # fmt: skip
        if not _thread.has_context:
            ensure_context()
        run(
            out,
            a.data_ptr(),
            b.data_ptr(),
            0 if scale_a is None else pass_a(scale_a),
            0 if scale_b is None else pass_b(scale_b),
            0 if global_a is None else global_a.data_ptr(),
            0 if global_b is None else global_b.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            sizes,
            *(more and (*numbers, *(0 if x is None else x.data_ptr() for x in more))),
        )

    return launch


def _extension_sizes(problem: GemmProblem) -> tuple[int, ...]:
    if problem.experts:
        return problem.experts.count, *problem.experts.strides
    return (problem.low_rank.rank,) if problem.low_rank else ()


def _scale_passer(operand: Operand) -> Callable[[Any], float]:
    return float if operand.scale and operand.scale.dtype == PYTHON_FLOAT else Tensor.data_ptr
