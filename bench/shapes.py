"""The shapes that speed is judged on, as (M, N, K)."""

import random

Shape = tuple[int, int, int]

GEMM_SUITE = [
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4096, 7168, 16384),
    (4096, 24576, 1536),
    (1024, 896, 7168),
    (256, 7168, 35840),
    (128, 20480, 7168),
    (128, 7168, 2048),
    (32, 7168, 35840),
    (16, 4096, 4096),
    (16, 2112, 7168),
    (8, 20480, 7168),
    (1, 7168, 35840),
]
MODEL_LAYERS = [
    (8192, 28672),
    (10240, 8192),
    (1536, 7168),
    (5120, 13824),
    (4096, 14336),
    (14336, 4096),
    (2944, 2944),
    (6144, 6144),
]
MIDDLE_LAYERS = [(6144, 4096), (8192, 8192), (7168, 2048), (2112, 7168)]
WEIGHT_SUITE = [(m, 8192, 8192) for m in (1, 8, 16, 64, 256, 1024, 4096)]


def model_suite(seed: int, draws: int) -> list[Shape]:
    """Each layer at M drawn log-uniformly from 1 to 8192, once in each of `draws` ranges."""
    draw = random.Random(seed).random
    return [
        (round(8192 ** ((i + draw()) / draws)), n, k) for n, k in MODEL_LAYERS for i in range(draws)
    ]


def middle_suite(seed: int, draws: int) -> list[Shape]:
    """A server's batches: M from 129 to 1100, and half of them just above a multiple of 128."""
    draw = random.Random(seed).randint
    return [
        (128 * draw(1, 8) + draw(1, 40) if i % 2 else draw(129, 1100), n, k)
        for n, k in MODEL_LAYERS + MIDDLE_LAYERS
        for i in range(draws)
    ]


def assorted(seed: int, count: int) -> list[Shape]:
    """Shapes from neither suite, with each size log-uniform."""
    draw = random.Random(seed).uniform

    def size(least: int, most: int, multiple: int) -> int:
        return multiple * round(least * (most / least) ** draw(0, 1) / multiple)

    return [(size(8, 8192, 1), size(512, 32768, 64), size(512, 16384, 128)) for _ in range(count)]


def small_layers(seed: int, count: int) -> list[Shape]:
    """A small model's layers at a few rows, where a split of K decides how full the GPU is."""
    draw = random.Random(seed).randint
    return [(draw(9, 40), 256 * draw(8, 24), 256 * draw(8, 24)) for _ in range(count)]


def batches(seed: int, count: int) -> list[tuple[int, Shape]]:
    """How many products a batch has, and their shape. As in attention, N or K is often small."""
    draw = random.Random(seed).choice
    sizes, small = (256, 512, 1024, 2048, 4096), (64, 128, 128, 256, 1024)
    found = [(draw(sizes), *[draw(small), draw(sizes)][:: draw((1, -1))]) for _ in range(count)]
    return [
        (max(min(2**34 // (m * n * k), 256) // draw((1, 4)), 2), (m, n, k)) for m, n, k in found
    ]
