"""vLLM's linear layers, joined and sharded as vLLM wants them."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Parameter
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase

from cutegemm.formats.quantized import Matrix, Quantized, as_operand, as_quantized
from cutegemm.formats.slicing import in_one_format, join
from cutegemm.models.layer_calls import calls_of
from cutegemm.nn.linear import Linear
from cutegemm.nn.projection import Projection
from cutegemm.vllm.source import Source, part_of

# Latent attention and its indexer read these layers' weights by multiplying an identity matrix,
# whose ones a calibrated scale would round or clip.
ABSORBED = ("kv_b_proj", "wk", "weights_proj")


class CutegemmLinearMethod(LinearMethodBase):
    """`names` are those of the file's layers that vLLM joins into this one."""

    def __init__(self, source: Source, prefix: str, names: list[str]) -> None:
        self.source, self.prefix, self.names = source, prefix, names
        self.tensors: dict[Hashable, dict[str, Tensor]] = defaultdict(dict)  # by vLLM's shard id

    def create_weights(
        self,
        layer: Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: Callable[..., None],
        **others: object,
    ) -> None:
        self.shape = sum(output_partition_sizes), input_size_per_partition
        self.whole_k, self.dtype, self.place = input_size, params_dtype, weight_loader
        self.source.declare(layer, self.keep)

    def keep(self, start: str, name: str, tensor: Tensor, shard: Hashable = None) -> None:
        self.tensors[shard][name] = tensor

    def process_weights_after_loading(self, layer: Module) -> None:
        if hasattr(layer, "cutegemm"):
            return
        device = cast(Tensor, layer.weight).device
        if self.source.is_dummy:
            weights: list[Matrix] = [torch.randn(self.shape, device=device) / self.shape[1]]
        else:
            weights = _joined(self._own_rows(device))
        layer.register_buffer("cutegemm_columns", None, persistent=False)
        if self.shape[1] != self.whole_k and not self.source.is_dummy:
            weights = [self._own_columns(layer, x) for x in weights]
        parts = ModuleList()
        for weight in (self.source.finished(self.prefix, x, self.dtype) for x in weights):
            activations = self._activations_beside(weight)
            parts.append(Linear.from_weight(weight, activations=activations, dtype=self.dtype))
        self.source.forget(layer)
        self.tensors.clear()
        layer.cutegemm = parts.requires_grad_(False)
        if len(parts) == 1 and type(parts[0].weight) is Parameter:
            layer.weight = parts[0].weight  # some models read a router's weight themselves
        bias = None if getattr(layer, "skip_bias_add", False) or len(parts) > 1 else layer.bias
        calls = [call for part in parts for call in calls_of(part)]
        self.source.warm_up(
            call._replace(options=call.options | {"bias": x})
            for call in calls
            for x in (None, bias)
        )

    def apply(self, layer: Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if (columns := layer.cutegemm_columns) is not None:
            x = tensor_model_parallel_all_gather(x).index_select(-1, columns)
        parts = [
            cast(Projection, Projection.of(part, x)) for part in cast(ModuleList, layer.cutegemm)
        ]
        if len(parts) == 1:
            return Projection(parts[0].b, bias, parts[0].activations).run(as_operand(x), x.dtype)
        result = torch.cat([part.run(as_operand(x), x.dtype) for part in parts], -1)
        return result if bias is None else result + bias

    def _activations_beside(self, weight: Matrix) -> str | None:
        if not isinstance(weight, Quantized):
            return None
        is_absorbed = self.prefix.rpartition(".")[2] in ABSORBED
        if is_absorbed and weight.parts.input_amax is not None:
            return None
        return self.source.activations

    def _own_rows(self, device: torch.device) -> list[Matrix]:
        """vLLM's own loader shards each part's row numbers, which shows where its rows go."""
        pieces = {}
        for shard, tensors in self.tensors.items():
            weight = self.source.read(name := self._name_of(shard), tensors, device)
            if weight.shape[1] != self.whole_k:
                raise ValueError(
                    f"{name} has K={weight.shape[1]}, but the model has {self.whole_k}."
                )
            numbers = self._placed(weight.shape[0], self.shape[0], "output_dim", shard)
            places = numbers.nonzero().flatten()
            rows = numbers[places] - 1
            seams = ((rows.diff() != 1) | (places.diff() != 1)).nonzero().flatten() + 1
            for start, stop in pairwise([0, *seams.tolist(), len(rows)]) if len(rows) else ():
                first = int(rows[start])
                pieces[int(places[start])] = part_of(
                    name, weight, slice(first, first + stop - start)
                )
        if (count := sum(x.shape[0] for x in pieces.values())) != self.shape[0]:
            raise ValueError(
                f"The checkpoint has {count} of the {self.shape[0]} rows of {self.prefix}. Check "
                "that it is whole, and that its config describes this model."
            )
        return [pieces[place] for place in sorted(pieces)]

    def _own_columns(self, layer: Module, weight: Matrix) -> Matrix:
        first = int(self._placed(self.whole_k, self.shape[1], "input_dim")[0]) - 1
        columns = slice(first, first + self.shape[1])
        if isinstance(weight, Quantized) and weight.order is not None:
            # A rank's own inputs lie in all the groups, so it takes whole groups of all the inputs.
            layer.cutegemm_columns = weight.order[columns].clone()
            weight = as_quantized(weight.parts._replace(order=None))
        return part_of(self.prefix, weight, slice(None), columns)

    def _placed(self, whole: int, own: int, dimension: str, shard: Hashable = None) -> Tensor:
        """For each of this rank's places, the number from 1 of what goes there, or else 0."""
        numbers = Parameter(torch.zeros(own, dtype=torch.int64, device="cpu"), requires_grad=False)
        vars(numbers)[dimension] = 0
        self.place(
            numbers, torch.arange(1, whole + 1, device="cpu"), *[shard] * (shard is not None)
        )
        return numbers.data

    def _name_of(self, shard: Hashable) -> str:
        index = "qkv".index(shard) if shard in ("q", "k", "v") else shard
        if not isinstance(index, int) or index >= len(self.names):
            return self.prefix
        return f"{self.prefix.rpartition('.')[0]}.{self.names[index]}"


def _joined(weights: list[Matrix]) -> list[Matrix]:
    """One weight where a format holds them all. They take one input, so the widest range serves."""
    if len(weights) == 1:
        return weights
    if all(isinstance(x, Tensor) for x in weights):
        return [torch.cat(cast(list[Tensor], weights))]
    if not all(isinstance(x, Quantized) for x in weights):
        return weights
    parts = [cast(Quantized, x).parts for x in weights]
    if all(x.input_amax is not None for x in parts):
        amax = torch.stack([cast(Tensor, x.input_amax) for x in parts]).amax()
        parts = [x._replace(input_amax=amax) for x in parts]
    whole = join(in_one_format(parts), 0)
    return weights if whole is None else [as_quantized(whole)]
