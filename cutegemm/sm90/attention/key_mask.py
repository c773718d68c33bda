"""A block's part of the key mask. Lane `l` of each warp has the entries `l`, `l + 32` and so on."""

from functools import reduce

import cutlass
from cutlass import Int32, Int64, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.layout import SmemTile
from cutegemm.sm90.attention.scheduler import AttentionScheduler, AttentionTile, Field


def load_key_mask(scheduler: AttentionScheduler, tile: AttentionTile, block: Int32) -> list[Int32]:
    """An entry past the block or the sequence repeats the last one, or is 0 if there is none."""
    tile_kv, first = scheduler.spec.tile_kv, block * scheduler.spec.tile_kv
    last = cutlass.min(tile.field(Field.KEYS) - first, tile_kv) - 1
    start = scheduler.extras.key_mask + Int64(tile.field(Field.BATCH)) * scheduler.shape.keys
    start += tile.field(Field.FIRST_KEY) + first
    columns = [cutlass.min(cute.arch.lane_idx() + x, last) for x in range(0, tile_kv, 32)]
    return [ptx.load_words(start + x, 1, last >= 0)[0] for x in columns]


@cute.jit
def zero_masked_lines(tile: SmemTile, stage: Int32, entries: list[Int32], barrier: Int32) -> None:
    """Each of a warpgroup's warps clears a quarter of every masked line, for its next wgmma."""
    if cute.arch.vote_any_sync(reduce(cutlass.min, entries) == 0):
        quarter = tile.swizzle_bytes // 4
        for i in cutlass.range_constexpr(len(entries)):
            line = 32 * i + cute.arch.lane_idx()
            if (entries[i] == 0) & (line < tile.lines):
                start = stage + line * tile.swizzle_bytes + quarter * (cute.arch.warp_idx() & 3)
                for strip in cutlass.range_constexpr(0, tile.bytes, tile.strip_bytes):
                    ptx.smem_tensor(start + strip, Int32, quarter // 4).fill(0)
        cute.arch.fence_view_async_shared()
        cute.arch.barrier(barrier_id=barrier, number_of_threads=128)
