"""Where every CuTe GEMM starts: flat arguments become named parameters, and the grid is launched.

TVM-FFI passes flat arguments fastest, so `GemmKernel.__call__` is the one place that has them.
`common/host/launch.py` is its caller. Strides count elements, and an absent tensor has address 0.
"""

from typing import NamedTuple

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Numeric, cute
from cutlass.cutlass_dsl import KernelLauncher

from cutegemm.common.device import ptx
from cutegemm.common.host.spec import GemmSpec
from cutegemm.core.gemm import PYTHON_FLOAT
from cutegemm.formats.numeric import itemsize


class OperandLayout(NamedTuple):
    rows: Int32
    pitch: Int64
    scale_row_stride: Int64
    scale_k_stride: Int64
    group_stride: Int64  # between the matrices of two groups
    scale_group_stride: Int64


class GemmShape(NamedTuple):
    """What stays the same between calls of one problem."""

    a: OperandLayout
    b: OperandLayout
    k: Int32
    out_pitch: Int64
    bias_stride: Int64
    bias_group_stride: Int64
    groups: Int32
    rank: Int32  # of the low-rank term
    ctas: Int32
    split_k: Int32
    raster_group: Int32


class Extras(NamedTuple):
    """The addresses that only some kernels use."""

    workspace: Int64
    offsets: Int64  # the row that each group ends before
    low_rank_a: Int64  # `s`
    low_rank_b: Int64  # `up`
    mask: Int64


class GmemOperand(NamedTuple):
    layout: OperandLayout
    data: Int64
    scale: Int64 | Float32  # an address, or the value of a Python float
    global_scale: Int64


class EpilogueArgs(NamedTuple):
    bias: Int64
    bias_stride: Int64
    bias_group_stride: Int64


class Output(NamedTuple):
    address: Int64
    pitch: Int64
    columns: Int32  # each row ends on a multiple of 16 bytes


class GemmParams(NamedTuple):
    """The parameters of a GEMM kernel. The compiler drops the fields that a kernel does not use."""

    operands: tuple[GmemOperand, GmemOperand]  # `mma_a` and `mma_b`
    k: Int32
    raster_group: Int32
    epilogue: EpilogueArgs
    out: Output
    groups: Int32
    rank: Int32
    extras: Extras

    def of_group(self, spec: GemmSpec, group: Int32) -> "GemmParams":
        """The same parameters, with the scale and the bias of one group's `b`."""
        if not spec.grouped:
            return self
        mode, epilogue = 1 - spec.m_mode, self.epilogue
        weight, b = spec.operands[mode], self.operands[mode]
        if dtype := weight.block_scale.dtype if weight.block_scale else weight.row_scale:
            stride = b.layout.scale_group_stride * itemsize(dtype)
            b = b._replace(scale=b.scale + Int64(group) * stride)
        if weight.bias:
            stride = epilogue.bias_group_stride * itemsize(weight.bias)
            epilogue = epilogue._replace(bias=epilogue.bias + Int64(group) * stride)
        operands = (self.operands[0], b) if mode else (b, self.operands[1])
        return self._replace(operands=operands, epilogue=epilogue)


class GemmKernel:
    """The base class of a GEMM's DSL code. A back end adds `launch` and the kernel itself."""

    def __init__(self, spec: GemmSpec, warps: int) -> None:
        self.spec, self.warps = spec, warps

    def compile_arguments(self) -> tuple[object, ...]:
        """The function to compile, then values of the types that it will be called with."""
        a, b = self.spec.operands[:: -1 if self.spec.config.swap_ab else 1]
        scales = [Float32(0) if x.row_scale == PYTHON_FLOAT else Int64(0) for x in (a, b)]
        out, address = fake_tensor(self.spec.out_dtype), Int64(0)
        flat = out, address, address, *scales, address, address, address
        return self, *flat, zeros(GemmShape), zeros(Extras), current_stream()

    @cute.jit
    def __call__(
        self, out: cute.Tensor, a: Int64, b: Int64, scale_a: Numeric, scale_b: Numeric,
        global_scale_a: Int64, global_scale_b: Int64, bias: Int64, shape: GemmShape, extras: Extras,
        stream: CUstream,
    ) -> None:  # fmt: skip
        # M comes from `out`, so that one `shape` serves a range of M.
        layout_a = OperandLayout(Int32(out.shape[0]), *shape.a[1:])
        operand_a = GmemOperand(layout_a, a, scale_a, global_scale_a)
        operand_b = GmemOperand(shape.b, b, scale_b, global_scale_b)
        params = GemmParams(
            (operand_b, operand_a) if self.spec.config.swap_ab else (operand_a, operand_b),
            shape.k,
            shape.raster_group,
            EpilogueArgs(bias, shape.bias_stride, shape.bias_group_stride),
            Output(out.iterator.toint(), shape.out_pitch, shape.b.rows),
            shape.groups,
            shape.rank,
            extras,
        )
        self.launch(params, shape, stream)

    def launch(self, params: GemmParams, shape: GemmShape, stream: CUstream) -> None:
        raise NotImplementedError

    def launch_clusters(self, kernel: KernelLauncher, shape: GemmShape, stream: CUstream) -> None:
        """A cluster holds the CTAs that share loads, times the splits of K."""
        kernel.launch(
            grid=(shape.ctas, shape.split_k, 1),
            cluster=(self.spec.cluster_size, shape.split_k, 1),
            block=(32 * self.warps, 1, 1),
            min_blocks_per_mp=self.spec.config.ctas_per_sm,
            preferred_smem_carveout=100,
            use_pdl=True,
            stream=stream,
        )


class HeadTensor(NamedTuple):
    """An attention kernel's tensor of `[B, S, H, D]`."""

    data: Int64
    batch_stride: Int64
    row_stride: Int64
    head_stride: Int64


class HeadStrides(NamedTuple):
    """A `HeadTensor` less its address, which is the only part that changes between calls."""

    batch: Int64
    row: Int64
    head: Int64

    def at(self, address: Int64) -> HeadTensor:
        return HeadTensor(address, *self)


def zeros(kind: type) -> object:
    """An example value of a DSL number, or of a named tuple of them, for the compiler."""
    fields = kind.__annotations__.values() if issubclass(kind, tuple) else None
    return kind(0) if fields is None else kind(*map(zeros, fields))


def fake_tensor(dtype: str, dims: int = 2) -> cute.Tensor:
    """Stands for the one argument that is a tensor, from which TVM-FFI learns the device."""
    shape, strides = (tuple(make() for _ in range(dims)) for make in (cute.sym_int, cute.sym_int64))
    return cute.runtime.make_fake_tensor(ptx.DTYPES[dtype], shape, strides)


def current_stream() -> CUstream:
    """Stands for torch's current stream, which TVM-FFI looks up on each call."""
    return cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
