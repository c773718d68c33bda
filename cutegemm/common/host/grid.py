"""The one rule for how many CTAs a GEMM launches, and in which order they take the tiles.

The rule is plain arithmetic, so that the cost model can apply it to arrays of configs and of M.
"""

from functools import cache
from math import sqrt
from typing import NamedTuple, TypeVar

from cutegemm.common.host.spec import GemmConfig
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import ceil_div

# A cluster of more than two CTAs must fit in one GPC, and these are the GPCs of an H100 SXM's 132
# SMs. The sizes reproduce `cudaOccupancyMaxActiveClusters`. Other GPUs are assumed to be alike,
# because only speed depends on it.
GPC_SIZES = (18, 18, 16, 16, 16, 16, 16, 8)
MAX_SPLIT_WAVES = 7
# Stream-K: the most equal parts of a tile, the fewest K tiles in one, and how many K tiles'
# time it takes to hand over a part's accumulators.
MAX_STREAM_SPLITS, MIN_STREAM_K_TILES, HANDOVER_K_TILES = 4, 8, 4
MAX_SCALE_WORD_K = 128  # a part of K must start on a word of block scales

Number = TypeVar("Number", int, float)


class Grid(NamedTuple):
    tiles: int
    ctas: int  # the CTAs that are launched for each split of K
    active_ctas: int  # the CTAs of all splits that run at once
    ctas_per_sm: int  # how many of those are on the fullest SM
    waves: int
    fill: float  # the share of the places in those waves that hold a tile
    weight_reads: int  # how many clusters fetch each part of `b`

    def suits_split(self, split_k: int) -> bool:
        """Split K is for filling idle SMs, so more splits allow fewer waves."""
        return (split_k == 1) | (self.waves <= MAX_SPLIT_WAVES // split_k + 1)


class StreamK(NamedTuple):
    """How all clusters share the tiles that are left after some whole waves.

    Each such tile has `splits` clusters with `k_tiles` each, which move along K together and so
    share their loads in L2. The spare clusters take the rest of K, of one tile after another.
    """

    whole_waves: int = 0
    splits: int = 1
    k_tiles: int = 0
    tiles: int = 0  # that are shared
    parts: int = 1  # of each one

    @staticmethod
    def of(count: int, capacity: int, k_tiles: int) -> "StreamK":
        whole_waves = (count - 1) // capacity
        tiles = count - whole_waves * capacity
        most = maximum(minimum(k_tiles // MIN_STREAM_K_TILES, MAX_STREAM_SPLITS), 1)
        splits = minimum(capacity // tiles, most)
        spare = capacity - splits * tiles
        turns = splits * ceil_div(tiles, maximum(spare, 1))
        rest = (k_tiles - turns * HANDOVER_K_TILES) // (turns + 1)
        each = ceil_div(k_tiles - maximum(rest, 0) * (spare > 0), splits)
        return StreamK(whole_waves, splits, each, tiles, splits + (splits * each < k_tiles))


class Clusters(NamedTuple):
    """How a config's clusters cover the output, and how they fit on a GPU."""

    m: int  # the rows of the output that one cluster covers
    n: int
    size: int  # the CTAs that share loads
    split_k: int
    ctas_per_sm: int
    capacity: int  # how many clusters can run at once
    sm_capacity: int  # how many can run with one CTA on each SM
    loops: bool  # a CTA loops over tiles, instead of having one
    stream_k: bool

    @staticmethod
    def of(config: GemmConfig, gpu: Gpu, persistent: bool = True) -> "Clusters":
        extents = config.tile_m * config.cluster[0], config.tile_n * config.cluster[1]
        m, n = extents[:: -1 if config.swap_ab else 1]
        size, splits = config.cluster[0] * config.cluster[1], config.split_k
        return Clusters(
            m,
            n,
            size,
            splits,
            config.ctas_per_sm,
            _max_active_clusters(size * splits, config.ctas_per_sm, gpu.sms),
            _max_active_clusters(size * splits, 1, gpu.sms),
            persistent and splits == 1,
            config.stream_k,
        )

    def grid(self, m: int, n: int, groups: int = 0, batches: int = 1) -> Grid:
        # Only the GPU knows the groups' sizes, and each group may end on a partial tile.
        along_m = ceil_div(m, self.m) + groups
        count = batches * along_m * ceil_div(n, self.n)
        waves, active = ceil_div(count, self.capacity), minimum(count, self.capacity)
        if not groups:  # more persistent CTAs would finish no sooner, and would compete for memory
            active = where(self.loops, ceil_div(count, waves), active)
        active = where(self.stream_k, self.capacity, active)
        return Grid(
            tiles=count * self.size,
            ctas=where(self.loops, active, count) * self.size,
            active_ctas=active * self.size * self.split_k,
            ctas_per_sm=minimum(ceil_div(active, self.sm_capacity), self.ctas_per_sm),
            waves=waves,
            fill=count / (waves * active),
            weight_reads=along_m,
        )


def plan_grid(problem: GemmProblem, config: GemmConfig, gpu: Gpu, persistent: bool = True) -> Grid:
    groups = problem.experts.groups(problem.m) if problem.experts else 0
    clusters = Clusters.of(config, gpu, persistent)
    return clusters.grid(problem.m, problem.n, groups, problem.batch_count)


def plan_stream_k(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> StreamK:
    if not config.stream_k:
        return StreamK()
    clusters = Clusters.of(config, gpu)
    count = plan_grid(problem, config, gpu).tiles // clusters.size
    step = ceil_div(MAX_SCALE_WORD_K, config.tile_k) if problem.b.group else 1
    plan = StreamK.of(count, clusters.capacity, ceil_div(problem.k, step * config.tile_k))
    return plan._replace(k_tiles=step * plan.k_tiles)


def raster_group(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> int:
    """The rows of clusters that the tile order keeps together. A square wave reads the least."""
    height, side = config.tile_m * config.cluster[0], sqrt(gpu.sms * config.tile_m * config.tile_n)
    if problem.experts:
        return max(round(side / height), 1)
    rows = ceil_div(problem.n if config.swap_ab else problem.m, height)
    if config.cluster != (1, 1) and plan_grid(problem, config, gpu).waves == 1:
        # L2 serves neighbours faster if they read alike, so they share what each loads more of.
        return 1 if config.tile_m * config.cluster[0] > config.tile_n * config.cluster[1] else rows
    return ceil_div(rows, max(round(rows * height / side), 1))


def where(condition: bool, x: Number, y: Number) -> Number:
    return y + (x - y) * condition


def minimum(x: Number, y: Number) -> Number:
    return where(x < y, x, y)


def maximum(x: Number, y: Number) -> Number:
    return where(x > y, x, y)


@cache
def _max_active_clusters(size: int, ctas_per_sm: int, sms: int) -> int:
    if size <= 2:
        return max(sms * ctas_per_sm // size, 1)
    return max(sum(gpc * ctas_per_sm // size for gpc in GPC_SIZES) * sms // 132, 1)
