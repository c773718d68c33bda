"""LoRA's thin products in float64. `triton_fallback/lora.py` has the same three functions."""

import torch
from torch import Tensor

from cutegemm.core.lora import KEEP_ALL, Batch


def project_down(
    x: Tensor, a: Tensor, seed: Tensor | None, batch: Batch, s: Tensor, mask: Tensor
) -> None:
    """Fill `s` with `factor * dropout(x) @ a.T`, and with a seed, `mask` with what was kept."""
    if seed is not None:
        generator = torch.Generator().manual_seed(int(seed))
        draws = torch.randint(KEEP_ALL, (len(x), 32 * mask.shape[1]), generator=generator)
        for start, end, _, _, keep, _ in batch.segments:
            bits = (draws[start:end] < keep).unflatten(1, (-1, 32))
            mask[start:end] = (bits << torch.arange(32)).sum(2).int()
        x = x.where(unpack_bits(mask, x.shape[1]), 0)
    s.copy_(_own_columns(x.double() @ a.double().T, batch))


def up_gradients(dy: Tensor, s: Tensor, b: Tensor, batch: Batch, db: Tensor) -> Tensor:
    """Fill `db` with each adapter's `[N, r]` in turn, and return `factor * dy @ b`."""
    whole = (dy.double().T @ s.double())[:, : sum(batch.ranks)]
    db.copy_(torch.cat([part.flatten() for part in whole.split(batch.ranks, 1)]))
    return _own_columns(dy.double() @ b.double(), batch).to(s.dtype)


def down_gradient(x: Tensor, mask: Tensor | None, ds: Tensor, batch: Batch, da: Tensor) -> None:
    """Fill `da` with each adapter's `[r, K]` in turn."""
    kept = x if mask is None else x.where(unpack_bits(mask, x.shape[1]), 0)
    da.copy_((ds.double().T @ kept.double())[: sum(batch.ranks)].flatten())


def unpack_bits(mask: Tensor, columns: int) -> Tensor:
    """Column `c` is bit `c % 32` of word `c // 32`."""
    bits = mask[:, :, None] >> torch.arange(32, device=mask.device)
    return (bits & 1).bool().flatten(1)[:, :columns]


def _own_columns(product: Tensor, batch: Batch) -> Tensor:
    result = torch.zeros_like(product)
    for start, end, offset, rank, _, factor in batch.segments:
        part = slice(start, end), slice(offset, offset + rank)
        result[part] = factor * product[part]
    return result
