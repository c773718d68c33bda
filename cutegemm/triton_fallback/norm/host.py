"""Launches RMSNorm and the rotary embedding."""

from dataclasses import dataclass

from cutegemm.core.attention import RotateArgs, RotateProblem
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel, Launch
from cutegemm.core.norm import RmsNormArgs, RmsNormProblem
from cutegemm.formats.numeric import ceil_div, next_power_of_two
from cutegemm.triton_fallback.host import Launcher, TritonKernel, pdl_option

MAX_BLOCK, TILE_HEADS = 4096, 8


def rms_norm(like: RmsNormArgs, gpu: Gpu) -> Launch[RmsNormArgs]:
    from cutegemm.triton_fallback.norm import kernel

    k = like.x.shape[-1]
    block = min(next_power_of_two(k), MAX_BLOCK)
    run = Launcher(
        kernel.rms_norm,
        (like.x.numel() // k,),
        k,
        like.eps,
        like.offset,
        block,
        gpu.has_pdl,
        num_warps=max(block // 512, 1),
        **pdl_option(gpu),
    )
    return lambda args: run(args.out, args.x, args.gain, args.residual)


@dataclass(frozen=True)
class TritonRotateSpec:
    heads: int
    kv_heads: int
    head_dim: int
    padded_half: int
    width: int  # of the tables
    pdl: bool
    tile_heads: int = TILE_HEADS


def rotate(like: RotateArgs, gpu: Gpu) -> Launch[RotateArgs]:
    from cutegemm.triton_fallback.norm import kernel

    (batch, positions, heads, head_dim), kv_heads = like.q.shape, like.k.shape[2]
    (table_stride, width), padded_half = like.rotary.strides(), next_power_of_two(head_dim // 2)
    run = Launcher(
        kernel.rotate,
        (batch * positions, ceil_div(heads, TILE_HEADS) + ceil_div(kv_heads, TILE_HEADS)),
        like.q.stride()[:3],
        like.k.stride()[:3],
        positions,
        table_stride,
        float(like.rotary.eps),
        float(like.rotary.offset),
        TritonRotateSpec(heads, kv_heads, head_dim, padded_half, width, gpu.has_pdl),
        num_warps=2,
        **pdl_option(gpu),
    )
    return lambda args: run(*args[:4], *args.rotary[:4])


KERNELS: list[Kernel] = [
    TritonKernel(RmsNormProblem, rms_norm),
    TritonKernel(RotateProblem, rotate),
]
