"""`cutegemm.nn.Linear`, and how to recognise the linear layers of a model."""

from typing import cast

import torch
from torch import Tensor, float32
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from cutegemm.core.checks import has_dtensor
from cutegemm.core.gemm import Stage
from cutegemm.core.torch_private import guard_as_builtin, is_any_autocast_enabled
from cutegemm.formats.descriptors import find_format
from cutegemm.formats.numeric import FLOATS
from cutegemm.formats.operand import Operand, new_tuple
from cutegemm.formats.quantized import Matrix, Quantized, as_operand
from cutegemm.migrations.layers import upgrade_layer
from cutegemm.nn import shared_input
from cutegemm.nn.holder import WeightHolder
from cutegemm.nn.parameters import Parameters, layer_operands
from cutegemm.nn.shards import quantized_shard
from cutegemm.nn.weight import QuantizedWeight, is_whole, wrap
from cutegemm.ops.declaration import autocast, is_under_autocast
from cutegemm.ops.gemm import sharded
from cutegemm.ops.gemm.arguments import Product
from cutegemm.ops.gemm.fp8_training import check_recipe, check_sizes
from cutegemm.ops.gemm.linear import linear
from cutegemm.ops.gemm.product import PRODUCT, output_stages
from cutegemm.ops.quantize import check_symmetric, quantize
from cutegemm.stages.quantize import AUTO, QuantizeInput


@guard_as_builtin
class Linear(WeightHolder, torch.nn.Linear):
    """A `torch.nn.Linear` that runs `cutegemm.linear`, and maps `[..., K]` to `[..., N]`.

    Args:
        in_features: K.
        out_features: N.
        bias: whether it has a bias.
        device: the device of its tensors.
        dtype: the dtype of the bias and of the weight. A quantised weight shows its values in it.
        format: the format to freeze the weight in. With None, the weight is a usual parameter.
        activations: the format to quantise each input to, as in `cutegemm.linear`.
        fp8_training: whether an unquantised weight trains in FP8, as in `cutegemm.linear`.

    Example:
        >>> layer = cutegemm.nn.Linear(512, 256, dtype=torch.bfloat16, format="nvfp4")
        >>> layer(torch.randn(16, 512, dtype=torch.bfloat16)).shape
        torch.Size([16, 256])
    """

    # The class that `quantize_model` replaced, and that `dequantize_model` restores.
    plain_class: type[torch.nn.Module] = torch.nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str | None = None,
        activations: str | None = "auto",
        fp8_training: bool | str = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._parameters = self._parameters  # see `__setattr__`
        check_recipe(fp8_training)
        self.activations, self.fp8_training = activations, fp8_training
        self.set_weight(
            self.weight if format is None else convert(self.weight, format), self.weight.dtype
        )

    @classmethod
    def from_weight(
        cls,
        weight: Tensor | Quantized,
        bias: Tensor | None = None,
        *,
        activations: str | None = "auto",
        fp8_training: bool | str = False,
        dtype: torch.dtype | None = None,
    ) -> "Linear":
        """Makes a layer around an existing weight, which is copied only if it is not contiguous.

        Args:
            weight: `[N, K]`, a tensor or a `Quantized`.
            bias: `[N]`.
            activations: as in the constructor.
            fp8_training: as in the constructor.
            dtype: that of a quantised weight's values. The default is the bias's, or torch's.

        Example:
            >>> Linear.from_weight(cutegemm.quantize(torch.randn(256, 512), "fp8_block"))
            Linear(in_features=512, out_features=256, bias=False, format=fp8_block)
        """
        if len(weight.shape) != 2 or (isinstance(weight, Quantized) and weight.transposed):
            raise ValueError(f"weight has shape {list(weight.shape)}. Pass [N, K], with no .T.")
        self = cls(weight.shape[1], weight.shape[0], False, "meta", fp8_training=fp8_training)
        self.activations = activations
        self.set_weight(weight, dtype or getattr(bias, "dtype", None))
        self.bias = bias if bias is None else _as_parameter(bias)  # type: ignore[assignment]
        return self

    @property
    def operand(self) -> Tensor | Quantized:
        """The weight as `cutegemm.linear` takes it. A `Quantized` shares the weight's memory."""
        return self.matrix("weight")

    def weight_names(self) -> tuple[str, ...]:
        return ("weight",)

    def forward(self, input: Tensor) -> Tensor:
        """It reads the weight on each call, so nothing outlives a change to it."""
        if (found := layer_operands(self)) is None:
            return self._forward_unquantized(input)
        product = layer_product(input, found[0], self.activations, found[1])
        shared = None if is_dynamo_compiling() else shared_input.current.get()
        if shared and self in shared.layers:
            product = shared.with_quantized_input(product)
        return PRODUCT.without_autocast(product)  # type: ignore[return-value]

    def _forward_unquantized(self, input: Tensor) -> Tensor:
        weight, out_dtype = self.weight, None
        if has_dtensor(weight):
            return self._forward_sharded(input)
        if input.dtype != weight.dtype and not is_under_autocast(input):
            input, out_dtype = input.to(weight.dtype), input.dtype
        return linear(input, weight, self.bias, fp8_training=self.fp8_training, out_dtype=out_dtype)

    def _forward_sharded(self, input: Tensor) -> Tensor:
        """As in torch's own layer, a split of K gives partial sums, for the caller to reduce."""

        def multiply(x: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
            if not is_whole(weight := b.mT):
                x = x if self.fp8_training or is_any_autocast_enabled() else x.to(b.dtype)
                return linear(x, weight, fp8_training=self.fp8_training, out_dtype=dtype)
            product = layer_product(x, weight.stored(True), self.activations, ())
            return cast(Tensor, PRODUCT.without_autocast(product._replace(out_dtype=dtype)))

        input = autocast(input)
        operands = as_operand(input), as_operand(self.weight).T
        product = Product(*operands, (), output_stages(self.bias), out_dtype=input.dtype)
        return sharded.distributed(multiply, product, reduces=False)

    def extra_repr(self) -> str:
        shard = quantized_shard(self.weight)
        weight = self.operand if shard is None else shard.whole()
        suffix = f", format={weight.format}" if isinstance(weight, Quantized) else ""
        return super().extra_repr() + suffix

    def set_weight(self, weight: Tensor | Quantized, dtype: torch.dtype | None = None) -> None:
        """Makes this the layer's weight, once it is known to suit the layer's options."""
        if not (isinstance(weight, Quantized) or type(weight) is QuantizedWeight):
            QuantizeInput(self.activations).name_for(as_operand(weight))  # raises unless they pair
            check_sizes(self.fp8_training, *weight.shape)
            self.weight = _as_parameter(weight)
        elif self.fp8_training or (isinstance(weight, Quantized) and weight.scale is None):
            raise ValueError("A frozen weight needs a scaled format, and no fp8_training.")
        else:
            self.hold("weight", weight, dtype if isinstance(weight, Quantized) else None)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "_parameters":
            if not isinstance(value, Parameters):
                value = Parameters(cast(dict, value), self)
            self._mirror = value.mirror
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, object]:
        return {name: x for name, x in super().__getstate__().items() if name != "_mirror"}

    def __setstate__(self, state: dict[str, object]) -> None:
        upgrade_layer(state, lambda *arguments: QuantizedWeight(wrap(*arguments)))
        super().__setstate__(state)
        self._parameters = self._parameters


