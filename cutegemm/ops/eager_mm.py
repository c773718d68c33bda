"""`mm` in eager mode. A warm call is one dictionary look-up, one allocation and one launch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutegemm.core.kernel import Launch
from cutegemm.core.torch_private import untraced
from cutegemm.dispatch.choice import Plan
from cutegemm.formats.quantized import Quantized
from cutegemm.ops.arguments import Checked, check
from cutegemm.ops.keys import key_of, remember
from cutegemm.ops.launch import do_nothing, launch_for
from cutegemm.ops.overlap import refuse_overlap, span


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


@untraced
def multiply(
    a: Any, b: Any, scale_a: Any = None, scale_b: Any = None, scale_layout: Any = None,
    bias: Any = None, activation: Any = None, out: Any = None, out_dtype: Any = None,
    accumulate: Any = "fp32", batch_invariant: bool = False, kernel: Any = None,
) -> Any:  # fmt: skip
    """The result; or None, after the checks, if it would need a gradient."""
    key: Any = (
        key_of(a), key_of(b),
        scale_a is None or key_of(scale_a), scale_b is None or key_of(scale_b),
        bias is None or key_of(bias), out is None or key_of(out),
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
            raw = isinstance(a, Tensor) and isinstance(b, Tensor)
            call = remember(_calls, key, _prepare(checked, kernel, (out, *held), raw))

    if call.needs_grad and torch.is_grad_enabled():
        return None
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


def _prepare(
    checked: Checked, kernel: str | Plan | None, tensors: tuple[Any, ...], raw: bool
) -> Call:
    problem, device = checked.problem, checked.device
    launch = launch_for(problem, device, kernel)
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
        tuple(0 if launch is do_nothing else span(x) for x in tensors),
        raw and not (batch or checked.input_copies or needs_grad or tensors[0] is not None),
    )
