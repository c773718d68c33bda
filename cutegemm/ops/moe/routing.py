"""The two steps of `moe` that move rows when it trains. Each one is the other's gradient."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cutegemm.core.checks import has_tangent
from cutegemm.core.moe import MoeSumArgs, MoeSumBackwardArgs
from cutegemm.core.records import record
from cutegemm.dispatch.launch import lazy_launch
from cutegemm.ops.declaration import Context, Gradients, Op, Paths
from cutegemm.reference.moe import sum_gradients, weighted_sum


@record
class GatherTokens(NamedTuple):
    """Each sorted row's token. torch would add up its gradient in no fixed order."""

    x: Tensor  # [T, H]
    order: Tensor  # this and `rows` are as in `Routing`
    rows: Tensor
    ids: Tensor
    experts: int


@record
class WeightedSum(NamedTuple):
    """Its fields are those of `MoeSumArgs`."""

    results: Tensor
    rows: Tensor
    ids: Tensor
    weights: Tensor
    experts: int


@record
class WeightedSumBackward(NamedTuple):
    dy: Tensor
    results: Tensor
    rows: Tensor
    ids: Tensor
    weights: Tensor
    experts: int


def _gather(inputs: GatherTokens) -> Tensor:
    return inputs.x.index_select(0, inputs.order // inputs.ids.shape[1])


def _save_gather(ctx: Context, inputs: GatherTokens, result: Tensor, needed: Paths) -> None:
    ctx.experts = inputs.experts
    ctx.save_for_backward(inputs.rows, inputs.ids)


def _gather_backward(ctx: Context, dy: Tensor, needed: Paths) -> Gradients:
    rows, ids = ctx.saved_tensors
    return {"x": WEIGHTED_SUM.run(WeightedSum(dy, rows, ids, dy.new_ones(ids.shape), ctx.experts))}


def _fake_sum(inputs: WeightedSum) -> Tensor:
    return inputs.results.new_empty((inputs.ids.shape[0], inputs.results.shape[1]))


def _prepare_sum(like: WeightedSum) -> Callable[[WeightedSum], Tensor]:
    launch = lazy_launch()

    def call(inputs: WeightedSum) -> Tensor:
        results, rows, ids, weights = (x.contiguous() for x in inputs[:4])
        launch(MoeSumArgs(out := _fake_sum(inputs), results, rows, ids, weights, inputs.experts))
        return out

    return call


def _simplify_sum(
    op: Op, inputs: WeightedSum, is_direct: bool
) -> Callable[[WeightedSum], Tensor] | None:
    if inputs.results.numel() and not has_tangent(inputs.results, inputs.weights):
        return None
    return lambda inputs: weighted_sum(*inputs).to(inputs.results.dtype)


def _save_sum(ctx: Context, inputs: WeightedSum, result: Tensor, needed: Paths) -> None:
    ctx.experts = inputs.experts
    ctx.save_for_backward(*inputs[:4])


def _sum_backward(ctx: Context, dy: Tensor, needed: Paths) -> Gradients:
    results, rows, ids, weights = ctx.saved_tensors
    inputs = WeightedSumBackward(dy, results, rows, ids, weights, ctx.experts)
    # The kernel has no gradient of its own.
    found = sum_gradients(*inputs) if torch.is_grad_enabled() else SUM_BACKWARD.run(inputs)
    return dict(zip(("results", "weights"), found, strict=True))


def _fake_backward(inputs: WeightedSumBackward) -> tuple[Tensor, Tensor]:
    results, weights = inputs.results, inputs.weights
    return results.new_empty(results.shape), weights.new_empty(weights.shape)


def _prepare_backward(
    like: WeightedSumBackward,
) -> Callable[[WeightedSumBackward], tuple[Tensor, Tensor]]:
    launch = lazy_launch()

    def call(inputs: WeightedSumBackward) -> tuple[Tensor, Tensor]:
        found = _fake_backward(inputs)
        dy, results, rows, ids, weights = (x.contiguous() for x in inputs[:5])
        launch(MoeSumBackwardArgs(*found, dy, results, rows, ids, weights, inputs.experts))
        return found

    return call


GATHER_TOKENS = Op(
    "moe_gather",
    GatherTokens,
    lambda like: _gather,
    _gather,
    save=_save_gather,
    backward=_gather_backward,
)
WEIGHTED_SUM = Op(
    "moe_sum",
    WeightedSum,
    _prepare_sum,
    _fake_sum,
    simplify=_simplify_sum,
    save=_save_sum,
    backward=_sum_backward,
)
SUM_BACKWARD = Op("moe_sum_backward", WeightedSumBackward, _prepare_backward, _fake_backward)
