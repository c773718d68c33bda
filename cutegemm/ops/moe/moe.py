"""`moe`, with its op and the form of it that has gradients."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from cutegemm.core.checks import check_option, needs_gradient
from cutegemm.core.gemm import GATES
from cutegemm.core.torch_private import constant_when_traced, is_any_autocast_enabled
from cutegemm.dispatch.choice import KernelOption, Plan
from cutegemm.dispatch.launch import gpu_for
from cutegemm.formats.descriptors import FORMATS, RAW
from cutegemm.formats.operand import Operand
from cutegemm.formats.quantized import Quantized, as_operand
from cutegemm.ops.declaration import Op, casting
from cutegemm.ops.gemm.grouped import GROUPED_PRODUCT, GroupedProduct
from cutegemm.ops.gemm.product import output_stages
from cutegemm.ops.moe.fused import (
    Moe,
    calibrated,
    check_moe,
    prepare_moe,
    quantized,
    rounded,
    sortable_format,
)
from cutegemm.reference.moe import Routing, weighted_sum
from cutegemm.stages import QuantizeInput
from cutegemm.stages.activation import ACTIVATIONS
from cutegemm.stages.quantize import auto_format


def moe(
    x: Tensor,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str = "swiglu",
    activations: str | None = "auto",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    kernel: str | Plan | None = None,
) -> Tensor:
    """Sends each token through its experts' gated MLPs, and adds up their weighted results.

    Args:
        x: `[T, H]`.
        gate_up: `[E, 2I, H]`, a tensor or a `Quantized`. Each expert's gate comes before its "up".
        down: `[E, H, I]`, likewise.
        expert_ids: `[T, k]` in INT32 or INT64. An id outside 0 to E - 1 adds nothing.
        expert_weights: `[T, k]`, in any float dtype.
        activation: "swiglu", "geglu" or "swiglu_oai"; or an activation of `mm` such as "relu2",
            for experts that have no gate. `gate_up` is then `[E, I, H]`.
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
    check_option("activation", activation, (*GATES, *ACTIVATIONS))
    return MOE.run(
        Moe(
            x,
            expert_ids,
            expert_weights,
            as_operand(gate_up),
            as_operand(down),
            gate_up_bias,
            down_bias,
            activation,
            False,
            activations,
            kernel,
        )
    )


def moe_with_gate(inputs: Moe, gate: Callable[[Tensor], Tensor]) -> Tensor:
    """`moe` with a model's own function of the first product's result, in place of a gate."""
    inputs = _cast(inputs) if is_any_autocast_enabled() else inputs
    check_moe(inputs._replace(activation=""))
    return _in_steps(inputs, gate)


def _simplify(op: Op, inputs: Moe, is_direct: bool) -> Callable[[Moe], Tensor] | None:
    has_order = inputs.gate_up.order is not None or inputs.down.order is not None
    return _in_steps if has_order or _trains(inputs) or needs_gradient(inputs.weights) else None


def _trains(inputs: Moe) -> bool:
    biases = inputs.gate_up_bias, inputs.down_bias
    return needs_gradient(inputs.x, *inputs.gate_up, *inputs.down, *biases)


def _in_steps(inputs: Moe, own_gate: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """Each step here has a gradient. Rounding to the activations' format counts as the identity."""
    x, ids, experts, trains = inputs.x, inputs.ids, inputs.gate_up.shape[0], _trains(inputs)
    routing = Routing.of(ids, experts)

    def product(rows: Tensor, weight: Operand, after: tuple, kernel: KernelOption) -> Tensor:
        rows, weight = calibrated(rows, weight, inputs.activations)
        a = _rounded(rows, weight, inputs.activations, trains)
        grouped = GroupedProduct(a, weight.T, routing.offsets, (), after, None, x.dtype, kernel)
        return cast(Tensor, GROUPED_PRODUCT.without_autocast(grouped))

    # The gradient of a gather with repeats would be added up in no fixed order.
    rows = x[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1).index_select(0, routing.order)
    after = output_stages(inputs.gate_up_bias)
    after += () if own_gate else (inputs.stage(),)
    hidden = product(rows, inputs.gate_up, after, inputs.first_kernel)
    hidden = own_gate(hidden) if own_gate else hidden
    results = product(hidden, inputs.down, output_stages(inputs.down_bias), inputs.kernel)
    return weighted_sum(results, routing.rows, ids, inputs.weights, experts).to(x.dtype)


def _rounded(x: Tensor, weight: Operand, activations: str | None, trains: bool) -> Operand:
    name = QuantizeInput(activations).name_for(weight)
    name = _auto_format(weight.format.name, x.device) if name == "auto" else name
    if (format := sortable_format(weight, name)) is None:
        return Operand(RAW, x)
    if not trains:
        return quantized(x, format, weight)
    return Operand(RAW, rounded(x, format, x.dtype, weight) + (x - x.detach()))


@constant_when_traced
def _auto_format(stored: str, device: torch.device) -> str | None:
    return auto_format(FORMATS[stored], gpu_for(device))


_cast: Callable[[Moe], Moe] = casting("x", "gate_up", "down")
MOE = Op(
    "moe",
    Moe,
    prepare_moe,
    lambda inputs: inputs.x.new_empty(inputs.x.shape),
    check=check_moe,
    autocast=_cast,
    simplify=_simplify,
)
