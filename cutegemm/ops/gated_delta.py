"""`gated_delta_chunk_output`."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core.torch_private import untraced
from cutegemm.formats.numeric import ceil_div, dtype_name
from cutegemm.ops.devices import run_on
from cutegemm.ops.gradients import needs_gradient, refuse_backward
from cutegemm.ops.heads import softmax_scale
from cutegemm.ops.library import autocast
from cutegemm.ops.tensors import check_float, one_device
from cutegemm.reference import sequence as reference
from cutegemm.triton_fallback import gated_delta as kernels

CHUNK = 64


def gated_delta_chunk_output(
    q: Tensor, k: Tensor, v: Tensor, h: Tensor, g: Tensor, *, scale: float | None = None
) -> Tensor:
    """Each chunk's output, from its first state `h` and its summed gates `g`. See docs/api.md."""
    q, k, v = autocast(q, k, v)
    check_float("q", q, {"B": None, "T": None, "H": None, "K": None})
    batches, length, heads, keys = q.shape
    front: dict[str, int | None] = {"B": batches, "T": length, "H": heads}
    check_float("k", k, front | {"K": keys})
    check_float("v", v, front | {"V": None})
    check_float("g", g, front)
    chunks = {"B": batches, "chunks": ceil_div(length, CHUNK), "H": heads}
    check_float("h", h, {**chunks, "K": keys, "V": v.shape[3]})
    if not q.dtype == k.dtype == v.dtype:
        given = ", ".join(dtype_name(x.dtype) for x in (q, k, v))
        raise TypeError(
            f"q, k and v are {given}, but must share one dtype. Convert them with .to()."
        )
    one_device(q=q, k=k, v=v, h=h, g=g)
    run = _op if is_compiling() or needs_gradient(q, k, v, h, g) else _output
    return run(q, k, v, h, g, softmax_scale(scale, max(keys, 1)))


@untraced
def _output(q: Tensor, k: Tensor, v: Tensor, h: Tensor, g: Tensor, scale: float) -> Tensor:
    if not q.numel():
        return v.new_zeros(v.shape)
    arguments = q, k, v, h, g, scale, CHUNK
    return run_on(v, reference.gated_delta_chunk_output, kernels.chunk_output, *arguments)


_op = torch.library.custom_op("cutegemm::gated_delta_chunk_output", _output, mutates_args=())
_op.register_fake(lambda q, k, v, *_: v.new_empty(v.shape))
_op.register_autograd(lambda *_: refuse_backward("gated_delta_chunk_output", "its inputs"))
