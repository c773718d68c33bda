"""How a warp turns a stage of a quantised weight into the MMA's A operand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from math import nan
from typing import NamedTuple, cast

import cutlass
from cutlass import Float32, Int32, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.dequant import (
    Dequant,
    Int4Dequant,
    MxDequant,
    Nvfp4Dequant,
    fp4_to_e4m3,
)
from cutegemm.common.device.layout import IN_QUAD, SmemTile, lane_coord, value_coord
from cutegemm.common.device.pipeline import PipelineState
from cutegemm.common.device.scales import BlockScales, KTile
from cutegemm.common.host.spec import BlockScaleSpec

# From a value of K in the tile, and a fragment's distance from the warp's first row.
WeightReader = Callable[[int, int], Sequence[Int32]]


@dataclass(frozen=True)
class RowExponents:
    """Keeps accumulators relative to the largest scale so far in their row, so the scales fit.

    As in an online softmax, a chunk with a larger scale scales down what has been added up.
    """

    scales: BlockScales
    row: Int32  # the warp's first
    values: cute.Tensor  # with FP32's bias, for the lane's two rows

    def restart(self) -> None:
        """BF16 has the range of any smaller scale as it is."""
        dequant = Dequant.of(self.scales.spec)
        self.values.fill(dequant.neutral_exponent - 126 * (dequant.target != "bfloat16"))

    def update(self, acc: cute.Tensor, chunk: PipelineState) -> None:
        old = [self.values[i] for i in range(2)]
        for i in range(2):
            largest = self.scales.largest_exponent(chunk, self.row + lane_coord()[0] + 8 * i)
            self.values[i] = cutlass.max(old[i], largest)
        _scale_rows(
            acc, [_power_of_two(cutlass.max(old[i] - self.values[i], -126)) for i in range(2)]
        )

    def finish(self, acc: cute.Tensor) -> None:
        neutral, own = Dequant.of(self.scales.spec).neutral_exponent, self.values
        factors = [_power_of_two(own[i] - neutral) for i in range(2)]
        _scale_rows(
            acc, [cutlass.select_(own[i] == 255, Float32(nan), factors[i]) for i in range(2)]
        )


def weight_reader(
    stages: Int32, scales: BlockScales, k_tile: KTile, row: Int32,
    exponents: RowExponents | None = None, preloads: bool = False,
) -> WeightReader:  # fmt: skip
    """For one K tile, and the warp that starts at `row`. It reads each scale only once.

    With `preloads`, it reads all the codes at once, so that the warp waits for them only once.
    """
    spec, (lane_row, lane_column) = scales.spec, lane_coord()
    tile, bits = SmemTile.of(spec, 0), spec.mma_a.bits
    count, scale = 32 // spec.mma_b.bits, cast(BlockScaleSpec, spec.mma_a.block_scale)
    size = count * bits // 8  # of the codes for one register
    stage = stages + k_tile.stage.index * tile.bytes
    first = stage + tile.offset(row + lane_row, lane_column * size // 2)
    scale_word = cache(lambda k, down: scales.weight_word(k_tile, k, row + lane_row + down))
    zero_point = cache(lambda k, down: scales.zero_point(k_tile, k, row + lane_row + down))

    def factor(start: int, down: int) -> Float32:
        """A float scale, relative to its row's largest if the accumulators are."""
        own = scale_word(start, down).bitcast(Float32)
        if exponents is None:
            return own
        return own * _power_of_two(Dequant.of(spec).neutral_exponent - exponents.values[down // 8])

    @cache
    def table(start: int, down: int) -> Callable[[Int32], Int32]:
        zero = zero_point(start, down) if spec.mma_a.zero_point else None
        return cast(Int4Dequant, Dequant.of(spec)).e4m3_table(zero, factor(start, down))

    @cache
    def own_factors(half: int, down: int) -> Int32:
        """Each of a row's four lanes converts one word of the K tile's NVFP4 scales for all."""
        index = 4 * k_tile.index_in_chunk + (lane_column >> 1)
        word = ptx.smem_tensor(scales.address(k_tile.chunk, index, 0, row + lane_row + down), Int32)
        return cast(Nvfp4Dequant, Dequant.of(spec)).factors(word[0] >> 16 * half)

    @cache
    def factors(pair: int, down: int) -> Int32:
        own = own_factors(pair % 2, down)
        return cute.arch.shuffle_sync(own, pair // 2, mask_and_clamp=IN_QUAD)

    def load(k: int, down: int) -> Int32:
        address = tile.shift(first, down, k * bits // 8)
        return Int32(ptx.smem_tensor(address, ptx.UINTS[size])[0]) & (256**size - 1)

    places = product(range(0, spec.tile[2], 4 * count), (0, 8))
    loaded = {place: load(*place) for place in places if preloads}

    def register(k: int, down: int) -> Int32:
        code = loaded[k, down] if (k, down) in loaded else load(k, down)
        if spec.widens_fp4:
            return fp4_to_e4m3(code)
        dequant, start = Dequant.of(spec), k - k % (spec.scale_word_k or 1)
        zero = zero_point(start, down) if spec.mma_a.zero_point else None
        byte = k // scale.group % 4 if spec.packed_scales else 0
        exponent = exponents.values[down // 8] if exponents else None
        if count == 4 and spec.folds_scales and not spec.packed_scales:
            return table(start, down)(code)
        if count == 4:
            group = scale_word(start, down) if spec.packed_scales else zero
            return dequant.e4m3_values(code, group, byte, exponent)
        if not spec.folds_scales:
            return dequant.values(code, zero)
        if not spec.packed_scales:
            values = dequant.values(code, zero)
            return dequant.rounded_values(values, factor(start, down), scale.dtype)
        if isinstance(dequant, Nvfp4Dequant) and spec.tile[2] == 4 * spec.scale_word_k:
            return dequant.times_factor(code, factors(k // 32, down), byte % 2)
        word = scale_word(start, down)
        if exponent is None:
            return dequant.scaled_values(code, word, byte)
        return cast(MxDequant, dequant).relative_values(code, word, byte, exponent)

    return lambda k, down: [register(k + x, down + y) for x, y in product((0, 4 * count), (0, 8))]


class Run(NamedTuple):
    """One lane's consecutive values in a row of a K tile. No run crosses a word of scales."""

    row: Int32
    down: int  # a multiple of 8 that is added to the row
    k: int
    own_k: Int32  # added to `k`: a multiple of `length`, and less than `span`
    length: int
    span: int


def dequant_run(
    stages: Int32, scales: BlockScales, k_tile: KTile, run: Run, interleaved: bool = False
) -> list[Int32]:
    """Loads a run in whole words. With `interleaved` it is in the order of `word_values`."""
    spec, tile, bits = scales.spec, SmemTile.of(scales.spec, 0), scales.spec.mma_a.bits
    first = stages + k_tile.stage.index * tile.bytes + tile.offset(run.row, run.own_k * bits >> 3)
    address = tile.shift(first, run.down, run.k * bits // 8)
    vector = ptx.smem_tensor(address, Int32, run.length * bits // 32).load()
    words = [vector[i] for i in range(run.length * bits // 32)]
    size = 32 * bits // spec.mma_b.bits  # the bits of the codes for one register
    codes = [(word >> shift) & (2**size - 1) for word in words for shift in range(0, 32, size)]
    if spec.widens_fp4:
        return list(map(fp4_to_e4m3, codes))

    dequant, row, word_k = Dequant.of(spec), run.row + run.down, spec.scale_word_k or spec.tile[2]
    start = run.k + run.own_k if run.span > word_k else run.k - run.k % word_k
    zero = scales.zero_point(k_tile, start, row) if spec.mma_a.zero_point else None
    reads_word = spec.folds_scales or (spec.packed_scales and spec.mma_b.bits == 8)
    word = scales.weight_word(k_tile, start, row) if reads_word else zero
    byte = ptx.div_mod(run.k + run.own_k, word_k // 4)[0] & 3
    if spec.mma_b.bits == 8:
        return [dequant.e4m3_values(code, word, byte) for code in codes]
    if spec.folds_scales and spec.packed_scales:
        word = cast(Int32, word) >> 8 * byte
        if interleaved:
            each = (
                dequant.scaled_word_values(x, word, 32 * i // word_k) for i, x in enumerate(words)
            )
            return [value for values in each for value in values]
        return [dequant.scaled_values(x, word, 8 * i // word_k) for i, x in enumerate(codes)]
    if interleaved:
        values = [value for codes in words for value in dequant.word_values(codes, zero)]
    else:
        values = [dequant.values(code, zero) for code in codes]
    if not spec.folds_scales:
        return values
    factor, dtype = (
        cast(Int32, word).bitcast(Float32),
        cast(BlockScaleSpec, spec.mma_a.block_scale).dtype,
    )
    return [dequant.rounded_values(x, factor, dtype) for x in values]


def _scale_rows(acc: cute.Tensor, factors: list[Float32]) -> None:
    for i in range(cute.size(acc)):
        acc[i] *= factors[value_coord(i)[0] // 8]


def _power_of_two(power: Int32) -> Float32:
    return ((power + 127) << 23).bitcast(Float32)
