"""The problems and arguments of the quantisers and the sequence ops. No tensor here is empty."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from cutegemm.core.kernel import Problem
from cutegemm.formats.descriptors import Format, with_e8m0_scales, with_group, written_as
from cutegemm.formats.numeric import dtype_name, is_aligned
from cutegemm.formats.operand import Operand

GATED_DELTA_CHUNK = 64
FUSED_GATES = "swiglu", "geglu"  # that the quantiser of FP8 training can apply


@dataclass(frozen=True)
class QuantizeProblem(Problem):
    op = "quantize"

    dtype: str
    format: str
    group: int = 0
    swizzled: bool = False
    calibrated: bool = False  # an `amax` is given
    aligned: bool = True  # every row starts on 16 bytes, and has a multiple of 16 values
    symmetric: bool = True
    rounding: str | None = None  # of E8M0 scales, if it is not the format's default
    out_dtype: str | None = None  # likewise
    has_scale: bool = False  # the result's scale is given, and is only read

    @property
    def descriptor(self) -> Format:
        format = with_group(self.format, self.group)
        format = with_e8m0_scales(format) if self.rounding else format
        return written_as(format, getattr(torch, self.out_dtype)) if self.out_dtype else format


class QuantizeArgs(NamedTuple):
    result: Operand  # contiguous, in a format of 8 bits or fewer. Its rows may be flattened
    x: Tensor  # it can be viewed as a matrix that is contiguous along K
    amax: Tensor | None = None  # stands in for the largest magnitude of `x`
    rounding: str | None = None
    has_scale: bool = False

    @property
    def format(self) -> Format:
        return written_as(self.result.format, self.result.data.dtype)

    @property
    def out(self) -> Tensor:
        return self.result.data

    @property
    def pitch(self) -> int:
        """The stride between the rows of `x`."""
        matrix = self.x.view(-1, self.x.shape[-1])
        return matrix.stride(0) if matrix.shape[0] > 1 else matrix.shape[1]

    def problem(self) -> QuantizeProblem:
        format, x = self.result.format, self.x
        return QuantizeProblem(
            dtype_name(x.dtype),
            format.name,
            format.group,
            self.result.swizzled,
            self.amax is not None,
            is_aligned(x, 16) and self.pitch * x.itemsize % 16 == x.shape[-1] % 16 == 0,
            self.result.zero_point is None,
            self.rounding or format.required_rounding,
            None if self.format is format else dtype_name(self.out.dtype),
            self.has_scale,
        )


@dataclass(frozen=True)
class QuantizeBothWaysProblem(Problem):
    op = "quantize_both_ways"

    dtype: str
    format: str
    transposed_format: str
    aligned: bool = True  # as in `QuantizeProblem`, and the rows are contiguous
    gate: str | None = None
    backward: bool = False  # it quantises the gate's gradient

    def bare(self) -> "QuantizeBothWaysProblem":
        return replace(self, gate=None, backward=False)


class QuantizeBothWaysArgs(NamedTuple):
    """Quantises a matrix and its transpose, to "fp8_group", "fp8_block" or both to "mxfp8"."""

    result: Operand  # contiguous
    transposed: Operand  # contiguous, with its rows padded by zeros to a multiple of 16 values
    x: Tensor
    valid_rows: Tensor | None = None  # one INT32. Later rows are read as zeros
    # With a gate, `x` has its two halves, each of a multiple of 128 columns. What is quantised is
    # then the gate's result; or, given that result's contiguous gradient `dy`, the gradient of `x`.
    gate: str | None = None
    dy: Tensor | None = None

    @property
    def out(self) -> Tensor:
        return self.result.data

    def problem(self) -> QuantizeBothWaysProblem:
        x, formats = self.x, (self.result.format.name, self.transposed.format.name)
        has_vectors = x.stride(1) == 1 and x.stride(0) * x.itemsize % 16 == x.shape[1] % 16 == 0
        aligned, backward = has_vectors and is_aligned(x, 16), self.dy is not None
        return QuantizeBothWaysProblem(dtype_name(x.dtype), *formats, aligned, self.gate, backward)


@dataclass(frozen=True)
class CopyProblem(Problem):
    op = "copy"

    dtype: str
    as_fnuz: bool = False


class CopyArgs(NamedTuple):
    """Copies matrices of any strides into aligned ones, and fills the rest of each row with 0."""

    out: Tensor  # [B, rows, pitch], contiguous
    x: Tensor  # [B, rows, columns], in a dtype that every kernel knows
    as_fnuz: bool = False  # the bytes are E4M3, and become the fnuz bytes for half their values

    def problem(self) -> CopyProblem:
        return CopyProblem(dtype_name(self.x.dtype), self.as_fnuz)


@dataclass(frozen=True)
class DequantizeProblem(Problem):
    op = "dequantize"

    dtype: str  # of the result
    format: str
    group: int = 0
    swizzled: bool = False


class DequantizeArgs(NamedTuple):
    out: Tensor  # [rows, K], contiguous
    x: Operand

    def problem(self) -> DequantizeProblem:
        format = self.x.format
        return DequantizeProblem(
            dtype_name(self.out.dtype), format.name, format.group, self.x.swizzled
        )


@dataclass(frozen=True)
class Conv1dProblem(Problem):
    op = "causal_conv1d"

    dtype: str
    width: int
    activation: str | None = None


class Conv1dArgs(NamedTuple):
    out: Tensor
    x: Tensor  # [B, D, S]
    weight: Tensor  # [D, W], contiguous
    bias: Tensor | None  # contiguous
    activation: str | None

    def problem(self) -> Conv1dProblem:
        return Conv1dProblem(dtype_name(self.x.dtype), self.weight.shape[1], self.activation)


class Conv1dBackwardProblem(Conv1dProblem):
    op = "causal_conv1d_backward"


class Conv1dBackwardArgs(NamedTuple):
    out: Tensor  # the gradient of `x`
    d_parameters: Tensor  # FP32 [D, W + 1]: the gradient of each channel's weights, then its bias
    dy: Tensor
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    activation: str | None

    def problem(self) -> Conv1dBackwardProblem:
        return Conv1dBackwardProblem(
            dtype_name(self.x.dtype), self.weight.shape[1], self.activation
        )


@dataclass(frozen=True)
class GatedDeltaProblem(Problem):
    op = "gated_delta_chunk_output"

    dtype: str


class GatedDeltaArgs(NamedTuple):
    out: Tensor  # contiguous
    q: Tensor
    k: Tensor
    v: Tensor
    h: Tensor
    g: Tensor
    scale: float

    def problem(self) -> GatedDeltaProblem:
        return GatedDeltaProblem(dtype_name(self.q.dtype))
