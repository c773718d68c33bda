"""The choices that shape the Hopper kernel, and all that follows from them."""

from dataclasses import dataclass
from functools import cached_property

from cutegemm.core.gemm import BITS
from cutegemm.dsl.spec import CHUNK_WORDS, MAX_STAGES, Spec, describe

SM_SHARED_BYTES = 228 * 1024  # the driver keeps 1 KiB of it for each CTA
PRODUCER_REGISTERS = 40
MAX_EXPERTS = 1024  # each has two words of shared memory


@dataclass(frozen=True)
class Config:
    """Tile rows come from the left operand: `a`, or `b` where the two are swapped."""

    rows: int
    columns: int
    depth: int  # values of K in one pipeline stage
    consumers: int = 2  # warpgroups that multiply
    cluster: tuple[int, int] = (1, 1)  # CTAs that share loads, along rows and columns
    swap: bool = False
    pingpong: bool = False  # consumers take whole tiles in turn, instead of sharing each
    resident: int = 1  # CTAs that fit on an SM together
    split_k: int = 1  # a run-time argument: a change compiles nothing

    @property
    def skips_rows(self) -> bool:
        """Whether a warpgroup whose rows are past M sits its tile out.

        Finding out costs 1% on every tile, which clusters along M do not win back.
        """
        return not (self.swap or self.pingpong or self.cluster[0] > 1)

    def __str__(self) -> str:
        extras = {
            "ping-pong": self.pingpong,
            f"consumers={self.consumers}": self.consumers != 2,
            f"cluster={self.cluster[0]}x{self.cluster[1]}": self.cluster != (1, 1),
            f"resident={self.resident}": self.resident > 1,
        }
        return describe(self, extras)


@dataclass(frozen=True)
class Variant(Spec):
    config: Config

    @property
    def tile_warps(self) -> int:
        return 4 if self.config.pingpong else 4 * self.config.consumers

    @property
    def slabs(self) -> int:
        """Slabs of 16 rows that each of those warps holds."""
        return self.config.rows // (16 * self.tile_warps)

    @property
    def mma_columns(self) -> int:
        """The width of one wgmma. Promotion needs a second set of registers this wide."""
        too_wide = self.promote_every and self.config.columns > 192
        return self.config.columns // 2 if too_wide else self.config.columns

    @property
    def holds_scales(self) -> bool:
        """Whether there are registers to read a step's scales ahead, while its wgmma runs."""
        columns, run = self.tile[1], self.right.scale_run(self.tile[1])
        by_row = self.left.scale_entries(self.tile[0]) == self.tile[0]
        products = (columns // 4 if run == 1 else columns // run) * (2 if by_row else 1)
        sums = (self.slabs * columns + self.mma_columns) // 2
        return sums + products + 24 <= self.consumer_registers  # 24 for addresses and counters

    @property
    def unroll(self) -> int:
        """Unrolling gives the scales fixed addresses, which is worth 2 to 3% on wide tiles.

        More than eight promotions in a row would double the time of a build, for 1% more.
        """
        wide = self.tile[0] * self.tile[1] >= 128 * 160 and not self.config.swap
        few_scales = 0 < self.right.scale_entries(self.tile[1]) <= 16
        if wide and few_scales and self.word_k == self.tile[2]:
            return CHUNK_WORDS * self.mma_columns // self.tile[1]
        return 1

    @property
    def warms_weights(self) -> bool:
        return self.config.swap and self.config.resident > 1

    @property
    def launch_registers(self) -> int:
        return 512 // ((self.config.consumers + 1) * self.config.resident) // 8 * 8

    @property
    def consumer_registers(self) -> int:
        """What each consumer thread has, once the producers have given up theirs."""
        spare = self.launch_registers * (self.config.consumers + 1) - PRODUCER_REGISTERS
        return min(232, spare // self.config.consumers // 8 * 8)

    @property
    def vector_slots(self) -> int:
        return 2 if self.config.pingpong else 1

    @cached_property
    def _room(self) -> int:
        """Shared memory for the stages and the store buffers."""
        return SM_SHARED_BYTES // self.config.resident - 1024 - self.spare_bytes

    @cached_property
    def _column_bytes(self) -> int:
        """What one more column in every warp's store buffers costs."""
        return 4 * self.config.consumers * 16 * BITS[self.out_dtype] // 8

    @cached_property
    def stages(self) -> int:
        def beside(columns: int) -> int:
            """How many stages fit beside store buffers for this many columns."""
            stores = self._column_bytes * min(self.config.columns * self.slabs, columns)
            return min((self._room - stores) // self.stage_bytes, MAX_STAGES)

        # Unless ping-pong hides the epilogue, wide store buffers pay more than a fifth stage.
        return beside(32) if self.config.pingpong else max(beside(128), min(beside(32), 4))

    @cached_property
    def store_shape(self) -> tuple[int, int]:
        """How many store buffers each warp has, and how many columns each holds."""
        columns = self.config.columns
        fit = (self._room - self.stages * self.stage_bytes) // self._column_bytes
        fit = min(fit, columns * self.slabs)
        widths = [n for n in (64, 32) if columns % n == 0 and n * BITS[self.out_dtype] <= 1024]
        width = next((n for n in widths if fit >= min(2 * n, columns)), 16)
        return fit // width, width

    def can_split(self, splits: int) -> bool:
        return super().can_split(splits) and not self.config.pingpong


@dataclass(frozen=True)
class LowRankVariant(Variant):
    masked: bool

    @property
    def warms_weights(self) -> bool:
        return False

    def can_split(self, splits: int) -> bool:
        return super().can_split(splits) and not self.masked


@dataclass(frozen=True)
class GroupedVariant(Variant):
    """It has a table of the groups, and one store buffer for each warp."""

    table_bytes = 8 * (MAX_EXPERTS + 2)

    @property
    def warms_weights(self) -> bool:
        return False

    @cached_property
    def store_shape(self) -> tuple[int, int]:
        fits = (n for n in (64, 32, 16) if n * BITS[self.out_dtype] <= 1024)
        return 1, next(n for n in fits if self.config.columns % n == 0)

    @cached_property
    def stages(self) -> int:
        others = self.table_bytes + self._column_bytes * self.store_shape[1]
        return min((self._room - others) // self.stage_bytes, MAX_STAGES)

    def can_split(self, splits: int) -> bool:
        return False
