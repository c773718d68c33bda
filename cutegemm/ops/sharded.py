"""`mm` on `DTensor`s. Each rank multiplies its own shards, as it would in `torch.mm`."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from cutegemm.ops.arguments import check
from cutegemm.ops.checks import check_is_float
from cutegemm.reference.activations import finish


def has_dtensor(*values: object) -> bool:
    """It goes by the name, because importing the class takes a second."""
    return any(type(x).__name__ == "DTensor" for x in values)


def product(
    local_product: Callable[..., Tensor], a: object, b: object, scales: tuple[object, object],
    bias: Tensor | None, activation: str | None, residual: Tensor | None,
    output: torch.dtype | str | None,
) -> Tensor:  # fmt: skip
    """Along each dimension of the mesh it keeps a split of M, N or K, and gathers any other."""
    from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

    tensors = [a, b, *(x for x in (bias, residual) if x is not None)]
    if not all(isinstance(x, DTensor) for x in tensors) or any(x is not None for x in scales):
        raise TypeError(
            "If one argument is a DTensor, then a, b, bias and residual must all be, with no "
            "scales. For a quantised product, pass each rank's own part: see Quantized.shard and "
            ".to_local()."
        )
    a, b = cast(DTensor, check_is_float("a", a)), cast(DTensor, check_is_float("b", b))
    if b.dim() > 2 or isinstance(output, str):
        raise ValueError("DTensors take no batched b and no out_format. Pass their .to_local().")
    like_a, like_b, like_bias, like_residual = (
        cast(Tensor, x if x is None else torch.empty(x.shape, dtype=x.dtype, device="meta"))
        for x in (a, b, bias, residual)
    )
    checked = check(
        like_a, like_b, bias=like_bias, activation=activation, residual=like_residual,
        out_dtype=output,
    )  # fmt: skip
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
    is_final = len(tensors) == 2 and activation is None and summed not in for_result
    local = local_product(
        a.redistribute(placements=for_a).to_local(grad_placements=for_da),
        b.redistribute(placements=for_b).to_local(grad_placements=for_db),
        output=checked.dtype if is_final else torch.float32,
    )
    like = torch.empty(*a.shape[:-1], b.shape[1], device="meta")
    result = DTensor.from_local(
        local, a.device_mesh, for_result, shape=like.shape, stride=like.stride()
    )
    if is_final:
        return result
    # The parts of K are added in FP32, so that the result is rounded once.
    result = result.redistribute(placements=[whole if x == summed else x for x in for_result])
    return finish(result if bias is None else result + bias, activation, residual).to(checked.dtype)
