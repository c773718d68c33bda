"""Where no block-scaled MMA fits, an MX or NVFP4 `a` is first widened to BF16.

That is exact, and leaves a weight-only product. It goes a few rows at a time, which
bounds the workspace.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import tvm_ffi
from torch import Tensor

from cutegemm.core.build import Build
from cutegemm.core.gemm import GemmProblem, Operand
from cutegemm.core.kernel import Launch
from cutegemm.formats.numeric import ceil_div
from cutegemm.jit.cache import load
from cutegemm.native.launch import extent
from cutegemm.native.sides import is_micro, side_of

WORKSPACE_BYTES = 30 * 2**20


def remainder(problem: GemmProblem) -> GemmProblem:
    """The weight-only product that is left for one batch of rows."""
    if not is_micro(problem.a):
        return problem
    most = max(WORKSPACE_BYTES // (2 * max(problem.k, 1)), 1)
    tile = 256 if most >= 256 else 1
    batches = max(ceil_div(problem.m, most // tile * tile), 1)
    rows = min(problem.m, tile * ceil_div(problem.m, batches * tile))
    a = Operand("bf16", "bfloat16", (problem.k, 1), global_scale=problem.a.global_scale)
    return replace(problem, m=rows, a=a)


def build_of(problem: GemmProblem, folder: str, target: str) -> Build:
    spec = side_of(replace(problem.a, global_scale=False)), folder != "sm80"
    return Build(f"{folder}.widen", "cutegemm.dsl.widen_kernel", spec, target)


def bind(build: Build, problem: GemmProblem, bind_gemm: Callable[[GemmProblem], Launch]) -> Launch:
    widen, batch = load(build), remainder(problem)
    source = tvm_ffi.convert(extent(problem.a, problem.m))
    heights = {top: min(batch.m, problem.m - top) for top in range(0, problem.m, batch.m)}
    gemms = {rows: bind_gemm(replace(batch, m=rows)) for rows in set(heights.values())}

    def launch(out: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, *rest: Any) -> None:
        # torch's allocator keeps this safe across streams and inside CUDA graphs.
        wide = torch.empty(batch.m, problem.k, dtype=torch.bfloat16, device=out.device)
        for top, rows in heights.items():
            widen(wide, a.data_ptr(), scale_a.data_ptr(), source, top, rows)
            gemms[rows](out if rows == problem.m else out[top : top + rows], wide, b, None, *rest)

    return launch
