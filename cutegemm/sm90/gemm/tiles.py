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

SKINNY = [swapped(64, 16, 256, 1, ctas_per_sm=2), swapped(64, 32, 128, 1, ctas_per_sm=2)]
TILES = {
    "plain": [
        *SKINNY,
        swapped(64, 80, 256, 1),
        *(swapped(64, n, 128, 1, cluster=ALONG_N) for n in (112, 144)),
        *(swapped(128, n, 128, cluster=ALONG_N) for n in (80, 96, 112, 144)),
        swapped(128, 128, 128, cluster=(4, 1)),
        *(swapped(128, n, 128, cluster=ALONG_M) for n in (176, 208)),
        swapped(256, 160, 128, cluster=ALONG_M),
        *(swapped(192, n, 128, 3, cluster=ALONG_N) for n in (96, 112)),
        *(swapped(192, n, 128, 3) for n in (144, 160)),
        Config(64, 128, 256, 1),
        *(Config(128, n, 128) for n in (80, 192, 224, 256)),
        *(Config(128, n, 128, cluster=ALONG_M) for n in (96, 112, 256)),
        *(Config(128, n, 128, cluster=ALONG_N) for n in (128, 160)),
        Config(128, 128, 128, cluster=(4, 1)),
        *(Config(128, n, 128, cluster=ALONG_M, pingpong=True) for n in (160, 192)),
        *(Config(192, n, 128, 3, cluster=ALONG_N) for n in (128, 160, 192)),
    ],
    "promoted": [
        *SKINNY,
        *(swapped(128, n, 128) for n in (64, 160, 208)),
        *(swapped(128, n, 128, cluster=ALONG_N) for n in (96, 112)),
        *(swapped(128, n, 128, cluster=ALONG_M) for n in (144, 176)),
        *(swapped(192, n, 128, 3, cluster=ALONG_N) for n in (80, 96)),
        swapped(256, 96, 128),
        swapped(64, 80, 256, 1),
        swapped(128, 128, 128, cluster=(4, 1)),
        *(Config(128, n, 256) for n in (48, 64)),
        *(Config(128, n, 128) for n in (80, 128, 224, 256)),
        *(Config(128, n, 128, cluster=ALONG_M) for n in (96, 112, 160)),
        Config(128, 128, 128, cluster=(4, 1)),
        Config(192, 128, 128, 3, cluster=ALONG_N),
    ],
    "block_scaled": [
        *SKINNY,
        swapped(64, 48, 128, 1, ctas_per_sm=2),
        swapped(128, 176, 128),
        Config(64, 128, 256, 1),
        *(Config(128, n, 256) for n in (48, 64)),
        *(Config(128, n, 128) for n in (96, 128, 160, 176, 192, 224, 256)),
        *(Config(128, n, 128, cluster=ALONG_M) for n in (96, 112, 128, 192, 256)),
        *(Config(192, n, 128, 3, cluster=ALONG_N) for n in (96, 128)),
        Config(192, 112, 128, 3),
        Config(192, 128, 128, 3, cluster=ALONG_M),
    ],
}
# Past this M, calls are few and long, so a closer fit is worth some more builds.
MANY_ROWS = 512
MANY_ROW_TILES = {
    "plain": [
        *(swapped(128, n, 128, cluster=ALONG_M) for n in (160, 192, 224, 240)),
        *(swapped(256, n, 128, cluster=ALONG_M) for n in (112, 128, 144, 176)),
        *(swapped(192, n, 128, 3, cluster=ALONG_N) for n in (144, 176)),
        Config(64, 64, 256, 1),
        Config(128, 224, 128, cluster=ALONG_M),
        Config(128, 256, 128, cluster=ALONG_N),
    ],
    "promoted": [swapped(128, n, 128, cluster=ALONG_M) for n in (192, 224)],
    "block_scaled": [
        *(Config(128, n, 128, cluster=ALONG_N) for n in (128, 144, 160, 192, 208, 256)),
        Config(128, 224, 128, cluster=ALONG_M),
    ],
}
# These also need many rows. With few, splitting K in a cluster hands over accumulators faster.
streamed = partial(Config, stream_k=True)
STREAM_K_TILES = {
    "plain": [streamed(128, 256, 128, cluster=ALONG_M), streamed(256, 160, 128, swap_ab=True)],
    "promoted": [
        streamed(128, 256, 128, cluster=ALONG_M),
        streamed(192, 128, 128, 3, cluster=ALONG_N),
        streamed(128, 176, 128, swap_ab=True, cluster=ALONG_M),
    ],
    "block_scaled": [
        streamed(128, 256, 128),
        streamed(128, 192, 128),
        streamed(192, 128, 128, 3, cluster=ALONG_N),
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
    4: [swapped(64, n, 256, 1, ctas_per_sm=2) for n in (16, 32)],
    8: [swapped(64, 16, 128, 1, ctas_per_sm=2)],
}
# For 4-bit weights beside FP8, with no promotion. They are faster than the others at every M.
FAST_4_BIT = [replace(x, tile_k=max(x.tile_k, 128), rounded=True) for x in WEIGHT_ONLY]


def configs(problem: GemmProblem, swap_ab: bool) -> list[Sm90GemmConfig]:
    kind = mainloop_kind(problem)
    if kind in TILES:
        found = _for_bits((*TILES[kind], *MANY_ROW_TILES[kind]), problem.a.bits)
    elif problem.can_round_weight and problem.has_fp8_a:
        found = FAST_4_BIT
    else:  # a stage holds at most one swizzle's width of the weight
        unpromoted = GROUPED_WEIGHT_ONLY if problem.experts else WEIGHT_ONLY
        found = PROMOTED_WEIGHT_ONLY if problem.promote_k() else unpromoted
        if problem.promote_k() == 128 and problem.b.bits == 4:
            found = found + WIDE_4_BIT[problem.a.bits]
        if problem.promote_k() == 128 and problem.a.bits == 16 and not problem.experts:
            found = found + NARROW[problem.b.bits]
        # On a smaller layer the GEMV is as fast, and the host launches it sooner.
        is_large = problem.n >= 1024 and not problem.experts
        if not problem.promote_k() and problem.b.bits == 4 and is_large:
            found = found + NARROW[4]
        if problem.can_round_weight:  # in narrow tiles, only MX gains from it
            wide = [x for x in unpromoted if x.tile_n > 64 or problem.b.descriptor.microscaled]
            found = found + [replace(config, rounded=True) for config in wide]
        found = [replace(c, tile_k=min(c.tile_k, 1024 // problem.b.bits)) for c in found]
    if kind in STREAM_K_TILES and not (problem.batch_invariant or problem.extension):
        found = found + _for_bits(tuple(STREAM_K_TILES[kind]), problem.a.bits)
    if problem.gated and not swap_ab:  # the gate must leave whole store buffers
        found = [config for config in found if config.tile_n % 32 == 0]
    mma_b = problem.a if swap_ab else problem.b
    # An operand that is contiguous along its rows loads slowly in strips of under 128 bytes.
    return [
        config
        for config in found
        if config.swap_ab == swap_ab
        and (mma_b.is_k_major or config.tile_n % 64 == 0 or config.tile_n <= 32)
    ]


def for_ragged_k(problem: GemmProblem) -> Sm90GemmConfig:
    """All the consumers clear a stage together, so none may skip its rows or take turns."""
    return Config(128, 256, 1024 // problem.a.bits, cluster=ALONG_M)


def is_worth_a_build(problem: GemmProblem, config: Sm90GemmConfig) -> bool:
    return problem.m > MANY_ROWS or config.unsplit not in many_row_configs(problem)


def many_row_configs(problem: GemmProblem) -> list[Sm90GemmConfig]:
    kind = mainloop_kind(problem)
    found = *MANY_ROW_TILES.get(kind, ()), *STREAM_K_TILES.get(kind, ())
    return _for_bits(found, problem.a.bits)


@cache
def _for_bits(found: tuple[Sm90GemmConfig, ...], bits: int) -> list[Sm90GemmConfig]:
    return [replace(config, tile_k=config.tile_k * 8 // bits) for config in found]
