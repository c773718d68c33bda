"""The online softmax of a fragment of scores.

A lane holds a part of two rows, and shares them with three other lanes. Scores are in base 2.
"""

import operator
from dataclasses import dataclass
from functools import reduce
from math import inf
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Numeric, cute
from cutlass.cute.arch import inline_ptx

from cutegemm.common.device import ptx
from cutegemm.common.device.layout import ROW_LANES, lane_coord, value_coord
from cutegemm.core.attention import FP8_P_POWER, HUGE_SCORE, LOWEST

# In FP8, P is relative to its own block's maximum, so that small probabilities survive. That is
# at most 2^40 below the row's, and above 2^20 the FMA's error could push P out of FP8's range.
FP8_REACH, FP8_HUGE_SCORE = 40.0, 2.0**20
# In 16 bits, `row_max` stays while the true maximum is less than this above it, so that most blocks
# need not rescale the output.
MAX_LAG = 4.0


class Scores(NamedTuple):
    """A block's products, with what makes them scores. Each list has an entry for each row."""

    products: cute.Tensor
    scales: list[Float32]  # above zero
    cap: Float32 | None = None
    offsets: cute.Tensor | None = None  # added before the cap
    first_columns: list[Int32] | None = None  # that the row sees
    last_columns: list[Int32] | None = None
    key_mask: list[Int32] | None = None  # this lane's entry among each 32 keys

    def row(self, row: int) -> tuple[dict[int, Numeric], Float32]:
        """The row's values by their index, and the scale that they still need.

        Integers stay as they are if they can, because Hopper compares three of them at a time.
        """
        indices = [i for i in range(cute.size(self.products)) if value_coord(i)[0] == 8 * row]
        values, scale = {i: self.products[i] for i in indices}, self.scales[row]
        if self.cap is not None or self.last_columns:
            values = {i: Float32(x) for i, x in values.items()}
        if self.cap is not None:
            inverse = cute.arch.rcp_approx(self.cap)
            factor, addend = (
                scale * inverse,
                0.0 if self.offsets is None else self.offsets[row] * inverse,
            )
            values, scale = {i: ptx.tanh(x * factor + addend) for i, x in values.items()}, self.cap
        if self.last_columns:
            last = self.last_columns[row] - lane_coord()[1]
            first = self.first_columns[row] - lane_coord()[1] if self.first_columns else None
            for i, x in values.items():
                column = value_coord(i)[1]
                is_seen = column <= last if first is None else (column <= last) & (column >= first)
                values[i] = cutlass.select_(is_seen, x, Float32(-inf))
        if self.key_mask:
            words = [cute.arch.vote_ballot_sync(x != 0) >> lane_coord()[1] for x in self.key_mask]
            for i, x in values.items():
                word, bit = divmod(value_coord(i)[1], 32)
                values[i] = cutlass.select_((words[word] & 1 << bit) != 0, x, Float32(-inf))
        return values, scale


class Exponent(NamedTuple):
    """The probability at this place of the fragment is `exp2(value * factor + addend)`."""

    place: int
    value: Numeric
    factor: Float32
    addend: Float32


