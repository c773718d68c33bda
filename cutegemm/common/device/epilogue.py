"""The epilogue of every CuTe GEMM: scales, bias, activation or gate, residual, and quantising.

`epilogue` computes the values a subtile at a time, and hands each subtile to a store policy. No
warp waits for another. A gated tile has 8 rows of the gate's weight and then 8 of "up", in turn,
so every lane holds both factors of its results.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product
from math import pi

import cutlass
from cutlass import Float32, Int32, Int64, Numeric, const_expr, cute
from cutlass.memory import SmemAllocator

from cutegemm.common.device import ptx
from cutegemm.common.device.launch import GemmParams, GmemOperand, Output
from cutegemm.common.device.layout import FRAGMENT_ROWS, ROW_LANES, lane_coord, value_coord
from cutegemm.common.device.pipeline import Pipeline, PipelineState
from cutegemm.common.device.ptx import Int, div_mod
from cutegemm.common.device.quantize import amax_of, scale_down
from cutegemm.common.device.scheduler import TileScheduler, WorkTile
from cutegemm.common.device.store import (
    DirectStore,
    Subtile,
    fill_row,
    load_residual,
    values_per_8_columns,
)
from cutegemm.common.host.spec import GemmSpec, OperandSpec
from cutegemm.core.gemm import OAI_ALPHA, OAI_LIMIT, PYTHON_FLOAT
from cutegemm.formats.descriptors import FORMATS, mx_carry
from cutegemm.formats.numeric import itemsize

RESIDUAL_AHEAD = 16  # the values of a lane's residual that are loaded ahead, to hide the latency


def _sigmoid(x: Float32) -> Float32:
    return cute.arch.rcp_approx(1.0 + cute.math.exp(-x, fastmath=True))


def _silu(x: Float32) -> Float32:
    return x * _sigmoid(x)


def _gelu_tanh(x: Float32) -> Float32:
    """(1 + tanh(u)) / 2 is the sigmoid of 2u, which stays accurate where x is negative."""
    return x * _sigmoid((8 / pi) ** 0.5 * x * (1.0 + 0.044715 * x * x))


def _swiglu_oai(gate: Float32, up: Float32) -> Float32:
    gate, up = (ptx.min_nan(x, Float32(OAI_LIMIT)) for x in (gate, up))
    return gate * _sigmoid(OAI_ALPHA * gate) * (ptx.max_nan(up, Float32(-OAI_LIMIT)) + 1.0)


ACTIVATIONS: dict[str | None, Callable[..., Float32]] = {
    None: lambda x: x,
    "relu": lambda x: cutlass.select_(x < 0.0, Float32(0.0), x),  # keeps NaN, as torch does
    "relu2": lambda x: cutlass.select_(x < 0.0, Float32(0.0), x * x),
    "gelu": lambda x: 0.5 * x * (1.0 + cute.math.erf(x * 0.5**0.5)),
    "gelu_tanh": _gelu_tanh,
    "silu": _silu,
    "swiglu": lambda gate, up: _silu(gate) * up,
    "geglu": lambda gate, up: _gelu_tanh(gate) * up,
    "swiglu_oai": _swiglu_oai,
}


def _swiglu_gradient(gate: Float32, factor: Float32) -> Float32:
    sigmoid = _sigmoid(gate)
    return factor * sigmoid * (1.0 + gate * (1.0 - sigmoid))


def _geglu_gradient(gate: Float32, factor: Float32) -> Float32:
    cubic = 0.044715 * gate * gate
    sigmoid = _sigmoid((8 / pi) ** 0.5 * gate * (1.0 + cubic))
    slope = (8 / pi) ** 0.5 * (1.0 + 3.0 * cubic)
    return factor * sigmoid * (1.0 + gate * (1.0 - sigmoid) * slope)


# The derivative of a gate's activation, times a factor.
GATE_GRADIENTS = {"swiglu": _swiglu_gradient, "geglu": _geglu_gradient}


def epilogue(
    acc: cute.Tensor, params: "EpilogueParams", state: PipelineState, store: DirectStore,
    work: WorkTile, corner: tuple[Int, Int], fragment_pitch: int = FRAGMENT_ROWS,
) -> None:  # fmt: skip
    """Finishes and stores a warp's accumulators, which have the shape (value, fragment).

    They start at `corner` in the tile, and their fragments are `fragment_pitch` rows apart.
    """
    spec, fragments, width = params.spec, range(acc.shape[1]), store.subtile_n
    shifts = [int(x.gated) for x in spec.operands]  # a gate halves the coordinates along N
    row, column = ((work.origin[i] + corner[i]) >> shifts[i] for i in range(2))
    readers = [params.reader(state, corner[0] + fragment_pitch * i, corner[1]) for i in fragments]
    count = width // 8 * values_per_8_columns(spec)
    places = list(product(fragments, range(spec.out_columns // width)))
    offsets = [(fragment_pitch * fragment >> shifts[0], width * i) for fragment, i in places]
    rows = work.m_end, work.group, store.out.rows
    subtiles = [Subtile((row, column), x, *rows, i) for i, x in enumerate(offsets)]

    def scaled(fragment: int, i: int) -> Numeric:
        if spec.out_dtype == "int32":
            return acc[i, fragment]
        scale, bias = readers[fragment](i)
        value = Float32(acc[i, fragment]) * scale
        return value if bias is None else value + bias

    def activated(fragment: int, i: int) -> Numeric:
        if not spec.gated:
            return ACTIVATIONS[spec.activation](scaled(fragment, i))
        step = values_per_8_columns(spec)  # from a value of one half to that of the other
        pair = [scaled(fragment, i + i // step * step + half * step) for half in range(2)]
        gate, up = (cutlass.select_(store.out.up_is_first, *x) for x in (pair[::-1], pair))
        return ACTIVATIONS[spec.activation](gate, up)

    residuals: list[Callable[[], list[Float32]]] = []
    values: list[Numeric] = []
    for number, (fragment, i) in enumerate(places):
        new = [activated(fragment, i * count + j) for j in range(count)]
        if spec.residual:
            for subtile in subtiles[len(residuals) : number + 1 + RESIDUAL_AHEAD // count]:
                residuals.append(load_residual(spec, store.out, subtile, count))
            new = [x + y for x, y in zip(new, residuals[number](), strict=True)]
        values += new
        if width * (i + 1) % (spec.out_group or width) == 0:  # all under one scale are ready
            ready = subtiles[number + 1 - len(values) // count : number + 1]
            values = _quantized(spec, store.out, ready[0], values) if spec.out_format else values
            for j, subtile in enumerate(ready):
                store.write(subtile, values[j * count : (j + 1) * count])
            values = []


def _quantized(
    spec: GemmSpec, out: Output, subtile: Subtile, values: list[Float32]
) -> list[Float32]:
    """Stores the scales of whole groups, which start at `subtile`, and divides by them."""
    format, lane, values = FORMATS[str(spec.out_format)], lane_coord(), list(values)
    size, groups = format.scale_dtypes[0].itemsize, div_mod(out.columns, format.group)[0]
    for start, down in product(range(0, len(values), format.group // 2), (0, 8)):
        own = [start + i for i in range(format.group // 2) if value_coord(i)[0] == down]
        amax = amax_of([values[i] for i in own], 2 ** len(ROW_LANES))
        scale, quotients = scale_down(
            [values[i] for i in own], amax, format.routine, spec.out_dtype, mx_carry(format)
        )
        for i, quotient in zip(own, quotients, strict=True):
            values[i] = quotient
        row = subtile.warp_origin[0] + subtile.offset[0] + lane[0] + down
        group = div_mod(subtile.warp_origin[1] + subtile.offset[1] + 2 * start, format.group)[0]
        address = out.scale + size * (subtile.flat_row(spec, row) * groups + Int64(group))
        in_bounds = (lane[1] == 0) & (row < subtile.m_end) & (group < groups)
        ptx.store_global(address, [scale], in_bounds, size)
    return values


@cute.jit
def zero_spare_rows(spec: GemmSpec, scheduler: TileScheduler) -> None:
    """Zeroes the rows of a grouped GEMM that have no expert. Each CTA takes a row at a time."""
    params, first = scheduler.params, cute.arch.block_idx()[0]
    if const_expr(not spec.id_dtype):
        first += scheduler.groups_end()
    for row in cutlass.range(first, scheduler.m, cute.arch.grid_dim()[0], unroll=1):
        if params.expert_of(spec, row) < 0 if const_expr(spec.id_dtype) else True:
            zero_row(spec, params.out, Int64(row))


def zero_row(spec: GemmSpec, out: Output, row: Int64) -> None:
    size = itemsize(spec.out_dtype)
    step = 16 if spec.aligned_out else size
    fill_row(out.address + row * out.pitch * size, out.columns // (step // size), step, Int32(0))
    if spec.out_format:
        format = FORMATS[spec.out_format]
        scale, _ = scale_down([], Float32(0.0), format.routine, spec.out_dtype)
        size, groups = format.scale_dtypes[0].itemsize, out.columns // format.group
        fill_row(out.scale + row * Int64(groups * size), groups, size, scale)


@dataclass(frozen=True)
class EpilogueParams:
    """A tile's row scales and bias, which wait in shared memory as FP32."""

    spec: GemmSpec
    base: Int32  # the shared address of [stage][operand][scales, then biases]

    @staticmethod
    def allocate(smem: SmemAllocator, spec: GemmSpec) -> "EpilogueParams":
        return EpilogueParams(spec, ptx.allocate_bytes(smem, spec.epilogue_param_bytes))

    def load(self, state: PipelineState, work: WorkTile, params: GemmParams) -> None:
        """One warp calls this. All loads come before any store, so that their latencies overlap."""
        spec, loaded = self.spec, []
        params = params.of_group(spec, work.group)
        for mode, operand in enumerate(spec.operands):
            for first in range(0, spec.tile[mode], 32):
                index = cutlass.min(first + cute.arch.lane_idx(), spec.tile[mode] - 1)
                last = params.operands[mode].layout.rows - 1
                own, row = params.of_row(spec, mode, cutlass.min(work.origin[mode] + index, last))
                row = params.token_of(spec, row) if operand.gathered else row
                is_known = operand.input_dtype or (operand.uniform_scale and first)
                if operand.has_epilogue_scale and not is_known:
                    scale = _load_scale(operand, own.operands[mode], Int64(row))
                    loaded.append((self.address(state, mode, index), scale))
                if operand.bias:
                    offset = Int64(row) * own.epilogue.bias_stride
                    bias = ptx.load_global(own.epilogue.bias, ptx.DTYPES[operand.bias], offset)
                    loaded.append((self.address(state, mode, index, is_bias=True), bias))
        for address, value in loaded:
            ptx.smem_tensor(address, Float32)[0] = Float32(value)

    def reader(
        self, state: PipelineState, row: Int, column: Int
    ) -> Callable[[int], tuple[Float32, Float32 | None]]:
        """For the fragment at this place: a function from a value's index to its scale and bias."""
        lane = lane_coord()

        @cache
        def read(mode: int, offset: int | None, is_bias: bool) -> Float32:
            if mode == 1 and offset is not None:
                return read_pair(offset & -2, is_bias)[offset & 1]
            index = 0 if offset is None else row + lane[0] + offset
            return ptx.smem_tensor(self.address(state, mode, index, is_bias), Float32)[0]

        @cache
        def read_pair(offset: int, is_bias: bool) -> cute.TensorSSA:
            address = self.address(state, 1, column + lane[1] + offset, is_bias)
            return ptx.smem_tensor(address, Float32, 2).load()

        def scale_and_bias(i: int) -> tuple[Float32, Float32 | None]:
            scale, bias = Float32(1.0), None
            for mode, (operand, offset) in enumerate(
                zip(self.spec.operands, value_coord(i), strict=True)
            ):
                if operand.has_epilogue_scale:
                    scale *= read(mode, None if operand.uniform_scale else offset, False)
                if operand.bias:
                    bias = read(mode, offset, True)
            return scale, bias

        return scale_and_bias

    def address(self, state: PipelineState, mode: int, index: Int, is_bias: bool = False) -> Int32:
        spec = self.spec
        a, b = (spec.operands[i].epilogue_params(spec.tile[i]) for i in range(2))
        skipped = mode * a + is_bias * spec.operands[mode].has_epilogue_scale * spec.tile[mode]
        return self.base + 4 * (state.index * (a + b) + skipped + index)


@dataclass(frozen=True)
class PipelinedEpilogueParams(EpilogueParams):
    """In a persistent kernel, a producer warp loads them ahead for each tile."""

    pipeline: Pipeline

    def consumer_wait(self, state: PipelineState) -> None:
        if self.spec.epilogue_param_bytes:
            self.pipeline.consumer_wait(state)

    def consumer_release(self, state: PipelineState) -> None:
        if self.spec.epilogue_param_bytes:
            self.pipeline.consumer_release(state)


def _load_scale(operand: OperandSpec, gmem: GmemOperand, row: Int64) -> Float32:
    scale = Float32(1.0)
    if operand.row_scale == PYTHON_FLOAT:
        scale = gmem.scale
    elif operand.row_scale:
        offset = row * gmem.layout.scale_row_stride
        scale = Float32(ptx.load_global(gmem.scale, ptx.DTYPES[operand.row_scale], offset))
    if operand.global_scale:
        index = row * gmem.layout.global_row_stride if operand.global_rows else 0
        scale *= ptx.load_global(gmem.global_scale, Float32, index)
    return scale
