"""`attention`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cutegemm.core.attention import PLAIN_SOFTMAX, AttentionArgs
from cutegemm.core.checks import (
    check_heads,
    check_option,
    check_tensor,
    one_device,
    refuse_gradients,
    softmax_scale,
)
from cutegemm.core.records import record
from cutegemm.core.torch_private import allocator
from cutegemm.dispatch.choice import KernelOption, Plan
from cutegemm.dispatch.launch import lazy_launch
from cutegemm.formats.numeric import HALVES
from cutegemm.formats.operand import new_tuple
from cutegemm.ops.attention.softmax_options import (
    Attended,
    attended,
    check_softmax,
    fake_results,
    prepare_results,
)
from cutegemm.ops.declaration import Op, casting


@record
class Attention(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    sinks: Tensor | None
    key_mask: Tensor | None
    causal: bool
    scale: float | None
    qk: str | None
    pv: str | None
    accumulate: str
    window: int | None
    softcap: float | None
    return_lse: bool
    kernel: KernelOption


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    qk: str | None = None,
    accumulate: str = "fp32",
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    kernel: str | Plan | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    pv: str | None = None,
    return_lse: bool = False,
) -> Attended:
    """Computes `softmax(scale * q @ k.T) @ v` over whole sequences. It has no backward.

    Args:
        q: `[B, Sq, H, D]` in BF16 or FP16, or `[T, H, D]` with `cu_seqlens`. D is at most 256.
        k: `[B, Sk, Hkv, D]`, or `[T, Hkv, D]`. Hkv must divide H.
        v: the same shape as `k`, except that its D may differ.
        causal: whether to apply a causal mask, which is aligned to the bottom right.
        scale: the factor of the scores. The default is `D ** -0.5`.
        qk: "int8" or "fp8", to compute `q @ k.T` in 8 bits.
        accumulate: "fp32", or "fp16" to allow FP16 accumulators for each block of `P @ V`.
        cu_seqlens_q: `[B + 1]` in INT32: 0, then where each packed sequence of `q` ends.
        cu_seqlens_k: the same for `k` and `v`.
        kernel: a back end ("sm90", "triton"), a kernel's name or a `Plan`, to force that choice.
        window: how many keys a query sees, ending with its own position. It needs `causal`.
        softcap: a number c, which turns each scaled score s into `c * tanh(s / c)`.
        sinks: `[H]`: one more logit for each head, which counts only in the softmax's denominator.
        key_mask: `[B, Sk]` or `[T]` booleans. No query sees a key whose entry is false.
        pv: "fp8", to compute `P @ V` in 8 bits, with each block's sums added up in FP32.
        return_lse: whether to also return the natural log of each softmax's denominator.

    Returns:
        A tensor like `q`, with the D of `v`. With `return_lse`, also `q.shape[:-1]` in FP32.

    Example:
        >>> q = torch.randn(2, 100, 8, 128, dtype=torch.bfloat16)
        >>> k, v = torch.randn(2, 2, 100, 2, 128, dtype=torch.bfloat16)
        >>> cutegemm.attention(q, k, v, causal=True).shape
        torch.Size([2, 100, 8, 128])
    """
    tensors = q, k, v, cu_seqlens_q, cu_seqlens_k, sinks, key_mask
    options = causal, scale, qk, pv, accumulate, window, softcap, return_lse, kernel
    return ATTENTION.run(new_tuple(Attention, tensors + options))


def _check(inputs: Attention) -> None:
    q, k, v, cu_seqlens_q, cu_seqlens_k, sinks, key_mask = inputs[:7]
    causal, scale, qk, pv, accumulate, window, softcap, _, _ = inputs[7:]
    is_packed = cu_seqlens_q is not None or cu_seqlens_k is not None
    dims = "T, H, D" if is_packed else "B, S, H, D"
    check_tensor("q", q, dims, HALVES)
    check_tensor("k", k, dims, (q.dtype,))
    check_tensor("v", v, dims, (q.dtype,))
    check_heads(q, k, v)
    if is_packed:
        _check_starts(cu_seqlens_q, cu_seqlens_k)
    elif q.shape[0] != k.shape[0]:
        raise ValueError(f"q has a batch of {q.shape[0]}, but k and v of {k.shape[0]}.")
    check_option("qk", qk, (None, "int8", "fp8"))
    check_option("pv", pv, (None, "fp8"))
    check_option("accumulate", accumulate, ("fp32", "fp16"))
    check_softmax(q, k.shape[:-2], sinks, key_mask, window, softcap)
    if window is not None and not causal:
        raise ValueError("A window ends at each query's own position. Pass causal=True with it.")
    if (qk or pv) and key_mask is not None:
        raise ValueError("Masked keys would set the 8-bit scales. Pack the keys with cu_seqlens.")
    one_device(q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    softmax_scale(scale, q.shape[-1])
    refuse_gradients("attention", q, k, v, sinks)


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


def _prepare(like: Attention) -> Callable[[Attention], Attended]:
    q, k, v, q_starts, _, sinks, key_mask = like[:7]
    causal, scale, qk, pv, accumulate, window, softcap, return_lse, kernel = like[7:]
    fp16_acc = accumulate == "fp16" and q.dtype == torch.float16
    options = softmax_scale(scale, q.shape[-1]), bool(causal), qk, fp16_acc
    allocate = allocator((*q.shape[:-1], v.shape[-1]), q.dtype, q.device)
    results, launch = prepare_results(q, allocate, window, softcap, return_lse), lazy_launch(kernel)
    if not (q.numel() and k.numel()) or (q_starts is not None and len(q_starts) < 2):
        return lambda inputs: attended(*results(inputs.sinks, None, True))
    repeats_heads = k.stride(-2) == v.stride(-2) == 0
    rest = *options, None, None, PLAIN_SOFTMAX, pv

    def call_as_given(inputs: Attention) -> Tensor:
        launch(new_tuple(AttentionArgs, (out := allocate(), *inputs[:3], *rest)))
        return out

    def call(inputs: Attention) -> Attended:
        q, k, v, q_starts, k_starts, sinks, key_mask = inputs[:7]
        if repeats_heads:
            k, v = k[..., :1, :], v[..., :1, :]
        q, k, v = map(contiguous_rows, (q, k, v))
        out, softmax = results(sinks, key_mask, False)
        tensors, own = (out, q, k, v), softmax
        if q_starts is not None:
            key_mask, lse = (x if x is None else x[None] for x in (softmax.key_mask, softmax.lse))
            tensors = out[None], q[None], k[None], v[None]
            own = softmax._replace(key_mask=key_mask, lse=lse)
        launch(AttentionArgs(*tensors, *options, q_starts, k_starts, own, pv))
        return attended(out, softmax)

    is_plain = q_starts is sinks is key_mask is window is softcap is None and not return_lse
    return call_as_given if is_plain and not (repeats_heads or needs_copies(q, k, v)) else call


def needs_copies(*tensors: Tensor | None) -> bool:
    return any(x is not None and x.stride(-1) != 1 for x in tensors)


def contiguous_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


ATTENTION = Op(
    "attention",
    Attention,
    _prepare,
    lambda inputs: fake_results(inputs.q, inputs.v, inputs.return_lse),
    check=_check,
    autocast=casting("q", "k", "v"),
)
