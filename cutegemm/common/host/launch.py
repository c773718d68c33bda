"""Calls compiled kernels. `common/device/launch.py` receives the same arguments for a GEMM."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias, cast

import torch
from torch import Tensor

from cutegemm.common.host.grid import StreamK
from cutegemm.core.build import Build
from cutegemm.core.gemm import (
    PYTHON_FLOAT,
    GemmArgs,
    GemmProblem,
    OperandType,
    Stack,
    Stage,
    range_end,
)
from cutegemm.core.kernel import Launch
from cutegemm.core.torch_private import allocator
from cutegemm.formats.layouts import swizzled_size
from cutegemm.formats.numeric import ceil_div, itemsize
from cutegemm.formats.operand import Operand, RawScale
from cutegemm.jit.cache import load
from cutegemm.jit.ffi import tvm_ffi
from cutegemm.stages import Bias, Residual, SumOfPairs

DEQUANT_WORKSPACE_BYTES = 30 * 2**20
NO_ADDRESSES = (0,) * 9
Stages: TypeAlias = tuple[Stage, ...]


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


class Schedule(NamedTuple):
    ctas: int
    split_k: int
    tile_n: int
    raster_group: int
    workspace_bytes: int
    rows: range  # each M that has the same tiles, and so the same schedule
    stream_k: StreamK


class FfiLaunch:
    """A product's launch that is one TVM-FFI call. The kernel reads M from its output."""

    rows: range  # each M that it serves

    def __call__(self, args: GemmArgs) -> None:
        self.launch(args[0], args[1], args[2], args[3], args)

    def launch(
        self, out: Tensor, a: Operand, b: Operand, after: Stages, args: GemmArgs | None = None
    ) -> None:
        """A warm product calls it with no `args`, which saves making them."""
        raise NotImplementedError

    def takes_half(self, weight: Operand) -> bool:
        """Whether this weight can be the gate or "up" alone, as `GemmArgs.up_offsets` has them."""
        return True


class FfiGemm(FfiLaunch):
    def __init__(self, build: Build, problem: GemmProblem, schedule: Schedule) -> None:
        self.run, self.rows, stacks = load(build).run, schedule.rows, problem.stacks
        step = 2 if problem.interleaved else 1  # between the rows of one half of a gated weight
        # The kernel's `GemmShape` is converted once, so that each call passes one handle.
        self.shape = tvm_ffi.convert(
            (
                _layout(problem.unquantized_a or problem.a, problem.m, stacks[0]),
                _layout(problem.b, problem.n, stacks[1], step),
                problem.k,
                problem.out_strides[0],
                problem.residual.strides[0] if problem.residual else 0,
                step * problem.bias_stride,
                problem.experts.strides[2] if problem.experts else 0,
                problem.experts.count if problem.experts else problem.batch_count,
                problem.low_rank.rank if problem.low_rank else 0,
                problem.top_k,
                schedule.ctas,
                schedule.split_k,
                schedule.tile_n,
                schedule.raster_group,
                tuple(schedule.stream_k[:3]),
            )
        )
        self.problem, self.workspace_bytes = problem, schedule.workspace_bytes
        self.pass_a, self.pass_b = _scale_passer(problem.a), _scale_passer(problem.b)
        self.has_bias, self.up_offsets = Bias.is_in(problem), _up_offsets(problem)
        has_more = problem.residual or problem.out_format or problem.extension
        self.is_usual = not (has_more or self.workspace_bytes)
        self.usual_extras = tvm_ffi.convert((*NO_ADDRESSES, *self.up_offsets))

    def launch(
        self, out: Tensor, a: Operand, b: Operand, after: Stages, args: GemmArgs | None = None
    ) -> None:
        """Every argument is spelled out, because that is quickest."""
        if not _thread.has_context:
            ensure_context()
        if self.is_usual and (args is None or (args.offsets is None and not args.up_offsets)):
            extras = self.usual_extras
        else:
            extras, _workspace = self.extras(args or GemmArgs(out, a, b, after))
        self.run(
            out,
            a.data.data_ptr(),
            b.data.data_ptr(),
            0 if (x := a.scale) is None else self.pass_a(x),
            0 if (x := b.scale) is None else self.pass_b(x),
            0 if (x := a.global_scale) is None else x.data_ptr(),
            0 if (x := b.global_scale) is None else x.data_ptr(),
            0 if (x := b.zero_point) is None else x.data_ptr(),
            0 if (x := b.input_amax) is None else x.data_ptr(),
            after[0].bias.data_ptr() if self.has_bias else 0,  # type: ignore[attr-defined]
            self.shape,
            extras,
        )

    def extras(self, args: GemmArgs) -> tuple[object, Tensor | None]:
        """The kernel's `Extras`, and its workspace, which is to be held until the launch."""
        out, _, _, after, out_scale, low_rank, offsets, tokens, up_offsets = args
        # torch's allocator keeps the workspace safe across streams and inside CUDA graphs.
        size = self.workspace_bytes
        workspace = out.new_empty(size, dtype=torch.uint8) if size else None
        residual = 0
        pair_weights = cast(SumOfPairs, after[-1]).weights if self.problem.pair_weights else None
        for stage in after:
            residual = stage.residual.data_ptr() if type(stage) is Residual else residual
        addresses = (
            residual,
            0 if out_scale is None else out_scale.data_ptr(),
            0 if offsets is None else offsets.data_ptr(),
            0 if tokens is None else tokens.data_ptr(),
            0 if pair_weights is None else pair_weights.data_ptr(),
            *(map(address, low_rank) if low_rank else (0, 0, 0)),
            0 if workspace is None else workspace.data_ptr(),
        )
        return addresses + (up_offsets or self.up_offsets), workspace


