"""The last 16 or 32 rows of a hybrid tile, for an M that is just above a multiple of 128.

wgmma's M is always 64, and swapping a whole tile makes each thread read a block scale for every
other accumulator. So only these rows are swapped. They share the tile's stage of the weight.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from cutlass import Float32, Int32, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.epilogue import EpilogueParams, epilogue
from cutegemm.common.device.launch import Output
from cutegemm.common.device.layout import FRAGMENT_ROWS, SmemTile
from cutegemm.common.device.pipeline import PipelineState
from cutegemm.common.device.producer import SharedStorage
from cutegemm.common.device.ptx import Int
from cutegemm.common.device.scales import BlockScales, KTile
from cutegemm.common.device.scheduler import WorkTile
from cutegemm.common.device.store import DirectStore
from cutegemm.sm90 import wgmma
from cutegemm.sm90.gemm.config import Sm90GemmSpec
from cutegemm.sm90.gemm.mma import tiled_mma


@dataclass(frozen=True)
class Tail:
    whole: Sm90GemmSpec
    storage: SharedStorage
    acc: cute.Tensor  # (value, fragment), as in a tile of `whole.tail`
    warp: Int32  # among the consumers

    @property
    def rows(self) -> range:
        """Its rows of the whole tile."""
        return range(self.whole.tile[0] - self.whole.config.tail_rows, self.whole.tile[0])

    @property
    def block(self) -> Int32:
        """This warpgroup's first block of 64 rows of the weight."""
        return (self.warp >> 2) * self.whole.tail.fragments

    @property
    def row(self) -> Int32:
        """This warp's first row of the weight."""
        return 64 * self.block + FRAGMENT_ROWS * (self.warp & 3)

    def wgmma(self, round: int, ks: range, k_tile: KTile) -> Callable[[], None] | None:
        """Adds its piece to one of the tile's rounds of wgmmas, and returns what promotes that.

        Where there are two rounds, pieces of 16 rows need the fewest registers.
        """
        whole, spec, (smem_a, smem_b) = self.whole, self.whole.tail, self.storage.stages
        has_rounds = whole.fragments > 1 or whole.mma_n < whole.tile[1]
        width, stage = 16 if has_rounds else len(self.rows), k_tile.stage.index
        pieces = list(product(range(spec.fragments), range(len(self.rows) // width)))
        assert len(pieces) <= 1 + has_rounds
        if round >= len(pieces):
            return None
        (fragment, part), mma = pieces[round], tiled_mma(spec, width)
        a = wgmma.operand_a(mma, smem_b)[None, self.block + fragment, None, stage]
        b = wgmma.operand_b(mma, wgmma.rows_of(smem_a, SmemTile.of(whole, 0), self.rows))
        partial_acc = cute.make_rmem_tensor(width // 2, Float32)
        for k in range(ks.start // 32, ks.stop // 32):
            wgmma.issue(mma, partial_acc, a[None, k], b[None, part, k, stage], 32 * k > ks.start)

        def promote() -> None:
            scales = _TailScales(spec, None, Int32(0), whole=self.storage.scales)  # type: ignore[arg-type]
            scale = scales.reader(k_tile, ks.start, self.row + 64 * fragment)
            for i, own in enumerate(range(part * width // 2, (part + 1) * width // 2)):
                total = self.acc[own, fragment]
                self.acc[own, fragment] = ptx.ordered_fma(partial_acc[i], scale(own), total)

        return promote

    def store(self, state: PipelineState, out: Output, work: WorkTile) -> None:
        spec = self.whole.tail
        params = _TailParams(spec, Int32(0), self.storage.epilogue_params)
        work = work._replace(origin=(work.origin[1], work.origin[0] + self.rows.start))
        epilogue(self.acc, params, state, DirectStore(spec, out), work, (self.row, 0), 64)


@dataclass(frozen=True, kw_only=True)
class _TailScales(BlockScales):
    """It finds the tail's block scales among those of the whole tile."""

    whole: BlockScales

    def address(self, chunk: PipelineState, word: Int, mode: int, index: Int) -> Int32:
        rows, a = self.whole.spec.tile[0], self.whole.spec.mma_a
        skipped = (rows - self.spec.tile[1]) // a.rows_per_scale(rows)
        return self.whole.address(chunk, word, 1 - mode, index + mode * skipped)


@dataclass(frozen=True)
class _TailParams(EpilogueParams):
    """The same for its row scales and bias."""

    whole: EpilogueParams

    def address(self, state: PipelineState, mode: int, index: Int, is_bias: bool = False) -> Int32:
        skipped = self.whole.spec.tile[0] - self.spec.tile[1]
        return self.whole.address(state, 1 - mode, index + mode * skipped, is_bias)
