"""Launches the sort before `moe`'s products, and the sum after them."""

from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel, Launch
from cutegemm.core.moe import (
    MoeSortArgs,
    MoeSortProblem,
    MoeSumArgs,
    MoeSumBackwardArgs,
    MoeSumBackwardProblem,
    MoeSumProblem,
)
from cutegemm.formats.numeric import ceil_div
from cutegemm.triton_fallback.host import Launcher, TritonKernel, pdl_option

SORT_BLOCK, SUM_BLOCK = 4096, 1024


def sort(like: MoeSortArgs, gpu: Gpu) -> Launch[MoeSortArgs]:
    from cutegemm.triton_fallback.moe import kernel

    ids, experts = like.ids, len(like.out)
    run = Launcher(
        kernel.sort,
        (experts + 1,),
        ids.numel(),
        ids.shape[1],
        experts,
        SORT_BLOCK,
        gpu.has_pdl,
        num_warps=16,
        **pdl_option(gpu),
    )
    return lambda args: run(*args)


def add_up(like: MoeSumArgs, gpu: Gpu) -> Launch[MoeSumArgs]:
    from cutegemm.triton_fallback.moe import kernel

    tokens, width = like.out.shape
    run = Launcher(
        kernel.add_up,
        (tokens, ceil_div(width, SUM_BLOCK)),
        like.ids.shape[1],
        like.experts,
        width,
        SUM_BLOCK,
        gpu.has_pdl,
        **pdl_option(gpu),
    )
    return lambda args: run(*args[:-1])


def add_up_backward(like: MoeSumBackwardArgs, gpu: Gpu) -> Launch[MoeSumBackwardArgs]:
    from cutegemm.triton_fallback.moe import kernel

    sizes = like.ids.shape[1], like.experts, like.out.shape[1]
    run = Launcher(kernel.add_up_backward, (len(like.out),), *sizes, SUM_BLOCK)
    return lambda args: run(*args[:-1])


KERNELS: list[Kernel] = [
    TritonKernel(MoeSortProblem, sort),
    TritonKernel(MoeSumProblem, add_up),
    TritonKernel(MoeSumBackwardProblem, add_up_backward),
]
