"""The rotary embedding, as the calls and their kernels take it."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from cutegemm.core.records import record
from cutegemm.formats.numeric import dtype_name, is_aligned


@record
class Rotary(NamedTuple):
    """A rotary embedding that pairs each channel of a head with the one D / 2 further on.

    With gains, each head first goes through an RMSNorm, as in Qwen3 and Gemma 3.

    Attributes:
        cos: `[B, S, D]` for the S new positions, as transformers computes it. It may have only the
            first D / 2 columns, and B may be 1.
        sin: the same shape and dtype as `cos`.
        q_gain: `[D]`, the gain of the queries' norm.
        k_gain: `[D]`, the gain of the keys' norm.
        eps: that of both norms.
        offset: what is added to each gain. It is 1 in Gemma.

    Example:
        >>> angles = torch.arange(100.0)[None, :, None] * 1e4 ** -torch.linspace(0, 63 / 64, 64)
        >>> cutegemm.Rotary(angles.cos(), angles.sin()).cos.shape
        torch.Size([1, 100, 64])
    """

    cos: Tensor
    sin: Tensor
    q_gain: Tensor | None = None
    k_gain: Tensor | None = None
    eps: float = 1e-6
    offset: float = 0.0

    def kind(self) -> "RotaryKind":
        gain_dtype = None if self.q_gain is None else dtype_name(self.q_gain.dtype)
        return RotaryKind(dtype_name(self.cos.dtype), gain_dtype)

    def is_aligned(self) -> bool:
        """Whether its contiguous tensors can be read in vectors of 8 values."""
        tensors = [x for x in self[:4] if isinstance(x, Tensor)]
        return self.cos.shape[2] % 8 == 0 and all(is_aligned(x, 16) for x in tensors)

    def strides(self) -> tuple[int, int]:
        """Those of its contiguous tables, along the batch and the positions."""
        batch, positions, width = self.cos.shape
        return positions * width if batch > 1 else 0, width


@dataclass(frozen=True)
class RotaryKind:
    table_dtype: str
    gain_dtype: str | None = None
