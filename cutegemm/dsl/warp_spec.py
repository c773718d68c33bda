"""The config of a kernel that multiplies with `mma.sync`. Plain Python, with no DSL import."""

from dataclasses import dataclass
from typing import ClassVar

from cutegemm.dsl.spec import Spec, describe


@dataclass(frozen=True)
class WarpConfig:
    """Tile rows come from the left operand: `a`, or `b` where the two are swapped."""

    rows: int
    columns: int
    depth: int  # values of K in one pipeline stage
    warps: tuple[int, int]  # that multiply, along rows and columns
    swap: bool = False
    resident: int = 1  # CTAs that fit on an SM together
    stages: int = 2
    split_k: int = 1  # a run-time argument: a change compiles nothing

    cluster: ClassVar[tuple[int, int]] = (1, 1)

    def __str__(self) -> str:
        extras = {
            f"warps={self.warps[0]}x{self.warps[1]} stages={self.stages}": True,
            f"resident={self.resident}": self.resident > 1,
        }
        return describe(self, extras)


@dataclass(frozen=True)
class WarpSpec(Spec):
    config: WarpConfig
    half_sums: bool  # FP16 accumulators
    unit_scales: bool = False  # FP8 goes through sm120's block-scaled MMA, with scales of 1

    @property
    def tile_warps(self) -> int:
        return self.config.warps[0] * self.config.warps[1]

    @property
    def warp_tile(self) -> tuple[int, int]:
        return self.tile[0] // self.config.warps[0], self.tile[1] // self.config.warps[1]

    @property
    def stages(self) -> int:
        return self.config.stages

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.spare_bytes

    @property
    def mma_scales(self) -> bool:
        """Whether the MMA itself applies block scales."""
        return self.packed_scales and not self.expands
