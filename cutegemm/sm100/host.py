"""The tcgen05 GEMMs as dispatch sees them, and everything that follows from their configs."""

from dataclasses import dataclass, replace
from functools import partial
from math import gcd

from cutegemm.common.host.cost import Execution, plain_grid, roofline_us
from cutegemm.common.host.gemm import CuteGemm
from cutegemm.common.host.gemv import Gemv
from cutegemm.common.host.limits import has_tma_scales
from cutegemm.common.host.spec import ATOM_ROWS, MAX_STAGES, GemmConfig, GemmSpec
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import ceil_div, itemsize

SMEM_BYTES = 227 * 1024
TMEM_COLUMNS = 512  # each of 128 lanes. A CTA has its SM to itself, and allocates them all
MAX_LOAD_COLUMNS = 64  # that an epilogue warp reads from tensor memory at a time
MAX_PROMOTED_COLUMNS = 128  # of accumulators in the registers of the warps that promote
MAX_ACC_STAGES = MAX_WEIGHT_STAGES = 4
TILE_K_BYTES = 128


@dataclass(frozen=True)
class Sm100GemmConfig(GemmConfig):
    @property
    def pair(self) -> bool:
        """Whether two CTAs issue one MMA of 256 rows. Each then loads half of `mma_b`."""
        return self.cluster[0] == 2

    def options(self) -> dict[str, bool]:
        return {"pair": self.pair}


