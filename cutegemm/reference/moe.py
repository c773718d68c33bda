"""What the steps around `moe`'s two products compute."""

from typing import NamedTuple

import torch
from torch import Tensor

from cutegemm.core.moe import (
    MoeSortArgs,
    MoeSortProblem,
    MoeSumArgs,
    MoeSumBackwardArgs,
    MoeSumBackwardProblem,
    MoeSumProblem,
)


class Routing(NamedTuple):
    offsets: Tensor  # the row that each expert's pairs end before
    order: Tensor  # each row's pair
    rows: Tensor  # each pair's row

    @staticmethod
    def of(ids: Tensor, experts: int) -> "Routing":
        keys, order = ids.where(_has_expert(ids, experts), experts).flatten().sort(stable=True)
        each = torch.arange(experts, dtype=keys.dtype, device=keys.device)
        rows = torch.arange(len(order), device=order.device)
        offsets = torch.searchsorted(keys, each, right=True, out_int32=True)
        return Routing(offsets, order, torch.empty_like(rows).scatter_(0, order, rows))


def weighted_sum(
    results: Tensor, rows: Tensor | None, ids: Tensor, weights: Tensor, experts: int
) -> Tensor:
    """The rows of pairs that have no expert hold zeros."""
    by_pair = results if rows is None else results.index_select(0, rows)
    weights = weights.float().where(_has_expert(ids, experts), 0)
    return (by_pair.view(*ids.shape, results.shape[1]) * weights[..., None]).sum(1)


def sum_gradients(
    dy: Tensor, results: Tensor, rows: Tensor, ids: Tensor, weights: Tensor, experts: int
) -> tuple[Tensor, Tensor]:
    """Those of `results` and of `weights`, in operations that autograd can differentiate."""
    dy = dy.float()[:, None].where(_has_expert(ids, experts)[..., None], 0)
    by_pair = dy * weights.float().where(_has_expert(ids, experts), 0)[..., None]
    d_results = torch.zeros_like(results).index_put(
        (rows,), by_pair.flatten(0, 1).to(results.dtype)
    )
    return d_results, (dy * results[rows].view_as(dy)).sum(2).to(weights.dtype)


def sort(problem: MoeSortProblem, args: MoeSortArgs) -> None:
    offsets, order, rows = Routing.of(args.ids, len(args.out))
    args.out[:], args.tokens[:], args.rows[:] = offsets, order // args.ids.shape[1], rows


def add_up(problem: MoeSumProblem, args: MoeSumArgs) -> None:
    args.out.copy_(weighted_sum(*args[1:]))


def add_up_backward(problem: MoeSumBackwardProblem, args: MoeSumBackwardArgs) -> None:
    args.out[:], args.d_weights[:] = sum_gradients(*args[2:])


def _has_expert(ids: Tensor, experts: int) -> Tensor:
    return (ids >= 0) & (ids < experts)
