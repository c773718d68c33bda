"""`mm` in eager mode. A warm call is one dictionary look-up, one allocation and one launch."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cutegemm.core.gemm import EpilogueInputs, GemmArgs
from cutegemm.core.kernel import Launch
from cutegemm.core.torch_private import untraced
from cutegemm.dispatch.choice import KernelOption
from cutegemm.dispatch.launch import LaunchCache, launch_for
from cutegemm.formats.descriptors import Format
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.formats.scaled import Scaled
from cutegemm.ops.arguments import Checked, check
from cutegemm.ops.operands import RawScale, ScaleLayout

INPUT_NAMES = "a", "scale_a", "a's global scale", "b", "scale_b", "b's global scale", "bias"
NO_EPILOGUE = EpilogueInputs()
_new = tuple.__new__  # this makes a named tuple in half the time of its constructor


@dataclass(frozen=True, slots=True)
class Call:
    """All that stays the same between calls with the same shapes, strides and options."""

    launch: Launch[GemmArgs]
    format_a: Format
    format_b: Format
    matrix: tuple[int, int]
    batch: tuple[int, ...] | None  # the result's shape, if it has more dimensions
    allocate: Callable[[], Tensor]
    copies_inputs: bool
    stages_out: bool
    needs_grad: bool
    out_span: int
    input_spans: tuple[int, ...]
    is_simple: bool  # the result is a new matrix, with no copy and no gradient


_calls: LaunchCache[Call] = LaunchCache()


@untraced
def multiply(
    a: Matrix, b: Matrix, scale_a: RawScale = None, scale_b: RawScale = None,
    scale_layout: ScaleLayout = None, bias: Tensor | None = None, activation: str | None = None,
    out: Tensor | None = None, out_dtype: torch.dtype | None = None, accumulate: str = "fp32",
    batch_invariant: bool = False, kernel: KernelOption = None,
) -> Tensor | None:  # fmt: skip
    """Returns the result; or None, after the checks, if it would need a gradient."""
    key: Hashable = (
        key_of(a), key_of(b),
        scale_a is None or key_of(scale_a), scale_b is None or key_of(scale_b),
        bias is None or key_of(bias), out is None or key_of(out),
        scale_layout, activation, out_dtype, accumulate, batch_invariant, kernel,
    )  # fmt: skip
    try:
        call = _calls.get(key)
    except TypeError:  # an option is not hashable, and `check` will decide whether it is legal
        key = repr(key)
        call = _calls.get(key)

    checked = None
    if call is None or call.copies_inputs:
        checked = check(
            a, b, scale_a, scale_b, scale_layout=scale_layout, bias=bias, activation=activation,
            out=out, out_dtype=out_dtype, accumulate=accumulate, batch_invariant=batch_invariant,
        )  # fmt: skip
        call = call or _calls.add(
            key, _prepare(checked, kernel, out, _inputs(a, b, scale_a, scale_b, bias))
        )
    # The problem holds the layouts, so the kernel can be given the tensors just as they came.
    parts_a = (
        a.parts
        if isinstance(a, Quantized)
        else _new(Scaled, (call.format_a, a, scale_a, None, False))
    )
    parts_b = (
        b.parts
        if isinstance(b, Quantized)
        else _new(Scaled, (call.format_b, b, scale_b, None, False))
    )
    epilogue = NO_EPILOGUE if bias is None else _new(EpilogueInputs, (bias,))
    if call.is_simple:
        out = call.allocate()
        call.launch(_new(GemmArgs, (out, parts_a, parts_b, epilogue, None, None)))
        return out

    if call.needs_grad and torch.is_grad_enabled():
        return None
    if out is not None:
        _refuse_overlap(out, _inputs(a, b, scale_a, scale_b, bias), call)
    if out is None or call.stages_out:
        result = call.allocate()
    else:
        result = out if call.batch is None else out.view(call.matrix)
    call.launch(
        _new(GemmArgs, (result, checked.a if checked else parts_a, parts_b, epilogue, None, None))
    )
    if out is None or call.stages_out:
        result = result if call.batch is None else result.view(call.batch)
        return result if out is None else out.copy_(result)
    torch.autograd.graph.increment_version(out)
    return out


def key_of(x: object) -> Hashable:
    """Everything about an argument that can change how a call is checked or run."""
    if isinstance(x, Tensor):
        index = x.get_device()  # an int is quicker to look up, but is -1 for both CPU and meta
        device = index if index >= 0 else x.device
        return x.shape, x.stride(), x.dtype, device, x.data_ptr() & 15, x.requires_grad
    if isinstance(x, Quantized):
        format, data, scale, global_scale, swizzled = x.parts
        # `module.to` can move a tensor's memory under a Quantized that holds it.
        state = (
            data.data_ptr(),
            isinstance(scale, Tensor) and (scale.data_ptr(), scale.requires_grad),
        )
        if x.memo.get("state") != state:
            tensors = key_of(data), key_of(scale), key_of(global_scale)
            x.memo.update(state=state, key=(format.name, format.group, swizzled, *tensors))
        return x.memo["key"], x.transposed
    return type(x)  # type: ignore[return-value]


def _inputs(
    a: Matrix, b: Matrix, scale_a: RawScale, scale_b: RawScale, bias: Tensor | None
) -> tuple[RawScale, ...]:
    """The caller's own tensors, in the order of `INPUT_NAMES`."""
    of_a = (
        (a.parts.data, a.parts.scale, a.parts.global_scale)
        if isinstance(a, Quantized)
        else (a, scale_a, None)
    )
    of_b = (
        (b.parts.data, b.parts.scale, b.parts.global_scale)
        if isinstance(b, Quantized)
        else (b, scale_b, None)
    )
    return *of_a, *of_b, bias


