"""The tile shapes that dispatch chooses from, for each kind of main loop.

Each one costs a compile, so these are the few that covered a survey of many shapes best.
Odd widths fill the last wave, or fit a ragged M. `tile_k` is given for 8-bit operands.
"""

from dataclasses import replace
from functools import cache, partial

from cutegemm.core.gemm import GemmProblem
from cutegemm.sm90.gemm.config import Sm90GemmConfig, mainloop_kind

ALONG_M, ALONG_N = (2, 1), (1, 2)  # a cluster's CTAs share `mma_b`, or `mma_a`
Config = Sm90GemmConfig
swapped = partial(Config, swap_ab=True)


def fitted(
    tile_m: int, *widest: int, step: int = 8, cluster: tuple[int, int] = (1, 1)
) -> list[Config]:
    """Swapped tiles. One build serves each of `widest`, and the widths less than 32 below it."""
    tile = partial(swapped, consumers={64: 1, 192: 3}.get(tile_m, 2), cluster=cluster)
    builds = [tuple(range(n - 32 + step, n + 1, step)) for n in widest]
    return [tile(tile_m, n, 128, widths=widths) for widths in builds for n in widths]


SKINNY = [swapped(64, 16, 256, 1, ctas_per_sm=2), swapped(64, 32, 128, 1, ctas_per_sm=2)]
TILES = {
    "plain": [
        *SKINNY,
        swapped(64, 80, 256, 1),
        *fitted(64, 80, 112, 144, 176, 224, cluster=ALONG_N),
        *fitted(64, 112, 144, cluster=(4, 1)),
        *fitted(128, 96, 128, 160, 192, cluster=ALONG_N),
        *fitted(128, 128, 160, 192, 224, 256, cluster=ALONG_M),
        *fitted(128, 128, 160, cluster=(4, 1)),
        *fitted(128, 96, cluster=(2, 2)),
        *fitted(256, 128, 160, 192, cluster=ALONG_M),
        *fitted(192, 96, 128, 160, 192, cluster=ALONG_N),
        *fitted(192, 160, 192),
        Config(64, 128, 256, 1),
        Config(64, 64, 256, 1),
        *(Config(128, n, 128) for n in (80, 192, 224, 256)),
        *(Config(128, n, 128, cluster=ALONG_M) for n in (96, 112, 224, 256)),
        *(Config(128, n, 128, cluster=ALONG_N) for n in (128, 160, 256)),
        Config(128, 128, 128, cluster=(4, 1)),
        *(Config(128, n, 128, cluster=ALONG_M, pingpong=True) for n in (160, 192)),
        *(Config(192, n, 128, 3, cluster=ALONG_N) for n in (128, 160, 192)),
    ],
    "promoted": [
        *SKINNY,
        swapped(128, 64, 128),
        *fitted(128, 160),
        *fitted(128, 224, step=16),
        *fitted(128, 96, 128, 160, cluster=ALONG_N),
        *fitted(128, 160, 192, cluster=ALONG_M),
        *fitted(128, 224, step=16, cluster=ALONG_M),
        *fitted(192, 96, 128, cluster=ALONG_N),
        *fitted(256, 96, 128),
        *fitted(128, 128, cluster=(4, 1)),
        *fitted(64, 80, cluster=ALONG_N),
        swapped(64, 80, 256, 1),
        *(Config(128, n, 256) for n in (48, 64)),
        *(Config(128, n, 128) for n in (80, 128, 224, 256)),
        *(Config(128, n, 128, cluster=ALONG_M) for n in (96, 112, 160)),
        Config(128, 128, 128, cluster=(4, 1)),
        Config(192, 128, 128, 3, cluster=ALONG_N),
        Config(192, 112, 128, 3),
    ],
    "block_scaled": [
        *SKINNY,
        swapped(64, 48, 128, 1, ctas_per_sm=2),
        Config(64, 128, 256, 1),
        *(Config(128, n, 256) for n in (48, 64, 80)),
        *(Config(128, n, 128) for n in (96, 128, 144, 160, 176, 192, 208, 224, 256)),
        *(Config(128, n, 128, cluster=ALONG_M) for n in (96, 128, 192, 224, 256)),
        *(Config(128, n, 128, cluster=ALONG_N) for n in (128, 144, 192)),
        *(Config(192, n, 128, 3, cluster=ALONG_N) for n in (96, 128)),
        *(Config(192, n, 128, 3) for n in (96, 112, 128)),
        Config(192, 128, 128, 3, cluster=ALONG_M),
        *(Config(m, 128, 128) for m in (144, 160)),
        Config(272, 128, 128, cluster=ALONG_N),
        Config(144, 256, 128),
    ],
}
# With K this short, the stores decide the time, so their buffers get the fourth stage's memory.
MAX_SHORT_K, SHORT_K_TILE = 256, Config(128, 256, 128, cluster=ALONG_M, max_stages=3)
# With fewer rows than this, splitting K in a cluster hands over accumulators faster than stream-K.
MIN_STREAM_K_ROWS = 129
STREAM_K_TILES = {
    "plain": [Config(128, 256, 128, cluster=ALONG_M), swapped(256, 160, 128)],
    "promoted": [
        Config(128, 256, 128, cluster=ALONG_M),
        Config(192, 128, 128, 3, cluster=ALONG_N),
        *fitted(128, 192, cluster=ALONG_M),
    ],
    "block_scaled": [
        *(Config(128, n, 128) for n in (192, 256)),
        Config(192, 128, 128, 3, cluster=ALONG_N),
    ],
}
# Here `tile_k` counts values.
WEIGHT_ONLY = [
    *(swapped(128, n, 256, ctas_per_sm=2) for n in (16, 32)),
    swapped(128, 64, 128, ctas_per_sm=2),
    *(swapped(128, n, 128) for n in (96, 128)),
    *(swapped(128, n, 64) for n in (160, 192, 224, 256)),
    swapped(128, 256, 64, cluster=ALONG_M),
]
# Experts of about 128 or 256 rows overflow tiles of 128 half of the time.
GROUPED_WEIGHT_ONLY = [*WEIGHT_ONLY, swapped(128, 144, 64)]
# Partial accumulators take a second set of registers.
PROMOTED_WEIGHT_ONLY = [
    *(swapped(128, n, 256, ctas_per_sm=2) for n in (16, 32)),
    *(swapped(128, n, 128) for n in (64, 96, 128, 160)),
]
# For a 4-bit weight whose accumulators are promoted every 128 values, by the bits of `a`.
WIDE_4_BIT = {
    16: [swapped(128, n, 128) for n in (176, 208)],
    8: [*(swapped(128, n, 128) for n in (192, 224, 256)), swapped(128, 256, 128, cluster=ALONG_M)],
}
# For a 16-bit `a`, by the bits of `b`. They need fewer splits of K.
NARROW = {
    4: [
        *(swapped(64, n, 256, 1, ctas_per_sm=ctas) for n in (16, 32) for ctas in (2, 3)),
        swapped(128, 32, 128, ctas_per_sm=2),
    ],
    8: [swapped(64, n, 128, 1, ctas_per_sm=2) for n in (16, 32)],
}
# For 4-bit weights beside FP8, with no promotion. They are faster than the others at every M.
FAST_4_BIT = [replace(x, tile_k=max(x.tile_k, 128), rounded=True) for x in WEIGHT_ONLY]


