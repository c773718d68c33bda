"""`mm` in eager mode. A warm call is one look-up, one allocation and one launch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple, TypeAlias, cast

import torch
from torch import Tensor

from cutegemm.common.host.launch import FfiGemm, FlatLaunch
from cutegemm.core.gemm import EpilogueInputs, GemmArgs, allows_tf32
from cutegemm.core.kernel import Launch
from cutegemm.core.torch_private import allocator, reinterpret, untraced
from cutegemm.dispatch.choice import KernelOption
from cutegemm.dispatch.launch import launch_for, rows_served
from cutegemm.dispatch.launch_cache import Resizable, run_cached
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.formats.scaled import RawScale, Scaled
from cutegemm.ops.arguments import Checked, check, dense_copy
from cutegemm.ops.batches import Vectors, matrices
from cutegemm.ops.library import OperandKind, restore_operand, split_operand
from cutegemm.ops.operands import ScaleLayout, layout_pair, read_operand

INPUT_NAMES = (
    "a", "b", "scale_a", "scale_b", "a's global scale", "b's global scale or zero point", "bias",
    "residual",
)  # fmt: skip

# It takes the inputs in the order of INPUT_NAMES, and then `out`.
Product: TypeAlias = Callable[..., Tensor]


class ProductOptions(NamedTuple):
    """The arguments of `mm` that are not tensors."""

    scale_layout: ScaleLayout = None
    activation: str | None = None
    out_dtype: torch.dtype | None = None
    out_format: str | None = None
    accumulate: str = "fp32"
    batch_invariant: bool = False
    kernel: KernelOption = None

    def check(
        self, a: Matrix, b: Matrix, scale_a: RawScale, scale_b: RawScale, bias: Tensor | None,
        residual: Tensor | None, out: Tensor | None,
    ) -> Checked:  # fmt: skip
        return check(
            a, b, scale_a, scale_b, scale_layout=self.scale_layout, bias=bias,
            activation=self.activation, residual=residual, out=out, out_dtype=self.out_dtype,
            out_format=self.out_format, accumulate=self.accumulate,
            batch_invariant=self.batch_invariant,
        )  # fmt: skip


@untraced
def multiply(
    a: Matrix, b: Matrix, bias: Tensor | None = None, residual: Tensor | None = None,
    **options: object,
) -> Tensor:  # fmt: skip
    """`mm` as a step of another op. `options` are fields of `ProductOptions`."""
    kind_a, data_a, scale_a, aux_a = split_operand(a)
    kind_b, data_b, scale_b, aux_b = split_operand(b)
    values = data_a, data_b, scale_a, scale_b, aux_a, aux_b, bias, residual, None
    fields = cast(Callable[..., tuple], ProductOptions)(**options) if options else ()
    return run_cached(prepare_mm, values, kind_a, kind_b, fields)


def prepare_mm(
    data_a: Tensor, data_b: Tensor, scale_a: RawScale, scale_b: RawScale, aux_a: Tensor | None,
    aux_b: Tensor | None, bias: Tensor | None, residual: Tensor | None, out: Tensor | None,
    kind_a: OperandKind, kind_b: OperandKind, fields: tuple,
) -> Product:  # fmt: skip
    """`fields` are those of `ProductOptions`."""
    options = ProductOptions(*fields)
    a, raw_a = restore_operand(kind_a, data_a, scale_a, aux_a)
    b, raw_b = restore_operand(kind_b, data_b, scale_b, aux_b)
    if any(Vectors.of(a, b, raw_a, raw_b)):
        return cast(Product, None)  # `mm` makes a matrix of it first
    checked = options.check(a, b, raw_a, raw_b, bias, residual, out)

    def read(x: Scaled, index: int) -> Scaled:
        operand = restore_operand((kind_a, kind_b)[index], x.data, x.scale, x.aux)
        return read_operand(*operand, layout_pair(options.scale_layout)[index], "ab"[index])

    inputs = data_a, data_b, scale_a, scale_b, aux_a, aux_b, bias, residual
    launch = gemm_launch(checked, options.kernel, read)
    # A scale's shape would depend on M, and a stack of `b` adds to the result's dimensions.
    is_plain = isinstance(a, Tensor) and raw_a is None and len(b.shape) == 2
    rows = rows_served(launch, checked.problem, checked.device) if is_plain else range(0)
    return product_call(checked, flat_launch(launch, checked), inputs, out, rows)


def gemm_launch(
    checked: Checked, kernel: KernelOption, read: Callable[[Scaled, int], Scaled] = lambda x, _: x
) -> Launch[GemmArgs]:
    """The kernel's launch, after any copies. `read` gives `a` or `b` its checked shapes."""
    problem, device = checked.problem, checked.device
    copies_operands, copies_residual = bool(checked.input_copies), checked.copies_residual
    launch = launch_for(problem, device, kernel)
    if problem.a.dtype == "float32":  # torch's setting for TF32 may change between calls
        launches = {problem.tf32: launch}

        def launch(args: GemmArgs) -> None:
            if (tf32 := allows_tf32()) not in launches:
                launches[tf32] = launch_for(replace(problem, tf32=tf32), device, kernel)
            launches[tf32](args)

    if not (copies_operands or copies_residual):
        return launch

    def on_copies(args: GemmArgs) -> None:
        _, a, b, epilogue, *_ = args
        if copies_operands:
            a, b, *_ = matrices(read(a, 0), read(b, 1), problem.batch_invariant)
        if copies_residual:
            epilogue = epilogue._replace(residual=dense_copy(epilogue.residual))
        launch(GemmArgs(args.out, a, b, epilogue))

    return on_copies


