"""Estimates a config's time from the work that it does. `bench.fit` fits the rates."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cutegemm.core.gemm import BITS, GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import ceil_div
from cutegemm.native.grid import plan_grid
from cutegemm.sm90.config import Config, Variant
from cutegemm.sm90.variants import loop_kind, variant_of

FITTED = Path(__file__).with_name("cost.json")
H100_BANDWIDTH = 3350


class Work(NamedTuple):
    # One step along K, of one CTA.
    mma_cycles: float
    operand_cycles: float  # that wgmma spends reading shared memory
    scalar_values: float  # promoted or widened, counted for one warpgroup's thread
    stage_kb: float
    l2_kb: float  # less what other CTAs of the cluster fetch for it
    refills: float  # the share of a load's latency that the other stages do not cover
    # One tile.
    steps: float
    exposed_kb: float  # of its output, unless ping-pong hides that
    stores: float  # by each warp, likewise
    split_kb: float  # sent to the other splits
    # The whole grid.
    waves: float
    relaunches: float  # waves that start with an empty pipeline
    crowd: float  # CTAs on the fullest SM
    busy: float  # the mean load of an SM, over that of the fullest
    wanted: float  # the share of the tiles' rows that are multiplied
    readers: float  # the share of the SMs that have a CTA
    alone: float  # 1 if no other warpgroup covers a consumer's pauses
    clustered: float
    early: float  # 1 if it can start beside the kernel before it
    drift: float  # from 0 to 1: how far CTAs can drift apart, and so miss in L2
    memory_mb: float  # scaled to an H100's bandwidth
    padding: float  # from 0 to 1: how far a tile overshoots a small M
    rereads: float  # 1 if clusters race each other for the same weights


class Rates(NamedTuple):
    """Microseconds for a unit of work, unless noted. The defaults start the fit."""

    mma: float = 6e-4
    operand: float = 5e-4
    scalar: float = 5e-4
    lone_scalar: float = 5e-4
    step: float = 0.02
    lone_step: float = 0.02
    stage: float = 0.01
    l2: float = 0.012
    drift: float = 0.004
    latency: float = 1.0
    exposed: float = 0.01
    store: float = 0.05
    split: float = 0.04
    launch: float = 2.0
    early_launch: float = 2.0
    cluster: float = 0.3
    relaunch: float = 1.0
    memory: float = 0.31
    few_readers: float = 0.02
    uneven: float = 0.02
    padding: float = 0.02
    reread: float = 0.02
    throttle: float = 0.2  # an exponent: fewer busy SMs run at a higher clock
    skip: float = 0.2  # likewise, for warpgroups whose rows are past M
    overlap: float = 8.0  # an exponent: how well an SM's units work side by side
    memory_overlap: float = 5.0


def microseconds(work: Any, rate: Rates, correction: Any) -> Any:
    """Plain arithmetic, so that the fit can pass arrays.

    `correction` is a tile shape's measured time over the model's: in one wave, and in many.
    """

    def slowest(power: float, *times: Any) -> Any:
        return sum(time**power for time in times) ** (1 / power)

    tensor = work.crowd * slowest(8, rate.mma * work.mma_cycles, rate.operand * work.operand_cycles)
    scalar = work.scalar_values * (work.crowd * rate.scalar + work.alone * rate.lone_scalar)
    clock = work.busy**rate.throttle * work.wanted**rate.skip
    compute = (tensor + scalar) * clock + rate.step + work.alone * rate.lone_step
    step = rate.drift * work.drift * work.l2_kb + slowest(
        rate.overlap,
        compute,
        rate.stage * work.stage_kb * work.crowd,
        rate.l2 * work.l2_kb * work.crowd * work.busy,
        rate.latency * work.refills,
    )
    tile = work.steps * step + rate.exposed * work.exposed_kb + rate.store * work.stores
    per_mb = rate.memory + rate.few_readers / work.readers + rate.reread * work.rereads
    per_mb += rate.uneven * (work.readers / work.busy - 1) / work.waves
    memory = work.memory_mb * (per_mb + rate.padding * work.padding)
    start = work.early * rate.early_launch + (1 - work.early) * rate.launch
    start += work.clustered * rate.cluster + work.relaunches * rate.relaunch
    reduce = rate.split * work.split_kb * work.waves
    total = start + slowest(rate.memory_overlap, work.waves * tile, memory) + reduce
    return total * (correction[1] + (correction[0] - correction[1]) / work.waves)


def work_of(problem: GemmProblem, config: Config, gpu: Gpu) -> Work:
    variant, grid = variant_of(problem, config), plan_grid(problem, config, gpu)
    splits, sums, out_bits = config.split_k, config.rows * config.columns, BITS[problem.out_dtype]
    steps = ceil_div(ceil_div(problem.k, config.depth), splits)
    exposed = 1 / grid.waves if config.pingpong else 1
    inputs = problem.k * (problem.m * problem.a.bits + problem.n * problem.b.bits)
    memory_mb = (inputs + problem.m * problem.n * out_bits) / 8e6
    return Work(
        *_one_step(variant),
        refills=max(1 - variant.stages / (steps * grid.waves), 0.01) / (variant.stages - 1),
        steps=steps,
        exposed_kb=exposed * sums * out_bits / 8e3,
        stores=exposed * variant.slabs * config.columns / variant.store_shape[1],
        split_kb=sums * 4e-3 * (splits - 1) / splits,
        waves=grid.waves,
        relaunches=(grid.waves - 1) * (splits > 1) / grid.crowd**2,
        crowd=grid.crowd,
        busy=grid.fill * grid.running / (gpu.sms * grid.crowd),
        wanted=_wanted(problem.m, config) if config.skips_rows else 1,
        readers=min(grid.running / gpu.sms, 1),
        alone=config.consumers * grid.crowd == 1,
        clustered=variant.ctas * splits > 1,
        early=config.resident > grid.crowd,
        drift=min((grid.waves - 1) * problem.k * problem.b.bits / 4e6, 1),
        memory_mb=memory_mb * H100_BANDWIDTH / (gpu.bandwidth or H100_BANDWIDTH),
        padding=min(max(variant.tile[config.swap] - problem.m, 0) / 128, 1),
        rereads=grid.weight_reads > 1,
    )


def _wanted(m: int, config: Config) -> float:
    each = config.rows // config.consumers
    return ceil_div(m, each) * each / (ceil_div(m, config.rows) * config.rows)


def estimate(problem: GemmProblem, config: Config, gpu: Gpu) -> float:
    return price(config, work_of(problem, config, gpu), *_fitted(loop_kind(problem)))


def price(config: Config, work: Work, rates: Rates, corrections: dict[str, Any]) -> float:
    correction = corrections.get(tile_name(config), (1, 1))
    return _thrashing(config, work.drift) * microseconds(work, rates, correction)


def _thrashing(config: Config, drift: float) -> float:
    """In long runs, tiles with little reuse now and then thrash L2 and lose a third.

    That is too seldom for the fit to learn, so they carry a handicap.
    """
    loaded_rows = config.rows / config.cluster[1] + config.columns / config.cluster[0]
    sums = config.rows * config.columns
    little_reuse = sums < 100 * loaded_rows and sums < 128 * 256
    return 1 + min(0.5 * drift, 0.06) if little_reuse else 1


@cache
def tile_name(config: Config) -> str:
    return str(replace(config, split_k=1))


@cache
def _one_step(variant: Variant) -> tuple[float, float, float, float, float]:
    rows, columns, depth = variant.tile
    left, right = rows * depth * variant.left.bits / 8, columns * depth * variant.right.bits / 8
    rereads = 0 if variant.expands else columns // variant.mma_columns
    scalars = rows * depth / 128 if variant.expands else 0
    if variant.promote_every:
        per_column = variant.right.scale_entries(columns) == columns
        scalars += rows * columns / 128 * depth / variant.promote_every * (2 if per_column else 1)
    shared_loads = left / variant.config.cluster[1] + right / variant.config.cluster[0]
    operands = (left * rereads + right * rows / 64) / 128
    return rows * right / 4096, operands, scalars, (left + right) / 1e3, shared_loads / 1e3


@cache
def _fitted(kind: str) -> tuple[Rates, dict[str, list[float]]]:
    fit = json.loads(FITTED.read_text())[kind]
    return Rates(**fit["rates"]), fit["corrections"]
