"""A product's prepared call. When it is warm, it is one allocation and one launch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import TypeAlias, cast

import torch
from torch import Tensor

from cutegemm.common.host.launch import FfiLaunch
from cutegemm.core.gemm import GemmArgs, GemmProblem, allows_tf32
from cutegemm.core.kernel import Launch
from cutegemm.core.records import named_tensors, tensor_getter
from cutegemm.core.torch_private import allocator, reinterpret
from cutegemm.core.views import dense_copy, operand_allocator, span
from cutegemm.dispatch.choice import KernelOption
from cutegemm.dispatch.launch import launch_for, note_copies, rows_served
from cutegemm.dispatch.launch_cache import Resizable
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.operand import Operand
from cutegemm.ops.declaration import argument_name
from cutegemm.ops.gemm.arguments import Checked, Product, check
from cutegemm.ops.gemm.batches import matrices
from cutegemm.ops.gemm.operands import ScaleLayout, layout_pair, read_operand
from cutegemm.stages import Residual

Result: TypeAlias = Tensor | Operand
Call: TypeAlias = Callable[[Product], Result]


def prepare_product(product: Product) -> Call:
    checked = check(product)
    launch = gemm_launch(checked, product.kernel, product.scale_layout)
    call = _for_shape(checked, launch, checked.shape[:-1])
    if product.out is not None:
        return into_out(checked, call, product)
    # A scale's shape would depend on M, and a stack of `b` adds to the result's dimensions.
    is_one_matrix = product.a.is_float and product.a.data.is_contiguous()
    if not is_one_matrix or product.b.data.dim() > 2 or checked.problem.residual:
        return call
    return resizable(call, launch, checked, lambda rows: _for_shape(checked, launch, rows))


def resizable(
    call: Callable, launch: Launch[GemmArgs], checked: Checked, for_shape: Callable
) -> Callable:
    """Lets the launch cache serve each nearby M with `for_shape(leading dimensions)`."""
    rows = rows_served(launch, checked.problem, checked.device)
    if len(rows) < 2:
        return call
    found = Resizable(call)
    found.rows, found.resize = rows, lambda a: for_shape(a.shape[:-1])
    return found


def gemm_launch(
    checked: Checked, kernel: KernelOption, scale_layout: ScaleLayout = None
) -> Launch[GemmArgs]:
    """The launch of a checked product, with its copies. It takes the operands as they came."""
    note_copies(*checked.copies)
    problem, copies_operands = checked.problem, bool(checked.input_copies)
    launch = _following_tf32(problem, checked.device, kernel)
    if not (copies_operands or checked.copies_residual):
        return launch
    layout_a, layout_b = layout_pair(scale_layout)

    def on_copies(args: GemmArgs) -> None:
        a, b = args.a, args.b
        if copies_operands and problem.unquantized_a:
            a = a._replace(data=dense_copy(a.data))
        elif copies_operands:
            read = read_operand(a, layout_a, "a"), read_operand(b, layout_b, "b")
            a, b, _, _ = matrices(*read, problem.batch_invariant)
        after = tuple(
            Residual(dense_copy(x.residual))
            if checked.copies_residual and isinstance(x, Residual)
            else x
            for x in args.after
        )
        launch(args._replace(a=a, b=b, after=after))

    return on_copies


def _following_tf32(
    problem: GemmProblem, device: torch.device, kernel: KernelOption
) -> Launch[GemmArgs]:
    """torch's setting for TF32 may change between calls."""
    launches = {problem.tf32: launch_for(problem, device, kernel)}
    if problem.a.dtype != "float32":
        return launches[problem.tf32]

    def launch(args: GemmArgs) -> None:
        if (tf32 := allows_tf32()) not in launches:
            launches[tf32] = launch_for(replace(problem, tf32=tf32), device, kernel)
        launches[tf32](args)

    return launch


def quantized_allocator(
    shape: Sequence[int], format: str, device: torch.device
) -> Callable[[], Operand]:
    like = Operand.empty_like(torch.empty(tuple(shape), device="meta"), FORMATS[format])
    return operand_allocator(like, device)


def _for_shape(checked: Checked, launch: Launch[GemmArgs], leading: Sequence[int]) -> Call:
    """The problem holds the layouts, so the kernel is given the operands just as they came."""
    n, strides, is_matrix = checked.shape[-1], checked.problem.out_strides, len(leading) == 1
    matrix = prod(leading), n

    if format := checked.problem.out_format:
        allocate_operand = quantized_allocator((*leading, n), format, checked.device)

        def call_quantized(product: Product) -> Operand:
            result = allocate_operand()
            out, scale = reinterpret(result.data, matrix, strides), cast(Tensor, result.scale)
            launch(GemmArgs(out, product.a, product.b, product.after, scale))
            return result

        return call_quantized

    allocate = allocator((*leading, n), checked.dtype, checked.device)
    run = launch.launch if isinstance(launch, FfiLaunch) else lambda *x: launch(GemmArgs(*x))

    def call(product: Product) -> Tensor:
        if (out := product.out) is None:
            out = allocate()
        target = out if is_matrix else reinterpret(out, matrix, strides)
        run(target, product.a, product.b, product.after)
        return out

    return call


def into_out(checked: Checked, call: Callable, like: Product) -> Callable:
    """It serves any record with the fields of a `Product`."""
    writes = checked.device.type != "meta" and 0 not in checked.shape
    inputs = dict(named_tensors(like._replace(out=None)))
    spans = [
        (path, tensor_getter(path), span(x)) for path, x in inputs.items() if writes and x.numel()
    ]
    out_span, stages_out = span(like.out), checked.stages_out
    quantizes = checked.problem.unquantized_a is not None

    def call_into(product: Product) -> Tensor:
        out = cast(Tensor, product.out)
        start = out.data_ptr()
        for path, get, size in spans:
            x = get(product)
            if not -size < x.data_ptr() - start < out_span or _side_by_side(out, x):
                continue
            if path == "a.data" and quantizes:  # as if quantising were a call of its own
                copy = x.as_strided([size // x.itemsize], [1]).clone()
                product = product._replace(
                    a=product.a._replace(data=copy.as_strided(x.shape, x.stride()))
                )
            elif not path.endswith(".residual"):
                raise ValueError(
                    f"out overlaps {argument_name(path)}. Pass another buffer, or leave out= out."
                )
            elif (x.data_ptr(), x.dtype, x.stride()) != (start, out.dtype, out.stride()):
                raise ValueError(
                    "out overlaps residual, but is not the same view of it. Pass one tensor "
                    "as both, or use another buffer."
                )
        if stages_out:
            return out.copy_(cast(Tensor, call(product._replace(out=None))))
        torch.autograd.graph.increment_version(cast(Tensor, call(product)))
        return out

    return call_into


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
