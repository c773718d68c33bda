"""The problems and arguments of the steps around `moe`'s two products. No tensor here is empty.

A pair is a token and one of its k experts. Pairs are numbered as in the flattened `expert_ids`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from cutegemm.core.kernel import Problem
from cutegemm.formats.numeric import dtype_name


@dataclass(frozen=True)
class MoeSortProblem(Problem):
    op = "moe_sort"

    dtype: str  # of the ids


class MoeSortArgs(NamedTuple):
    """Sorts the pairs by expert, with those that have none last. Ties keep one fixed order."""

    out: Tensor  # [E]: the row that each expert's pairs end before
    tokens: Tensor  # [T * k]: each row's token
    rows: Tensor  # [T * k]: each pair's row
    ids: Tensor  # [T, k], contiguous

    def problem(self) -> MoeSortProblem:
        return MoeSortProblem(dtype_name(self.ids.dtype))


@dataclass(frozen=True)
class MoeSumProblem(Problem):
    op = "moe_sum"

    dtype: str


class MoeSumArgs(NamedTuple):
    """Adds up each token's weighted results in FP32, in order. All the tensors are contiguous."""

    out: Tensor  # [T, H]
    results: Tensor  # [T * k, H]
    rows: Tensor | None  # each pair's row there, if they were sorted
    ids: Tensor
    weights: Tensor
    experts: int

    def problem(self) -> MoeSumProblem:
        return MoeSumProblem(dtype_name(self.out.dtype))


@dataclass(frozen=True)
class MoeSumBackwardProblem(Problem):
    op = "moe_sum_backward"

    dtype: str


class MoeSumBackwardArgs(NamedTuple):
    """The gradients of that sum. A pair with no expert gets zeros."""

    out: Tensor  # that of `results`
    d_weights: Tensor
    dy: Tensor
    results: Tensor
    rows: Tensor
    ids: Tensor
    weights: Tensor
    experts: int

    def problem(self) -> MoeSumBackwardProblem:
        return MoeSumBackwardProblem(dtype_name(self.out.dtype))
