"""A warp holds its sums in slabs of 16 rows, laid out as every NVIDIA MMA leaves them.

Value `i` of lane `l` is at row `l // 4 + 8 * (i // 2 % 2)` and column
`8 * (i // 4) + 2 * (l % 4) + i % 2`.
"""

from typing import Any

from cutlass import Float32, Int32, cute

from cutegemm.dsl.spec import Spec

SLAB_ROWS = 16


def position(i: int) -> tuple[int, int]:
    """The row and column of a slab's value `i`, from those of the lane's first."""
    return 8 * (i // 2 % 2), 8 * (i // 4) + i % 2


def lane_origin() -> tuple[Int32, Int32]:
    lane = cute.arch.lane_idx()
    return lane >> 2, 2 * (lane & 3)


def sum_dtype(spec: Spec) -> Any:
    return Int32 if spec.right.dtype == "int8" else Float32
