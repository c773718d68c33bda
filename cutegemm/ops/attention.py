"""`attention`."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core.attention import AttentionArgs
from cutegemm.core.kernel import new_tuple
from cutegemm.core.torch_private import allocator, is_any_autocast_enabled
from cutegemm.dispatch.choice import Forced, KernelOption, Plan, as_forced
from cutegemm.dispatch.launch import lazy_launch
from cutegemm.dispatch.launch_cache import find_call, run_cached
from cutegemm.formats.numeric import HALVES
from cutegemm.ops.checks import (
    check_heads,
    check_option,
    check_tensor,
    one_device,
    refuse_gradients,
    softmax_scale,
)
from cutegemm.ops.library import autocast, define_op


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, scale: float | None = None,
    qk: str | None = None, accumulate: str = "fp32", cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None, kernel: str | Plan | None = None,
) -> Tensor:  # fmt: skip
    """Computes `softmax(scale * q @ k.T) @ v` over whole sequences. It has no backward.

    Args:
        q: `[B, Sq, H, D]` in BF16 or FP16, or `[T, H, D]` with `cu_seqlens`. D is at most 256.
        k: `[B, Sk, Hkv, D]`, or `[T, Hkv, D]`. Hkv must divide H.
        v: the same shape as `k`.
        causal: whether to apply a causal mask, which is aligned to the bottom right.
        scale: the factor of the scores. The default is `D ** -0.5`.
        qk: "int8" or "fp8", to compute `q @ k.T` in 8 bits.
        accumulate: "fp32", or "fp16" to allow FP16 accumulators for each block of `P @ V`.
        cu_seqlens_q: `[B + 1]` in INT32: 0, then where each packed sequence of `q` ends.
        cu_seqlens_k: the same for `k` and `v`.
        kernel: a back end ("sm90", "triton"), a kernel's name or a `Plan`, to force that choice.

    Returns:
        A tensor with the shape and dtype of `q`.

    Example:
        >>> q = torch.randn(2, 100, 8, 128, dtype=torch.bfloat16)
        >>> k, v = torch.randn(2, 2, 100, 2, 128, dtype=torch.bfloat16)
        >>> cutegemm.attention(q, k, v, causal=True).shape
        torch.Size([2, 100, 8, 128])
    """
    if is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    values = q, k, v, cu_seqlens_q, cu_seqlens_k
    if not is_compiling():
        if call := find_call(_prepare, values, (causal, scale, qk, accumulate, kernel)):
            return call(*values)
    _check(*values, qk, accumulate)
    refuse_gradients("attention", q, k, v)
    fp16_acc = accumulate == "fp16" and q.dtype == torch.float16
    return _op(
        *values, bool(causal), softmax_scale(scale, q.shape[-1]), qk, fp16_acc, *as_forced(kernel)
    )


def _check(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None,
    qk: str | None, accumulate: str,
) -> None:  # fmt: skip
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
    check_option("accumulate", accumulate, ("fp32", "fp16"))
    one_device(q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)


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


def _attention(
    q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor | None, k_starts: Tensor | None,
    causal: bool, scale: float, qk: str | None, half_sums: bool, kernel_name: str | None = None,
    config: str | None = None,
) -> Tensor:  # fmt: skip
    options = causal, scale, qk, "fp16" if half_sums else "fp32", Forced(kernel_name, config)
    return run_cached(_prepare, (q, k, v, q_starts, k_starts), *options)


def _prepare(
    q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor | None, k_starts: Tensor | None,
    causal: bool, scale: float | None, qk: str | None, accumulate: str, kernel: KernelOption,
) -> Callable[..., Tensor]:  # fmt: skip
    _check(q, k, v, q_starts, k_starts, qk, accumulate)
    fp16_acc = accumulate == "fp16" and q.dtype == torch.float16
    options = softmax_scale(scale, q.shape[-1]), bool(causal), qk, fp16_acc
    allocate, launch = allocator(q.shape, q.dtype, q.device), lazy_launch(kernel)
    if not (q.numel() and k.numel()) or (q_starts is not None and len(q_starts) < 2):
        return lambda *_: allocate().zero_()
    repeats_heads = k.stride(-2) == v.stride(-2) == 0

    def call_as_given(q: Tensor, k: Tensor, v: Tensor, *starts: None) -> Tensor:
        launch(new_tuple(AttentionArgs, (out := allocate(), q, k, v, *options, *starts)))
        return out

    def call(q: Tensor, k: Tensor, v: Tensor, *starts: Tensor | None) -> Tensor:
        if repeats_heads:
            k, v = k[..., :1, :], v[..., :1, :]
        q, k, v = map(contiguous_rows, (q, k, v))
        if starts[0] is None:
            return call_as_given(q, k, v, None, None)
        out = allocate().zero_()  # the queries may end on padding that belongs to no sequence
        q_starts, k_starts = (cast(Tensor, x).contiguous() for x in starts)
        launch(AttentionArgs(out[None], q[None], k[None], v[None], *options, q_starts, k_starts))
        return out

    is_usual = q_starts is None and not needs_copies(q, k, v)
    return call_as_given if is_usual and not repeats_heads else call


def needs_copies(*tensors: Tensor | None) -> bool:
    return any(x is not None and x.stride(-1) != 1 for x in tensors)


def contiguous_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


_op = define_op("attention", _attention, lambda op: op.q.new_empty(op.q.shape))
