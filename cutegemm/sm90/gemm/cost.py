"""Estimates a config's time from the work that it does. `bench.fit` fits the rates."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from cutegemm.common.host.grid import Clusters, StreamK, maximum, minimum, where
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import ceil_div, itemsize
from cutegemm.sm90.gemm.config import Sm90GemmConfig, Sm90GemmSpec, mainloop_kind, spec_of

FITTED = Path(__file__).with_name("cost.json")
H100_BANDWIDTH = 3350
UNCORRECTED = [1.0, 1.0, 1.0]
PROMOTION_WAIT = 22  # the wait for one more partial accumulator, counted in scalar values


class Work(NamedTuple):
    # One K tile of one CTA.
    mma_cycles: float
    operand_cycles: float  # that wgmma spends reading shared memory
    scalar_values: float  # promoted or dequantised, counted for one warpgroup's thread
    stage_kb: float
    l2_kb: float  # less what other CTAs of the cluster fetch for it
    refills: float  # the share of a load's latency that the other stages do not cover
    # One tile.
    k_tiles: float
    exposed_kb: float  # of its output, unless ping-pong hides that
    stores: float  # by each warp, likewise
    split_kb: float  # sent to the other splits
    stream_kb: float  # that a shared tile's owner reads from the stream-K workspace
    # The whole grid.
    waves: float
    relaunches: float  # waves that start with an empty pipeline
    ctas_per_sm: float  # CTAs on the fullest SM
    busy: float  # the mean load of an SM, over that of the fullest
    used_rows: float  # the share of the tiles' rows that are multiplied
    readers: float  # the share of the SMs that have a CTA
    alone: float  # 1 if no other warpgroup covers a consumer's pauses
    clustered: float
    pdl: float  # 1 if all of it can start beside a kernel like itself
    crowded: float  # from 0 to 1: how likely an SM is to fill its spare place, while another idles
    drift: float  # from 0 to 1: how far CTAs can drift apart, and so miss in L2
    memory_mb: float  # scaled to an H100's bandwidth
    padding: float  # from 0 to 1: how far a tile overshoots a small M
    strips: float  # the output's share of `memory_mb`, over a tile's columns in units of 128
    rereads: float  # 1 if clusters race each other for the same weights


class Rates(NamedTuple):
    """Microseconds for a unit of work, unless noted. The defaults start the fit."""

    mma: float = 6e-4
    operand: float = 5e-4
    scalar: float = 5e-4
    lone_scalar: float = 5e-4
    k_tile: float = 0.02
    lone_k_tile: float = 0.02
    stage: float = 0.01
    l2: float = 0.012
    drift: float = 0.004
    latency: float = 1.0
    exposed: float = 0.01
    store: float = 0.05
    split: float = 0.04
    stream: float = 0.02
    launch: float = 2.0
    pdl_launch: float = 2.0
    cluster: float = 0.3
    relaunch: float = 1.0
    memory: float = 0.31
    few_readers: float = 0.02
    uneven: float = 0.02
    padding: float = 0.02
    reread: float = 0.02
    crowd: float = 0.5  # a share of a tile's time
    strip: float = 1e-3
    throttle: float = 0.2  # an exponent: fewer busy SMs run at a higher clock
    skip: float = 0.2  # likewise, for warpgroups whose rows are past M
    overlap: float = 8.0  # an exponent: how well an SM's units work side by side
    memory_overlap: float = 5.0


def model_us(work: Work, rate: Rates, correction: Sequence[float]) -> float:
    """This uses only plain arithmetic, so that the fit can pass arrays.

    `correction` is a tile shape's measured time over the model's: in one wave, in many, and for
    its start alone.
    """

    def soft_max(power: float, *times: float) -> float:
        return sum(time**power for time in times) ** (1 / power)

    tensor = work.ctas_per_sm * soft_max(
        8, rate.mma * work.mma_cycles, rate.operand * work.operand_cycles
    )
    scalar = work.scalar_values * (work.ctas_per_sm * rate.scalar + work.alone * rate.lone_scalar)
    clock = work.busy**rate.throttle * work.used_rows**rate.skip
    compute = (tensor + scalar) * clock + rate.k_tile + work.alone * rate.lone_k_tile
    k_tile = rate.drift * work.drift * work.l2_kb + soft_max(
        rate.overlap,
        compute,
        rate.stage * work.stage_kb * work.ctas_per_sm,
        rate.l2 * work.l2_kb * work.ctas_per_sm * work.busy,
        rate.latency * work.refills,
    )
    tile = work.k_tiles * k_tile + rate.exposed * work.exposed_kb + rate.store * work.stores
    tile *= 1 + rate.crowd * work.crowded
    per_mb = rate.memory + rate.few_readers / work.readers + rate.reread * work.rereads
    per_mb += rate.uneven * (work.readers / work.busy - 1) / work.waves
    per_mb += rate.strip * work.strips
    memory = work.memory_mb * (per_mb + rate.padding * work.padding)
    start = work.pdl * rate.pdl_launch + (1 - work.pdl) * rate.launch
    start += work.clustered * rate.cluster + work.relaunches * rate.relaunch
    reduce = rate.split * work.split_kb * work.waves + rate.stream * work.stream_kb
    total = (
        start * correction[2] + soft_max(rate.memory_overlap, work.waves * tile, memory) + reduce
    )
    return total * (correction[1] + (correction[0] - correction[1]) / work.waves)


class Tile(NamedTuple):
    """What a config does for one tile, whatever M is."""

    one_k_tile: tuple[float, float, float, float, float]  # the first fields of `Work`
    stages: int
    k_tiles: int
    accs: int
    stores: float
    pingpong: bool
    consumers: int
    rows: int  # along M
    row_step: int  # the rows past M are skipped in steps of this many

    @staticmethod
    def of(problem: GemmProblem, config: Sm90GemmConfig) -> "Tile":
        spec, rows = spec_of(problem, config), config.tile_n if config.swap_ab else config.tile_m
        return Tile(
            _one_k_tile(spec, config.tile_n),
            spec.stages,
            ceil_div(ceil_div(problem.k, config.tile_k), config.split_k),
            config.tile_m * config.tile_n,
            spec.fragments * config.tile_n / spec.store_buffers[1],
            config.pingpong,
            config.consumers,
            rows,
            rows // config.consumers if config.skips_rows else 8 if config.widths else rows,
        )


def work_of(problem: GemmProblem, config: Sm90GemmConfig, gpu: Gpu) -> Work:
    """A grouped problem comes here as the one plain product that stands for it."""
    return _work(problem, Tile.of(problem, config), Clusters.of(config, gpu), gpu)


def _work(problem: GemmProblem, tile: Tile, clusters: Clusters, gpu: Gpu) -> Work:
    """This is plain arithmetic too, so M and the fields of `tile` and `clusters` may be arrays."""
    m, splits = problem.m, clusters.split_k
    grid = clusters.grid(m, problem.n, batches=problem.batch_count)
    stream_k = StreamK.of(grid.tiles // clusters.size, clusters.capacity, tile.k_tiles)
    # Under stream-K, a cluster's last tile has only a part of K.
    saved = clusters.stream_k * (1 - stream_k.k_tiles / tile.k_tiles) / grid.waves
    exposed = where(tile.pingpong, 1 / grid.waves, 1)
    multiplied_rows = ceil_div(m, tile.row_step) * tile.row_step
    written_bits = 8 * m * problem.n * problem.batch_count * itemsize(problem.out_dtype)
    size, load = clusters.size * splits, grid.active_ctas / (gpu.sms * grid.ctas_per_sm)
    # CTAs that start beside the previous kernel go where there is room, and so spread unevenly.
    has_spare_place = clusters.ctas_per_sm > grid.ctas_per_sm
    is_uneven = (grid.ctas_per_sm > 1) | (size & (size - 1) > 0)
    return Work(
        *tile.one_k_tile,
        refills=maximum(1 - tile.stages / (tile.k_tiles * grid.waves), 0.01) / (tile.stages - 1),
        k_tiles=tile.k_tiles * (1 - saved),
        exposed_kb=exposed * tile.accs * itemsize(problem.out_dtype) / 1e3,
        stores=exposed * tile.stores,
        split_kb=tile.accs * 4e-3 * (splits - 1) / splits,
        stream_kb=clusters.stream_k * tile.accs * 4e-3 * (stream_k.parts - 1),
        waves=grid.waves,
        relaunches=(grid.waves - 1) * (splits > 1) / grid.ctas_per_sm**2,
        ctas_per_sm=grid.ctas_per_sm,
        busy=grid.fill * grid.active_ctas / (gpu.sms * grid.ctas_per_sm * (1 - saved)),
        used_rows=multiplied_rows / (ceil_div(m, tile.rows) * tile.rows),
        readers=minimum(grid.active_ctas / gpu.sms, 1),
        alone=tile.consumers * grid.ctas_per_sm == 1,
        clustered=size > 1,
        pdl=(clusters.ctas_per_sm > 1) & (2 * grid.active_ctas <= clusters.capacity * size),
        crowded=has_spare_place * is_uneven * maximum(2 * load - 1, 0),
        drift=minimum((grid.waves - 1) * problem.k * problem.b.bits / 4e6, 1),
        memory_mb=problem.moved_bits / 8e6 * H100_BANDWIDTH / (gpu.bandwidth or H100_BANDWIDTH),
        padding=minimum(maximum(tile.rows - m, 0) / 128, 1),
        strips=written_bits / problem.moved_bits * 128 * tile.rows / tile.accs,
        rereads=grid.weight_reads > 1,
    )


def estimate_us(problem: GemmProblem, config: Sm90GemmConfig, gpu: Gpu) -> float:
    fitted = _fitted(mainloop_kind(problem, config.rounded))
    work = work_of(problem, config, gpu)
    microseconds = corrected_us(config, work, *fitted)
    # The fit has seen no tall groups, whose weights come from DRAM for each few tiles. Where that
    # takes half of the time, four stages of 16-bit operands do not cover its latency.
    has_tall_groups = problem.experts and problem.experts.count > 1 and problem.b.bits == 16
    if has_tall_groups and 2 * work.memory_mb * fitted[0].memory > microseconds:
        return microseconds * (1.05 if spec_of(problem, config).stages <= 4 else 1)
    return microseconds


def estimates_us(
    problem: GemmProblem, configs: list[Sm90GemmConfig], sizes: list[int], gpu: Gpu
) -> np.ndarray:
    """`estimate_us` as `[M in sizes, config]`, with infinity where a split of K does not suit.

    The configs have one kind of main loop.
    """
    rates, corrections = _fitted(mainloop_kind(problem, configs[0].rounded))
    m, clusters = np.array(sizes), [Clusters.of(config, gpu) for config in configs]
    each = Clusters._make(map(np.array, zip(*clusters, strict=True)))
    grids = each.grid(cast(int, m[:, None]), problem.n, batches=problem.batch_count)
    suits = grids.suits_split(each.split_k)
    rows, columns = np.nonzero(np.asarray(suits))

    def spread(by_config: Sequence[object]) -> np.ndarray:
        return np.array(by_config).T[..., columns]

    tile = Tile._make(map(spread, zip(*(Tile.of(problem, x) for x in configs), strict=True)))
    pairs = replace(problem, m=cast(int, m[rows]))
    work = _work(pairs, tile, Clusters._make(map(spread, cast(list, each))), gpu)
    correction = spread([corrections.get(tile_name(x), UNCORRECTED) for x in configs])
    thrashes = cast(bool, spread([_thrashes(x) for x in configs]))
    handicap = _handicap(thrashes, cast(bool, spread([x.stream_k for x in configs])), work)
    times = np.full((len(sizes), len(configs)), np.inf)
    times[rows, columns] = handicap * model_us(work, rates, list(correction))
    return times


def corrected_us(
    config: Sm90GemmConfig, work: Work, rates: Rates, corrections: dict[str, list[float]]
) -> float:
    correction = corrections.get(tile_name(config), UNCORRECTED)
    return _handicap(_thrashes(config), config.stream_k, work) * model_us(work, rates, correction)


def _thrashes(config: Sm90GemmConfig) -> bool:
    """In long runs, tiles with little reuse now and then thrash L2 and lose a third."""
    loaded_rows = config.tile_m / config.cluster[1] + config.tile_n / config.cluster[0]
    accs = config.tile_m * config.tile_n
    return accs < 100 * loaded_rows and accs < 128 * 256


def _handicap(thrashes: bool, stream_k: bool, work: Work) -> float:
    """Thrashing is too seldom for the fit to learn. Stream-K with no tile to share is no gain."""
    return 1 + thrashes * minimum(0.5 * work.drift, 0.06) + 0.1 * stream_k * (work.stream_kb == 0)


@cache
def tile_name(config: Sm90GemmConfig) -> str:
    return str(config.compiled)


@cache
def _one_k_tile(spec: Sm90GemmSpec, tile_n: int) -> tuple[float, float, float, float, float]:
    tile_m, _, tile_k = spec.tile
    bytes_a, bytes_b = tile_m * tile_k * spec.mma_a.bits / 8, tile_n * tile_k * spec.mma_b.bits / 8
    rereads = 0 if spec.dequantizes else tile_n // spec.mma_n_of(tile_n)
    scalars = tile_m * tile_k / 128 if spec.dequantizes else 0
    if spec.promote_k:
        per_column = spec.block_scales[1] == spec.tile[1]
        scalars += tile_m * tile_n / 128 * tile_k / spec.promote_k * (2 if per_column else 1)
    if spec.dequantizes and 0 < spec.promote_k < 128:  # the fit has seen only groups of 128
        scalars += PROMOTION_WAIT * (tile_k / spec.promote_k - tile_k / 128)
    shared_loads = bytes_a / spec.config.cluster[1] + bytes_b / spec.config.cluster[0]
    operands = (bytes_a * rereads + bytes_b * tile_m / 64) / 128
    return tile_m * bytes_b / 4096, operands, scalars, (bytes_a + bytes_b) / 1e3, shared_loads / 1e3


@cache
def _fitted(kind: str) -> tuple[Rates, dict[str, list[float]]]:
    fit = json.loads(FITTED.read_text())[kind]
    return Rates(**fit["rates"]), fit["corrections"]
