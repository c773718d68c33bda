"""The problem and the arguments of a matrix product.

Both operands are seen as `[rows, K]`: `a` has M rows and `b` has N. Records of calls store these
dataclasses, so their fields keep their names.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from cutegemm.core.kernel import Problem
from cutegemm.formats.descriptors import FORMATS, Format, with_group
from cutegemm.formats.layouts import swizzled_size, unswizzle
from cutegemm.formats.numeric import (
    as_bytes,
    ceil_div,
    dtype_name,
    is_aligned,
    itemsize,
    next_power_of_two,
    with_dtype,
)
from cutegemm.formats.operand import Operand

PYTHON_FLOAT = "python"  # the dtype of a scale that is passed by value
GATES = "swiglu", "geglu", "swiglu_oai"  # the activations that multiply two halves of the columns
OAI_LIMIT, OAI_ALPHA = 7.0, 1.702  # gpt-oss clamps both halves, and steepens the gate's sigmoid
MAX_INPUT_ROWS = 8  # of an `a` that a GEMM may quantise itself
MAX_INT32_K = 2**31 // 128**2  # from here on, INT32 cannot hold every sum of INT8 products
FP8_PROMOTION = 128  # the values of K that Ada's and Hopper's FP8 accumulators are trusted with


@dataclass(frozen=True)
class Scale:
    """One scale covers `rows` rows by `group` values of K, where 0 means all of them."""

    dtype: str
    rows: int
    group: int
    strides: tuple[int, int] = (0, 0)  # a swizzled scale is 1-D, and has only the second
    swizzled: bool = False
    aligned: bool = True  # it starts on a multiple of 4 bytes, or of 16 if it is swizzled


@dataclass(frozen=True)
class OperandType:
    format: str
    dtype: str
    strides: tuple[int, int]  # in torch's elements, each of which may hold several values
    aligned: bool = True  # it starts on a 16-byte boundary
    scale: Scale | None = None
    global_scale: bool = False
    zero_point: bool = False  # it has the strides of the scale
    fnuz_safe: bool = False  # as in `Format`
    global_stride: int | None = None  # between the global scales of two rows, if each has its own

    @staticmethod
    def of(x: Operand) -> "OperandType":
        """Describes a 2-D operand."""
        format, scale = x.format, None
        if isinstance(x.scale, Tensor):
            *_, down, across = 0, 0, *x.scale.stride()
            dtype, aligned = dtype_name(x.scale.dtype), is_aligned(x.scale, 16 if x.swizzled else 4)
            scale = Scale(dtype, format.rows, format.group, (down, across), x.swizzled, aligned)
            if x.zero_point is not None and not format.group:
                # Kernels read zero points by the group, so a row's one is repeated along K.
                scale = replace(scale, group=FORMATS[format.name].group, strides=(down, 0))
        elif x.scale is not None:
            scale = Scale(PYTHON_FLOAT, 0, 0)
        return OperandType(
            format.name,
            dtype_name(x.data.dtype),
            matrix_strides(x.data.shape, x.data.stride()),
            is_aligned(x.data, 16),
            scale,
            x.global_scale is not None,
            x.zero_point is not None,
            format.fnuz_safe,
            cast(Tensor, x.global_scale).stride(0) if x.has_global_rows else None,
        )

    @property
    def dtypes(self) -> tuple[torch.dtype, torch.dtype | None]:
        """Those of the data and of a scale that is a tensor. A layer stores both as integers."""
        has_tensor = self.scale is not None and self.scale.dtype != PYTHON_FLOAT
        scale = getattr(torch, cast(Scale, self.scale).dtype) if has_tensor else None
        return getattr(torch, self.dtype), scale

    @property
    def descriptor(self) -> Format:
        return with_group(self.format, self.group)

    def view(self, x: Operand, shape: tuple[int, int], stack: "Stack", matrices: range) -> Operand:
        """Some matrices of `x`, with linear scales. Like a kernel, it uses only their address."""
        format, (dtype, scale_dtype) = self.descriptor, self.dtypes

        def strided(
            part: Tensor, sizes: Sequence[int], strides: Sequence[int], step: int
        ) -> Tensor:
            start = part.storage_offset() + matrices.start * step
            return part.as_strided((len(matrices), *sizes), (step, *strides), start)

        packed = shape[0], shape[1] // format.packing
        data = strided(x.data.view(dtype), packed, self.strides, stack.stride)
        scale, zero_point = with_dtype(x.scale, scale_dtype), with_dtype(x.zero_point, torch.uint8)
        if self.scale and isinstance(scale, Tensor):
            sizes, strides = format.scale_shape(shape), self.scale.strides
            if self.scale.swizzled:
                flat = strided(scale, [swizzled_size(*sizes)], strides[1:], stack.scale_stride)
                linear = [as_bytes(unswizzle(each, *sizes)) for each in flat]
                scale = torch.stack(linear).view(scale.dtype)
            else:
                scale = strided(scale, sizes or (1, 1), strides, stack.scale_stride)
            if zero_point is not None:
                zero_point = strided(zero_point, sizes, strides, stack.scale_stride)
        global_scale = with_dtype(x.global_scale, torch.float32)
        if self.global_stride is not None and global_scale is not None:
            layout = (shape[0], 1), (self.global_stride, 0)
            global_scale = strided(global_scale, *layout, stack.global_stride)
        return Operand(format, data, scale, global_scale, zero_point=zero_point)

    @property
    def bits(self) -> int:
        """The bits in one value."""
        return 8 * itemsize(self.dtype) // FORMATS[self.format].packing

    @property
    def group(self) -> int:
        """How many values of K share a scale, or 0 if no scale changes along K."""
        return self.scale.group if self.scale else 0

    @property
    def has_e8m0_scales(self) -> bool:
        return self.scale is not None and self.scale.dtype == "float8_e8m0fnu"

    @property
    def is_k_major(self) -> bool:
        return self.strides[1] == 1

    @property
    def pitch(self) -> int:
        return self.strides[0 if self.is_k_major else 1]

    @property
    def has_aligned_scale_words(self) -> bool:
        """Whether its block scales can be copied 32 bits at a time, as they are in memory."""
        scale = cast(Scale, self.scale)
        if self.descriptor.microscaled:
            return scale.aligned and scale.strides[1] == 1 and scale.strides[0] % 4 == 0
        return itemsize(scale.dtype) == 4


@dataclass(frozen=True)
class LowRank:
    """LoRA's term `s @ up.T` is added to the product. If it is masked, only where a bit is set."""

    rank: int  # a multiple of 8
    masked: bool = False


