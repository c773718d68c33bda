"""`linear`."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.formats.descriptors import find_format
from cutegemm.formats.numeric import FLOATS
from cutegemm.formats.quantized import Quantized
from cutegemm.ops import linear_op
from cutegemm.ops.gradients import needs_gradient, refuse_out
from cutegemm.ops.library import autocast
from cutegemm.ops.mm import mm
from cutegemm.ops.tensors import copy_out


def linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    activations: str | None = "auto",
    fp8_training: bool = False,
    **mm_options: Any,
) -> Tensor:
    """`x @ weight.T + bias` for a weight of `[N, K]`, with `x` quantised to `activations`.

    With `fp8_training`, the product and both its gradients run in block-scaled FP8.
    """
    check_layer(x, weight)
    if isinstance(x, Tensor) and x.dim() == 1:
        if isinstance(out := mm_options.get("out"), Tensor):
            mm_options["out"] = out[None]
        options = {"activations": activations, "fp8_training": fp8_training, **mm_options}
        return linear(x[None], weight, bias, **options)[0]

    format = activation_format(weight, activations)
    if fp8_training:
        if not all(isinstance(each, Tensor) and each.dtype in FLOATS for each in (x, weight)):
            raise TypeError("fp8_training quantises x and weight itself. Pass both unquantised.")
    elif format is None or isinstance(x, Quantized):
        return mm(x, weight.T, bias=bias, **mm_options)
    assert isinstance(x, Tensor)
    out = mm_options.pop("out", None)
    refuse_out(out, x, weight, bias)
    if out is None:
        (x,) = autocast(x)
        mm_options["out_dtype"] = mm_options.get("out_dtype") or x.dtype
    if not (fp8_training or is_compiling() or needs_gradient(x, bias)):
        result = linear_op.quantized_product(x, weight, format, bias=bias, out=out, **mm_options)
        if result is not None:
            return result
    mm_options["out_dtype"] = mm_options.get("out_dtype") or out.dtype
    result = linear_op.product(x, weight, bias, format, **mm_options)
    return copy_out(result, out, mm_options["out_dtype"])


def activation_format(weight: Tensor | Quantized, activations: Any) -> str | None:
    """`activations`, once it is known to pair with the weight; or None if it changes nothing."""
    stored = weight.parts.format if isinstance(weight, Quantized) else None
    if activations == "auto":  # INT8 and 4 bits cost accuracy, so they must be named or declared
        if isinstance(weight, Quantized) and weight.inputs is not None:
            return weight.inputs.format
        is_fp8 = stored is not None and (stored.family == "scaled fp8" or stored.name == "mxfp8")
        return "auto" if is_fp8 else None
    if activations is None:
        return None
    family = find_format(activations).family
    if stored is None or not stored.scale_dtypes or family != stored.family:
        given = "not quantised" if stored is None else stored.name
        raise ValueError(
            f"activations={activations!r} does not pair with a weight that is {given}. "
            "Quantise the weight to a format of that kind, or pass activations=None."
        )
    return str(activations)


def check_layer(x: Any, weight: Any) -> None:
    for name, operand in (("x", x), ("weight", weight)):
        if not isinstance(operand, Tensor | Quantized):
            raise TypeError(f"{name} must be a tensor or Quantized, not {type(operand).__name__}.")
    if len(weight.shape) != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"x has shape {list(x.shape)} and weight {list(weight.shape)}, but they must be "
            "[..., K] and [N, K]. For a weight of [K, N], use mm."
        )
