"""A lane's part of the GEMV.

The order of K does not matter to a sum. So a lane takes 32 consecutive values of each operand, in
whole 16-byte loads, and feeds them to `mma.sync` in place of the values that it expects.
Where the accumulators take the scales, an MMA must stay inside one group. The four lanes of a row
then exchange words, until each has a quarter of each group.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, cast

import cutlass
from cutlass import Float32, Int32, Int64, Uint8, cute
from cutlass.cute.arch import inline_ptx, shuffle_sync

from cutegemm.common.device import ptx
from cutegemm.common.device.dequant import Dequant, interleave_halves
from cutegemm.common.device.launch import GemmParams, GmemOperand
from cutegemm.common.device.layout import IN_QUAD, lane_coord
from cutegemm.common.device.mma_sync import mma_16bit
from cutegemm.common.device.ptx import Bool, div_mod
from cutegemm.common.device.scales import load_float_scale, scale_offset
from cutegemm.common.device.scheduler import WorkTile
from cutegemm.common.host.gemv import CHUNK, LANE_K
from cutegemm.common.host.spec import BlockScaleSpec, GemmSpec
from cutegemm.formats.numeric import itemsize


class Run(NamedTuple):
    """A lane's consecutive values in one row of the weight."""

    words: list[Int32]
    packed_scales: Int32 | None = None  # if they are multiplied into the values
    scale: Float32 | None = None  # which the accumulators take, unless the config is `rounded`
    zero_point: Int32 | None = None


