"""`lora_linear` and `multi_lora_linear`."""

from collections.abc import Sequence
from math import prod

from torch import Tensor

from cutegemm.dispatch.choice import Plan
from cutegemm.formats.operand import new_tuple
from cutegemm.formats.quantized import Quantized, as_operand
from cutegemm.ops.lora.inputs import LoRA, LoraProduct
from cutegemm.ops.lora.op import LORA


def lora_linear(
    x: Tensor,
    weight: Tensor | Quantized,
    lora_a: Tensor,
    lora_b: Tensor,
    scaling: float,
    *,
    dropout: float = 0.0,
    bias: Tensor | None = None,
    activations: str | None = None,
    kernel: str | Plan | None = None,
) -> Tensor:
    """Computes `x @ weight.T + scaling * dropout(x) @ lora_a.T @ lora_b.T + bias`, with gradients.

    Args:
        x: `[..., K]`.
        weight: `[N, K]`, a tensor or a frozen `Quantized`.
        lora_a: `[r, K]`. It may be FP32 beside a 16-bit `x`.
        lora_b: `[N, r]`, likewise.
        scaling: PEFT's `alpha / r`.
        dropout: the probability of dropping each value of `x`. Pass 0 outside training.
        bias: `[N]`.
        activations: the format to quantise `x` to for the base product, as in `linear`.
        kernel: forces the kernel of the forward pass's base product, as in `mm`.

    Returns:
        `[..., N]`, in the dtype of `x`.

    Example:
        >>> x, weight = torch.randn(16, 512), torch.randn(256, 512)
        >>> cutegemm.lora_linear(x, weight, torch.randn(8, 512), torch.zeros(256, 8), 2.0).shape
        torch.Size([16, 256])
    """
    rows = prod(x.shape[:-1]) if isinstance(x, Tensor) else 0
    adapter, segment = LoRA(lora_a, lora_b, scaling, dropout), (0, rows)
    return multi_lora_linear(
        x, weight, [adapter], [segment], bias=bias, activations=activations, kernel=kernel
    )


def multi_lora_linear(
    x: Tensor,
    weight: Tensor | Quantized,
    adapters: Sequence[LoRA],
    segments: Sequence[tuple[int | None, int]],
    *,
    bias: Tensor | None = None,
    activations: str | None = None,
    kernel: str | Plan | None = None,
) -> Tensor:
    """`lora_linear` in which each segment of rows has its own adapter, or none.

    Args:
        x: `[..., K]`.
        weight: `[N, K]`, a tensor or a frozen `Quantized`.
        adapters: the adapters, which may have different ranks.
        segments: `(adapter index or None, rows)` for each segment, in the order of the rows of `x`.
        bias: `[N]`.
        activations: the format to quantise `x` to for the base product, as in `linear`.
        kernel: forces the kernel of the forward pass's base product, as in `mm`.

    Returns:
        `[..., N]`, in the dtype of `x`.

    Example:
        >>> x, weight = torch.randn(16, 512), torch.randn(256, 512)
        >>> adapter = LoRA(torch.randn(8, 512), torch.zeros(256, 8), 2.0)
        >>> cutegemm.multi_lora_linear(x, weight, [adapter], [(0, 10), (None, 6)]).shape
        torch.Size([16, 256])
    """
    operands = as_operand(x), as_operand(weight)
    fields = *operands, bias, None, tuple(adapters), tuple(segments), activations, kernel
    return LORA.run(new_tuple(LoraProduct, fields))  # type: ignore[return-value]
