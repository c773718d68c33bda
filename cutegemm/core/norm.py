"""The problem and the arguments of RMSNorm."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from cutegemm.core.kernel import Problem
from cutegemm.core.memory_bound import QuantizeProblem
from cutegemm.formats.numeric import dtype_name, is_aligned
from cutegemm.formats.operand import Operand

MAX_ROW_IN_REGISTERS = 16384


@dataclass(frozen=True)
class RmsNormProblem(Problem):
    op = "rms_norm"

    dtype: str
    gain_dtype: str
    residual: bool = False
    format: str | None = None  # that the result is quantised to, once it is rounded to `dtype`
    group: int = 0
    swizzled: bool = False
    aligned: bool = True  # every row starts on 16 bytes, and has a multiple of 16 values
    is_long: bool = False  # a row has more than `MAX_ROW_IN_REGISTERS` values

    def bare(self) -> "RmsNormProblem":
        return replace(self, format=None, group=0, swizzled=False)

    def quantizer(self) -> QuantizeProblem:
        return QuantizeProblem(
            self.dtype, str(self.format), self.group, self.swizzled, aligned=self.aligned
        )


class RmsNormArgs(NamedTuple):
    """Every tensor is contiguous, and none is empty."""

    result: Operand
    x: Tensor  # [..., K]
    gain: Tensor
    residual: Tensor | None  # in the dtype of `x`
    eps: float
    offset: float

    @property
    def out(self) -> Tensor:
        return self.result.data

    def problem(self) -> RmsNormProblem:
        result, x, gain, residual, _, _ = self
        tensors = [each for each in (x, gain, residual) if each is not None]
        return RmsNormProblem(
            dtype_name(x.dtype),
            dtype_name(gain.dtype),
            residual is not None,
            result.format.name if result.is_quantized else None,
            result.format.group,
            result.swizzled,
            x.shape[-1] % 16 == 0 and all(is_aligned(each, 16) for each in tensors),
            x.shape[-1] > MAX_ROW_IN_REGISTERS,
        )
