"""`moe`, with its op and the form of it that has gradients."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, cast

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
from cutegemm.ops.declaration import Op, autocast, casting
from cutegemm.ops.gemm.fp8_mlp import FP8_MLP, Fp8Mlp
from cutegemm.ops.gemm.fp8_training import fp8_product
from cutegemm.ops.gemm.grouped import GROUPED_PRODUCT, GroupedProduct, by_groups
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
from cutegemm.ops.moe.routing import GATHER_TOKENS, WEIGHTED_SUM, GatherTokens, WeightedSum
from cutegemm.reference.moe import Routing
from cutegemm.stages import Gate, QuantizeInput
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
    fp8_training: bool | str = False,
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
        fp8_training: as in `linear`, for both products.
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
            fp8_training,
        )
    )


class Adapter(NamedTuple):
    """LoRA on a stack of experts, which adds `b @ a` to each one."""

    a: Tensor  # [E, rank, K]
    b: Tensor  # [E, N, rank], with the scaling in it


Adapters: TypeAlias = tuple[Sequence[Adapter], Sequence[Adapter]]  # of each product
OwnGate: TypeAlias = Callable[[Tensor], Tensor] | None


def moe_with(inputs: Moe, own_gate: OwnGate, adapters: Adapters) -> Tensor:
    """`moe` with adapters, or with a model's own function in place of the gate."""
    inputs = _cast(inputs) if is_any_autocast_enabled() else inputs
    check_moe(inputs._replace(activation="") if own_gate else inputs)
    return _in_steps(inputs, own_gate, adapters)


def _simplify(op: Op, inputs: Moe, is_direct: bool) -> Callable[[Moe], Tensor] | None:
    has_order = inputs.gate_up.order is not None or inputs.down.order is not None
    trains = inputs.fp8_training or _trains(inputs) or needs_gradient(inputs.weights)
    return _in_steps if has_order or trains else None


def _trains(inputs: Moe) -> bool:
    biases = inputs.gate_up_bias, inputs.down_bias
    return needs_gradient(inputs.x, *inputs.gate_up, *inputs.down, *biases)


def _in_steps(inputs: Moe, own_gate: OwnGate = None, adapters: Adapters = ((), ())) -> Tensor:
    """Each step here has a gradient. Rounding to the activations' format counts as the identity."""
    x, ids, experts = inputs.x, inputs.ids, inputs.gate_up.shape[0]
    factors = [factor for each in adapters for adapter in each for factor in adapter]
    trains = _trains(inputs) or needs_gradient(*factors)
    offsets, order, rows = Routing.of(ids, experts)

    def product(
        given: Tensor, weight: Operand, after: tuple, own: Sequence[Adapter], kernel: KernelOption
    ) -> Tensor:
        bounded, weight = calibrated(given, weight, inputs.activations)
        a = _rounded(bounded, weight, inputs.activations, trains)
        grouped = GroupedProduct(a, weight.T, offsets, (), after, None, x.dtype, kernel)
        if inputs.fp8_training:
            result = cast(Tensor, fp8_product(grouped, inputs.fp8_training))
        else:
            result = cast(Tensor, GROUPED_PRODUCT.without_autocast(grouped))
        for down, up in own:
            thin = by_groups(given, down.to(x.dtype).mT, offsets)
            result = result + by_groups(thin, up.to(x.dtype).mT.contiguous(), offsets)
        return result

    tokens = GATHER_TOKENS.run(GatherTokens(x, order, rows, ids, experts))
    is_bare = inputs.gate_up_bias is inputs.down_bias is None and not (own_gate or factors)
    stacks = inputs.gate_up, inputs.down
    is_gated = inputs.stage() == Gate(inputs.activation) and all(x.is_float for x in stacks)
    if inputs.fp8_training and is_bare and is_gated:
        options = inputs.activation, inputs.fp8_training, offsets
        results = FP8_MLP.run(Fp8Mlp(tokens, stacks[0].data, None, stacks[1].data, *options))
        return WEIGHTED_SUM.run(WeightedSum(results, rows, ids, inputs.weights, experts))
    # A gate in the product's stages takes its input in FP32, which FP8 training has no need of.
    if own_gate is None and (adapters[0] or inputs.fp8_training):
        own_gate = inputs.stage().reference
    after = output_stages(inputs.gate_up_bias) + (() if own_gate else (inputs.stage(),))
    hidden = product(tokens, inputs.gate_up, after, adapters[0], inputs.first_kernel)
    hidden, after = own_gate(hidden) if own_gate else hidden, output_stages(inputs.down_bias)
    results = product(hidden, inputs.down, after, adapters[1], inputs.kernel)
    return WEIGHTED_SUM.run(WeightedSum(results, rows, ids, inputs.weights, experts))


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


def _cast(inputs: Moe) -> Moe:
    """FP8 training quantises the weights from their own dtype."""
    return inputs._replace(x=autocast(inputs.x)) if inputs.fp8_training else _cast_all(inputs)


_cast_all: Callable[[Moe], Moe] = casting("x", "gate_up", "down")
MOE = Op(
    "moe",
    Moe,
    prepare_moe,
    lambda inputs: inputs.x.new_empty(inputs.x.shape),
    check=check_moe,
    autocast=_cast,
    simplify=_simplify,
)
