"""Where every CuTe GEMM starts: flat arguments become named parameters, and the grid is launched.

TVM-FFI passes flat arguments fastest, so `GemmKernel.__call__` is the one place that has them.
`common/host/launch.py` is its caller. Strides count elements, and an absent tensor has address 0.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, Numeric, cute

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
    matrices: Int32  # group `i` takes matrix `i // repeats % matrices`
    repeats: Int32
    global_row_stride: Int64  # these two apply where each row has a global scale
    global_group_stride: Int64


class StreamK(NamedTuple):
    """See the class of this name in `common/host/grid.py`."""

    whole_waves: Int32
    splits: Int32
    k_tiles: Int32


class GemmShape(NamedTuple):
    """What stays the same between calls of one problem."""

    a: OperandLayout
    b: OperandLayout
    k: Int32
    out_pitch: Int64
    residual_pitch: Int64
    bias_stride: Int64
    bias_group_stride: Int64
    groups: Int32  # or the products of a batch
    rank: Int32  # of the low-rank term
    top_k: Int32
    ctas: Int32
    split_k: Int32
    tile_n: Int32
    raster_group: Int32
    stream_k: StreamK


class Extras(NamedTuple):
    """The addresses that only some kernels use."""

    residual: Int64
    out_scale: Int64
    offsets: Int64  # the row that each group ends before, or else each row's expert
    tokens: Int64
    pair_weights: Int64
    low_rank_a: Int64  # `s`
    low_rank_b: Int64  # `up`
    mask: Int64
    workspace: Int64
    # In bytes, from one half of a gated weight to the other.
    half_data: Int64
    half_scale: Int64
    half_global_scale: Int64
    half_zero_point: Int64
    half_bias: Int64


HALF_OFFSETS = 5  # the last fields of `Extras`


class GmemOperand(NamedTuple):
    layout: OperandLayout
    data: Int64
    scale: Int64 | Float32  # an address, or the value of a Python float
    global_scale: Int64
    zero_point: Int64
    amax: Int64  # the calibrated range of an operand that the kernel quantises

    def matrix_of(self, group: Int32) -> Int32:
        return ptx.div_mod(ptx.div_mod(group, self.layout.repeats)[0], self.layout.matrices)[1]


class EpilogueArgs(NamedTuple):
    bias: Int64
    bias_stride: Int64
    bias_group_stride: Int64


class Output(NamedTuple):
    address: Int64
    pitch: Int64
    rows: Int32  # of one product
    columns: Int32
    scale: Int64  # of a quantised result, which is contiguous
    residual: Int64
    residual_pitch: Int64
    up_is_first: Boolean  # of the two halves of a gated weight


class GemmParams(NamedTuple):
    """The parameters of a GEMM kernel. The compiler drops the fields that a kernel does not use."""

    operands: tuple[GmemOperand, GmemOperand]  # `mma_a` and `mma_b`
    k: Int32
    raster_group: Int32
    epilogue: EpilogueArgs
    out: Output
    groups: Int32
    rank: Int32
    top_k: Int32
    extras: Extras
    stream_k: StreamK
    tile_n: Int32

    def tile_rows(self, spec: GemmSpec, mode: int) -> ptx.Int:
        """How many rows of an operand one tile takes."""
        return self.tile_n if mode and spec.config.widths else spec.tile[mode]

    def of_group(self, spec: GemmSpec, group: Int32) -> "GemmParams":
        """The same parameters, with the matrices, scales and bias of one group or batch."""
        params = self
        for mode in range(2) if spec.batched else [1 - spec.m_mode] * spec.grouped:
            operand, layout = spec.operands[mode], self.operands[mode].layout
            index = Int64(self.operands[mode].matrix_of(group) if spec.batched else group)
            dtype = operand.block_scale.dtype if operand.block_scale else operand.row_scale
            scale_size = 0 if dtype in (None, PYTHON_FLOAT) else itemsize(str(dtype))
            bias_size = itemsize(operand.bias) if operand.bias and spec.grouped else 0
            params = params._moved(
                spec, mode, index * layout.group_stride * itemsize(operand.dtype),
                index * layout.scale_group_stride * scale_size,
                index * layout.global_group_stride * 4 if operand.global_rows else 0,
                index * layout.scale_group_stride * int(operand.zero_point),
                index * self.epilogue.bias_group_stride * bias_size,
            )  # fmt: skip
        return params

    def of_half(self, spec: GemmSpec, half: ptx.Int) -> "GemmParams":
        """The same parameters, with the first or the second half of a gated weight."""
        return self._moved(
            spec, 1 - spec.m_mode, *(x * Int64(half) for x in self.extras[-HALF_OFFSETS:])
        )

    def of_row(self, spec: GemmSpec, mode: int, row: Int32) -> tuple["GemmParams", Int32]:
        """Where a row of a tile's operand is. A gated weight's rows come from each half in turn."""
        if not spec.operands[mode].gated:
            return self, row
        return self.of_half(spec, (row >> 3) & 1), (row >> 4) * 8 + (row & 7)

    def token_of(self, spec: GemmSpec, row: Int32) -> Int32:
        """The row of `a` that a row of the product gathers."""
        if spec.id_dtype:
            return ptx.div_mod(row, self.top_k)[0]
        return ptx.load_global(self.extras.tokens, Int32, row)

    def expert_of(self, spec: GemmSpec, row: Int32) -> Int32:
        """The expert of a row that was not sorted, or -1 if it has none."""
        found = ptx.load_global(self.extras.offsets, ptx.DTYPES[str(spec.id_dtype)], row)
        return cutlass.select_((found >= 0) & (found < self.groups), Int32(found), Int32(-1))

    def with_lower_half_first(self, spec: GemmSpec) -> "GemmParams":
        """A tensor map has no negative strides, and "up" may be a tensor at a lower address."""
        if not spec.gated:
            return self
        is_lower = self.extras.half_data < 0
        offsets = (cutlass.select_(is_lower, -x, x) for x in self.extras[-HALF_OFFSETS:])
        return self.of_half(spec, Int32(is_lower))._replace(
            extras=Extras(*self.extras[:-HALF_OFFSETS], *offsets),
            out=self.out._replace(up_is_first=is_lower),
        )

    def _moved(
        self,
        spec: GemmSpec,
        mode: int,
        data: Int64,
        scale: Int64,
        global_scale: Int64 | int,
        zero_point: Int64,
        bias: Int64,
    ) -> "GemmParams":
        """One operand's addresses, moved on by these many bytes."""
        operand, old, epilogue = spec.operands[mode], self.operands[mode], self.epilogue
        new = GmemOperand(
            old.layout, old.data + data,
            old.scale if operand.row_scale == PYTHON_FLOAT else old.scale + scale,
            old.global_scale + global_scale, old.zero_point + zero_point, old.amax,
        )  # fmt: skip
        return self._replace(
            operands=(self.operands[0], new) if mode else (new, self.operands[1]),
            epilogue=epilogue._replace(bias=epilogue.bias + bias) if operand.bias else epilogue,
        )


