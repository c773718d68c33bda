"""What follows from a config on Ampere and Ada."""

from dataclasses import dataclass

from cutegemm.dsl.warp_spec import WarpSpec

MAX_SPLIT_SUMS = 128 * 64  # larger tiles have too much to write out and read back


@dataclass(frozen=True)
class Variant(WarpSpec):
    @property
    def converts_fp8(self) -> bool:
        return False  # Ada could, but one way for all three chips is one way to test

    @property
    def scale_slots(self) -> int:
        """Scales are copied with the first stage that needs them, so as far ahead."""
        return 1 + -(-(self.stages - 1) // self.chunk_steps)

    def can_split(self, splits: int) -> bool:
        return self.tile[0] * self.tile[1] <= MAX_SPLIT_SUMS
