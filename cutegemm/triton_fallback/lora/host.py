"""Launches LoRA's thin products."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from math import gcd
from typing import TypeAlias

import torch
from torch import Tensor

from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel, Launch
from cutegemm.core.lora import (
    Batch,
    LoraDownArgs,
    LoraDownBackwardArgs,
    LoraDownBackwardProblem,
    LoraDownProblem,
    LoraUpBackwardArgs,
    LoraUpBackwardProblem,
)
from cutegemm.core.torch_private import allocator
from cutegemm.formats.numeric import ceil_div, next_power_of_two
from cutegemm.triton_fallback.host import Launcher, TritonKernel, fp32_precision, pdl_option

# The tiles of the forward pass over `x`, and of the backward passes over `dy` and over `x`.
DOWN = {"TILE_M": 32, "TILE_K": 256, "num_warps": 4, "num_stages": 3}
UP_BACKWARD = {"SPAN": 512, "TILE_M": 64, "TILE_N": 256, "num_warps": 4, "num_stages": 3}
DOWN_BACKWARD = {"SPAN": 512, "TILE_M": 32, "TILE_N": 128, "num_warps": 4, "num_stages": 4}
REDUCE_TILE = 32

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


def down(like: LoraDownArgs, gpu: Gpu) -> Launch[LoraDownArgs]:
    from cutegemm.triton_fallback.lora import kernel

    x, batch = like.x, like.batch
    (table, spec), tile = _describe(batch, x.device, gpu), _fitted(DOWN, "TILE_K", x, batch, gpu)
    run = Launcher(
        kernel.project_down,
        _grid(batch, spec, tile["TILE_M"]),
        x.shape[1],
        batch.width,
        x.stride(),
        spec,
        **tile,
        **pdl_option(gpu),
    )
    return lambda args: run(args.out, args.mask, args.x, args.a, args.seed, table())


def up_backward(like: LoraUpBackwardArgs, gpu: Gpu) -> Launch[LoraUpBackwardArgs]:
    run = _sum_over_rows(like.dy, like.batch, UP_BACKWARD, gpu, finds_ds=True)
    return lambda args: run(args.db, args.out, args.dy, None, args.s, args.b)


def down_backward(like: LoraDownBackwardArgs, gpu: Gpu) -> Launch[LoraDownBackwardArgs]:
    run = _sum_over_rows(like.x, like.batch, DOWN_BACKWARD, gpu, finds_ds=False)
    return lambda args: run(args.out, None, args.x, args.mask, args.ds, None)


def _sum_over_rows(
    like: Tensor, batch: Batch, tile: dict[str, int], gpu: Gpu, finds_ds: bool
) -> Callable[[Tensor, Tensor | None, Tensor, Tensor | None, Tensor, Tensor | None], None]:
    """One kernel reads the wide matrix and writes partial sums, and a second one adds them up."""
    from cutegemm.triton_fallback.lora import kernel

    (m, n), device = like.shape, like.device
    (table, spec), tile = _describe(batch, device, gpu), _fitted(tile, "TILE_M", like, batch, gpu)
    (spans, ranks), blocks = _grid(batch, spec, tile["SPAN"]), ceil_div(n, tile["TILE_N"])
    allocate_accs = allocator((spans, spec.padded_rank, n), torch.float32, device)
    allocate_ds = allocator((blocks, m, spec.padded_rank), torch.float32, device)
    sum_up = Launcher(
        kernel.sum_over_rows,
        (spans, ranks, blocks),
        m,
        n,
        batch.width,
        like.stride(),
        spec,
        **tile,
        **pdl_option(gpu),
    )
    if not finds_ds and spans == 1 and tuple(batch.ranks) == (spec.padded_rank,):
        # The one partial sum is the whole result, and has its layout.
        return lambda out, _, *inputs: sum_up(out, None, *inputs, table())
    ds_programs = _grid(batch, spec, REDUCE_TILE)[0] * finds_ds
    reduce = Launcher(
        kernel.reduce,
        (ds_programs + len(batch.adapters) * ceil_div(n, REDUCE_TILE), ranks),
        ds_programs,
        blocks,
        m,
        n,
        batch.width,
        spec,
        tile["SPAN"],
        REDUCE_TILE,
        **pdl_option(gpu),
    )

    def run(
        out: Tensor,
        ds: Tensor | None,
        wide: Tensor,
        mask: Tensor | None,
        thin: Tensor,
        up: Tensor | None,
    ) -> None:
        partial_accs, partial_ds = allocate_accs(), allocate_ds() if finds_ds else None
        segments = table()
        sum_up(partial_accs, partial_ds, wide, mask, thin, up, segments)
        reduce(out, ds, partial_accs, partial_ds, segments)

    return run


def _grid(batch: Batch, spec: LoraSpec, span: int) -> tuple[int, int]:
    spans = sum(ceil_div(x.end - x.start, span) for x in batch.segments)
    return spans, spec.padded_rank // spec.tile_rank


def _fitted(tile: dict[str, int], side: str, x: Tensor, batch: Batch, gpu: Gpu) -> dict[str, int]:
    """Shrinks one side of a tile for FP32, for a high rank, or where shared memory is short."""
    is_short = gpu.shared_kib < 160
    shrink = x.itemsize // 2 * (2 if max(batch.ranks) > 32 or is_short else 1)
    return tile | {side: max(tile[side] // shrink, 16)} | ({"num_stages": 2} if is_short else {})


def _describe(
    batch: Batch, device: torch.device, gpu: Gpu
) -> tuple[Callable[[], SegmentTable], LoraSpec]:
    """What gives the table of segments on the device, and the spec."""
    is_single = len(batch.adapters) == len(batch.segments) == 1 and batch.segments[0].rank
    rows = [
        (*segment[:5], *struct.unpack("i", struct.pack("f", segment.factor)))
        for segment in (batch.segments if is_single else batch.adapters + batch.segments)
    ]
    count, ranks = next_power_of_two(len(rows)), min(next_power_of_two(max(*batch.ranks, 16)), 64)
    padded_rank, precision = ranks * ceil_div(max(batch.ranks), ranks), fp32_precision(gpu)
    spec = LoraSpec(count, ranks, padded_rank, gcd(8, *batch.ranks), precision, gpu.has_pdl)
    if is_single:
        return lambda: rows[0], spec
    rows += [(0,) * 6] * (count - len(rows))

    def upload() -> Tensor:
        is_cuda = device.type == "cuda"
        table = torch.tensor(rows, dtype=torch.int32, device="cpu", pin_memory=is_cuda)
        if is_cuda and torch.cuda.is_current_stream_capturing():
            _captured.append(table)
        return table.to(device, non_blocking=True)

    return upload, spec


KERNELS: list[Kernel] = [
    TritonKernel(LoraDownProblem, down),
    TritonKernel(LoraUpBackwardProblem, up_backward),
    TritonKernel(LoraDownBackwardProblem, down_backward),
]
