"""The inputs of LoRA's two passes, and their checks."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from cutegemm.core.checks import check_float, one_device
from cutegemm.core.records import record
from cutegemm.dispatch.choice import KernelOption
from cutegemm.formats.numeric import FLOATS, dtype_name
from cutegemm.formats.operand import Operand
from cutegemm.ops.gemm.arguments import check_layer
from cutegemm.stages import QuantizeInput

Segments = tuple[tuple[int | None, int], ...]


@record
class LoRA(NamedTuple):
    """An adapter, which adds `scaling * dropout(x) @ a.T @ b.T`.

    Args:
        a: the A matrix, `[r, K]`.
        b: the B matrix, `[N, r]`.
        scaling: PEFT's `alpha / r`.
        dropout: the probability of dropping each value of `x`.

    Example:
        >>> LoRA(torch.randn(8, 512), torch.zeros(256, 8), scaling=2.0).dropout
        0.0
    """

    a: Tensor
    b: Tensor
    scaling: float
    dropout: float = 0.0


@record
class LoraProduct(NamedTuple):
    x: Operand
    weight: Operand  # [N, K]
    bias: Tensor | None
    seed: Tensor | None  # of the dropout
    adapters: tuple[LoRA, ...]
    segments: Segments
    activations: str | None
    kernel: KernelOption = None

    @property
    def has_dropout(self) -> bool:
        return any(each.dropout > 0 for each in self.adapters)

    @property
    def settings(self) -> "Settings":
        return Settings(
            tuple([each.a.shape[0] for each in self.adapters]),
            tuple([float(each.scaling) for each in self.adapters]),
            tuple([float(each.dropout) for each in self.adapters]),
            tuple([-1 if owner is None else owner for owner, _ in self.segments]),
            tuple([rows for _, rows in self.segments]),
        )


@record
class Settings(NamedTuple):
    """The arguments of `Batch.make`."""

    ranks: tuple[int, ...]
    scalings: tuple[float, ...]
    dropouts: tuple[float, ...]
    owners: tuple[int, ...]
    rows: tuple[int, ...]


@record
class LoraGradients(NamedTuple):
    """Its results are the gradient of `x`, then those of the A and of the B matrices, flattened."""

    weight: Operand
    dy: Tensor
    x: Tensor
    s: Tensor
    mask: Tensor | None
    down: Tensor  # all the A matrices, as [width, K] in the dtype of `x`
    up: Tensor  # all the B matrices, as [N, width]
    settings: Settings
    dtypes: tuple[torch.dtype, torch.dtype]  # of the gradients of the A and the B matrices
    wants_dx: bool


def check_lora(inputs: LoraProduct) -> None:
    check_layer(inputs.x, inputs.weight.T)
    x, weight, n = inputs.x.data, inputs.weight, inputs.weight.shown_shape[0]
    if inputs.x.is_quantized or x.dtype not in FLOATS:
        raise TypeError("x must be a float32, bfloat16 or float16 tensor. Do not quantise it.")
    if weight.scale is not None:
        if x.dtype == torch.float32:
            raise TypeError("With a quantised weight, x must be 16-bit. Use x.bfloat16().")
    elif weight.data.dtype != x.dtype:
        given = f"x is {dtype_name(x.dtype)} but weight is {dtype_name(weight.data.dtype)}"
        raise TypeError(f"{given}. Convert one with .to(), or use autocast, or a Quantized.")
    if inputs.bias is not None:
        check_float("bias", inputs.bias, {"N": n})
    one_device(x=x, weight=weight.data, bias=inputs.bias)
    QuantizeInput(inputs.activations).name_for(weight)
    for number, adapter in enumerate(inputs.adapters):
        prefix = "lora_" if len(inputs.adapters) == 1 else f"adapters[{number}]."
        _check_adapter(prefix, adapter, x, n)
    _check_segments(inputs.segments, len(inputs.adapters), prod(x.shape[:-1]))


def _check_adapter(prefix: str, adapter: LoRA, x: Tensor, n: int) -> None:
    if not isinstance(adapter, LoRA):
        raise TypeError(f"An adapter is {type(adapter).__name__}. Use LoRA(a, b, scaling).")
    a, b, scaling, dropout = adapter
    check_float(f"{prefix}a", a, {"r": None, "K": x.shape[-1]})
    check_float(f"{prefix}b", b, {"N": n, "r": a.shape[0]})
    one_device(**{"x": x, f"{prefix}a": a, f"{prefix}b": b})
    if a.shape[0] == 0:
        raise ValueError(f"{prefix}a has rank 0. For rows with no adapter, use the index None.")
    if not isinstance(scaling, int | float):
        raise TypeError(f"scaling must be a Python number, not {type(scaling).__name__}.")
    if not isinstance(dropout, int | float) or not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be a number from 0 to 1, not {dropout!r}.")


def _check_segments(segments: Sequence[tuple[int | None, int]], adapters: int, m: int) -> None:
    rows = []
    for segment in segments:
        is_pair = isinstance(segment, tuple | list) and len(segment) == 2
        if not is_pair or not isinstance(segment[1], int | torch.SymInt) or segment[1] < 0:
            raise ValueError(f"A segment must be (adapter index or None, rows), not {segment!r}.")
        owner = segment[0]
        if owner is not None and not (isinstance(owner, int) and 0 <= owner < adapters):
            raise ValueError(f"A segment names adapter {owner!r} of {adapters}. Count from 0.")
        rows.append(segment[1])
    if sum(rows) != m:
        raise ValueError(
            f"The segments hold {sum(rows)} rows, but x has {m}. Count the rows of all its "
            "leading dimensions, and give those with no adapter as (None, rows)."
        )
