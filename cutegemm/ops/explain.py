"""`explain`."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from cutegemm.core.gpu import Gpu, find_gpu, gpu_of
from cutegemm.core.kernel import Problem
from cutegemm.core.torch_private import pytree
from cutegemm.dispatch import binding
from cutegemm.dispatch.choice import Forced, Plan, as_forced, choose, explained
from cutegemm.dispatch.launch import Explanation, explanation
from cutegemm.formats.quantized import Quantized
from cutegemm.ops.arguments import Checked, check
from cutegemm.ops.batches import Vectors
from cutegemm.ops.eager_mm import span
from cutegemm.ops.mm import mm
from cutegemm.ops.ordering import has_order


def explain(
    a: Tensor | Quantized | Callable[..., object],
    b: object,
    scale_a: object = None,
    scale_b: object = None,
    *arguments: object,
    gpu: str | Gpu | None = None,
    kernel: str | Plan | None = None,
    **mm_options: object,
) -> Plan:
    """Says which kernel a call would run, and why. Nothing is compiled, launched or recorded.

    `explain(a, b, ...)` takes the arguments of `mm`. `explain(op, ...)` takes any other call of
    this package, followed by that call's arguments.

    Args:
        a: `[..., M, K]` as in `mm`, or an op such as `cutegemm.attention`.
        b: `[..., K, N]` as in `mm`, or the op's first argument.
        scale_a: as in `mm`, or the op's second argument.
        scale_b: as in `mm`, or the op's third argument.
        *arguments: the op's further arguments. `grouped_mm`'s scales must be among these.
        gpu: a GPU's name, such as "H100". The tensors can then be on any device, meta included.
        kernel: a back end ("sm90", "triton"), a kernel's name or a `Plan`, to force that choice.
        **mm_options: the call's keyword arguments.

    Returns:
        The `Plan` of the call's last GEMM, or else of its last kernel. Its `preceded_by` and
        `followed_by` have the plans of any others.

    Example:
        >>> x = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
        >>> cutegemm.explain(x, x.T, gpu="A100").kernel
        'sm80.multistage'
        >>> q = torch.empty(1, 4096, 8, 128, dtype=torch.bfloat16, device="meta")
        >>> cutegemm.explain(cutegemm.attention, q, q, q, causal=True, gpu="H100").kernel
        'sm90.attention'
    """
    op, inputs = (
        (a, [b, scale_a, scale_b, *arguments])
        if callable(a)
        else (mm, [a, b, scale_a, scale_b, *arguments])
    )
    while len(inputs) > 2 * (op is mm) and inputs[-1] is None:
        inputs.pop()
    tensors = [x for x in pytree.tree_leaves(inputs) if isinstance(x, Tensor)]
    target = _gpu_of(tensors) if gpu is None else find_gpu(gpu)

    def plan_for(problem: Problem, forced: Forced) -> Plan:
        plan = explained(choose(problem, target, forced), forced.kernel)
        if gpu is None and forced.kernel is None and (failure := binding.known_failure(plan)):
            other = explained(binding.fallback(plan), "triton_fallback")
            return replace(other, rejected=other.rejected | {plan.kernel: failure})
        return plan

    if op is mm:  # only its own checks know which inputs it copies
        gathers = ("a, gathered into the weight's order",) * has_order(inputs[1])
        vectors = Vectors.of(*inputs[:4])
        inputs[:2] = vectors.operands(*cast(list[Tensor], inputs[:2]))
        mm_options |= {x: vectors.expand(mm_options.get(x)) for x in ("residual", "out")}
        checked = cast(Callable[..., Checked], check)(*inputs, **mm_options)
        plan = plan_for(checked.problem, as_forced(kernel))
        strides = "whose strides do not make one aligned matrix"
        before = checked.input_copies + (f"the residual, {strides}",) * checked.copies_residual
        after = (f"the result, into an out {strides}",) * checked.stages_out
        return replace(plan, copies=gathers + before + plan.copies + after)

    if not (calls := launches_of(op, target, *inputs, **mm_options, kernel=kernel)):
        raise ValueError(
            "This call runs no kernel. Pass tensors that are not empty, in a format that needs one."
        )
    plans = tuple(plan_for(*call) for call in calls)
    main = max(range(len(plans)), key=lambda i: (plans[i].problem.op == "gemm", i))
    return replace(plans[main], preceded_by=plans[:main], followed_by=plans[main + 1 :])


def launches_of(
    op: Callable[..., object], gpu: Gpu, *inputs: object, **options: object
) -> list[tuple[Problem, Forced]]:
    """What a call would launch on this GPU. It runs the call on meta tensors."""
    inputs, options = pytree.tree_map_only(Tensor, _on_meta, (inputs, options))
    token = explanation.set(found := Explanation(gpu, []))
    try:
        op(*inputs, **options)
    finally:
        explanation.reset(token)
    return found.calls


def _gpu_of(tensors: list[Tensor]) -> Gpu:
    if tensors and not tensors[0].is_meta:
        return gpu_of(tensors[0].device)
    return gpu_of(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


def _on_meta(x: Tensor) -> Tensor:
    """A meta tensor with the same layout and alignment, which needs no gradient."""
    offset = x.storage_offset() if x.is_meta else x.data_ptr() % 16 // x.itemsize
    memory = torch.empty(offset + span(x) // x.itemsize, dtype=x.dtype, device="meta")
    return memory.as_strided(x.shape, x.stride(), offset)
