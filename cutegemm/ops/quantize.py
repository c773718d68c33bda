"""`quantize`."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.dispatch.gpu import gpu_of
from cutegemm.formats.layouts import check_layout, swizzle
from cutegemm.formats.names import FLOATS, check_whole_groups, dtype_name, find_format
from cutegemm.formats.quantized import Quantized
from cutegemm.reference import quantize as reference
from cutegemm.triton_fallback import quantize as kernels


def quantize(
    x: Tensor, format: str, *, group_size: int | None = None, layout: str = "linear"
) -> Quantized:
    """Quantise along the last dimension: `x` is `[..., M, K]`, or a weight's `[N, K]`."""
    kind = find_format(format, group_size)
    check_layout(layout, kind)
    if not isinstance(x, Tensor):
        fix = " Call .dequantize() first." if isinstance(x, Quantized) else ""
        raise TypeError(f"x must be a tensor, not {type(x).__name__}.{fix}")
    if x.dtype not in FLOATS:
        raise TypeError(
            f"x must be float32, bfloat16 or float16, not {dtype_name(x.dtype)}. Use x.float(), "
            "or Quantized(data, scale, format) for data that is already quantised."
        )
    if x.dim() < (2 if kind.rows > 1 else 1):
        raise ValueError(
            f"x has shape {list(x.shape)}; {format} needs [..., rows, K]. Use x[None]."
        )
    check_whole_groups(kind, x.shape[-1])
    x, swizzled = x.detach(), layout == "swizzled"
    # torch.compile can trace the reference, and fuses it with what comes before.
    if x.is_cuda and x.numel() and kind.data[0].itemsize == 1 and not is_compiling():
        with torch.cuda.device_of(x):
            return Quantized.wrap(kernels.quantize(x, kind, swizzled, gpu_of(x.device)))
    parts = reference.quantize(x.contiguous(), kind)  # kernels want K contiguous
    if swizzled:
        scale = swizzle(parts.linear_scale()[None].flatten(0, -2))
        parts = parts._replace(scale=scale, swizzled=True)
    return Quantized.wrap(parts)
