"""`mm` on `DTensor`s. Each rank multiplies its own shards, as it would in `torch.mm`."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from cutegemm.ops.arguments import check
from cutegemm.ops.checks import check_is_float
from cutegemm.reference.gemm import ACTIVATIONS


def has_dtensor(*values: object) -> bool:
    """It goes by the name, because importing the class takes a second."""
    return any(type(x).__name__ == "DTensor" for x in values)


def product(
    local_product: Callable[..., Tensor], a: object, b: object, scales: tuple[object, object],
    bias: Tensor | None, activation: str | None, out_dtype: torch.dtype | None,
) -> Tensor:  # fmt: skip
    """Along each dimension of the mesh it keeps a split of M, N or K, and gathers any other."""
    from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

    tensors = [a, b] if bias is None else [a, b, bias]
    if not all(isinstance(x, DTensor) for x in tensors) or any(x is not None for x in scales):
        raise TypeError(
            "If one argument is a DTensor, then a, b and bias must all be, with no scales. For a "
            "quantised product, pass each rank's own part: see Quantized.shard and .to_local()."
        )
    a, b = cast(DTensor, check_is_float("a", a)), cast(DTensor, check_is_float("b", b))
    like_a, like_b, *like_bias = (
        torch.empty(x.shape, dtype=x.dtype, device="meta") for x in cast(list[DTensor], tensors)
    )
    checked = check(
        like_a, like_b, bias=next(iter(like_bias), None), activation=activation, out_dtype=out_dtype
    )
    if a.device_mesh != b.device_mesh:
        raise ValueError("a and b are on different device meshes. Distribute both over one.")
    last, whole, summed = a.dim() - 1, Replicate(), Partial()

    def split(of_a: Placement, of_b: Placement) -> tuple[Placement, ...]:
        """The placements of `a`, of `b`, of the result, and of the gradients of `a` and `b`."""
        if type(of_a) is Shard and of_a.dim < last:
            return of_a, whole, of_a, of_a, summed
        if of_b == Shard(1):
            return whole, of_b, Shard(last), summed, of_b
        if of_b == Shard(0):
            return Shard(last), of_b, summed, Shard(last), of_b
        return (whole,) * 5

    for_a, for_b, for_result, for_da, for_db = zip(
        *map(split, a.placements, b.placements), strict=True
    )
    is_final = bias is None and activation is None and summed not in for_result
    local = local_product(
        a.redistribute(placements=for_a).to_local(grad_placements=for_da),
        b.redistribute(placements=for_b).to_local(grad_placements=for_db),
        out_dtype=checked.dtype if is_final else torch.float32,
    )
    like = torch.empty(checked.shape, device="meta")
    result = DTensor.from_local(
        local, a.device_mesh, for_result, shape=like.shape, stride=like.stride()
    )
    if is_final:
        return result
    # The parts of K are added in FP32, so that the result is rounded once.
    result = result.redistribute(placements=[whole if x == summed else x for x in for_result])
    return ACTIVATIONS[activation](result if bias is None else result + bias).to(checked.dtype)
