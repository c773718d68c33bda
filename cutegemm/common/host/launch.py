"""Calls compiled kernels. `common/device/launch.py` receives the same arguments for a GEMM."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias, cast

import torch
import tvm_ffi
from torch import Tensor

from cutegemm.common.host.grid import StreamK
from cutegemm.core.build import Build
from cutegemm.core.gemm import (
    PYTHON_FLOAT,
    EpilogueInputs,
    GemmArgs,
    GemmProblem,
    Operand,
    Stack,
    range_end,
)
from cutegemm.core.kernel import Launch
from cutegemm.core.torch_private import allocator
from cutegemm.formats.layouts import swizzled_size
from cutegemm.formats.numeric import ceil_div, itemsize
from cutegemm.formats.scaled import RawScale, Scaled
from cutegemm.jit.cache import load

DEQUANT_WORKSPACE_BYTES = 30 * 2**20
NO_ADDRESSES = (0,) * 7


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


Extension: TypeAlias = tuple[Tensor | None, ...]  # the first of the kernel's `Extras`, in order
# In bytes, from a gate's data, scale, aux and bias to those of "up".
UpOffsets: TypeAlias = tuple[int, ...]
# Takes `out`, `a`, `b`, their scales, their `Scaled.aux` and the bias, and perhaps an `Extension`.
FlatLaunch: TypeAlias = Callable[..., object]


class Schedule(NamedTuple):
    ctas: int
    split_k: int
    raster_group: int
    workspace_bytes: int
    rows: range  # each M that has the same tiles, and so the same schedule
    stream_k: StreamK


class FfiGemm:
    """A GEMM's launch, which is one TVM-FFI call. It serves each M in its schedule's `rows`.

    The warm path calls `flat`, where every argument is spelled out because that is quickest.
    Given `UpOffsets`, a gated product takes its two halves from separate weights.
    """

    def __init__(self, build: Build, problem: GemmProblem, schedule: Schedule) -> None:
        self.run, self.schedule, stacks = load(build).run, schedule, problem.stacks
        step = 2 if problem.interleaved else 1  # between the rows of one half of a gated weight
        # The kernel's `GemmShape` is converted once, so that each call passes one handle.
        self.shape = tvm_ffi.convert((
            _layout(problem.unquantized_a or problem.a, problem.m, stacks[0]),
            _layout(problem.b, problem.n, stacks[1], step), problem.k, problem.out_strides[0],
            problem.residual.strides[0] if problem.residual else 0, step * problem.bias_stride,
            problem.experts.strides[2] if problem.experts else 0,
            problem.experts.count if problem.experts else problem.batch_count,
            problem.low_rank.rank if problem.low_rank else 0, problem.top_k,
            schedule.ctas, schedule.split_k, schedule.raster_group, tuple(schedule.stream_k[:3]),
        ))  # fmt: skip
        self.pass_b = pass_b = _scale_passer(problem.b)
        run, shape, size = self.run, self.shape, schedule.workspace_bytes
        pass_a, own_up = _scale_passer(problem.a), _up_offsets(problem)
        self.usual = usual = tvm_ffi.convert((*NO_ADDRESSES, 0, *own_up)), None

        def extras(out: Tensor, more: Extension, up: UpOffsets) -> tuple[object, Tensor | None]:
            """The kernel's `Extras`, and its workspace, which is to be held until the launch."""
            # torch's allocator keeps the workspace safe across streams and inside CUDA graphs.
            workspace = out.new_empty(size, dtype=torch.uint8) if size else None
            addresses = *map(address, more), *NO_ADDRESSES[len(more) :], address(workspace)
            return addresses + (up or own_up), workspace

        def flat(
            out: Tensor, a: Tensor, b: Tensor, scale_a: RawScale, scale_b: RawScale,
            aux_a: Tensor | None, aux_b: Tensor | None, bias: Tensor | None,
            more: Extension = (), up: UpOffsets = (),
        ) -> None:  # fmt: skip
            if not _thread.has_context:
                ensure_context()
            rest, _workspace = extras(out, more, up) if size or more or up else usual
            run(
                out, a.data_ptr(), b.data_ptr(),
                0 if scale_a is None else pass_a(scale_a),
                0 if scale_b is None else pass_b(scale_b),
                0 if aux_a is None else aux_a.data_ptr(),
                0 if aux_b is None else aux_b.data_ptr(),
                0 if bias is None else bias.data_ptr(), shape, rest,
            )  # fmt: skip

        self.flat, self.extras = flat, extras

    def __call__(self, args: GemmArgs) -> None:
        out, a, b, (bias, residual, out_scale), low_rank, offsets, tokens = args
        is_plain = residual is out_scale is low_rank is offsets is None
        more = () if is_plain else (residual, out_scale, offsets, tokens, *(low_rank or ()))
        self.flat(out, a.data, b.data, a.scale, b.scale, a.aux, b.aux, bias, more)

    def after(self, quantizer: tvm_ffi.Module, pitch: int, like: Scaled) -> FlatLaunch:
        """Quantises `a` in the same TVM-FFI call. A calibrated amax takes the place of its scale.

        One buffer holds the quantised rows and then their scales, for the largest M.
        """
        run, shape, pass_b, size = self.run, self.shape, self.pass_b, self.schedule.workspace_bytes
        (m, k), run_before = like.data.shape, quantizer.run_before
        most, extras, usual = min(self.schedule.rows[-1], range_end(m)), self.extras, self.usual
        scale_rows = ceil_div(cast(Tensor, like.scale).nbytes * most, m * k)
        allocate = allocator((most + scale_rows, k), like.data.dtype, like.data.device)

        def flat(
            out: Tensor, x: Tensor, b: Tensor, amax: Tensor | None, scale_b: RawScale, _: None,
            aux_b: Tensor | None, bias: Tensor | None, more: Extension = (), up: UpOffsets = (),
        ) -> None:  # fmt: skip
            if not _thread.has_context:
                ensure_context()
            rest, _workspace = extras(out, more, up) if size or more or up else usual
            a = (buffer := allocate()).data_ptr()
            scale_a = a + most * k
            run_before(
                run, 6, buffer, out.shape[0], scale_a, x.data_ptr(), pitch,
                0 if amax is None else amax.data_ptr(),
                out, a, b.data_ptr(), scale_a, pass_b(scale_b), 0,
                0 if aux_b is None else aux_b.data_ptr(),
                0 if bias is None else bias.data_ptr(), shape, rest,
            )  # fmt: skip

        return flat


