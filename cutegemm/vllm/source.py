"""Where the plugin's layers get their weights.

vLLM wants each tensor declared before it opens a file, but only the file shows what a layer has. So
a layer declares an empty parameter for every name that is read, and keeps what vLLM hands to each.
Those tensors map the file. Once it has them all, our readers make a weight of them.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from cutegemm.formats.checkpoints import files
from cutegemm.formats.checkpoints.config import Config
from cutegemm.formats.checkpoints.schemes import PARTS
from cutegemm.formats.descriptors import find_format
from cutegemm.formats.numeric import FLOATS
from cutegemm.formats.quantized import Matrix, Quantized, as_quantized
from cutegemm.models.warmup import warm_up_calls
from cutegemm.nn import swap
from cutegemm.nn.calls import Call
from cutegemm.nn.linear import convert

DEFAULTS = {
    "format": None,
    "activations": "auto",
    "skip": (),
    "group_size": None,
    "symmetric": True,
}
EXAMPLE = """--additional-config '{"cutegemm": {"format": "fp8_block"}}'"""


class Source:
    """`options` are the user's, and mean what they do in `from_pretrained`."""

    def __init__(
        self, config: Config, options: Mapping[str, object], is_dummy: bool, most_rows: int
    ) -> None:
        if not isinstance(options, Mapping) or options.keys() - DEFAULTS.keys():
            raise ValueError(
                f"cutegemm's options are {', '.join(DEFAULTS)}, not {options!r}. Pass {EXAMPLE}."
            )
        chosen: dict = DEFAULTS | dict(options)
        self.config, self.is_dummy = config, is_dummy
        self.format, self.activations = chosen["format"], chosen["activations"]
        self.group_size, self.symmetric = chosen["group_size"], chosen["symmetric"]
        self.skip = [chosen["skip"]] if isinstance(chosen["skip"], str) else list(chosen["skip"])
        self.k_multiple = find_format(self.format, self.group_size).k_multiple if self.format else 1
        if self.format and config.scheme and not is_dummy:
            raise ValueError(
                f"The checkpoint is quantised already. Leave out the format {self.format!r}, or "
                "serve the 16-bit model."
            )
        self.most_rows = most_rows
        self.warm: set[Hashable] = set()

    def declare(
        self, layer: Module, keep: Callable[..., object], start: str = "", more: Iterable[str] = ()
    ) -> None:
        """vLLM will call `keep(start, name, tensor, ...)` with each tensor that the file has."""
        for name in (*PARTS, *self.config.names, *more):

            def weight_loader(
                param: Parameter,
                loaded_weight: Tensor,
                *ids: object,
                name: str = name,
                **named: object,
            ) -> object:
                # A loader that reads to the GPU reuses its buffers.
                return keep(start, name, loaded_weight.cpu(), *ids, **named)

            parameter = Parameter(torch.empty(0), requires_grad=False)
            vars(parameter)["weight_loader"] = weight_loader
            layer.register_parameter(start + name, parameter)

    def forget(self, layer: Module, start: str = "", more: Iterable[str] = ()) -> None:
        """It keeps `weight`, which vLLM reads for a layer's device and dtype."""
        for name in {*PARTS, *self.config.names, *more} - {"weight"}:
            delattr(layer, start + name)
        vars(getattr(layer, f"{start}weight")).pop("weight_loader")

    def read(self, name: str, tensors: Mapping[str, Tensor], device: torch.device) -> Matrix:
        state = {f"{name}.{leaf}": x.to(device) for leaf, x in tensors.items()}
        if (found := files.combine(state, self.config).get(f"{name}.weight")) is None:
            raise ValueError(f"The checkpoint lacks {name}.weight. Check that it is whole.")
        weight = files.value_of(found)
        if isinstance(weight, Tensor) and weight.dtype not in FLOATS:
            raise ValueError(f"{name}.weight is {weight.dtype}, with no scale that is read.")
        return weight

    def finished(self, name: str, weight: Matrix, dtype: torch.dtype) -> Matrix:
        """A rank's own copy of its part, which is quantised if the user asked for that."""
        if isinstance(weight, Quantized):
            copy = weight.parts.copied(lambda x: x.clone(memory_format=torch.contiguous_format))
            return as_quantized(copy)
        is_kept = swap.matches(name, self.skip) or name.rpartition(".")[2] in swap.ROUTER_NAMES
        if not self.format or is_kept or weight.shape[-1] % self.k_multiple:
            return weight.to(dtype, copy=True).contiguous()
        return convert(weight.to(dtype), self.format, self.group_size, self.symmetric)

    def warm_up(self, calls: Iterable[Call], rows_per_token: int = 1) -> None:
        """Builds a new kind of layer's kernels in parallel, before vLLM captures any graph."""
        new = {key: call for call in calls if (key := call.key()) not in self.warm}
        self.warm.update(new)
        warm_up_calls(new.values(), self.most_rows * rows_per_token)


def part_of(name: str, weight: Matrix, rows: slice, columns: slice = slice(None)) -> Matrix:
    try:
        return cast(Matrix, weight[rows, columns])
    except ValueError as error:
        raise ValueError(
            f"{name} cannot be shared among these ranks. {error} Use a smaller "
            "--tensor-parallel-size, or for experts --enable-expert-parallel."
        ) from None
