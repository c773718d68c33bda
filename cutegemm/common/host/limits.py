"""The sizes, strides and addresses that CuTe kernels take, and how others are brought to them.

An operand must be one that TMA can address. The output need only be contiguous along N.
"""

from dataclasses import replace

from cutegemm.core.gemm import MAX_INPUT_ROWS, GemmProblem
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.numeric import ceil_div, itemsize

MAX_SIZE = 2**31 - 1024  # coordinates are 32-bit, and tiles reach past the edge
# In a smaller product, or with fewer rows to share the copy of `b`, Triton's loads are quicker.
MIN_COPY_VOLUME, MIN_COPY_ROWS = 2**27, 32
MIN_COPY_ROWS_OF_WORDS = 256  # where Triton can load `b` in whole 32-bit words
GATE_ROWS = 8  # a gated tile takes this many rows from each half of the weight in turn


def refusal(problem: GemmProblem) -> str | None:
    sizes = problem.out_shape[0], problem.n, problem.k
    if min(sizes) == 0 or max(sizes) > MAX_SIZE:
        return "M, N and K must each be above 0 and below 2^31"
    if problem.out_strides[1] != 1:
        return "out must be contiguous along N"
    if problem.batch_invariant and problem.k * problem.a.bits % 128:
        # One row could pass where two do not, and M must not decide the kernel.
        return "batch_invariant needs rows of a that are multiples of 16 bytes"
    return _operand_refusal(problem, 0) or _operand_refusal(problem, 1)


def has_aligned_out(problem: GemmProblem) -> bool:
    def ends_rows_on_16_bytes(dtype: str, pitch: int) -> bool:
        return not any(x * itemsize(dtype) % 16 for x in (pitch, problem.out_shape[1]))

    residual = problem.residual
    if residual and not ends_rows_on_16_bytes(residual.dtype, residual.strides[0]):
        return False
    return problem.out_aligned and ends_rows_on_16_bytes(problem.out_dtype, problem.out_strides[0])


def has_tma_scales(problem: GemmProblem) -> bool:
    """Whether TMA can load the scales as they are stored. Padding along K could hold NaN."""
    if problem.extension or problem.batches or problem.gated or not problem.has_block_scaled_mma:
        return False
    return problem.k % (4 * problem.a.group) == 0 and all(
        x.scale and x.scale.swizzled and x.has_aligned_scale_words for x in (problem.a, problem.b)
    )


def lowered(problem: GemmProblem) -> GemmProblem:
    """What is left for a CuTe kernel, whatever its tile, after the steps that it cannot fuse."""
    if problem.unquantized_a and not _can_quantize_a(problem):
        problem = problem.with_quantized_a()
    volume = problem.out_shape[0] * problem.n * problem.k
    if volume >= MIN_COPY_VOLUME and not (problem.batch_invariant or problem.extension):
        b = problem.b
        has_words = b.is_k_major and b.aligned and b.pitch * itemsize(b.dtype) % 4 == 0
        least = MIN_COPY_ROWS_OF_WORDS if has_words else MIN_COPY_ROWS
        for index in range(2 if problem.out_shape[0] >= least else 1):
            problem = with_copy(problem, index) if _operand_refusal(problem, index) else problem
    if problem.gated and not _can_interleave(problem):
        return replace(problem, activation=None, residual=None, interleaved=False).with_fp32_out()
    if problem.out_format and problem.out_shape[1] % FORMATS[problem.out_format].group:
        return problem.with_fp32_out()
    return problem


def _can_quantize_a(problem: GemmProblem) -> bool:
    """Each CTA would quantise all of its part of `a`, in one pass."""
    format = problem.a.descriptor
    is_simple = format.routine == "float" and format.rows <= 1 and not problem.finds_amax
    is_small = problem.m <= MAX_INPUT_ROWS and not problem.extension
    return is_simple and is_small and problem.has_aligned_input and not problem.a.has_e8m0_scales


def _can_interleave(problem: GemmProblem) -> bool:
    """Both halves of a gated weight must have the same layout, scales included."""
    scale = problem.b.scale
    rows = GATE_ROWS if scale is None else 128 if scale.swizzled else max(scale.rows, GATE_ROWS)
    if problem.interleaved and rows > GATE_ROWS:
        return False
    return problem.b.is_k_major and problem.n // 2 % rows == 0


def with_copy(problem: GemmProblem, index: int, fnuz_safe: bool = False) -> GemmProblem:
    """`a` or `b` in a workspace, with a pitch of whole 128-byte lines."""
    operand, rows = (problem.a, problem.b)[index], (problem.m, problem.n)[index]
    is_k_major = operand.is_k_major or operand.bits != 16 or operand.strides[0] != 1
    lines, length = (rows, problem.k // operand.descriptor.packing)[:: 1 if is_k_major else -1]
    pitch = ceil_div(length * itemsize(operand.dtype), 128) * 128 // itemsize(operand.dtype)
    copy = replace(operand, strides=(pitch, 1) if is_k_major else (1, pitch), aligned=True)
    copy = replace(copy, fnuz_safe=True) if fnuz_safe else copy
    problem = replace(problem, b=copy) if index else replace(problem, a=copy)
    if batches := problem.batches:
        stack = replace(problem.stacks[index], stride=lines * pitch)
        return replace(problem, batches=replace(batches, **{"ab"[index]: stack}))  # type: ignore[arg-type]
    return problem


def _operand_refusal(problem: GemmProblem, index: int) -> str | None:
    operand, name, rows = (problem.b, "b", problem.n) if index else (problem.a, "a", problem.m)
    is_k_major, size = operand.is_k_major, itemsize(operand.dtype)
    if not is_k_major and not (size == 2 and operand.strides[0] == 1):
        return f"{name} must be contiguous along K" + " or along its rows" * (size == 2)
    if not operand.aligned:
        return f"it needs {name} to start on a multiple of 16 bytes"
    pitch = operand.strides[not is_k_major]
    if pitch * size % 16:
        return f"it needs the pitch of {name}, {pitch * size} bytes, to be a multiple of 16"
    if pitch * FORMATS[operand.format].packing < (problem.k if is_k_major else rows):
        return f"the rows of {name} overlap"
    stack = problem.stacks[index]
    if stack.count > 1 and not problem.ragged_k and (not stack.stride or stack.stride * size % 16):
        return f"the matrices of {name} must be a multiple of 16 bytes apart"
    return None
