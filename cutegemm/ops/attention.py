"""`attention`."""

from typing import Any

import torch
from torch import Tensor

from cutegemm.core.gpu import Gpu
from cutegemm.dispatch.binding import load_or_fall_back
from cutegemm.formats.numeric import HALVES, dtype_name
from cutegemm.ops import heads
from cutegemm.ops.devices import run_on
from cutegemm.ops.library import autocast, traced_as
from cutegemm.ops.tensors import check_option, check_tensor, one_device
from cutegemm.reference import attention as reference
from cutegemm.sm90 import attention as sm90
from cutegemm.triton_fallback import attention as kernels


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, scale: float | None = None,
    qk: str | None = None, accumulate: str = "fp32", cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """For `[B, S, H, D]`, or `[T, H, D]` with `cu_seqlens`. See docs/attention.md."""
    q, k, v = autocast(q, k, v)
    is_packed = cu_seqlens_q is not None or cu_seqlens_k is not None
    dims = "T, H, D" if is_packed else "B, S, H, D"
    check_tensor("q", q, dims, HALVES)
    check_tensor("k", k, dims, (q.dtype,))
    check_tensor("v", v, dims, (q.dtype,))
    heads.check_heads(q, k, v)
    if is_packed:
        _check_starts(cu_seqlens_q, cu_seqlens_k)
    elif q.shape[0] != k.shape[0]:
        raise ValueError(f"q has a batch of {q.shape[0]}, but k and v of {k.shape[0]}.")
    check_option("qk", qk, (None, "int8", "fp8"))
    check_option("accumulate", accumulate, ("fp32", "fp16"))
    one_device(q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    heads.refuse_gradients("attention", q, k, v)
    half_sums = accumulate == "fp16" and q.dtype == torch.float16
    scale = heads.softmax_scale(scale, q.shape[-1])
    return _attention(q, k, v, cu_seqlens_q, cu_seqlens_k, bool(causal), scale, qk, half_sums)


def _check_starts(q_starts: Tensor | None, k_starts: Tensor | None) -> None:
    if q_starts is None or k_starts is None:
        raise ValueError("Pass both cu_seqlens_q and cu_seqlens_k. They may be the same tensor.")
    check_tensor("cu_seqlens_q", q_starts, "B + 1", (torch.int32,))
    check_tensor("cu_seqlens_k", k_starts, "B + 1", (torch.int32,))
    if q_starts.shape != k_starts.shape or q_starts.shape[0] == 0:
        raise ValueError(
            f"cu_seqlens_q has {len(q_starts)} entries and cu_seqlens_k {len(k_starts)}, but each "
            "must hold 0 and then the end of every sequence."
        )


@traced_as("attention", lambda q, *_: q.new_empty(q.shape))
def _attention(
    q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor | None, k_starts: Tensor | None,
    causal: bool, scale: float, qk: str | None, half_sums: bool,
) -> Tensor:  # fmt: skip
    # Packed queries may end on padding that belongs to no sequence.
    out = q.new_empty(q.shape) if q_starts is None and k.numel() else q.new_zeros(q.shape)
    if q.is_meta or not (q.numel() and k.numel()) or (q_starts is not None and len(q_starts) < 2):
        return out
    if k.stride(-2) == v.stride(-2) == 0:
        k, v = k[..., :1, :], v[..., :1, :]
    tensors = [heads.along_d(x if q_starts is None else x[None]) for x in (out, q, k, v)]
    starts = tuple(x if x is None else x.contiguous() for x in (q_starts, k_starts))
    arguments: Any = *tensors, starts, causal, scale, qk, half_sums
    run_on(q, reference.attention, _on_gpu, *arguments)
    return out


def _on_gpu(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, starts: Any, causal: bool, scale: float,
    qk: str | None, half_sums: bool, gpu: Gpu,
) -> None:  # fmt: skip
    is_served = starts[0] is None and scale > 0 and sm90.serves(q, k, v, gpu)
    if is_served and (run := load_or_fall_back(sm90.build(dtype_name(q.dtype), qk, gpu))):
        k, k_scales = kernels.narrowed(k, None, qk, sm90.BLOCK, gpu) if qk else (k, None)
        return sm90.launch(run, out, q, k, k_scales, v, causal, scale)
    return kernels.attention(out, q, k, v, starts, causal, scale, qk, half_sums, gpu)
