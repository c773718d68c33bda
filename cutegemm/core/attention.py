"""One half of a KV cache, with what its FP8 values mean."""

from typing import Any, NamedTuple

from torch import Tensor


class KvCache(NamedTuple):
    """The value `data * scale + shift`. Each factor is None, a number, or broadcasts over D."""

    data: Tensor  # [B, S, H, D], or [pages, page size, H, D]
    scale: Any = None
    shift: Any = None

    def capacity(self, table: Tensor | None) -> int:
        """Of one sequence."""
        return self.data.shape[1] * (1 if table is None else table.shape[1])

    def is_per_token(self, factor: Any) -> bool:
        return isinstance(factor, Tensor) and factor.shape == (*self.data.shape[:3], 1)

    def spread(self, factor: Any) -> Any:
        return factor.expand(*self.data.shape[:3], 1) if isinstance(factor, Tensor) else factor

    @property
    def repeats_heads(self) -> bool:
        """Whether it was expanded from one head."""
        parts = self.data, self.spread(self.scale), self.spread(self.shift)
        return all(x.stride(2) == 0 for x in parts if isinstance(x, Tensor))

    def first_head(self) -> "KvCache":
        parts = self.data, self.spread(self.scale), self.spread(self.shift)
        return KvCache(*(x[:, :, :1] if isinstance(x, Tensor) else x for x in parts))
