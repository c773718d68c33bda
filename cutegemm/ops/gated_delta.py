"""`gated_delta_chunk_output`."""

import torch
from torch import Tensor

from cutegemm.dispatch.gpu import gpu_of
from cutegemm.formats.names import ceil_div, dtype_name
from cutegemm.ops.gradients import without_backward
from cutegemm.ops.tensors import check_float, one_device
from cutegemm.reference import sequence as reference
from cutegemm.triton_fallback import gated_delta as kernels

CHUNK = 64


def gated_delta_chunk_output(
    q: Tensor, k: Tensor, v: Tensor, h: Tensor, g: Tensor, *, scale: float | None = None
) -> Tensor:
    """Each chunk's output, from its first state `h` and its summed gates `g`. See docs/api.md."""
    check_float("q", q, {"B": None, "T": None, "H": None, "K": None})
    batches, length, heads, keys = q.shape
    front: dict[str, int | None] = {"B": batches, "T": length, "H": heads}
    check_float("k", k, front | {"K": keys})
    check_float("v", v, front | {"V": None})
    check_float("g", g, front)
    chunks = {"B": batches, "chunks": ceil_div(length, CHUNK), "H": heads}
    check_float("h", h, {**chunks, "K": keys, "V": v.shape[3]})
    if not q.dtype == k.dtype == v.dtype:
        came = ", ".join(dtype_name(x.dtype) for x in (q, k, v))
        raise TypeError(
            f"q, k and v are {came}, but must share one dtype. Convert them with .to()."
        )
    if scale is not None and not isinstance(scale, int | float):
        raise TypeError(f"scale must be a Python number, not {type(scale).__name__}. Use float().")
    device = one_device(q=q, k=k, v=v, h=h, g=g)
    arguments = q, k, v, h, g, max(keys, 1) ** -0.5 if scale is None else float(scale), CHUNK

    def run() -> Tensor:
        if device.type != "cuda" or not (q.numel() and v.numel()):
            return reference.gated_delta_chunk_output(*arguments)
        with torch.cuda.device(device):
            return kernels.chunk_output(*arguments, gpu_of(device))

    return without_backward("gated_delta_chunk_output", run, q, k, v, h, g)
