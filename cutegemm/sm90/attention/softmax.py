"""The online softmax of a fragment of scores, and the quantiser of its queries.

A lane holds a part of two rows, and shares them with three other lanes. Scores are in base 2.
"""

import operator
from functools import reduce
from math import inf
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.arch import inline_ptx

from cutegemm.common.device import ptx
from cutegemm.common.device.layout import ROW_LANES, lane_coord, value_coord
from cutegemm.core.attention import HUGE_SCORE

LOWEST = -1e30  # this is finite, so that a row with no keys yet gives no NaN


class OnlineSoftmax(NamedTuple):
    row_max: cute.Tensor
    row_sum: cute.Tensor  # of this lane's columns only
    rescale: cute.Tensor  # what the last change of `row_max` multiplies earlier results by
    p: cute.Tensor  # the last block's probabilities, before normalisation

    @staticmethod
    def make(count: int) -> "OnlineSoftmax":
        self = OnlineSoftmax(*(cute.make_rmem_tensor(size, Float32) for size in (2, 2, 2, count)))
        self.row_max.fill(LOWEST)
        self.row_sum.fill(0.0)
        return self

    def update(
        self, scores: cute.Tensor, scales: list[Float32], last_columns: list[Int32] | None
    ) -> None:
        """Takes in a block. Each row has a scale above zero, and may have a last visible column."""
        for row in range(2):
            indices = [i for i in range(cute.size(scores)) if value_coord(i)[0] == 8 * row]
            values = {i: Float32(scores[i]) for i in indices}
            if last_columns:
                last, hidden = last_columns[row] - lane_coord()[1], Float32(-inf)
                values = {
                    i: cutlass.select_(value_coord(i)[1] <= last, x, hidden)
                    for i, x in values.items()
                }
            block_max = ptx.all_reduce(
                reduce(cute.arch.fmax, values.values()), cute.arch.fmax, ROW_LANES
            )
            row_max = cute.arch.fmax(self.row_max[row], block_max * scales[row])
            self.rescale[row] = ptx.exp2(self.row_max[row] - row_max)
            row_sum = self.row_sum[row] * self.rescale[row]
            scale, offset = _exponent_terms(scales[row], block_max, row_max)
            for i, value in values.items():
                self.p[i] = _ordered_exp2(value, scale, offset)
                row_sum += self.p[i]
            self.row_max[row], self.row_sum[row] = row_max, row_sum

    def rescale_acc(self, acc: cute.Tensor) -> None:
        for i in range(cute.size(acc)):
            acc[i] *= self.rescale[value_coord(i)[0] // 8]

    def pack(self, pairs: cute.Tensor, dtype: str) -> None:
        """One MMA's accumulators have the same layout as the next one's A operand."""
        for i in range(cute.size(pairs)):
            pairs[i] = ptx.pack(self.p[2 * i], self.p[2 * i + 1], dtype)

    def inverse_row_sum(self, row: int) -> Float32:
        total = ptx.all_reduce(self.row_sum[row], operator.add, ROW_LANES)
        return cutlass.select_(total == 0.0, Float32(0.0), 1.0 / total)


def quantize_row(values: list[Float32], dtype: str) -> tuple[list[Int32], Float32]:
    """A lane's part of one row as words of four INT8 or FP8 values, and the row's scale."""
    magnitudes = [ptx.fabs(x) for x in values]
    amax = ptx.all_reduce(reduce(_max_or_nan, magnitudes, Float32(1e-10)), _max_or_nan, ROW_LANES)
    scale = amax * (1 / (127 if dtype == "int8" else 240))
    inverse, pairs = 1.0 / scale, []
    for low, high in zip(values[::2], values[1::2], strict=True):
        if dtype == "int8":  # adding 1.5 * 2^23 leaves the rounded integer in the low bits
            low, high = ((x * inverse + 12582912.0).bitcast(Int32) for x in (low, high))
            pairs.append(ptx.prmt(low, high, 0x40))
        else:
            convert = "cvt.rn.satfinite.e4m3x2.f32 t, {$r1}, {$r0};"
            code = "{ .reg .b16 t; " + convert + " cvt.u32.u16 {$w0}, t; }"
            pairs.append(ptx.compute(code, Int32, low * inverse, high * inverse))
    return [ptx.prmt(pairs[i], pairs[i + 1], 0x5410) for i in range(0, len(pairs), 2)], scale


def _exponent_terms(scale: Float32, block_max: Float32, row_max: Float32) -> tuple[Float32, ...]:
    """The factor and the addend that take a block's scores to exponents: see `HUGE_SCORE`."""
    power = (scale.bitcast(Int32) & 0x7F800000).bitcast(Float32)
    exact = cutlass.select_(block_max * scale == row_max, -block_max * power, Float32(-inf))
    is_huge = ptx.fabs(row_max) > HUGE_SCORE
    return cutlass.select_(is_huge, power, scale), cutlass.select_(is_huge, exact, -row_max)


def _ordered_exp2(x: Float32, scale: Float32, offset: Float32) -> Float32:
    """`exp2(x * scale + offset)`, which the compiler may not delay past the wait for a wgmma."""
    code = "fma.rn.f32 {$w0}, {$r0}, {$r1}, {$r2}; ex2.approx.ftz.f32 {$w0}, {$w0};"
    return inline_ptx(code, write_only_types=[Float32], read_only_args=[x, scale, offset])


def _max_or_nan(x: Float32, y: Float32) -> Float32:
    return ptx.compute("max.NaN.f32 {$w0}, {$r0}, {$r1};", Float32, x, y)
