"""The form of a weight that a GPU reads fastest."""

import torch
from torch import Tensor

from cutegemm.core.gpu import Gpu
from cutegemm.formats.descriptors import fnuz_safe
from cutegemm.formats.layouts import swizzle
from cutegemm.formats.numeric import E4M3, E8M0, as_bytes, without_minus_zero
from cutegemm.formats.operand import Operand
from cutegemm.stages import QuantizeInput


def prepare_weight(weight: Operand, activations: str | None, gpu: Gpu) -> Operand:
    """The same values, which may be this operand. Every other GPU can read the result too."""
    format = QuantizeInput(activations).format_for(weight, gpu)
    if gpu.vendor == "cpu" or format is None:
        return weight
    if gpu.arch == "gfx942" and weight.format.family == "scaled fp8":
        if weight.format.fnuz_safe or weight.data.dtype != E4M3 or _has_nan(as_bytes(weight.data)):
            return weight
        data = without_minus_zero(weight.data)
        return weight._replace(format=fnuz_safe(weight.format), data=data)
    if weight.format.family == "scaled fp8" and weight.format.group and gpu.capability >= 100:
        return _with_e8m0_scales(weight)
    if format.microscaled and gpu.capability >= 100 and not weight.swizzled:
        shape = weight.shape
        if len(shape) == 2 and not (shape[0] % 128 or shape[1] % (4 * format.group)):
            return weight._replace(scale=swizzle(weight.linear_scale()), swizzled=True)
    return weight


def _with_e8m0_scales(weight: Operand) -> Operand:
    """A checkpoint with `scale_fmt: ue8m0` may store its powers of two as floats."""
    scale = weight.linear_scale()
    if scale.dtype == E8M0 or scale.is_meta:
        return weight
    powers = scale.float().to(E8M0)
    return weight._replace(scale=powers) if torch.equal(powers.float(), scale.float()) else weight


def _has_nan(codes: Tensor) -> bool:
    return not codes.is_meta and bool(((codes & 0x7F) == 0x7F).any())
