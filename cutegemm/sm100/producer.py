"""Where tcgen05 needs its inputs loaded differently from Hopper: in CTA pairs, and in atoms."""

from typing import cast

import cutlass
from cutlass import Boolean, Int32, Int64, const_expr, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import GemmParams
from cutegemm.common.device.pipeline import PipelineState
from cutegemm.common.device.producer import Producer, TmaLoader
from cutegemm.common.device.ptx import Int, ceil_div, div_mod
from cutegemm.common.device.scales import BlockScales
from cutegemm.common.device.scheduler import WorkTile
from cutegemm.common.host.spec import ATOM_BYTES, ATOM_ROWS, CHUNK_WORDS, BlockScaleSpec

LEADER = 0  # the rank of the CTA that issues a pair's MMAs


class PairProducer(Producer):
    """Each CTA loads its own `mma_a` and half of `mma_b`. The leader's barrier counts both."""

    def loader(self, mode: int) -> TmaLoader:
        base = self.storage.stage_base(mode)
        return TmaLoader(self.boxes[mode], base, self.l2_policy(mode), cta_pair=True)

    def first_row(self, mode: int, work: WorkTile) -> Int32:
        return work.origin[mode] + mode * self.scheduler.cta_coord[0] * (self.spec.tile[1] // 2)

    def expect_tx(self, state: PipelineState, size: Int32) -> Int32:
        barrier = self.storage.pipeline.full_barrier(state)
        cute.arch.mbarrier_arrive_and_expect_tx(barrier, size, LEADER)
        return ptx.mapa(barrier.toint(), Int32(LEADER))


class AtomScales(BlockScales):
    """MX and NVFP4 scales, which tcgen05 takes in the order of NVIDIA's swizzled layout."""

    def position(self, index: Int) -> Int:
        return (index & -ATOM_ROWS) + 4 * (index & 31) + ((index >> 5) & 3)

    @cute.jit
    def load_operand(
        self, chunk: PipelineState, params: GemmParams, mode: int, first_row: Int32, first_k: Int32
    ) -> None:
        """Swizzled scales are already in that order, so whole atoms go 16 bytes at a time."""
        spec, scale = self.spec, cast(BlockScaleSpec, self.spec.operands[mode].block_scale)
        in_atoms = Boolean(False)
        has_whole_atoms = spec.tile[mode] % ATOM_ROWS == 0 and not spec.operands[mode].gated
        if const_expr(scale.swizzled and scale.aligned_words and has_whole_atoms):
            # The last atom along K may hold NaN in its padding, which must not be copied.
            inside_k = CHUNK_WORDS * spec.scale_word_k <= params.k - first_k
            in_atoms = inside_k & ((params.operands[mode].scale & 15) == 0)
            if in_atoms:
                self._copy_atoms(chunk, params, mode, first_row, first_k)
        if not in_atoms:
            BlockScales.load_operand(self, chunk, params, mode, first_row, first_k)

    def _copy_atoms(
        self, chunk: PipelineState, params: GemmParams, mode: int, first_row: Int32, first_k: Int32
    ) -> None:
        gmem, word_k, lane = params.operands[mode], self.spec.scale_word_k, cute.arch.lane_idx()
        first = cute.arch.warp_idx() & 1  # each of the two warps takes every other word
        for index in range(0, self.spec.tile[mode], ATOM_ROWS):
            atom_row = div_mod(cutlass.min(first_row + index, gmem.layout.rows - 1), ATOM_ROWS)[0]
            atom = atom_row * ceil_div(params.k, word_k) + div_mod(first_k, word_k)[0] + first
            address = gmem.scale + Int64(atom) * ATOM_BYTES + Int64(16 * lane)
            for word in range(0, CHUNK_WORDS, 2):
                target = self.address(chunk, first + word, mode, index) + 16 * lane
                ptx.cp_async(target, address + ATOM_BYTES * word, 16)