@dataclass(frozen=True)
class Lane:
    spec: GemmSpec
    params: GemmParams
    origin: tuple[Int32, Int32]  # the first row of the weight, and of the activations

    @staticmethod
    def of(spec: GemmSpec, params: GemmParams, work: WorkTile) -> "Lane":
        row = params.token_of(spec, work.origin[1]) if spec.grouped else work.origin[1]
        return Lane(spec, params.of_group(spec, work.group), (work.origin[0], row))

    def prefetch_chunk(self, chunk: Int32) -> None:
        for weight, row in self._weight_rows():
            address = self._weight_address(
                weight, row, cutlass.min(self._first_k(chunk)[0], self.params.k - 1)
            )
            ptx.prefetch_to_l2(address)

    def prefetch_row(self, index: Int32) -> None:
        """The first K tile of one row, and its scales if they lie side by side. More is slower."""
        weight, row = self._weight_row(index)
        k, scale = cutlass.min(self.params.k, self.spec.tile[2]), self.spec.mma_a.block_scale
        spans = [(self._weight_address(weight, row, Int32(0)), k >> 1)]
        if scale and not scale.swizzled:
            size, layout = itemsize(scale.dtype), weight.layout
            count = div_mod(k, scale.group)[0] * Int32(layout.scale_k_stride == 1)
            spans.append((weight.scale + size * row * layout.scale_row_stride, size * count))
        for address, size in spans:
            code = "cp.async.bulk.prefetch.L2.global [{$r0}], {$r1};"
            inline_ptx(code, read_only_args=[address & -16, size & -16], predicate=size >= 16)

    @property
    def groups(self) -> int:
        """How many groups of a chunk are summed apart."""
        return CHUNK // (self.spec.promote_k or CHUNK)

    def mma(self, acc: cute.Tensor, chunk: Int32) -> None:
        """Adds the products of the chunk that starts at this value of K."""
        spec, x, (k, in_bounds) = self.spec, self.params.operands[1], self._first_k(chunk)
        groups = zip(*map(self._by_group, self._load_runs(k, in_bounds)), strict=True)
        if self.groups > 1:
            lane = cute.arch.lane_idx() & 3
            k = chunk + (8 * lane if self.groups == 4 else 32 * (lane & 1) + 8 * (lane & 2))
        first = self.origin[1] + lane_coord()[0]
        last = self.origin[1] if spec.grouped else x.layout.rows - 1
        rows = [cutlass.min(first + down, last) for down in range(0, spec.tile[1], 8)]
        # Each MMA has a fragment of the weight, and 8 rows of `x`.
        blocks = list(product(range(acc.shape[1]), range(len(rows))))
        starts = [x.data + 2 * (row * x.layout.pitch + Int64(k)) for row in rows]
        for number, runs in enumerate(groups):
            addresses = [start + 2 * number * spec.promote_k for start in starts]
            sums = {
                (f, n): [Float32(0.0) if spec.promote_k else acc[4 * n + i, f] for i in range(4)]
                for f, n in blocks
            }
            for word in range(len(runs[0].words)):
                # Past K, `x` is zero too, because 0 x inf would be NaN.
                b = [ptx.load_words(address + 16 * word, 16, in_bounds) for address in addresses]
                b = [interleave_halves(words) for words in b]
                a = [self._dequant(run, word) for run in runs]
                for i, (f, n) in product((0, 2), blocks):
                    fragment = [row[i + j] for j in (0, 1) for row in a[2 * f : 2 * f + 2]]
                    sums[f, n] = mma_16bit(spec.mma_b.dtype, fragment, b[n][i : i + 2], sums[f, n])
            for (f, n), i in product(blocks, range(4)):
                value, scale = sums[f, n][i], runs[2 * f + i // 2].scale
                acc[4 * n + i, f] = acc[4 * n + i, f] + value * scale if spec.promote_k else value

    def _first_k(self, start: Int32) -> tuple[Int32, Bool | None]:
        """Where this lane's run starts, among four from `start`, and whether that is inside K."""
        k = start + LANE_K // 2 * lane_coord()[1]
        if self.spec.promote_k or not self.spec.packed_scales:  # K is then made of whole chunks
            return k, None
        return cutlass.min(k, self.params.k - LANE_K), k < self.params.k

    def _weight_row(self, index: Int32) -> tuple[GmemOperand, Int32]:
        row = cutlass.min(self.origin[0] + index, self.params.operands[0].layout.rows - 1)
        params, row = self.params.of_row(self.spec, 0, row)
        return params.operands[0], row

    def _weight_rows(self) -> list[tuple[GmemOperand, Int32]]:
        return [self._weight_row(lane_coord()[0] + x) for x in range(0, self.spec.tile[0], 8)]

    def _weight_address(self, weight: GmemOperand, row: Int32, k: Int32) -> Int64:
        return weight.data + row * weight.layout.pitch + Int64(k >> 1)

    def _load_runs(self, k: Int32, in_bounds: Bool | None) -> list[Run]:
        rows, (line, column) = self._weight_rows(), lane_coord()
        if len(rows) < 4 or self.spec.promote_k != CHUNK:
            scales = [self._with_scales(Run([]), *x, k) for x in rows]
            runs = [self._load_run(*x, k, in_bounds) for x in rows]
            return [x._replace(words=run.words) for x, run in zip(scales, runs, strict=True)]
        # Four rows' addresses would spill. A quad shares them, so each lane loads one row's scale.
        runs = [self._load_run(*x, k, in_bounds) for x in rows]
        mine = self._with_scales(Run([]), *self._weight_row(line + 4 * column), k)
        return [
            Run(run.words, *(x if x is None else shuffle_sync(x, 4 * line + i) for x in mine[1:]))
            for i, run in enumerate(runs)
        ]

    def _load_run(self, weight: GmemOperand, row: Int32, k: Int32, in_bounds: Bool | None) -> Run:
        address = self._weight_address(weight, row, k)
        return Run(list(ptx.load_words(address, LANE_K // 2, in_bounds, ".L1::no_allocate")))

    def _by_group(self, run: Run) -> Iterable[Run]:
        """A lane's part of each group. Narrower loads would need no exchange, but are slower."""
        if self.groups == 1:
            return [run]
        words, lane, size = list(run.words), cute.arch.lane_idx(), 4 // self.groups
        for bit in (2, 1)[: self.groups // 2]:
            is_high = (lane & bit) != 0
            for i in (i for i in range(4) if not i & bit):
                low, high = words[i], words[i + bit]
                other = cute.arch.shuffle_sync_bfly(cutlass.select_(is_high, low, high), bit)
                # In DSL 4.8 `select_` gives a raw value, which `lop3` refuses.
                words[i] = Int32(cutlass.select_(is_high, other, low))
                words[i + bit] = Int32(cutlass.select_(is_high, high, other))
        return (
            Run(
                words[i : i + size],
                *(x if x is None else shuffle_sync(x, i, mask_and_clamp=IN_QUAD) for x in run[1:]),
            )
            for i in range(0, 4, size)
        )

    def _with_scales(self, run: Run, weight: GmemOperand, row: Int32, k: Int32) -> Run:
        operand = self.spec.mma_a
        if (scale := operand.block_scale) is None:
            return run
        columns = div_mod(k, scale.group)[0], div_mod(self.params.k, scale.group)[0]
        # A stride of 32 bits saves registers, of which the loop has none to spare.
        layout = weight.layout._replace(scale_k_stride=Int64(Int32(weight.layout.scale_k_stride)))
        offset = scale_offset(scale, layout, row, *columns)
        if not self.spec.promote_k and scale.packed:
            scales = ptx.load_global(weight.scale + offset, ptx.UINTS[LANE_K // scale.group])
            return run._replace(packed_scales=Int32(scales))
        if operand.zero_point:
            run = run._replace(
                zero_point=Int32(ptx.load_global(weight.zero_point, Uint8, offset)) & 0xFF
            )
        return run._replace(scale=load_float_scale(scale.dtype, weight.scale, offset))

    def _dequant(self, run: Run, word: int) -> list[Int32]:
        dequant, codes = Dequant.of(self.spec), run.words[word]
        scale = cast(BlockScaleSpec, self.spec.mma_a.block_scale)
        if run.packed_scales is not None:
            return dequant.scaled_word_values(codes, run.packed_scales, 8 * word // scale.group)
        values = dequant.word_values(codes, run.zero_point)
        if not self.spec.config.rounded:
            return values
        return [dequant.rounded_values(x, run.scale, scale.dtype) for x in values]
