"""How many CTAs to launch for a config, and in which order they take the tiles."""

from functools import cache
from math import sqrt
from typing import Any, NamedTuple

from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import ceil_div

# A cluster of more than two CTAs must fit in one of these groups of an H100 SXM's 132 SMs.
# The sizes reproduce `cudaOccupancyMaxActiveClusters`. Other GPUs are taken to be alike:
# only speed depends on it.
CLUSTER_GROUPS = (18, 18, 16, 16, 16, 16, 16, 8)


class Grid(NamedTuple):
    tiles: int
    ctas: int  # for each split of K
    running: int  # CTAs of all splits that run at once
    crowd: int  # of those, on the fullest SM
    waves: int  # tiles that are computed one after another
    fill: float  # the share of those waves' places that hold a tile
    weight_reads: int  # how many clusters fetch each part of `b`
    band: int  # rows of clusters that the tile order keeps together


def plan_grid(problem: GemmProblem, config: Any, gpu: Gpu) -> Grid:
    rows, columns = (problem.n, problem.m) if config.swap else (problem.m, problem.n)
    height, width = config.rows * config.cluster[0], config.columns * config.cluster[1]
    down, across = ceil_div(rows, height), ceil_div(columns, width)
    ctas = config.cluster[0] * config.cluster[1]
    size = ctas * config.split_k
    room = _clusters_at_once(size, config.resident, gpu.sms)
    waves = ceil_div(down * across, room)
    if config.split_k > 1:  # each CTA has one tile, and the GPU starts it when there is room
        launched, running = down * across, min(down * across, room)
    else:  # any more CTAs would finish no sooner, and would compete for memory
        launched = running = ceil_div(down * across, waves)
    # A wave that covers a square of the output reads the least.
    bands = max(round(down * height / sqrt(gpu.sms * config.rows * config.columns)), 1)
    crowd = min(ceil_div(running, _clusters_at_once(size, 1, gpu.sms)), config.resident)
    fill, reads = down * across / (waves * running), across if config.swap else down
    tiles, band = down * across * ctas, ceil_div(down, bands)
    return Grid(tiles, launched * ctas, running * size, crowd, waves, fill, reads, band)


@cache
def _clusters_at_once(size: int, resident: int, sms: int) -> int:
    if size <= 2:
        return max(sms * resident // size, 1)
    return max(sum(group * resident // size for group in CLUSTER_GROUPS) * sms // 132, 1)
