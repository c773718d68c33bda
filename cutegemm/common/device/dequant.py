"""The routines that dequantise a format to 16-bit floats, exactly, two values to a register.

A format names its routine, and `ROUTINES` lists them. Every CuTe kernel dequantises through these.
Beside FP8 activations, a 4-bit format instead looks its values up in a table of E4M3.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, cast

import cutlass
from cutlass import Float32, Int32, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.scales import FP4_TO_FP8_POWER, e8m0_to_bf16x2, largest_byte
from cutegemm.common.host.spec import GemmSpec
from cutegemm.formats.descriptors import Int4, Int8

FP4_NAME = "float4_e2m1fn_x2"
FP8_PAIRS = {"float8_e4m3fn": "e4m3x2", "float8_e5m2": "e5m2x2"}
EXPONENT_BITS = {"bfloat16": 8, "float16": 5, "float8_e5m2": 5, "float8_e4m3fn": 4, FP4_NAME: 2}
# Blackwell's `cvt` from FP4 and FP8 to BF16 came with PTX 9.2.
HAS_BF16_CVT = cutlass.target_version(min_version="13.2")
SIGNS, BYTE_SIGNS = ~0x7FFF7FFF, ~0x7F7F7F7F


@dataclass(frozen=True)
class Dequant:
    """The routine of formats with float scales, which the kernel applies to its accumulators."""

    source: str  # the dtype of the data
    target: str  # BF16, FP16 or E4M3
    has_fp8_cvt: bool = True  # Ampere has no instruction that converts FP8
    has_direct_cvt: bool = False  # one instruction converts FP4 or FP8 to the target

    acc_scale: ClassVar[float] = 1.0  # makes up for a factor that `scaled_values` leaves out

    @property
    def neutral_exponent(self) -> int:
        """Where scales are relative to their row's largest: the one that changes nothing."""
        return 127

    @staticmethod
    def of(spec: GemmSpec) -> "Dequant":
        routine = ROUTINES[cast(str, spec.mma_a.dequant)]
        is_direct = spec.has_blackwell_cvt and (spec.mma_a_dtype == "float16" or HAS_BF16_CVT)
        return routine(spec.mma_a.dtype, spec.mma_a_dtype, spec.has_fp8_cvt, is_direct)

    @property
    def converts_fp4(self) -> bool:
        return self.has_direct_cvt and self.source == FP4_NAME

    def values(self, code: Int32, zero_point: Int32 | None = None) -> Int32:
        """Two unscaled values, from the low bits of `code`."""
        return self._convert(code, self.source)

    def e4m3_values(
        self, codes: Int32, group: Int32 | None, byte: int, exponent: Int32 | None = None
    ) -> Int32:
        """Four 4-bit codes in E4M3, given their zero point or a byte of their word of scales.

        A code is a selector of `prmt`. Its top bit asks for a byte's sign, which gives 0 here.
        """
        raise NotImplementedError

    def scales(self, code: Int32) -> Int32:
        """Two packed block scales, from the two low bytes of `code`."""
        raise NotImplementedError

    def word_values(self, codes: Int32, zero_point: Int32 | None = None) -> list[Int32]:
        """The eight values of a word of 4-bit codes. Register `i` has values `i` and `i + 4`."""
        return [
            self._times_power_of_two(x, self._rebias(FP4_NAME)) for x in self._place_word(codes)
        ]

    def scaled_values(self, code: Int32, scale_word: Int32, byte: int) -> Int32:
        """Two values times one byte of a word of packed block scales."""
        return self._scaled(self.values(code), scale_word, byte)

    def scaled_word_values(self, codes: Int32, scale_word: Int32, byte: int) -> list[Int32]:
        return [self._scaled(x, scale_word, byte) for x in self.word_values(codes)]

    def rounded_values(self, values: Int32, scale: Float32, dtype: str) -> Int32:
        """Two values times a scale of this dtype. One that the target cannot hold has two terms."""
        high = ptx.pack(scale, scale, self.target)
        if dtype == self.target:
            return ptx.multiply_pairs(values, high, self.target)
        rest = scale - ptx.unpack(high, 0, self.target)
        low = ptx.multiply_pairs(values, ptx.pack(rest, rest, self.target), self.target)
        return ptx.fma_pairs(values, high, low, self.target)

    def _scaled(self, values: Int32, scale_word: Int32, byte: int, power: int = 0) -> Int32:
        scales = self._times_power_of_two(self.scales(scale_word >> 16 * (byte // 2)), power)
        return ptx.multiply_by_half(values, scales, byte % 2, self.target)

    def _place_word(self, codes: Int32) -> list[Int32]:
        """As `_place_fp4`, in the order of `word_values`, which needs fewer instructions."""
        if self.target == "float16":
            tops = [codes << 12 - 4 * i for i in range(4)]
            return [(x >> 3) & 0x0E000E00 | x & Int32(SIGNS) for x in tops]
        masks = [(0x000F000F << 4 * i, 0x1040 >> 4 * i) for i in range(2)]
        placed = [(x & mask) * copies for x in (codes, codes >> 8) for mask, copies in masks]
        return [x & Int32(SIGNS | 0x01C001C0) for x in placed]

    def _convert(self, code: Int32, dtype: str) -> Int32:
        if dtype == FP4_NAME and self.has_direct_cvt:
            convert = f"cvt.u8.u32 t, {{$r0}}; cvt.rn.{ptx.PAIRS[self.target]}.e2m1x2 {{$w0}}, t;"
            return ptx.compute("{ .reg .b8 t; " + convert + " }", Int32, code)
        if dtype == FP4_NAME:
            return self._times_power_of_two(self._place_fp4(code), self._rebias(dtype))
        if dtype in FP8_PAIRS and not self.has_fp8_cvt:
            return self._times_power_of_two(self._place_fp8(code, dtype), self._rebias(dtype))
        if dtype == "int8":
            return _biased_bytes(code ^ 0x8080, self.target)
        if self.target == "float16" or self.has_direct_cvt:
            return _fp8_to_pair(code, dtype, self.target)
        return ptx.compute(
            "{ .reg .f16 l, h; .reg .f32 x, y; mov.b32 {l, h}, {$r0};"
            " cvt.f32.f16 x, l; cvt.f32.f16 y, h; cvt.rn.bf16x2.f32 {$w0}, y, x; }",
            Int32, _fp8_to_pair(code, dtype, "float16"),
        )  # fmt: skip

    def _rebias(self, dtype: str) -> int:
        """The difference between the exponent biases of the target and of `dtype`."""
        return ((1 << EXPONENT_BITS[self.target]) - (1 << EXPONENT_BITS[dtype])) // 2

    def _place_fp4(self, byte: Int32) -> Int32:
        """Moves the sign, exponent and mantissa to their places in the target, with no rebias.

        One multiplication makes two copies of the byte, 12 bits apart, which brings its high
        nibble into the upper half.
        """
        if self.target == "float16":
            return (byte * (0x1001 << 9)) & 0x0E000E00 | (byte * (0x1001 << 12)) & Int32(SIGNS)
        # The high nibble's sign lands on bit 25, and carries through the added ones to bit 31.
        copies = byte * (0x1001 << 6) + 0x7E000000
        code = "lop3.b32 {$w0}, {$r0}, {$r1}, 0x81C081C0, 0xA8;"  # (x | y) & mask
        return ptx.compute(code, Int32, copies, byte << 12)

    def _place_fp8(self, code: Int32, dtype: str) -> Int32:
        """The same for FP8, whose NaN and infinity need every bit of the target's exponent set."""
        both = ptx.prmt(code, Int32(0), 0x1404)  # a byte at the top of each half
        shift = EXPONENT_BITS[self.target] - EXPONENT_BITS[dtype]
        if shift == 0:
            return both
        magnitude = (both >> shift) & (0x7F007F00 >> shift)
        # Only NaN and infinity carry out of the exponent when this is added.
        increment = 0x01000100 if dtype == "float8_e4m3fn" else 0x04000400
        carry = (magnitude + (increment >> shift)) & (0x80008000 >> shift)
        return magnitude + carry * (2**shift - 1) | both & Int32(SIGNS)

    def _times_power_of_two(self, pair: Int32, power: int) -> Int32:
        bits = (power + 127) << 7 if self.target == "bfloat16" else (power + 15) << 10
        return ptx.multiply_pairs(pair, Int32(bits * 0x10001), self.target) if power else pair


class MxDequant(Dequant):
    @property
    def neutral_exponent(self) -> int:
        return 127 + (FP4_TO_FP8_POWER if self.target in FP8_PAIRS else 1)

    def scales(self, code: Int32) -> Int32:
        assert self.target == "bfloat16", "FP16 cannot hold an E8M0 scale"
        return e8m0_to_bf16x2(code)

    def relative_values(self, code: Int32, scale_word: Int32, byte: int, exponent: Int32) -> Int32:
        """Two values times a relative scale. It takes on FP4's rebias, which saves a product."""
        bits = EXPONENT_BITS[self.target]
        offsets = ((2**bits - 2 - exponent) & 0xFFFF) * 0x10001
        scales = ptx.prmt(scale_word, Int32(0), 0x4342 if byte // 2 else 0x4140)
        add_and_clamp = "{ .reg .b32 x; add.s16x2 x, {$r0}, {$r1}; max.s16x2 {$w0}, x, {$r2}; }"
        fields = ptx.compute(add_and_clamp, Int32, scales, offsets, Int32(0))
        return ptx.multiply_by_half(
            self._place_fp4(code), fields << 15 - bits, byte % 2, self.target
        )

    def e4m3_values(
        self, codes: Int32, group: Int32 | None, byte: int, exponent: Int32 | None = None
    ) -> Int32:
        """A scale is taken relative to `exponent`, or else to the largest in its word.

        That only lowers the exponents. A group that would leave E4M3's normal range becomes zeros.
        """
        largest = largest_byte(group) if exponent is None else exponent
        below = largest - ptx.prmt(group, Int32(0), 0x4440 + byte)
        raised, is_normal = FP4_TO_FP8_POWER - below, below <= FP4_TO_FP8_POWER + 5
        # -0, -0.5, -1 and -1.5, then -2, -3, -4 and -6. An exponent starts at bit 3 of its byte.
        steps = (0x3C383000, 0x08080800), (0x4C484440, 0x08080808)
        words = ((first | BYTE_SIGNS) + raised * step for first, step in steps)
        low, high = (cutlass.select_(is_normal, word, Int32(BYTE_SIGNS)) for word in words)
        return _look_up_fp4(low, high, codes)


class Nvfp4Dequant(Dequant):
    """The E4M3 scale takes on most of FP4's rebias, which saves a multiplication for each pair."""

    DEFERRED_REBIAS = 8  # if the scale took any more, a scale of 448 would overflow
    acc_scale = 2.0**DEFERRED_REBIAS

    def scales(self, code: Int32) -> Int32:
        return self._convert(code, "float8_e4m3fn")

    def factors(self, code: Int32) -> Int32:
        """What `times_factor` takes for the two scales in the low bytes of `code`."""
        rebias = 0 if self.has_direct_cvt else self._rebias(FP4_NAME)
        return self._times_power_of_two(self.scales(code), rebias - self.DEFERRED_REBIAS)

    def times_factor(self, code: Int32, factors: Int32, half: int) -> Int32:
        values = self.values(code) if self.has_direct_cvt else self._place_fp4(code)
        return ptx.multiply_by_half(values, factors, half, self.target)

    def scaled_values(self, code: Int32, scale_word: Int32, byte: int) -> Int32:
        return self.times_factor(code, self.factors(scale_word >> 16 * (byte // 2)), byte % 2)

    def scaled_word_values(self, codes: Int32, scale_word: Int32, byte: int) -> list[Int32]:
        power = self._rebias(FP4_NAME) - self.DEFERRED_REBIAS
        return [self._scaled(x, scale_word, byte, power) for x in self._place_word(codes)]


class Int4Dequant(Dequant):
    """`code - zero_point` is exact in every target. Usually the accumulators get the scale."""

    # The floats whose last bit is worth 1, so that a code in their low bits is added to them.
    BASES: ClassVar = {"float16": 0x6400, "bfloat16": 0x4300}

    @property
    def neutral_exponent(self) -> int:
        """15 times a scale of under 2^12 fits in FP16, and of under 2^4 in E4M3."""
        return 127 + (3 if self.target in FP8_PAIRS else 11)

    def values(self, code: Int32, zero_point: Int32 | None = None) -> Int32:
        # As for FP4, the multiplication brings the high nibble into the upper half.
        biased = ptx.mask_and_set(code * 0x1001, 0x000F000F, self.BASES[self.target] * 0x10001)
        return self._less(biased, zero_point, self.target)

    def word_values(self, codes: Int32, zero_point: Int32 | None = None) -> list[Int32]:
        base = self.BASES[self.target] * 0x10001
        biased = [ptx.mask_and_set(codes >> 4 * i, 0x000F000F, base) for i in range(4)]
        return [self._less(x, zero_point, self.target) for x in biased]

    def e4m3_table(self, zero_point: Int32 | None, factor: Float32) -> Callable[[Int32], Int32]:
        """The function from four codes to their values times a factor, rounded to E4M3."""

        def rounded(*pairs: Int32) -> Int32:
            factors = ptx.pack(factor, factor, "float16")
            return _f16x2s_to_e4m3(*(ptx.multiply_pairs(x, factors, "float16") for x in pairs))

        if zero_point is not None:
            pairs = self._f16_pairs(zero_point)
            return partial(_look_up, [rounded(*pairs[i : i + 2]) for i in range(0, 8, 2)])
        signs = Int32(BYTE_SIGNS) & (factor.bitcast(Int32) >> 31)
        halves = 0x47004800, 0x45004600, 0x42004400, 0x3C004000  # 8 and 7, down to 2 and 1
        first, second = (rounded(*map(Int32, halves[i : i + 2])) & ~BYTE_SIGNS for i in (0, 2))
        # Those of 0 to 7, each taken from 0x80 as in `e4m3_values`.
        sizes = ptx.prmt(second, Int32(0), 0x1234), ptx.prmt(first, second, 0x1234)
        third, fourth = ((BYTE_SIGNS - x) & ~BYTE_SIGNS for x in sizes)

        def look_up(codes: Int32) -> Int32:
            low, high = ptx.prmt(first, second, codes), ptx.prmt(third, fourth, codes ^ 0x8888)
            return (BYTE_SIGNS + low - high) ^ signs

        return look_up

    def e4m3_values(
        self, codes: Int32, group: Int32 | None, byte: int, exponent: Int32 | None = None
    ) -> Int32:
        if group is None:  # 0x80 is -0. Adding gives -8 to -1, and subtracting gives 1 to 7
            low = ptx.prmt(Int32(0x4A4C4E50), Int32(0x38404448), codes)
            high = ptx.prmt(Int32(0x3C404800), Int32(0x32343638), codes ^ 0x8888)
            return BYTE_SIGNS + low - high
        pairs = self._f16_pairs(group)
        return _look_up([_f16x2s_to_e4m3(*pairs[i : i + 2]) for i in range(0, 8, 2)], codes)

    def _f16_pairs(self, zero_point: Int32) -> list[Int32]:
        """The values of all 16 codes."""
        halves = [Int32((self.BASES["float16"] + i) * 0x10001 + 0x10000) for i in range(0, 16, 2)]
        return [self._less(pair, zero_point, "float16") for pair in halves]

    def _less(self, biased: Int32, zero_point: Int32 | None, dtype: str) -> Int32:
        offset = Int32(Int4.middle) if zero_point is None else zero_point
        return ptx.add_pairs(
            biased, offset * 0x10001 + (self.BASES[dtype] * 0x10001 | SIGNS), dtype
        )


class Int8Dequant(Dequant):
    """`code - zero_point` has at most eight bits, so it is exact in both targets."""

    def values(self, code: Int32, zero_point: Int32 | None = None) -> Int32:
        values = _biased_bytes(code, self.target)
        if zero_point is None:
            return values
        shift = Float32(Int8.middle - zero_point)
        return ptx.add_pairs(values, ptx.pack(shift, shift, self.target), self.target)


ROUTINES: dict[str, type[Dequant]] = {
    "float": Dequant, "mx": MxDequant, "nvfp4": Nvfp4Dequant, "int4": Int4Dequant,
    "int8": Int8Dequant,
}  # fmt: skip


def interleave_halves(words: Sequence[Int32]) -> list[Int32]:
    """Puts eight 16-bit values in the order of `word_values`."""
    return [ptx.prmt(words[i], words[i + 2], x) for i in range(2) for x in (0x5410, 0x7632)]


def fp4_to_e4m3(codes: Int32) -> Int32:
    """The unscaled values of the four low codes."""
    return _look_up_fp4(Int32(0x3C383000 | BYTE_SIGNS), Int32(0x4C484440 | BYTE_SIGNS), codes)


def _look_up(table: Sequence[Int32], codes: Int32) -> Int32:
    """The four words hold a byte for each of the 16 codes."""
    low, high = (ptx.prmt(table[i], table[i + 1], codes & 0x7777) for i in (0, 2))
    return ptx.prmt(low, high, ptx.mask_and_set(codes >> 1, 0x4444, 0x3210))


def _look_up_fp4(low: Int32, high: Int32, codes: Int32) -> Int32:
    """The two words hold the eight negative values."""
    is_positive = ptx.prmt(Int32(0x01010101), Int32(0x01010101), codes)
    return ptx.prmt(low, high, codes & 0x7777) - is_positive * 0x80


def apply_acc_scale(spec: GemmSpec, acc: cute.Tensor) -> None:
    """A kernel calls this once its main loop is done."""
    if spec.dequantizes and (scale := Dequant.of(spec).acc_scale) != 1:
        acc.store(acc.load() * scale)


def _f16x2s_to_e4m3(low: Int32, high: Int32) -> Int32:
    convert = "cvt.rn.satfinite.e4m3x2.f16x2"
    halves = f"{convert} l, {{$r0}}; {convert} h, {{$r1}};"
    code = f"{{ .reg .b16 l, h; {halves} mov.b32 {{$w0}}, {{l, h}}; }}"
    return ptx.compute(code, Int32, low, high)


def _fp8_to_pair(code: Int32, dtype: str, target: str) -> Int32:
    convert = f"cvt.rn.{ptx.PAIRS[target]}.{FP8_PAIRS[dtype]} {{$w0}}, t;"
    return ptx.compute("{ .reg .b16 t; cvt.u16.u32 t, {$r0}; " + convert + " }", Int32, code)


def _biased_bytes(code: Int32, dtype: str) -> Int32:
    """The two low bytes, less 128. Each goes into the low bits of a float whose last is worth 1."""
    if dtype == "float16":  # 0x64xx is 1024 + xx
        biased = ptx.prmt(code, Int32(0x64), 0x4140)
        return ptx.add_pairs(biased, Int32(0x64806480 | SIGNS), dtype)
    # BF16 has room for seven bits, as 128 + x. The eighth decides between -256 and -128.
    both = ptx.prmt(code, Int32(0), 0x4140)
    rest = both & 0x00800080 ^ Int32(0x43804380 | SIGNS)
    return ptx.add_pairs(ptx.mask_and_set(both, 0x007F007F, 0x43004300), rest, dtype)
