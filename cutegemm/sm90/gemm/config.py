"""The choices that shape the Hopper GEMM, and everything that follows from them."""

from dataclasses import dataclass, replace
from functools import cached_property

from cutegemm.common.host.spec import CHUNK_WORDS, MAX_STAGES, GemmConfig, GemmSpec
from cutegemm.core.gemm import GemmProblem, is_weight_only
from cutegemm.formats.numeric import itemsize

SM_SMEM_BYTES = 228 * 1024  # the driver keeps 1 KiB of it for each CTA


@dataclass(frozen=True)
class Sm90GemmConfig(GemmConfig):
    consumers: int = 2  # the warpgroups that multiply
    pingpong: bool = False  # the consumers take whole tiles in turn, instead of sharing each one
    max_stages: int = MAX_STAGES  # with fewer, the store buffers get the shared memory

    @property
    def skips_rows(self) -> bool:
        """Whether a warpgroup whose rows are all past M skips its MMAs.

        The test costs 1% on every tile, which clusters along M do not win back.
        """
        return not (self.swap_ab or self.pingpong or self.cluster[0] > 1)

    @property
    def tail_rows(self) -> int:
        """A hybrid tile has a few rows beyond its blocks of 64, which `tail.py` multiplies."""
        return self.tile_m % 64

    def options(self) -> dict[str, bool]:
        return {
            "ping-pong": self.pingpong,
            f"consumers={self.consumers}": self.consumers != 2,
            f"cluster={self.cluster[0]}x{self.cluster[1]}": self.cluster != (1, 1),
            f"stages={self.max_stages}": self.max_stages < MAX_STAGES,
            f"resident={self.ctas_per_sm}": self.ctas_per_sm > 1,
        }


