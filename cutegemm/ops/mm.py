"""`mm`. A warm call is one dictionary look-up, one allocation and one launch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cutegemm.dispatch import binding, choice, record
from cutegemm.dispatch.choice import Plan
from cutegemm.dispatch.gpu import gpu_of
from cutegemm.dispatch.kernel import Launch
from cutegemm.formats.quantized import Quantized
from cutegemm.ops.arguments import Checked, check
from cutegemm.ops.gradients import without_backward
from cutegemm.ops.overlap import refuse_overlap, span

MAX_CALLS = 16384  # bounds the memory of a server that sees ever new shapes


@dataclass(frozen=True, slots=True)
class Call:
    """All that stays the same between calls with the same shapes, strides and options."""

    launch: Launch
    matrix: tuple[int, int]
    batch: tuple[int, ...] | None  # the result's shape, if it has more dimensions
    allocate: Callable[[], Tensor]
    copies_inputs: bool
    stages_out: bool
    needs_grad: bool
    spans: tuple[int, ...]
    plain: bool  # raw 2-D tensors, with none of the above to see to


_calls: dict[Any, Call] = {}


def mm(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    scale_a: Tensor | float | None = None,
    scale_b: Tensor | float | None = None,
    *,
    scale_layout: str | tuple[str | None, str | None] | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: str = "fp32",
    batch_invariant: bool = False,
    kernel: str | Plan | None = None,
) -> Tensor:
    """`activation((a * scale_a) @ (b * scale_b) + bias)` for `[..., M, K]` and `[K, N]`.

    `weight.T` is the fastest layout of `b`. docs/api.md describes each option, and
    docs/formats.md the scales.
    """
    if is_dynamo_compiling():  # addresses and launches cannot be traced
        return torch.compiler.disable(mm)(
            a, b, scale_a, scale_b, scale_layout=scale_layout, bias=bias, activation=activation,
            out=out, out_dtype=out_dtype, accumulate=accumulate, batch_invariant=batch_invariant,
            kernel=kernel,
        )  # fmt: skip
    key: Any = (
        _key(a), _key(b), scale_a is None or _key(scale_a), scale_b is None or _key(scale_b),
        bias is None or _key(bias), out is None or _key(out),
        scale_layout, activation, out_dtype, accumulate, batch_invariant, kernel,
    )  # fmt: skip
    try:
        call = _calls.get(key)
    except TypeError:  # an option is a list, or worse; `check` will judge it
        key = repr(key)
        call = _calls.get(key)
    if call is not None and call.plain:
        out = call.allocate()
        call.launch(out, a, b, scale_a, scale_b, None, None, bias)
        return out

    left = a.parts if isinstance(a, Quantized) else (None, a, scale_a, None)
    right = b.parts if isinstance(b, Quantized) else (None, b, scale_b, None)
    held: tuple[Any, ...] = left[1], right[1], left[2], right[2], left[3], right[3], bias
    inputs = held

    if call is None or call.copies_inputs:
        checked = check(
            a, b, scale_a, scale_b, scale_layout=scale_layout, bias=bias, activation=activation,
            out=out, out_dtype=out_dtype, accumulate=accumulate, batch_invariant=batch_invariant,
        )  # fmt: skip
        inputs = checked.inputs
        if call is None:
            if len(_calls) >= MAX_CALLS:
                _calls.clear()
            raw = isinstance(a, Tensor) and isinstance(b, Tensor)
            call = _calls[key] = _prepare(checked, kernel, (out, *held), raw)

    if call.needs_grad and torch.is_grad_enabled():
        if out is not None:
            raise ValueError("out= cannot be used with gradients. Use torch.no_grad(), or drop it.")
        return without_backward("mm", partial(_run, call, inputs), *inputs)
    if out is None:
        return _run(call, inputs)
    refuse_overlap(out, held, call.spans)
    if call.stages_out:
        return out.copy_(_run(call, inputs))
    call.launch(out if call.batch is None else out.view(call.matrix), *inputs)
    torch.autograd.graph.increment_version(out)
    return out


def _run(call: Call, inputs: tuple[Any, ...]) -> Tensor:
    out = call.allocate()
    call.launch(out, *inputs)
    return out if call.batch is None else out.view(call.batch)


def _key(x: Any) -> Any:
    """Everything about an argument that can change how a call is checked or run."""
    if isinstance(x, Tensor):
        place: Any = x.get_device()  # an int is quicker to look up, but is -1 for both CPU and meta
        place = place if place >= 0 else x.device
        return x.shape, x.stride(), x.dtype, place, x.data_ptr() & 15, x.requires_grad
    if isinstance(x, Quantized):
        format, data, scale, global_scale, swizzled = x.parts
        # `module.to` can move a tensor's memory under a Quantized that holds it.
        state = (
            data.data_ptr(),
            isinstance(scale, Tensor) and (scale.data_ptr(), scale.requires_grad),
        )
        if x.memo.get("state") != state:
            tensors = _key(data), _key(scale), _key(global_scale)
            x.memo.update(state=state, key=(format.name, format.group, swizzled, *tensors))
        return x.memo["key"], x.transposed
    return type(x)


def _prepare(
    checked: Checked, kernel: str | Plan | None, tensors: tuple[Any, ...], raw: bool
) -> Call:
    problem, device = checked.problem, checked.device
    choice.matching(kernel.kernel if isinstance(kernel, Plan) else kernel)  # is the name known?
    launch: Launch = _do_nothing
    if device.type != "meta" and problem.m and problem.n:
        launch = binding.bind(choice.choose(problem, gpu_of(device), kernel), kernel is not None)
    record.note(problem, kernel)
    matrix, strides = (problem.m, problem.n), (max(problem.n, 1), 1)
    batch = checked.shape if len(checked.shape) > 2 else None
    needs_grad = any(isinstance(x, Tensor) and x.requires_grad for x in tensors)
    return Call(
        launch,
        matrix,
        batch,
        partial(torch.empty_strided, matrix, strides, dtype=checked.dtype, device=device),
        bool(checked.input_copies),
        checked.stages_out,
        needs_grad,
        tuple(0 if launch is _do_nothing else span(x) for x in tensors),
        raw and not (batch or checked.input_copies or needs_grad or tensors[0] is not None),
    )


def _do_nothing(*tensors: Any) -> None:
    """The launch for meta tensors and empty results."""