class FfiQuantizeAndGemm(FfiLaunch):
    """Quantises `a` to 8 bits in the GEMM's own TVM-FFI call.

    One buffer holds the quantised rows and then their scales, for the largest M that it serves.
    """

    def __init__(
        self, quantizer: tvm_ffi.Module, gemm: FfiGemm, like: Operand, pitch: int, calibrated: bool
    ) -> None:
        self.run_before, self.gemm, self.pitch = quantizer.run_before, gemm, pitch
        self.calibrated, self.top_k = calibrated, gemm.problem.top_k or 1
        self.rows = range(0) if gemm.problem.experts else gemm.rows
        m, k = like.data.shape
        most = min(self.rows[-1], range_end(m)) if self.rows else m
        scale_rows = ceil_div(cast(Tensor, like.scale).nbytes * most, m * k)
        self.scale_offset = most * k
        self.buffer = partial(allocator, (most + scale_rows, k), like.data.dtype)
        self.allocate: Callable[[], Tensor] | None = None  # the first call gives the device

    def launch(
        self, out: Tensor, a: Operand, b: Operand, after: Stages, args: GemmArgs | None = None
    ) -> None:
        gemm = self.gemm
        if not _thread.has_context:
            ensure_context()
        if (allocate := self.allocate) is None:
            allocate = self.allocate = self.buffer(out.device)
        if gemm.is_usual and (args is None or not args.up_offsets):
            extras = gemm.usual_extras
        else:
            extras, _workspace = gemm.extras(args or GemmArgs(out, a, b, after))
        data_a = (buffer := allocate()).data_ptr()
        scale_a = data_a + self.scale_offset
        self.run_before(
            gemm.run,
            6,  # the quantiser's arguments, which come next
            buffer,
            out.shape[0] // self.top_k,
            scale_a,
            a.data.data_ptr(),
            self.pitch,
            address(b.input_amax) if self.calibrated else 0,
            out,
            data_a,
            b.data.data_ptr(),
            scale_a,
            gemm.pass_b(b.scale),
            0,
            0 if (part := b.global_scale) is None else part.data_ptr(),
            0 if (part := b.zero_point) is None else part.data_ptr(),
            0,
            after[0].bias.data_ptr() if gemm.has_bias else 0,  # type: ignore[attr-defined]
            gemm.shape,
            extras,
        )


