"""How a warp turns a stage of a quantised weight into the MMA's A operand."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from math import nan
from typing import cast

import cutlass
from cutlass import Float32, Int32, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.dequant import Dequant, Int4Dequant, MxDequant
from cutegemm.common.device.layout import SmemTile, lane_coord, value_coord
from cutegemm.common.device.pipeline import PipelineState
from cutegemm.common.device.scales import BlockScales, KTile
from cutegemm.common.host.spec import BlockScaleSpec, OperandSpec

# From a value of K in the tile, and a fragment's distance from the warp's first row.
WeightReader = Callable[[int, int], list[Int32]]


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
        self.values.fill(dequant.neutral_exponent - 126 * (dequant.target == "float16"))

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
    exponents: RowExponents | None = None,
) -> WeightReader:  # fmt: skip
    """For one K tile, and the warp that starts at `row`. It reads each scale only once."""
    spec, (lane_row, lane_column) = scales.spec, lane_coord()
    dequant, tile, bits = Dequant.of(spec), SmemTile.of(spec, 0), spec.mma_a.bits
    count, scale = 32 // spec.mma_b.bits, cast(BlockScaleSpec, spec.mma_a.block_scale)
    size = count * bits // 8  # of the codes for one register
    stage = stages + k_tile.stage.index * tile.bytes
    first = stage + tile.offset(row + lane_row, lane_column * size // 2)
    scale_word = cache(lambda k, down: scales.weight_word(k_tile, k, row + lane_row + down))
    zero_point = cache(lambda k, down: scales.zero_point(k_tile, k, row + lane_row + down))

    def register(k: int, down: int) -> Int32:
        address = tile.shift(first, down, k * bits // 8)
        code = Int32(ptx.smem_tensor(address, ptx.UINTS[size])[0]) & (256**size - 1)
        start = k - k % (spec.scale_word_k or 1)
        zero = zero_point(start, down) if spec.mma_a.zero_point else None
        byte = k // scale.group % 4 if spec.packed_scales else 0
        if count == 4:
            group = scale_word(start, down) if spec.packed_scales else zero
            return dequant.e4m3_values(code, group, byte)
        if not spec.folds_scales:
            return dequant.values(code, zero)
        word, exponent = scale_word(start, down), exponents and exponents.values[down // 8]
        if isinstance(dequant, Int4Dequant):
            unit = 1.0 if exponent is None else _power_of_two(dequant.neutral_exponent - exponent)
            factor = word.bitcast(Float32) * unit
            return dequant.rounded_values(dequant.values(code, zero), factor, scale.dtype)
        if exponent is None:
            return dequant.scaled_values(code, word, byte)
        return cast(MxDequant, dequant).relative_values(code, word, byte, exponent)

    return lambda k, down: [register(k + x, down + y) for x, y in product((0, 4 * count), (0, 8))]


def stage_weight(
    stages: Int32, scales: BlockScales, k_tile: KTile, row: Int32, k: int, target: Int32
) -> None:
    """A warp turns 64 values of its 16 rows into E4M3, in a swizzled tile of shared memory."""
    spec, lane = scales.spec, cute.arch.lane_idx()
    source, staged = SmemTile.of(spec, 0), SmemTile(OperandSpec(spec.mma_a_dtype), *spec.tile[::2])
    row, own_k = row + (lane & 15), 32 * (lane >> 4)
    first = stages + k_tile.stage.index * source.bytes + source.offset(row, own_k >> 1)
    words = ptx.smem_tensor(source.shift(first, 0, k // 2), Int32, 4).load()
    group = scales.weight_word(k_tile, k, row) if spec.packed_scales else None
    group = scales.zero_point(k_tile, k + own_k, row) if spec.mma_a.zero_point else group
    convert = partial(Dequant.of(spec).e4m3_values, group=group, byte=(k + own_k) >> 5)
    for i in (0, 2):
        values = [convert(words[i + j] >> shift) for j in range(2) for shift in (0, 16)]
        address = staged.shift(target + staged.offset(row, own_k), 0, k + 8 * i)
        vector = cute.make_rmem_tensor(4, Int32)
        for j, value in enumerate(values):
            vector[j] = value
        ptx.smem_tensor(address, Int32, 4).store(vector.load())


def _scale_rows(acc: cute.Tensor, factors: list[Float32]) -> None:
    for i in range(cute.size(acc)):
        acc[i] *= factors[value_coord(i)[0] // 8]


def _power_of_two(power: Int32) -> Float32:
    return ((power + 127) << 23).bitcast(Float32)
