"""`moe`, with its `torch.library` op and the form of it that has gradients."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core.compat import OPERAND_TYPES
from cutegemm.core.gemm import GATES
from cutegemm.core.torch_private import constant_when_traced, is_any_autocast_enabled
from cutegemm.dispatch.choice import Forced, Plan, as_forced
from cutegemm.dispatch.launch import gpu_for
from cutegemm.dispatch.launch_cache import find_call, run_cached
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.ops.checks import check_option, needs_gradient
from cutegemm.ops.eager_moe import MoeOptions, check_moe, prepare_moe, sortable_format
from cutegemm.ops.grouped import grouped_mm
from cutegemm.ops.input_formats import activation_format, auto_format
from cutegemm.ops.library import autocast, define_op, flatten_operand, split_operand, tensors_of
from cutegemm.ops.ordering import has_order
from cutegemm.ops.quantize import quantize, values_of
from cutegemm.reference.activations import finish
from cutegemm.reference.moe import Routing, weighted_sum

INPUT_TYPES = (Tensor,), (Tensor, Quantized), (Tensor, Quantized), (Tensor,), (Tensor,)


def moe(
    x: Tensor, gate_up: Tensor | Quantized, down: Tensor | Quantized, expert_ids: Tensor,
    expert_weights: Tensor, *, activation: str = "swiglu", activations: str | None = "auto",
    gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None,
    kernel: str | Plan | None = None,
) -> Tensor:  # fmt: skip
    """Sends each token through its experts' gated MLPs, and adds up their weighted results.

    Args:
        x: `[T, H]`.
        gate_up: `[E, 2I, H]`, a tensor or a `Quantized`. Each expert's gate comes before its "up".
        down: `[E, H, I]`, likewise.
        expert_ids: `[T, k]` in INT32 or INT64. An id outside 0 to E - 1 adds nothing.
        expert_weights: `[T, k]`, in any float dtype.
        activation: "swiglu", "geglu" or "swiglu_oai".
        activations: the format to quantise both products' inputs to, as in `linear`.
        gate_up_bias: `[E, 2I]`.
        down_bias: `[E, H]`.
        kernel: a back end or a kernel's name for both products, or a `Plan` for the second.

    Returns:
        `[T, H]`, in the dtype of `x`.

    Example:
        >>> x = torch.randn(16, 256, dtype=torch.bfloat16)
        >>> gate_up = cutegemm.quantize(torch.randn(8, 256, 256), "fp8_block")
        >>> down = cutegemm.quantize(torch.randn(8, 256, 128), "fp8_block")
        >>> weights, ids = torch.randn(16, 8).softmax(-1).topk(2)
        >>> cutegemm.moe(x, gate_up, down, ids, weights).shape
        torch.Size([16, 256])
    """
    check_option("activation", activation, GATES)
    biases = gate_up_bias, down_bias
    return run_experts(
        x, gate_up, down, expert_ids, expert_weights, activation, activations, biases, kernel
    )


def run_experts(
    x: Tensor, gate_up: Matrix, down: Matrix, expert_ids: Tensor, expert_weights: Tensor,
    gate: str | Callable[[Tensor], Tensor], activations: str | None,
    biases: tuple[Tensor | None, Tensor | None], kernel: str | Plan | None = None,
    interleaved: bool = False,
) -> Tensor:  # fmt: skip
    """`moe`, where `gate` may also be a model's own function of the first product's result.

    With `interleaved`, the rows of the gate alternate with those of "up", as gpt-oss has them.
    """
    if is_any_autocast_enabled():
        x, gate_up, down = autocast(x), autocast(gate_up), autocast(down)
    inputs = x, gate_up, down, expert_ids, expert_weights
    if is_compiling() or not all(map(isinstance, inputs, INPUT_TYPES)):
        check_moe(*inputs, biases, isinstance(gate, str))
    names = activation_format(gate_up, activations), activation_format(down, activations)
    if not isinstance(gate, str) or _needs_steps(inputs, biases):
        return _in_steps(*inputs, gate, interleaved, names, biases, kernel)
    routed = x.contiguous(), expert_ids.contiguous(), expert_weights.contiguous()
    if not is_compiling():
        (first_kind, *first), (second_kind, *second) = split_operand(gate_up), split_operand(down)
        values = *routed, *first, biases[0], *second, biases[1]
        options = first_kind, second_kind, MoeOptions(gate, interleaved, *names, kernel)
        if call := find_call(prepare_moe, values, options):
            return call(*values)
    flat = *flatten_operand(gate_up), biases[0], *flatten_operand(down), biases[1]
    return _op(*routed, *flat, gate, interleaved, *names, *as_forced(kernel))


def _needs_steps(inputs: tuple[Matrix, ...], biases: tuple[Tensor | None, ...]) -> bool:
    x, gate_up, down, _, weights = inputs
    if has_order(gate_up) or has_order(down):
        return True
    return needs_gradient(x, *tensors_of(gate_up), *tensors_of(down), weights, *biases)


def _in_steps(
    x: Tensor, gate_up: Matrix, down: Matrix, ids: Tensor, weights: Tensor,
    gate: str | Callable[[Tensor], Tensor], interleaved: bool, names: tuple[str | None, str | None],
    biases: tuple[Tensor | None, Tensor | None], kernel: str | Plan | None,
) -> Tensor:  # fmt: skip
    """Each step here has a gradient. Rounding to the activations' format counts as the identity."""
    check_moe(x, gate_up, down, ids, weights, biases, isinstance(gate, str))
    trains = needs_gradient(x, *tensors_of(gate_up), *tensors_of(down), *biases)
    routing, epilogue = Routing.of(ids, gate_up.shape[0]), None
    if isinstance(gate, str) and interleaved:
        gate = partial(finish, activation=gate, residual=None, interleaved=True)
    elif isinstance(gate, str):
        epilogue = gate
    # The gradient of a gather with repeats would be added up in no fixed order.
    rows = x[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1).index_select(0, routing.order)
    hidden = grouped_mm(
        _rounded(rows, gate_up, names[0], trains), gate_up.mT, routing.offsets, bias=biases[0],
        activation=epilogue, out_dtype=x.dtype, kernel=kernel if isinstance(kernel, str) else None,
    )  # fmt: skip
    hidden = hidden if isinstance(gate, str) else gate(hidden)
    results = grouped_mm(
        _rounded(hidden, down, names[1], trains), down.mT, routing.offsets, bias=biases[1],
        out_dtype=x.dtype, kernel=kernel,
    )  # fmt: skip
    return weighted_sum(results, routing.rows, ids, weights, gate_up.shape[0]).to(x.dtype)