def _up_offsets(problem: GemmProblem) -> UpOffsets:
    """The second half of the rows of `b` is "up", or else every other row is."""
    if not problem.gated:
        return 0, 0, 0, 0
    b, scale, scale_offset = problem.b, problem.b.scale, 0
    rows = 1 if problem.interleaved else problem.n // 2
    if scale and scale.swizzled:
        scale_offset = swizzled_size(rows, problem.k // scale.group) * scale.strides[1]
    elif scale and scale.rows:
        scale_offset = rows // scale.rows * scale.strides[0] * itemsize(scale.dtype)
    bias_offset = rows * problem.bias_stride * itemsize(problem.bias_dtype or "float32")
    aux_offset = rows * scale.strides[0] if scale and b.zero_point else 0
    return rows * b.pitch * itemsize(b.dtype), scale_offset, aux_offset, bias_offset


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
    layout = tvm_ffi.convert(_layout(problem.a, problem.m, Stack()))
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
            bias, *by_row = *args.epilogue, out
            if rows < problem.m:
                by_row = [
                    x if x is None else x.view(problem.m, -1)[first : first + rows] for x in by_row
                ]
            epilogue = EpilogueInputs(bias, *by_row[:2])
            gemms[rows](GemmArgs(cast(Tensor, by_row[2]), dequantized, args.b, epilogue))

    return launch


def _layout(operand: Operand, rows: int, stack: Stack, step: int = 1) -> tuple[int, ...]:
    """The fields of the kernel's `OperandLayout`."""
    down, across = operand.scale.strides if operand.scale else (0, 0)
    strides = stack.stride if stack.count > 1 else operand.pitch, stack.scale_stride
    return rows, step * operand.pitch, step * down, across, *strides, stack.count, stack.repeats


def _scale_passer(operand: Operand) -> Callable[[RawScale], float]:
    """A Python float is passed by value, and a tensor by its address."""
    by_value = operand.scale is not None and operand.scale.dtype == PYTHON_FLOAT
    return cast(Callable[[RawScale], float], float if by_value else Tensor.data_ptr)
