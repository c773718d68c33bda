"""Low-precision and block-scaled matrix products for PyTorch, in NVIDIA's CuTe DSL."""

from importlib import import_module
from types import ModuleType

from cutegemm import nn
from cutegemm.core import pytree_node  # noqa: F401  (importing it registers it)
from cutegemm.core.build import KernelUnavailableError
from cutegemm.core.rotary import Rotary
from cutegemm.dispatch.choice import Plan
from cutegemm.formats.checkpoints.files import load
from cutegemm.formats.quantized import Quantized
from cutegemm.migrations import pickles, programs  # noqa: F401  (importing them registers them)
from cutegemm.models.generate import generate
from cutegemm.models.pretrained import export, from_pretrained
from cutegemm.models.quantize import dequantize_model, quantize_model
from cutegemm.models.warmup import warmup
from cutegemm.nn.peft import patch_peft
from cutegemm.nn.summary import summary
from cutegemm.ops.attention.decode import append_kv, decode_attention
from cutegemm.ops.attention.prefill import attention
from cutegemm.ops.attention.rotate import rotate
from cutegemm.ops.explain import explain
from cutegemm.ops.gemm.grouped_mm import grouped_mm
from cutegemm.ops.gemm.linear import linear
from cutegemm.ops.gemm.mm import mm
from cutegemm.ops.lora.inputs import LoRA
from cutegemm.ops.lora.linear import lora_linear, multi_lora_linear
from cutegemm.ops.moe.moe import moe
from cutegemm.ops.norm import rms_norm
from cutegemm.ops.patch.patch import patch_torch
from cutegemm.ops.quantize import quantize
from cutegemm.ops.sequence import causal_conv1d, gated_delta_chunk_output

__all__ = [
    "KernelUnavailableError",
    "LoRA",
    "Plan",
    "Quantized",
    "Rotary",
    "append_kv",
    "attention",
    "causal_conv1d",
    "decode_attention",
    "dequantize_model",
    "explain",
    "export",
    "from_pretrained",
    "gated_delta_chunk_output",
    "generate",
    "grouped_mm",
    "linear",
    "load",
    "lora_linear",
    "mm",
    "moe",
    "multi_lora_linear",
    "nn",
    "patch_peft",
    "patch_torch",
    "quantize",
    "quantize_model",
    "rms_norm",
    "rotate",
    "summary",
    "warmup",
]
__version__ = "0.2.0"


def __getattr__(name: str) -> ModuleType:
    """`cutegemm.hf` imports transformers, so it is loaded on first use."""
    if name != "hf":
        raise AttributeError(f"module 'cutegemm' has no attribute {name!r}")
    return import_module("cutegemm.hf")