def configs(problem: GemmProblem, swap_ab: bool) -> list[Sm90GemmConfig]:
    kind = mainloop_kind(problem)
    if kind in TILES:
        is_short = kind == "plain" and problem.k <= MAX_SHORT_K and not problem.extension
        found = _for_bits((*TILES[kind], *[SHORT_K_TILE] * is_short), problem.a.bits)
    else:
        found = _weight_only(problem)
    if not (problem.batch_invariant or problem.extension):
        if kind in STREAM_K_TILES:
            shared = _for_bits(tuple(STREAM_K_TILES[kind]), problem.a.bits)
        else:
            shared = [x for x in found if x.tile_n == 256 and x.cluster == (1, 1)]
        found = found + [replace(config, stream_k=True) for config in shared]
    if problem.a.dtype == "int8":  # beyond 32, the width of its wgmma is a multiple of 16
        found = [_in_steps_of_16(config) for config in found if config.tile_n % 16 == 0]
    if problem.gated and not swap_ab:  # the gate must leave whole store buffers
        found = [config for config in found if config.tile_n % 32 == 0]
    if problem.extension:
        found = [x for x in found if not x.tail_rows and x.tile_n % 16 == 0]
    mma_b = problem.a if swap_ab else problem.b
    # An operand that is contiguous along its rows loads slowly in strips of under 128 bytes.
    return [
        config if mma_b.is_k_major else replace(config, widths=())
        for config in found
        if config.swap_ab == swap_ab
        and (mma_b.is_k_major or config.tile_n % 64 == 0 or config.tile_n <= 32)
    ]


def for_ragged_k(problem: GemmProblem) -> Sm90GemmConfig:
    """All the consumers clear a stage together, so none may skip its rows or take turns."""
    return Config(128, 256, 1024 // problem.a.bits, cluster=ALONG_M)


def _weight_only(problem: GemmProblem) -> list[Sm90GemmConfig]:
    if problem.can_round_weight and problem.has_fp8_a:
        return FAST_4_BIT
    promote_k, bits = problem.promote_k(), problem.b.bits
    unpromoted = GROUPED_WEIGHT_ONLY if problem.experts else WEIGHT_ONLY
    found = PROMOTED_WEIGHT_ONLY if promote_k else unpromoted
    if promote_k == 128 and bits == 4:
        found = found + WIDE_4_BIT[problem.a.bits]
    has_narrow = not promote_k or (promote_k == 128 and problem.a.bits == 16)
    # On a smaller 4-bit layer the GEMV is as fast, and the host launches it sooner.
    if has_narrow and (problem.n >= 1024 or bits == 8) and not problem.experts:
        found = found + NARROW[bits]
    if problem.can_round_weight:  # in narrow tiles, only MX gains from it
        wide = [x for x in unpromoted if x.tile_n > 64 or problem.b.descriptor.microscaled]
        wide += [] if problem.experts else [swapped(192, 192, 64, 3)]
        found = found + [replace(config, rounded=True) for config in wide]
    # A stage holds at most one swizzle's width of the weight.
    return [replace(config, tile_k=min(config.tile_k, 1024 // bits)) for config in found]


def _in_steps_of_16(config: Sm90GemmConfig) -> Sm90GemmConfig:
    return replace(config, widths=tuple(n for n in config.widths if n % 16 == 0))


@cache
def _for_bits(found: tuple[Sm90GemmConfig, ...], bits: int) -> list[Sm90GemmConfig]:
    return [replace(config, tile_k=config.tile_k * 8 // bits) for config in found]
