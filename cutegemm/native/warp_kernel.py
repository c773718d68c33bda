"""What the back ends that multiply with `mma.sync` share on the host."""

from collections.abc import Iterator
from dataclasses import replace

from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.dsl.warp_spec import WarpConfig, WarpSpec
from cutegemm.native.kernel import CuteGemm

MAX_STAGES = 6


class WarpGemm(CuteGemm):
    def tiles(self, problem: GemmProblem, gpu: Gpu) -> list[WarpConfig]:
        """Depths count bytes of the left operand, or values where that is a weight to widen."""
        raise NotImplementedError

    def spec(self, problem: GemmProblem, config: WarpConfig, gpu: Gpu) -> WarpSpec:
        raise NotImplementedError

    def shared_kib(self, gpu: Gpu) -> int:
        return gpu.shared_kib

    def shapes(self, problem: GemmProblem, gpu: Gpu) -> Iterator[WarpConfig]:
        """Each tile that fits, with as many stages as fit."""
        for tile in self.tiles(problem, gpu):
            if self.role != "weight_only":
                tile = replace(tile, depth=tile.depth * 8 // problem.a.bits)
            # The driver keeps 1 KiB of an SM's shared memory for each CTA.
            room = 1024 * (self.shared_kib(gpu) + 1) // tile.resident - 1024
            for stages in range(MAX_STAGES, 1, -1):
                config = replace(tile, stages=stages)
                if self.spec(problem, config, gpu).shared_bytes <= room:
                    yield config
                    break


def read_bytes(spec: WarpSpec) -> float:
    """What all warps read from shared memory in one step. A weight is read a pair at a time."""
    rows, columns = spec.warp_tile
    left = spec.right.bits if spec.expands else spec.left.bits
    return spec.tile_warps * (rows * left + columns * spec.right.bits) * spec.tile[2] / 8
