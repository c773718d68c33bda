"""LoRA's dropout mask, which applies to accumulators that hold only the low-rank term."""

from itertools import product

import cutlass
from cutlass import Float32, Int32, Int64, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import GemmParams
from cutegemm.common.device.layout import FRAGMENT_ROWS, lane_coord, value_coord
from cutegemm.common.device.ptx import Int, ceil_div
from cutegemm.common.device.scheduler import WorkTile


def load_mask(
    acc: cute.Tensor, params: GemmParams, work: WorkTile, corner: tuple[Int, Int],
    fragment_pitch: int = FRAGMENT_ROWS,
) -> cute.Tensor:  # fmt: skip
    """This lane's words for `acc` at `corner`, as (row, word). Past the edges any will do."""
    mask = cute.make_rmem_tensor((2 * acc.shape[1], acc.shape[0] // 16), Int32)
    pitch, first_row = (
        ceil_div(params.out.columns, 32),
        work.origin[0] + corner[0] + lane_coord()[0],
    )
    for i in range(mask.shape[0]):
        row = cutlass.min(first_row + fragment_pitch * (i // 2) + 8 * (i % 2), work.m_end - 1)
        line = params.extras.mask + 4 * Int64(row) * Int64(pitch)
        for j in range(mask.shape[1]):
            word = cutlass.min(((work.origin[1] + corner[1]) >> 5) + j, pitch - 1)
            mask[i, j] = ptx.load_global(line, Int32, word)
    return mask


def apply_mask(acc: cute.Tensor, mask: cute.Tensor) -> None:
    for fragment, i in product(range(acc.shape[1]), range(acc.shape[0])):
        down, across = value_coord(i)
        word = mask[2 * fragment + down // 8, across // 32] >> lane_coord()[1]
        is_kept = (word & (1 << across % 32)) != 0
        acc[i, fragment] = cutlass.select_(is_kept, acc[i, fragment], Float32(0.0))
