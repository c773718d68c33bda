"""The work in a product, and the least time that a GPU's published figures allow for it."""

from math import prod

from cutegemm.core.gpu import Gpu
from cutegemm.dispatch.shape import Shape
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.numeric import dtype_name, itemsize


def operations(shape: Shape) -> int:
    return 2 * shape.m * shape.n * shape.k


def moved_bytes(shape: Shape) -> float:
    """Each operand and its scales read once, and the output written once."""
    size: float = shape.m * shape.n * itemsize(shape.out_dtype)
    tokens, experts = shape.m // (shape.number("top") or 1), shape.number("experts") or 1
    used = experts * (1 - (1 - 1 / experts) ** shape.m)  # on average, under random routing
    for name, rows in ((shape.format_a, tokens), (shape.format_b, round(used * shape.n))):
        format = FORMATS[name]
        size += rows * shape.k * format.dtypes[0].itemsize / format.packing
        if format.scale_dtypes:
            size += prod(format.scale_shape((rows, shape.k))) * format.scale_dtypes[0].itemsize
    return size


def peak_tflops(shape: Shape, gpu: Gpu) -> float | None:
    """The peak of the MMA for these formats. A GPU that has none dequantises them to BF16."""
    format = FORMATS[shape.format_a]
    dequantized = format.microscaled and not gpu.has_scaled_mma
    return gpu.peak("bfloat16" if dequantized else dtype_name(format.dtypes[0]))


def least_microseconds(shape: Shape, gpu: Gpu) -> float | None:
    if not (peak := peak_tflops(shape, gpu)) or not gpu.bandwidth:
        return None
    return max(operations(shape) / peak / 1e6, moved_bytes(shape) / gpu.bandwidth / 1e3)
