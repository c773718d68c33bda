"""One quantiser for the layers that take the same input, such as Q, K and V."""

from contextvars import ContextVar
from dataclasses import dataclass

from torch import Tensor
from torch.nn import Module

from cutegemm.core.checks import needs_gradient
from cutegemm.core.gemm import MAX_INPUT_ROWS
from cutegemm.core.torch_private import is_plain, version_of
from cutegemm.dispatch.launch import gpu_for
from cutegemm.formats.descriptors import Format
from cutegemm.formats.operand import Operand
from cutegemm.ops.gemm.arguments import Product
from cutegemm.ops.quantize import QUANTIZE, Quantize
from cutegemm.stages.quantize import swizzles_input


@dataclass
class SharedInput:
    """It lasts for one call of the layers' parent, and keeps the last input that it quantised."""

    layers: list[Module | None]
    x: Tensor | None = None
    made_as: tuple[int, Format, bool] | None = None  # the version of `x`, the format and the layout
    quantized: Operand | None = None

    def with_quantized_input(self, product: Product) -> Product:
        """The same product with `a` quantised already, wherever that can be shared."""
        x, b, others = product.a.data, product.b, [y for stage in product.after for y in stage]
        if x.dim() < 2 or x.numel() <= MAX_INPUT_ROWS * x.shape[-1] or needs_gradient(x, *others):
            return product
        # An inference tensor has no version, so a change to it could not be seen.
        if b.input_amax is not None or b.order is not None or not is_plain([x]) or x.is_inference():
            return product
        format = product.before[0].format_for(b, gpu := gpu_for(x.device))
        if format is None or format.rows > 1 or x.shape[-1] != b.shape[1]:
            return product
        made_as = version_of(x), format, swizzles_input(format, b, gpu)
        if x is not self.x or made_as != self.made_as or self.quantized is None:
            self.quantized = QUANTIZE.run(Quantize.to(x, *made_as[1:]))
            self.x, self.made_as = x, made_as
        return product._replace(a=self.quantized)


current: ContextVar[SharedInput | None] = ContextVar("shared_input", default=None)
