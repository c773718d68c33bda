"""The stage that normalises a product's input."""

from typing import NamedTuple

import torch
from torch import Tensor

from cutegemm.core.checks import check_float, check_numbers


class RmsNorm(NamedTuple):
    """`x / sqrt(mean(x ** 2) + eps) * (gain + offset)`, along the last dimension."""

    gain: Tensor
    eps: float
    offset: float = 0.0  # Gemma stores its gain less 1

    def check(self, k: int) -> None:
        check_float("gain", self.gain, {"K": k})
        check_numbers(eps=self.eps, offset=self.offset)

    def reference(self, x: Tensor) -> Tensor:
        """The result is in FP32, or in the dtype of `x` if that is wider."""
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        inverse = (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return x * inverse * (self.gain.to(x.dtype) + self.offset)
