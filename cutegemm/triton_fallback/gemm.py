"""The Triton GEMM, which takes every valid call on any GPU."""

from dataclasses import dataclass
from typing import Any

import torch

from cutegemm.core.gemm import GemmProblem, Operand
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel, Launch
from cutegemm.formats.numeric import as_bytes, ceil_div, next_power_of_two
from cutegemm.native import limits
from cutegemm.native.launch import ensure_context
from cutegemm.native.sides import FP8_PROMOTION, has_half_sums, is_k_major
from cutegemm.triton_fallback import chips, tiles
from cutegemm.triton_fallback.readings import promotes_fp8, readings
from cutegemm.triton_fallback.tiles import Config

DIES = {"gfx942": 8, "gfx950": 8}


@dataclass(frozen=True)
class Constants:
    """What the kernel is compiled for, beside its operands."""

    rows: int
    columns: int
    depth: int
    tma: bool
    ragged: bool  # the last step reaches past K
    sums: str
    imprecise: int | None  # values of K that FP8 sums may stay in the tensor core for
    dies: int
    activation: str | None
    extension: str | None
    groups: int  # a power of two above the count of experts


class TritonGemm(Kernel):
    name = "triton_fallback.gemm"

    def refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        if gpu.vendor == "cpu":
            return "it needs a GPU"
        if "fnuz" in problem.a.dtype + problem.b.dtype and gpu.arch != "gfx942":
            return "only gfx942 has fnuz FP8; convert to float8_e4m3fn or float8_e5m2"
        return None

    def candidates(self, problem: GemmProblem, gpu: Gpu) -> list[Config]:
        return tiles.configs(problem, gpu)

    def copies(self, problem: GemmProblem, config: Config, gpu: Gpu) -> list[str]:
        size = 4 * config.split_k * problem.m * problem.n / 2**20
        return [f"partial sums, in a workspace of {size:.1f} MiB"] * (config.split_k > 1)

    def bind(self, problem: GemmProblem, config: Config, gpu: Gpu) -> Launch:
        from triton.tools.tensor_descriptor import TensorDescriptor

        from cutegemm.triton_fallback.gemm_kernel import add_splits, gemm

        count, splits = tiles.count(problem, config), config.split_k
        fixed, options = arguments(problem, config, gpu), compiler_options(config, gpu)
        options |= {"k": problem.k, "steps": _steps(problem, config)}
        dtype = torch.int32 if problem.a.dtype == "int8" else torch.float32

        def describe(data: torch.Tensor, operand: Operand, shape: list[int], rows: int) -> Any:
            return TensorDescriptor(data, shape, list(operand.strides), [rows, config.depth])

        def launch(out: torch.Tensor, *inputs: Any) -> None:
            a, b, *rest = map(as_argument, inputs[:7])
            extension = _extension(problem, inputs[7:])
            if fixed["PLAN"].tma:
                ensure_context()
                a = describe(inputs[0], problem.a, [problem.m, problem.k], config.rows)
                b = describe(inputs[1], problem.b, [problem.n, problem.k], config.columns)
            parts = out.new_empty((splits, *out.shape), dtype=dtype) if splits > 1 else None
            precision = chips.fp32_precision(gpu) if problem.a.bits == 32 else "ieee"
            shared = fixed | {"warmup": out.is_meta}  # on meta tensors, it only compiles
            with torch.cuda.device_of(out):
                gemm.run(
                    out, a, b, *rest, parts, *extension, grid=(count, splits),
                    PRECISION=precision, **shared, **options,
                )  # fmt: skip
                if splits > 1:
                    add_splits.run(out, *rest, parts, splits, grid=(count,), **shared)

        return launch


def arguments(problem: GemmProblem, config: Config, gpu: Gpu) -> dict[str, Any]:
    """The arguments that both kernels take after their tensors."""
    a, b = readings(problem, gpu)
    sums = "int32" if problem.a.dtype == "int8" else "fp16" if has_half_sums(problem) else "fp32"
    promotes = promotes_fp8(problem, a)
    ragged = _steps(problem, config) * config.depth * config.split_k != problem.k
    constants = Constants(
        config.rows, config.columns, config.depth, uses_tma(problem, config, gpu), ragged, sums,
        min(FP8_PROMOTION, config.depth) if promotes else None, DIES.get(gpu.arch, 1),
        problem.activation, problem.extension,
        next_power_of_two(problem.experts.count + 1) if problem.experts else 1,
    )  # fmt: skip
    return {
        "m": problem.m,
        "n": problem.n,
        "a_strides": strides_of(problem.a),
        "b_strides": strides_of(problem.b),
        "out_strides": problem.out_strides,
        "bias_stride": problem.bias_stride,
        "A": a,
        "B": b,
        "PLAN": constants,
    }


def uses_tma(problem: GemmProblem, config: Config, gpu: Gpu) -> bool:
    """For large tiles of operands that reach the dot as they lie in memory."""
    if chips.capability(gpu) < 90 or config.rows < 64 or problem.a.bits == 32 or problem.experts:
        return False
    direct = all(x.values != "widened" and x.scales != "in the dot" for x in readings(problem, gpu))
    return (
        direct and is_k_major(problem.a) and is_k_major(problem.b) and not limits.refusal(problem)
    )


def compiler_options(config: Config, gpu: Gpu) -> dict[str, int]:
    options = {"num_warps": config.warps, "num_stages": config.stages}
    # MFMAs of 16 x 16 draw less power than those of 32 x 32, and so run faster.
    return options | {"matrix_instr_nonkdim": 16} if gpu.arch in DIES else options


def as_argument(x: Any) -> Any:
    """Narrow floats travel as bytes, since not every GPU's Triton knows their types."""
    if isinstance(x, torch.Tensor):
        return as_bytes(x) if x.is_floating_point() else x
    return x if x is None else float(x)


def _extension(problem: GemmProblem, tensors: tuple[Any, ...]) -> tuple[Any, Any]:
    """The kernel's `low_rank` and `experts`."""
    if problem.low_rank:
        rank = problem.low_rank.rank
        return (*tensors, rank, (rank, 1) if is_k_major(problem.b) else (1, problem.n)), None
    experts = problem.experts
    return None, experts and (*tensors, experts.count, experts.strides)


def _steps(problem: GemmProblem, config: Config) -> int:
    """For each part of K."""
    return max(ceil_div(problem.k, config.depth * config.split_k), 1)


def strides_of(operand: Operand) -> tuple[int, ...]:
    return *operand.strides, *(operand.scale.strides if operand.scale else (0, 0))
