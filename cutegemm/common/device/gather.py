"""Gathers the rows of `moe`'s tokens into a stage, in the swizzled layout that TMA would give."""

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.arch import inline_ptx

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import GemmParams
from cutegemm.common.device.layout import SmemTile
from cutegemm.common.device.scales import ROWS_PER_PASS, SCALE_THREADS, BlockScales
from cutegemm.common.device.scheduler import WorkTile
from cutegemm.common.host.spec import GemmSpec


def load_tokens(scales: BlockScales, params: GemmParams, work: WorkTile) -> None:
    """Each warp puts those of its own rows in shared memory, for the data and for its scales."""
    spec, (first, lane) = scales.spec, _thread_coord()
    rows = [first + ROWS_PER_PASS * lane + down for down in range(0, spec.token_bytes // 4, 64)]
    pairs = [work.origin[spec.m_mode] + row for row in rows]
    tokens = [params.token_of(spec, cutlass.min(pair, work.m_end - 1)) for pair in pairs]
    cute.arch.sync_warp()
    for row, pair, token in zip(rows, pairs, tokens, strict=True):
        token = cutlass.select_(pair < work.m_end, token, Int32(-1))
        ptx.smem_tensor(scales.token_address(row), Int32)[0] = token
    cute.arch.sync_warp()


def read_tokens(scales: BlockScales) -> list[Int32]:
    """This thread's tokens, or -1 past the group's end. They stay in registers for a chunk."""
    count, first = scales.spec.tile[scales.spec.m_mode] // ROWS_PER_PASS, _thread_coord()[0]
    address = scales.token_address(first)
    vectors = [ptx.smem_tensor(address + 4 * i, Int32, 4).load() for i in range(0, count, 4)]
    return [vectors[i // 4][i % 4] for i in range(count)]


def gather_rows(
    spec: GemmSpec, params: GemmParams, tokens: list[Int32], k_tile: Int32, stages: Int32,
    stage: Int32,
) -> None:  # fmt: skip
    """Rows past the group's end keep stale bytes, which reach no output that is stored."""
    tile, gmem = SmemTile.of(spec, spec.m_mode), params.operands[spec.m_mode]
    assert tile.line_bytes % 128 == 0
    row, byte = _thread_coord()[0], 16 * _thread_coord()[1]
    target, start = stages + stage * tile.bytes + tile.offset(row, byte), k_tile * tile.line_bytes
    pitch = Int32(gmem.layout.pitch * tile.itemsize)
    for across in range(0, tile.line_bytes, 128):
        left = params.k // tile.operand.packing * tile.itemsize - (start + across + byte)
        source = gmem.data + Int64(cutlass.select_(left > 0, start + across + byte, Int32(0)))
        size = cutlass.max(cutlass.min(left, 16), 0)  # the bytes past K become zero
        for i, token in enumerate(tokens):
            # One statement, or the compiler would keep a 64-bit address for each row.
            code = "{ .reg .b64 a; .reg .pred p; mad.wide.s32 a, {$r1}, {$r2}, {$r3}; "
            code += (
                "setp.ge.s32 p, {$r1}, 0; @p cp.async.cg.shared.global [{$r0}], [a], 16, {$r4}; }"
            )
            line = tile.shift(target, ROWS_PER_PASS * i, across)
            inline_ptx(code, read_only_args=[line, token, pitch, source, size])


def _thread_coord() -> tuple[Int32, Int32]:
    """This thread's first row, and its place in that row."""
    return ptx.div_mod(cute.arch.thread_idx()[0] & (SCALE_THREADS - 1), 8)
