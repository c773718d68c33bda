"""Each kind of call that a model's layers make."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module

from cutegemm.formats.quantized import Matrix, Quantized, as_operand, as_quantized
from cutegemm.nn.calls import Call
from cutegemm.nn.experts import Experts, Gate, run_experts
from cutegemm.nn.fusion import Fused
from cutegemm.nn.gated_mlp import Halves, fused_layers
from cutegemm.nn.holder import WeightHolder
from cutegemm.nn.linear import Linear, compute_dtype, weight_of
from cutegemm.nn.lora import LoRALinear
from cutegemm.ops.gemm.linear import linear
from cutegemm.ops.lora.linear import lora_linear
from cutegemm.ops.moe.fused import Moe


def calls_of(layer: Module) -> Iterator[Call]:
    if isinstance(layer, Fused):
        yield from layer.calls()
    if isinstance(layer, Fused) and (names := layer.gated_mlp):
        if halves := fused_layers(layer, names):
            gate = as_quantized(halves.gate.T.typed())
            up = as_quantized(halves.up.T.typed()) if halves.up else None
            options: dict[str, object] = {
                "activations": halves.activations,
                "activation": halves.activation,
            }
            dtype = cast(Tensor, layer.get_submodule(names.gate).weight).dtype
            yield Call(_gated, gate, (up, halves.gate_bias, halves.up_bias), options, dtype)
    if isinstance(layer, Experts):
        dtype = compute_dtype(next(layer.parameters()), layer.matrix(layer.weight_names()[0]))
        choices = layer.gate(), layer.activations, layer.is_gpt_oss()
        yield experts_call(layer, layer.biases(), *choices, dtype)
    if not isinstance(layer, Linear | LoRALinear):
        return
    base = layer if isinstance(layer, Linear) else layer.base_layer
    weight, like = weight_of(base), cast(Tensor, base.weight)
    dtype = compute_dtype(like, weight)
    if isinstance(layer, LoRALinear):
        for name, down in layer.lora_A.items():
            matrices = cast(tuple[Tensor, ...], (down.weight, layer.lora_B[name].weight))
            scaling = layer.scaling[name]
            activations = base.activations if isinstance(weight, Quantized) else None
            options = {"scaling": scaling, "bias": base.bias, "activations": activations}
            yield Call(lora_linear, weight, matrices, options, dtype)
    else:
        options = {"activations": layer.activations, "fp8_training": layer.fp8_training}
        yield Call(
            linear, weight, (), {**options, "bias": base.bias, "out_dtype": like.dtype}, dtype
        )


def experts_call(
    holder: WeightHolder,
    biases: tuple[Tensor | None, Tensor | None],
    gate: Gate,
    activations: str | None,
    interleaved: bool,
    dtype: torch.dtype,
) -> Call:
    first, second = map(holder.matrix, holder.weight_names())
    options: dict = {"gate": gate, "activations": activations, "interleaved": interleaved}
    return Call(_experts, first, (second, *biases), options, dtype)


def _gated(
    x: Tensor,
    gate: Quantized,
    up: Quantized | None,
    *biases: Tensor | None,
    activations: str | None,
    activation: str,
) -> Tensor:
    """What a fused MLP runs before its last layer."""
    other = None if up is None else up.parts.T
    return Halves(gate.parts.T, other, biases[0], biases[1], activations, activation).run(x)


def _experts(
    x: Tensor,
    first: Matrix,
    second: Matrix,
    *biases: Tensor | None,
    gate: Gate,
    activations: str | None,
    interleaved: bool,
) -> Tensor:
    """Only the number of rows decides the kernels, so each row stands for one pair."""
    ids, weights = x.new_zeros(len(x), 1, dtype=torch.int64), x.new_ones(len(x), 1)
    stacks = as_operand(first), as_operand(second), biases[0], biases[1]
    return run_experts(Moe(x, ids, weights, *stacks, "", interleaved, activations), gate)
