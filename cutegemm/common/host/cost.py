"""Estimates a config's time from the maker's figures, for GPUs that nobody has timed it on.

The constants are rough. They only have to put one GPU's tiles in a sensible order.
"""

from typing import NamedTuple

from cutegemm.common.host.grid import Clusters, Grid
from cutegemm.common.host.spec import GemmConfig, GemmSpec, MmaSyncSpec
from cutegemm.core.gemm import GemmProblem
from cutegemm.core.gpu import NAMED, Gpu
from cutegemm.formats.numeric import ceil_div, itemsize

CYCLES_PER_US = 1700
SMEM_BYTES, L2_BYTES, LANES = 128, 64, 64  # for one SM in one cycle
DEQUANT_INSTRUCTIONS = 3  # for one weight
EXPOSED = 0.15  # the share of a warp's other work that its own MMAs do not hide
LAUNCH_US, LATENCY_US, BARRIER_US = 2.0, 0.8, 0.04
# `mma.sync` has only a part of the rate of wgmma and of tcgen05.
MMA_SYNC_SHARES = {"sm90": 0.62, "sm100": 0.25, "sm103": 0.25, "sm110": 0.25}

# A GPU with no published figures is assumed to be this one, with more or fewer SMs.
SIMILAR = {"sm80": "A100", "sm86": "A10", "sm89": "RTX4090", "sm90": "H100", "sm100": "B200"}
SIMILAR |= {"sm103": "B300", "sm110": "Thor", "sm120": "RTX5090", "sm121": "RTX5090"}


def bandwidth_of(gpu: Gpu) -> float:
    similar = NAMED[SIMILAR[gpu.arch]]
    return gpu.bandwidth or (similar.bandwidth or 0) * gpu.sms / similar.sms


def plain_grid(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> Grid:
    """A grouped problem comes here as the one plain product that stands for it."""
    return Clusters.of(config, gpu).grid(problem.m, problem.n, batches=problem.batch_count)


class Execution(NamedTuple):
    """How a back end runs a config."""

    tiles_per_sm: int  # the tiles, or parts of their K, on the fullest SM
    smem_read_bytes: float  # what the MMAs read for one K tile
    reduction_us: float  # the time to add up the splits
    ctas_per_sm: int = 1
    hides_epilogue: bool = False


def roofline_us(
    problem: GemmProblem, spec: GemmSpec, split_k: int, gpu: Gpu, execution: Execution
) -> float:
    tiles_per_sm, smem_read_bytes, reduction_us, ctas_per_sm, hides_epilogue = execution
    tile_m, tile_n, tile_k = spec.tile
    similar = NAMED[SIMILAR[gpu.arch]]
    known = next(g for g in (gpu, similar) if g.peak("bfloat16"))
    peak = known.peak(spec.mma_b.dtype) or known.peak("bfloat16") or 0
    if isinstance(spec, MmaSyncSpec):
        peak *= MMA_SYNC_SHARES.get(gpu.arch, 1)

    scalar_ops = tile_m * tile_k * DEQUANT_INSTRUCTIONS * spec.dequantizes
    scalar_ops += tile_m * tile_n * tile_k // spec.promote_k if spec.promote_k else 0
    scalar_us = scalar_ops / (LANES * CYCLES_PER_US)
    smem_us = (smem_read_bytes + spec.stage_bytes) / (SMEM_BYTES * CYCLES_PER_US)
    k_tile_us = BARRIER_US / ctas_per_sm + _soft_max(
        2 * tile_m * tile_n * tile_k / (1e6 * peak / known.sms),
        scalar_us,
        smem_us,
        spec.stage_bytes / (L2_BYTES * CYCLES_PER_US),
        LATENCY_US / ((spec.stages - 1) * ctas_per_sm),
    )
    if isinstance(spec, MmaSyncSpec):
        k_tile_us += EXPOSED * (scalar_us + smem_us)
    k_tiles = ceil_div(ceil_div(problem.k, tile_k), split_k)
    epilogue_us = tile_m * tile_n * itemsize(spec.out_dtype) / (L2_BYTES * CYCLES_PER_US)
    exposed_epilogues = 1 if hides_epilogue else tiles_per_sm / ctas_per_sm
    busy_us = tiles_per_sm * k_tiles * k_tile_us + exposed_epilogues * epilogue_us
    memory_us = problem.moved_bits / (8e3 * bandwidth_of(gpu))
    return LAUNCH_US + _soft_max(busy_us, memory_us) + reduction_us * (split_k > 1)


def _soft_max(*times: float) -> float:
    """The greatest time, and a little more where others come near it."""
    return float(sum(time**6 for time in times) ** (1 / 6))