def _rounded(x: Tensor, weight: Matrix, name: str | None, trains: bool) -> Matrix:
    if isinstance(weight, Quantized) and name == "auto":
        name = _auto_format(weight.format, x.device)
    if (format := sortable_format(weight, name)) is None:
        return x
    quantized = quantize(x, format.name, group_size=format.group_size)
    if not trains:
        return quantized
    return values_of(flatten_operand(quantized), None, "a", x.dtype) + (x - x.detach())


@constant_when_traced
def _auto_format(stored: str, device: torch.device) -> str | None:
    return auto_format(FORMATS[stored], gpu_for(device))


def _moe(
    x: Tensor, ids: Tensor, weights: Tensor,
    gate_up: Tensor, gate_up_scale: Tensor | None, gate_up_aux: Tensor | None, gate_up_label: str,
    gate_up_bias: Tensor | None,
    down: Tensor, down_scale: Tensor | None, down_aux: Tensor | None, down_label: str,
    down_bias: Tensor | None,
    activation: str, interleaved: bool, gate_up_input: str | None, down_input: str | None,
    kernel_name: str | None, config: str | None,
) -> Tensor:  # fmt: skip
    values = (
        x.contiguous(), ids.contiguous(), weights.contiguous(), gate_up, gate_up_scale, gate_up_aux,
        gate_up_bias, down, down_scale, down_aux, down_bias,
    )  # fmt: skip
    forced = Forced(kernel_name, config)
    options = MoeOptions(activation, interleaved, gate_up_input, down_input, forced)
    kinds = OPERAND_TYPES.get(gate_up_label), OPERAND_TYPES.get(down_label)
    return run_cached(prepare_moe, values, *kinds, options)


_op = define_op("moe", _moe, lambda op: op.x.new_empty(op.x.shape))
