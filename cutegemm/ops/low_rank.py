"""Runs a product that has a low-rank term."""

from dataclasses import replace
from functools import lru_cache

from torch import Tensor

from cutegemm.core.gemm import LowRank
from cutegemm.native.sides import is_k_major
from cutegemm.ops.arguments import check
from cutegemm.ops.launch import launch_for

_cached_launch = lru_cache(4096)(launch_for)


def low_rank_mm(
    a: Tensor, b: Tensor, s: Tensor, up: Tensor, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    """`a @ b + mask * (s @ up.T) + bias`, in one pass."""
    checked = check(a, b, bias=bias)
    problem = replace(checked.problem, low_rank=LowRank(s.shape[1], mask is not None))
    up = up.contiguous() if is_k_major(problem.b) else up.T.contiguous().T
    out = a.new_empty(checked.shape)
    _cached_launch(problem, a.device)(out, *checked.inputs, s, up, mask)
    return out
