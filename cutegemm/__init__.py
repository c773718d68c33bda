"""Low-precision and block-scaled matrix products for PyTorch, in NVIDIA's CuTe DSL."""

from cutegemm.dispatch.choice import Plan
from cutegemm.formats.quantized import Quantized
from cutegemm.jit.build import KernelUnavailableError
from cutegemm.ops.conv1d import causal_conv1d
from cutegemm.ops.explain import explain
from cutegemm.ops.gated_delta import gated_delta_chunk_output
from cutegemm.ops.linear import linear
from cutegemm.ops.mm import mm
from cutegemm.ops.quantize import quantize

__all__ = [
    "KernelUnavailableError",
    "Plan",
    "Quantized",
    "causal_conv1d",
    "explain",
    "gated_delta_chunk_output",
    "linear",
    "mm",
    "quantize",
]
__version__ = "0.1.0"
