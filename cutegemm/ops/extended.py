"""Runs a product that has a low-rank term or groups of rows."""

from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from cutegemm.dispatch import binding, choice, record
from cutegemm.dispatch.gpu import gpu_of
from cutegemm.dispatch.kernel import Launch
from cutegemm.dispatch.problem import LowRank, Problem
from cutegemm.native.sides import is_k_major
from cutegemm.ops.arguments import check


@lru_cache(4096)
def launch_for(problem: Problem, device: torch.device, kernel: str | None = None) -> Launch:
    record.note(problem, kernel)
    if device.type == "meta" or not problem.m * problem.n:
        return lambda *tensors: None
    return binding.bind(choice.choose(problem, gpu_of(device), kernel), kernel is not None)


def low_rank_mm(
    a: Tensor, b: Tensor, s: Tensor, up: Tensor, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    """`a @ b + mask * (s @ up.T) + bias`, in one pass."""
    checked = check(a, b, bias=bias)
    problem = replace(checked.problem, low_rank=LowRank(s.shape[1], mask is not None))
    up = up.contiguous() if is_k_major(problem.b) else up.T.contiguous().T
    out = a.new_empty(checked.shape)
    launch_for(problem, a.device)(out, *checked.inputs, s, up, mask)
    return out
