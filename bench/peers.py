"""Other libraries' kernels, each of which is timed only where it is installed.

A library quantises and repacks a weight in its own way, and that is not timed.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec

import torch
from torch import Tensor

import cutegemm
from cutegemm.formats.quantized import Matrix
from cutegemm.tools.compare import Peer, attempt

Layer = Callable[[Tensor], Tensor]
# Each library's name for a case of `bench.four_bit`.
QUACK_FORMATS = {
    "int4": "int4",
    "int4_groups_of_32": "int4_g32",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
}
QUACK_FP8_FORMATS = {"int4_fp8": "int4sm", "int4_fp8_fast": "int4smf"}
HUMMING_FORMATS = {
    "int4": {"dtype": "int4", "group_size": 128},
    "int4_groups_of_32": {"dtype": "int4", "group_size": 32},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}


def deep_gemm(formats: str, a: Matrix, b: Matrix) -> Peer | None:
    if formats != "fp8_block" or not find_spec("deep_gemm"):
        return None
    import deep_gemm

    if hasattr(deep_gemm, "set_pdl"):  # version 2.1 lacks it, and later ones leave it off
        deep_gemm.set_pdl(True)
    # Its own quantiser writes this layout, so each copy of `a` is converted before it is timed.
    aligned = cache(deep_gemm.get_mn_major_tma_aligned_tensor)

    def multiply(a: Matrix, b: Matrix) -> None:
        out = torch.empty(a.shape[0], b.shape[1], dtype=torch.bfloat16, device=a.device)
        deep_gemm.fp8_gemm_nt((a.data, aligned(a.scale)), (b.T.data, b.T.scale), out)

    return attempt("DeepGEMM", multiply, a, b)


def quack(formats: str, a: Matrix, b: Matrix) -> Peer | None:
    """It tunes itself on its first call for each shape."""
    if formats != "bf16" or not find_spec("quack"):
        return None
    from quack.gemm_interface import gemm

    return attempt("QuACK", gemm, a, b)


def quack_layer(case: str, weight: Tensor) -> Layer | None:
    """QuACK has no kernel that quantises activations, so it gets ours."""
    if not (name := (QUACK_FORMATS | QUACK_FP8_FORMATS).get(case)) or not find_spec("quack"):
        return None
    from quack.gemm_w4 import gemm_w4a8, gemm_w4a16
    from quack.operand_transform.formats import decode_format

    codes, scales = decode_format(name).quantize_reference(weight.float())
    by_row = scales[1] if name == "int4smf" else None
    codes, scales = decode_format(name).prepare(codes, scales)[:2]
    if case in QUACK_FORMATS:
        return partial(gemm_w4a16, blob=codes, sf=scales, wformat=name)

    def in_fp8(x: Tensor) -> Tensor:
        a = cutegemm.quantize(x, "fp8_row")
        return gemm_w4a8(a.data, codes, scales, a.scale.view(-1), by_row, wformat=name)

    return in_fp8


def humming_layer(case: str, weight: Tensor) -> Layer | None:
    if case not in HUMMING_FORMATS or not find_spec("humming"):
        return None
    from humming.layer import HummingLayer

    n, k = weight.shape
    options = {"weight_config": HUMMING_FORMATS[case], "torch_dtype": weight.dtype}
    layer = HummingLayer(shape_n=n, shape_k=k, **options).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def flash_attention_4() -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
    """Causal attention."""
    if not (find_spec("flash_attn") and find_spec("flash_attn.cute")):
        return None
    from flash_attn.cute import flash_attn_func

    return lambda q, k, v: flash_attn_func(q, k, v, causal=True)[0]
