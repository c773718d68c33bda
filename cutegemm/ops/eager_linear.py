"""`linear` in eager mode. On NVIDIA GPUs, one TVM-FFI call starts its quantiser and its GEMM."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from cutegemm.common.host.launch import FfiGemm, FlatLaunch
from cutegemm.common.host.memory_bound import FfiQuantize
from cutegemm.core.gemm import MAX_INPUT_ROWS, GemmArgs, GemmProblem
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Launch
from cutegemm.core.memory_bound import QuantizeArgs
from cutegemm.dispatch.choice import KernelOption, choose
from cutegemm.dispatch.launch import gpu_for, rows_served
from cutegemm.formats.quantized import Inputs, Matrix, Quantized
from cutegemm.formats.scaled import RawScale, Scaled
from cutegemm.ops.arguments import Checked, float_operand
from cutegemm.ops.batches import Vectors, as_matrix
from cutegemm.ops.checks import one_device
from cutegemm.ops.eager_mm import (
    Product,
    ProductOptions,
    flat_launch,
    gemm_launch,
    product_call,
    span,
)
from cutegemm.ops.input_formats import activation_format, input_format
from cutegemm.ops.library import OperandKind, from_bits, restore_operand
from cutegemm.ops.quantize import check_input, prepare_quantizer


def prepare_linear(
    x: Tensor, data: Tensor, amax: Tensor | None, scale: RawScale, _: None,
    aux: Tensor | None, bias: Tensor | None, residual: Tensor | None, out: Tensor | None,
    kind: OperandKind, declared: str | None, activations: str | None, named_options: tuple,
) -> Product:  # fmt: skip
    """The values are those of `mm`, with a calibrated `amax` in place of the scale of `a`.

    `declared` is the format that a checkpoint names for the activations, and `named_options` has
    pairs of a name and a value from `ProductOptions`.
    """
    weight, _scale = restore_operand(kind, data, scale, aux)
    check_layer(x, weight)
    if x.dim() == 1:
        row = Vectors(a=True)
        on_row = prepare_linear(
            x[None], data, amax, scale, None, aux, bias, row.expand(residual),
            row.expand(out), kind, declared, activations, named_options,
        )  # fmt: skip
        return lambda x, *rest: row.squeeze(
            on_row(x[None], *rest[:-2], *map(row.expand, rest[-2:]))
        )
    if isinstance(weight, Quantized) and declared:
        weight.inputs = Inputs(declared)
    used_amax = amax if declared == activation_format(weight, activations) else None
    one_device(x=x, weight=data, input_amax=amax)
    options = ProductOptions(**dict(named_options))
    found = linear_launch(x, weight, used_amax, bias, residual, out, activations, options)
    # Where `x` is quantised, `out` may overlap it, as if that were a step of its own.
    checks_x = out is None or not found.quantizes
    inputs = x if checks_x else None, data, None, scale, None, aux, bias, residual
    call = product_call(found.checked, found.launch, inputs, out, found.rows)
    if amax is None or (used_amax is not None and found.quantizes):
        return call
    return lambda x, data, amax, *rest: call(x, data, None, *rest)


class LinearLaunch(NamedTuple):
    checked: Checked
    gemm: Launch[GemmArgs]
    launch: FlatLaunch  # of that GEMM and of any quantiser
    rows: range  # each M that it serves
    quantizes: bool


def linear_launch(
    x: Tensor, weight: Matrix, amax: Tensor | None, bias: Tensor | None, residual: Tensor | None,
    out: Tensor | None, activations: str | None, options: ProductOptions, gate: str | None = None,
) -> LinearLaunch:  # fmt: skip
    """With `gate`, the weight is the first half of a gated one, whose launch takes `UpOffsets`."""
    name, gpu = activation_format(weight, activations), gpu_for(x.device)
    if name and out is None and not options.out_format:
        options = options._replace(out_dtype=options.out_dtype or x.dtype)

    def check(a: Matrix) -> Checked:
        checked = options.check(a, weight.T, None, None, bias, residual, out)
        whole = replace(checked.problem, n=2 * checked.problem.n, activation=gate) if gate else None
        return checked._replace(problem=whole or checked.problem)

    format, swizzled = input_format(weight, name, gpu)
    if format is None:
        return _with_no_quantizer(check(x), options.kernel, quantizes=False)
    check_input(x, format)
    checked = check(Quantized.wrap(a := Scaled.empty_like(x, format, swizzled)))
    like = QuantizeArgs(a if checked.input_copies else checked.a, x, _checked_amax(amax))
    if problem := _quantizing_problem(checked, like, gpu, options.kernel):
        found = _with_no_quantizer(checked._replace(problem=problem), options.kernel, True)
        if out is None:
            return found
        return found._replace(launch=_on_copy_if_overlapped(found.launch, x, out))
    allocate, quantize = prepare_quantizer(like)
    gemm = gemm_launch(checked, options.kernel)
    if isinstance(quantize, FfiQuantize) and isinstance(gemm, FfiGemm):
        launch = gemm.after(quantize.library, quantize.pitch, checked.a)
        rows = rows_served(gemm, checked.problem, x.device)
    else:
        launch, rows = _in_turn(allocate, quantize, flat_launch(gemm, checked)), range(0)
    return LinearLaunch(checked, gemm, launch, rows, quantizes=True)


def _with_no_quantizer(checked: Checked, kernel: KernelOption, quantizes: bool) -> LinearLaunch:
    gemm = gemm_launch(checked, kernel)
    rows = rows_served(gemm, checked.problem, checked.device)
    return LinearLaunch(checked, gemm, flat_launch(gemm, checked), rows, quantizes)


def _quantizing_problem(
    checked: Checked, like: QuantizeArgs, gpu: Gpu, kernel: KernelOption
) -> GemmProblem | None:
    """The product with its quantiser inside, if its kernel can do that."""
    problem, format = checked.problem, like.result.format
    if not 0 < problem.m <= MAX_INPUT_ROWS or 0 in (problem.n, problem.k) or format.rows > 1:
        return None
    x = as_matrix(like.x, problem.m, align=False)
    if x is None or x.stride(1) != 1 or not like.problem().aligned:
        return None
    if not format.rows and like.amax is None:  # the scale needs a pass over all the rows
        return None
    problem = replace(problem, unquantized_a=float_operand(x))
    return problem if choose(problem, gpu, kernel).fused.unquantized_a else None


def _on_copy_if_overlapped(launch: FlatLaunch, x: Tensor, out: Tensor) -> FlatLaunch:
    """A GEMM that quantises `x` itself still reads it while it writes `out`."""
    x_span, out_span = span(x), span(out)

    def guarded(out: Tensor, x: Tensor, *rest: object) -> None:
        if -x_span < x.data_ptr() - out.data_ptr() < out_span:
            x = x.as_strided([x_span // x.itemsize], [1]).clone()
        launch(out, x, *rest)

    return guarded


def _in_turn(
    allocate: Callable[[Tensor], Scaled], quantize: Launch[QuantizeArgs], gemm: FlatLaunch
) -> FlatLaunch:
    def launch(
        out: Tensor, x: Tensor, b: Tensor, amax: Tensor | None, scale_b: RawScale, _: None,
        *rest: object,
    ) -> None:  # fmt: skip
        quantize(QuantizeArgs(a := allocate(x), x, amax))
        gemm(out, a.data, b, a.scale, scale_b, a.aux, *rest)

    return launch


def _checked_amax(amax: Tensor | None) -> Tensor | None:
    amax = from_bits(amax, torch.float32)
    if amax is not None and (amax.dtype != torch.float32 or amax.numel() != 1):
        raise ValueError(f"input_amax must be one FP32 value, not {amax.dtype} {list(amax.shape)}.")
    return amax


def check_layer(x: Matrix, weight: Matrix) -> None:
    for name, operand in (("x", x), ("weight", weight)):
        if not isinstance(operand, Tensor | Quantized):
            raise TypeError(f"{name} must be a tensor or Quantized, not {type(operand).__name__}.")
    if len(weight.shape) != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"x has shape {list(x.shape)} and weight {list(weight.shape)}, but they must be "
            "[..., K] and [N, K]. For a weight of [K, N], use mm."
        )
