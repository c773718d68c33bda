"""How Hopper's kernels describe operands in shared memory, and issue one wgmma of any width."""

from cutlass import cute
from cutlass.cute.nvgpu import warpgroup

from cutegemm.common.device.layout import SmemTile
from cutegemm.common.device.ptx import Bool


def rows_of(stages: cute.Tensor, tile: SmemTile, rows: range) -> cute.Tensor:
    """Some rows of each stage of an operand, as (row, K, stage). A part of them must be K-major."""
    if len(rows) == tile.rows:
        return stages
    width, count = tile.swizzle_bytes // tile.itemsize, cute.size(stages, mode=[2])
    shape = len(rows), (width, tile.k_elements // width), count
    strides = width, (1, tile.rows * width), tile.rows * tile.k_elements
    layout = cute.make_layout(shape, stride=strides)
    return cute.make_tensor(stages.iterator + rows.start * width, layout)


def operand_a(mma: cute.TiledMma, stages: cute.Tensor) -> cute.Tensor:
    """The descriptors, as (mma, block of 64 rows, k, stage)."""
    return mma.make_fragment_A(mma.get_slice(0).partition_A(stages))


def operand_b(mma: cute.TiledMma, stages: cute.Tensor) -> cute.Tensor:
    """The descriptors, as (mma, block of the wgmma's width, k, stage)."""
    return mma.make_fragment_B(mma.get_slice(0).partition_B(stages))


def issue(
    mma: cute.TiledMma, acc: cute.Tensor, a: cute.Tensor, b: cute.Tensor, accumulate: Bool
) -> None:
    """A wgmma that is narrower than `acc` uses its first values."""
    shape = mma.partition_shape_C((64, cute.size(mma.shape_mnk, mode=[1])))
    target = cute.make_tensor(acc.iterator, cute.make_layout(shape))
    mma.set(warpgroup.Field.ACCUMULATE, accumulate)
    cute.gemm(mma, target, *(cute.append_ones(x, up_to_rank=3) for x in (a, b)), target)
