"""Calls compiled kernels. `common/device/launch.py` receives the same arguments for a GEMM."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar, cast

import torch
import tvm_ffi
from torch import Tensor

from cutegemm.core.build import Build
from cutegemm.core.gemm import PYTHON_FLOAT, Experts, GemmArgs, GemmProblem, Operand
from cutegemm.core.kernel import Args, ArgsT, Launch
from cutegemm.formats.numeric import ceil_div
from cutegemm.formats.scaled import Scaled
from cutegemm.jit.cache import load

DEQUANT_WORKSPACE_BYTES = 30 * 2**20
_NO_EXTRAS = tvm_ffi.convert((0,) * 5)


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def ensure_context() -> None:
    """The driver encodes tensor maps, and a new thread has no context until a runtime call."""
    if not _thread.has_context and torch.cuda.is_available():
        torch.cuda.is_current_stream_capturing()  # this one is allowed during graph capture
        _thread.has_context = True


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


Run: TypeAlias = Callable[..., object]  # a compiled function, whose arguments are flat
NextArgs = TypeVar("NextArgs", bound=Args)


class FfiLaunch(partial):
    """A launch that is one TVM-FFI call. `call(run, args)` flattens `args` and calls `run`."""

    library: tvm_ffi.Module

    @staticmethod
    def of(library: tvm_ffi.Module, call: Callable[[Run, ArgsT], object]) -> Launch[ArgsT]:
        launch = FfiLaunch(call, library.run)
        launch.library = library
        return launch


def in_one_call(
    first: Launch[ArgsT], second: Launch[NextArgs]
) -> Callable[[ArgsT, NextArgs], object]:
    """Runs two launches, in one TVM-FFI call if both are CuTe's. `first` must have no workspace."""
    if not (isinstance(first, FfiLaunch) and isinstance(second, FfiLaunch)):

        def in_turn(args: ArgsT, next_args: NextArgs) -> None:
            first(args)
            second(next_args)

        return in_turn
    call_first, call_second = first.func, second.func
    run_before, run_second = first.library.run_before, second.library.run

    def hold(*flat: object) -> Run:
        return partial(run_before, run_second, len(flat), *flat)

    return lambda args, next_args: call_second(call_first(hold, args), next_args)


class Schedule(NamedTuple):
    ctas: int
    split_k: int
    raster_group: int
    workspace_bytes: int


def bind_gemm(build: Build, problem: GemmProblem, schedule: Schedule) -> Launch[GemmArgs]:
    workspace_bytes = schedule.workspace_bytes
    experts = problem.experts or Experts(0, (0, 0, 0))
    data_stride, scale_stride, bias_stride = experts.strides
    # The kernel's `GemmShape` is converted once, so that each call passes one handle.
    shape = tvm_ffi.convert((
        _layout(problem.a, problem.m), _layout(problem.b, problem.n, data_stride, scale_stride),
        problem.k, problem.out_strides[0], problem.bias_stride, bias_stride, experts.count,
        problem.low_rank.rank if problem.low_rank else 0, *schedule[:3],
    ))  # fmt: skip
    no_extras = None if workspace_bytes or problem.extension else _NO_EXTRAS
    pass_a, pass_b = _scale_passer(problem.a), _scale_passer(problem.b)

    def call(run: Run, args: GemmArgs) -> None:
        out, a, b, epilogue, low_rank, offsets = args
        if not _thread.has_context:
            ensure_context()
        if (extras := no_extras) is None:
            # torch's allocator keeps the workspace safe across streams and inside CUDA graphs.
            workspace = (
                out.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
            )
            extras = tuple(map(address, (workspace, offsets, *(low_rank or (None,) * 3))))
        # These are spelled out because a Python call for each would slow the warm path.
        run(
            out,
            a.data.data_ptr(),
            b.data.data_ptr(),
            0 if a.scale is None else pass_a(a.scale),
            0 if b.scale is None else pass_b(b.scale),
            0 if a.global_scale is None else a.global_scale.data_ptr(),
            0 if b.global_scale is None else b.global_scale.data_ptr(),
            0 if epilogue.bias is None else epilogue.bias.data_ptr(),
            shape,
            extras,
        )

    return FfiLaunch.of(load(build), call)


def after_dequant(problem: GemmProblem) -> GemmProblem:
    """The weight-only GEMM that is left for one batch of rows, once `a` is dequantised to BF16.

    An MX or NVFP4 `a` takes this route where no block-scaled MMA fits. The dequantisation is
    exact, and the batches bound its workspace.
    """
    most = max(DEQUANT_WORKSPACE_BYTES // (2 * max(problem.k, 1)), 1)
    tile = 256 if most >= 256 else 1
    batches = max(ceil_div(problem.m, most // tile * tile), 1)
    rows = min(problem.m, tile * ceil_div(problem.m, batches * tile))
    a = Operand("bf16", "bfloat16", (problem.k, 1), global_scale=problem.a.global_scale)
    return replace(problem, m=rows, a=a)


def bind_dequant_then_gemm(
    build: Build, problem: GemmProblem, bind_batch: Callable[[GemmProblem], Launch[GemmArgs]]
) -> Launch[GemmArgs]:
    dequant, batch = load(build).run, after_dequant(problem)
    layout = tvm_ffi.convert(_layout(problem.a, problem.m))
    batch_rows = {first: min(batch.m, problem.m - first) for first in range(0, problem.m, batch.m)}
    gemms = {rows: bind_batch(replace(batch, m=rows)) for rows in set(batch_rows.values())}

    def launch(args: GemmArgs) -> None:
        out, a = args.out, args.a
        values = torch.empty(batch.m, problem.k, dtype=torch.bfloat16, device=out.device)
        dequantized = Scaled(batch.a.descriptor, values, None, a.global_scale)
        for first, rows in batch_rows.items():
            dequant(
                values, a.data.data_ptr(), cast(Tensor, a.scale).data_ptr(), layout, first, rows
            )
            part = out if rows == problem.m else out[first : first + rows]
            gemms[rows](GemmArgs(part, dequantized, args.b, args.epilogue))

    return launch


def _layout(
    operand: Operand, rows: int, data_stride: int = 0, scale_stride: int = 0
) -> tuple[int, ...]:
    """The fields of the kernel's `OperandLayout`."""
    scale_strides = operand.scale.strides if operand.scale else (0, 0)
    return rows, operand.pitch, *scale_strides, data_stride, scale_stride


def _scale_passer(operand: Operand) -> Callable[[Tensor | float], float]:
    """A Python float is passed by value, and a tensor by its address."""
    by_value = operand.scale is not None and operand.scale.dtype == PYTHON_FLOAT
    return cast(Callable[[Tensor | float], float], float if by_value else Tensor.data_ptr)
