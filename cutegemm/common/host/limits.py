"""The sizes, strides and addresses that CuTe kernels take, which are those that TMA can address."""

from cutegemm.core.gemm import GemmProblem, Operand
from cutegemm.formats.numeric import itemsize

MAX_SIZE = 2**31 - 1024  # coordinates are 32-bit, and tiles reach past the edge


def refusal(problem: GemmProblem) -> str | None:
    sizes = problem.m, problem.n, problem.k
    if min(sizes) == 0 or max(sizes) > MAX_SIZE:
        return "M, N and K must each be above 0 and below 2^31"
    return (
        _operand_refusal(problem.a, "a", problem.m, problem.k)
        or _operand_refusal(problem.b, "b", problem.n, problem.k)
        or _output_refusal(problem)
    )


def _operand_refusal(operand: Operand, name: str, rows: int, k: int) -> str | None:
    if not operand.is_k_major and (operand.bits < 16 or operand.strides[0] != 1):
        return f"{name} must be contiguous along K" + " or along its rows" * (operand.bits == 16)
    row_bytes = (k if operand.is_k_major else rows) * operand.bits // 8
    pitch_bytes = operand.pitch * itemsize(operand.dtype)
    return _alignment_refusal(name, operand.aligned, pitch_bytes, row_bytes)


def _output_refusal(problem: GemmProblem) -> str | None:
    if problem.out_strides[1] != 1:
        return "out must be contiguous along N"
    size = itemsize(problem.out_dtype)
    if problem.n * size % 16:
        return f"rows of out must end on 16 bytes, so N must be a multiple of {16 // size}"
    if problem.batch_invariant and problem.k * problem.a.bits % 128:
        # One row could pass where two do not, and M must not decide the kernel.
        return "batch_invariant needs rows of a that are multiples of 16 bytes"
    pitch_bytes = problem.out_strides[0] * size
    return _alignment_refusal("out", problem.out_aligned, pitch_bytes, problem.n * size)


def _alignment_refusal(name: str, aligned: bool, pitch_bytes: int, row_bytes: int) -> str | None:
    if not aligned:
        return f"it needs {name} to start on a multiple of 16 bytes"
    if pitch_bytes % 16:
        return f"it needs the pitch of {name}, {pitch_bytes} bytes, to be a multiple of 16"
    return f"the rows of {name} overlap" if pitch_bytes < row_bytes else None
