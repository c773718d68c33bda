"""The Hopper kernels for LoRA's low-rank step and for groups of rows, as dispatch sees them."""

from dataclasses import replace
from math import inf, sqrt

from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Launch
from cutegemm.formats.numeric import ceil_div
from cutegemm.jit.cache import load
from cutegemm.native import launch
from cutegemm.native.sides import is_k_major, is_micro
from cutegemm.sm90 import tiles
from cutegemm.sm90.config import MAX_EXPERTS, Config
from cutegemm.sm90.gemm import Sm90Gemm
from cutegemm.sm90.variants import variant_of

FEW_ROWS = 256


class Extension(Sm90Gemm):
    def shapes(self, problem: GemmProblem, gpu: Gpu) -> list[Config]:
        both = tiles.shapes(problem, swap=False) + tiles.shapes(problem, swap=True)
        return [config for config in both if self.fits(problem, config)]

    def fits(self, problem: GemmProblem, config: Config) -> bool:
        raise NotImplementedError

    def family(self, problem: GemmProblem, config: Config) -> None:
        """Every sm90 GPU has the H100's chip, and the self-check knows plain products only."""


class LowRank(Extension):
    extension, module = "low_rank", "low_rank_kernel"

    def mma_refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        return None if is_k_major(problem.a) else "a must be contiguous along K, as s is"

    def fits(self, problem: GemmProblem, config: Config) -> bool:
        """A tile starts on a whole word of a mask, which ping-pong is slow to apply."""
        is_masked = problem.low_rank and problem.low_rank.masked
        return not (is_masked and (config.swap or config.pingpong or config.columns % 32))


class Grouped(Extension):
    extension, module = "grouped", "grouped_kernel"

    def mma_refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        a, experts = problem.a, problem.experts
        assert experts is not None
        if experts.count > MAX_EXPERTS:
            return f"it takes at most {MAX_EXPERTS} experts"
        if is_micro(a) or (a.scale and a.scale.rows > 1):
            return f"a group may start inside a block of {a.format}'s scales"
        if not experts.strides[0] or experts.strides[0] * max(problem.b.bits // 8, 1) % 16:
            return "the experts' weights must lie a multiple of 16 bytes apart"
        return None

    def fits(self, problem: GemmProblem, config: Config) -> bool:
        # Larger clusters could not fill the GPU, and its stores know one slab to a warp.
        variant = variant_of(problem, config)
        return variant.slabs == 1 and variant.ctas <= 2 and config.consumers <= 2

    def price(self, problem: GemmProblem, config: Config, gpu: Gpu) -> float:
        """As one plain product: tall where groups have many rows, and wide where they have few."""
        assert problem.experts is not None
        used, (height, width) = min(problem.experts.count, problem.m), _block(config)
        rows = ceil_div(problem.m, used)
        if rows > FEW_ROWS:  # a group's last tile is half empty, on average
            if config.swap and self.role != "weight_only":
                return inf  # its stores are narrow, which costs more than a closer fit saves
            return super().price(replace(problem, m=problem.m + used * height // 2), config, gpu)
        n = used * width * ceil_div(problem.n, width)
        return super().price(replace(problem, m=rows, n=n), config, gpu)

    def bind_gemm(self, problem: GemmProblem, config: Config, gpu: Gpu) -> Launch:
        """Only the GPU knows the groups' sizes, so the grid is for the most tiles there can be."""
        assert problem.experts is not None
        rows, columns = _block(config)
        most = (ceil_div(problem.m, rows) + problem.experts.count) * ceil_div(problem.n, columns)
        size = config.cluster[0] * config.cluster[1]
        ctas = size * min(most, max(gpu.sms * config.resident // size, 1))
        band = max(
            round(sqrt(gpu.sms * config.rows * config.columns) / (rows, columns)[config.swap]), 1
        )
        return launch.bind(load(self.build(problem, config, gpu)), problem, ctas, 1, band)


def _block(config: Config) -> tuple[int, int]:
    """What a cluster covers of M and of N."""
    down, across = config.rows * config.cluster[0], config.columns * config.cluster[1]
    return (across, down) if config.swap else (down, across)


KERNELS = (
    LowRank("sm90.low_rank", "wide"),
    Grouped("sm90.grouped", "wide"),
    Grouped("sm90.grouped_weight_only", "weight_only"),
)
