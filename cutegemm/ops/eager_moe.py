"""`moe` with no gradients, as one prepared call: the sort, both products, and the sum."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.core.moe import MoeSortArgs, MoeSumArgs
from cutegemm.core.torch_private import allocator
from cutegemm.dispatch.choice import KernelOption, as_forced
from cutegemm.dispatch.launch import gpu_for, lazy_launch
from cutegemm.dispatch.launch_cache import lazy_step
from cutegemm.formats.descriptors import Format
from cutegemm.formats.numeric import dtype_name
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.ops.arguments import OUT_FORMATS
from cutegemm.ops.checks import check_float, check_tensor, one_device
from cutegemm.ops.grouped import Pairs, prepare_grouped
from cutegemm.ops.input_formats import as_read_by, auto_format, format_beside
from cutegemm.ops.library import OperandKind, data_of, restore_operand, split_operand
from cutegemm.ops.quantize import dequantize, prepare_quantize_to

MAX_UNSORTED = 32


class MoeOptions(NamedTuple):
    activation: str
    interleaved: bool  # the gate's rows alternate with those of "up"
    gate_up_input: str | None  # the `activation_format` of each product
    down_input: str | None
    kernel: KernelOption


def prepare_moe(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, gate_up_scale: Tensor | None,
    gate_up_aux: Tensor | None, gate_up_bias: Tensor | None, down: Tensor,
    down_scale: Tensor | None, down_aux: Tensor | None, down_bias: Tensor | None,
    gate_up_kind: OperandKind, down_kind: OperandKind, options: MoeOptions,
) -> Callable[..., Tensor]:  # fmt: skip
    """`x`, `ids` and `weights` are contiguous."""
    first = restore_operand(gate_up_kind, gate_up, gate_up_scale, gate_up_aux)[0]
    second = restore_operand(down_kind, down, down_scale, down_aux)[0]
    check_moe(x, first, second, ids, weights, (gate_up_bias, down_bias))
    formats = (
        _input_format(first, options.gate_up_input, x.device),
        _input_format(second, options.down_input, x.device),
    )
    experts, pairs, device = len(gate_up), ids.numel(), x.device
    allocate = allocator(x.shape, x.dtype, device)
    if not x.numel():
        return lambda *_: allocate()
    # While few pairs share an expert, a sort would cost more than the second read that it saves.
    is_sorted = pairs > min(experts // 4, MAX_UNSORTED)
    id_dtype = None if is_sorted else dtype_name(ids.dtype)
    fuses = _is_out_format(formats[1], device)
    out_format = cast(Format, formats[1]).name if fuses else None
    name, config = as_forced(options.kernel)  # a config is that of the second product
    first_product = _product(
        _quantizer(formats[0], device), gate_up_kind, options.activation,
        None if fuses else x.dtype, out_format, None if config else name,
        Pairs(ids.shape[1], id_dtype, options.interleaved),
    )  # fmt: skip
    second_product = _product(
        _quantizer(None if fuses else formats[1], device), down_kind, None, x.dtype, None,
        options.kernel, Pairs(0 if is_sorted else 1, id_dtype),
    )  # fmt: skip
    indices = [allocator([size], torch.int32, device) for size in (experts, pairs, pairs)]
    sort, add_up = lazy_launch(), lazy_launch()

    def call(x: Tensor, ids: Tensor, weights: Tensor, *parts: Tensor | None) -> Tensor:
        offsets, tokens, rows = (each() for each in indices) if is_sorted else (ids, None, None)
        if is_sorted:
            sort(MoeSortArgs(offsets, cast(Tensor, tokens), cast(Tensor, rows), ids))
        hidden = first_product(x, *parts[:4], offsets, tokens)
        results = second_product(hidden, *parts[4:], offsets, None)
        add_up(MoeSumArgs(out := allocate(), results, rows, ids, weights, experts))
        return out

    return call


def _product(
    quantize: Callable[[Tensor], Matrix], kind: OperandKind, *options: object
) -> Callable[..., Tensor]:
    """A grouped product with weights of `[E, N, K]`, after its input's quantiser."""
    prepared: Callable[..., Tensor] | None = None

    def product(
        x: Tensor, data: Tensor, scale: Tensor | None, aux: Tensor | None, bias: Tensor | None,
        offsets: Tensor, tokens: Tensor | None,
    ) -> Tensor:  # fmt: skip
        nonlocal prepared
        kind_a, a, scale_a, aux_a = split_operand(quantize(x))
        if prepared is None:
            weight, _ = restore_operand(kind, data, scale, aux)
            kind_b, *b = split_operand(weight.mT)
            values = a, b[0], scale_a, b[1], aux_a, b[2], bias, offsets
            prepared = cast(Callable, prepare_grouped)(*values, kind_a, kind_b, None, *options)
        return prepared(a, data, scale_a, scale, aux_a, aux, bias, offsets, tokens)

    return product


