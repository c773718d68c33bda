"""What the attention kernels share on the host. Tensors are `[B, S, H, D]`."""

from torch import Tensor

L2_BYTES = 24 * 2**20  # that keys and values may take


def heads_together(q: Tensor, k: Tensor, sequences: int = 1) -> int:
    """How many query heads, counted over the batch, have their keys and values in L2 at once."""
    (batches, _, heads, size), (_, keys, kv_heads, _) = q.shape, k.shape
    fit = max(L2_BYTES * sequences // (4 * keys * size), 1)
    return min(fit * (heads // kv_heads), batches * heads)


def keeps_busy(programs: int, slots: int) -> bool:
    """Whether programs, each split the same number of ways, leave under a tenth of slots idle."""
    return programs > slots or slots % programs < 0.1 * slots


def tma_strides(x: Tensor) -> list[int]:
    """The first three, or none if TMA cannot read the tensor."""
    strides = [
        step if size > 1 else 16 for size, step in zip(x.shape[:3], x.stride(), strict=False)
    ]
    is_aligned = x.data_ptr() % 16 == 0 and all(n and n * x.itemsize % 16 == 0 for n in strides)
    return strides if is_aligned else []
