"""LoRA in eager mode, where an autograd function is much lighter than a `torch.library` op."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from cutegemm.core.lora import Batch
from cutegemm.core.torch_private import apply_to_plain
from cutegemm.dispatch.launch_cache import find_call
from cutegemm.ops import lora_op, mm_op
from cutegemm.ops.checks import refuse_backward
from cutegemm.ops.library import Context, OperandKind, flatten_operand, restore_operand
from cutegemm.ops.lora_passes import ForwardResult, prepare_backward, split_like


class Adapters(NamedTuple):
    """All that a call's adapters and segments have beside their matrices, as the op takes it."""

    scalings: list[float]
    dropouts: list[float]
    owners: list[int]
    rows: list[int]

    @property
    def has_dropout(self) -> bool:
        return any(p > 0 for p in self.dropouts)


class LoraPlan(NamedTuple):
    forward: Callable[..., ForwardResult]
    kind: OperandKind  # of the weight
    batch: Batch
    adapters: Adapters
    has_dropout: bool
    shapes: tuple[list[torch.Size], list[torch.Size]]  # of the A matrices, and of the B matrices
    dtypes: tuple[torch.dtype, torch.dtype]  # of their gradients

    def run(
        self, x: Tensor, data: Tensor, scale: Tensor | None, aux: Tensor | None,
        bias: Tensor | None, *matrices: Tensor,
    ) -> ForwardResult:  # fmt: skip
        """`matrices` has the A matrices, then the B matrices."""
        seed, count = draw_seed(x) if self.has_dropout else None, len(matrices) // 2
        return self.forward(x, data, scale, aux, bias, seed, matrices[:count], matrices[count:])


def draw_seed(x: Tensor) -> Tensor:
    """It is drawn on the device, so CUDA graphs and checkpointing treat it as any random op."""
    return torch.randint(2**62, (), device=x.device)


class LoraFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, plan: LoraPlan, *values: Tensor) -> Tensor:
        y, s, mask, down, up = plan.run(*values)
        ctx.plan = plan
        ctx.save_for_backward(*values[:4], s, mask if plan.has_dropout else None, down, up)
        return y

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return (_gradients_once if torch.is_grad_enabled() else _gradients)(ctx, dy)


def _gradients(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
    plan, values = ctx.plan, (dy, *ctx.saved_tensors)
    _, wants_dx, wants_data, wants_scale, wants_aux, wants_bias, *_ = ctx.needs_input_grad
    if plan.kind and (wants_data or wants_scale or wants_aux):
        refuse_backward("lora_linear", "quantised data or scales")
    call = find_call(prepare_backward, values, (plan.kind, plan.batch, plan.dtypes, wants_dx))
    dx, da, db = call(*values) if call else _gradients_through_op(plan, wants_dx, *values)
    d_weight = mm_op.product(_rows(dy).T, _rows(values[1])) if wants_data else None
    d_bias = _rows(dy).sum(0) if wants_bias else None
    matrices = *split_like(da, plan.shapes[0]), *split_like(db, plan.shapes[1])
    return None, dx, d_weight, None, None, d_bias, *matrices


_gradients_once = once_differentiable(_gradients)  # it refuses a second derivative
apply_lora = apply_to_plain(LoraFunction)


def _gradients_through_op(
    plan: LoraPlan, wants_dx: bool, dy: Tensor, x: Tensor, data: Tensor, scale: Tensor | None,
    aux: Tensor | None, s: Tensor, mask: Tensor | None, down: Tensor, up: Tensor,
) -> tuple[Tensor | None, Tensor, Tensor]:  # fmt: skip
    """For a backward pass that is traced, or has an unusual `dy`, after a plain forward pass."""
    ranks = plan.batch.ranks
    a = down[: sum(ranks)].to(plan.dtypes[0]).split(ranks)
    b = up[:, : sum(ranks)].to(plan.dtypes[1]).split(ranks, 1)
    weight = flatten_operand(restore_operand(plan.kind, data, scale, aux)[0])
    dx, da, db = lora_op.gradients_op(
        _rows(dy), _rows(x), *weight, a, b, s, mask, *plan.adapters, wants_dx
    )
    return dx.view(x.shape) if wants_dx else None, da, db


def _rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])
