"""`rotate`."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from cutegemm.core.attention import RotateArgs
from cutegemm.core.checks import (
    MAX_HEAD_DIM,
    check_float,
    check_numbers,
    check_tensor,
    needs_gradient,
    one_device,
)
from cutegemm.core.records import map_tensors, record
from cutegemm.core.rotary import Rotary
from cutegemm.core.torch_private import allocator
from cutegemm.dispatch.choice import KernelOption, Plan
from cutegemm.dispatch.launch import lazy_launch
from cutegemm.formats.numeric import FLOATS, HALVES
from cutegemm.formats.operand import new_tuple
from cutegemm.ops.attention.prefill import contiguous_rows, needs_copies
from cutegemm.ops.declaration import Op, casting
from cutegemm.reference.attention import rotated

Rotated = tuple[Tensor, Tensor]


@record
class Rotate(NamedTuple):
    q: Tensor
    k: Tensor
    rotary: tuple[Rotary]
    kernel: KernelOption = None


def rotate(q: Tensor, k: Tensor, rotary: Rotary, *, kernel: str | Plan | None = None) -> Rotated:
    """Applies a rotary embedding, and any norm of each head, in FP32 and in one launch.

    Args:
        q: `[B, S, H, D]` in BF16 or FP16. D is even, and at most 256.
        k: `[B, S, Hkv, D]`. Both may be slices of one product's result.
        rotary: the cosines and sines of the S positions, and any gains.
        kernel: a back end ("sm90", "triton"), a kernel's name or a `Plan`, to force that choice.

    Returns:
        New tensors like `q` and `k`.

    Example:
        >>> q = torch.tensor([1, 2], dtype=torch.float16).view(1, 1, 1, 2)
        >>> quarter_turn = cutegemm.Rotary(torch.zeros(1, 1, 1), torch.ones(1, 1, 1))
        >>> cutegemm.rotate(q, q, quarter_turn)[0].flatten().tolist()
        [-2.0, 1.0]
    """
    return ROTATE.run(new_tuple(Rotate, (q, k, (rotary,), kernel)))


def check_rotary(rotary: Rotary, q: Tensor) -> None:
    if not isinstance(rotary, Rotary):
        raise TypeError(f"rotary must be a cutegemm.Rotary, not {type(rotary).__name__}.")
    (cos, sin, q_gain, k_gain, eps, offset), (batch, positions, _, size) = rotary, q.shape
    if size % 2 or size > MAX_HEAD_DIM:
        raise ValueError(f"The head size is {size}, but must be even and at most {MAX_HEAD_DIM}.")
    check_tensor("cos", cos, "B, S, D", FLOATS)
    check_tensor("sin", sin, "B, S, D", (cos.dtype,))
    rows, count, width = cos.shape
    fits = (rows == 1 or rows == batch) and (width == size or 2 * width == size)
    if not (fits and count == positions and sin.shape == cos.shape):
        raise ValueError(
            f"cos has shape {list(cos.shape)} and sin {list(sin.shape)}, but both must be "
            f"[1 or {batch}, {positions}, {size} or {size // 2}]. Index them by position first."
        )
    if q_gain is not None or k_gain is not None:
        check_float("q_gain", q_gain, {"D": size})
        check_float("k_gain", k_gain, {"D": size})
        check_tensor("k_gain", k_gain, "D", (q_gain.dtype,))  # type: ignore[union-attr]
    check_numbers(eps=eps, offset=offset)
    one_device(q=q, cos=cos, sin=sin, q_gain=q_gain, k_gain=k_gain)


def is_contiguous(rotary: Rotary) -> bool:
    return all(x.is_contiguous() for x in rotary if isinstance(x, Tensor))


def contiguous(rotary: Rotary) -> Rotary:
    return map_tensors(rotary, lambda _, x: x.contiguous())


def _check(inputs: Rotate) -> None:
    q, k, (rotary,), _ = inputs
    check_tensor("q", q, "B, S, H, D", HALVES)
    check_tensor("k", k, "B, S, H, D", (q.dtype,))
    if q.shape[:2] != k.shape[:2] or q.shape[3] != k.shape[3]:
        raise ValueError(
            f"q has shape {list(q.shape)} and k {list(k.shape)}, but only their heads may differ. "
            "Heads come after positions: for [B, H, S, D], pass .transpose(1, 2)."
        )
    one_device(q=q, k=k)
    check_rotary(rotary, q)


def _prepare(like: Rotate) -> Callable[[Rotate], Rotated]:
    if not (like.q.numel() and like.k.numel()):
        return _in_torch
    allocate_q, allocate_k = (allocator(x.shape, x.dtype, x.device) for x in (like.q, like.k))
    copies = needs_copies(like.q, like.k) or not is_contiguous(*like.rotary)
    launch = lazy_launch(like.kernel)

    def call(inputs: Rotate) -> Rotated:
        q, k, (rotary,), _ = inputs
        if copies:
            q, k, rotary = contiguous_rows(q), contiguous_rows(k), contiguous(rotary)
        results = allocate_q(), allocate_k()
        launch(new_tuple(RotateArgs, (*results, q, k, rotary)))
        return results

    return call


def _in_torch(inputs: Rotate) -> Rotated:
    return rotated(inputs.q, inputs.k, *inputs.rotary)


def _simplify(op: Op, inputs: Rotate, is_direct: bool) -> Callable[[Rotate], Rotated] | None:
    """The kernels have no backward, so autograd goes through the reference."""
    return _in_torch if needs_gradient(inputs.q, inputs.k, *inputs.rotary[0]) else None


ROTATE = Op(
    "rotate",
    Rotate,
    _prepare,
    lambda inputs: (inputs.q.new_empty(inputs.q.shape), inputs.k.new_empty(inputs.k.shape)),
    check=_check,
    autocast=casting("q", "k"),
    simplify=_simplify,
)
