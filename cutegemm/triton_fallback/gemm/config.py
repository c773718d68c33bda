"""How the Triton GEMM reads each operand on a GPU, and a rule of thumb that picks its tile.

Nothing is tuned at run time, so no call waits for that.
"""

from dataclasses import dataclass, replace
from math import gcd
from typing import Literal

from cutegemm.common.host import limits
from cutegemm.core.gemm import GemmProblem, OperandType
from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import ceil_div, itemsize

MAX_SPLITS = 8
MIN_CONVERTED_ROWS = 256

# These are tile_m, tile_n, warps and stages, from the largest down. AMD's warps have 64 lanes, and
# its compiler does best with two stages.
NVIDIA = [(128, 256, 8, 4), (128, 128, 8, 4), (64, 128, 4, 4), (64, 64, 4, 4), (16, 64, 4, 4)]
AMD = [(256, 256, 8, 2), (256, 128, 8, 2), (128, 128, 4, 2), (64, 128, 4, 2), (64, 64, 4, 2)]
AMD += [(16, 64, 4, 2)]

OCP_FP8 = {"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}
FNUZ_FP8 = {"float8_e4m3fnuz": "fp8e4b8", "float8_e5m2fnuz": "fp8e5b16", "float8_e4m3fn": "fp8e4b8"}
SCALED = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "float4_e2m1fn_x2": "e2m1"}
DOT_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}

# How the values reach the dot. "converted" mends the E4M3 bytes that mean something else in fnuz.
Values = Literal["stored", "cast", "converted", "dequantized"]
ScalesIn = Literal["none", "epilogue", "acc", "values", "dot"]  # where the scales are applied


@dataclass(frozen=True)
class TritonOperandSpec:
    values: Values
    element: str | None  # Triton's name for what the dot takes
    scales_in: ScalesIn
    dtype: str
    packing: int  # the values in each element that is loaded
    scale: str | None  # its dtype
    scale_rows: int  # the rows that share a scale
    group: int
    swizzled: bool
    zero_point: bool
    middle: int  # stands for the zero point where there is none
    global_rows: bool  # each row has a global scale
    pitch_multiple: int  # a power of two that divides the stride between its rows
    scale_pitch_multiple: int  # the same for its scales

    @property
    def is_halved(self) -> bool:
        """Whether E4M3 is read as fnuz, which the epilogue then doubles."""
        return self.dtype == "float8_e4m3fn" and self.element == "fp8e4b8"

    @staticmethod
    def of(operand: OperandType, values: Values, element: str | None) -> "TritonOperandSpec":
        scale, format = operand.scale, operand.descriptor
        scales_in: ScalesIn = "none" if scale is None else "acc" if scale.group else "epilogue"
        if format.microscaled and values == "stored":
            scales_in = "dot"
        elif format.microscaled and (
            element == "fp32" or DOT_DTYPES[str(element)] in format.scales_exactly_in
        ):
            scales_in = "values"
        return TritonOperandSpec(
            values,
            element,
            scales_in,
            operand.dtype,
            format.packing,
            scale.dtype if scale else None,
            max(scale.rows, 1) if scale else 1,
            operand.group,
            bool(scale and scale.swizzled),
            operand.zero_point,
            format.middle,
            operand.global_stride is not None,
            gcd(operand.strides[0], 16),
            gcd(scale.strides[0], 16) if scale else 1,
        )


@dataclass(frozen=True)
class TritonGemmConfig:
    tile_m: int
    tile_n: int
    tile_k: int
    warps: int = 4
    stages: int = 2
    split_k: int = 1

    def __str__(self) -> str:
        """Tuned tables store this text, so it must not change."""
        text = f"{self.tile_m}x{self.tile_n}x{self.tile_k} warps={self.warps} stages={self.stages}"
        return text + f" split_k={self.split_k}" * (self.split_k > 1)


def operand_specs(problem: GemmProblem, gpu: Gpu) -> tuple[TritonOperandSpec, TritonOperandSpec]:
    a, b = (TritonOperandSpec.of(x, *_values(x, problem, gpu)) for x in (problem.a, problem.b))
    return _in_words(a, problem, 0), _in_words(b, problem, 1)


