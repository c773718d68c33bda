"""The Hopper GEMMs as dispatch sees them. `kernel.py` serves all of them."""

from bisect import bisect_left
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import inf
from operator import itemgetter
from typing import cast

import numpy as np

from cutegemm.common.host.gemm import STEP_US, CuteGemm, Ranking
from cutegemm.common.host.gemv import Gemv
from cutegemm.core.gemm import MAX_INPUT_ROWS, GemmProblem, range_end
from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import ceil_div
from cutegemm.sm90.gemm import cost, tiles
from cutegemm.sm90.gemm.config import Sm90GemmConfig, Sm90GemmSpec, spec_of

MAX_ROW_SCALED_INPUT_ROWS = 2  # beyond this, a separate quantiser is at least a tenth faster
# The ends of the ranges of M that are ranked together. Few programs need the second list.
RANGE_ENDS = (
    sorted({range_end(m) for m in (*range(1, 16), *range(16, 2**14 + 1, 16))}),
    sorted({range_end(m) for m in range(2**14 + 256, 2**20 + 1, 256)}),
)


class Sm90Gemm(CuteGemm[Sm90GemmConfig]):
    module, has_tf32 = "cutegemm.sm90.gemm.kernel", True

    def quantizes_a(self, problem: GemmProblem, config: Sm90GemmConfig) -> bool:
        """Each CTA reads all of its part of `a`, and a row's scale needs a pass before that."""
        scale, is_narrowest = problem.a.scale, config.swap_ab and config.tile_n == 16
        if self.kind != "skinny" or not is_narrowest or scale is None:
            return False
        is_by_row = scale.rows and not scale.group
        return problem.m <= (MAX_ROW_SCALED_INPUT_ROWS if is_by_row else MAX_INPUT_ROWS)

    def best(self, problem: GemmProblem, gpu: Gpu) -> tuple[float, Sm90GemmConfig]:
        """A tile that quantises `a` itself saves a launch, which the ranking does not know."""
        microseconds, config = super().best(problem, gpu)
        if problem.m > MAX_INPUT_ROWS or not (launched := self.launched(problem)).unquantized_a:
            return microseconds, config
        if self.quantizes_a(problem, config):
            return microseconds - STEP_US, config
        narrowest = [x for x in self._tiles(launched, gpu) if self.quantizes_a(problem, x)]
        others = (x for tile in narrowest for x in self._splits(launched, tile, gpu))
        times = [(self.estimate_us(problem, x, gpu) - STEP_US, x) for x in others]
        return min([(microseconds, config), *times], key=itemgetter(0))

    def configs(self, problem: GemmProblem, gpu: Gpu) -> list[Sm90GemmConfig]:
        if problem.ragged_k:
            return [tiles.for_ragged_k(problem)]
        found = [x for kind in self.tile_kinds for x in tiles.configs(problem, kind != "wide")]
        is_masked = problem.low_rank and problem.low_rank.masked  # which is slow in ping-pong
        return [config for config in found if not (is_masked and config.pingpong)]

    def spec(self, problem: GemmProblem, config: Sm90GemmConfig, gpu: Gpu) -> Sm90GemmSpec:
        return spec_of(problem, config)

    def launch_us(self, problem: GemmProblem, config: Sm90GemmConfig, gpu: Gpu) -> float:
        if problem.ragged_k:
            problem = replace(problem, k=ceil_div(problem.k, problem.batch_count))
        if config.stream_k and problem.m < tiles.MIN_STREAM_K_ROWS:
            return inf
        return cost.estimate_us(problem, config, gpu)

    def rank(self, problem: GemmProblem, gpu: Gpu) -> Ranking[Sm90GemmConfig]:
        """With arrays, all ranges of M together take little longer than one does without."""
        ends = next((each for each in RANGE_ENDS if problem.m <= each[-1]), None)
        if problem.experts or problem.ragged_k or not ends:
            return super().rank(problem, gpu)
        configs = self.candidates(replace(problem, m=1), gpu)  # one row allows the most splits
        kinds = groupby(configs, lambda config: config.rounded)
        times = np.hstack([cost.estimates_us(problem, list(x), ends, gpu) for _, x in kinds])
        if problem.out_format:
            every_m = replace(problem, m=cast(int, np.array(ends)))
            for column, config in zip(times.T, configs, strict=True):
                column += self.unfused_us(every_m, config, gpu)
        streams = [config.stream_k for config in configs]
        times[: bisect_left(ends, tiles.MIN_STREAM_K_ROWS), streams] = inf
        best = zip(ends, times.min(1).tolist(), times.argmin(1).tolist(), strict=True)
        return {m: (microseconds, configs[index]) for m, microseconds, index in best}


_gemm = partial(Sm90Gemm, native_on=("sm90",))
GEMMS = (
    _gemm("sm90.persistent", "wide"),
    _gemm("sm90.skinny", "skinny"),
    _gemm("sm90.weight_only", "weight_only"),
    _gemm("sm90.low_rank", "wide", "low_rank"),
    _gemm("sm90.grouped", "wide", "grouped"),
    _gemm("sm90.grouped_weight_only", "weight_only", "grouped"),
    _gemm("sm90.grouped_outer", "wide", "ragged_k"),
)
KERNELS = *GEMMS, *Gemv.beside(GEMMS[0])
