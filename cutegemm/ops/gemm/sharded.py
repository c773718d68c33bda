"""`mm` on `DTensor`s. Each rank multiplies its own shards, as it would in `torch.mm`."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from cutegemm.core.records import map_tensors, named_tensors
from cutegemm.formats.descriptors import RAW
from cutegemm.formats.operand import Operand
from cutegemm.ops.declaration import Op
from cutegemm.ops.gemm.arguments import Product, check, out_format


def product(op: Op, inputs: Product) -> Tensor:
    def multiply(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        operands = Operand(RAW, a), Operand(RAW, b.mT).T
        local = inputs._replace(a=operands[0], b=operands[1], after=(), out_dtype=dtype)
        return cast(Tensor, op.without_autocast(local))

    return distributed(multiply, inputs, reduces=True)


def distributed(
    multiply: Callable[[Tensor, Tensor, torch.dtype], Tensor], inputs: Product, reduces: bool
) -> Tensor:
    """Along each dimension of the mesh it keeps a split of M, N or K, and gathers any other.

    `multiply` takes a rank's own `a` and `b`. Unless it `reduces`, a bare result may be `Partial`.
    """
    from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

    is_unquantized = inputs.a.is_float and inputs.b.is_float
    if not (is_unquantized and all(isinstance(x, DTensor) for _, x in named_tensors(inputs))):
        raise TypeError(
            "If one argument is a DTensor, then a, b, bias and residual must all be, with no "
            "scales. For a quantised product, pass each rank's own part: see Quantized.shard and "
            ".to_local()."
        )
    a = cast(DTensor, inputs.a.data)
    b = cast(DTensor, inputs.b.data.mT if inputs.b.transposed else inputs.b.data)
    if b.dim() > 2 or out_format(inputs.after):
        raise ValueError("DTensors take no batched b and no out_format. Pass their .to_local().")
    like = inputs._replace(before=())
    dtype = check(
        map_tensors(like, lambda _, x: torch.empty(x.shape, dtype=a.dtype, device="meta"))
    ).dtype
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
    is_final = not inputs.after and not (reduces and summed in for_result)
    local = multiply(
        a.redistribute(placements=for_a).to_local(grad_placements=for_da),
        b.redistribute(placements=for_b).to_local(grad_placements=for_db),
        dtype if is_final else torch.float32,
    )
    full = torch.empty(*a.shape[:-1], b.shape[1], device="meta")
    result = DTensor.from_local(
        local, a.device_mesh, for_result, shape=full.shape, stride=full.stride()
    )
    if is_final:
        return result
    # The parts of K are added in FP32, so that the result is rounded once.
    total: Tensor = result.redistribute(
        placements=[whole if x == summed else x for x in for_result]
    )
    for stage in inputs.after:
        total = stage.reference(total)
    return total.to(dtype)
