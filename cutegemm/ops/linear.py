"""`linear`."""

from typing import Any

from torch import Tensor

from cutegemm.dispatch.gpu import CPU, Gpu, gpu_of
from cutegemm.formats.names import Format, find_format
from cutegemm.formats.quantized import Quantized
from cutegemm.ops.gradients import needs_gradient, without_backward
from cutegemm.ops.mm import mm
from cutegemm.ops.quantize import quantize
from cutegemm.triton_fallback import chips


def linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    activations: str | None = "auto",
    **mm_options: Any,
) -> Tensor:
    """`x @ weight.T + bias` for a weight of `[N, K]`, with `x` quantised to `activations`."""
    for name, operand in (("x", x), ("weight", weight)):
        if not isinstance(operand, Tensor | Quantized):
            raise TypeError(f"{name} must be a tensor or Quantized, not {type(operand).__name__}.")
    if len(weight.shape) != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"x has shape {list(x.shape)} and weight {list(weight.shape)}, but they must be "
            "[..., K] and [N, K]. For a weight of [K, N], use mm."
        )
    if isinstance(x, Tensor) and x.dim() == 1:
        if isinstance(out := mm_options.get("out"), Tensor):
            mm_options["out"] = out[None]
        return linear(x[None], weight, bias, activations=activations, **mm_options)[0]

    gpu = gpu_of(x.device) if x.device.type == "cuda" else CPU
    format = activation_format(weight, activations, gpu)
    if format is None or isinstance(x, Quantized):
        return mm(x, weight.T, bias=bias, **mm_options)
    if mm_options.get("out") is None:
        mm_options["out_dtype"] = mm_options.get("out_dtype") or x.dtype
    elif needs_gradient(x, bias):
        raise ValueError("out= cannot be used with gradients. Use torch.no_grad(), or drop it.")

    def run() -> Tensor:
        # tcgen05 takes swizzled scales 16 bytes at a time. Elsewhere they gain nothing.
        swizzles = format.micro and chips.capability(gpu) // 10 in (10, 11)
        layout = "swizzled" if swizzles else "linear"
        a = quantize(x, format.name, group_size=format.group or None, layout=layout)
        return mm(a, weight.T, bias=bias, **mm_options)

    return without_backward("linear", run, x, bias)


def activation_format(weight: Tensor | Quantized, activations: Any, gpu: Gpu) -> Format | None:
    """What `x` is quantised to. INT8 and 4 bits cost accuracy, so they must be named."""
    stored = weight.parts.format if isinstance(weight, Quantized) else None
    if activations == "auto":
        if (
            stored
            and stored.family == "scaled fp8"
            and (chips.has_fp8(gpu) or gpu.arch == "gfx942")
        ):
            activations = "fp8_group" if stored.group else "fp8_row"
        else:
            native = stored and stored.name == "mxfp8" and chips.has_scaled_mma(gpu)
            activations = "mxfp8" if native else None
    if activations is None:
        return None
    format = find_format(activations)
    if not stored or not stored.scales or format.family != stored.family:
        came = stored.name if stored else "not quantised"
        raise ValueError(
            f"activations={activations!r} does not pair with a weight that is {came}. "
            "Quantise the weight to a format of that kind, or pass activations=None."
        )
    return find_format(activations, 64) if format.group == 128 and stored.group == 64 else format
