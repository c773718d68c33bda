"""How each operand's bytes reach the dot on a GPU, and where its scales are applied."""

from dataclasses import dataclass
from typing import Literal

from cutegemm.core.gemm import GemmProblem, Operand
from cutegemm.core.gpu import Gpu
from cutegemm.formats.descriptors import FORMATS
from cutegemm.native.sides import is_micro
from cutegemm.triton_fallback import chips

OCP_FP8 = {"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}
FNUZ_FP8 = {"float8_e4m3fnuz": "fp8e4b8", "float8_e5m2fnuz": "fp8e5b16", "float8_e4m3fn": "fp8e4b8"}
SCALED = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "float4_e2m1fn_x2": "e2m1"}

Values = Literal["stored", "cast", "halved", "widened"]
Scales = Literal["none", "at the end", "on the sums", "on the values", "in the dot"]


@dataclass(frozen=True)
class Reading:
    values: Values
    element: str | None  # Triton's name for what the dot takes
    scales: Scales
    dtype: str
    packing: int
    scale: str | None  # its dtype
    run: int  # rows that share a scale
    group: int
    swizzled: bool


def readings(problem: GemmProblem, gpu: Gpu) -> tuple[Reading, Reading]:
    a, b = (reading_of(x, *_values(x, problem, gpu)) for x in (problem.a, problem.b))
    return a, b


def promotes_fp8(problem: GemmProblem, a: Reading) -> bool:
    """Whether an FP8 MMA's sums are to be added into FP32 as K goes."""
    return a.values == "cast" and problem.accumulate != "fast"


def reading_of(operand: Operand, values: Values, element: str | None) -> Reading:
    scale, micro = operand.scale, is_micro(operand)
    scales: Scales = "none" if scale is None else "on the sums" if scale.group else "at the end"
    if micro and values == "stored":
        scales = "in the dot"
    elif micro and (element != "fp16" or operand.format == "nvfp4"):  # FP16 cannot hold an E8M0
        scales = "on the values"
    return Reading(
        values, element, scales, operand.dtype, 2 if operand.bits == 4 else 1,
        scale.dtype if scale else None, max(scale.rows, 1) if scale else 1, operand.group,
        bool(scale and scale.swizzled),
    )  # fmt: skip


def _values(operand: Operand, problem: GemmProblem, gpu: Gpu) -> tuple[Values, str | None]:
    a, both = problem.a, {problem.a.dtype, problem.b.dtype}
    if operand.bits >= 16 or both == {"int8"}:
        return "stored", None
    if FORMATS[a.format].family == "mx" and chips.has_scaled_mma(gpu) and both <= set(SCALED):
        return "stored", SCALED[operand.dtype]
    if not is_micro(a):
        if chips.has_fp8(gpu) and both <= set(OCP_FP8):
            return "cast", OCP_FP8[operand.dtype]
        if gpu.arch == "gfx942" and both <= set(FNUZ_FP8):
            return "halved" if operand.dtype in OCP_FP8 else "cast", FNUZ_FP8[operand.dtype]
    return "widened", "fp16" if a.dtype == "float16" else "bf16"
