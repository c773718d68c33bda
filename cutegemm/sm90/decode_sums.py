"""The decode kernel's arithmetic. Scores are in base 2.

Both products are transposed, which puts the 8 queries on the narrow side of `mma.sync`:

    scores[key, query] = K @ Q.T        sums[channel, query] += V.T @ weights
"""

from dataclasses import dataclass
from functools import reduce
from itertools import product
from math import e, inf, log2
from operator import add
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from cutegemm.dsl import ptx
from cutegemm.dsl.decode import Decoder
from cutegemm.dsl.mma_sync import mma_of_halves
from cutegemm.dsl.slab import lane_origin
from cutegemm.sm90.decode import SIZE, Variant
from cutegemm.sm90.decode_loads import Block, Work
from cutegemm.sm90.softmax import LOWEST, QUAD, ROWS, across, exp2, magnitude

PAIRS = SIZE // 16  # of channels, in a lane's sums
PUBLISHED_BYTES = (PAIRS + 1) * 32 * 16  # by each warp


@dataclass(frozen=True)
class Lane:
    """It has the scores of two keys, and the sums of 16 channels, for each of two queries."""

    variant: Variant
    query: list[Int32]  # the first product's right operand
    factors: list[Float32]  # that make its results scores
    limits: list[Int32]  # the last key that each query sees
    sums: cute.Tensor
    state: cute.Tensor  # each query's highest score so far, then the total of this lane's weights

    @staticmethod
    def make(variant: Variant, work: Work, query: Any, scale: Float32, length: Int32) -> "Lane":
        numbers, factor = [lane_origin()[1] + j for j in range(2)], scale * log2(e)
        if variant.is_fp8:
            query, size = _fit_fp16(query, variant.dtype)
            factor *= size
        factors = [cute.arch.shuffle_sync(factor, 4 * number) for number in numbers]
        limits = [length - work.sizes.positions + work.query(number)[0] for number in numbers]
        sums, state = cute.make_rmem_tensor((4, PAIRS), Float32), cute.make_rmem_tensor(4, Float32)
        sums.fill(0.0)
        for i, value in enumerate((LOWEST, LOWEST, 0.0, 0.0)):
            state[i] = value
        return Lane(variant, query, factors, limits, sums, state)

    def attend(self, block: Block, start: Int32) -> None:
        # FP8 widens to FP16 at a quarter of the cost of BF16.
        dtype = "float16" if self.variant.is_fp8 else self.variant.dtype
        keys, scores = [self.widened(row) for row in _rows(block.keys)], [Float32(0.0)] * 4
        for i in range(0, len(self.query), 2):
            left = [row[i + j] for j in range(2) for row in keys]
            scores = mma_of_halves(dtype, left, self.query[i : i + 2], scores)

        weights = [self.weigh(scores[j::2], j, block, start + lane_origin()[0]) for j in range(2)]
        right = [ptx.transpose_matrix(ptx.pack(x, y, dtype)) for x, y in zip(*weights, strict=True)]

        values = _rows(block.values)
        near, far = (self.widened(self.zipped(*values[i : i + 2])) for i in (0, 2))
        for pair in range(PAIRS):
            left = near[2 * pair : 2 * pair + 2] + far[2 * pair : 2 * pair + 2]
            total = mma_of_halves(dtype, left, right, [self.sums[i, pair] for i in range(4)])
            for i in range(4):
                self.sums[i, pair] = total[i]

    def weigh(self, products: list[Float32], j: int, block: Block, key: Int32) -> list[Float32]:
        """Query `j`'s weights for this key and the eighth after it. Earlier ones fade."""
        is_fp8, scores = self.variant.is_fp8, []
        k_scales, v_scales = _rows(block.scales) if is_fp8 else [[1.0, 1.0]] * 2
        for i, x in enumerate(products):
            is_seen = key + 8 * i <= self.limits[j]
            scores.append(
                cutlass.select_(is_seen, x * self.factors[j] * k_scales[i], Float32(-inf))
            )
        # With V's scale in the peak, the scaled weights suit FP16's range.
        heights = [scores[i] + _exponent(v_scales[i]) for i in range(2)] if is_fp8 else scores
        peak = cute.arch.fmax(self.state[j], across(ROWS, cute.arch.fmax(*heights), cute.arch.fmax))
        fade, weights = exp2(self.state[j] - peak), [exp2(x - peak) for x in scores]
        self.state[j], self.state[2 + j] = peak, self.state[2 + j] * fade + add(*weights)
        for i, pair in product((j, 2 + j), range(PAIRS)):
            self.sums[i, pair] *= fade
        return [weights[i] * v_scales[i] for i in range(2)]

    def zipped(self, first: list[Int32], second: list[Int32]) -> list[Int32]:
        """Two rows of V, with their values of each channel side by side."""
        orders = (0x5140, 0x7362) if self.variant.is_fp8 else (0x5410, 0x7632)
        both = zip(first, second, strict=True)
        return [ptx.permute_bytes(x, y, order) for x, y in both for order in orders]

    def widened(self, words: list[Int32]) -> list[Int32]:
        if not self.variant.is_fp8:
            return words
        dtype, decoder = self.variant.cache_dtype, Decoder("float16", True)
        return [decoder.pair(word >> shift, dtype) for word in words for shift in (0, 16)]

    def publish(self, shared: Int32, warp: Int32) -> None:
        for j in (2, 3):
            self.state[j] = across(ROWS, self.state[j], add)
        for index, x in enumerate([*(self.sums[None, i] for i in range(PAIRS)), self.state]):
            for j in range(2):
                slot = _published(shared, warp, index, j)
                slot[0], slot[1] = x[j], x[2 + j]