def flat_launch(launch: Launch[GemmArgs], checked: Checked) -> FlatLaunch:
    """The problem holds the layouts, so the kernel is given the tensors just as they came."""
    if isinstance(launch, FfiGemm):
        return launch.flat
    format_a, format_b = checked.a.format, checked.b.format
    return lambda out, a, b, scale_a, scale_b, aux_a, aux_b, bias, more=(): launch(GemmArgs(
        out, Scaled(format_a, a, scale_a, aux_a), Scaled.of(format_b, b, scale_b, aux_b),
        EpilogueInputs(bias, *more),
    ))  # fmt: skip


def result_allocator(
    shape: Sequence[int], dtype: torch.dtype, out_format: str | None, device: torch.device
) -> Callable[[], tuple[Tensor, Tensor | None]]:
    """What allocates a result's data, and its scale if it is quantised."""
    data = allocator(shape, dtype, device)
    if out_format is None:
        return lambda: (data(), None)
    format = FORMATS[out_format]
    scale = allocator(format.scale_shape(shape), format.scale_dtypes[0], device)
    return lambda: (data(), scale())


def as_result(data: Tensor, scale: Tensor | None, out_format: str) -> Tensor:
    """The calls are annotated with their usual result, so this `Quantized` passes for a tensor."""
    return cast(Tensor, Quantized.wrap(Scaled(FORMATS[out_format], data, scale)))


def product_call(
    checked: Checked, launch: FlatLaunch, inputs: tuple[RawScale, ...], out: Tensor | None,
    rows: range,
) -> Product:  # fmt: skip
    """`rows` has each M that `launch` serves as it is."""
    problem, dtype, device = checked.problem, checked.dtype, checked.device
    n, strides = checked.shape[-1], problem.out_strides

    def for_shape(leading: Sequence[int]) -> Product:
        allocate, matrix = allocator((*leading, n), dtype, device), (prod(leading), n)
        is_matrix = len(leading) == 1

        def call(
            a: Tensor, b: Tensor, scale_a: RawScale, scale_b: RawScale, aux_a: Tensor | None,
            aux_b: Tensor | None, bias: Tensor | None, residual: Tensor | None,
            out: Tensor | None,
        ) -> Tensor:  # fmt: skip
            if out is None:
                out = allocate()
            target = out if is_matrix else reinterpret(out, matrix, strides)
            more = () if residual is None else (residual,)
            launch(target, a, b, scale_a, scale_b, aux_a, aux_b, bias, more)
            return out

        if (out_format := problem.out_format) is None:
            return call
        allocate_parts = result_allocator((*leading, n), dtype, out_format, device)

        def call_quantized(*values: object) -> Tensor:
            data, scale = allocate_parts()
            launch(reinterpret(data, matrix, strides), *values[:7], (values[7], scale))
            return as_result(data, scale, out_format)

        return call_quantized

    call, a = for_shape(checked.shape[:-1]), inputs[0]
    if out is problem.residual is None and len(rows) > 1 and cast(Tensor, a).is_contiguous():
        call = Resizable(call)
        call.rows, call.resize = rows, lambda a: for_shape(a.shape[:-1])
    if out is None:
        return call
    writes = checked.device.type != "meta" and 0 not in checked.shape
    spans, out_span, stages_out = [span(x) * writes for x in inputs], span(out), checked.stages_out

    def call_into(*values: Tensor) -> Tensor:
        *inputs, out = values
        start = out.data_ptr()
        for name, x, size in zip(INPUT_NAMES, inputs, spans, strict=True):
            if size and -size < x.data_ptr() - start < out_span and not _side_by_side(out, x):
                if name != "residual":
                    raise ValueError(
                        f"out overlaps {name}. Pass another buffer, or leave out= out."
                    )
                if (x.data_ptr(), x.dtype, x.stride()) != (start, out.dtype, out.stride()):
                    raise ValueError(
                        "out overlaps residual, but is not the same view of it. Pass one tensor "
                        "as both, or use another buffer."
                    )
        if stages_out:
            return out.copy_(cast(Product, call)(*inputs, None))
        torch.autograd.graph.increment_version(call(*values))
        return out

    return call_into


def span(x: object) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if not isinstance(x, Tensor) or x.numel() == 0:
        return 0
    return x.itemsize * (1 + sum(s * (n - 1) for s, n in zip(x.stride(), x.shape, strict=True)))


def _side_by_side(x: Tensor, y: Tensor) -> bool:
    """Whether the two are different columns of one wider buffer."""
    pitch = max(x.stride()) * x.itemsize if x.dim() < 3 else x.stride(-2) * x.itemsize
    if pitch == 0:
        return False
    gap = (y.data_ptr() - x.data_ptr()) % pitch
    return _width(x, pitch) <= gap <= pitch - _width(y, pitch)


def _width(x: Tensor, pitch: int) -> int:
    """The span, counted modulo `pitch`."""
    steps = zip(x.stride(), x.shape, strict=True)
    return x.itemsize + sum(stride * x.itemsize % pitch * (size - 1) for stride, size in steps)