@dataclass(frozen=True)
class Sm100GemmSpec(GemmSpec):
    config: Sm100GemmConfig

    @property
    def acc_warps(self) -> int:
        return 8

    @property
    def load_columns(self) -> int:
        return gcd(self.tile[1], MAX_LOAD_COLUMNS)

    @property
    def epilogue_columns(self) -> int:
        return self.load_columns

    @property
    def transforms(self) -> bool:
        """Whether warps convert the weight, and put it in tensor memory for the MMA."""
        return self.dequantizes or self.widens_fp4

    @property
    def promotes_apart(self) -> bool:
        """Whether warps other than the epilogue's promote. Elsewhere the registers are too few."""
        return bool(self.promote_k) and not (self.transforms or self.grouped or self.gated)

    @property
    def has_blackwell_cvt(self) -> bool:
        return True

    @property
    def registers(self) -> tuple[int, ...]:
        """Of a thread in each warpgroup, or nothing if an equal share is enough."""
        if self.promotes_apart:
            return 80, 80, 56, 40, 112, 112
        if self.transforms:
            return (128, 128, 56, 40, 64, 64) if self.promote_k else (104, 104, 96, 48, 64, 64)
        return (176, 176, 96, 64) if self.promote_k else ()

    @property
    def relays_scales(self) -> bool:
        """Whether the MMA's scales come by `cp.async`, which cannot signal the other CTA."""
        return bool(self.block_scaled_mma) and not self.tma_scales

    @property
    def scale_consumers(self) -> int:
        """The arrivals that free a chunk of scales: one commit, or each warp that reads them."""
        if self.block_scaled_mma:
            return 1
        return 8 * (bool(self.promote_k) + self.dequant_reads_scales)

    def can_split(self, splits: int) -> bool:
        return not self.config.pair and not self.accs_overlap and super().can_split(splits)

    # Tensor memory holds the accumulators, any promoted total, a K tile's scales, and the weight.

    @property
    def scale_atoms(self) -> int:
        """For one word of K: one for `mma_a`, then those of `mma_b`. Each fills 4 columns."""
        return 1 + ceil_div(self.tile[1], ATOM_ROWS)

    @property
    def scale_columns(self) -> int:
        words = self.tile[2] // self.scale_word_k if self.block_scaled_mma else 0
        return 4 * self.scale_atoms * words

    @property
    def weight_columns(self) -> int:
        """Of one K tile."""
        return self.tile[2] * self.mma_b.bits // 32 * self.transforms

    @property
    def acc_columns(self) -> int:
        """Those that the accumulators may take."""
        total = self.tile[1] * bool(self.promote_k)
        return TMEM_COLUMNS - total - self.scale_columns - 2 * self.weight_columns

    @property
    def accs_overlap(self) -> bool:
        """Whether the two accumulators must share some columns, to leave room for the rest."""
        return 2 * self.tile[1] > self.acc_columns

    @property
    def acc_stages(self) -> int:
        """Two accumulators that overlap have one stage, which stands for their shared columns."""
        if self.promote_k:
            return min(self.acc_columns // self.tile[1], MAX_ACC_STAGES)
        return 1 if self.accs_overlap else 2

    @property
    def acc_pitch(self) -> int:
        """A low-rank term that is masked has its own accumulator, after that of the product."""
        return self.tile[1] * (1 + self.masked) - MAX_LOAD_COLUMNS * self.accs_overlap

    @property
    def total_column(self) -> int:
        return self.acc_stages * self.acc_pitch

    @property
    def first_scale_column(self) -> int:
        end = self.total_column if self.promote_k else self.acc_pitch
        return max(end + self.tile[1], 32)

    @property
    def weight_stages(self) -> int:
        """They end with the last column."""
        free = TMEM_COLUMNS - self.first_scale_column - self.scale_columns
        return min(free // self.weight_columns, MAX_WEIGHT_STAGES) if self.transforms else 1

    # Shared memory.

    @property
    def stage_bytes(self) -> int:
        tile_m, tile_n, tile_k = self.tile
        return (
            (tile_m * self.mma_a.bits + tile_n // self.cluster_size * self.mma_b.bits) * tile_k // 8
        )

    @property
    def scale_row(self) -> tuple[int, int]:
        return (
            (ATOM_ROWS, ATOM_ROWS * self.scale_atoms)
            if self.block_scaled_mma
            else super().scale_row
        )

    @property
    def other_smem_bytes(self) -> int:
        return super().other_smem_bytes + 384  # for the barriers of tensor memory and the relay

    @property
    def epilogue_param_stages(self) -> int:
        return 2

    @property
    def store_buffers(self) -> tuple[int, int]:
        return 1, min(self.load_columns, self.out_columns, 128 // itemsize(self.out_dtype))

    @property
    def stages(self) -> int:
        stores = self.acc_warps * 16 * self.store_buffers[1] * itemsize(self.out_dtype)
        available = SMEM_BYTES - self.other_smem_bytes - stores
        return min(available // (self.stage_bytes + self.stage_scale_bytes), MAX_STAGES)


def _tile(tile_n: int, pair: bool = False, swap_ab: bool = False) -> Sm100GemmConfig:
    return Sm100GemmConfig(128, tile_n, TILE_K_BYTES, swap_ab=swap_ab, cluster=(1 + pair, 1))


NARROW = [_tile(n, swap_ab=True) for n in (16, 32, 64)]
SWAPPED = [*NARROW, _tile(128, swap_ab=True), *(_tile(n, True, True) for n in (128, 256))]
MEDIUM = [_tile(64), _tile(128), _tile(128, pair=True)]
TILES = {
    "wide": [*MEDIUM, _tile(192, pair=True), _tile(256), _tile(256, pair=True)],
    "skinny": [*SWAPPED, _tile(192, True, True)],
    "block_scaled": [*SWAPPED, *MEDIUM, _tile(256, pair=True)],
}
# By `tile_n`, the values of K. Narrow tiles are deep, so that the weight comes in long rows.
TRANSFORMING_TILES = {16: 256, 32: 256, 64: 128, 128: 128, 192: 64, 256: 64}


class Sm100Gemm(CuteGemm[Sm100GemmConfig]):
    module = "cutegemm.sm100.kernel"

    def mma_refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        if problem.a.dtype == "int8" and gpu.arch == "sm103":
            return "sm103 has no INT8 in tcgen05"
        return None

    def configs(self, problem: GemmProblem, gpu: Gpu) -> list[Sm100GemmConfig]:
        bits = problem.a.bits
        if self.kind == "weight_only" or bits > problem.b.bits:
            sizes = (
                (n, min(depth, 1024 // problem.b.bits)) for n, depth in TRANSFORMING_TILES.items()
            )
            found = [Sm100GemmConfig(128, *size, swap_ab=True) for size in sizes]
        else:
            tiles = (config for kind in self.tile_kinds for config in TILES[kind])
            found = [replace(config, tile_k=TILE_K_BYTES * 8 // bits) for config in tiles]
        is_4_bit_by_bf16 = problem.b.bits == 4 and problem.a.dtype == "bfloat16"
        if problem.can_round_weight and is_4_bit_by_bf16 and problem.promote_k():
            found += [replace(config, rounded=True) for config in found if config.tile_n >= 128]
        return [config for config in found if self._suits(problem, config)]

    def _suits(self, problem: GemmProblem, config: Sm100GemmConfig) -> bool:
        is_masked = problem.low_rank and problem.low_rank.masked
        if (_promote_k(problem, config) or is_masked) and config.tile_n > MAX_PROMOTED_COLUMNS:
            return False
        has_column_scales = self.kind == "wide" and config.swap_ab and _promote_k(problem, config)
        if problem.experts and has_column_scales and config.tile_n > 64:  # the registers spill
            return False
        if self.kind == "weight_only" and 0 < _promote_k(problem, config) < 128 <= config.tile_n:
            return False  # so do those of several promotions in a wide tile
        # `cp.async` cannot signal the other CTA, and each gathered row takes a part of a register.
        if problem.top_k and (config.pair or (config.swap_ab and config.tile_n > 192)):
            return False
        if self.kind == "block_scaled" and config.tile_k < 128:  # a word of scales covers that
            return False
        # An operand that is contiguous along its rows needs whole strips of 128 bytes.
        return config.tile_n != 192 or (problem.a if config.swap_ab else problem.b).is_k_major

    def spec(self, problem: GemmProblem, config: Sm100GemmConfig, gpu: Gpu) -> Sm100GemmSpec:
        # The MMA can start at the first or the middle row of an atom of scales.
        starts_on_atoms = config.tile_n % 64 == 0 or problem.m <= config.tile_n
        tma_scales = self.kind == "block_scaled" and has_tma_scales(problem) and starts_on_atoms
        spec = Sm100GemmSpec.of(problem, config, _promote_k(problem, config), tma_scales=tma_scales)
        return spec.as_mxfp8() if problem.has_e8m0_scales else spec

    def launch_us(self, problem: GemmProblem, config: Sm100GemmConfig, gpu: Gpu) -> float:
        spec, waves = self.spec(problem, config, gpu), plain_grid(problem, config, gpu).waves
        execution = Execution(
            tiles_per_sm=waves,
            smem_read_bytes=spec.stage_bytes,
            reduction_us=1.0 * waves,
            hides_epilogue=True,
        )
        return roofline_us(problem, spec, config.split_k, gpu, execution)


def _promote_k(problem: GemmProblem, config: Sm100GemmConfig) -> int:
    if config.rounded or problem.has_e8m0_scales:
        return 0
    return problem.promote_k(fp8_acc_is_lossy=False)


_gemm = partial(Sm100Gemm, native_on=("sm100", "sm103", "sm110"))
GEMMS = (
    _gemm("sm100.persistent", "wide"),
    _gemm("sm100.skinny", "skinny"),
    _gemm("sm100.block_scaled", "block_scaled"),
    _gemm("sm100.weight_only", "weight_only"),
    _gemm("sm100.low_rank", "wide", "low_rank"),
    _gemm("sm100.grouped", "wide", "grouped"),
    _gemm("sm100.grouped_block_scaled", "block_scaled", "grouped"),
    _gemm("sm100.grouped_weight_only", "weight_only", "grouped"),
)
KERNELS = *GEMMS, *Gemv.beside(GEMMS[0])
