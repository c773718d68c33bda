"""Launches the gradient of grouped weights."""

from torch import Tensor

from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import ceil_div, next_power_of_two
from cutegemm.triton_fallback import chips

SIDE = 128


def grouped_outer(out: Tensor, left: Tensor, right: Tensor, offsets: Tensor, gpu: Gpu) -> Tensor:
    from cutegemm.triton_fallback.grouped_gradient_kernel import grouped_outer as kernel

    experts, height, width = out.shape
    kernel[(experts * ceil_div(height, SIDE) * ceil_div(width, SIDE),)](
        out, left, right, offsets, len(left), height, width, left.stride(), right.stride(),
        next_power_of_two(experts), SIDE, 128 // left.itemsize, chips.fp32_precision(gpu),
        num_warps=8, num_stages=3 if gpu.shared_kib > 96 else 2,
    )  # fmt: skip
    return out
