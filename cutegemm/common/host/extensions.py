"""What grouped, ragged and low-rank products ask of a CuTe GEMM, on any back end."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod
from statistics import NormalDist
from typing import TypeVar

from cutegemm.common.host.grid import Clusters
from cutegemm.common.host.spec import MAX_GROUPS, GemmConfig
from cutegemm.core.gemm import GemmProblem
from cutegemm.formats.numeric import ceil_div

SKEW = 0.05  # how much groups are taken to differ in size, beyond what chance gives
EVEN_SHARE = 0.2  # of the calls whose groups are all alike, as under a fixed capacity

ConfigT = TypeVar("ConfigT", bound=GemmConfig)


def refusal(problem: GemmProblem) -> str | None:
    a, experts = problem.a, problem.experts
    if problem.low_rank and problem.n % 8:
        return "N must be a multiple of 8, so that the low-rank factor has aligned rows"
    if problem.low_rank and not a.is_k_major:
        return "a must be contiguous along K, as s is"
    if problem.ragged_k and problem.batch_count > MAX_GROUPS:
        return f"it takes at most {MAX_GROUPS} groups"
    if experts is None:
        return None
    if (problem.m if experts.id_dtype else experts.count) > MAX_GROUPS:
        return f"it takes at most {MAX_GROUPS} experts"
    if not a.is_k_major:
        return "a must be contiguous along K, because TMA cannot start a column at any row"
    if experts.top_k and a.pitch >= 2**29:
        return "it gathers only rows that are under 2^29 values apart"
    if a.scale and (a.scale.swizzled or a.scale.rows > 1):
        return f"a group may start inside a block of {a.format}'s scales"
    return None


def suited(problem: GemmProblem, configs: Iterable[ConfigT]) -> list[ConfigT]:
    """Those of a kernel's configs that can serve the problem's extension, if it has one."""
    if problem.low_rank and problem.low_rank.masked:  # a tile starts on a whole word of the mask
        return [x for x in configs if not (x.swap_ab or x.tile_n % 32)]
    if problem.top_k:  # gathered rows cannot be multicast
        unshared = (
            replace(x, cluster=(1, 1)) if x.cluster[not x.swap_ab] > 1 else x for x in configs
        )
        configs = dict.fromkeys(unshared)
    # With groups, larger clusters could not fill the GPU.
    return [x for x in configs if prod(x.cluster) <= 2 or not problem.experts]


def as_one_product(problem: GemmProblem, clusters: Clusters) -> GemmProblem:
    """For estimates: a tall product if the groups have many rows, and otherwise a wide one."""
    assert problem.experts is not None
    cluster_m, cluster_n = clusters.m, clusters.n
    groups = problem.experts.groups(problem.m)
    rows = ceil_div(problem.m, groups)
    if 2 * rows <= cluster_m:
        n = groups * cluster_n * ceil_div(problem.n, cluster_n)
        return replace(problem, m=rows, n=n, experts=replace(problem.experts, count=1))
    sizes = NormalDist(rows, rows**0.5 + SKEW * rows)
    whole = max(int(rows - 3 * sizes.stdev) // cluster_m, 0)  # the tiles that every group has
    more = range(whole * cluster_m, int(rows + 3 * sizes.stdev), cluster_m)
    tiles_each = whole + sum(1 - sizes.cdf(start) for start in more)
    tiles_each += EVEN_SHARE * (ceil_div(rows, cluster_m) - tiles_each)
    return replace(problem, m=round(groups * tiles_each) * cluster_m)