class GemmKernel:
    """The base class of a GEMM's DSL code. A back end adds `launch` and the kernel itself."""

    def __init__(self, spec: GemmSpec, warps: int) -> None:
        self.spec, self.warps = spec, warps

    def compile_arguments(self) -> tuple[object, ...]:
        """The function to compile, then values of the types that it will be called with."""
        a, b = self.spec.operands[:: -1 if self.spec.config.swap_ab else 1]
        scales = [Float32(0) if x.row_scale == PYTHON_FLOAT else Int64(0) for x in (a, b)]
        out, address = fake_tensor(self.spec.out_dtype), Int64(0)
        flat = out, address, address, *scales, *[address] * 5
        return self, *flat, zeros(GemmShape), zeros(Extras), current_stream()

    @cute.jit
    def __call__(
        self, out: cute.Tensor, a: Int64, b: Int64, scale_a: Numeric, scale_b: Numeric,
        global_a: Int64, global_b: Int64, zero_point: Int64, amax: Int64, bias: Int64,
        shape: GemmShape, extras: Extras, stream: CUstream,
    ) -> None:  # fmt: skip
        # M comes from `out`, so that one `shape` serves a range of M.
        m = shape.a.rows if cutlass.const_expr(self.spec.batched) else Int32(out.shape[0])
        layout_a = OperandLayout(m, *shape.a[1:])
        operand_a = GmemOperand(layout_a, a, scale_a, global_a, Int64(0), amax)
        operand_b = GmemOperand(shape.b, b, scale_b, global_b, zero_point, Int64(0))
        output = Output(
            out.iterator.toint(), shape.out_pitch, m, shape.b.rows >> int(self.spec.gated),
            extras.out_scale, extras.residual, shape.residual_pitch, Boolean(False),
        )  # fmt: skip
        params = GemmParams(
            (operand_b, operand_a) if self.spec.config.swap_ab else (operand_a, operand_b),
            shape.k,
            shape.raster_group,
            EpilogueArgs(bias, shape.bias_stride, shape.bias_group_stride),
            output,
            shape.groups,
            shape.rank,
            shape.top_k,
            extras,
            shape.stream_k,
            shape.tile_n,
        )
        self.launch(params.with_lower_half_first(self.spec), shape, stream)

    def launch(self, params: GemmParams, shape: GemmShape, stream: CUstream) -> None:
        raise NotImplementedError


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
