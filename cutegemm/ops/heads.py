"""Checks that the attention calls share."""

from typing import Any

from torch import Tensor

from cutegemm.ops.gradients import needs_gradient

MAX_HEAD_SIZE = 256


def check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    given = "q, k and v have shapes"
    if k.shape != v.shape or q.shape[-1] != k.shape[-1]:
        raise ValueError(f"{given} {_shapes(q, k, v)}. k and v must match, and all share one D.")
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(
            f"{given} {_shapes(q, k, v)}, but the KV heads must divide the query heads. "
            "Heads come after positions: for [B, H, S, D], pass .transpose(1, 2)."
        )
    if not 0 < q.shape[-1] <= MAX_HEAD_SIZE:
        raise ValueError(f"The head size is {q.shape[-1]}, but must be from 1 to {MAX_HEAD_SIZE}.")


def softmax_scale(scale: Any, size: int) -> float:
    if scale is not None and not isinstance(scale, int | float):
        raise TypeError(f"scale must be a Python number, not {type(scale).__name__}. Use float().")
    return float(size**-0.5 if scale is None else scale)


def refuse_gradients(name: str, *inputs: Any) -> None:
    if needs_gradient(*inputs):
        raise ValueError(
            f"cutegemm.{name} has no backward, but an input needs a gradient. Use torch.no_grad(), "
            "or torch's scaled_dot_product_attention for training."
        )


def along_d(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _shapes(*tensors: Tensor) -> str:
    return ", ".join(str(list(x.shape)) for x in tensors)
