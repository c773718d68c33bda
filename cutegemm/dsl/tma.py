"""Tiles in swizzled shared memory, and the TMA stores that drain them."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from cutegemm.dsl.tile import swizzle_bytes


def tile_layout(
    dtype: Any, tile: tuple[int, int], count: int, row_major: bool = True
) -> cute.ComposedLayout:
    size = dtype.width // 8
    row_bytes = swizzle_bytes(tile[row_major] * size)
    run = row_bytes // size
    if row_major:
        atom, order = cute.make_layout((8, run), stride=(run, 1)), (0, 1, 2)
    else:
        atom, order = cute.make_layout((run, 8), stride=(1, run)), (1, 0, 2)
    swizzle = cute.make_swizzle(row_bytes.bit_length() - 5, 4, 3)
    return cute.tile_to_shape(cute.make_composed_layout(swizzle, 0, atom), (*tile, count), order)


def allocate_tiles(
    smem: SmemAllocator, dtype: Any, tile: tuple[int, int], count: int, row_major: bool = True
) -> cute.Tensor:
    layout = tile_layout(dtype, tile, count, row_major)
    return smem.allocate_tensor(dtype, layout.outer, byte_alignment=1024, swizzle=layout.inner)


def describe_store(out: cute.Tensor, pitch: Int64, tile: tuple[int, int]) -> Any:
    """On the host. The matrix starts, and its rows end, on multiples of 16 bytes."""
    dtype, address = out.element_type, out.iterator.toint()
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=16)
    strides = cute.assume(pitch, divby=128 // dtype.width), 1
    target = cute.make_tensor(pointer, cute.make_layout(out.shape, stride=strides))
    layout = cute.slice_(tile_layout(dtype, tile, 1), (None, None, 0))
    return cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileS2GOp(), target, layout, tile)


@dataclass(frozen=True)
class Stores:
    """Copies from shared slots to a global matrix's tiles. A whole warp calls them."""

    atom: cute.CopyAtom
    slots: cute.Tensor
    tiles: cute.Tensor

    @staticmethod
    def make(descriptor: Any, shared: cute.Tensor) -> "Stores":
        tile = cute.size(shared, mode=[0]), cute.size(shared, mode=[1])
        tiles = cute.local_tile(descriptor.tma_tensor, tile, (None, None))
        both = cute.group_modes(shared, 0, 2), cute.group_modes(tiles, 0, 2)
        alone = 0, cute.make_layout(1)
        return Stores(descriptor.atom, *cpasync.tma_partition(descriptor.atom, *alone, *both))

    def start(self, row: Int32, column: Int32, slot: Int32) -> None:
        cute.copy(self.atom, self.slots[None, slot], self.tiles[None, row, column])
        cute.arch.cp_async_bulk_commit_group()
