"""Launches the gated delta rule's chunk output."""

import torch
from torch import Tensor

from cutegemm.core.gpu import Gpu
from cutegemm.formats.numeric import ceil_div
from cutegemm.triton_fallback import chips


def chunk_output(
    q: Tensor, k: Tensor, v: Tensor, h: Tensor, g: Tensor, scale: float, chunk: int, gpu: Gpu
) -> Tensor:
    from cutegemm.triton_fallback.gated_delta_kernel import chunk_output as kernel

    (batches, length, heads, keys), values = q.shape, v.shape[3]
    out = torch.empty_like(v, memory_format=torch.contiguous_format)
    # 256 bytes of each line at a time, or half that where shared memory is short.
    most = (256 if gpu.shared_kib > 64 else 128) // q.itemsize
    key_run, value_run = (
        next(n for n in (16, 32, 64, most) if n >= min(x, most)) for x in (keys, values)
    )
    grid = (batches * ceil_div(length, chunk) * heads * ceil_div(values, value_run),)
    kernel[grid](
        out, q, k, v, h, g, scale, length, heads, *(x.stride() for x in (q, k, v, h, g)),
        KEYS=keys, VALUES=values, CHUNK=chunk, KEY_RUN=key_run, VALUE_RUN=value_run,
        PRECISION=chips.fp32_precision(gpu), num_warps=4, num_stages=1,
    )  # fmt: skip
    return out