@dataclass(frozen=True)
class Sm90GemmSpec(GemmSpec):
    config: Sm90GemmConfig

    @property
    def consumer_warps(self) -> int:
        return 4 * self.config.consumers

    @property
    def acc_warps(self) -> int:
        return 4 if self.config.pingpong else self.consumer_warps

    @property
    def fragments(self) -> int:
        """The accumulator fragments of 16 rows that each consumer warp holds."""
        return self.tile[0] // (16 * self.acc_warps)

    def mma_n_of(self, width: int) -> int:
        """The width of one wgmma. Promotion needs a second set of registers of this width."""
        return width // 2 if self.promote_k and self.tile[1] > 192 else width

    @property
    def mma_n(self) -> int:
        return self.mma_n_of(self.tile[1])

    @property
    def tail(self) -> "Sm90GemmSpec":
        """A hybrid tile's last rows, as a swapped tile of their own."""
        config = Sm90GemmConfig(self.tile[1], self.config.tail_rows, self.tile[2], swap_ab=True)
        return replace(self, config=config, mma_a=self.mma_b, mma_b=self.mma_a)

    @property
    def can_quantize_out(self) -> bool:
        return super().can_quantize_out and not self.config.tail_rows

    @property
    def preloads_scales(self) -> bool:
        """Whether there are enough registers to read a K tile's scales while its wgmma runs."""
        tile_n, run = self.tile[1], self.mma_b.rows_per_scale(self.tile[1])
        by_row = self.block_scales[0] == self.tile[0]
        scales = (tile_n // 4 if run == 1 else tile_n // run) * (2 if by_row else 1)
        acc = (self.fragments * tile_n + self.mma_n) // 2 + self.config.tail_rows * tile_n // 256
        return acc + scales + 24 <= self.consumer_registers  # 24 for addresses and counters

    @property
    def unroll(self) -> int:
        """Unrolling gives the scales fixed addresses, which gains 2 to 3% on wide tiles.

        More than eight promotions in a row would double the time of a build, for 1% more.
        """
        wide = self.tile[0] * self.tile[1] >= 128 * 160 and not self.config.swap_ab
        if self.config.tail_rows and self.tile[1] == 256:  # it has no registers to spare
            return 1
        if wide and 0 < self.block_scales[1] <= 16 and self.scale_word_k == self.tile[2]:
            return CHUNK_WORDS * self.mma_n // self.tile[1]
        return 1

    @property
    def normalizes_scales(self) -> bool:
        return self.config.rounded and (self.packed_scales or self.mma_a_dtype != "bfloat16")

    @property
    def mma_step(self) -> int:
        """The values of K in one group of wgmmas. A weight is dequantised beside the last group."""
        return min(self.tile[2] // 2, 64) if self.dequantizes else self.tile[2]

    @property
    def drains(self) -> bool:
        """Whether a K tile's wgmmas end with it. A narrow tile gains more from the stage."""
        return bool(self.promote_k) or (self.dequantizes and self.tile[1] <= 64)

    @property
    def prefetches_weights(self) -> bool:
        """Small tiles start beside the previous kernel, and bring their weights into L2 early."""
        is_plain = not (self.grouped or self.low_rank)
        return is_plain and self.config.swap_ab and self.config.ctas_per_sm > 1

    @property
    def launch_registers(self) -> int:
        return 512 // ((self.config.consumers + 1) * self.config.ctas_per_sm) // 8 * 8

    @property
    def producer_registers(self) -> int:
        """A thread that gathers keeps the tokens of every eighth row."""
        rows = self.tile[self.m_mode] * self.gathers
        return 40 if rows <= (128 if self.promote_k else 64) else 56 if rows <= 192 else 72

    @property
    def consumer_registers(self) -> int:
        """What each consumer thread has, once the producers have given up theirs."""
        spare = self.launch_registers * (self.config.consumers + 1) - self.producer_registers
        return min(232, spare // self.config.consumers // 8 * 8)

    @property
    def epilogue_param_stages(self) -> int:
        return 2 if self.config.pingpong else 1

    @cached_property
    def stages(self) -> int:
        def beside(columns: int) -> int:
            """How many stages fit beside store buffers for this many columns."""
            stores = self._store_column_bytes * min(self.out_columns * self.fragments, columns)
            return min((self._available_smem - stores) // self.stage_bytes, self.config.max_stages)

        if self.store_policy != "tma":
            return beside(self.store_buffers[0] * self.store_buffers[1])
        if self.config.pingpong:  # which hides the epilogue
            return beside(32)
        # Wide store buffers gain more than a fifth stage, except in a swapped tile, whose stores
        # are narrow anyway. Small tiles often wait for memory.
        wanted = 5 if self.config.swap_ab and not self.dequantizes else 4
        is_small = self.tile[0] * self.tile[1] <= 128 * 112 and not self.config.swap_ab
        return max(beside(128), min(beside(32), wanted), min(beside(16), 7) * is_small)

    @cached_property
    def store_buffers(self) -> tuple[int, int]:
        tile_n, size = self.out_columns, itemsize(self.out_dtype)
        widths = [n for n in (128, 64, 32) if tile_n % n == 0 and n * size <= 128]
        if self.store_policy != "tma":  # these stores are synchronous, so one buffer is enough
            return int(self.store_policy == "smem"), max(widths, default=16)
        fit = (self._available_smem - self.stages * self.stage_bytes) // self._store_column_bytes
        fit = min(fit, tile_n * self.fragments)
        width = next((n for n in widths if fit >= min(2 * n, tile_n)), max(32 // size, 16))
        return fit // width, width

    def can_split(self, splits: int) -> bool:
        return not self.config.pingpong and super().can_split(splits)

    @cached_property
    def _available_smem(self) -> int:
        """The shared memory that is left for the stages and the store buffers."""
        return SM_SMEM_BYTES // self.config.ctas_per_sm - 1024 - self.other_smem_bytes

    @cached_property
    def _store_column_bytes(self) -> int:
        """What one more column in every warp's store buffers costs."""
        return self.consumer_warps * 16 * itemsize(self.out_dtype)


def spec_of(problem: GemmProblem, config: Sm90GemmConfig) -> Sm90GemmSpec:
    return Sm90GemmSpec.of(problem, config, 0 if config.rounded else problem.promote_k())


def mainloop_kind(problem: GemmProblem, rounded: bool = False) -> str:
    """Each kind of main loop has its own tile shapes and its own fitted costs."""
    if is_weight_only(problem.a, problem.b):
        if problem.has_fp8_a:
            return "fast_fp8_weight_only" if rounded else "fp8_weight_only"
        return "promoted_weight_only" if problem.promote_k() and not rounded else "weight_only"
    if not problem.promote_k():
        return "plain"
    return "block_scaled" if problem.a.group or problem.b.group else "promoted"
