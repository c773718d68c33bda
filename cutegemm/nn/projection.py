"""A linear layer as its operand, so that its parent can give the product more stages."""

from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from cutegemm.core.torch_private import has_hooks
from cutegemm.formats.descriptors import Format
from cutegemm.formats.operand import Operand, new_tuple
from cutegemm.formats.quantized import as_operand
from cutegemm.nn.linear import Linear
from cutegemm.nn.parameters import bias_in, layer_operands
from cutegemm.ops.gemm.arguments import Product
from cutegemm.ops.gemm.product import PRODUCT, output_stages
from cutegemm.ops.norm import early_format
from cutegemm.stages import QuantizeInput


def plain_class_of(module: Module) -> type[Module]:
    """Its class before any fusion. A module is slow to say that it lacks an attribute."""
    return cast(type[Module], getattr(type(module), "plain_class", type(module)))


class Projection(NamedTuple):
    b: Operand  # [K, N]
    bias: Tensor | None
    activations: str | None

    @staticmethod
    def of(layer: Module | None, like: Tensor) -> "Projection | None":
        """It gives None unless calling the layer on such an input would only multiply and add."""
        if layer is None or type(layer) not in (Linear, torch.nn.Linear) or has_hooks(layer):
            return None
        if type(layer) is Linear and (found := layer_operands(layer)):
            return Projection(found[0], bias_in(found[1]), layer.activations)
        if "bias" not in layer._parameters:  # it was replaced by a plain attribute
            return None
        weight, bias = layer._parameters.get("weight"), layer._parameters["bias"]
        if type(weight) is not Parameter or not (bias is None or type(bias) is Parameter):
            return None
        if weight.dtype != like.dtype or vars(layer).get("fp8_training"):
            return None
        return Projection(as_operand(weight).T, bias, None)

    def early_format(self, x: Tensor) -> Format | None:
        return early_format(x, self.b, self.activations)

    def run(self, a: Operand, dtype: torch.dtype, residual: Tensor | None = None) -> Tensor:
        before = (new_tuple(QuantizeInput, (self.activations,)),)
        after = output_stages(self.bias, None, residual)
        product = Product(a, self.b, before, after, None, None, dtype)
        return cast(Tensor, PRODUCT.without_autocast(product))
