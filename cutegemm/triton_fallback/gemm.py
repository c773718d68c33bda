"""The plain Triton GEMM, which takes every valid call on any GPU."""

from dataclasses import dataclass
from typing import Any

import torch

from cutegemm.dispatch.gpu import Gpu
from cutegemm.dispatch.kernel import Kernel, Launch
from cutegemm.dispatch.problem import Operand, Problem
from cutegemm.formats.names import ceil_div
from cutegemm.formats.values import as_bytes


@dataclass(frozen=True)
class Config:
    rows: int
    columns: int
    depth: int
    warps: int = 4
    stages: int = 2


class TritonGemm(Kernel):
    name = "triton_fallback.gemm"

    def refusal(self, problem: Problem, gpu: Gpu) -> str | None:
        if gpu.vendor == "cpu":
            return "it needs a GPU"
        if "fnuz" in problem.a.dtype + problem.b.dtype and gpu.arch != "gfx942":
            return "only gfx942 has fnuz FP8; convert to float8_e4m3fn or float8_e5m2"
        return None

    def candidates(self, problem: Problem, gpu: Gpu) -> list[Config]:
        # Block scales multiply each step's product, so a step stays inside one group.
        deepest = 32 if problem.a.bits == 32 else 64
        depth = min(deepest, problem.a.group or deepest, problem.b.group or deepest)
        return [Config(64, 128, depth)]

    def bind(self, problem: Problem, config: Config, gpu: Gpu) -> Launch:
        from cutegemm.triton_fallback.gemm_kernel import gemm

        grid = (ceil_div(problem.m, config.rows) * ceil_div(problem.n, config.columns),)
        fixed = arguments(problem, config)

        def launch(out: torch.Tensor, *inputs: Any) -> None:
            inputs = tuple(as_argument(x) for x in inputs)
            with torch.cuda.device_of(out):
                gemm[grid](out, *inputs, **fixed, num_warps=config.warps, num_stages=config.stages)

        return launch


def arguments(problem: Problem, config: Config) -> dict[str, Any]:
    """The kernel's arguments after its tensors."""
    fixed: dict[str, Any] = {"m": problem.m, "n": problem.n, "k": problem.k}
    fixed["out_row_stride"], fixed["out_column_stride"] = problem.out_strides
    fixed |= _operand_arguments(problem.a, "a") | _operand_arguments(problem.b, "b")
    return fixed | {
        "bias_stride": problem.bias_stride,
        "ACTIVATION": problem.activation,
        "ROWS": config.rows,
        "COLUMNS": config.columns,
        "DEPTH": config.depth,
    }


def _operand_arguments(operand: Operand, name: str) -> dict[str, Any]:
    scale, upper = operand.scale, name.upper()
    strides = scale.strides if scale else (0, 0)
    return {
        f"{name}_row_stride": operand.strides[0],
        f"{name}_k_stride": operand.strides[1],
        f"{name}_scale_row_stride": strides[0],
        f"{name}_scale_k_stride": strides[1],
        f"{upper}_DTYPE": operand.dtype,
        f"{upper}_SCALE": scale and scale.dtype,
        f"{upper}_RUN": max(scale.rows, 1) if scale else 1,
        f"{upper}_GROUP": operand.group,
        f"{upper}_SWIZZLED": bool(scale and scale.swizzled),
    }


def as_argument(x: Any) -> Any:
    """Narrow floats travel as bytes, since not every GPU's Triton knows their types."""
    if isinstance(x, torch.Tensor):
        return as_bytes(x) if x.is_floating_point() else x
    return x if x is None else float(x)
