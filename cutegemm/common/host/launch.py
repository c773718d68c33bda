"""Calls compiled kernels. `common/device/launch.py` receives the same arguments for a GEMM."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias, cast

import torch
import tvm_ffi
from torch import Tensor

from cutegemm.core.build import Build
from cutegemm.core.gemm import PYTHON_FLOAT, Experts, GemmArgs, GemmProblem, Operand, range_end
from cutegemm.core.kernel import Launch
from cutegemm.core.torch_private import allocator
from cutegemm.formats.numeric import ceil_div
from cutegemm.formats.scaled import RawScale, Scaled
from cutegemm.jit.cache import load

DEQUANT_WORKSPACE_BYTES = 30 * 2**20
_NO_EXTRAS = tvm_ffi.convert((0,) * 5), None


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


Extension: TypeAlias = tuple[Tensor | None, ...]  # the offsets of groups, then `LowRankInputs`
# Takes `out`, `a`, `b`, their scales, their global scales and the bias.
FlatLaunch: TypeAlias = Callable[..., object]


class Schedule(NamedTuple):
    ctas: int
    split_k: int
    raster_group: int
    workspace_bytes: int
    rows: range  # each M that has the same tiles, and so the same schedule


class FfiGemm:
    """A GEMM's launch, which is one TVM-FFI call. It serves each M in its schedule's `rows`.

    The warm path calls `flat`, where every argument is spelled out because that is quickest.
    """

    def __init__(self, build: Build, problem: GemmProblem, schedule: Schedule) -> None:
        self.run, self.schedule = load(build).run, schedule
        experts = problem.experts or Experts(0, (0, 0, 0))
        data_stride, scale_stride, bias_stride = experts.strides
        # The kernel's `GemmShape` is converted once, so that each call passes one handle.
        self.shape = tvm_ffi.convert((
            _layout(problem.a, problem.m), _layout(problem.b, problem.n, data_stride, scale_stride),
            problem.k, problem.out_strides[0], problem.bias_stride, bias_stride, experts.count,
            problem.low_rank.rank if problem.low_rank else 0,
            schedule.ctas, schedule.split_k, schedule.raster_group,
        ))  # fmt: skip
        self.pass_b = pass_b = _scale_passer(problem.b)
        run, shape, size = self.run, self.shape, schedule.workspace_bytes
        pass_a = _scale_passer(problem.a)

        def flat(
            out: Tensor, a: Tensor, b: Tensor, scale_a: RawScale, scale_b: RawScale,
            global_a: Tensor | None, global_b: Tensor | None, bias: Tensor | None,
            more: Extension | None = None,
        ) -> None:  # fmt: skip
            if not _thread.has_context:
                ensure_context()
            extras, _workspace = _extras(out, size, more) if size or more else _NO_EXTRAS
            run(
                out, a.data_ptr(), b.data_ptr(),
                0 if scale_a is None else pass_a(scale_a),
                0 if scale_b is None else pass_b(scale_b),
                0 if global_a is None else global_a.data_ptr(),
                0 if global_b is None else global_b.data_ptr(),
                0 if bias is None else bias.data_ptr(), shape, extras,
            )  # fmt: skip

        self.flat = flat

    def __call__(self, args: GemmArgs) -> None:
        out, a, b, epilogue, low_rank, offsets = args
        more = None if low_rank is offsets is None else (offsets, *(low_rank or (None,) * 3))
        self.flat(
            out, a.data, b.data, a.scale, b.scale, a.global_scale, b.global_scale, epilogue.bias,
            more,
        )  # fmt: skip

    def after(self, quantizer: tvm_ffi.Module, pitch: int, like: Scaled) -> FlatLaunch:
        """Quantises `a` in the same TVM-FFI call. A calibrated amax takes the place of its scale.

        One buffer holds the quantised rows and then their scales, for the largest M.
        """
        run, shape, pass_b, size = self.run, self.shape, self.pass_b, self.schedule.workspace_bytes
        (m, k), run_before = like.data.shape, quantizer.run_before
        most = min(self.schedule.rows[-1], range_end(m))
        scale_rows = ceil_div(cast(Tensor, like.scale).nbytes * most, m * k)
        allocate = allocator((most + scale_rows, k), like.data.dtype, like.data.device)

        def flat(
            out: Tensor, x: Tensor, b: Tensor, amax: Tensor | None, scale_b: RawScale, _: None,
            global_b: Tensor | None, bias: Tensor | None,
        ) -> None:  # fmt: skip
            if not _thread.has_context:
                ensure_context()
            extras, _workspace = _extras(out, size, None) if size else _NO_EXTRAS
            a = (buffer := allocate()).data_ptr()
            scale_a = a + most * k
            run_before(
                run, 6, buffer, out.shape[0], scale_a, x.data_ptr(), pitch,
                0 if amax is None else amax.data_ptr(),
                out, a, b.data_ptr(), scale_a, pass_b(scale_b), 0,
                0 if global_b is None else global_b.data_ptr(),
                0 if bias is None else bias.data_ptr(), shape, extras,
            )  # fmt: skip

        return flat


def _extras(out: Tensor, size: int, more: Extension | None) -> tuple[object, Tensor | None]:
    """The kernel's `Extras`, and its workspace, which the caller must hold until the launch."""
    # torch's allocator keeps the workspace safe across streams and inside CUDA graphs.
    workspace = out.new_empty(size, dtype=torch.uint8) if size else None
    return tuple(map(address, (workspace, *(more or (None,) * 4)))), workspace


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


def _scale_passer(operand: Operand) -> Callable[[RawScale], float]:
    """A Python float is passed by value, and a tensor by its address."""
    by_value = operand.scale is not None and operand.scale.dtype == PYTHON_FLOAT
    return cast(Callable[[RawScale], float], float if by_value else Tensor.data_ptr)
