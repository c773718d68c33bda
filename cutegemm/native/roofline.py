"""Estimates a config's time from its maker's figures, for GPUs that nobody has timed it on.

The constants are rough. They have only to put one GPU's tiles in a sensible order.
"""

from typing import NamedTuple

from cutegemm.core.gemm import BITS, GemmProblem
from cutegemm.core.gpu import NAMED, Gpu
from cutegemm.dsl.spec import Spec
from cutegemm.formats.numeric import ceil_div

CYCLES = 1700  # in a microsecond
SHARED_BYTES, L2_BYTES, LANES = 128, 64, 64  # for one SM in one cycle
WIDEN_INSTRUCTIONS = 3  # for one weight
LAUNCH, LATENCY, BARRIER = 2.0, 0.8, 0.04  # microseconds

# A GPU with no published figures is taken to be this one, with more or fewer SMs.
SIMILAR = {"sm80": "A100", "sm86": "A10", "sm89": "RTX4090", "sm90": "H100", "sm100": "B200"}
SIMILAR |= {"sm103": "B300", "sm110": "B200", "sm120": "RTX5090", "sm121": "RTX5090"}


class Load(NamedTuple):
    """What a back end knows about how a config runs."""

    turns: int  # tiles, or parts of their K, on the fullest SM
    crowd: int  # of those, how many run side by side
    read_bytes: float  # from shared memory by the MMAs, in one step
    fetched_bytes: float  # from L2, in one step
    hides_epilogue: bool
    reduction: float  # microseconds to add up the splits


def microseconds(problem: GemmProblem, spec: Spec, splits: int, load: Load, gpu: Gpu) -> float:
    rows, columns, depth = spec.tile
    similar = NAMED[SIMILAR[gpu.arch]]
    known = next(g for g in (gpu, similar) if g.peak("bfloat16"))
    peak = known.peak(spec.right.dtype) or known.peak("bfloat16") or 0
    bandwidth = gpu.bandwidth or (similar.bandwidth or 0) * gpu.sms / similar.sms

    scalars = rows * depth * WIDEN_INSTRUCTIONS * spec.expands
    scalars += rows * columns * depth // spec.promote_every if spec.promote_every else 0
    step = BARRIER / load.crowd + _slowest(
        2 * rows * columns * depth / (1e6 * peak / known.sms),
        scalars / (LANES * CYCLES),
        (load.read_bytes + load.fetched_bytes) / (SHARED_BYTES * CYCLES),
        load.fetched_bytes / (L2_BYTES * CYCLES),
        LATENCY / ((spec.stages - 1) * load.crowd),
    )
    steps = ceil_div(ceil_div(problem.k, depth), splits)
    epilogue = rows * columns * BITS[spec.out_dtype] / (8 * L2_BYTES * CYCLES)
    exposed = 1 if load.hides_epilogue else load.turns / load.crowd
    inputs = problem.k * (problem.m * problem.a.bits + problem.n * problem.b.bits)
    memory = (inputs + problem.m * problem.n * BITS[spec.out_dtype]) / (8e3 * bandwidth)
    busy = load.turns * steps * step + exposed * epilogue
    return LAUNCH + _slowest(busy, memory) + load.reduction * (splits > 1)


def _slowest(*times: float) -> float:
    """The greatest, and a little more where others come near it."""
    return float(sum(time**6 for time in times) ** (1 / 6))
