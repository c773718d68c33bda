"""Turns 4- and 8-bit numbers into wider floats, exactly, two to a register."""

from cutlass import Float32, Int32

from cutegemm.dsl import ptx
from cutegemm.dsl.spec import Side

FP8_NAMES = {"float8_e4m3fn": "e4m3x2", "float8_e5m2": "e5m2x2"}
FP4_REBIAS = {"bfloat16": 126, "float16": 14}  # the differences of the exponents' biases
NVFP4_SHORTFALL = 8  # with any more of the rebias, a scale of 448 would overflow


def widen_pair(code: Int32, source: str, target: str) -> Int32:
    """Two values, from the low byte or two of `code`, as BF16 or FP16."""
    if source == "float4_e2m1fn_x2":
        return _times_power_of_two(_place_fp4(code, target), FP4_REBIAS[target], target)
    halves = _int8_to_halves(code) if source == "int8" else _fp8_to_halves(code, source)
    if target == "float16":
        return halves
    return ptx.compute(
        "{ .reg .f16 l, h; .reg .f32 x, y; mov.b32 {l, h}, {$r0};"
        " cvt.f32.f16 x, l; cvt.f32.f16 y, h; cvt.rn.bf16x2.f32 {$w0}, y, x; }",
        Int32,
        halves,
    )


def widen_scales(code: Int32, source: str, target: str) -> Int32:
    """Two scales, from the low two bytes of `code`. E8M0 fits BF16 only."""
    if source != "float8_e8m0fnu":
        return widen_pair(code, source, target)
    # Byte 0 is the subnormal 0x0040. Byte 255 is infinity so far; x * 0 + x makes it NaN.
    return ptx.compute(
        "{ .reg .b32 x; max.u16x2 x, {$r0}, {$r1}; fma.rn.bf16x2 {$w0}, x, {$r2}, x; }",
        Int32,
        ptx.permute_bytes(code, Int32(0), 0x4140) << 7,
        Int32(0x00400040),
        Int32(0),
    )


def e8m0_to_float(byte: Int32) -> Float32:
    return (widen_scales(byte, "float8_e8m0fnu", "bfloat16") << 16).bitcast(Float32)


def scaled_pair(code: Int32, scales: Int32, index: int, side: Side, target: str) -> Int32:
    """Two values times byte `index` of `scales`, and divided by `shortfall(side)`."""
    assert side.block_scale is not None
    two = widen_scales(scales >> 16 * (index // 2), side.block_scale.dtype, target)
    if shortfall(side) == 1:
        pair = widen_pair(code, side.dtype, target)
    else:
        pair = _place_fp4(code, target)
        two = _times_power_of_two(two, FP4_REBIAS[target] - NVFP4_SHORTFALL, target)
    return ptx.multiply_by_half(pair, two, index % 2, target)


def shortfall(side: Side) -> int:
    """An E4M3 scale can take on most of FP4's rebias, which saves a multiplication a pair."""
    is_nvfp4 = side.block_scale is not None and side.block_scale.dtype == "float8_e4m3fn"
    return 2**NVFP4_SHORTFALL if is_nvfp4 else 1


def _place_fp4(byte: Int32, target: str) -> Int32:
    """Hopper has no FP4 conversion, so put the bits where the wide float has its own.

    The result is too small by 2^FP4_REBIAS. One product makes two copies of the byte,
    12 bits apart, which brings its high nibble into the upper half.
    """
    if target == "float16":
        return (byte * (0x1001 << 9)) & 0x0E000E00 | (byte * (0x1001 << 12)) & Int32(~0x7FFF7FFF)
    # The high nibble's sign lands on bit 25, and carries through the added ones to bit 31.
    copies = byte * (0x1001 << 6) + 0x7E000000
    code = "lop3.b32 {$w0}, {$r0}, {$r1}, 0x81C081C0, 0xA8;"  # (x | y) & mask
    return ptx.compute(code, Int32, copies, byte << 12)


def _times_power_of_two(pair: Int32, power: int, dtype: str) -> Int32:
    bits = (power + 127) << 7 if dtype == "bfloat16" else (power + 15) << 10
    return ptx.multiply_pairs(pair, Int32(bits * 0x10001), dtype)


def _fp8_to_halves(code: Int32, source: str) -> Int32:
    convert = f"cvt.rn.f16x2.{FP8_NAMES[source]} {{$w0}}, t;"
    return ptx.compute("{ .reg .b16 t; cvt.u16.u32 t, {$r0}; " + convert + " }", Int32, code)


def _int8_to_halves(code: Int32) -> Int32:
    # FP16 0x64xx is 1024 + xx, and the flipped sign bit adds 128 more: 0x6480 in all.
    biased = ptx.permute_bytes(code ^ 0x8080, Int32(0x64), 0x4140)
    return ptx.compute("sub.rn.f16x2 {$w0}, {$r0}, {$r1};", Int32, biased, Int32(0x64806480))
