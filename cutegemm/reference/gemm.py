"""What `mm` computes, in float64."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from cutegemm.core.gemm import GemmArgs, GemmProblem, GroupedOuterArgs, GroupedOuterProblem, Operand
from cutegemm.formats.layouts import swizzled_size
from cutegemm.formats.numeric import with_dtype
from cutegemm.formats.scaled import Scaled
from cutegemm.reference.lora import unpack_bits

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "silu": torch.nn.functional.silu,
}


def gemm(problem: GemmProblem, args: GemmArgs) -> None:
    a, bias = _values(problem.a, (problem.m, problem.k), args.a), args.epilogue.bias

    def product(rows: Tensor, b: Scaled, bias: Tensor | None) -> Tensor:
        weight = _values(problem.b, (problem.n, problem.k), b)
        if problem.batch_invariant:  # BLAS picks its order of summation by the shape
            result = torch.stack([row.clone() @ weight.T for row in rows])
        else:
            result = rows @ weight.T
        return (
            result if bias is None else result + bias.as_strided([problem.n], [problem.bias_stride])
        )

    if args.offsets is None:
        result = product(a, args.b, bias)
    else:
        result, scales = a.new_zeros(problem.m, problem.n), args.b.scale
        for i, rows in enumerate(_groups(args.offsets)):
            b = args.b._replace(
                data=args.b.data[i], scale=scales[i] if isinstance(scales, Tensor) else scales
            )
            result[rows] = product(a[rows], b, None if bias is None else bias[i])
    if args.low_rank:
        s, up, mask = args.low_rank
        term = s.double() @ up.double().T
        result += term if mask is None else term.where(unpack_bits(mask, problem.n), 0)
    result = ACTIVATIONS[problem.activation](result)
    args.out.copy_(result.long() if args.out.dtype == torch.int32 else result.float())


def grouped_outer(problem: GroupedOuterProblem, args: GroupedOuterArgs) -> None:
    for expert, rows in enumerate(_groups(args.offsets)):
        args.out[expert] = args.a[rows].double().T @ args.b[rows].double()


def _groups(offsets: Tensor) -> list[slice]:
    """A group whose offset falls below an earlier one is empty."""
    return [slice(*pair) for pair in pairwise([0, *offsets.clamp(min=0).cummax(0)[0].tolist()])]


def _values(operand: Operand, shape: tuple[int, int], x: Scaled) -> Tensor:
    """Like a kernel, this takes only the addresses from `x`, and the layout from the problem."""
    format, (dtype, scale_dtype) = operand.descriptor, operand.dtypes
    data = x.data.view(dtype).as_strided((shape[0], shape[1] // format.packing), operand.strides)
    scale, global_scale = (
        with_dtype(x.scale, scale_dtype),
        with_dtype(x.global_scale, torch.float32),
    )
    swizzled = operand.scale is not None and operand.scale.swizzled
    if operand.scale and isinstance(scale, Tensor):
        size, strides = format.scale_shape(shape), operand.scale.strides
        if swizzled:
            scale = scale.as_strided([swizzled_size(*size)], strides[1:])
        else:
            scale = scale.as_strided(size, strides[: len(size)])
    return Scaled(format, data, scale, global_scale, swizzled).values(torch.float64)
