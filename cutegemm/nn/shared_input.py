"""One quantiser for the layers that take the same input, such as Q, K and V."""

from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Module

from cutegemm.core.compat import OPERAND_TYPES
from cutegemm.core.gemm import MAX_INPUT_ROWS
from cutegemm.core.torch_private import is_plain, version_of
from cutegemm.dispatch.launch import gpu_for
from cutegemm.dispatch.launch_cache import run_cached
from cutegemm.formats.descriptors import Format
from cutegemm.formats.quantized import Quantized
from cutegemm.nn.parameters import LayerTensors
from cutegemm.nn.weight import resolve_activations
from cutegemm.ops.checks import needs_gradient
from cutegemm.ops.eager_mm import multiply
from cutegemm.ops.input_formats import activation_format, input_format
from cutegemm.ops.library import restore_operand
from cutegemm.ops.quantize import prepare_quantize_to


@dataclass
class SharedInput:
    """It lasts for one call of the layers' parent, and keeps the last input that it quantised."""

    layers: list[Module | None]
    x: Tensor | None = None
    made_as: tuple[int, Format, bool] | None = None  # the version of `x`, the format and the layout
    quantized: Quantized | None = None

    def linear(
        self, x: Tensor, tensors: LayerTensors, activations: str | None, out_dtype: torch.dtype
    ) -> Tensor | None:
        """A layer's result, or None if the layer is to quantise its input as it usually does."""
        (label, declared, _, _, _), data, scale, aux, amax, _, bias = tensors
        if x.dim() < 2 or x.numel() <= MAX_INPUT_ROWS * x.shape[-1] or needs_gradient(x, bias):
            return None
        # An inference tensor has no version, so a change to it could not be seen.
        if amax is not None or not is_plain([x, bias]) or x.is_inference():
            return None
        b, _ = restore_operand(OPERAND_TYPES[label], data, scale, aux)
        name = activation_format(b, resolve_activations(declared, activations))
        format, swizzled = input_format(b, name, gpu_for(x.device))
        if format is None or x.shape[-1] != b.shape[1]:
            return None
        made_as = version_of(x), format, swizzled
        if x is not self.x or made_as != self.made_as or self.quantized is None:
            parts = run_cached(prepare_quantize_to, (x, None), format, swizzled)
            self.x, self.made_as, self.quantized = x, made_as, Quantized.wrap(parts)
        return multiply(self.quantized, b.T, bias, out_dtype=out_dtype)


current: ContextVar[SharedInput | None] = ContextVar("shared_input", default=None)
