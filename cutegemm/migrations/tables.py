"""Configs that a tuned table or a record of calls names, and that no kernel offers any longer."""

import re
from collections.abc import Iterable

# Triton's tiles have since changed their tile_k, their stages and their splits of K.
TRITON_CONFIG = re.compile(r"(\d+x\d+)x\d+ warps=[48] stages=[2-4](?: split_k=([2-8]))?")
# Hopper's tiles that others now beat at every shape. The cost model finds which one.
RETIRED_TILES = {
    "128x112x128 cluster=2x1",
    "128x160x128 cluster=1x2",
    "128x176x128 swapped",
    "128x208x128 cluster=1x2",
    "128x256x128 cluster=1x2",
}


def is_retired(kernel: str, text: str) -> bool:
    return kernel.startswith("sm90.") and text.partition(" split_k=")[0] in RETIRED_TILES


def translate_config(text: str, offered: Iterable[str]) -> str | None:
    """The offered config with the same tile, and the nearest number of splits."""
    if not (old := TRITON_CONFIG.fullmatch(text)):
        return None
    alike = [x for x in map(TRITON_CONFIG.fullmatch, offered) if x and x[1] == old[1]]
    nearest = min(alike, key=lambda x: abs(int(x[2] or 1) - int(old[2] or 1)), default=None)
    return nearest[0] if nearest else None
