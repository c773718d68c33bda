"""`quantize`."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core.gpu import gpu_of
from cutegemm.core.torch_private import untraced
from cutegemm.formats.descriptors import Format, find_format
from cutegemm.formats.layouts import check_layout, swizzle
from cutegemm.formats.numeric import FLOATS, dtype_name
from cutegemm.formats.quantized import Quantized
from cutegemm.formats.scaled import Scaled
from cutegemm.ops.library import traceable
from cutegemm.reference import quantize as reference
from cutegemm.triton_fallback import quantize as kernels


def quantize(
    x: Tensor, format: str, *, group_size: int | None = None, layout: str = "linear"
) -> Quantized:
    """Quantise along the last dimension: `x` is `[..., M, K]`, or a weight's `[N, K]`."""
    kind = find_format(format, group_size)
    check_layout(layout, kind)
    check_input(x, kind)
    x, swizzled = x.detach(), layout == "swizzled"
    if not is_compiling():
        return Quantized.wrap(quantized_parts(x, kind, swizzled))
    found: Any = [*_quantize(x, format, kind.group, swizzled), None, None]
    data, scale, global_scale = found[:3]
    data, scale = (
        data.view(kind.dtypes[0]),
        scale if scale is None else scale.view(kind.scale_dtypes[0]),
    )
    return Quantized.wrap(Scaled(kind, data, scale, global_scale, swizzled))


def check_input(x: Any, format: Format) -> None:
    if not isinstance(x, Tensor):
        fix = " Call .dequantize() first." if isinstance(x, Quantized) else ""
        raise TypeError(f"x must be a tensor, not {type(x).__name__}.{fix}")
    if x.dtype not in FLOATS:
        raise TypeError(
            f"x must be float32, bfloat16 or float16, not {dtype_name(x.dtype)}. Use x.float(), "
            "or Quantized(data, scale, format) for data that is already quantised."
        )
    if x.dim() < (2 if format.rows > 1 else 1):
        raise ValueError(
            f"x has shape {list(x.shape)}; {format.name} needs [..., rows, K]. Use x[None]."
        )
    format.check_k(x.shape[-1])


@untraced
def quantized_parts(
    x: Tensor, format: Format, swizzled: bool = False, amax: Tensor | None = None
) -> Scaled:
    if x.is_cuda and x.numel() and format.dtypes[0].itemsize == 1:
        with torch.cuda.device_of(x):
            return kernels.quantize(x, format, swizzled, gpu_of(x.device), amax)
    parts = reference.quantize(x.contiguous(), format, amax)  # kernels want K contiguous
    if swizzled:
        scale = swizzle(parts.linear_scale()[None].flatten(0, -2))
        parts = parts._replace(scale=scale, swizzled=True)
    return parts


@torch.library.custom_op("cutegemm::quantize", mutates_args=())
def _quantize(x: Tensor, name: str, group: int, swizzled: bool) -> list[Tensor]:
    """The data, then the scale and the global scale if the format has them."""
    data, *scales = _tensors(quantized_parts(x, find_format(name, group or None), swizzled))
    return [data.clone() if data.dtype == x.dtype else data, *scales]


@_quantize.register_fake
def _(x: Tensor, name: str, group: int, swizzled: bool) -> list[Tensor]:
    return _tensors(kernels.allocate(x, find_format(name, group or None), swizzled))


def _tensors(parts: Scaled) -> list[Tensor]:
    return [traceable(part) for part in parts if isinstance(part, Tensor)]
