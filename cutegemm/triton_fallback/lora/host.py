"""Launches LoRA's thin products."""

import struct
from dataclasses import dataclass
from math import gcd
from typing import TypeAlias

import torch
from torch import Tensor

from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel
from cutegemm.core.lora import (
    Batch,
    LoraDownArgs,
    LoraDownBackwardArgs,
    LoraDownBackwardProblem,
    LoraDownProblem,
    LoraUpBackwardArgs,
    LoraUpBackwardProblem,
)
from cutegemm.formats.numeric import ceil_div, next_power_of_two
from cutegemm.triton_fallback.host import TritonKernel, fp32_precision, pdl_option

# The tiles of the forward pass over `x`, and of the backward passes over `dy` and over `x`.
DOWN = {"TILE_M": 32, "TILE_K": 256, "num_warps": 4, "num_stages": 3}
UP_BACKWARD = {"SPAN": 512, "TILE_M": 64, "TILE_N": 256, "num_warps": 4, "num_stages": 3}
DOWN_BACKWARD = {"SPAN": 512, "TILE_M": 32, "TILE_N": 128, "num_warps": 4, "num_stages": 4}

SegmentTable: TypeAlias = Tensor | tuple[int, ...]

_captured: list[Tensor] = []  # a CUDA graph copies from these on every replay


@dataclass(frozen=True)
class LoraSpec:
    segments: int  # the rows of the table
    tile_rank: int  # the part of the rank that one program takes
    padded_rank: int  # the largest rank, rounded up to whole programs
    rank_multiple: int  # it divides every rank
    precision: str
    pdl: bool


def down(args: LoraDownArgs, gpu: Gpu) -> None:
    from cutegemm.triton_fallback.lora import kernel

    s, mask, x, a, seed, batch = args
    (table, spec), tile = _describe(batch, x, gpu), _fitted(DOWN, "TILE_K", x, batch, gpu)
    kernel.project_down[_grid(batch, spec, tile["TILE_M"])](
        s,
        mask,
        x,
        a,
        seed,
        table,
        x.shape[1],
        batch.width,
        x.stride(),
        spec,
        **tile,
        **pdl_option(gpu),
    )


def up_backward(args: LoraUpBackwardArgs, gpu: Gpu) -> None:
    from cutegemm.triton_fallback.lora import kernel

    ds, db, dy, s, b, batch = args
    (table, spec), tile = _describe(batch, dy, gpu), _fitted(UP_BACKWARD, "TILE_M", dy, batch, gpu)
    count = ceil_div(dy.shape[1], tile["TILE_N"])
    partial_ds = dy.new_empty((count, len(dy), spec.padded_rank), dtype=torch.float32)
    _sum_over_rows(db, dy, s, batch, table, spec, tile, gpu, up=b, partial_ds=partial_ds)
    kernel.reduce_ds[_grid(batch, spec, 32)](
        ds, partial_ds, table, count, len(dy), batch.width, spec, 32, **pdl_option(gpu)
    )


def down_backward(args: LoraDownBackwardArgs, gpu: Gpu) -> None:
    da, ds, x, mask, batch = args
    tile = _fitted(DOWN_BACKWARD, "TILE_M", x, batch, gpu)
    _sum_over_rows(da, x, ds, batch, *_describe(batch, x, gpu), tile, gpu, mask=mask)


def _sum_over_rows(
    out: Tensor, wide: Tensor, thin: Tensor, batch: Batch, table: SegmentTable, spec: LoraSpec,
    tile: dict[str, int], gpu: Gpu, *, mask: Tensor | None = None, up: Tensor | None = None,
    partial_ds: Tensor | None = None,
) -> None:  # fmt: skip
    from cutegemm.triton_fallback.lora import kernel

    (m, n), (spans, ranks) = wide.shape, _grid(batch, spec, tile["SPAN"])
    partial_accs = wide.new_empty((spans, spec.padded_rank, n), dtype=torch.float32)
    kernel.sum_over_rows[spans, ranks, ceil_div(n, tile["TILE_N"])](
        partial_accs, partial_ds, wide, mask, thin, up, table, m, n, batch.width, wide.stride(),
        spec, **tile, **pdl_option(gpu),
    )  # fmt: skip
    kernel.reduce_spans[len(batch.adapters), ranks, ceil_div(n, 32)](
        out, partial_accs, table, n, spec, tile["SPAN"], 32, up is not None, **pdl_option(gpu)
    )


def _grid(batch: Batch, spec: LoraSpec, span: int) -> tuple[int, int]:
    spans = sum(ceil_div(x.end - x.start, span) for x in batch.segments)
    return spans, spec.padded_rank // spec.tile_rank


def _fitted(tile: dict[str, int], side: str, x: Tensor, batch: Batch, gpu: Gpu) -> dict[str, int]:
    """Shrinks one side of a tile for FP32, for a high rank, or where shared memory is short."""
    is_short = gpu.shared_kib < 160
    shrink = x.itemsize // 2 * (2 if max(batch.ranks) > 32 or is_short else 1)
    return tile | {side: max(tile[side] // shrink, 16)} | ({"num_stages": 2} if is_short else {})


def _describe(batch: Batch, x: Tensor, gpu: Gpu) -> tuple[SegmentTable, LoraSpec]:
    is_single = len(batch.adapters) == len(batch.segments) == 1 and batch.segments[0].rank
    rows = [
        (*segment[:5], *struct.unpack("i", struct.pack("f", segment.factor)))
        for segment in (batch.segments if is_single else batch.adapters + batch.segments)
    ]
    count, ranks = next_power_of_two(len(rows)), min(next_power_of_two(max(*batch.ranks, 16)), 64)
    padded_rank, precision = ranks * ceil_div(max(batch.ranks), ranks), fp32_precision(gpu)
    spec = LoraSpec(count, ranks, padded_rank, gcd(8, *batch.ranks), precision, gpu.has_pdl)
    if is_single:
        return rows[0], spec
    rows += [(0,) * 6] * (count - len(rows))
    table = torch.tensor(rows, dtype=torch.int32, device="cpu", pin_memory=x.is_cuda)
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured.append(table)
    return table.to(x.device, non_blocking=True), spec


KERNELS: list[Kernel] = [
    TritonKernel(LoraDownProblem, down),
    TritonKernel(LoraUpBackwardProblem, up_backward),
    TritonKernel(LoraDownBackwardProblem, down_backward),
]
