"""`quantize`."""

from torch import Tensor

from cutegemm.formats.names import FLOATS, check_whole_groups, dtype_name, find_format
from cutegemm.formats.quantized import Quantized
from cutegemm.reference import quantize as reference


def quantize(x: Tensor, format: str, *, group_size: int | None = None) -> Quantized:
    """Quantise along the last dimension: `x` is `[..., M, K]`, or a weight's `[N, K]`."""
    kind = find_format(format, group_size)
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
    # Kernels want K contiguous, whichever way `x` lies.
    return Quantized.wrap(reference.quantize(x.detach().contiguous(), kind))
