"""How a kernel quantises to 8 bits, with the same bits as `reference/memory_bound.py`."""

from functools import reduce
from math import inf, log2

import cutlass
import torch
from cutlass import Float32, Int32, cute

from cutegemm.common.device import ptx
from cutegemm.common.device.layout import ALL_LANES
from cutegemm.formats.descriptors import MIN_AMAX
from cutegemm.formats.numeric import largest

THREAD_K = 16  # the adjacent values that a thread takes, which make one 16-byte store


def amax_of(values: list[Float32], lanes: int = 1) -> Float32:
    """The largest magnitude in this many adjacent lanes, or NaN if they hold one."""
    own = reduce(ptx.max_nan, map(cute.math.absf, values))
    return ptx.all_reduce(own, ptx.max_nan, ALL_LANES[: int(log2(lanes))])


def float_scale(amax: Float32, dtype: str) -> Float32:
    return ptx.div_rn(ptx.max_nan(amax, Float32(MIN_AMAX)), largest(getattr(torch, dtype)))


def mx_scale(amax: Float32, dtype: str, carry: int) -> tuple[Int32, Float32]:
    """The scale's E8M0 code, and its exact inverse. Infinity and NaN give NaN for both."""
    bits, top = amax.bitcast(Int32) & 0x7FFFFFFF, int(log2(largest(getattr(torch, dtype))))
    code = cutlass.max(cutlass.min((bits + carry) >> 23, 254) - top, 0)
    is_nan = bits >= 0x7F800000
    inverse = Int32(cutlass.select_(is_nan, Int32(0x7FFFFFFF), (254 - code) << 23))
    return cutlass.select_(is_nan, Int32(255), code), inverse.bitcast(Float32)


def scale_down(
    values: list[Float32], amax: Float32, routine: str, dtype: str, carry: int = 0
) -> tuple[Float32 | Int32, list[Float32]]:
    """The scale as it is stored, and the values over it. `routine` and `carry` are the format's."""
    if routine == "mx":
        code, inverse = mx_scale(amax, dtype, carry)
        return code, [value * inverse for value in values]
    divisor = float_scale(amax, dtype)
    if routine == "calibrated":  # the values may be far above `amax`, so a quotient may overflow
        return divisor, [ptx.div_rn(value, divisor) for value in values]
    return divisor, divide(values, divisor)


def divide(values: list[Float32], divisor: Float32) -> list[Float32]:
    """Divides as IEEE does, at half the cost where many values share a divisor.

    Each round corrects the quotient by its exact remainder. The signs keep -0, and a divisor of
    infinity gives zeros.
    """
    inverse, finite = ptx.div_rn(1.0, divisor), cutlass.select_(divisor == inf, Float32(0), divisor)
    correct = "fma.rn.f32 r, q, {$r2}, x; fma.rn.f32 q, r, y, q;"
    start = "neg.f32 x, {$r0}; neg.f32 y, {$r1}; mul.rn.f32 q, {$r0}, {$r1};"
    code = f"{{ .reg .f32 x, y, q, r; {start} {correct} {correct} mov.f32 {{$w0}}, q; }}"
    return [ptx.compute(code, Float32, value, inverse, finite) for value in values]
