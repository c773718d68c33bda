"""The stages that add a tensor. Their gradients need nothing from the forward pass."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from cutegemm.core.checks import check_is_float
from cutegemm.core.gemm import GemmProblem, float_type
from cutegemm.core.records import record
from cutegemm.core.views import as_matrix
from cutegemm.formats.numeric import dtype_name


@record
class Bias(NamedTuple):
    bias: Tensor  # [N], or [E, N] in a grouped product

    def check(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        n = shape[-1]
        if check_is_float("bias", self.bias).shape not in ((n,), (1, n)):
            raise ValueError(
                f"bias has shape {list(self.bias.shape)}, but must be [{n}]: one for each column."
            )
        return shape

    def reference(self, x: Tensor) -> Tensor:
        return x + self.bias

    def describe(self, problem: GemmProblem) -> GemmProblem:
        dtype, stride = dtype_name(self.bias.dtype), self.bias.stride(-1)
        return replace(problem, bias_dtype=dtype, bias_stride=stride)

    @staticmethod
    def is_in(problem: GemmProblem) -> bool:
        return problem.bias_dtype is not None

    @staticmethod
    def remove(problem: GemmProblem) -> GemmProblem:
        return replace(problem, bias_dtype=None, bias_stride=1)

    @staticmethod
    def gradient(dy: Tensor, shape: torch.Size) -> Tensor:
        return dy.flatten(0, -2).sum(0, dtype=torch.float32).view(shape)


@record
class Residual(NamedTuple):
    residual: Tensor  # in the shape of the result

    def check(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if check_is_float("residual", self.residual).shape != shape:
            raise ValueError(
                f"residual has shape {list(self.residual.shape)}, but must have the result's, "
                f"{list(shape)}. For one value for each column, use bias."
            )
        return shape

    def reference(self, x: Tensor) -> Tensor:
        return x + (self.residual if x.dim() > 2 else self.residual.flatten(0, -2))

    def as_matrix(self) -> Tensor | None:
        """The view that a kernel reads, or None if the residual must be copied first."""
        return as_matrix(self.residual, prod(self.residual.shape[:-1]), align=True)

    def describe(self, problem: GemmProblem) -> GemmProblem:
        if (rows := self.as_matrix()) is None:
            rows = self.residual.new_empty(self.residual.shape, device="meta").flatten(0, -2)
        return replace(problem, residual=float_type(rows))

    @staticmethod
    def is_in(problem: GemmProblem) -> bool:
        return problem.residual is not None

    @staticmethod
    def remove(problem: GemmProblem) -> GemmProblem:
        return replace(problem, residual=None)

    @staticmethod
    def gradient(dy: Tensor, shape: torch.Size) -> Tensor:
        return dy


Addend = Bias | Residual
