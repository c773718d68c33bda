"""The softmax of a warp's slab of scores, rescaled as each block of keys comes in.

A lane has a part of two rows, and the four lanes of a quad share them. Scores are in base 2.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from cutegemm.dsl import ptx
from cutegemm.dsl.slab import lane_origin, position

LOWEST = -1e30  # finite, so that a row with no keys yet gives no NaN
QUAD, ROWS = (1, 2), (4, 8, 16)  # distances to the lanes with the same row, and the same columns


def across(lanes: tuple[int, ...], value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for step in lanes:
        value = combine(value, cute.arch.shuffle_sync_bfly(value, step))
    return value


def exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, fastmath=True)


def magnitude(x: Float32) -> Float32:
    return ptx.compute("abs.f32 {$w0}, {$r0};", Float32, x)


def of_row(row: int, count: int) -> list[int]:
    return [i for i in range(count) if position(i)[0] == 8 * row]


class Softmax(NamedTuple):
    peaks: cute.Tensor  # each row's highest score so far
    totals: cute.Tensor  # of this lane's weights
    fades: cute.Tensor  # what the last block's new peaks made of all earlier weights
    weights: cute.Tensor

    @staticmethod
    def make(count: int) -> "Softmax":
        self = Softmax(*(cute.make_rmem_tensor(size, Float32) for size in (2, 2, 2, count)))
        self.peaks.fill(LOWEST)
        self.totals.fill(0.0)
        return self

    def weigh(self, scores: cute.Tensor, factors: list[Float32], limits: Any = None) -> None:
        """Factors are above zero. With `limits`, a row sees the columns up to its own."""
        for row in range(2):
            values = {i: Float32(scores[i]) for i in of_row(row, cute.size(scores))}
            if limits:
                limit, hidden = limits[row] - lane_origin()[1], Float32(-float("inf"))
                values = {
                    i: cutlass.select_(position(i)[1] <= limit, x, hidden)
                    for i, x in values.items()
                }
            highest = across(QUAD, reduce(cute.arch.fmax, values.values()), cute.arch.fmax)
            peak = cute.arch.fmax(self.peaks[row], highest * factors[row])
            self.fades[row] = exp2(self.peaks[row] - peak)
            total = self.totals[row] * self.fades[row]
            for i, value in values.items():
                self.weights[i] = _weight(value, factors[row], -peak)
                total += self.weights[i]
            self.peaks[row], self.totals[row] = peak, total

    def fade(self, sums: cute.Tensor) -> None:
        for i in range(cute.size(sums)):
            sums[i] *= self.fades[position(i)[0] // 8]

    def pack(self, pairs: cute.Tensor, dtype: str) -> None:
        """The sums of one MMA lie just as the next one's left operand does."""
        for i in range(cute.size(pairs)):
            pairs[i] = ptx.pack(self.weights[2 * i], self.weights[2 * i + 1], dtype)

    def inverse_total(self, row: int) -> Float32:
        total = across(QUAD, self.totals[row], lambda x, y: x + y)
        return cutlass.select_(total == 0.0, Float32(0.0), 1.0 / total)


def _weight(score: Float32, factor: Float32, offset: Float32) -> Float32:
    """The compiler may not put this off until after the wait for the wgmma beside it."""
    code = "fma.rn.f32 {$w0}, {$r0}, {$r1}, {$r2}; ex2.approx.ftz.f32 {$w0}, {$w0};"
    inputs = [score, factor, offset]
    return cute.arch.inline_ptx(code, write_only_types=[Float32], read_only_args=inputs)


def narrow(values: list[Float32], dtype: str) -> tuple[list[Int32], Float32]:
    """A lane's part of one row as words of four INT8 or FP8 values, and the row's scale."""
    sizes = [magnitude(x) for x in values]
    amax = across(QUAD, reduce(_larger, sizes, Float32(1e-10)), _larger)
    scale = amax * (1 / (127 if dtype == "int8" else 240))
    inverse, pairs = 1.0 / scale, []
    for low, high in zip(values[::2], values[1::2], strict=True):
        if dtype == "int8":  # adding 1.5 * 2^23 leaves the rounded integer in the low bits
            low, high = ((x * inverse + 12582912.0).bitcast(Int32) for x in (low, high))
            pairs.append(ptx.permute_bytes(low, high, 0x40))
        else:
            convert = "cvt.rn.satfinite.e4m3x2.f32 t, {$r1}, {$r0};"
            code = "{ .reg .b16 t; " + convert + " cvt.u32.u16 {$w0}, t; }"
            pairs.append(ptx.compute(code, Int32, low * inverse, high * inverse))
    words = [ptx.permute_bytes(pairs[i], pairs[i + 1], 0x5410) for i in range(0, len(pairs), 2)]
    return words, scale


def _larger(x: Float32, y: Float32) -> Float32:
    return ptx.compute("max.NaN.f32 {$w0}, {$r0}, {$r1};", Float32, x, y)
