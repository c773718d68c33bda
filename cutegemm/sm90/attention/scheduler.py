"""Which tiles of queries a persistent cluster takes, and which blocks of keys each one sees.

The heads whose keys fit in L2 run together. Among them the last queries go first, as they take
longest. One thread of each CTA works out a tile, and leaves it in shared memory for the others.
"""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute
from cutlass.cute.arch import inline_ptx
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.layout import FRAGMENT_ROWS
from cutegemm.common.device.pipeline import Pipeline, PipelineState
from cutegemm.common.device.ptx import Int, ceil_div, div_mod
from cutegemm.sm90.attention.host import STATIC_TILES, Sm90AttentionSpec

# A long tile's successor is claimed when only its last few blocks of keys are still to be loaded.
# An earlier claim may go to a CTA that ends late, which leaves the SMs uneven.
LONG_TILE, LAST_BLOCKS = 4, 2


class AttentionShape(NamedTuple):
    batch: Int32
    queries: Int32
    keys: Int32
    heads: Int32
    kv_heads: Int32
    head_dim: Int32
    v_dim: Int32
    means_pitch: Int32
    v_scales_pitch: Int32
    sequences: Int32  # that are packed in one row of the batch
    key_blocks: Int32  # in one row of the batch, as the quantisers count them
    tiles: Int32  # of one head in one row of the batch
    heads_in_l2: Int32  # in units of a tile's heads
    causal: Int32
    window: Int32
    clusters: Int32
    scale: Float32
    softcap: Float32


class Extras(NamedTuple):
    """The addresses that only some calls use. The first are those of `PreparedInputs`."""

    k_scales: Int64
    k_means: Int64
    v_scales: Int64
    q_starts: Int64
    k_starts: Int64
    sinks: Int64
    key_mask: Int64
    lse: Int64


class Field(IntEnum):
    BLOCKS = 0  # of keys; 0 marks the end of the CTA's work
    LAST_BLOCK = auto()  # the blocks are taken from here down, so the diagonal comes first
    UNMASKED_BEGIN = auto()  # the iterations in which every query sees the whole block
    UNMASKED_END = auto()
    BATCH = auto()
    SEQUENCE = auto()  # the same as the batch, unless sequences are packed
    HEAD = auto()  # the tile's first
    KV_HEAD = auto()
    FIRST_ROW = auto()  # of `q`
    ROWS = auto()
    FIRST_KEY = auto()
    KEYS = auto()
    DIAGONAL = auto()  # row `i` of the tile sees the sequence's keys up to `i + DIAGONAL`
    FIRST_KEY_BLOCK = auto()  # of the sequence, among `key_blocks`


class AttentionTile(NamedTuple):
    """A field is read where it is needed, because consumers have no registers to keep it in."""

    address: Int32

    def field(self, field: Field) -> Int32:
        return ptx.smem_tensor(self.address + 4 * int(field), Int32)[0]