def _in_words(spec: TritonOperandSpec, problem: GemmProblem, index: int) -> TritonOperandSpec:
    """4-bit codes are dequantised a word at a time, where their layout allows it."""
    operand, stride = (problem.a, problem.b)[index], problem.stacks[index].stride
    has_words = not (operand.pitch % 4 or stride % 4 or problem.k % 8)
    if spec.values == "dequantized" and spec.packing == 2 and has_words:
        return replace(spec, packing=8) if operand.is_k_major and operand.aligned else spec
    return spec


def with_fnuz_copies(problem: GemmProblem, gpu: Gpu) -> GemmProblem:
    """Many rows pay for a copy that converts E4M3 once. In the main loop, its registers spill."""
    if problem.out_shape[0] < MIN_CONVERTED_ROWS or problem.extension or problem.batch_invariant:
        return problem
    for index, spec in enumerate(operand_specs(problem, gpu)):
        if spec.values == "converted":
            problem = limits.with_copy(problem, index, fnuz_safe=True)
    return problem


def promotes_fp8(problem: GemmProblem, a: TritonOperandSpec, gpu: Gpu) -> bool:
    """Whether an FP8 MMA's accumulators are added into FP32 registers during the main loop."""
    return a.values == "cast" and gpu.vendor == "nvidia" and problem.accumulate != "fast"


def _values(operand: OperandType, problem: GemmProblem, gpu: Gpu) -> tuple[Values, str | None]:
    a, both = problem.a, {problem.a.dtype, problem.b.dtype}
    if gpu.arch == "gfx950" and (a.dtype, problem.b.format) == ("bfloat16", "mxfp4"):
        return "stored", SCALED.get(operand.dtype, "bf16")  # it converts and scales FP4 in hardware
    if both == {"int8"} and 0 < gpu.capability < 80:  # Triton cannot compile Turing's INT8 MMA
        return "dequantized", "fp16"
    if itemsize(operand.dtype) > 1 or both == {"int8"}:
        return "stored", None
    has_scaled_dot = gpu.has_scaled_mma and gpu.arch != "sm121"  # there Triton emulates it
    if a.descriptor.family == "mx" and has_scaled_dot and both <= set(SCALED):
        return "stored", SCALED[operand.dtype]
    if not a.descriptor.microscaled:
        if gpu.has_fp8 and both <= set(OCP_FP8):
            return "cast", OCP_FP8[operand.dtype]
        if gpu.arch == "gfx942" and both <= set(FNUZ_FP8):
            is_ready = operand.fnuz_safe or operand.dtype not in OCP_FP8
            return "cast" if is_ready else "converted", FNUZ_FP8[operand.dtype]
    return "dequantized", "fp16" if a.dtype == "float16" else "bf16"


def has_tma(problem: GemmProblem, gpu: Gpu) -> bool:
    """Whether TMA can load the operands, which then reach the dot just as they are stored."""
    if gpu.capability < 90 or problem.a.dtype == "float32":
        return False
    if problem.experts or problem.batches or problem.gated:
        return False
    direct = all(
        x.values != "dequantized" and x.scales_in != "dot" for x in operand_specs(problem, gpu)
    )
    return direct and problem.a.is_k_major and problem.b.is_k_major and not limits.refusal(problem)


def unroll_of(problem: GemmProblem, config: TritonGemmConfig, gpu: Gpu) -> int:
    """With two K tiles in an iteration, one is promoted while the other is multiplied."""
    has_groups = bool(problem.a.group or problem.b.group) and has_tma(problem, gpu)
    is_large = config.tile_m == 128 and config.warps == 8 and gpu.arch == "sm90"
    return 2 if has_groups and is_large and config.stages == 3 else 1


def tile_count(problem: GemmProblem, config: TritonGemmConfig) -> int:
    """Each group of rows may end on a partial tile."""
    ragged = problem.experts.groups(problem.m) if problem.experts else 0
    along_m = problem.batch_count * ceil_div(problem.m, config.tile_m) + ragged
    return along_m * ceil_div(problem.n, config.tile_n)


