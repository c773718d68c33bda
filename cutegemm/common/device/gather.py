"""Gathers the rows of `moe`'s tokens into a stage, in the swizzled layout that TMA would give."""

import cutlass
from cutlass import Int32, Int64, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import GemmParams
from cutegemm.common.device.layout import SmemTile
from cutegemm.common.device.scales import ROWS_PER_PASS, SCALE_THREADS, BlockScales
from cutegemm.common.device.scheduler import WorkTile

PASSES = 4  # in each of which eight threads copy 128 bytes of a row


def load_tokens(scales: BlockScales, params: GemmParams, work: WorkTile) -> None:
    """Each warp puts those of its own rows in shared memory. From global memory they miss L1."""
    spec, (first, lane) = scales.spec, _thread_coord()
    rows = [first + ROWS_PER_PASS * lane + down for down in range(0, spec.token_bytes // 4, 64)]
    pairs = (cutlass.min(work.origin[spec.m_mode] + row, work.m_end - 1) for row in rows)
    tokens = [params.token_of(spec, pair) for pair in pairs]
    cute.arch.sync_warp()
    for row, token in zip(rows, tokens, strict=True):
        ptx.smem_tensor(scales.token_address(row), Int32)[0] = token
    cute.arch.sync_warp()


@cute.jit
def gather_rows(
    scales: BlockScales, params: GemmParams, work: WorkTile, k_tile: Int32, stages: Int32,
    stage: Int32,
) -> None:  # fmt: skip
    """Rows past the group's end keep stale bytes, which reach no output that is stored."""
    spec = scales.spec
    count = cutlass.min(work.m_end - work.origin[spec.m_mode], spec.tile[spec.m_mode])
    for row in cutlass.range(_thread_coord()[0], count, ROWS_PER_PASS * PASSES, unroll=1):
        _copy(scales, params, row, count, k_tile, stages, stage)


def _copy(
    scales: BlockScales, params: GemmParams, row: Int32, count: Int32, k_tile: Int32,
    stages: Int32, stage: Int32,
) -> None:  # fmt: skip
    spec, byte = scales.spec, 16 * _thread_coord()[1]
    tile, gmem = SmemTile.of(spec, spec.m_mode), params.operands[spec.m_mode]
    tokens = ptx.smem_tensor(scales.token_address(row), Int32, PASSES).load()
    target, start = stages + stage * tile.bytes + tile.offset(row, byte), k_tile * tile.line_bytes
    for across in range(0, tile.line_bytes, 128):
        left = params.k * tile.itemsize - (start + across + byte)
        source = gmem.data + Int64(cutlass.select_(left > 0, start + across + byte, Int32(0)))
        size = cutlass.max(cutlass.min(left, 16), 0)  # the bytes past K become zero
        for i in range(min(PASSES, tile.rows // ROWS_PER_PASS)):
            address, down = (
                source + tokens[i] * (gmem.layout.pitch * tile.itemsize),
                ROWS_PER_PASS * i,
            )
            ptx.cp_async(tile.shift(target, down, across), address, 16, size, row + down < count)


def _thread_coord() -> tuple[Int32, Int32]:
    """This thread's first row, and its place in that row."""
    return ptx.div_mod(cute.arch.thread_idx()[0] & (SCALE_THREADS - 1), 8)
