"""The run-time arguments that kernels take."""

from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from cutegemm.core.gemm import PYTHON_FLOAT
from cutegemm.dsl.ptx import DTYPES
from cutegemm.dsl.spec import Spec


class Extent(NamedTuple):
    """One operand's sizes. Strides count elements."""

    rows: Int32
    pitch: Int64
    scale_row_stride: Int64
    scale_k_stride: Int64
    bias_stride: Int64


class Sizes(NamedTuple):
    """What stays the same between calls of one shape."""

    a: Extent
    b: Extent
    k: Int32
    out_pitch: Int64
    ctas: Int32
    split_k: Int32
    band: Int32


class Source(NamedTuple):
    extent: Extent
    data: Int64
    scale: Any  # an address, or the value of a Python float
    global_scale: Int64
    bias: Int64


def example_extent() -> Extent:
    return Extent(Int32(0), Int64(0), Int64(0), Int64(0), Int64(0))


class Heads(NamedTuple):
    """A tensor of `[B, S, H, D]`. Strides count elements."""

    data: Int64
    batch_stride: Int64
    row_stride: Int64
    head_stride: Int64


def examples(spec: Spec) -> tuple[Any, ...]:
    """Values of the types that a launch passes: `out`, seven inputs, and the sizes."""
    shape, strides = (cute.sym_int(), cute.sym_int()), (cute.sym_int64(), cute.sym_int64())
    out = cute.runtime.make_fake_tensor(DTYPES[spec.out_dtype], shape, strides)
    sides = spec.sides[:: -1 if spec.config.swap else 1]
    scales = [Float32(0) if side.row_scale == PYTHON_FLOAT else Int64(0) for side in sides]
    address, extent = Int64(0), example_extent()
    sizes = Sizes(extent, extent, Int32(0), Int64(0), Int32(0), Int32(0), Int32(0))
    return out, address, address, *scales, address, address, address, sizes


def current_stream() -> Any:
    """Stands for torch's current stream, which TVM-FFI looks up on each call."""
    return cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)


def sources_of(spec: Spec, sizes: Sizes, *inputs: Any) -> tuple[Source, Source]:
    """The left operand and the right, from a launch's seven inputs."""
    data_a, data_b, scale_a, scale_b, global_a, global_b, bias = inputs
    a = Source(sizes.a, data_a, scale_a, global_a, bias)
    b = Source(sizes.b, data_b, scale_b, global_b, bias)
    return (b, a) if spec.config.swap else (a, b)
