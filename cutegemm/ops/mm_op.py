"""`mm` as a `torch.library` op, with its gradients."""

from typing import Any

import torch
from torch import Tensor

from cutegemm.dispatch import choice
from cutegemm.dispatch.choice import Plan
from cutegemm.formats.numeric import FLOATS
from cutegemm.ops.arguments import usual_dtype
from cutegemm.ops.dequantize import values_of
from cutegemm.ops.eager_mm import multiply
from cutegemm.ops.explain import explain
from cutegemm.ops.gradients import needs_gradient, refuse_backward
from cutegemm.ops.library import is_plain, put_together, take_apart, tensors_of
from cutegemm.ops.operands import layout_pair
from cutegemm.reference.gemm import ACTIVATIONS


def product(
    a: Any, b: Any, scale_a: Any = None, scale_b: Any = None, *, scale_layout: Any = None,
    bias: Any = None, activation: Any = None, out_dtype: Any = None, accumulate: str = "fp32",
    batch_invariant: bool = False, kernel: Any = None,
) -> Tensor:  # fmt: skip
    left, right = take_apart(a, scale_a), take_apart(b, scale_b)
    dtype = out_dtype or usual_dtype(tensors_of(a)[0], left[1])
    forced = (kernel.kernel, str(kernel.config)) if isinstance(kernel, Plan) else (kernel, None)
    front = (*left, *right, bias, *layouts(scale_layout))
    back = (accumulate, batch_invariant, *forced)
    if activation and needs_gradient(*front):  # its gradient needs the sums before it
        return ACTIVATIONS[activation](op(*front, None, torch.float32, *back)).to(dtype)
    return op(*front, activation, dtype, *back)


def layouts(scale_layout: Any) -> tuple[str | None, str | None, bool]:
    """Those of `a` and `b`, and whether they were given as one."""
    return *layout_pair(scale_layout), not isinstance(scale_layout, tuple | list)


@torch.library.custom_op("cutegemm::mm", mutates_args=())
def op(
    a: Tensor, scale_a: Tensor | None, global_a: Tensor | None, label_a: str,
    b: Tensor, scale_b: Tensor | None, global_b: Tensor | None, label_b: str,
    bias: Tensor | None, layout_a: str | None, layout_b: str | None, one_layout: bool,
    activation: str | None, out_dtype: torch.dtype, accumulate: str, batch_invariant: bool,
    kernel: str | None, config: str | None,
) -> Tensor:  # fmt: skip
    left = put_together(a, scale_a, global_a, label_a)
    right = put_together(b, scale_b, global_b, label_b)
    operands = left[0], right[0], left[1], right[1]
    options: dict[str, Any] = {"bias": bias, "activation": activation, "out_dtype": out_dtype}
    options |= {"accumulate": accumulate, "batch_invariant": batch_invariant, "kernel": kernel}
    options["scale_layout"] = layout_a if one_layout else (layout_a, layout_b)
    if kernel and config:
        usual = explain(*operands, **options)
        options["kernel"] = choice.named(usual.problem, usual.gpu, kernel, config)
        if options["kernel"] is None:
            raise ValueError(f"{config} cannot serve {usual.problem}. Call explain again.")
    return multiply(*operands, **options).detach()  # a view could not be changed in place


@op.register_fake
def _(*arguments: Any) -> Tensor:
    a, b = put_together(*arguments[:4])[0], put_together(*arguments[4:8])[0]
    return arguments[0].new_empty((*a.shape[:-1], b.shape[-1]), dtype=arguments[13])


def save_operands(ctx: Any, inputs: Any, output: Tensor, *more: Any) -> None:
    """For ops that start with two operands' parts, a bias and two layouts."""
    left, right, wants = inputs[:3], inputs[4:7], ctx.needs_input_grad
    ctx.labels, ctx.layouts = (inputs[3], inputs[7]), inputs[9:11]
    ctx.dtypes = inputs[0].dtype, inputs[4].dtype
    ctx.bias_shape = None if inputs[8] is None else inputs[8].shape
    ctx.b_is_k_major = inputs[4].stride(-1) != 1
    # Each operand is kept only for the other's gradient.
    nothing = None, None, None
    ctx.save_for_backward(
        *(left if wants[4] else nothing), *(right if wants[0] else nothing), *more
    )


def saved_operands(ctx: Any, name: str, dy: Tensor) -> tuple[Any, ...]:
    """The values of `a` and `b` where they were kept, and `dy`, in one dtype; then the rest."""
    wants = ctx.needs_input_grad
    narrow = any(wants[4 * i] and not is_plain(ctx.labels[i]) for i in range(2))
    if narrow or any(wants[i] for i in (1, 2, 5, 6)):
        refuse_backward(name, "quantised data or scales")
    dtype, saved = next((x for x in ctx.dtypes if x in FLOATS), dy.dtype), ctx.saved_tensors
    a, b = (
        None if saved[3 * i] is None
        else values_of((*saved[3 * i : 3 * i + 3], ctx.labels[i]), ctx.layouts[i], "ab"[i], dtype)
        for i in range(2)
    )  # fmt: skip
    return a, b, dy.to(dtype).contiguous(), *saved[6:]


def _differentiate(ctx: Any, gradient: Tensor) -> Any:
    found: list[Any] = [None] * len(ctx.needs_input_grad)
    a, b, dy = saved_operands(ctx, "mm", gradient)
    if b is not None:
        found[0] = product(dy, b.T)
    if a is not None:  # laid out as `b` is, so that a weight's gradient needs no copy
        rows, dy = a.flatten(0, -2), dy.flatten(0, -2)
        found[4] = product(dy.T, rows).T if ctx.b_is_k_major else product(rows.T, dy)
    if ctx.needs_input_grad[8]:
        found[8] = gradient.flatten(0, -2).sum(0, dtype=torch.float32).view(ctx.bias_shape)
    return tuple(found)


op.register_autograd(_differentiate, setup_context=save_operands)
