"""`lora_linear` and `multi_lora_linear`."""

from collections.abc import Callable, Sequence
from math import ceil, log2, prod
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core.lora import Batch
from cutegemm.core.torch_private import is_any_autocast_enabled
from cutegemm.dispatch.choice import Plan, as_forced
from cutegemm.dispatch.launch import is_explaining
from cutegemm.dispatch.launch_cache import find_call
from cutegemm.formats.numeric import FLOATS, dtype_name
from cutegemm.formats.quantized import Quantized
from cutegemm.ops import lora_op
from cutegemm.ops.checks import check_float, needs_gradient, one_device
from cutegemm.ops.eager_linear import check_layer
from cutegemm.ops.eager_lora import Adapters, LoraPlan, apply_lora, draw_seed
from cutegemm.ops.input_formats import activation_format
from cutegemm.ops.library import autocast, data_of, flatten_operand, restore_operand, split_operand
from cutegemm.ops.lora_passes import gradient_dtype, prepare_forward
from cutegemm.ops.ordering import gather, has_order, without_order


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


def lora_linear(
    x: Tensor, weight: Tensor | Quantized, lora_a: Tensor, lora_b: Tensor, scaling: float, *,
    dropout: float = 0.0, bias: Tensor | None = None, activations: str | None = None,
    kernel: str | Plan | None = None,
) -> Tensor:  # fmt: skip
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
    if not isinstance(x, Tensor):
        check_layer(x, weight)
    adapter, segment = LoRA(lora_a, lora_b, scaling, dropout), (0, prod(x.shape[:-1]))
    return multi_lora_linear(
        x, weight, [adapter], [segment], bias=bias, activations=activations, kernel=kernel
    )


def multi_lora_linear(
    x: Tensor, weight: Tensor | Quantized, adapters: Sequence[LoRA],
    segments: Sequence[tuple[int | None, int]], *, bias: Tensor | None = None,
    activations: str | None = None, kernel: str | Plan | None = None,
) -> Tensor:  # fmt: skip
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
    if has_order(weight):
        order = cast(Tensor, cast(Quantized, weight).order)
        adapters = [
            y._replace(a=gather(y.a, order)) if isinstance(y, LoRA) else y for y in adapters
        ]
        x, weight = cast(tuple[Tensor, Quantized], without_order(x, weight))
    if is_any_autocast_enabled():
        x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    if isinstance(x, Tensor) and x.dtype is torch.float16:
        adapters = [_scaled_in_b(each) for each in adapters]
    if not is_compiling() and adapters and all(isinstance(each, LoRA) for each in adapters):
        (kind, *parts), (downs, ups, *rest) = split_operand(weight), zip(*adapters, strict=True)
        values, options = (
            (x, *parts, bias, *downs, *ups),
            (kind, *rest, tuple(segments), activations, kernel),
        )
        if call := find_call(_prepare, values, (options,), differentiable=True):
            return call(*values)

    activations, settings = _check(x, weight, bias, adapters, segments, activations)
    (n, k), m = weight.shape, prod(x.shape[:-1])
    a, b = [each.a for each in adapters], [each.b for each in adapters]
    if not adapters:
        a, b = [x.new_zeros(8, k)], [x.new_zeros(n, 8)]
        settings = settings._replace(scalings=[0.0], dropouts=[0.0])
    run: Callable[..., tuple[Tensor, ...]] = lora_op.forward if is_explaining() else lora_op.op
    y, _, _ = run(
        x.reshape(m, k), *flatten_operand(weight), bias, a, b, *settings,
        draw_seed(x) if settings.has_dropout else None, activations, *as_forced(kernel),
    )  # fmt: skip
    return y.view(*x.shape[:-1], n)


def _scaled_in_b(adapter: LoRA) -> LoRA:
    """Moves a power of two from the scaling to B, as the scaled `x @ a.T` may overflow FP16."""
    if not isinstance(adapter, LoRA) or not isinstance(adapter.scaling, int | float):
        return adapter  # the checks refuse it
    a, b, scaling, dropout = adapter
    if not (isinstance(b, Tensor) and b.is_floating_point() and 1 < abs(scaling) < 2**15):
        return adapter
    power = 2.0 ** ceil(log2(abs(scaling)))
    return LoRA(a, b * power, scaling / power, dropout)


def _prepare(*arguments: Tensor) -> Callable[..., Tensor]:
    """It takes the values of `LoraPlan.run`, and then all the options as one tuple."""
    *values, options = arguments
    x, data, scale, aux, bias, *matrices = values
    kind, scalings, dropouts, segments, activations, kernel = cast(tuple, options)
    a, b = matrices[: len(scalings)], matrices[len(scalings) :]
    weight, _ = restore_operand(kind, data, scale, aux)
    adapters = list(map(LoRA, a, b, scalings, dropouts))
    activations, settings = _check(x, weight, bias, adapters, segments, activations)
    batch, has_dropout = Batch.make([len(each) for each in a], *settings), settings.has_dropout
    seed = x.new_empty((), dtype=torch.int64) if has_dropout else None
    forward = prepare_forward(
        x, data, scale, aux, bias, seed, weight.shape[0], kind, batch, activations, kernel
    )
    shapes = [each.shape for each in a], [each.shape for each in b]
    dtypes = gradient_dtype(a), gradient_dtype(b)
    plan = LoraPlan(forward, kind, batch, settings, has_dropout, shapes, dtypes)
    if needs_gradient(*values):
        return lambda *values: apply_lora(plan, *values)
    return lambda *values: plan.run(*values).y


def _check(
    x: Tensor, weight: Tensor | Quantized, bias: Tensor | None, adapters: Sequence[LoRA],
    segments: Sequence[tuple[int | None, int]], activations: str | None,
) -> tuple[str | None, Adapters]:  # fmt: skip
    check_layer(x, weight)
    _check_base(x, weight, bias)
    activations = activation_format(weight, activations)
    for number, adapter in enumerate(adapters):
        prefix = "lora_" if len(adapters) == 1 else f"adapters[{number}]."
        _check_adapter(prefix, adapter, x, weight.shape[0])
    return activations, Adapters(
        [float(each.scaling) for each in adapters], [float(each.dropout) for each in adapters],
        *_read_segments(segments, len(adapters), prod(x.shape[:-1])),
    )  # fmt: skip


def _check_base(x: Tensor, weight: Tensor | Quantized, bias: Tensor | None) -> None:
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
    one_device(x=x, weight=data_of(weight), bias=bias)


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


def _read_segments(
    segments: Sequence[tuple[int | None, int]], adapters: int, m: int
) -> tuple[list[int], list[int]]:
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