def _up_offsets(problem: GemmProblem) -> tuple[int, ...]:
    """The second half of the rows of `b` is "up", or else every other row is."""
    if not problem.gated:
        return 0, 0, 0, 0, 0
    b, scale, scale_offset = problem.b, problem.b.scale, 0
    rows = 1 if problem.interleaved else problem.n // 2
    if scale and scale.swizzled:
        scale_offset = swizzled_size(rows, problem.k // scale.group) * scale.strides[1]
    elif scale and scale.rows:
        scale_offset = rows // scale.rows * scale.strides[0] * itemsize(scale.dtype)
    bias_offset = rows * problem.bias_stride * itemsize(problem.bias_dtype or "float32")
    zero_point_offset = rows * scale.strides[0] if scale and b.zero_point else 0
    data_offset, global_offset = (
        rows * b.pitch * itemsize(b.dtype),
        4 * rows * (b.global_stride or 0),
    )
    return data_offset, scale_offset, global_offset, zero_point_offset, bias_offset


def after_dequant(problem: GemmProblem) -> GemmProblem:
    """The weight-only GEMM that is left for one batch of rows, once `a` is dequantised to BF16.

    An MX or NVFP4 `a` takes this route where no block-scaled MMA fits. The dequantisation is
    exact, and the batches bound its workspace.
    """
    most = max(DEQUANT_WORKSPACE_BYTES // (2 * max(problem.k, 1)), 1)
    tile = 256 if most >= 256 else 1
    batches = max(ceil_div(problem.m, most // tile * tile), 1)
    rows = min(problem.m, tile * ceil_div(problem.m, batches * tile))
    a = OperandType("bf16", "bfloat16", (problem.k, 1), global_scale=problem.a.global_scale)
    return replace(problem, m=rows, a=replace(a, global_stride=problem.a.global_stride))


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
        dequantized = Operand(batch.a.descriptor, values, None, a.global_scale)
        for first, rows in batch_rows.items():
            dequant(
                values, a.data.data_ptr(), cast(Tensor, a.scale).data_ptr(), layout, first, rows
            )
            part = args._replace(a=dequantized)
            gemms[rows](_rows_of(part, problem.m, first, rows) if rows < problem.m else part)

    return launch


def _rows_of(args: GemmArgs, m: int, first: int, count: int) -> GemmArgs:
    """The arguments for some rows of the result. `a` has only those rows already."""

    def part(x: Tensor) -> Tensor:
        return x.view(m, -1)[first : first + count]

    after = tuple(Residual(part(x.residual)) if type(x) is Residual else x for x in args.after)
    out_scale = None if args.out_scale is None else part(args.out_scale)
    a = args.a
    if a.has_global_rows:
        by_row = cast(Tensor, a.global_scale).flatten(0, -2)
        a = a._replace(global_scale=by_row[first : first + count])
    return args._replace(out=part(args.out), a=a, after=after, out_scale=out_scale)


def _layout(operand: OperandType, rows: int, stack: Stack, step: int = 1) -> tuple[int, ...]:
    """The fields of the kernel's `OperandLayout`."""
    down, across = operand.scale.strides if operand.scale else (0, 0)
    strides = stack.stride if stack.count > 1 else operand.pitch, stack.scale_stride
    pitches = step * operand.pitch, step * down, across
    global_strides = step * (operand.global_stride or 0), stack.global_stride
    return rows, *pitches, *strides, stack.count, stack.repeats, *global_strides


def _scale_passer(operand: OperandType) -> Callable[[RawScale], float]:
    """A Python float is passed by value, and a tensor by its address."""
    by_value = operand.scale is not None and operand.scale.dtype == PYTHON_FLOAT
    return cast(Callable[[RawScale], float], float if by_value else Tensor.data_ptr)
