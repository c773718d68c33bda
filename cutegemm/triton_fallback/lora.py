"""Launches LoRA's thin products. `reference/lora.py` says what each computes."""

import struct
from dataclasses import dataclass
from math import gcd
from typing import Any

import torch
from torch import Tensor

from cutegemm.core.gpu import Gpu
from cutegemm.core.lora import Batch
from cutegemm.formats.numeric import ceil_div, next_power_of_two
from cutegemm.triton_fallback import chips

# The tiles of the passes over X forward, over dY, and over X backward.
DOWN = {"ROWS": 32, "DEPTH": 256, "num_warps": 4, "num_stages": 3}
UP = {"SPAN": 512, "ROWS": 64, "COLUMNS": 256, "num_warps": 4, "num_stages": 3}
ACROSS = {"SPAN": 512, "ROWS": 32, "COLUMNS": 128, "num_warps": 4, "num_stages": 4}

_captured: list[Tensor] = []  # a CUDA graph copies from these on every replay


@dataclass(frozen=True)
class Constants:
    segments: int  # rows of the table
    ranks: int  # that one program takes
    most: int  # the largest rank, rounded up to whole programs
    grain: int  # divides every rank
    precision: str
    overlaps: bool


def project_down(
    x: Tensor, a: Tensor, seed: Tensor | None, batch: Batch, s: Tensor, mask: Tensor, gpu: Gpu
) -> None:
    from cutegemm.triton_fallback import lora_kernel as kernels

    (table, plan), tile = _describe(batch, x, gpu), _fitted(DOWN, "DEPTH", x, batch, gpu)
    kernels.project_down[_grid(batch, plan, tile["ROWS"])](
        s, mask, x, a, seed, table, x.shape[1], batch.width, x.stride(), plan,
        **tile, **chips.early(plan.overlaps),
    )  # fmt: skip


def up_gradients(dy: Tensor, s: Tensor, b: Tensor, batch: Batch, db: Tensor, gpu: Gpu) -> Tensor:
    from cutegemm.triton_fallback import lora_kernel as kernels

    (table, plan), tile = _describe(batch, dy, gpu), _fitted(UP, "ROWS", dy, batch, gpu)
    count, ds = ceil_div(dy.shape[1], tile["COLUMNS"]), torch.empty_like(s)
    parts = dy.new_empty((count, len(dy), plan.most), dtype=torch.float32)
    _sum_over_rows(db, parts, dy, None, s, b, batch, table, plan, tile)
    grid = _grid(batch, plan, 32)
    kernels.add_thin_parts[grid](
        ds, parts, table, count, len(dy), batch.width, plan, 32, **chips.early(plan.overlaps)
    )
    return ds


def down_gradient(
    x: Tensor, mask: Tensor | None, ds: Tensor, batch: Batch, da: Tensor, gpu: Gpu
) -> None:
    tile = _fitted(ACROSS, "ROWS", x, batch, gpu)
    _sum_over_rows(da, None, x, mask, ds, None, batch, *_describe(batch, x, gpu), tile)


def _sum_over_rows(
    out: Tensor, thin_parts: Tensor | None, wide: Tensor, mask: Tensor | None, thin: Tensor,
    up: Tensor | None, batch: Batch, table: Any, plan: Constants, tile: dict[str, int],
) -> None:  # fmt: skip
    from cutegemm.triton_fallback import lora_kernel as kernels

    (m, n), (spans, ranks) = wide.shape, _grid(batch, plan, tile["SPAN"])
    parts = wide.new_empty((spans, plan.most, n), dtype=torch.float32)
    kernels.sum_over_rows[spans, ranks, ceil_div(n, tile["COLUMNS"])](
        parts, thin_parts, wide, mask, thin, up, table, m, n, batch.width, wide.stride(), plan,
        **tile, **chips.early(plan.overlaps),
    )  # fmt: skip
    grid = len(batch.adapters), ranks, ceil_div(n, 32)
    kernels.add_spans[grid](
        out, parts, table, n, plan, tile["SPAN"], 32, up is not None, **chips.early(plan.overlaps)
    )


def _grid(batch: Batch, plan: Constants, span: int) -> tuple[int, int]:
    return sum(ceil_div(x.end - x.start, span) for x in batch.segments), plan.most // plan.ranks


def _fitted(tile: dict[str, int], side: str, x: Tensor, batch: Batch, gpu: Gpu) -> dict[str, int]:
    """Smaller along one side, where values are wide, ranks high or shared memory short."""
    is_short = gpu.shared_kib < 160
    shrink = x.itemsize // 2 * (2 if max(batch.ranks) > 32 or is_short else 1)
    return tile | {side: max(tile[side] // shrink, 16)} | ({"num_stages": 2} if is_short else {})


def _describe(batch: Batch, x: Tensor, gpu: Gpu) -> tuple[Any, Constants]:
    is_single = len(batch.adapters) == len(batch.segments) == 1 and batch.segments[0].rank
    rows = [
        (*segment[:5], *struct.unpack("i", struct.pack("f", segment.factor)))
        for segment in (batch.segments if is_single else batch.adapters + batch.segments)
    ]
    count, ranks = next_power_of_two(len(rows)), min(next_power_of_two(max(*batch.ranks, 16)), 64)
    most, precision = ranks * ceil_div(max(batch.ranks), ranks), chips.fp32_precision(gpu)
    plan = Constants(count, ranks, most, gcd(8, *batch.ranks), precision, chips.overlaps(gpu))
    if is_single:
        return rows[0], plan
    rows += [(0,) * 6] * (count - len(rows))
    table = torch.tensor(rows, dtype=torch.int32, device="cpu", pin_memory=x.is_cuda)
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured.append(table)
    return table.to(x.device, non_blocking=True), plan