@dataclass(frozen=True)
class AttentionScheduler:
    spec: Sm90AttentionSpec
    shape: AttentionShape
    extras: Extras
    counter: Int64  # 0 if no CTA needs it
    pipeline: Pipeline
    base: Int32
    nearly_loaded: Pipeline  # a stage with no data, which a long tile's last loads fill
    claims: Pipeline  # takes the counter's value from the first CTA of a cluster to the second
    claimed: Int32  # the shared address of that value

    @staticmethod
    def allocate(
        smem: SmemAllocator, spec: Sm90AttentionSpec, shape: AttentionShape, extras: Extras,
        counter: Int64,
    ) -> "AttentionScheduler":  # fmt: skip
        base = ptx.allocate_bytes(smem, 4 * len(Field) * STATIC_TILES)
        pipeline = Pipeline.allocate(smem, STATIC_TILES)
        signals = Pipeline.allocate(smem, 1), Pipeline.allocate(smem, 1)
        claimed = ptx.allocate_bytes(smem, 16)
        return AttentionScheduler(spec, shape, extras, counter, pipeline, base, *signals, claimed)

    def init_barriers(self, readers: int) -> None:
        self.pipeline.init(1, readers)
        self.nearly_loaded.init(1, 1)
        self.claims.init(1, 1)

    def origin(self, warp: Int32) -> tuple[Int, Int32]:
        """The head and the first query of a consumer warp of this CTA, relative to its tile."""
        if self.spec.tile_heads == 1:
            return 0, FRAGMENT_ROWS * warp
        return self.rank * self.spec.consumers + (warp >> 2), FRAGMENT_ROWS * (warp & 3)

    @property
    def rank(self) -> Int:
        return cute.arch.block_idx_in_cluster() if self.spec.cluster_size > 1 else 0

    def tile(self, number: Int32) -> AttentionTile:
        """This CTA's tile of that number, which is valid between `wait` and `release`."""
        return AttentionTile(self.base + 4 * len(Field) * self.pipeline.state_at(number).index)

    def wait(self, number: Int32) -> Boolean:
        """Returns whether there is such a tile."""
        self.pipeline.consumer_wait(self.pipeline.state_at(number))
        return self.tile(number).field(Field.BLOCKS) > 0

    def release(self, number: Int32) -> None:
        self.pipeline.consumer_release(self.pipeline.state_at(number))

    @cute.jit
    def report_load(self, block: Int32, blocks: Int32) -> None:
        """The thread that loads the keys calls this for each block of a tile."""
        if (blocks >= LONG_TILE) & (block == blocks - LAST_BLOCKS):
            self.nearly_loaded.producer_commit(PipelineState.start())

    @cute.jit
    def run(self) -> None:
        """The role of one thread. All other reads of global memory follow from its tiles."""
        total = self.shape.tiles * self._head_count()
        number, turn, long_tiles, is_done = Int32(0), Int32(0), Int32(0), Boolean(False)
        ptx.wait_for_previous_kernel()
        while not is_done:
            self.pipeline.producer_acquire(self.pipeline.state_at(number))
            index = self._claim(turn)
            is_done, turn = index >= total, turn + 1
            rows = self._describe(self.tile(number), cutlass.min(index, total - 1), is_done)
            if is_done | (rows > 0):  # packed sequences have some tiles to spare
                self.pipeline.producer_commit(self.pipeline.state_at(number))
                if self.tile(number).field(Field.BLOCKS) >= LONG_TILE:
                    self.nearly_loaded.consumer_wait(self.nearly_loaded.state_at(long_tiles))
                    long_tiles += 1
                number += 1

    def _head_count(self) -> Int32:
        """Over the batch, where a tile's heads count as one."""
        return self.shape.batch * div_mod(self.shape.heads, self.spec.tile_heads)[0]

    @cute.jit
    def _claim(self, turn: Int32) -> Int32:
        """The first turns go back and forth over the clusters, which evens out their work."""
        own = div_mod(cute.arch.block_idx()[0], self.spec.cluster_size)[0]
        count = self.shape.clusters
        index = turn * count + cutlass.select_((turn & 1) == 1, count - 1 - own, own)
        if (turn >= STATIC_TILES) & (self.counter != 0):
            taken = Int32(0)
            if self.rank == 0:
                code = "atom.relaxed.gpu.global.add.s32 {$w0}, [{$r0}], 1;"
                taken = inline_ptx(code, write_only_types=[Int32], read_only_args=[self.counter])
            if const_expr(self.spec.cluster_size > 1):
                taken = self._share(taken, self.claims.state_at(turn - STATIC_TILES))
            index = STATIC_TILES * count + taken
        return index

    @cute.jit
    def _share(self, value: Int32, state: PipelineState) -> Int32:
        """The second CTA asks for the first one's value, so neither signals a CTA that has left."""
        request, answer = self.claims.empty_barrier(state), self.claims.full_barrier(state)
        if self.rank == 0:
            cute.arch.mbarrier_wait(request, state.phase)
            target, barrier = ptx.mapa(self.claimed, Int32(1)), ptx.mapa(answer.toint(), Int32(1))
            ptx.st_async(target, [value] * 4, barrier)
        else:
            cute.arch.mbarrier_arrive_and_expect_tx(answer, 16)
            cute.arch.mbarrier_arrive(request, Int32(0))
            cute.arch.mbarrier_wait(answer, state.phase)
            value = ptx.smem_tensor(self.claimed, Int32)[0]
        return value

    def _describe(self, tile: AttentionTile, index: Int32, is_done: Boolean) -> Int32:
        """Fills in the tile, and returns its number of rows."""
        shape, extras = self.shape, self.extras
        tile_q, tile_kv = self.spec.tile_queries, self.spec.tile_kv

        def write(field: Field, value: Int32) -> Int32:
            ptx.smem_tensor(tile.address + 4 * int(field), Int32)[0] = value
            return value

        # The section with fewer heads comes first. As the last, it would leave the SMs uneven.
        whole, count = shape.heads_in_l2, self._head_count()
        missing = ceil_div(count, whole) * whole - count
        end = (div_mod(div_mod(index, shape.tiles)[0] + missing, whole)[0] + 1) * whole - missing
        first = cutlass.max(end - whole, 0)
        from_last, offset = div_mod(index - first * shape.tiles, end - first)
        batch, head = div_mod((first + offset) * self.spec.tile_heads, shape.heads)
        sequence, position = write(Field.BATCH, batch), shape.tiles - 1 - from_last
        write(Field.KV_HEAD, div_mod(write(Field.HEAD, head) * shape.kv_heads, shape.heads)[0])
        first_row, queries, first_key, keys, first_block = 0, shape.queries, 0, shape.keys, 0
        if self.spec.packed:
            sequence = self._find_sequence(position)
            first_row, queries = _bounds(extras.q_starts, sequence)
            first_key, keys = _bounds(extras.k_starts, sequence)
            position -= div_mod(first_row, tile_q)[0] + sequence
            first_block = div_mod(first_key, tile_kv)[0] + sequence
        write(Field.SEQUENCE, sequence)
        write(Field.FIRST_KEY, Int32(first_key))
        write(Field.FIRST_KEY_BLOCK, Int32(first_block))
        query = position * tile_q
        write(Field.FIRST_ROW, first_row + query)
        rows = write(Field.ROWS, cutlass.min(queries - query, tile_q) * Int32(query >= 0))
        diagonal = cutlass.select_(shape.causal != 0, query + keys - queries, keys)
        write(Field.DIAGONAL, diagonal)
        write(Field.KEYS, keys)

        def block_of(key: Int32) -> Int32:
            return div_mod(cutlass.max(cutlass.min(key, keys), 0), tile_kv)[0]

        last = write(Field.LAST_BLOCK, block_of(cutlass.min(diagonal + rows, keys) - 1))
        begin = write(Field.UNMASKED_BEGIN, cutlass.max(last + 1 - block_of(diagonal + 1), 1))
        blocks = end = last + 1
        if self.spec.window:
            blocks = last + 1 - block_of(diagonal + 1 - shape.window)
            edge = ceil_div(cutlass.max(diagonal + rows - shape.window, 0), tile_kv)
            begin = write(Field.UNMASKED_BEGIN, cutlass.min(begin, blocks))
            end = cutlass.max(last + 1 - edge, begin)
        write(Field.UNMASKED_END, end)
        write(Field.BLOCKS, blocks * Int32(is_done == 0))
        return rows

    @cute.jit
    def _find_sequence(self, position: Int32) -> Int32:
        """Sequence `i` owns the tiles from `starts[i] // tile_queries + i` on."""
        low, high = Int32(0), self.shape.sequences
        while high - low > 1:
            middle = (low + high) >> 1
            start = ptx.load_global(self.extras.q_starts, Int32, middle)
            is_before = div_mod(start, self.spec.tile_queries)[0] + middle <= position
            low = cutlass.select_(is_before, middle, low)
            high = cutlass.select_(is_before, high, middle)
        return low


def _bounds(starts: Int64, sequence: Int32) -> tuple[Int32, Int32]:
    first, end = (ptx.load_global(starts, Int32, sequence + i) for i in range(2))
    return first, end - first