@dataclass(frozen=True)
class Experts:
    """Each group of rows has its own `b`, scale and bias, which are these strides apart."""

    count: int
    strides: tuple[int, int, int]
    # In `moe`, each of the M rows is a pair of a token and an expert, and `a` has only the tokens.
    top_k: int = 0
    # A few such pairs are not sorted. Each is then a group, and has its expert's id in this dtype.
    id_dtype: str | None = None
    global_stride: int = 0  # as in `Stack`
    # Each group has room for an equal share of the M rows, and a count of those that are valid.
    masked: bool = False

    def groups(self, m: int) -> int:
        """The most groups that can have rows."""
        return m if self.id_dtype else min(self.count, m)


@dataclass(frozen=True)
class PairWeights:
    """The rows are pairs that were not sorted. Each token's `top_k` are weighted, and added up."""

    top_k: int
    dtype: str


@dataclass(frozen=True)
class Stack:
    """An operand's matrices. Product `i` of a batch takes matrix `i // repeats % count`."""

    count: int = 1
    repeats: int = 1
    stride: int = 0
    scale_stride: int = 0
    global_stride: int = 0  # where each row has a global scale


ONE_MATRIX = Stack()


@dataclass(frozen=True)
class Batches:
    """This many products of M rows each. Their results lie one below another in the output."""

    count: int
    a: Stack
    b: Stack


