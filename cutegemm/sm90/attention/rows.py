"""The start and the end of a tile: a lane's part of two queries, and of their results."""

import operator
from dataclasses import dataclass
from functools import reduce
from itertools import product
from math import e, log, log2

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.layout import (
    FRAGMENT_ROWS,
    ROW_LANES,
    SmemTile,
    allocate_tiles,
    lane_coord,
)
from cutegemm.common.host.spec import OperandSpec
from cutegemm.core.attention import LARGEST_8_BIT
from cutegemm.formats.numeric import itemsize
from cutegemm.sm90.attention.host import WARPGROUP_ROWS, Sm90AttentionSpec
from cutegemm.sm90.attention.scheduler import AttentionScheduler, AttentionTile, Field


@dataclass(frozen=True)
class Queries:
    spec: Sm90AttentionSpec
    words: cute.Tensor  # wgmma's A operand
    staged: cute.Tensor | None  # the same in shared memory, if it is quantised and goes there
    scales: cute.Tensor  # with a block's own scale, these take 8-bit products to scores
    offsets: cute.Tensor | None  # what removing the keys' mean took from each row's scores

    @staticmethod
    def allocate(smem: SmemAllocator, spec: Sm90AttentionSpec) -> "Queries":
        words = cute.make_rmem_tensor(spec.head_dim * itemsize(spec.qk_dtype) // 8, Int32)
        scales, offsets = (cute.make_rmem_tensor(2, Float32) for _ in range(2))
        tile = spec.tile_q, spec.head_dim
        staged = allocate_tiles(smem, spec.qk_dtype, tile, 1) if spec.stages_q else None
        return Queries(spec, words, staged, scales, offsets if spec.restores_mean else None)

    def softmax_offsets(self) -> list[Float32] | None:
        """What the softmax's own scores lack. A soft cap has already added it."""
        if self.offsets is None or self.spec.softcap:
            return None
        return [self.offsets[0], self.offsets[1]]

    def load(
        self, scheduler: AttentionScheduler, tile: AttentionTile, stages: Int32, stage: Int32,
        warp: Int32,
    ) -> None:  # fmt: skip
        spec, lane = self.spec, cute.arch.lane_idx()
        smem = SmemTile(OperandSpec(spec.dtype), WARPGROUP_ROWS, spec.head_dim)
        base, row = stages + stage * smem.bytes, FRAGMENT_ROWS * (warp & 3)
        steps = range(0, smem.line_bytes, 32)
        if not spec.quantizes_qk:
            first = base + smem.offset(row + (lane & 15), lane & 16)
            loaded = [word for x in steps for word in ptx.ldmatrix(smem.shift(first, 0, x), False)]
            for i, word in enumerate(loaded):
                self.words[i] = word
            return
        first = base + smem.offset(row + lane_coord()[0], 4 * lane_coord()[1])
        factor = scheduler.shape.scale * log2(e)
        for half in range(2):  # an 8-bit word holds four consecutive values of a row
            pairs = [
                ptx.smem_tensor(smem.shift(first, 8 * half, x), Int32, 2).load() for x in steps
            ]
            values = ptx.to_floats([x[i] for x in pairs for i in range(2)], spec.dtype)
            words, scale = _quantize_row(values, spec.qk_dtype)
            self.scales[half] = factor * scale
            for i, word in enumerate(words):
                self.words[2 * i + half] = word
            if self.offsets is not None:
                self.offsets[half] = factor * _times_mean(values, scheduler, tile)
        if self.staged is not None:
            smem = SmemTile(OperandSpec(spec.qk_dtype), spec.tile_q, spec.head_dim)
            line = FRAGMENT_ROWS * warp + (lane & 15)
            first = self.staged.iterator.toint() + smem.offset(line, lane & 16)
            for i in range(0, cute.size(self.words), 4):
                words = [self.words[i + j] for j in range(4)]
                ptx.stmatrix(smem.shift(first, 0, 8 * i), words, False)


def _quantize_row(values: list[Float32], dtype: str) -> tuple[list[Int32], Float32]:
    """A lane's part of one row as words of four INT8 or FP8 values, and the row's scale."""
    amax = reduce(ptx.max_nan, map(cute.math.absf, values), Float32(1e-10))
    scale = ptx.all_reduce(amax, ptx.max_nan, ROW_LANES) * (1 / LARGEST_8_BIT[dtype])
    inverse = 1.0 / scale
    quads = [[x * inverse for x in values[i : i + 4]] for i in range(0, len(values), 4)]
    return [ptx.pack_bytes(quad, dtype) for quad in quads], scale


def _times_mean(
    values: list[Float32], scheduler: AttentionScheduler, tile: AttentionTile
) -> Float32:
    pitch, total = scheduler.shape.means_pitch, Float32(0.0)
    line = _head_address(scheduler, tile, scheduler.extras.k_means, pitch)
    for i in range(0, len(values), 4):
        channel = 4 * i + 2 * lane_coord()[1]
        means = ptx.load_floats(line + 4 * channel, "float32", 4, channel < pitch)
        total += reduce(operator.add, map(operator.mul, values[i : i + 4], means))
    return ptx.all_reduce(total, operator.add, ROW_LANES)


def _head_address(
    scheduler: AttentionScheduler, tile: AttentionTile, base: Int64, pitch: Int32
) -> Int64:
    """In an FP32 tensor of `[sequences, KV heads, pitch]`."""
    head = tile.field(Field.SEQUENCE) * scheduler.shape.kv_heads + tile.field(Field.KV_HEAD)
    return base + 4 * Int64(head) * pitch


def store_tile(
    scheduler: AttentionScheduler, tile: AttentionTile, warp: Int32, out: Int64, acc: cute.Tensor,
    totals: list[tuple[Float32, Float32]],
) -> None:  # fmt: skip
    """`totals` has the row_max and the row_sum of this lane's two rows."""
    spec, shape, extras, column = scheduler.spec, scheduler.shape, scheduler.extras, lane_coord()[1]
    own_head, first_row = scheduler.origin(warp)
    head, row = tile.field(Field.HEAD) + own_head, first_row + lane_coord()[0]
    factors, lines = [], []
    is_stored = [row + down < tile.field(Field.ROWS) for down in (0, 8)]
    for half, (row_max, row_sum) in enumerate(totals):
        token = Int64(tile.field(Field.BATCH)) * shape.queries + (tile.field(Field.FIRST_ROW) + row)
        lines.append((token + 8 * half) * shape.heads + head)
        share = Float32(1.0)
        if spec.sinks_dtype:
            sink = Float32(ptx.load_global(extras.sinks, ptx.DTYPES[spec.sinks_dtype], head))
            new_max = cute.arch.fmax(row_max, sink * log2(e))
            share = ptx.exp2(row_max - new_max)
            row_max, row_sum = new_max, row_sum * share + ptx.exp2(sink * log2(e) - new_max)
        inverse = share * cute.arch.rcp_approx(row_sum)
        factors.append(cutlass.select_(row_sum == 0.0, Float32(0.0), inverse))
        lse = (row_max + cute.math.log2(row_sum, fastmath=True)) * log(2)
        has_lse = is_stored[half] & (extras.lse != 0) & (column == 0)
        ptx.store_global(extras.lse + 4 * lines[half], [lse], has_lse)

    for first, half in product(range(0, spec.v_dim, 32), range(2)):
        words = []
        for across in range(first, first + 32, 8):
            pair = [acc[across // 2 + 2 * half + i] * factors[half] for i in range(2)]
            if spec.quantizes_pv:
                pitch = shape.v_scales_pitch
                line = _head_address(scheduler, tile, extras.v_scales, pitch)
                scales = ptx.gmem_tensor(line + 4 * ((across + column) & (pitch - 1)), Float32, 2)
                pair = [x * scales.load()[i] for i, x in enumerate(pair)]
            words.append(ptx.pack(pair[0], pair[1], spec.dtype))
        channel = first + 4 * column
        address = out + 2 * (lines[half] * shape.v_dim + channel)
        ptx.store_global(address, _transpose(words), is_stored[half] & (channel < shape.v_dim))


def _transpose(words: list[Int32]) -> list[Int32]:
    """Among the four lanes of a row, so that each one stores 16 consecutive bytes."""
    for bit, low in ((1, 0), (1, 2), (2, 0), (2, 1)):
        is_high, (x, y) = (cute.arch.lane_idx() & bit) != 0, (words[low], words[low + bit])
        received = cute.arch.shuffle_sync_bfly(cutlass.select_(is_high, x, y), bit)
        words[low] = cutlass.select_(is_high, received, x)
        words[low + bit] = cutlass.select_(is_high, y, received)
    return words