def _prepare(
    checked: Checked, kernel: KernelOption, out: Tensor | None, inputs: tuple[RawScale, ...]
) -> Call:
    problem, device = checked.problem, checked.device
    matrix, strides = (problem.m, problem.n), (max(problem.n, 1), 1)
    batch = checked.shape if len(checked.shape) > 2 else None
    needs_grad = any(isinstance(x, Tensor) and x.requires_grad for x in (out, *inputs))
    writes = device.type != "meta" and problem.m * problem.n > 0
    return Call(
        launch_for(problem, device, kernel),
        checked.a.format,
        checked.b.format,
        matrix,
        batch,
        partial(torch.empty_strided, matrix, strides, dtype=checked.dtype, device=device),
        bool(checked.input_copies),
        checked.stages_out,
        needs_grad,
        span(out),
        tuple(span(x) * writes for x in inputs),
        is_simple=not (batch or checked.input_copies or needs_grad or out is not None),
    )


def _refuse_overlap(out: Tensor, inputs: tuple[RawScale, ...], call: Call) -> None:
    start = out.data_ptr()
    for name, x, size in zip(INPUT_NAMES, inputs, call.input_spans, strict=True):
        if size and isinstance(x, Tensor) and -size < x.data_ptr() - start < call.out_span:
            if not _side_by_side(out, x):
                raise ValueError(f"out overlaps {name}. Pass another buffer, or leave out= out.")


def span(x: object) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if not isinstance(x, Tensor) or x.numel() == 0:
        return 0
    return x.itemsize * (1 + sum(s * (n - 1) for s, n in zip(x.stride(), x.shape, strict=True)))


def _side_by_side(x: Tensor, y: Tensor) -> bool:
    """Whether the two are different columns of one wider buffer."""
    pitch = max(x.stride()) * x.itemsize if x.dim() < 3 else x.stride(-2) * x.itemsize
    if pitch == 0:
        return False
    gap = (y.data_ptr() - x.data_ptr()) % pitch
    return _width(x, pitch) <= gap <= pitch - _width(y, pitch)


def _width(x: Tensor, pitch: int) -> int:
    """The span, counted modulo `pitch`."""
    steps = zip(x.stride(), x.shape, strict=True)
    return x.itemsize + sum(stride * x.itemsize % pitch * (size - 1) for stride, size in steps)