@dataclass(frozen=True)
class OnlineSoftmax:
    dtype: str  # of P
    row_max: cute.Tensor  # what the probabilities are relative to
    row_sum: cute.Tensor  # of this lane's columns only
    rescale: cute.Tensor  # what the last change of `row_max` multiplies earlier results by
    true_max: cute.Tensor  # this is kept only in FP8
    p: cute.Tensor  # the last block's probabilities, before normalisation

    @staticmethod
    def make(count: int, dtype: str) -> "OnlineSoftmax":
        tensors = (cute.make_rmem_tensor(size, Float32) for size in (2, 2, 2, 2, count))
        self = OnlineSoftmax(dtype, *tensors)
        self._clear()
        return self

    def begin(self, scores: Scores) -> list[Exponent]:
        """Finds each row's maximum. `exponentiate` then takes the result, in any parts."""
        exponents = []
        for row in range(2):
            values, scale = scores.row(row)
            each = list(values.values())
            largest = cutlass.max if isinstance(each[0], Int32) else cute.arch.fmax
            own_max = Float32(largest(*(reduce(largest, each[i::2]) for i in range(2))))
            block_max = ptx.all_reduce(own_max, cute.arch.fmax, ROW_LANES)
            row_max, is_huge = self._new_max(row, block_max * scale)
            self.rescale[row] = ptx.exp2(self.row_max[row] - row_max)
            self.row_max[row] = row_max
            self.row_sum[row] *= self.rescale[row]
            terms = _exponent_terms(scale, block_max, row_max, is_huge)
            exponents += [Exponent(i, x, *terms) for i, x in values.items()]
        return exponents

    def exponentiate(self, exponents: list[Exponent]) -> None:
        for i, value, factor, addend in exponents:
            self.p[i] = _ordered_exp2(Float32(value), factor, addend)
            self.row_sum[value_coord(i)[0] // 8] += self.p[i]

    def rescales(self) -> list[Float32]:
        return [self.rescale[0], self.rescale[1]]

    def pack(self, words: cute.Tensor) -> None:
        """One MMA's accumulators are the next one's A operand. In FP8, V's keys are reordered."""
        for i in range(cute.size(words)):
            if "float8" in self.dtype:
                first = 8 * (i // 2) + 2 * (i % 2)
                words[i] = ptx.pack_bytes([self.p[first + j] for j in (0, 1, 4, 5)], self.dtype)
            else:
                words[i] = ptx.pack(self.p[2 * i], self.p[2 * i + 1], self.dtype)

    def restart(self, offsets: list[Float32] | None) -> list[tuple[Float32, Float32]]:
        """Returns each row's row_max, plus any offset, and the sum of all its columns."""
        totals = [
            (
                self.row_max[row] + offsets[row] if offsets else self.row_max[row],
                ptx.all_reduce(self.row_sum[row], operator.add, ROW_LANES),
            )
            for row in range(2)
        ]
        self._clear()
        return totals

    def _clear(self) -> None:
        self.row_max.fill(LOWEST)
        self.true_max.fill(LOWEST)
        self.row_sum.fill(0.0)

    def _new_max(self, row: int, block_max: Float32) -> tuple[Float32, Boolean]:
        """The next `row_max`, and whether it is huge."""
        if "float8" not in self.dtype:
            row_max = cute.arch.fmax(self.row_max[row], block_max)
            is_near = row_max - self.row_max[row] < MAX_LAG
            row_max = cutlass.select_(is_near, self.row_max[row], row_max)
            return row_max, cute.math.absf(row_max) > HUGE_SCORE
        self.true_max[row] = cute.arch.fmax(self.true_max[row], block_max)
        row_max = cute.arch.fmax(block_max, self.true_max[row] - FP8_REACH)
        is_huge = cute.math.absf(row_max) > FP8_HUGE_SCORE
        return cutlass.select_(is_huge, row_max, row_max - FP8_P_POWER), is_huge


def rescale_rows(
    acc: cute.Tensor, factors: list[Float32], addend: cute.Tensor | None = None
) -> None:
    for i in range(cute.size(acc)):
        factor = factors[value_coord(i)[0] // 8]
        acc[i] = acc[i] * factor if addend is None else ptx.ordered_fma(acc[i], factor, addend[i])


def _exponent_terms(
    scale: Float32, block_max: Float32, row_max: Float32, is_huge: Boolean
) -> tuple[Float32, Float32]:
    """The factor and the addend that take a block's scores to exponents: see `HUGE_SCORE`."""
    power = (scale.bitcast(Int32) & 0x7F800000).bitcast(Float32)
    exact = cutlass.select_(block_max * scale == row_max, -block_max * power, Float32(-inf))
    return cutlass.select_(is_huge, power, scale), cutlass.select_(is_huge, exact, -row_max)


def _ordered_exp2(x: Float32, scale: Float32, offset: Float32) -> Float32:
    """`exp2(x * scale + offset)`, which the compiler may not delay past the wait for a wgmma."""
    code = "fma.rn.f32 {$w0}, {$r0}, {$r1}, {$r2}; ex2.approx.ftz.f32 {$w0}, {$w0};"
    return inline_ptx(code, write_only_types=[Float32], read_only_args=[x, scale, offset])
