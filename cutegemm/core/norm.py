"""The problem and the arguments of RMSNorm."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from cutegemm.core.kernel import Problem
from cutegemm.core.memory_bound import QuantizeProblem
from cutegemm.core.records import record
from cutegemm.formats.descriptors import RAW
from cutegemm.formats.numeric import dtype_name, is_aligned
from cutegemm.formats.operand import Operand

MAX_ROW_IN_REGISTERS = 16384


@record
class PostNorm(NamedTuple):
    """A norm at the end of a branch, as in Gemma. Its sum with the residual is the next norm's `x`.

    It shares that norm's launch, so its gain must have the same dtype.
    """

    branch: Tensor
    residual: Tensor
    gain: Tensor
    eps: float
    offset: float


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
    post_norm: bool = False  # a `PostNorm` writes `x` first
    rounding: str | None = None  # as in `QuantizeProblem`

    def bare(self) -> "RmsNormProblem":
        return replace(self, format=None, group=0, swizzled=False, post_norm=False, rounding=None)

    def quantizer(self) -> QuantizeProblem:
        layout = self.group, self.swizzled, False, self.aligned
        return QuantizeProblem(self.dtype, str(self.format), *layout, rounding=self.rounding)


class RmsNormArgs(NamedTuple):
    """Every tensor is contiguous, and none is empty."""

    result: Operand
    x: Tensor  # [..., K]
    gain: Tensor
    residual: Tensor | None  # in the dtype of `x`
    eps: float
    offset: float
    post_norm: PostNorm | None = None

    @property
    def out(self) -> Tensor:
        return self.result.data

    def post_norm_alone(self) -> "RmsNormArgs":
        assert self.post_norm is not None
        branch, residual, gain, eps, offset = self.post_norm
        return RmsNormArgs(Operand(RAW, self.x), branch, gain, residual, eps, offset)

    def problem(self) -> RmsNormProblem:
        result, x, gain, residual, _, _, post_norm = self
        values = x, gain, residual, *(post_norm or ())
        tensors = [each for each in values if isinstance(each, Tensor)]
        return RmsNormProblem(
            dtype_name(x.dtype),
            dtype_name(gain.dtype),
            residual is not None,
            result.format.name if result.is_quantized else None,
            result.format.group,
            result.swizzled,
            x.shape[-1] % 16 == 0 and all(is_aligned(each, 16) for each in tensors),
            x.shape[-1] > MAX_ROW_IN_REGISTERS,
            post_norm is not None,
            result.format.required_rounding,
        )