def _quantizer(format: Format | None, device: torch.device) -> Callable[[Tensor], Matrix]:
    if format is None:
        return lambda x: x
    quantize = lazy_step(prepare_quantize_to, format)
    if _lacks_mma(format, device):
        return lambda x: dequantize(Quantized.wrap(quantize(x, None)), torch.bfloat16)
    return lambda x: Quantized.wrap(quantize(x, None))


def _lacks_mma(format: Format, device: torch.device) -> bool:
    return format.microscaled and not gpu_for(device).has_scaled_mma


def _is_out_format(format: Format | None, device: torch.device) -> bool:
    if format is None or format.fnuz_safe or _lacks_mma(format, device):
        return False
    return format.name in OUT_FORMATS and format.group != 64


def _input_format(weight: Matrix, name: str | None, device: torch.device) -> Format | None:
    if isinstance(weight, Quantized) and name == "auto":
        name = auto_format(weight.parts.format, gpu_for(device))
    return (format := sortable_format(weight, name)) and as_read_by(format, gpu_for(device))


def sortable_format(weight: Matrix, name: str | None) -> Format | None:
    if name is None or not isinstance(weight, Quantized):
        return None
    format = format_beside(weight.parts.format, name)
    if format.rows > 1 or (format.group and weight.parts.order is not None):
        raise ValueError(f'moe cannot sort activations in {format.name} here. Pass "fp8_row".')
    return format


def check_moe(
    x: Tensor, gate_up: Matrix, down: Matrix, ids: Tensor, weights: Tensor,
    biases: tuple[Tensor | None, Tensor | None], halves: bool = True,
) -> None:  # fmt: skip
    check_float("x", x, {"T": None, "H": None})
    for name, weight in (("gate_up", gate_up), ("down", down)):
        if not isinstance(weight, Tensor | Quantized):
            raise TypeError(f"{name} must be a tensor or Quantized, not {type(weight).__name__}.")
        if isinstance(weight, Tensor) and weight.dtype != x.dtype:
            raise TypeError(f"x is {x.dtype}, but {name} is {weight.dtype}. Convert one of them.")
    (tokens, hidden), shape = x.shape, list(gate_up.shape)
    if len(shape) != 3 or shape[2] != hidden or not shape[0] or (halves and shape[1] % 2):
        raise ValueError(f"gate_up has shape {shape}, but must be [E, 2I, H={hidden}].")
    experts, inner = shape[0], shape[1] // 2 if halves else down.shape[-1]
    if list(down.shape) != [experts, hidden, inner]:
        wanted = f"[E={experts}, H={hidden}, I={inner}]"
        raise ValueError(f"down has shape {list(down.shape)}, but must be {wanted}.")
    check_tensor("expert_ids", ids, "T, k", (torch.int32, torch.int64))
    if ids.shape[0] != tokens or ids.shape[1] == 0:
        raise ValueError(f"expert_ids has shape {list(ids.shape)}, but must be [T={tokens}, k].")
    check_float("expert_weights", weights, {"T": tokens, "k": ids.shape[1]})
    if biases[0] is not None:
        check_float("gate_up_bias", biases[0], {"E": experts, "2I": shape[1]})
    if biases[1] is not None:
        check_float("down_bias", biases[1], {"E": experts, "H": hidden})
    one_device(
        x=x, gate_up=data_of(gate_up), down=data_of(down), expert_ids=ids, expert_weights=weights,
        gate_up_bias=biases[0], down_bias=biases[1],
    )  # fmt: skip