@dataclass(frozen=True)
class GemmProblem(Problem):
    op = "gemm"

    m: int
    n: int
    k: int
    a: OperandType
    b: OperandType
    out_dtype: str
    out_strides: tuple[int, int]
    out_aligned: bool = True
    bias_dtype: str | None = None
    bias_stride: int = 1
    activation: str | None = None
    accumulate: str = "fp32"
    batch_invariant: bool = False
    low_rank: LowRank | None = None
    experts: Experts | None = None
    batches: Batches | None = None
    residual: OperandType | None = None  # it is contiguous along N
    out_format: str | None = None  # the result is quantised, and `out_dtype` is that of its data
    # `a` arrives as these floats, to be quantised.
    unquantized_a: OperandType | None = None
    tf32: bool = False  # FP32 operands may be rounded to TF32
    interleaved: bool = False  # a gate's columns alternate with those of "up"
    finds_amax: bool = False  # quantising `a` needs its largest magnitude, and none was calibrated
    # The names of the output stages from the first one that no kernel has. They run separately.
    chained: tuple[str, ...] = ()
    # The products of the batch share their data, and each takes one group of K.
    ragged_k: bool = False
    pair_weights: PairWeights | None = None

    @property
    def gated(self) -> bool:
        return self.activation in GATES

    @property
    def top_k(self) -> int:
        """How many rows of the product share a row of `a`, or 0 if `a` is not gathered."""
        return self.experts.top_k if self.experts else 0

    @property
    def batch_count(self) -> int:
        return self.batches.count if self.batches else 1

    @property
    def out_shape(self) -> tuple[int, int]:
        rows = self.m // self.pair_weights.top_k if self.pair_weights else self.m
        return self.batch_count * rows, self.n // 2 if self.gated else self.n

    @property
    def stacks(self) -> tuple[Stack, Stack]:
        """Those of `a` and of `b`."""
        if experts := self.experts:
            return ONE_MATRIX, Stack(experts.count, 1, *experts.strides[:2], experts.global_stride)
        return (self.batches.a, self.batches.b) if self.batches else (ONE_MATRIX, ONE_MATRIX)

    @property
    def extension(self) -> str | None:
        """What it has beyond a plain product."""
        if self.ragged_k:
            return "ragged_k"
        return "low_rank" if self.low_rank else "grouped" if self.experts else None

    @property
    def has_aligned_input(self) -> bool:
        """Whether the rows of `unquantized_a` start on 16 bytes, and K is a multiple of 16."""
        x = cast(OperandType, self.unquantized_a)
        return x.aligned and x.strides[0] * itemsize(x.dtype) % 16 == self.k % 16 == 0

    @property
    def has_fp16_acc(self) -> bool:
        return self.accumulate == "fp16" and self.a.dtype == self.b.dtype == "float16"

    @property
    def has_fp8_a(self) -> bool:
        """Whether `a` is FP8 that only an FP8 MMA takes. MXFP8 can be dequantised instead."""
        return "float8" in self.a.dtype and not self.a.descriptor.microscaled

    @property
    def has_block_scaled_mma(self) -> bool:
        """Whether one kind of block-scaled MMA takes both operands, on a GPU that has it."""
        a, b = self.a.descriptor, self.b.descriptor
        return a.mma_kind is not None and a.family == b.family and self.a.bits >= self.b.bits

    @property
    def has_e8m0_scales(self) -> bool:
        """Whether both are FP8 in groups or blocks, with scales that such an MMA can apply too."""
        return self.has_fp8_a and all(
            x.bits == 8 and x.group > 0 and x.has_e8m0_scales for x in (self.a, self.b)
        )

    @property
    def can_round_weight(self) -> bool:
        """Whether a kernel may multiply the scales into the weight, and round the product.

        A 16-bit result is rounded as much itself. Beside FP8 the sums are then never promoted,
        which the caller has to allow. Under `batch_invariant`, M must not decide.
        """
        a, b = self.a, self.b
        if self.has_fp8_a:
            is_allowed = self.accumulate == "fast" and not a.group
        else:
            is_allowed = a.bits == 16 and not a.global_scale and itemsize(self.out_dtype) == 2
        # An 8-bit code times its scale needs the range of BF16.
        suits_bf16 = a.dtype == "bfloat16" and b.bits == 8 and not b.descriptor.microscaled
        is_possible = (b.descriptor.takes_fp8 or suits_bf16) and b.group > 0
        return is_allowed and is_possible and not self.batch_invariant

    @property
    def moved_bits(self) -> int:
        """Both operands read once, and the output written once."""
        a, b = (self.batches.a.count, self.batches.b.count) if self.batches else (1, 1)
        b = self.experts.count if self.experts else b
        inputs = self.k * (a * self.m * self.a.bits + b * self.n * self.b.bits)
        return inputs + 8 * prod(self.out_shape) * itemsize(self.out_dtype)

    def with_fp32_out(self) -> "GemmProblem":
        """The same product, into a new FP32 matrix."""
        strides = matrix_strides(self.out_shape, (self.out_shape[1], 1))
        return replace(
            self, out_dtype="float32", out_strides=strides, out_aligned=True, out_format=None
        )

    def with_quantized_a(self) -> "GemmProblem":
        """The product that is left once a separate step has quantised `a`."""
        return replace(self, unquantized_a=None, finds_amax=False) if self.unquantized_a else self

    def without_m(self) -> "GemmProblem":
        """What all the calls of one layer share. The strides of `a` can depend on M."""
        a, scale = self.a, self.a.scale and replace(self.a.scale, strides=(0, 0))
        a = OperandType(a.format, a.dtype, (0, int(a.is_k_major)), a.aligned, scale, a.global_scale)
        return replace(self, m=0, a=a, unquantized_a=None, finds_amax=False)

    @property
    def may_overflow_int32(self) -> bool:
        """Whether a sum of INT8 products could wrap."""
        return self.a.dtype == "int8" and self.k >= MAX_INT32_K

    def promote_k(self, fp8_acc_is_lossy: bool = True) -> int:
        """The values of K between additions into FP32 registers, or 0 if there are none."""
        a, b = self.a, self.b
        if a.descriptor.microscaled or a.dtype in b.descriptor.scales_exactly_in:
            return 0  # the MMA applies the scale, or it is multiplied into the weight exactly
        if b.descriptor.microscaled and self.has_fp8_a:
            return FP8_PROMOTION  # the weight takes its scales relative to the largest of these
        if groups := [operand.group for operand in (a, b) if operand.group]:
            return min(groups)
        is_lossy = fp8_acc_is_lossy and "float8" in a.dtype and self.accumulate != "fast"
        return FP8_PROMOTION if is_lossy else 0

    def __str__(self) -> str:
        formats = f"{self.a.format} x {self.b.format} -> {self.out_format or self.out_dtype}"
        batches = f"{self.batch_count} of " * bool(self.batches)
        return f"{batches}M={self.m} N={self.n} K={self.k}, {formats}"


