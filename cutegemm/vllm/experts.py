"""vLLM's routed experts, through `moe`. vLLM runs the router, any shared experts and the sums."""

from collections import defaultdict
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts

from cutegemm.core.gemm import OAI_ALPHA, OAI_LIMIT
from cutegemm.formats.checkpoints.experts import joined
from cutegemm.formats.quantized import Matrix, Quantized, as_operand
from cutegemm.models.layer_calls import experts_call
from cutegemm.nn.experts import run_experts
from cutegemm.nn.holder import WeightHolder
from cutegemm.ops.moe.fused import Moe
from cutegemm.vllm.source import Source, part_of

ACTIVATIONS = {
    "silu": "swiglu",
    "gelu_tanh": "geglu",
    "swigluoai": "swiglu_oai",  # whose rows of the gate alternate with those of "up"
    "swigluoai_uninterleave": "swiglu_oai",
    **{f"{name}_no_mul": name for name in ("silu", "gelu", "gelu_tanh", "relu2")},
}
STACKS = {"w13_": "gate_up", "w2_": "down"}  # by the start of vLLM's names


class Stacks(WeightHolder):
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def weight_names(self) -> tuple[str, ...]:
        return tuple(STACKS.values())


class CutegemmMoEMethod(FusedMoEMethodBase):
    def __init__(self, moe: FusedMoEConfig, source: Source, prefix: str) -> None:
        super().__init__(moe)
        self.source, self.prefix = source, prefix
        # By the start of the name, the shard and the expert. gpt-oss has only the first of those.
        self.tensors: dict[tuple, dict[str, Tensor]] = defaultdict(dict)

    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **others: object,
    ) -> None:
        self.sizes = num_experts, hidden_size, intermediate_size_per_partition
        self.dtype, name = params_dtype, layer.activation.value
        self.activation, self.interleaved = ACTIVATIONS.get(name, ""), name == "swigluoai"
        usual = (OAI_LIMIT, OAI_ALPHA, 1.0) if self.activation == "swiglu_oai" else (None,) * 3
        given = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
        is_usual = all(x in (None, y) for x, y in zip(given, usual, strict=True))
        if not (self.activation and is_usual):
            raise ValueError(
                f"{self.prefix} has the activation {name} with the parameters {given}, which "
                "cutegemm lacks. Serve this model without --quantization cutegemm."
            )
        is_mxfp4 = self.source.config.scheme.get("quant_method") == "mxfp4"
        if self.interleaved and not (is_mxfp4 or self.source.is_dummy):
            raise ValueError("vLLM hands over gpt-oss's experts only from its MXFP4 checkpoint.")
        for start in STACKS:
            self.source.declare(layer, self.keep, start, ["bias"])

    def keep(
        self,
        start: str,
        name: str,
        tensor: Tensor,
        weight_name: str = "",
        shard_id: str | None = None,
        expert_id: int | None = None,
        return_success: bool = False,
    ) -> bool:
        self.tensors[start, shard_id, expert_id][name] = tensor
        return True

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if hasattr(layer, "cutegemm"):
            return
        stacks, device = Stacks(), layer.w2_weight.device
        for start, name in STACKS.items():
            weight, bias = self._stack(layer, start, device)
            weight = self.source.finished(self.prefix, weight, self.dtype)
            if isinstance(weight, Quantized):
                stacks.activations = self.source.activations
                stacks.hold(name, weight, self.dtype)
            else:
                stacks.register_parameter(name, Parameter(weight, requires_grad=False))
            bias = None if bias is None else bias.to(device, self.dtype, copy=True).contiguous()
            stacks.register_buffer(f"{name}_bias", bias)
            self.source.forget(layer, start, ["bias"])
        self.tensors.clear()
        layer.cutegemm = stacks
        options = self.activation, stacks.activations, self.interleaved
        call = experts_call(stacks, (stacks.gate_up_bias, stacks.down_bias), *options, self.dtype)
        self.source.warm_up([call], layer.top_k)

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Module | None = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        if layer.expert_map is not None:  # it has -1 for another rank's expert, which `moe` skips
            topk_ids = layer.expert_map[topk_ids].masked_fill(topk_ids < 0, -1)
        if layer.apply_router_weight_on_input:  # vLLM allows that only with one expert to a token
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        stacks = cast(Stacks, layer.cutegemm)
        first, second = (as_operand(stacks.matrix(name)) for name in STACKS.values())
        options = stacks.gate_up_bias, stacks.down_bias, "", self.interleaved, stacks.activations
        return run_experts(Moe(x, topk_ids, topk_weights, first, second, *options), self.activation)

    def _stack(
        self, layer: RoutedExperts, start: str, device: torch.device
    ) -> tuple[Matrix, Tensor | None]:
        """This rank's `[E, N, K]`, and its bias."""
        (count, hidden, inner), is_down = self.sizes, start == "w2_"
        shards = ["w2"] if is_down else ["w1", "w3"][: 1 + self.moe.is_act_and_mul]
        if self.source.is_dummy:
            shape = (hidden, inner) if is_down else (len(shards) * inner, hidden)
            return torch.randn(count, *shape, dtype=self.dtype, device=device) / hidden, None
        if whole := self.tensors.get((start, None, None)):  # which the model has sharded already
            bias = whole.pop("bias", None)
            return self.source.read(f"{self.prefix}.{STACKS[start]}_proj", whole, device), bias
        places = range(count) if layer.expert_map is None else layer.expert_map.tolist()
        own = sorted((place, expert) for expert, place in enumerate(places) if place >= 0)
        experts = [[self._part(layer, start, x, i, device) for x in shards] for _, i in own]
        if all(isinstance(x, Tensor) for each in experts for x in each):
            return torch.stack([torch.cat(cast(list[Tensor], each)) for each in experts]), None
        if (stack := joined(experts)) is None:
            raise ValueError(
                f"No one format holds all the experts of {self.prefix}, as when they have "
                "activation ordering. Use a checkpoint without it."
            )
        return stack, None

    def _part(
        self, layer: RoutedExperts, start: str, shard: str, expert: int, device: torch.device
    ) -> Matrix:
        leaves = {"w1": "gate", "w3": "up", "w2": "down"}
        name = f"{self.prefix}.{expert}.{getattr(layer, f'ckpt_{leaves[shard]}_proj_name')}"
        tensors = self.tensors.get((start, shard, expert), {})
        if "bias" in tensors and tensors.pop("bias").any():  # GPTQ writes biases of zeros
            raise ValueError(f"{name} has a bias, which only gpt-oss's experts may have here.")
        weight, inner = self.source.read(name, tensors, device), self.sizes[2]
        own = slice(self.moe.tp_rank * inner, (self.moe.tp_rank + 1) * inner)
        return part_of(name, weight, *((slice(None), own) if shard == "w2" else (own,)))
