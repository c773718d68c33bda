"""The tile shapes that dispatch chooses from, for each kind of main loop.

Each one costs a compile, so these are the few that covered a survey of many shapes best.
Odd widths fill the last wave, or fit a ragged M. Depths are for 8-bit operands.
"""

from dataclasses import replace
from functools import cache, partial

from cutegemm.core.gemm import GemmProblem
from cutegemm.native.sides import is_k_major, promotion
from cutegemm.sm90.config import Config
from cutegemm.sm90.variants import loop_kind

DOWN, ACROSS = (2, 1), (1, 2)  # a cluster's CTAs share the right tile, or the left
swapped = partial(Config, swap=True)

SKINNY = [swapped(64, 16, 256, 1, resident=2), swapped(64, 32, 128, 1, resident=2)]
TILES = {
    "plain": [
        *SKINNY,
        *(swapped(64, n, 128, 1, ACROSS) for n in (112, 144)),
        *(swapped(128, n, 128, 2, ACROSS) for n in (80, 96, 144)),
        *(swapped(128, n, 128, 2, DOWN) for n in (176, 208)),
        swapped(256, 160, 128, 2, DOWN),
        *(swapped(192, n, 128, 3, ACROSS) for n in (96, 112)),
        *(swapped(192, n, 128, 3) for n in (144, 160)),
        *(Config(64, n, 256, 1) for n in (64, 128)),
        *(Config(128, n, 128) for n in (80, 192, 224, 256)),
        *(Config(128, n, 128, 2, DOWN) for n in (96, 112, 256)),
        *(Config(128, n, 128, 2, ACROSS) for n in (128, 160)),
        Config(128, 128, 128, 2, (4, 1)),
        *(Config(128, n, 128, 2, DOWN, pingpong=True) for n in (160, 192)),
        *(Config(192, n, 128, 3, ACROSS) for n in (128, 160, 192)),
    ],
    "promoted": [
        *SKINNY,
        *(swapped(128, n, 128) for n in (64, 160, 208)),
        *(swapped(128, n, 128, 2, ACROSS) for n in (96, 112)),
        *(swapped(128, n, 128, 2, DOWN) for n in (144, 176)),
        *(swapped(192, n, 128, 3, ACROSS) for n in (80, 96)),
        swapped(256, 96, 128),
        Config(128, 64, 256),
        *(Config(128, n, 128) for n in (80, 128, 224, 256)),
        *(Config(128, n, 128, 2, DOWN) for n in (96, 112, 160)),
        Config(128, 128, 128, 2, (4, 1)),
        Config(192, 128, 128, 3, ACROSS),
    ],
    "block_scaled": [
        *SKINNY,
        swapped(64, 48, 128, 1, resident=2),
        swapped(128, 176, 128),
        Config(64, 128, 256, 1),
        Config(128, 64, 256),
        *(Config(128, n, 128) for n in (96, 128, 160, 176, 192, 224, 256)),
        *(Config(128, n, 128, 2, DOWN) for n in (96, 112, 128, 192, 256)),
        *(Config(192, n, 128, 3, ACROSS) for n in (96, 128)),
        Config(192, 112, 128, 3),
        Config(192, 128, 128, 3, DOWN),
    ],
}
# Past this M, calls are few and long, so a closer fit is worth some more builds.
MANY_ROWS = 512
MANY_ROW_TILES = {
    "plain": [
        *(swapped(128, n, 128, 2, DOWN) for n in (160, 192, 224, 240)),
        *(swapped(256, n, 128, 2, DOWN) for n in (112, 128, 144, 176)),
        *(swapped(192, n, 128, 3, ACROSS) for n in (144, 176)),
        Config(128, 224, 128, 2, DOWN),
        Config(128, 256, 128, 2, ACROSS),
    ],
    "promoted": [swapped(128, n, 128, 2, DOWN) for n in (192, 224)],
    "block_scaled": [
        *(Config(128, n, 128, 2, ACROSS) for n in (128, 144, 160, 192, 208, 256)),
        Config(128, 224, 128, 2, DOWN),
    ],
}
# Depths count values here.
WEIGHT_ONLY = [
    *(swapped(128, n, 256, resident=2) for n in (16, 32)),
    swapped(128, 64, 128, resident=2),
    *(swapped(128, n, 128) for n in (96, 128)),
    *(swapped(128, n, 64) for n in (160, 192, 224, 256)),
]
# Partial sums take a second set of registers.
PROMOTED_WEIGHT_ONLY = [
    *(swapped(128, n, 256, resident=2) for n in (16, 32)),
    *(swapped(128, n, 128) for n in (64, 96, 128, 160)),
]


def shapes(problem: GemmProblem, swap: bool) -> list[Config]:
    kind = loop_kind(problem)
    if kind != "weight_only":
        configs = _for_bits(kind, problem.a.bits)
    else:  # a stage holds one swizzle's width of the weight at most
        configs = PROMOTED_WEIGHT_ONLY if promotion(problem) else WEIGHT_ONLY
        configs = [replace(c, depth=min(c.depth, 1024 // problem.b.bits)) for c in configs]
    right = problem.a if swap else problem.b
    # An operand that is contiguous along its rows loads slowly in strips of under 128 bytes.
    return [
        config
        for config in configs
        if config.swap == swap
        and (is_k_major(right) or config.columns % 64 == 0 or config.columns <= 32)
    ]


def is_worth_a_build(problem: GemmProblem, config: Config) -> bool:
    if problem.m > MANY_ROWS:
        return True
    tile = replace(config, depth=config.depth * problem.a.bits // 8, split_k=1)
    return tile not in MANY_ROW_TILES.get(loop_kind(problem), [])


@cache
def _for_bits(kind: str, bits: int) -> list[Config]:
    configs = TILES[kind] + MANY_ROW_TILES[kind]
    return [replace(config, depth=config.depth * 8 // bits) for config in configs]
