"""Swizzled MX and NVFP4 scales, which TMA loads with the operands' stages, on the same barrier.

An atom is one word of K for 128 rows, in 512 bytes. TMA gives zeros for the atoms past K.
"""

from cutlass import Int32, Int64, Uint32
from cutlass.experimental.cuda import tensor_map

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import GemmParams
from cutegemm.common.device.ptx import Int, ceil_div
from cutegemm.common.device.scales import BlockScales, KTile
from cutegemm.common.host.spec import ATOM_BYTES, ATOM_ROWS, GemmSpec


def scale_maps(spec: GemmSpec, params: GemmParams) -> list[tensor_map.TensorMap]:
    """Runs on the host. A map's dimensions are an atom's words, K, and then the rows."""
    words = params.k // spec.scale_word_k if spec.tma_scales else 0
    return [
        tensor_map.create_tensor_map_tiled(
            operand.scale, Uint32, [ATOM_ROWS, words, ceil_div(operand.layout.rows, ATOM_ROWS)],
            [Int64(count) * (ATOM_BYTES // 16) for count in (1, words)],
            [ATOM_ROWS, spec.stage_scale_words, ceil_div(rows, ATOM_ROWS)],
        )
        for operand, rows in zip(params.operands, spec.tile[:2], strict=True)
        if spec.tma_scales
    ]  # fmt: skip


class StageScales(BlockScales):
    """`base` is the shared address of [stage][atoms of mma_a, then those of mma_b][word]."""

    def stage_address(self, stage: Int32, atom: Int = 0, word: int = 0) -> Int32:
        spec = self.spec
        index = atom * spec.stage_scale_words + word
        return self.base + stage * spec.stage_scale_bytes + ATOM_BYTES * index

    def atom_address(self, k_tile: KTile, word: int, atom: int) -> Int32:
        return self.stage_address(k_tile.stage.index, atom, word)

    def mma_word(
        self, k_tile: KTile, k: int, mode: int, row: Int32, block: int, blocks: int
    ) -> tuple[Int32, int]:
        """A lane's words for all the warp's blocks lie side by side, and are one load."""
        spec, row = self.spec, row + k_tile.first_rows[mode]
        word, byte = divmod(4 * k // spec.scale_word_k, 4)
        within = 16 * (row & 31) + 4 * ((row >> 5) & 3)
        address = self.atom_address(k_tile, word, mode) + within
        packed = ptx.smem_tensor(address, Int32, blocks).load()[block]
        return self.from_k_tile_on(k_tile, packed), byte
