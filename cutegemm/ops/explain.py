"""`explain`."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from cutegemm.core.checks import one_device
from cutegemm.core.gpu import Gpu, find_gpu, gpu_of
from cutegemm.core.kernel import Problem
from cutegemm.core.records import map_tensors
from cutegemm.core.torch_private import pytree
from cutegemm.core.views import span
from cutegemm.dispatch import binding
from cutegemm.dispatch.choice import Forced, Plan, choose, explained
from cutegemm.dispatch.launch import Explanation, explanation
from cutegemm.formats.quantized import Quantized, as_quantized
from cutegemm.ops.gemm.mm import mm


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
    if op is mm:  # the meta tensors that stand in for its arguments would hide this fault
        given = dict(zip(("a", "b", "scale_a", "scale_b"), inputs, strict=False)) | mm_options
        if found_on := {name: x for name, x in given.items() if isinstance(x, Tensor | Quantized)}:
            one_device(**{name: getattr(x, "data", x) for name, x in found_on.items()})
    tensors = [x for x in pytree.tree_leaves(inputs) if isinstance(x, Tensor)]
    target = _gpu_of(tensors) if gpu is None else find_gpu(gpu)

    def plan_for(problem: Problem, forced: Forced) -> Plan:
        plan = explained(choose(problem, target, forced), forced.kernel)
        may_give_way = gpu is None and forced.kernel is None and plan.builds()
        if may_give_way and (failure := binding.known_failure(plan)):
            other = explained(binding.fallback(plan), "triton_fallback")
            return replace(other, rejected=other.rejected | {plan.kernel: failure})
        return plan

    found = explanation_of(op, target, *inputs, **mm_options, kernel=kernel)
    if not found.calls:
        raise ValueError(
            "This call runs no kernel. Pass tensors that are not empty, in a format that needs one."
        )
    plans = tuple(plan_for(*call) for call in found.calls)
    index = max(range(len(plans)), key=lambda i: (plans[i].problem.op == "gemm", i))
    before = [x for plan in plans[:index] for x in (*_quantizers(plan), plan)]
    main = plans[index]
    return replace(
        main,
        copies=(*found.copies, *main.copies),
        preceded_by=(*before, *_quantizers(main)),
        followed_by=plans[index + 1 :],
    )


def _quantizers(plan: Plan) -> list[Plan]:
    """The plan of the separate step that quantises a product's input, if it has one."""
    problems = [x.problem for x in plan.steps if x.precedes and x.problem]
    return [explained(choose(problem, plan.gpu)) for problem in problems]


def explanation_of(
    op: Callable[..., object], gpu: Gpu, *inputs: object, **options: object
) -> Explanation:
    """What a call would launch on this GPU. It runs the call on meta tensors."""

    def on_meta(x: object) -> object:
        if isinstance(x, Quantized):
            return as_quantized(map_tensors(x.parts, lambda _, part: _on_meta(part)))
        return _on_meta(x) if isinstance(x, Tensor) else x

    inputs, options = pytree.tree_map(
        on_meta, (inputs, options), is_leaf=lambda x: isinstance(x, Quantized)
    )
    token = explanation.set(found := Explanation(gpu, [], []))
    try:
        op(*inputs, **options)
    finally:
        explanation.reset(token)
    return found


def _gpu_of(tensors: list[Tensor]) -> Gpu:
    if tensors and not tensors[0].is_meta:
        return gpu_of(tensors[0].device)
    return gpu_of(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


def _on_meta(x: Tensor) -> Tensor:
    """A meta tensor with the same layout and alignment, which needs no gradient."""
    offset = x.storage_offset() if x.is_meta else x.data_ptr() % 16 // x.itemsize
    memory = torch.empty(offset + span(x) // x.itemsize, dtype=x.dtype, device="meta")
    return memory.as_strided(x.shape, x.stride(), offset)
