"""`lora_linear` and `multi_lora_linear`."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegemm.formats.numeric import FLOATS, dtype_name
from cutegemm.formats.quantized import Quantized
from cutegemm.ops import lora_op
from cutegemm.ops.library import autocast, take_apart
from cutegemm.ops.linear import activation_format, check_layer
from cutegemm.ops.tensors import check_float, one_device


class LoRA(NamedTuple):
    """An adapter: `a` is `[r, K]` and `b` is `[N, r]`."""

    a: Tensor
    b: Tensor
    scaling: float
    dropout: float = 0.0


def lora_linear(
    x: Tensor, weight: Tensor | Quantized, lora_a: Tensor, lora_b: Tensor, scaling: float, *,
    dropout: float = 0.0, bias: Tensor | None = None, activations: str | None = None,
) -> Tensor:  # fmt: skip
    """`x @ weight.T + scaling * dropout(x) @ lora_a.T @ lora_b.T + bias`. See docs/lora.md."""
    check_layer(x, weight)
    adapter, segment = LoRA(lora_a, lora_b, scaling, dropout), (0, prod(x.shape[:-1]))
    return multi_lora_linear(x, weight, [adapter], [segment], bias=bias, activations=activations)


def multi_lora_linear(
    x: Tensor, weight: Tensor | Quantized, adapters: Sequence[LoRA],
    segments: Sequence[tuple[int | None, int]], *, bias: Tensor | None = None,
    activations: str | None = None,
) -> Tensor:  # fmt: skip
    """`segments` lists `(adapter index or None, rows)` in the order of the rows of `x`."""
    check_layer(x, weight)
    x, weight, bias = autocast(x, weight, bias)
    _check_base(x, weight, bias)
    activations = activation_format(weight, activations)
    (n, k), m = weight.shape, prod(x.shape[:-1])
    for number, adapter in enumerate(adapters):
        _check_adapter("lora_" if len(adapters) == 1 else f"adapters[{number}].", adapter, x, n)
    owners, rows = _read_segments(segments, len(adapters), m)
    adapters = adapters or [LoRA(x.new_zeros(8, k), x.new_zeros(n, 8), 0.0)]
    dropouts = [float(adapter.dropout) for adapter in adapters]
    # Drawn on the device, so that CUDA graphs and checkpointing treat it as any random op.
    seed = torch.randint(2**62, (), device=x.device) if any(p > 0 for p in dropouts) else None
    y, _, _ = lora_op.forward(
        x.reshape(m, k), *take_apart(weight), bias, [each.a for each in adapters],
        [each.b for each in adapters], [float(each.scaling) for each in adapters], dropouts,
        owners, rows, seed, activations,
    )  # fmt: skip
    return y.view(*x.shape[:-1], n)


def _check_base(x: Any, weight: Tensor | Quantized, bias: Any) -> None:
    if not isinstance(x, Tensor) or x.dtype not in FLOATS:
        raise TypeError("x must be a float32, bfloat16 or float16 tensor. Do not quantise it.")
    if isinstance(weight, Quantized) and weight.scale is not None:
        if x.dtype == torch.float32:
            raise TypeError("With a quantised weight, x must be 16-bit. Use x.bfloat16().")
    elif weight.data.dtype != x.dtype:
        given = f"x is {dtype_name(x.dtype)} but weight is {dtype_name(weight.data.dtype)}"
        raise TypeError(f"{given}. Convert one with .to(), or use autocast, or a Quantized.")
    if bias is not None:
        check_float("bias", bias, {"N": weight.shape[0]})
    one_device(x=x, weight=weight, bias=bias)


def _check_adapter(prefix: str, adapter: Any, x: Tensor, n: int) -> None:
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


def _read_segments(segments: Any, adapters: int, m: int) -> tuple[list[int], list[Any]]:
    owners, rows = [], []
    for segment in segments:
        is_pair = isinstance(segment, tuple | list) and len(segment) == 2
        if not is_pair or not isinstance(segment[1], int | torch.SymInt) or segment[1] < 0:
            raise ValueError(f"A segment must be (adapter index or None, rows), not {segment!r}.")
        owner = segment[0]
        if owner is not None and not (isinstance(owner, int) and 0 <= owner < adapters):
            raise ValueError(f"A segment names adapter {owner!r} of {adapters}. Count from 0.")
        owners.append(-1 if owner is None else owner)
        rows.append(segment[1])
    if sum(rows) != m:
        raise ValueError(
            f"The segments hold {sum(rows)} rows, but x has {m}. Count the rows of all its "
            "leading dimensions, and give those with no adapter as (None, rows)."
        )
    return owners, rows
