"""Device functions that the Triton kernels share: loads, narrow floats and activations.

Narrow floats are converted to and from their bytes, because not every Triton knows their types.
"""

from math import pi

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from cutegemm.core.gemm import OAI_ALPHA, OAI_LIMIT

GELU_FACTOR, LIMIT, ALPHA = map(constexpr, ((8 / pi) ** 0.5, OAI_LIMIT, OAI_ALPHA))


@triton.jit
def pdl_wait(PDL: constexpr) -> None:
    """Waits for the previous kernel, which may still be running, and lets the next one start."""
    if PDL:
        code: constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0"
        tl.inline_asm_elementwise(code, "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def maximum(x: tensor, y: tensor) -> tensor:
    return tl.maximum(x, y)


@triton.jit
def load_block(
    x: tensor, strides: tl.tuple, rows: tensor, height: int, columns: tensor, width: int
) -> tensor:
    offsets = rows.to(tl.int64)[:, None] * strides[0] + columns.to(tl.int64)[None, :] * strides[1]
    return tl.load(x + offsets, (rows < height)[:, None] & (columns < width)[None, :], 0)


@triton.jit
def row_pointer(
    x: tensor, strides: tl.tuple, batch: tensor, position: tensor, head: tensor
) -> tensor:
    """Where a position's values start, in `[B, S, H, D]`."""
    start = x + tl.cast(batch, tl.int64) * strides[0] + tl.cast(head, tl.int64) * strides[2]
    return start + tl.cast(position, tl.int64) * strides[1]


@triton.jit
def dequant(byte: tensor, DTYPE: constexpr) -> tensor:
    """The FP32 value of each narrow float."""
    code = byte.to(tl.int32)
    if DTYPE == "float8_e8m0fnu":
        # The top mantissa bit makes 2^-127 of byte 0, and NaN of byte 255.
        special = tl.where((code == 0) | (code == 255), 1 << 22, 0)
        value = ((code << 23) | special).to(tl.float32, bitcast=True)
    elif DTYPE == "float4_e2m1fn_x2":
        value = rebias(code, 4, 1, 1)
    elif DTYPE == "float8_e4m3fn":
        value = tl.where((code & 127) == 127, float("nan"), rebias(code, 8, 3, 7))
    elif DTYPE == "float8_e5m2":
        value = (code << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif DTYPE == "float8_e4m3fnuz":
        value = tl.where(code == 128, float("nan"), rebias(code, 8, 3, 8))
    else:
        value = tl.where(code == 128, float("nan"), rebias(code, 8, 2, 16))
    return value


@triton.jit
def rebias(code: tensor, BITS: constexpr, MANTISSA: constexpr, BIAS: constexpr) -> tensor:
    """Moves the bits to their places in FP32. One multiplication then corrects the exponent."""
    magnitude = (code & ((1 << (BITS - 1)) - 1)) << (23 - MANTISSA)
    sign = (code >> (BITS - 1)) << 31
    return (sign | magnitude).to(tl.float32, bitcast=True) * 2.0 ** (127 - BIAS)


@triton.jit
def encode(x: tensor, DTYPE: constexpr, HAS_FP8_CVT: constexpr) -> tensor:
    """The byte of the nearest value: ties go to even, and large values saturate."""
    if DTYPE == "int8":
        # Adding 1.5 * 2^23 leaves the rounded integer in the low bits.
        clamped = tl.where(x == x, tl.minimum(tl.maximum(x, -127.0), 127.0), 0.0)
        byte = (clamped + 12582912.0).to(tl.int32, bitcast=True).to(tl.uint8)
    elif DTYPE == "float4_e2m1fn_x2":
        byte = round_to(tl.where(x == x, x, 0.0), 4, 1, 1, 6.0)
    elif HAS_FP8_CVT and DTYPE == "float8_e4m3fn":
        byte = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        byte = encode_fp8(x, DTYPE)
    return byte


@triton.jit
def encode_fp8(x: tensor, DTYPE: constexpr) -> tensor:
    if DTYPE == "float8_e4m3fn":
        byte = tl.where(x == x, round_to(x, 8, 3, 7, 448.0), 127)
    elif DTYPE == "float8_e5m2":
        byte = tl.where(x == x, round_to(x, 8, 2, 15, 57344.0), 127)
    else:  # the fnuz kinds have NaN where the others have -0
        if DTYPE == "float8_e4m3fnuz":
            byte = round_to(x, 8, 3, 8, 240.0)
        else:
            byte = round_to(x, 8, 2, 16, 57344.0)
        byte = tl.where(x == x, tl.where(byte == 128, 0, byte), 128)
    return byte.to(tl.uint8)


@triton.jit
def round_to(
    x: tensor, BITS: constexpr, MANTISSA: constexpr, BIAS: constexpr, LARGEST: constexpr
) -> tensor:
    """Adds a number so large that FP32 keeps only the bits that the narrow float has."""
    magnitude, lowest = tl.minimum(tl.abs(x), LARGEST), (128 - BIAS) << 23
    exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) & 0x7F800000, lowest)
    magic = exponent + ((23 - MANTISSA) << 23)
    steps = (magnitude + magic.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - magic
    sign = (x.to(tl.int32, bitcast=True) >> (32 - BITS)) & (1 << (BITS - 1))
    return (sign | (steps + ((exponent - lowest) >> (23 - MANTISSA)))).to(tl.uint8)


@triton.jit
def halve_as_fnuz(byte: tensor) -> tensor:
    """The E4M3 fnuz byte for half of an E4M3 value. Only NaN and -0 differ in their bits."""
    return tl.where((byte & 127) == 127, 128, tl.where(byte == 128, 0, byte)).to(tl.uint8)


@triton.jit
def swizzled_offset(rows: tensor, column: tensor, columns: int) -> tensor:
    """Where NVIDIA's swizzled layout keeps a scale."""
    block = rows // 128 * tl.cdiv(columns, 4) + column // 4
    return block * 512 + rows % 32 * 16 + rows % 128 // 32 * 4 + column % 4


@triton.jit
def activate(x: tensor, ACTIVATION: constexpr) -> tensor:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # keeps NaN, as torch does
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.5**0.5))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is the sigmoid of 2u
        x = x * tl.sigmoid(x * GELU_FACTOR * (1 + 0.044715 * x * x))
    elif ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    return x


@triton.jit
def apply_gate(gate: tensor, up: tensor, ACTIVATION: constexpr) -> tensor:
    if ACTIVATION == "swiglu_oai":  # these clamps keep NaN, as torch's do
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        result = gate * tl.sigmoid(gate * ALPHA) * (up + 1)
    elif ACTIVATION == "geglu":
        result = activate(gate, "gelu_tanh") * up
    else:
        result = activate(gate, "silu") * up
    return result