def join_warps(shared: Int32, warps: int, pair: Int32, j: Int32) -> tuple[Float32, ...]:
    """For the lane's query `j`: its result in both channels, and the logarithm of its weight."""
    sums, states = (
        [_published(shared, warp, index, j).load() for warp in range(warps)]
        for index in (pair, PAIRS)
    )
    peak = reduce(cute.arch.fmax, (state[0] for state in states))
    fades = [exp2(state[0] - peak) for state in states]
    even, odd, total = (
        reduce(add, (x[i] * fade for x, fade in zip(each, fades, strict=True)))
        for each, i in ((sums, 0), (sums, 1), (states, 1))
    )
    inverse = cutlass.select_(total == 0.0, Float32(0.0), cute.arch.rcp_approx(total))
    weight = peak + cute.math.log2(total, fastmath=True)
    return even * inverse, odd * inverse, cutlass.select_(total == 0.0, Float32(LOWEST), weight)


def _published(shared: Int32, warp: Any, index: Any, j: Any) -> cute.Tensor:
    """For one query: a warp's sums of a pair of channels, or after those its peak and total."""
    slot = 32 * (2 * index + j) + cute.arch.lane_idx()
    return ptx.shared_values(shared + warp * PUBLISHED_BYTES + 8 * slot, Float32, 2)


def _fit_fp16(words: list[Int32], dtype: str) -> tuple[list[Int32], Float32]:
    """A query in FP16, and the power of two that it was divided by to fit."""
    halves = [_unpack(word, half, dtype) for word in words for half in range(2)]
    sizes = map(magnitude, halves)
    power = _exponent(across(QUAD, reduce(cute.arch.fmax, sizes), cute.arch.fmax)) - 8.0
    scaled = [x * exp2(-power) for x in halves]
    pairs = zip(scaled[::2], scaled[1::2], strict=True)
    return [ptx.pack(low, high, "float16") for low, high in pairs], exp2(power)


def _unpack(word: Int32, half: int, dtype: str) -> Float32:
    convert = f"cvt.f32.{ptx.PAIRS[dtype].removesuffix('x2')} {{$w0}}, h{half};"
    code = "{ .reg .b16 h0, h1; mov.b32 {h0, h1}, {$r0}; " + convert + " }"
    return ptx.compute(code, Float32, word)


def _rows(x: cute.Tensor) -> list[list[Any]]:
    return [[x[i, row] for i in range(x.shape[0])] for row in range(x.shape[1])]


def _exponent(x: Float32) -> Float32:
    """No less than -60."""
    return Float32(cutlass.max(((x.bitcast(Int32) >> 23) & 255) - 127, -60))
