"""Keeps a 4-bit weight away from kernels that would lose its smallest scales.

Beside FP8 or FP16, a fast kernel takes each scale relative to the largest near it, and a group far
below that would count as zeros. So a weight's scales are read once, at its first such call, and
again after they change. The Triton kernel is exact for any scales, and serves the others.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from cutegemm.common.host.launch import FfiLaunch, Stages
from cutegemm.core.gemm import GemmArgs, GemmProblem, ScaleRange
from cutegemm.core.kernel import Launch
from cutegemm.core.torch_private import version_of
from cutegemm.formats.operand import Operand

VERDICTS = "_cutegemm_scale_ranges"  # an attribute of a scale's storage, which all its views share
SLAB = 2**24  # the values that are decoded at once


class RangeChecked(FfiLaunch):
    """The launch `fast` for the weights that it is exact on, and otherwise `bind_exact`'s."""

    def __init__(
        self,
        fast: Launch[GemmArgs],
        bind_exact: Callable[[GemmProblem], Launch[GemmArgs]],
        problem: GemmProblem,
        limit: ScaleRange,
    ) -> None:
        self.fast, self.problem, self.limit = fast, problem, limit
        self.rows = fast.rows if isinstance(fast, FfiLaunch) else range(0)
        self.exact = cache(lambda m: bind_exact(replace(problem, m=m)))

    def launch(
        self, out: Tensor, a: Operand, b: Operand, after: Stages, args: GemmArgs | None = None
    ) -> None:
        args = args or GemmArgs(out, a, b, after)
        if args.up_offsets or self._fits(b, self.problem.n):  # `takes_half` has checked halves
            self.fast(args)
        else:
            self.exact(out.shape[0] // self.problem.batch_count)(args)

    def takes_half(self, weight: Operand) -> bool:
        return isinstance(self.fast, FfiLaunch) and self._fits(weight, self.problem.n // 2)

    def _fits(self, weight: Operand, rows: int) -> bool:
        data, scale, problem = weight.data, cast(Tensor, weight.scale), self.problem
        verdicts = vars(scale.untyped_storage()).setdefault(VERDICTS, {})
        place = scale.data_ptr(), rows, problem.k, scale.shape, self.limit
        state = data.data_ptr(), version_of(data), version_of(scale)
        known, fits = verdicts.get(place, (None, False))
        if known == state:
            return fits
        if data.is_cuda and torch.cuda.is_current_stream_capturing():
            return False  # a graph cannot wait for the answer
        stack = problem.stacks[1]
        matrices = problem.b.view(weight, (rows, problem.k), stack, range(stack.count))
        verdicts[place] = state, (fits := is_in_range(matrices, self.limit))
        return fits


@torch.no_grad()
def is_in_range(weight: Operand, limit: ScaleRange) -> bool:
    """Whether every group that is not all zeros has a scale within the limit. It synchronises."""
    format, k = weight.format, weight.shape[-1]
    exponents = (weight.linear_scale().float().view(torch.int32) >> 23) & 0xFF
    count = exponents.shape[-1]
    window = limit.window // format.group if limit.window else count
    windows = pad(exponents, (0, -count % window)).unflatten(-1, (-1, window))
    is_low = (windows.amax(-1, keepdim=True) - windows > limit.exponents).flatten(-2)[..., :count]
    for places in is_low.any(-1).nonzero().split(max(SLAB // k, 1)):
        index = tuple(places.T)
        codes = weight.data.view(torch.uint8)[index].view(weight.data.dtype)
        zero_point = None if weight.zero_point is None else weight.zero_point[index]
        values = format.decode(codes, torch.float16, zero_point)
        if (format.broadcast(is_low[index], values.shape) & (values != 0)).any():
            return False
    return True