def configs(problem: GemmProblem, gpu: Gpu) -> list[TritonGemmConfig]:
    """The configs that suit the formats, with the likely best first."""
    problem = with_fnuz_copies(problem, gpu)
    found = _that_fit(problem, gpu)
    if problem.batch_invariant:  # another tile may use another MMA, which rounds differently
        return [next(config for config in found if config.tile_m == 64)]

    rows = ceil_div(problem.m, max(problem.experts.groups(problem.m), 1) if problem.experts else 1)

    def suits(config: TritonGemmConfig) -> bool:
        return config.tile_m < 2 * rows and tile_count(problem, config) > 0.7 * gpu.sms

    best = next(filter(suits, found), found[-1 if rows <= 32 else -2])
    k_tiles, tiles = ceil_div(problem.k, best.tile_k), max(tile_count(problem, best), 1)
    # Dequantising needs more programs on an SM, to hide its latency.
    is_slow = rows <= 32 and problem.b.bits == 4 and tiles < 2 * gpu.sms
    splits = min((4 if is_slow else 2) * gpu.sms // tiles, k_tiles // 8, MAX_SPLITS)
    if best.tile_m == 16:
        best = _deepened(best, problem, gpu)
    if splits > 1 and (is_slow or not suits(best)) and not (problem.experts or problem.batches):
        return [replace(best, split_k=splits), *found]
    return [best, *(config for config in found if config != best)]


def _deepened(config: TritonGemmConfig, problem: GemmProblem, gpu: Gpu) -> TritonGemmConfig:
    """With few rows, more of K in each step keeps more of the weight in flight."""
    groups = [x.group for x in operand_specs(problem, gpu) if x.scales_in == "acc"]
    line_bits = 2048 if gpu.vendor == "amd" and problem.b.bits > 4 else 1024
    tile_k = min([line_bits // problem.b.bits, *groups])
    if tile_k <= config.tile_k or problem.k < 4 * tile_k:
        return config
    return replace(config, tile_k=tile_k, stages=min(config.stages, 3))


def _that_fit(problem: GemmProblem, gpu: Gpu) -> list[TritonGemmConfig]:
    a, b = operand_specs(problem, gpu)
    bits = 16 if "dequantized" in (a.values, b.values) else max(problem.a.bits, problem.b.bits)
    # A K tile whose accumulators are scaled must stay inside one group.
    tile_k = min([1024 // bits, *(x.group for x in (a, b) if x.scales_in == "acc")])
    promotes = promotes_fp8(problem, a, gpu)
    is_direct = {a.values, b.values} <= {"stored", "cast"}
    is_plain = is_direct and not (promotes or problem.a.group or problem.b.group)
    found = []
    for tile_m, tile_n, warps, stages in AMD if gpu.vendor == "amd" else NVIDIA:
        fit = 1024 * gpu.shared_kib // ((tile_m + tile_n) * tile_k * bits // 8)
        fit += gpu.arch == "gfx942"  # there, registers hold one stage
        if tile_m * tile_n > 128 * 256 and itemsize(problem.out_dtype) != 2:
            continue  # a wider result would not fit in shared memory on its way out
        if tile_m * tile_n > 128 * 256 and "float8" in a.dtype:
            continue  # its registers spill
        # The largest tile leaves no registers for partial accumulators, or for dequantising.
        if fit >= 2 and (
            tile_m * tile_n <= 128 * 128 or (is_plain and bits < 32 and fit >= min(stages, 3))
        ):
            if promotes and gpu.arch == "sm90" and tile_m == 128:
                if not (a.group or b.group):
                    # Two programs fit on an SM, and one promotes while the other multiplies.
                    warps, stages = 4, 3
                elif has_tma(problem, gpu):
                    stages = 3  # of two K tiles each: see `unroll_of`
            spare = b.values == "dequantized" or b.scales_in == "dot"
            # Under Triton 3.9, the largest tile has no registers for a whole K tile in flight.
            depth = tile_k // 2 if tile_m * tile_n > 128 * 256 else tile_k
            stages = min(stages, max(fit - spare, 2))
            found.append(TritonGemmConfig(tile_m, tile_n, depth, warps, stages))
    return found
