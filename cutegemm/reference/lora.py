"""LoRA's thin products in float64."""

import torch
from torch import Tensor

from cutegemm.core.lora import (
    KEEP_ALL,
    Batch,
    LoraDownArgs,
    LoraDownBackwardArgs,
    LoraDownBackwardProblem,
    LoraDownProblem,
    LoraUpBackwardArgs,
    LoraUpBackwardProblem,
)


def down(problem: LoraDownProblem, args: LoraDownArgs) -> None:
    x, mask = args.x, args.mask
    if args.seed is not None:
        generator = torch.Generator().manual_seed(int(args.seed))
        draws = torch.randint(KEEP_ALL, (len(x), 32 * mask.shape[1]), generator=generator)
        for segment in args.batch.segments:
            bits = (draws[segment.start : segment.end] < segment.keep).unflatten(1, (-1, 32))
            mask[segment.start : segment.end] = (bits << torch.arange(32)).sum(2).int()
        x = x.where(unpack_bits(mask, x.shape[1]), 0)
    args.out.copy_(_own_columns(x.double() @ args.a.double().T, args.batch))


def up_backward(problem: LoraUpBackwardProblem, args: LoraUpBackwardArgs) -> None:
    dy = args.dy.double()
    db = _sum_own_rows(args.s, dy, args.batch).split(args.batch.ranks)
    args.db.copy_(torch.cat([each.T.flatten() for each in db]))
    args.out.copy_(_own_columns(dy @ args.b.double(), args.batch))


def down_backward(problem: LoraDownBackwardProblem, args: LoraDownBackwardArgs) -> None:
    x = args.x if args.mask is None else args.x.where(unpack_bits(args.mask, args.x.shape[1]), 0)
    args.out.copy_(_sum_own_rows(args.ds, x.double(), args.batch).flatten())


def unpack_bits(mask: Tensor, columns: int) -> Tensor:
    """Column `c` is bit `c % 32` of word `c // 32`."""
    bits = mask[:, :, None] >> torch.arange(32, device=mask.device)
    return (bits & 1).bool().flatten(1)[:, :columns]


def _sum_own_rows(thin: Tensor, wide: Tensor, batch: Batch) -> Tensor:
    """`thin.T @ wide`, in which no adapter meets another's rows."""
    result = wide.new_zeros(sum(batch.ranks), wide.shape[1])
    for start, end, offset, rank, _, _ in batch.segments:
        rows, ranks = slice(start, end), slice(offset, offset + rank)
        result[ranks] += thin[rows, ranks].double().T @ wide[rows]
    return result


def _own_columns(product: Tensor, batch: Batch) -> Tensor:
    result = torch.zeros_like(product)
    for start, end, offset, rank, _, factor in batch.segments:
        part = slice(start, end), slice(offset, offset + rank)
        result[part] = factor * product[part]
    return result
