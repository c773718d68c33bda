"""Starts wgmmas on one stage. A quantised weight is widened on its way into registers."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from cutegemm.dsl import ptx, weights
from cutegemm.dsl.block_scales import BlockScales, Place
from cutegemm.dsl.slab import sum_dtype
from cutegemm.sm90.config import Variant


@dataclass(frozen=True)
class Wgmma:
    variant: Variant
    left: cute.Tensor  # (rows, depth, stage) in shared memory
    right: cute.Tensor
    scales: BlockScales
    first_block: Int32  # this warpgroup's first block of 64 rows
    top: Int32  # this warp's first row

    def start(
        self, targets: dict[int, cute.Tensor], part: int, span: range, place: Place, add: Any
    ) -> None:
        """Start one group of wgmmas over a span of K, for each slab into its target."""
        variant, mma, slot = self.variant, self._instruction(), place.stage.slot
        thread = mma.get_slice(0)
        right = mma.make_fragment_B(thread.partition_B(self.right))
        mma_k = 256 // variant.right.bits
        pairs = [(k, slab) for k in span[::mma_k] for slab in targets]
        if variant.expands:
            left = [self._expand(mma, place, k, slab) for k, slab in pairs]
        else:
            blocks = mma.make_fragment_A(thread.partition_A(self.left))
            left = [blocks[None, self.first_block + slab, k // mma_k, slot] for k, slab in pairs]
        layout = cute.make_layout(mma.partition_shape_C((64, variant.mma_columns)))
        warpgroup.fence()  # orders earlier register accesses before the wgmmas
        for (k, slab), fragment in zip(pairs, left, strict=True):
            target = cute.make_tensor(targets[slab].iterator, layout)
            operands = fragment, right[None, part, k // mma_k, slot]
            mma.set(warpgroup.Field.ACCUMULATE, add if k == span.start else True)
            cute.gemm(mma, target, *(cute.append_ones(x, up_to_rank=3) for x in operands), target)
        warpgroup.commit_group()

    def _instruction(self) -> cute.TiledMma:
        variant = self.variant
        left, right = variant.right if variant.expands else variant.left, variant.right
        modes = [OperandMajorMode.K if s.k_major else OperandMajorMode.MN for s in (left, right)]
        if variant.expands:
            modes[0] = OperandMajorMode.K  # registers have no other layout
        source = warpgroup.OperandSource.RMEM if variant.expands else warpgroup.OperandSource.SMEM
        dtypes = ptx.DTYPES[left.dtype], ptx.DTYPES[right.dtype]
        shape = 64, variant.mma_columns
        return make_trivial_tiled_mma(*dtypes, *modes, sum_dtype(variant), (1, 1, 1), shape, source)

    def _expand(self, mma: cute.TiledMma, place: Place, k: int, slab: int) -> cute.Tensor:
        dtype = ptx.DTYPES[self.variant.right.dtype]
        fragment = cute.make_rmem_tensor(mma.partition_shape_A((64, 16)), dtype)
        registers = cute.recast_tensor(fragment, Int32)
        stages, top = self.left.iterator.toint(), self.top + 64 * slab
        for i, pair in enumerate(weights.widen(stages, self.scales, place, k, top)):
            registers[i] = pair
        return fragment[None, 0, 0]
