"""`moe`: the tokens are sorted by expert, and go through two grouped products."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cutegemm.core.gemm import GATES
from cutegemm.core.torch_private import constant_when_traced, is_any_autocast_enabled
from cutegemm.dispatch.choice import Plan
from cutegemm.dispatch.launch import gpu_for
from cutegemm.formats.descriptors import FORMATS, Format
from cutegemm.formats.numeric import as_bytes
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.ops.arguments import OUT_FORMATS
from cutegemm.ops.checks import check_float, check_option, check_tensor, needs_gradient, one_device
from cutegemm.ops.eager_linear import activation_format, auto_format, format_beside
from cutegemm.ops.grouped import grouped_mm
from cutegemm.ops.library import autocast, data_of, flatten_operand, tensors_of
from cutegemm.ops.ordering import has_order
from cutegemm.ops.quantize import quantize, values_of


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
        kernel: forces the kernel of the second product, as in `mm`.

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
) -> Tensor:  # fmt: skip
    """`moe`, where `gate` may also be a model's own function of the first product's result."""
    if is_any_autocast_enabled():
        x, gate_up, down = autocast(x), autocast(gate_up), autocast(down)
    _check(x, gate_up, down, expert_ids, expert_weights, biases, isinstance(gate, str))
    first, second = (_input_format(each, activations, x.device) for each in (gate_up, down))
    routing = Routing.of(expert_ids, gate_up.shape[0])
    trains = needs_gradient(x, *tensors_of(gate_up), *tensors_of(down), *biases)
    epilogue = gate if isinstance(gate, str) else None
    fuses = bool(epilogue) and not trains and _is_out_format(second)

    rows = routing.gather(_rounded(x, first, trains))
    hidden = grouped_mm(
        rows, gate_up.mT, routing.offsets, bias=biases[0], activation=epilogue,
        out_dtype=None if fuses else x.dtype, out_format=second.name if second and fuses else None,
    )  # fmt: skip
    hidden = hidden if isinstance(gate, str) else gate(hidden)
    results = grouped_mm(
        hidden if fuses else _rounded(hidden, second, trains), down.mT, routing.offsets,
        bias=biases[1], out_dtype=x.dtype, kernel=kernel,
    )  # fmt: skip
    return routing.combine(results, expert_weights)


class Routing(NamedTuple):
    """The T * k pairs of a token and an expert, sorted by expert. Those with no expert are last."""

    order: Tensor  # the pair in each sorted row
    offsets: Tensor  # the row that each expert's pairs end before
    has_expert: Tensor  # [T, k]

    @staticmethod
    def of(ids: Tensor, experts: int) -> "Routing":
        has_expert = (ids >= 0) & (ids < experts)
        keys, order = ids.where(has_expert, experts).flatten().sort(stable=True)
        each = torch.arange(experts, dtype=keys.dtype, device=keys.device)
        return Routing(
            order, torch.searchsorted(keys, each, right=True, out_int32=True), has_expert
        )

    def gather(self, x: Matrix) -> Matrix:
        """Each sorted row's token."""
        top_k = self.has_expert.shape[1]
        if isinstance(x, Tensor) and needs_gradient(x):
            # The gradient of a gather with repeats would be added up in no fixed order.
            return x[:, None].expand(-1, top_k, -1).flatten(0, 1).index_select(0, self.order)
        tokens = self.order // top_k
        if isinstance(x, Tensor):
            return x.index_select(0, tokens)
        format, data, scale, *_ = x.parts
        data = as_bytes(data).index_select(0, tokens).view(data.dtype)
        if format.rows and isinstance(scale, Tensor):
            scale = as_bytes(scale).index_select(0, tokens).view(scale.dtype)
        return Quantized.wrap(x.parts._replace(data=data, scale=scale))

    def combine(self, results: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum, in FP32. The rows of pairs with no expert hold zeros."""
        rows = torch.arange(len(self.order), device=results.device)
        places = torch.empty_like(rows).scatter_(0, self.order, rows)
        by_token = results.index_select(0, places).view(*weights.shape, results.shape[1])
        weighted = by_token * weights.float().where(self.has_expert, 0)[..., None]
        return weighted.sum(1).to(results.dtype)


def _rounded(x: Tensor, format: Format | None, trains: bool) -> Matrix:
    """For gradients it stays a float tensor, whose rounding counts as the identity."""
    if format is None:
        return x
    quantized = quantize(x, format.name, group_size=format.group_size)
    if not trains:
        return quantized
    return values_of(flatten_operand(quantized), None, "a", x.dtype) + (x - x.detach())


def _is_out_format(format: Format | None) -> bool:
    return format is not None and format.name in OUT_FORMATS and format.group != 64


def _input_format(weight: Matrix, activations: str | None, device: torch.device) -> Format | None:
    name = activation_format(weight, activations)
    if not isinstance(weight, Quantized):
        return None
    name = _auto_format(weight.format, device) if name == "auto" else name
    format = format_beside(weight.parts.format, name) if name else None
    if format and (format.rows > 1 or (format.group and has_order(weight))):
        raise ValueError(f'moe cannot sort activations in {format.name} here. Pass "fp8_row".')
    return format


@constant_when_traced
def _auto_format(stored: str, device: torch.device) -> str | None:
    return auto_format(FORMATS[stored], gpu_for(device))


def _check(
    x: Tensor, gate_up: Matrix, down: Matrix, ids: Tensor, weights: Tensor,
    biases: tuple[Tensor | None, Tensor | None], halves: bool,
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
