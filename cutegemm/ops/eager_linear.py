"""`linear` in eager mode. On NVIDIA GPUs, one TVM-FFI call starts its quantiser and its GEMM."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from cutegemm.common.host.launch import FfiGemm, FlatLaunch
from cutegemm.common.host.memory_bound import FfiQuantize
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Launch, T
from cutegemm.core.memory_bound import QuantizeArgs
from cutegemm.dispatch.launch import gpu_for, rows_served
from cutegemm.formats.descriptors import FORMATS, Format, find_format
from cutegemm.formats.quantized import WEIGHT_ONLY, Inputs, Matrix, Quantized
from cutegemm.formats.scaled import RawScale, Scaled
from cutegemm.ops.checks import one_device
from cutegemm.ops.eager_mm import Product, ProductOptions, flat_launch, gemm_launch, product_call
from cutegemm.ops.library import OperandKind, from_bits, restore_operand
from cutegemm.ops.quantize import check_input, prepare_quantizer


def prepare_linear(
    x: Tensor, data: Tensor, amax: Tensor | None, scale: RawScale, _: None,
    global_scale: Tensor | None, bias: Tensor | None, out: Tensor | None, kind: OperandKind,
    declared: str | None, activations: str | None, named_options: tuple,
) -> Product:  # fmt: skip
    """The values are those of `mm`, with a calibrated `amax` in place of the scale of `a`.

    `declared` is the format that a checkpoint names for the activations, and `named_options` has
    pairs of a name and a value from `ProductOptions`.
    """
    weight, _scale = restore_operand(kind, data, scale, global_scale)
    check_layer(x, weight)
    if x.dim() == 1:
        values = _row(x), data, amax, scale, None, global_scale, bias, _row(out)
        on_row = prepare_linear(*values, kind, declared, activations, named_options)
        return lambda x, *rest: on_row(_row(x), *rest[:-1], _row(rest[-1]))[0]
    if isinstance(weight, Quantized) and declared:
        weight.inputs = Inputs(declared)
    name, options = activation_format(weight, activations), ProductOptions(**dict(named_options))
    if name and out is None:
        options = options._replace(out_dtype=options.out_dtype or x.dtype)
    one_device(x=x, weight=data, input_amax=amax)
    gpu, used_amax = gpu_for(x.device), amax if declared == name else None
    inputs = x, data, None, scale, None, global_scale, bias

    if name and isinstance(weight, Quantized) and (format := _input_format(weight, name, gpu)):
        check_input(x, format)
        # tcgen05 takes swizzled scales 16 bytes at a time. Elsewhere they gain nothing.
        a = Scaled.empty_like(x, format, format.microscaled and gpu.capability // 10 in (10, 11))
        checked = options.check(Quantized.wrap(a), weight.T, None, None, bias, out)
        like = QuantizeArgs(a if checked.input_copies else checked.a, x, _checked_amax(used_amax))
        allocate, quantize = prepare_quantizer(like)
        gemm = gemm_launch(checked, options.kernel)
        if isinstance(quantize, FfiQuantize) and isinstance(gemm, FfiGemm):
            launch = gemm.after(quantize.library, quantize.pitch, checked.a)
            rows = rows_served(gemm, checked.problem, x.device)
        else:
            launch, rows = _in_turn(allocate, quantize, flat_launch(gemm, checked)), range(0)
        # `out` may overlap `x`, which has been read by the time that it is written.
        others = inputs if out is None else (None, *inputs[1:])
        call = product_call(checked, launch, others, out, rows)
    else:
        checked, used_amax = options.check(x, weight.T, None, None, bias, out), None
        gemm = gemm_launch(checked, options.kernel)
        rows = rows_served(gemm, checked.problem, x.device)
        call = product_call(checked, flat_launch(gemm, checked), inputs, out, rows)
    if amax is used_amax:
        return call
    return lambda x, data, amax, *rest: call(x, data, None, *rest)


def _in_turn(
    allocate: Callable[[Tensor], Scaled], quantize: Launch[QuantizeArgs], gemm: FlatLaunch
) -> FlatLaunch:
    def launch(
        out: Tensor, x: Tensor, b: Tensor, amax: Tensor | None, scale_b: RawScale, _: None,
        global_b: Tensor | None, bias: Tensor | None,
    ) -> None:  # fmt: skip
        quantize(QuantizeArgs(a := allocate(x), x, amax))
        gemm(out, a.data, b, a.scale, scale_b, a.global_scale, global_b, bias)

    return launch


def _row(x: T) -> T:
    return cast(T, x[None]) if isinstance(x, Tensor) else x


def _checked_amax(amax: Tensor | None) -> Tensor | None:
    amax = from_bits(amax, torch.float32)
    if amax is not None and (amax.dtype != torch.float32 or amax.numel() != 1):
        raise ValueError(f"input_amax must be one FP32 value, not {amax.dtype} {list(amax.shape)}.")
    return amax


def _input_format(weight: Quantized, activations: str, gpu: Gpu) -> Format | None:
    """What `activations` stands for, with this weight on this GPU."""
    stored, name = weight.parts.format, cast(str | None, activations)
    if activations == "auto":
        has_mma = gpu.has_scaled_mma if stored.microscaled else gpu.has_fp8 or gpu.arch == "gfx942"
        name = stored.auto_activations if has_mma else None
    if name is None:
        return None
    # Activations in groups take the weight's group size, if they can.
    return find_format(name, stored.group if stored.group in FORMATS[name].group_sizes else None)


def activation_format(weight: Matrix, activations: str | None) -> str | None:
    """`activations`, once it is known to pair with the weight; or None if it changes nothing."""
    stored = weight.parts.format if isinstance(weight, Quantized) else None
    if activations == "auto":  # INT8 and 4 bits cost accuracy, so they must be named or declared
        if isinstance(weight, Quantized) and weight.inputs is not None:
            return None if weight.inputs.format == WEIGHT_ONLY else weight.inputs.format
        return "auto" if stored is not None and stored.auto_activations else None
    if activations is None:
        return None
    family = find_format(activations).family
    if stored is None or not stored.scale_dtypes or family != stored.family:
        given = "not quantised" if stored is None else stored.name
        raise ValueError(
            f"activations={activations!r} does not pair with a weight that is {given}. "
            "Quantise the weight to a format of that kind, or pass activations=None."
        )
    return activations


def check_layer(x: Matrix, weight: Matrix) -> None:
    for name, operand in (("x", x), ("weight", weight)):
        if not isinstance(operand, Tensor | Quantized):
            raise TypeError(f"{name} must be a tensor or Quantized, not {type(operand).__name__}.")
    if len(weight.shape) != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"x has shape {list(x.shape)} and weight {list(weight.shape)}, but they must be "
            "[..., K] and [N, K]. For a weight of [K, N], use mm."
        )
