"""The tcgen05 GEMMs as dispatch sees them, and everything that follows from their configs."""

from dataclasses import dataclass, replace
from math import gcd

from cutegemm.common.host.cost import roofline_us
from cutegemm.common.host.gemm import CuteGemm
from cutegemm.common.host.spec import MAX_STAGES, GemmConfig, GemmSpec
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import ceil_div, itemsize

SMEM_BYTES = 227 * 1024
TMEM_COLUMNS = 512  # each of 128 lanes. A CTA has its SM to itself, and allocates them all
MAX_LOAD_COLUMNS = 64  # that an epilogue warp reads from tensor memory at a time
MAX_PROMOTED_COLUMNS = 128  # of accumulators in the epilogue warps' registers
ATOM_ROWS = 128  # the MMA takes scales in atoms of 128 words, and each atom fills 4 columns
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
        return self.tile[1] if self.promote_k else self.load_columns

    def can_split(self, splits: int) -> bool:
        """Splits exchange accumulators in registers, so a warp must hold all of its own."""
        in_registers = self.epilogue_columns == self.tile[1]
        return in_registers and not self.config.pair and super().can_split(splits)

    # Tensor memory holds the accumulators, and then one K tile's scales.

    @property
    def scale_atoms(self) -> int:
        """The atoms for one word of K: one for `mma_a`, and then those of `mma_b`."""
        return 1 + ceil_div(self.tile[1], ATOM_ROWS)

    @property
    def scale_columns(self) -> int:
        return 4 * self.scale_atoms * self.tile[2] // self.scale_word_k if self.packed_scales else 0

    @property
    def accs_overlap(self) -> bool:
        """Whether the two accumulators must share some columns, to leave room for the scales."""
        return 2 * self.tile[1] + self.scale_columns > TMEM_COLUMNS

    @property
    def acc_stages(self) -> int:
        """Two accumulators that overlap have one stage, which stands for their shared columns."""
        return 1 if self.accs_overlap else 4 if self.promote_k else 2

    @property
    def acc_pitch(self) -> int:
        return self.tile[1] - MAX_LOAD_COLUMNS * self.accs_overlap

    @property
    def first_scale_column(self) -> int:
        return max(self.acc_pitch + self.tile[1], 32)

    # Shared memory.

    @property
    def stage_bytes(self) -> int:
        tile_m, tile_n, tile_k = self.tile
        return (tile_m + tile_n // self.cluster_size) * tile_k * self.mma_a.bits // 8

    @property
    def scale_row(self) -> tuple[int, int]:
        return (
            (ATOM_ROWS, ATOM_ROWS * self.scale_atoms) if self.packed_scales else super().scale_row
        )

    @property
    def other_smem_bytes(self) -> int:
        return super().other_smem_bytes + 256  # for the barriers of the accumulators and the relay

    @property
    def epilogue_param_stages(self) -> int:
        return 2

    @property
    def store_buffers(self) -> tuple[int, int]:
        return 1, min(self.load_columns, self.out_columns, 128 // itemsize(self.out_dtype))

    @property
    def stages(self) -> int:
        stores = self.acc_warps * 16 * self.store_buffers[1] * itemsize(self.out_dtype)
        return min((SMEM_BYTES - self.other_smem_bytes - stores) // self.stage_bytes, MAX_STAGES)


def _tile(tile_n: int, pair: bool = False, swap_ab: bool = False) -> Sm100GemmConfig:
    return Sm100GemmConfig(128, tile_n, TILE_K_BYTES, swap_ab=swap_ab, cluster=(1 + pair, 1))


NARROW = [_tile(n, swap_ab=True) for n in (16, 32, 64)]
MEDIUM = [_tile(64), _tile(128), _tile(128, pair=True)]
TILES = {
    "wide": [*MEDIUM, _tile(192, pair=True), _tile(256, pair=True)],
    "skinny": NARROW,
    "block_scaled": [*NARROW, *MEDIUM, _tile(256, pair=True)],
}


class Sm100Gemm(CuteGemm[Sm100GemmConfig]):
    module, native_on = "cutegemm.sm100.kernel", ("sm100", "sm103", "sm110")

    def mma_refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        if problem.a.dtype == "int8" and gpu.arch == "sm103":
            return "sm103 has no INT8 in tcgen05"
        return None

    def configs(self, problem: GemmProblem, gpu: Gpu) -> list[Sm100GemmConfig]:
        def suits(config: Sm100GemmConfig) -> bool:
            if problem.promote_k(fp8_acc_is_lossy=False):
                return config.tile_n <= MAX_PROMOTED_COLUMNS
            # An operand that is contiguous along its rows needs whole strips of 128 bytes.
            return config.tile_n != 192 or problem.b.is_k_major

        tile_k = TILE_K_BYTES * 8 // problem.a.bits
        return [replace(config, tile_k=tile_k) for config in TILES[self.kind] if suits(config)]

    def spec(self, problem: GemmProblem, config: Sm100GemmConfig, gpu: Gpu) -> Sm100GemmSpec:
        return Sm100GemmSpec.of(problem, config, problem.promote_k(fp8_acc_is_lossy=False))

    def launch_us(self, problem: GemmProblem, config: Sm100GemmConfig, gpu: Gpu) -> float:
        spec, waves = self.spec(problem, config, gpu), self.grid(problem, config, gpu).waves
        return roofline_us(
            problem, spec, config.split_k, gpu, tiles_per_sm=waves,
            smem_read_bytes=spec.stage_bytes, reduction_us=1.0 * waves, hides_epilogue=True,
        )  # fmt: skip


KERNELS = (
    Sm100Gemm("sm100.persistent", "wide"),
    Sm100Gemm("sm100.skinny", "skinny"),
    Sm100Gemm("sm100.block_scaled", "block_scaled"),
)
