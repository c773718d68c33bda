"""What `mm` computes, in float64. CPU tensors run this."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from cutegemm.core.gemm import GemmProblem, Operand
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel, Launch
from cutegemm.formats.descriptors import find_format
from cutegemm.formats.layouts import swizzled_size
from cutegemm.formats.scaled import Scaled
from cutegemm.reference.lora import unpack_bits

ACTIVATIONS: dict[str | None, Any] = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "silu": torch.nn.functional.silu,
}


class Reference(Kernel):
    name = "reference.gemm"

    def refusal(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        return None if gpu.vendor == "cpu" else "it serves CPU tensors only"

    def bind(self, problem: GemmProblem, config: Any, gpu: Gpu) -> Launch:
        return partial(_multiply, problem)


def _multiply(
    problem: GemmProblem, out: Tensor, a: Tensor, b: Tensor, scale_a: Any, scale_b: Any,
    global_a: Any, global_b: Any, bias: Any, *extension: Any,
) -> None:  # fmt: skip
    left = _values(problem.a, (problem.m, problem.k), a, scale_a, global_a)

    def product(rows: Tensor, b: Tensor, scale_b: Any, bias: Any) -> Tensor:
        right = _values(problem.b, (problem.n, problem.k), b, scale_b, global_b).T
        if problem.batch_invariant:  # BLAS picks its order of summation by the shape
            result = torch.stack([row.clone() @ right for row in rows])
        else:
            result = rows @ right
        return (
            result if bias is None else result + bias.as_strided([problem.n], [problem.bias_stride])
        )

    if problem.experts:
        result = left.new_zeros(problem.m, problem.n)
        for expert, rows in enumerate(_groups(extension[0])):
            own: Any = (x if x is None else x[expert] for x in (b, scale_b, bias))
            result[rows] = product(left[rows], *own)
    else:
        result = product(left, b, scale_b, bias)
    if problem.low_rank:
        s, up, mask = extension
        term = s.double() @ up.double().T
        result += term if mask is None else term.where(unpack_bits(mask, problem.n), 0)
    result = ACTIVATIONS[problem.activation](result)
    out.copy_(result.long() if out.dtype == torch.int32 else result.float())


def grouped_outer(out: Tensor, left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    products = [left[rows].double().T @ right[rows].double() for rows in _groups(offsets)]
    return out.copy_(torch.stack(products))


def _groups(offsets: Tensor) -> list[slice]:
    """A group whose offset falls below an earlier one is empty."""
    return [slice(*pair) for pair in pairwise([0, *offsets.clamp(min=0).cummax(0)[0].tolist()])]


def _values(
    operand: Operand, shape: tuple[int, int], data: Tensor, scale: Any, global_scale: Any
) -> Tensor:
    format = find_format(operand.format, operand.group or None)
    data = data.as_strided((shape[0], shape[1] // format.packing), operand.strides)
    swizzled = operand.scale is not None and operand.scale.swizzled
    if operand.scale and isinstance(scale, Tensor):
        size, strides = format.scale_shape(shape), operand.scale.strides
        if swizzled:
            scale = scale.as_strided([swizzled_size(*size)], strides[1:])
        else:
            scale = scale.as_strided(size, strides[: len(size)])
    return Scaled(format, data, scale, global_scale, swizzled).values(torch.float64)
