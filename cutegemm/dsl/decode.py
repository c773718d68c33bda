"""Turns 4- and 8-bit numbers into wider floats, exactly, two to a register."""

from dataclasses import dataclass

from cutlass import Float32, Int32

from cutegemm.dsl import ptx
from cutegemm.dsl.spec import Side, Spec

FP8_NAMES = {"float8_e4m3fn": "e4m3x2", "float8_e5m2": "e5m2x2"}
EXPONENT_BITS = {
    "bfloat16": 8,
    "float16": 5,
    "float8_e5m2": 5,
    "float8_e4m3fn": 4,
    "float4_e2m1fn_x2": 2,
}
NVFP4_SHORTFALL = 8  # with any more of the rebias, a scale of 448 would overflow
SIGNS = ~0x7FFF7FFF


@dataclass(frozen=True)
class Decoder:
    target: str  # BF16 or FP16
    converts_fp8: bool  # Ampere has no instruction for it

    def pair(self, code: Int32, source: str) -> Int32:
        """Two values, from the low byte or two of `code`."""
        if source == "float4_e2m1fn_x2":
            return self._times_power_of_two(self._place_fp4(code), self._rebias(source))
        if source != "int8" and not self.converts_fp8:
            return self._times_power_of_two(self._place_fp8(code, source), self._rebias(source))
        halves = _int8_to_halves(code) if source == "int8" else _fp8_to_halves(code, source)
        if self.target == "float16":
            return halves
        return ptx.compute(
            "{ .reg .f16 l, h; .reg .f32 x, y; mov.b32 {l, h}, {$r0};"
            " cvt.f32.f16 x, l; cvt.f32.f16 y, h; cvt.rn.bf16x2.f32 {$w0}, y, x; }",
            Int32,
            halves,
        )

    def scales(self, code: Int32, source: str) -> Int32:
        """Two scales, from the low two bytes of `code`. E8M0 fits BF16 only."""
        return _e8m0_pair(code) if source == "float8_e8m0fnu" else self.pair(code, source)

    def scaled_pair(self, code: Int32, scales: Int32, index: int, side: Side) -> Int32:
        """Two values times byte `index` of `scales`. NVFP4 ends up too small by `shortfall`."""
        assert side.block_scale is not None
        two = self.scales(scales >> 16 * (index // 2), side.block_scale.dtype)
        if _is_nvfp4(side):
            pair = self._place_fp4(code)
            two = self._times_power_of_two(two, self._rebias(side.dtype) - NVFP4_SHORTFALL)
        else:
            pair = self.pair(code, side.dtype)
        return ptx.multiply_by_half(pair, two, index % 2, self.target)

    def _rebias(self, source: str) -> int:
        """The difference of the exponents' biases."""
        return ((1 << EXPONENT_BITS[self.target]) - (1 << EXPONENT_BITS[source])) // 2

    def _place_fp4(self, byte: Int32) -> Int32:
        """Put the bits where the wide float has its own. That leaves out the rebias.

        One product makes two copies of the byte, 12 bits apart, which brings its high
        nibble into the upper half.
        """
        if self.target == "float16":
            return (byte * (0x1001 << 9)) & 0x0E000E00 | (byte * (0x1001 << 12)) & Int32(SIGNS)
        # The high nibble's sign lands on bit 25, and carries through the added ones to bit 31.
        copies = byte * (0x1001 << 6) + 0x7E000000
        code = "lop3.b32 {$w0}, {$r0}, {$r1}, 0x81C081C0, 0xA8;"  # (x | y) & mask
        return ptx.compute(code, Int32, copies, byte << 12)

    def _place_fp8(self, code: Int32, source: str) -> Int32:
        """The same for FP8, whose NaN and infinity need the wide exponent all ones."""
        both = ptx.permute_bytes(code, Int32(0), 0x1404)  # a byte at the top of each half
        shift = EXPONENT_BITS[self.target] - EXPONENT_BITS[source]
        if shift == 0:
            return both
        size = (both >> shift) & (0x7F007F00 >> shift)
        # Only those codes carry out of the exponent when this is added.
        nudge = 0x01000100 if source == "float8_e4m3fn" else 0x04000400
        carry = (size + (nudge >> shift)) & (0x80008000 >> shift)
        return size + carry * (2**shift - 1) | both & Int32(SIGNS)

    def _times_power_of_two(self, pair: Int32, power: int) -> Int32:
        bits = (power + 127) << 7 if self.target == "bfloat16" else (power + 15) << 10
        return ptx.multiply_pairs(pair, Int32(bits * 0x10001), self.target) if power else pair


def shortfall(spec: Spec) -> float:
    """An E4M3 scale can take on most of FP4's rebias, which saves a multiplication a pair."""
    return 2.0**NVFP4_SHORTFALL if spec.expands and _is_nvfp4(spec.left) else 1.0


def e8m0_to_float(byte: Int32) -> Float32:
    return (_e8m0_pair(byte) << 16).bitcast(Float32)


def _is_nvfp4(side: Side) -> bool:
    return side.block_scale is not None and side.block_scale.dtype == "float8_e4m3fn"


def _e8m0_pair(code: Int32) -> Int32:
    # Byte 0 is the subnormal 0x0040. Byte 255 is infinity so far; x * 0 + x makes it NaN.
    return ptx.compute(
        "{ .reg .b32 x; max.bf16x2 x, {$r0}, {$r1}; fma.rn.bf16x2 {$w0}, x, {$r2}, x; }",
        Int32,
        ptx.permute_bytes(code, Int32(0), 0x4140) << 7,
        Int32(0x00400040),
        Int32(0),
    )


def _fp8_to_halves(code: Int32, source: str) -> Int32:
    convert = f"cvt.rn.f16x2.{FP8_NAMES[source]} {{$w0}}, t;"
    return ptx.compute("{ .reg .b16 t; cvt.u16.u32 t, {$r0}; " + convert + " }", Int32, code)


def _int8_to_halves(code: Int32) -> Int32:
    # FP16 0x64xx is 1024 + xx, and the flipped sign bit adds 128 more: 0x6480 in all.
    biased = ptx.permute_bytes(code ^ 0x8080, Int32(0x64), 0x4140)
    return ptx.compute("sub.rn.f16x2 {$w0}, {$r0}, {$r1};", Int32, biased, Int32(0x64806480))
