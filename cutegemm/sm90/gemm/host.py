"""The Hopper GEMMs as dispatch sees them. `kernel.py` serves all of them."""

from dataclasses import replace
from itertools import groupby
from math import inf, prod
from statistics import NormalDist
from typing import cast

import numpy as np

from cutegemm.common.host.gemm import CuteGemm, Ranking
from cutegemm.common.host.spec import MAX_GROUPS
from cutegemm.core.gemm import MAX_INPUT_ROWS, GemmProblem, range_end
from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import ceil_div
from cutegemm.sm90.gemm import cost, tiles
from cutegemm.sm90.gemm.config import Sm90GemmConfig, Sm90GemmSpec, spec_of
from cutegemm.sm90.gemm.gemv import Sm90Gemv

SKEW = 0.05  # how much groups are taken to differ in size, beyond what chance gives
MAX_ROW_SCALED_INPUT_ROWS = 2  # beyond this, a separate quantiser is at least a tenth faster
RANGE_ENDS = sorted({range_end(m) for m in (*range(1, 16), *range(16, 2**14 + 1, 16))})


class Sm90Gemm(CuteGemm[Sm90GemmConfig]):
    module, native_on, has_tf32 = "cutegemm.sm90.gemm.kernel", ("sm90",), True

    def quantizes_a(self, problem: GemmProblem, config: Sm90GemmConfig) -> bool:
        """Each CTA reads all of its part of `a`, and a row's scale needs a pass before that."""
        scale, is_narrowest = problem.a.scale, config.swap_ab and config.tile_n == 16
        if self.kind != "skinny" or not is_narrowest or scale is None:
            return False
        is_by_row = scale.rows and not scale.group
        return problem.m <= (MAX_ROW_SCALED_INPUT_ROWS if is_by_row else MAX_INPUT_ROWS)

    def family(self, problem: GemmProblem, config: Sm90GemmConfig) -> str | None:
        return f"{super().family(problem, config)}{', rounded' * config.rounded}"

    def configs(self, problem: GemmProblem, gpu: Gpu) -> list[Sm90GemmConfig]:
        return tiles.configs(problem, swap_ab=self.kind != "wide")

    def spec(self, problem: GemmProblem, config: Sm90GemmConfig, gpu: Gpu) -> Sm90GemmSpec:
        return spec_of(problem, config)

    def launch_us(self, problem: GemmProblem, config: Sm90GemmConfig, gpu: Gpu) -> float:
        worthwhile = tiles.is_worth_a_build(problem, config)
        return cost.estimate_us(problem, config, gpu) if worthwhile else inf

    def rank(self, problem: GemmProblem, gpu: Gpu) -> Ranking[Sm90GemmConfig]:
        """With arrays, all ranges of M together take little longer than one does without."""
        if problem.experts or problem.m > RANGE_ENDS[-1]:
            return super().rank(problem, gpu)
        configs = self.candidates(replace(problem, m=1), gpu)  # one row allows the most splits
        kinds = groupby(configs, lambda config: config.rounded)
        times = np.hstack([cost.estimates_us(problem, list(x), RANGE_ENDS, gpu) for _, x in kinds])
        if problem.out_format:
            every_m = replace(problem, m=cast(int, np.array(RANGE_ENDS)))
            for column, config in zip(times.T, configs, strict=True):
                column += self.unfused_us(every_m, config, gpu)
        costly = set(tiles.many_row_configs(problem))
        times[: RANGE_ENDS.index(tiles.MANY_ROWS) + 1, [x.unsplit in costly for x in configs]] = inf
        best = zip(RANGE_ENDS, times.min(1).tolist(), times.argmin(1).tolist(), strict=True)
        return {m: (microseconds, configs[index]) for m, microseconds, index in best}


class Sm90LowRankGemm(Sm90Gemm):
    extension, has_tf32 = "low_rank", False

    def mma_refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        if problem.n % 8:
            return "N must be a multiple of 8, so that TMA can read the low-rank factor"
        return None if problem.a.is_k_major else "a must be contiguous along K, as s is"

    def configs(self, problem: GemmProblem, gpu: Gpu) -> list[Sm90GemmConfig]:
        configs = tiles.configs(problem, swap_ab=False) + tiles.configs(problem, swap_ab=True)
        if problem.low_rank and problem.low_rank.masked:
            # A tile must start on a whole word of the mask, and ping-pong is slow to apply it.
            return [x for x in configs if not (x.swap_ab or x.pingpong or x.tile_n % 32)]
        return configs


class Sm90GroupedGemm(Sm90Gemm):
    extension, has_tf32 = "grouped", False

    def mma_refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        a, experts = problem.a, problem.experts
        assert experts is not None
        if (problem.m if experts.id_dtype else experts.count) > MAX_GROUPS:
            return f"it takes at most {MAX_GROUPS} experts"
        if experts.top_k and not (a.is_k_major and a.pitch < 2**29):
            return "it gathers only rows that are contiguous"
        if a.descriptor.microscaled or (a.scale and a.scale.rows > 1):
            return f"a group may start inside a block of {a.format}'s scales"
        return None

    def configs(self, problem: GemmProblem, gpu: Gpu) -> list[Sm90GemmConfig]:
        """Larger clusters could not fill the GPU."""
        configs = tiles.configs(problem, swap_ab=False) + tiles.configs(problem, swap_ab=True)
        if problem.top_k:  # gathered rows cannot be multicast
            configs = list(dict.fromkeys(map(_without_shared_rows, configs)))
        return [config for config in configs if prod(config.cluster) <= 2]

    def launch_us(self, problem: GemmProblem, config: Sm90GemmConfig, gpu: Gpu) -> float:
        """It is estimated as one product: tall if the groups have many rows, and otherwise wide."""
        assert problem.experts is not None
        extents = config.tile_m * config.cluster[0], config.tile_n * config.cluster[1]
        cluster_m, cluster_n = extents[:: -1 if config.swap_ab else 1]
        groups = problem.experts.groups(problem.m)
        rows = ceil_div(problem.m, groups)
        if 2 * rows <= cluster_m:
            n = groups * cluster_n * ceil_div(problem.n, cluster_n)
            stand_in = replace(problem, m=rows, n=n, experts=replace(problem.experts, count=1))
        else:
            sizes = NormalDist(rows, rows**0.5 + SKEW * rows)
            whole = max(int(rows - 3 * sizes.stdev) // cluster_m, 0)  # tiles that every group has
            more = range(whole * cluster_m, int(rows + 3 * sizes.stdev), cluster_m)
            tiles_each = whole + sum(1 - sizes.cdf(start) for start in more)
            stand_in = replace(problem, m=round(groups * tiles_each) * cluster_m)
        return cost.estimate_us(stand_in, config, gpu)


def _without_shared_rows(config: Sm90GemmConfig) -> Sm90GemmConfig:
    return config if config.cluster[not config.swap_ab] == 1 else replace(config, cluster=(1, 1))


KERNELS = (
    Sm90Gemm("sm90.persistent", "wide"),
    Sm90Gemm("sm90.skinny", "skinny"),
    Sm90Gemm("sm90.weight_only", "weight_only"),
    Sm90Gemv("sm90.gemv", "weight_only"),
    Sm90LowRankGemm("sm90.low_rank", "wide"),
    Sm90GroupedGemm("sm90.grouped", "wide"),
    Sm90GroupedGemm("sm90.grouped_weight_only", "weight_only"),
)
