"""The work in a product, and the least time that a GPU's published figures allow for it."""

from math import prod

from cutegemm.core.gemm import BITS
from cutegemm.core.gpu import Gpu
from cutegemm.dispatch.shape import Shape
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.numeric import dtype_name
from cutegemm.triton_fallback import chips


def operations(shape: Shape) -> int:
    return 2 * shape.m * shape.n * shape.k


def moved_bytes(shape: Shape) -> float:
    """Each operand and its scales read once, and the output written once."""
    bits = shape.m * shape.n * BITS[shape.out_dtype]
    for name, rows in ((shape.format_a, shape.m), (shape.format_b, shape.n)):
        format = FORMATS[name]
        bits += rows * shape.k * BITS[dtype_name(format.dtypes[0])]
        if format.scale_dtypes:
            bits += (
                prod(format.scale_shape((rows, shape.k))) * BITS[dtype_name(format.scale_dtypes[0])]
            )
    return bits / 8


def peak_tflops(shape: Shape, gpu: Gpu) -> float | None:
    """Of the MMA that these formats get. A chip that has none for them widens them to BF16."""
    format = FORMATS[shape.format_a]
    widened = format.microscaled and not chips.has_scaled_mma(gpu)
    return gpu.peak("bfloat16" if widened else dtype_name(format.dtypes[0]))


def least_microseconds(shape: Shape, gpu: Gpu) -> float | None:
    if not (peak := peak_tflops(shape, gpu)) or not gpu.bandwidth:
        return None
    return max(operations(shape) / peak / 1e6, moved_bytes(shape) / gpu.bandwidth / 1e3)
