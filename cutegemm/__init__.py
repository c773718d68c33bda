"""Low-precision and block-scaled matrix products for PyTorch, in NVIDIA's CuTe DSL."""

from cutegemm.dispatch.choice import Plan
from cutegemm.formats.quantized import Quantized
from cutegemm.jit.build import KernelUnavailableError
from cutegemm.ops.explain import explain
from cutegemm.ops.mm import mm
from cutegemm.ops.quantize import quantize

__all__ = ["KernelUnavailableError", "Plan", "Quantized", "explain", "mm", "quantize"]
__version__ = "0.1.0"