class Stage(Protocol):
    """What follows a product's main loop. `stages/` has them, each as a named tuple."""

    def __iter__(self) -> Iterator[object]:
        """Its fields."""

    def check(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Raises unless it suits a product of this shape, and returns the shape that it gives."""

    def reference(self, x: Tensor) -> Tensor:
        """Its meaning in PyTorch, which also serves for gradients and where no kernel fuses it."""


class ScaleRange(NamedTuple):
    """A kernel is exact while no group of `b` has a scale this far below its neighbours'."""

    exponents: int  # the ratio of the scales, as a power of two
    window: int  # the values of K that are neighbours, or 0 for the whole row


class LowRankInputs(NamedTuple):
    s: Tensor  # [M, rank], contiguous
    up: Tensor  # [N, rank], dense in the orientation of `b`
    mask: Tensor | None  # [M, ceil(N / 32)] words


class GemmArgs(NamedTuple):
    """A kernel uses only the address of `a`, `b` and their scales. The problem describes them."""

    out: Tensor  # in the problem's `out_shape`
    a: Operand
    b: Operand
    after: tuple[Stage, ...] = ()  # the output stages, in order
    out_scale: Tensor | None = None  # receives the scales of a quantised result
    low_rank: LowRankInputs | None = None
    # Where each group ends, along M or K; or else each row's expert, or each group's count of rows.
    offsets: Tensor | None = None
    tokens: Tensor | None = None  # where sorted rows are gathered, each one's row of `a`
    # In bytes, from a gate's data, scales, zero points and bias to those of a separate "up".
    up_offsets: tuple[int, ...] = ()


def allows_tf32() -> bool:
    """This follows `torch.set_float32_matmul_precision` too."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def range_of(m: int) -> range:
    """The values of M that share a config with this one.

    Tiles are multiples of 16 rows, so steps of 16 lose nothing. Larger steps are at most 1/32 of M.
    """
    step = 1 if m <= 16 else 16 if m <= 1024 else next_power_of_two(m) // 64
    end = step * ceil_div(m, step)
    return range(end - step + 1, end + 1)


def range_end(m: int) -> int:
    return range_of(m)[-1]


def is_weight_only(a: OperandType, b: OperandType) -> bool:
    """Whether `b` must be dequantised for the MMA, to the 16 or 8 bits of `a`."""
    return FORMATS[a.format].family != FORMATS[b.format].family


def float_type(x: Tensor) -> OperandType:
    """Describes an unquantised matrix."""
    format = next(format for format in FORMATS.values() if x.dtype in format.dtypes)
    return OperandType.of(Operand(format, x))


def matrix_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """A dimension of size 1 may have any stride, so it is given the one that suits the kernels."""
    (rows, columns), (down, across) = shape, strides
    if columns == 1:
        across = 16 * ceil_div(rows, 16) if down == 1 and rows > 1 else 1
    if rows == 1:
        down = 16 * ceil_div(columns, 16) if across == 1 else 1
    return down, across
