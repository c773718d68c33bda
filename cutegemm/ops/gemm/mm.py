"""`mm`."""

from typing import TypedDict

import torch
from torch import Tensor

from cutegemm.dispatch.choice import Plan
from cutegemm.formats.operand import new_tuple
from cutegemm.formats.quantized import Quantized, as_operand, as_quantized
from cutegemm.ops.gemm.arguments import Product
from cutegemm.ops.gemm.operands import ScaleLayout
from cutegemm.ops.gemm.product import PRODUCT, output_stages


class MmOptions(TypedDict, total=False):
    """The keyword arguments of `mm` that `linear` passes on."""

    scale_layout: ScaleLayout
    activation: str | None
    residual: Tensor | None
    out: Tensor | None
    out_dtype: torch.dtype | None
    out_format: str | None
    accumulate: str
    batch_invariant: bool
    kernel: str | Plan | None


def mm(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    scale_a: Tensor | float | None = None,
    scale_b: Tensor | float | None = None,
    *,
    scale_layout: str | tuple[str | None, str | None] | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | None = None,
    accumulate: str = "fp32",
    batch_invariant: bool = False,
    kernel: str | Plan | None = None,
) -> Tensor:
    """Computes `activation((a * scale_a) @ (b * scale_b) + bias) + residual`.

    Any strides give the right result, and `weight.T` is the fastest layout of `b`.
    docs/formats.md lists the legal pairs of formats and the shapes of their scales.

    Args:
        a: `[..., M, K]`, a tensor or a `Quantized`.
        b: `[..., K, N]`, a tensor or the `.mT` of a `Quantized` weight. Leading dimensions
            broadcast, and unscaled 1-D operands work, as in `torch.matmul`.
        scale_a: the scale of a raw `a`: a float, one element, `[M, 1]` or `[M, K / group]`.
        scale_b: the scale of a raw `b`: a float, one element, `[1, N]`, `[K / group, N]` or
            `[K / 128, N / 128]`. A scale with dimensions also has its operand's leading ones.
        scale_layout: "linear", "swizzled" or a pair of them, for raw E8M0 and E4M3 scales.
        bias: `[N]`, in FP32, BF16 or FP16.
        activation: "relu", "relu2", "gelu", "gelu_tanh", "silu"; or "swiglu", "geglu" or
            "swiglu_oai", which gate the second half of the columns by the first, and halve N.
        residual: a float tensor of the result's shape, which is added before the one rounding.
        out: a tensor to write the result into. It may be `residual`, but overlap no other input.
        out_dtype: the result's dtype. The default is that of a float `a`, INT32 for unscaled INT8,
            and otherwise BF16.
        out_format: "fp8_group" or "mxfp8", to get the result as a `Quantized`.
        accumulate: "fp32"; "fast", to keep FP8 products in the tensor cores' own accumulators; or
            "fp16", to allow FP16 accumulators.
        batch_invariant: whether a row's bits must not depend on M.
        kernel: a back end ("sm90", "triton"), a kernel's name or a `Plan`, to force that choice.

    Returns:
        `[..., M, N]`, or `[..., M, N / 2]` after a gate.

    Example:
        >>> x = torch.randn(16, 512, dtype=torch.bfloat16)
        >>> weight = cutegemm.quantize(torch.randn(256, 512), "nvfp4")
        >>> cutegemm.mm(x, weight.T).shape
        torch.Size([16, 256])
        >>> cutegemm.mm(x, weight.T, activation="swiglu", out_format="fp8_group").shape
        torch.Size([16, 128])
    """
    is_bare = bias is activation is residual is out_format is None
    fields = (
        as_operand(a, scale_a, "a"),
        as_operand(b, scale_b, "b"),
        (),
        () if is_bare else output_stages(bias, activation, residual, out_format),
        out,
        scale_layout,
        out_dtype,
        accumulate,
        batch_invariant,
        kernel,
    )
    result = PRODUCT.run(new_tuple(Product, fields))
    # The calls are annotated with their usual result, so a `Quantized` passes for a tensor.
    return result if out_format is None else as_quantized(result)  # type: ignore[arg-type, return-value]
