"""The Ampere and Ada GEMMs as dispatch sees them."""

from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Literal

from cutegemm.common.host.cost import Execution, plain_grid, roofline_us
from cutegemm.common.host.gemm import MmaSyncGemm
from cutegemm.common.host.gemv import Gemv
from cutegemm.common.host.spec import FLAG_BYTES, MmaSyncConfig, MmaSyncSpec
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import ceil_div

WORKSPACE_BYTES = 32 * 2**20
HANDOVER_US = 1.0  # for each split of K
LARGE_STAGE_COST = 1.08  # as measured on an H100, beside the same tile with half the K
MAX_SPLIT_ACC = 128 * 64  # a larger tile has too much to write out and read back

Config = MmaSyncConfig
swapped = partial(MmaSyncConfig, swap_ab=True)

# For each kind: the tiles without promotion, then those with it, which needs more registers.
SMALL = [Config(64, 128, 128, (2, 2)), Config(64, 64, 128, (2, 2), ctas_per_sm=2)]
SKINNY = [swapped(64, 16, 256, (4, 1), ctas_per_sm=2), swapped(64, 32, 128, (4, 1), ctas_per_sm=2)]
FEW_ROWS = [swapped(128, n, 128, (4, 1), ctas_per_sm=2) for n in (16, 32)]
TILES = {
    "wide": (
        [
            Config(128, 256, 128, (2, 4)),
            Config(128, 256, 64, (2, 4)),
            Config(128, 128, 64, (2, 2), ctas_per_sm=2),
            *SMALL,
        ],
        [Config(128, 128, 128, (4, 2)), *SMALL],
    ),
    "skinny": (SKINNY, SKINNY),
    "weight_only": (
        [
            *FEW_ROWS,
            *(swapped(128, n, 64, (4, 1), ctas_per_sm=2) for n in (64, 128)),
            swapped(256, 128, 64, (8, 1)),
        ],
        [*FEW_ROWS, swapped(128, 64, 128, (8, 1)), swapped(128, 128, 128, (4, 2))],
    ),
}


@dataclass(frozen=True)
class Sm80GemmSpec(MmaSyncSpec):
    @property
    def run_k(self) -> int:
        """On Ampere, the widest tiles have no registers for whole runs of the weight."""
        has_registers = self.tile[1] < 128 and not self.fixed_k_order
        return super().run_k if self.has_fp8_cvt or has_registers else 0

    @property
    def has_stmatrix(self) -> bool:
        return False

    @property
    def store_policy(self) -> Literal["direct", "smem"]:
        return "direct" if self.mma_a.gated else "smem"

    @property
    def store_buffers(self) -> tuple[int, int]:
        """They take the place of the stages, after the main loop."""
        return 1, self.store_width

    @property
    def scale_stages(self) -> int:
        """Scales are copied with the first stage that needs them, so they run as far ahead."""
        return 1 + ceil_div(self.stages - 1, self.chunk_k_tiles)

    def can_split(self, splits: int) -> bool:
        return self.tile[0] * self.tile[1] <= MAX_SPLIT_ACC and self.has_uniform_k


class Sm80Gemm(MmaSyncGemm):
    module, persistent = "cutegemm.sm80.kernel", False
    also_runs_on = ("sm90", "sm100", "sm103", "sm110", "sm120", "sm121")

    def mma_refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        if problem.has_fp8_a and not gpu.has_fp8:
            return f"{gpu.arch} has no FP8 MMA; keep a in BF16 or FP16"
        return None

    def tiles(self, problem: GemmProblem, gpu: Gpu) -> list[MmaSyncConfig]:
        return [x for kind in self.tile_kinds for x in TILES[kind][problem.promote_k() > 0]]

    def spec(self, problem: GemmProblem, config: MmaSyncConfig, gpu: Gpu) -> Sm80GemmSpec:
        options = {"fp16_acc": problem.has_fp16_acc, "has_fp8_cvt": gpu.has_fp8, "has_pdl": False}
        options["fixed_k_order"] = problem.batch_invariant
        return Sm80GemmSpec.of(problem, config, problem.promote_k(), **options)

    def can_split(self, problem: GemmProblem, config: MmaSyncConfig, gpu: Gpu) -> bool:
        dequantized_a = 2 * problem.m * problem.k  # which may be in a workspace too
        return (
            self.spec(problem, config, gpu).can_split(config.split_k)
            and self.grid(problem, config, gpu).tiles * config.split_k <= 4 * gpu.sms
            and self.workspace_bytes(problem, config, gpu) + dequantized_a <= WORKSPACE_BYTES
        )

    def workspace_bytes(self, problem: GemmProblem, config: MmaSyncConfig, gpu: Gpu) -> int:
        parts = self.grid(problem, config, gpu).tiles * config.split_k
        size = 4 * config.tile_m * config.tile_n + FLAG_BYTES * prod(config.warps)
        return size * parts if config.split_k > 1 else 0

    def launch_us(self, problem: GemmProblem, config: MmaSyncConfig, gpu: Gpu) -> float:
        spec, splits = self.spec(problem, config, gpu), config.split_k
        tiles_per_sm = ceil_div(plain_grid(problem, config, gpu).tiles * splits, gpu.sms)
        handicap = LARGE_STAGE_COST if spec.stage_bytes > 32 * 1024 else 1
        if not spec.has_fp8_cvt and 0 < spec.promote_k < 128 <= config.tile_n:
            handicap = 2  # its registers spill
        execution = Execution(
            tiles_per_sm=tiles_per_sm,
            ctas_per_sm=min(tiles_per_sm, config.ctas_per_sm),
            smem_read_bytes=spec.ldmatrix_bytes,
            reduction_us=HANDOVER_US * splits,
        )
        return handicap * roofline_us(problem, spec, splits, gpu, execution)


_gemm = partial(Sm80Gemm, native_on=("sm80", "sm86", "sm89"))
GEMMS = (
    _gemm("sm80.multistage", "wide"),
    _gemm("sm80.skinny", "skinny"),
    _gemm("sm80.weight_only", "weight_only"),
    _gemm("sm80.low_rank", "wide", "low_rank"),
    _gemm("sm80.grouped", "wide", "grouped"),
    _gemm("sm80.grouped_weight_only", "weight_only", "grouped"),
)
KERNELS = *GEMMS, *Gemv.beside(GEMMS[0])
