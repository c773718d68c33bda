"""A linear layer as its operand, so that its parent can give the product more stages."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from cutegemm.core.gemm import MAX_INPUT_ROWS
from cutegemm.core.norm import PostNorm
from cutegemm.core.torch_private import has_hooks
from cutegemm.dispatch.launch import gpu_for
from cutegemm.formats.descriptors import FORMATS, Format
from cutegemm.formats.operand import Operand, new_tuple
from cutegemm.formats.quantized import as_operand
from cutegemm.nn.linear import Linear
from cutegemm.nn.parameters import bias_in, layer_operands
from cutegemm.ops.gemm.arguments import Product
from cutegemm.ops.gemm.product import PRODUCT, output_stages
from cutegemm.ops.norm import early_format, normalized_input
from cutegemm.stages import RmsNorm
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

    @property
    def is_free(self) -> bool:
        """Whether neither the user nor a checkpoint has named the format of its input."""
        return self.activations == "auto" and self.b.input_format is None

    def normalized(self, x: Tensor, norm: RmsNorm, post_norm: tuple[PostNorm, ...] = ()) -> Operand:
        """Its input, from a norm's kernel."""
        format = early_format(x, self.b, self.activations)
        return normalized_input(x, norm, format, self.b, post_norm)

    def format_in_groups(self, x: Tensor) -> Format | None:
        """The format in which the kernel that computes its input, with the rows of `x`, writes it.

        That kernel never holds a whole row, so a free choice of row scales becomes groups.
        """
        if x.numel() <= FEW_ROWS * x.shape[-1]:
            return None
        format = early_format(x, self.b, self.activations)
        if format is FORMATS["fp8_row"] and self.is_free:
            return FORMATS["fp8_group"]
        return format if format and format.group else None

    def after_kernel(self, a: Operand, dtype: torch.dtype, residual: Tensor | None) -> Tensor:
        """For an input that no norm has quantised. A few rows skip a launch that only rounds."""
        x, own = a.data, self
        if (rows := x.numel() // x.shape[-1]) <= FEW_ROWS and self.is_free and not a.is_quantized:
            is_in_gemm = rows <= MAX_INPUT_ROWS and gpu_for(x.device).arch == "sm90"
            format = early_format(x, self.b, self.activations) if is_in_gemm else None
            own = new_tuple(Projection, (self.b, self.bias, format and "fp8_group"))
        return own.run(a, dtype, residual)

    def run(self, a: Operand, dtype: torch.dtype, residual: Tensor | None = None) -> Tensor:
        b, bias, activations = self
        before = AUTO if activations == "auto" else (new_tuple(QuantizeInput, (activations,)),)
        fields = a, b, before, output_stages(bias, None, residual), None, None, dtype
        product = new_tuple(Product, (*fields, "fp32", False, None))
        return PRODUCT.without_autocast(product)  # type: ignore[return-value]
