"""Gathers the rows of `moe`'s tokens into a stage, in the swizzled layout that TMA would give."""

import cutlass
from cutlass import Int32, Int64, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import GemmParams
from cutegemm.common.device.layout import SmemTile
from cutegemm.common.device.scales import SCALE_THREADS
from cutegemm.common.device.scheduler import WorkTile
from cutegemm.common.host.spec import GemmSpec

ROWS_PER_PASS = SCALE_THREADS // 8  # eight threads copy 128 bytes of a row
PASSES_IN_FLIGHT = 4


@cute.jit
def gather_rows(
    spec: GemmSpec, params: GemmParams, work: WorkTile, k_tile: Int32, stages: Int32, stage: Int32
) -> None:
    """Rows past the group's end keep stale bytes, which reach no output that is stored."""
    mode = spec.m_mode
    count = cutlass.min(work.m_end - work.origin[mode], spec.tile[mode])
    first = (cute.arch.thread_idx()[0] & (SCALE_THREADS - 1)) >> 3
    for row in cutlass.range(first, count, ROWS_PER_PASS * PASSES_IN_FLIGHT, unroll=1):
        _copy(spec, params, work.origin[mode], row, count, k_tile, stages, stage)


def _copy(
    spec: GemmSpec, params: GemmParams, origin: Int32, row: Int32, count: Int32, k_tile: Int32,
    stages: Int32, stage: Int32,
) -> None:  # fmt: skip
    """The tokens are read again for each K tile, from L1, which spares the registers."""
    tile, gmem = SmemTile.of(spec, spec.m_mode), params.operands[spec.m_mode]
    downs = range(0, min(ROWS_PER_PASS * PASSES_IN_FLIGHT, tile.rows), ROWS_PER_PASS)
    rows = [origin + cutlass.min(row + down, count - 1) for down in downs]
    tokens = [params.of_row(spec, spec.m_mode, x)[1] for x in rows]
    byte = 16 * (cute.arch.lane_idx() & 7)
    target, start = stages + stage * tile.bytes + tile.offset(row, byte), k_tile * tile.line_bytes
    for across in range(0, tile.line_bytes, 128):
        left = params.k * tile.itemsize - (start + across + byte)
        source = gmem.data + Int64(cutlass.select_(left > 0, start + across + byte, Int32(0)))
        size = cutlass.max(cutlass.min(left, 16), 0)  # the bytes past K become zero
        for down, token in zip(downs, tokens, strict=True):
            address = source + token * (gmem.layout.pitch * tile.itemsize)
            ptx.cp_async(tile.shift(target, down, across), address, 16, size, row + down < count)
