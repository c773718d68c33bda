"""`linear`: a product whose activations are quantised on the way in."""

from inspect import signature
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from cutegemm.formats.operand import new_tuple
from cutegemm.formats.quantized import Quantized, as_operand, as_quantized
from cutegemm.ops.gemm.arguments import Product, check_layer
from cutegemm.ops.gemm.fp8_training import fp8_product
from cutegemm.ops.gemm.mm import MmOptions
from cutegemm.ops.gemm.product import PRODUCT, output_stages
from cutegemm.ops.norm import early_format, norm_stage, normalized_input
from cutegemm.stages.quantize import AUTO, QuantizeInput

if TYPE_CHECKING:
    from typing_extensions import Unpack

STAGE_OPTIONS = tuple(signature(output_stages).parameters)[1:]  # those after the bias
RESULT_OPTIONS = "out", "out_dtype", "out_format"


def linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    activations: str | None = "auto",
    fp8_training: bool | str = False,
    norm: tuple[Tensor, float] | torch.nn.RMSNorm | None = None,
    **mm_options: "Unpack[MmOptions]",
) -> Tensor:
    """Computes `x @ weight.T + bias`, after quantising `x` to suit the weight.

    Args:
        x: `[..., K]`. A `Quantized` is used as it is.
        weight: `[N, K]`, a tensor or a `Quantized`.
        bias: `[N]`.
        activations: the format to quantise `x` to; None, to leave it as it is; or "auto", for the
            format that the checkpoint declares, or else FP8 if the weight and the GPU have it.
            INT4 and MXFP4 weights take FP8 where it is named, as in "fp8_row".
        fp8_training: whether to run an unquantised product, and its gradients, in block-scaled FP8.
            "mxfp8" runs them in MXFP8, and needs N and K to be multiples of 32.
        norm: `(gain, eps)` or a `torch.nn.RMSNorm`, to normalise `x` first. One kernel does that
            and quantises.
        **mm_options: the keyword arguments of `mm`, such as `activation`, `residual` and
            `out_format`. `kernel` applies to the product.

    Returns:
        `[..., N]`, in the dtype of `x`.

    Example:
        >>> x = torch.randn(2, 16, 512, dtype=torch.bfloat16)
        >>> weight = cutegemm.quantize(torch.randn(256, 512), "fp8_block")
        >>> cutegemm.linear(x, weight, activations="fp8_group").shape
        torch.Size([2, 16, 256])
    """
    a, b = as_operand(x), (weight.parts if type(weight) is Quantized else as_operand(weight)).T
    if norm is not None:
        stage = norm_stage(norm, x)
        check_layer(a, b)
        a = normalized_input(a.data, stage, early_format(a.data, b, activations), b)
        if a.is_quantized and all(mm_options.get(name) is None for name in RESULT_OPTIONS):
            mm_options["out_dtype"] = cast(Tensor, x).dtype
    before = AUTO if activations == "auto" else (new_tuple(QuantizeInput, (activations,)),)
    if mm_options:
        options: dict = dict(mm_options)
        stages = {name: options.pop(name) for name in STAGE_OPTIONS if name in options}
        if unknown := [name for name in options if name not in MmOptions.__annotations__]:
            raise TypeError(f"linear has no option {unknown[0]!r}. Use those of mm.")
        product = Product(a, b, before, output_stages(bias, **stages), **options)
    else:
        after = () if bias is None else output_stages(bias)
        product = new_tuple(Product, (a, b, before, after, None, None, None, "fp32", False, None))
    result = PRODUCT.run(product) if fp8_training is False else fp8_product(product, fp8_training)
    return as_quantized(result) if mm_options and isinstance(result, tuple) else result  # type: ignore[return-value]
