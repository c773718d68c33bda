"""The Ampere and Ada kernels as dispatch sees them."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Launch
from cutegemm.dsl.warp_spec import WarpConfig
from cutegemm.formats.numeric import ceil_div
from cutegemm.jit.cache import load
from cutegemm.native import launch, roofline
from cutegemm.native.grid import plan_grid
from cutegemm.native.sides import has_half_sums, promotion, sides_of
from cutegemm.native.warp_kernel import WarpGemm, read_bytes
from cutegemm.sm80.config import Variant

WORKSPACE_BYTES = 32 * 2**20
SECOND_LAUNCH = 3.0  # microseconds

swapped = partial(WarpConfig, swap=True)

# For each role: the tiles without promotion, then those with it, which needs more registers.
SMALL = [WarpConfig(64, 128, 128, (2, 2)), WarpConfig(64, 64, 128, (2, 2), resident=2)]
SKINNY = [swapped(64, 16, 256, (4, 1), resident=2), swapped(64, 32, 128, (4, 1), resident=2)]
FEW_ROWS = [swapped(128, n, 128, (4, 1), resident=2) for n in (16, 32)]
TILES = {
    "wide": (
        [
            WarpConfig(128, 256, 128, (2, 4)),
            WarpConfig(128, 256, 64, (2, 4)),
            WarpConfig(128, 128, 64, (2, 2), resident=2),
            *SMALL,
        ],
        [WarpConfig(128, 128, 128, (4, 2)), *SMALL],
    ),
    "skinny": (SKINNY, SKINNY),
    "weight_only": (
        [
            *FEW_ROWS,
            *(swapped(128, n, 64, (4, 1), resident=2) for n in (64, 128)),
            swapped(256, 128, 64, (8, 1)),
        ],
        [*FEW_ROWS, swapped(128, 64, 128, (8, 1)), swapped(128, 128, 128, (4, 2))],
    ),
}


class Sm80Gemm(WarpGemm):
    home = ("sm80", "sm86", "sm89")
    guest_on = ("sm90", "sm100", "sm103", "sm110", "sm120", "sm121")

    def mma_refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        needs_fp8 = self.role != "weight_only" and "float8" in problem.a.dtype
        if needs_fp8 and gpu.arch in ("sm80", "sm86"):
            return f"{gpu.arch} has no FP8 MMA; keep a in BF16 or FP16"
        return None

    def tiles(self, problem: GemmProblem, gpu: Gpu) -> list[WarpConfig]:
        return TILES[self.role][promotion(problem) > 0]

    def spec(self, problem: GemmProblem, config: WarpConfig, gpu: Gpu) -> Variant:
        return Variant(
            replace(config, split_k=1), *sides_of(problem, config.swap), problem.out_dtype,
            problem.activation, promotion(problem), has_half_sums(problem),
        )  # fmt: skip

    def can_split(self, problem: GemmProblem, config: WarpConfig, gpu: Gpu) -> bool:
        tiles = plan_grid(problem, config, gpu).tiles
        widened = 2 * problem.m * problem.k  # `a` may be in a workspace too
        return (
            self.spec(problem, config, gpu).can_split(config.split_k)
            and tiles * config.split_k <= 4 * gpu.sms
            and _workspace_bytes(problem, config, gpu) + widened <= WORKSPACE_BYTES
        )

    def price(self, problem: GemmProblem, config: WarpConfig, gpu: Gpu) -> float:
        spec, splits = self.spec(problem, config, gpu), config.split_k
        turns = ceil_div(plan_grid(problem, config, gpu).tiles * splits, gpu.sms)
        load = roofline.Load(
            turns, min(turns, config.resident), read_bytes(spec), spec.stage_bytes,
            hides_epilogue=False, reduction=SECOND_LAUNCH + 0.2 * splits,
        )  # fmt: skip
        return roofline.microseconds(problem, spec, splits, load, gpu)

    def copies(self, problem: GemmProblem, config: WarpConfig, gpu: Gpu) -> list[str]:
        size = _workspace_bytes(self.launched(problem), config, gpu)
        sums = [f"partial sums, in a workspace of {size / 2**20:.1f} MiB"] if size else []
        return super().copies(problem, config, gpu) + sums

    def bind_gemm(self, problem: GemmProblem, config: WarpConfig, gpu: Gpu) -> Launch:
        gemm, grid = load(self.build(problem, config, gpu)), plan_grid(problem, config, gpu)
        size = _workspace_bytes(problem, config, gpu)

        def run(out: torch.Tensor, *inputs: Any) -> None:
            # torch's allocator keeps this safe across streams and inside CUDA graphs.
            workspace = out.new_empty(size, dtype=torch.uint8) if size else None
            gemm(out, *inputs, 0 if workspace is None else workspace.data_ptr())

        return launch.bind(run, problem, grid.tiles, config.split_k, grid.band)


def _workspace_bytes(problem: GemmProblem, config: WarpConfig, gpu: Gpu) -> int:
    tiles = plan_grid(problem, config, gpu).tiles
    return 4 * config.rows * config.columns * tiles * config.split_k * (config.split_k > 1)


KERNELS = (
    Sm80Gemm("sm80.multistage", "wide"),
    Sm80Gemm("sm80.skinny", "skinny"),
    Sm80Gemm("sm80.weight_only", "weight_only"),
)
