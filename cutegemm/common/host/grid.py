"""The one rule for how many CTAs a GEMM launches, and in which order they take the tiles."""

from functools import cache
from math import sqrt
from typing import NamedTuple

from cutegemm.common.host.spec import GemmConfig
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import ceil_div

# A cluster of more than two CTAs must fit in one GPC, and these are the GPCs of an H100 SXM's 132
# SMs. The sizes reproduce `cudaOccupancyMaxActiveClusters`. Other GPUs are assumed to be alike,
# because only speed depends on it.
GPC_SIZES = (18, 18, 16, 16, 16, 16, 16, 8)


class Grid(NamedTuple):
    tiles: int
    ctas: int  # the CTAs that are launched for each split of K
    active_ctas: int  # the CTAs of all splits that run at once
    ctas_per_sm: int  # how many of those are on the fullest SM
    waves: int
    fill: float  # the share of the places in those waves that hold a tile
    weight_reads: int  # how many clusters fetch each part of `b`
    raster_group: int  # the rows of clusters that the tile order keeps together


def plan_grid(problem: GemmProblem, config: GemmConfig, gpu: Gpu, persistent: bool = True) -> Grid:
    """A persistent CTA loops over tiles. Otherwise, and when K is split, a CTA has one tile."""
    height, width = config.tile_m * config.cluster[0], config.tile_n * config.cluster[1]
    order = -1 if config.swap_ab else 1
    cluster_m, cluster_n = (height, width)[::order]
    # Only the GPU knows the groups' sizes, and each group may end on a partial tile.
    ragged = problem.experts.count if problem.experts else 0
    along_m, along_n = ceil_div(problem.m, cluster_m) + ragged, ceil_div(problem.n, cluster_n)
    clusters, cluster_size = along_m * along_n, config.cluster[0] * config.cluster[1]

    size = cluster_size * config.split_k
    capacity = _max_active_clusters(size, config.ctas_per_sm, gpu.sms)
    waves, active = ceil_div(clusters, capacity), min(clusters, capacity)
    loops = persistent and config.split_k == 1
    if loops and not ragged:  # more CTAs would finish no sooner, and would compete for memory
        active = ceil_div(clusters, waves)

    # A wave that covers a square of the output reads the least.
    side, rows = sqrt(gpu.sms * config.tile_m * config.tile_n), (along_m, along_n)[config.swap_ab]
    groups = max(round(rows * height / side), 1)
    raster_group = max(round(side / height), 1) if ragged else ceil_div(rows, groups)
    return Grid(
        tiles=clusters * cluster_size,
        ctas=(active if loops else clusters) * cluster_size,
        active_ctas=active * size,
        ctas_per_sm=min(
            ceil_div(active, _max_active_clusters(size, 1, gpu.sms)), config.ctas_per_sm
        ),
        waves=waves,
        fill=clusters / (waves * active),
        weight_reads=along_m,
        raster_group=raster_group,
    )


@cache
def _max_active_clusters(size: int, ctas_per_sm: int, sms: int) -> int:
    if size <= 2:
        return max(sms * ctas_per_sm // size, 1)
    return max(sum(gpc * ctas_per_sm // size for gpc in GPC_SIZES) * sms // 132, 1)
