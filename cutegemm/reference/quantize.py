"""What the quantisers compute, in plain PyTorch. Each format supplies its own choice of scales."""

import torch
from torch import Tensor

from cutegemm.formats.descriptors import Format
from cutegemm.formats.numeric import encode
from cutegemm.formats.scaled import Scaled


def quantize(x: Tensor, format: Format, tensor_amax: Tensor | None = None) -> Scaled:
    """`tensor_amax` stands in for the largest magnitude, where one scale covers the tensor."""
    dtype, x = format.dtypes[0], x.float()
    if not format.scale_dtypes:
        return Scaled(format, encode(x, dtype))
    scale, divisor, global_scale = format.choose_scales(_amax(x, format), tensor_amax)
    data = encode(x / format.broadcast(divisor, x.shape), dtype)
    return Scaled(format, data, scale, global_scale)


def _amax(x: Tensor, format: Format) -> Tensor:
    """The largest magnitude under each scale."""
    if x.numel() == 0:
        return x.new_zeros(format.scale_shape(x.shape))
    if not format.rows:
        return x.abs().max()
    amax = _block_maxima(x.abs(), format.group or x.shape[-1])
    return _block_maxima(amax.mT, format.rows).mT.contiguous() if format.rows > 1 else amax


def _block_maxima(x: Tensor, block: int) -> Tensor:
    padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % block))
    return padded.unflatten(-1, (-1, block)).amax(-1)
