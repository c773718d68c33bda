"""A linear layer as its operand, so that its parent can give the product more stages."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from cutegemm.core.gemm import MAX_INPUT_ROWS
from cutegemm.core.torch_private import has_hooks
from cutegemm.formats.descriptors import Format
from cutegemm.formats.operand import Operand, new_tuple
from cutegemm.formats.quantized import as_operand
from cutegemm.nn.linear import Linear
from cutegemm.nn.parameters import bias_in, layer_operands
from cutegemm.ops.gemm.arguments import Product
from cutegemm.ops.gemm.product import PRODUCT, output_stages
from cutegemm.ops.norm import early_format
from cutegemm.stages.quantize import AUTO, QuantizeInput

LINEAR_TYPES = Linear, torch.nn.Linear
FEW_ROWS = 16  # up to this many, a quantiser's launch costs what 8-bit activations would gain


def plain_class_of(module: Module) -> type[Module]:
    """Its class before any fusion. A module is slow to say that it lacks an attribute."""
    return getattr(kind := type(module), "plain_class", kind)


class Projection(NamedTuple):
    b: Operand  # [K, N]
    bias: Tensor | None
    activations: str | None

    @staticmethod
    def of(layer: Module | None, like: Tensor) -> "Projection | None":
        """It gives None unless calling the layer on such an input would only multiply and add."""
        if layer is None or type(layer) not in LINEAR_TYPES or has_hooks(layer):
            return None
        if type(layer) is Linear and (found := layer_operands(layer)):
            b, after = found
            return new_tuple(Projection, (b, bias_in(after), layer.activations))
        if "bias" not in layer._parameters:  # it was replaced by a plain attribute
            return None
        weight, bias = layer._parameters.get("weight"), layer._parameters["bias"]
        if type(weight) is not Parameter or not (bias is None or type(bias) is Parameter):
            return None
        if weight.dtype != like.dtype or vars(layer).get("fp8_training"):
            return None
        return new_tuple(Projection, (as_operand(weight).T, bias, None))

    def early_format(self, x: Tensor) -> Format | None:
        return early_format(x, self.b, self.activations)

    def after_kernel(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """For an input that no norm has quantised. A few rows skip a launch that only rounds."""
        own = self
        if MAX_INPUT_ROWS < x.numel() // x.shape[-1] <= FEW_ROWS:
            is_open = self.activations == "auto" and self.b.input_format is None
            own = Projection(self.b, self.bias, None) if is_open else self
        return own.run(as_operand(x), x.dtype, residual)

    def run(self, a: Operand, dtype: torch.dtype, residual: Tensor | None = None) -> Tensor:
        b, bias, activations = self
        before = AUTO if activations == "auto" else (new_tuple(QuantizeInput, (activations,)),)
        fields = a, b, before, output_stages(bias, None, residual), None, None, dtype
        product = new_tuple(Product, (*fields, "fp32", False, None))
        return PRODUCT.without_autocast(product)  # type: ignore[return-value]
