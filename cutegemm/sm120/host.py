"""The GEMMs for compute capability 12 as dispatch sees them."""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Literal

from cutegemm.common.host.cost import Execution, plain_grid, roofline_us
from cutegemm.common.host.gemm import MmaSyncGemm
from cutegemm.common.host.gemv import Gemv
from cutegemm.common.host.limits import has_tma_scales
from cutegemm.common.host.spec import MmaSyncConfig, MmaSyncSpec
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import itemsize

SMEM_KIB = 99

Config = MmaSyncConfig
swapped = partial(MmaSyncConfig, swap_ab=True)
pingpong = partial(MmaSyncConfig, warps=(2, 2), pingpong=True)

# For each kind: the tiles without promotion, then those with it, which needs more registers.
SMALL = [Config(128, 64, 128, (2, 2)), Config(64, 64, 128, (2, 2))]
LARGE = [pingpong(128, 128, 128), pingpong(128, 128, 64), Config(128, 128, 64, (2, 2))]
SKINNY = [swapped(64, 16, 256, (4, 1)), swapped(64, 32, 128, (4, 1))]
FEW_ROWS = [swapped(128, n, 128, (8, 1)) for n in (16, 32)]
FEW_SCALED_ROWS = [swapped(64, n, 128, (4, 1)) for n in (16, 32)]
TILES = {
    "wide": (
        [*LARGE, Config(128, 128, 128, (2, 2)), *SMALL],
        [pingpong(64, 128, 128), *(Config(128, n, 128, (4, 2)) for n in (128, 64)), SMALL[1]],
    ),
    "skinny": (SKINNY, SKINNY),
    "weight_only": (
        [
            *FEW_ROWS,
            *(swapped(128, n, 64, (4, 1)) for n in (64, 128)),
            swapped(128, 128, 64, (4, 1), pingpong=True),
        ],
        [*FEW_ROWS, swapped(64, 64, 128, (4, 1))],
    ),
    "block_scaled": (
        [*LARGE, *SMALL, *FEW_SCALED_ROWS],
        [],
    ),
}
# For MXFP8 with an MXFP4 weight, which is widened in registers.
MIXED_TILES = [
    *FEW_SCALED_ROWS,
    swapped(128, 64, 128, (4, 1)),
    swapped(128, 128, 128, (4, 1), pingpong=True),
]


@dataclass(frozen=True)
class Sm120GemmSpec(MmaSyncSpec):
    is_native: bool  # an H100 lacks the block-scaled MMA, and the `cvt` from FP4

    @property
    def unit_scales(self) -> bool:
        """On GeForce chips, plain FP8 MMA runs at half the rate of the block-scaled kind."""
        return self.is_native and "float8" in self.mma_b.dtype and not self.block_scaled_mma

    @property
    def has_blackwell_cvt(self) -> bool:
        return self.is_native

    @property
    def consumer_warps(self) -> int:
        return self.acc_warps * (1 + self.config.pingpong)

    @property
    def registers(self) -> tuple[int, int]:
        """Of a producer's thread and a consumer's, in ping-pong."""
        return (56, 224) if self.gathers else (40, 232)

    @property
    def epilogue_param_stages(self) -> int:
        return 1 + self.config.pingpong

    @property
    def smem_bytes(self) -> int:
        """Ping-pong gives up a stage for store buffers. Other tiles have them if they fit."""
        return super().smem_bytes + self.config.pingpong * self._store_bytes(32)

    @cached_property
    def store_buffers(self) -> tuple[int, int]:
        spare = 1024 * SMEM_KIB - super().smem_bytes
        widths = [n for n in (self.store_width, 32) if n <= self.store_width]
        for count, width in product((2, 1), widths):
            if count * self._store_bytes(width) <= spare:
                return count, width
        return 0, 0

    @property
    def store_policy(self) -> Literal["direct", "smem", "tma"]:
        return super().store_policy if self.store_buffers[0] else "direct"

    def can_split(self, splits: int) -> bool:
        return not self.config.pingpong and super().can_split(splits)

    def _store_bytes(self, width: int) -> int:
        return self.consumer_warps * 16 * width * itemsize(self.out_dtype)


class Sm120Gemm(MmaSyncGemm):
    module, also_runs_on = "cutegemm.sm120.kernel", ("sm90",)

    def mma_refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        lacks_mma = self.kind == "block_scaled" and not self.is_native(gpu)
        return f"{gpu.arch} has no block-scaled MMA" if lacks_mma else None

    def tiles(self, problem: GemmProblem, gpu: Gpu) -> list[MmaSyncConfig]:
        if self.kind == "block_scaled" and problem.a.bits > problem.b.bits:
            return MIXED_TILES
        promotes = self._promote_k(problem, gpu) > 0
        found = [config for kind in self.tile_kinds for config in TILES[kind][promotes]]
        if self._repeats_scales(problem, gpu):
            swaps = [kind == "skinny" for kind in self.tile_kinds]
            found = [config for config in TILES["block_scaled"][0] if config.swap_ab in swaps]
        # Rows are gathered in lines of 128 bytes.
        return [
            x for x in found if x.tile_k >= 128 or self.kind == "weight_only" or not problem.top_k
        ]

    def smem_kib(self, gpu: Gpu) -> int:
        return SMEM_KIB

    def spec(self, problem: GemmProblem, config: MmaSyncConfig, gpu: Gpu) -> Sm120GemmSpec:
        options = {"fp16_acc": problem.has_fp16_acc, "is_native": self.is_native(gpu)}
        options["tma_scales"] = self.kind == "block_scaled" and has_tma_scales(problem)
        options["fixed_k_order"] = problem.batch_invariant
        spec = Sm120GemmSpec.of(problem, config, self._promote_k(problem, gpu), **options)
        return spec.as_mxfp8() if self._repeats_scales(problem, gpu) else spec

    def launch_us(self, problem: GemmProblem, config: MmaSyncConfig, gpu: Gpu) -> float:
        spec, waves = self.spec(problem, config, gpu), plain_grid(problem, config, gpu).waves
        execution = Execution(
            tiles_per_sm=waves,
            smem_read_bytes=spec.ldmatrix_bytes,
            reduction_us=1.0 * waves,
            hides_epilogue=config.pingpong,
        )
        return roofline_us(problem, spec, config.split_k, gpu, execution)

    def _promote_k(self, problem: GemmProblem, gpu: Gpu) -> int:
        if self._repeats_scales(problem, gpu):
            return 0
        return problem.promote_k(fp8_acc_is_lossy=not self.is_native(gpu))

    def _repeats_scales(self, problem: GemmProblem, gpu: Gpu) -> bool:
        return problem.has_e8m0_scales and self.is_native(gpu)


_gemm = partial(Sm120Gemm, native_on=("sm120", "sm121"))
GEMMS = (
    _gemm("sm120.persistent", "wide"),
    _gemm("sm120.skinny", "skinny"),
    _gemm("sm120.block_scaled", "block_scaled"),
    _gemm("sm120.weight_only", "weight_only"),
    _gemm("sm120.low_rank", "wide", "low_rank"),
    _gemm("sm120.grouped", "wide", "grouped"),
    _gemm("sm120.grouped_block_scaled", "block_scaled", "grouped"),
    _gemm("sm120.grouped_weight_only", "weight_only", "grouped"),
)
KERNELS = *GEMMS, *Gemv.beside(GEMMS[0])
