"""Widens a quantised weight on its way into an MMA's left registers."""

from cutlass import Int32, Uint8, Uint16

from cutegemm.dsl import decode, ptx
from cutegemm.dsl.block_scales import BlockScales, Place
from cutegemm.dsl.slab import lane_origin, position
from cutegemm.dsl.tile import Tile


def widen(stages: Int32, scales: BlockScales, place: Place, k: int, top: Int32) -> list[Int32]:
    """16 values of K of the slab at row `top`, read as the checkpoint stores them."""
    spec, (row, column) = scales.spec, lane_origin()
    weight, tile = spec.left, Tile.of(spec, 0)
    decoder = decode.Decoder(spec.right.dtype, spec.converts_fp8)
    stage = stages + place.stage.slot * tile.bytes
    first = stage + tile.offset(top + row, column * weight.bits // 8)
    registers = []
    for down, across in map(position, range(0, 8, 2)):
        address = tile.moved(first, down, (k + across) * weight.bits // 8)
        code = ptx.shared_values(address, Uint8 if weight.bits == 4 else Uint16)[0]
        code = Int32(code) & (4**weight.bits - 1)
        if spec.packed_scales and not spec.promote_every:
            word = scales.packed_word(place, k, 0, top + row + down)
            registers.append(decoder.scaled_pair(code, *word, weight))
        else:
            registers.append(decoder.pair(code, weight.dtype))
    return registers