def layer_product(
    input: Tensor, b: Operand, activations: str | None, after: tuple[Stage, ...]
) -> Product:
    """A quantised weight takes 16-bit activations, and the result has the dtype of the input."""
    if is_any_autocast_enabled():
        input = autocast(input)
    if (out_dtype := input.dtype) is float32:
        input = input.bfloat16()
    a = as_operand(input)
    before = AUTO if activations == "auto" else (new_tuple(QuantizeInput, (activations,)),)
    return new_tuple(Product, (a, b, before, after, None, None, out_dtype, "fp32", False, None))


def convert(
    weight: Tensor, format: str, group_size: int | None = None, symmetric: bool = True
) -> Tensor | Quantized:
    """A weight in a scaled format, or in a plain float one."""
    kind = find_format(format, group_size, weight.shape[-1])
    check_symmetric(kind, symmetric)
    weight = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight
    if kind.scale_dtypes:
        return quantize(weight, format, group_size=group_size, symmetric=symmetric)
    if kind.dtypes[0] not in FLOATS:
        raise ValueError(f"{format} has no scale, which a weight needs. Use {format}_row.")
    return weight.to(kind.dtypes[0])


def compute_dtype(x: Tensor, weight: Tensor | Quantized) -> torch.dtype:
    """A quantised weight takes 16-bit activations."""
    if isinstance(weight, Tensor):
        return weight.dtype
    return torch.bfloat16 if x.dtype == torch.float32 else x.dtype


def _as_parameter(x: Tensor) -> Parameter:
    is_one = isinstance(x, Parameter) and x.is_contiguous()
    return x if is_one else Parameter(x.detach().contiguous(), x.requires_grad)  # type: ignore[return-value]


def is_linear(module: torch.nn.Module) -> bool:
    """A subclass may do more than multiply, or have its weight read by its parent."""
    is_falcon = is_from_transformers(type(module), "FalconLinear")  # which only multiplies
    return type(module) in (torch.nn.Linear, Linear) or is_falcon or is_transposed(module)


def is_transposed(module: torch.nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer with a weight of `[K, N]`."""
    return is_conv1d(type(module))


def is_conv1d(kind: type) -> bool:
    return is_from_transformers(kind, "Conv1D")


def is_from_transformers(kind: type, name: str) -> bool:
    return kind.__name__ == name and kind.__module__.startswith("transformers.")


def weight_of(layer: torch.nn.Module) -> Matrix:
    """The weight of a linear layer, as `[N, K]`."""
    if isinstance(layer, Linear):
        return layer.operand
    weight = cast(Tensor, layer.weight)
    return weight.T if is_transposed(layer) else weight
