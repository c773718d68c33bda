"""A lane's part of the GEMV.

The order of K does not matter to a sum. So a lane takes 32 consecutive values of each operand, in
whole 16-byte loads, and feeds them to `mma.sync` in place of the values that it expects.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, cast

import cutlass
from cutlass import Float32, Int32, Int64, Uint8, const_expr, cute
from cutlass.cute.arch import inline_ptx, shuffle_sync

from cutegemm.common.device import ptx
from cutegemm.common.device.dequant import Dequant, interleave_halves
from cutegemm.common.device.launch import GemmParams, GmemOperand
from cutegemm.common.device.layout import lane_coord
from cutegemm.common.device.mma_sync import mma_16bit
from cutegemm.common.device.ptx import Bool, div_mod
from cutegemm.common.device.scales import load_float_scale, scale_offset
from cutegemm.common.host.gemv import CHUNK, LANE_K
from cutegemm.common.host.spec import BlockScaleSpec, GemmSpec
from cutegemm.formats.numeric import itemsize

WIDE_FETCH = ".L2::256B"  # a warp's load also brings its neighbours' parts of a row into L2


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

    @cute.jit
    def accumulate(
        self, acc: cute.Tensor, first: Int32, end: Int32, step: ptx.Int, waits: bool = False
    ) -> None:
        """Adds the products of the chunks in a range of K. It can wait for the previous kernel."""
        for chunk in cutlass.range(first, end, step, unroll=1):
            if const_expr(waits):  # in the loop, it comes after the arithmetic on addresses
                ptx.wait_for_previous_kernel()
            k, in_bounds = self._first_k(chunk)
            self._mma(acc, self._load_runs(k, in_bounds), self._x_addresses(k), 16, in_bounds)
        if const_expr(waits):  # a warp may have had no chunk
            ptx.wait_for_previous_kernel()

    def _x_addresses(self, k: Int32) -> list[Int64]:
        """In this lane's row of each 8 rows of the activations."""
        spec, x, first = self.spec, self.params.operands[1], self.origin[1] + lane_coord()[0]
        last = self.origin[1] if spec.grouped else x.layout.rows - 1
        rows = [cutlass.min(first + down, last) for down in range(0, spec.tile[1], 8)]
        return [x.data + 2 * (row * x.layout.pitch + Int64(k)) for row in rows]

    def _mma(
        self, acc: cute.Tensor, runs: list[Run], addresses: list[Int64], stride: int,
        in_bounds: Bool | None = None,
    ) -> None:  # fmt: skip
        """Adds the runs' products. The activations of two words are `stride` bytes apart."""
        spec = self.spec
        # Each MMA has a fragment of the weight, and 8 rows of `x`.
        blocks = list(product(range(acc.shape[1]), range(len(addresses))))
        sums = {
            (f, n): [Float32(0.0) if spec.promote_k else acc[4 * n + i, f] for i in range(4)]
            for f, n in blocks
        }
        for word in range(len(runs[0].words)):
            # Past K, `x` is zero too, because 0 x inf would be NaN.
            b = [ptx.load_words(address + stride * word, 16, in_bounds) for address in addresses]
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
        hint = ".L1::no_allocate" + WIDE_FETCH
        return Run(list(ptx.load_words(address, LANE_K // 2, in_bounds, hint)))

    @property
    def _scale(self) -> BlockScaleSpec:
        return cast(BlockScaleSpec, self.spec.mma_a.block_scale)

    def _scale_offset(self, row: Int32, k: Int32) -> Int64:
        layout, group = self.params.operands[0].layout, self._scale.group
        # A stride of 32 bits saves registers, of which the loop has none to spare.
        layout = layout._replace(scale_k_stride=Int64(Int32(layout.scale_k_stride)))
        columns = div_mod(k, group)[0], div_mod(self.params.k, group)[0]
        return scale_offset(self._scale, layout, row, *columns)

    def _with_scales(self, run: Run, weight: GmemOperand, row: Int32, k: Int32) -> Run:
        operand = self.spec.mma_a
        if (scale := operand.block_scale) is None:
            return run
        offset = self._scale_offset(row, k)
        if not self.spec.promote_k and scale.packed:
            scales = ptx.load_global(weight.scale + offset, ptx.UINTS[LANE_K // scale.group])
            return run._replace(packed_scales=Int32(scales))
        if operand.zero_point:
            run = run._replace(
                zero_point=Int32(ptx.load_global(weight.zero_point, Uint8, offset)) & 0xFF
            )
        return run._replace(scale=load_float_scale(scale.dtype, weight.scale, offset))

    def _dequant(self, run: Run, word: int) -> list[Int32]:
        dequant, codes, scale = Dequant.of(self.spec), run.words[word], self._scale
        if run.packed_scales is not None:
            return dequant.scaled_word_values(codes, run.packed_scales, 8 * word // scale.group)
        values = dequant.word_values(codes, run.zero_point)
        if not self.spec.config.rounded:
            return values
        return [dequant.rounded_values(x, run.scale, scale.dtype) for x in values]
