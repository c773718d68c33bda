"""The stage that ends `moe`'s second product, where that has few rows."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from cutegemm.core.gemm import GemmProblem, PairWeights
from cutegemm.core.records import record
from cutegemm.formats.numeric import dtype_name


@record
class SumOfPairs(NamedTuple):
    """Adds up each token's rows, one for each of its experts, times their weights."""

    weights: Tensor  # [T, k], contiguous

    def check(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return len(self.weights), shape[-1]

    def reference(self, x: Tensor) -> Tensor:
        """A pair with no expert has a row of zeros, and its weight may be anything."""
        x = x.unflatten(0, self.weights.shape)
        return (x * self.weights[..., None]).where(x != 0, 0).sum(1)

    def describe(self, problem: GemmProblem) -> GemmProblem:
        weights = PairWeights(self.weights.shape[1], dtype_name(self.weights.dtype))
        return replace(problem, pair_weights=weights)

    @staticmethod
    def is_in(problem: GemmProblem) -> bool:
        return problem.pair_weights is not None

    @staticmethod
    def remove(problem: GemmProblem) -> GemmProblem:
        return replace(problem, pair_weights=None)
