"""What `mm` computes, in float64."""

from itertools import pairwise
from typing import cast

import torch
from torch import Tensor

from cutegemm.core.gemm import Experts, GemmArgs, GemmProblem, OperandType, Stack
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.numeric import as_bytes, with_dtype
from cutegemm.formats.operand import Operand
from cutegemm.reference.lora import unpack_bits
from cutegemm.reference.memory_bound import quantized
from cutegemm.stages import Bias


def gemm(problem: GemmProblem, args: GemmArgs) -> None:
    after, (stack_a, stack_b) = list(args.after), problem.stacks
    bias = cast(Bias, after.pop(0)).bias if Bias.is_in(problem) else None  # each expert has its own

    def a_of(batch: int) -> Tensor:
        if problem.unquantized_a is None:
            shape = problem.m // (problem.top_k or 1), problem.k
            return _values(problem.a, shape, args.a, stack_a, batch)
        x = args.a.data.as_strided((problem.m, problem.k), problem.unquantized_a.strides)
        amax = with_dtype(args.b.input_amax, torch.float32)
        return quantized(x, problem.a.descriptor, False, amax).values(torch.float64)

    def product(rows: Tensor, index: int, bias: Tensor | None) -> Tensor:
        weight = _values(problem.b, (problem.n, problem.k), args.b, stack_b, index)
        if problem.ragged_k:
            own = _groups(cast(Tensor, args.offsets))[index]
            rows, weight = rows[:, own], weight[:, own]
        if problem.batch_invariant:  # BLAS picks its order of summation by the shape
            result = torch.stack([row.clone() @ weight.T for row in rows])
        else:
            result = rows @ weight.T
        return (
            result if bias is None else result + bias.as_strided([problem.n], [problem.bias_stride])
        )

    is_written = torch.zeros(problem.m, dtype=torch.bool)
    if problem.experts is None:
        result = torch.cat([product(a_of(i), i, bias) for i in range(problem.batch_count)])
    else:
        result, a = torch.zeros(problem.m, problem.n, dtype=torch.float64), a_of(0)
        if args.tokens is not None:
            a = a[args.tokens]
        elif problem.top_k:
            a = a.repeat_interleave(problem.top_k, 0)
        for i, rows in _rows_by_expert(problem, cast(Tensor, args.offsets)):
            is_written[rows] = True
            result[rows] = product(a[rows], i, None if bias is None else bias[i])
    if args.low_rank:
        s, up, mask = args.low_rank
        term = s.double() @ up.double().T
        result += term if mask is None else term.where(unpack_bits(mask, problem.n), 0)
    for stage in after:
        result = stage.reference(result)
    written = is_written if problem.experts and problem.experts.masked else slice(None)
    if problem.out_format and (out_scale := args.out_scale) is not None:
        _, data, scale, *_ = quantized(result, FORMATS[problem.out_format])
        as_bytes(args.out)[written] = as_bytes(data)[written]
        scales = as_bytes(out_scale).view(len(result), -1)
        scales[written] = as_bytes(cast(Tensor, scale))[written]
    else:
        values = result.long() if args.out.dtype == torch.int32 else result.float()
        args.out[written] = values[written].to(args.out.dtype)


def _rows_by_expert(problem: GemmProblem, offsets: Tensor) -> list[tuple[int, slice]]:
    experts = cast(Experts, problem.experts)
    if experts.id_dtype:
        ids = enumerate(offsets.flatten().tolist())
        return [(i, slice(row, row + 1)) for row, i in ids if 0 <= i < experts.count]
    groups = _groups(offsets)
    if experts.masked:
        room = problem.m // experts.count
        counts = enumerate(offsets.clamp(0, room).tolist())
        groups = [slice(i * room, i * room + count) for i, count in counts]
    return [(i, x) for i, x in enumerate(groups) if x.start < x.stop]


def _groups(offsets: Tensor) -> list[slice]:
    """A group whose offset falls below an earlier one is empty."""
    return [slice(*pair) for pair in pairwise([0, *offsets.clamp(min=0).cummax(0)[0].tolist()])]


def _values(
    operand: OperandType, shape: tuple[int, int], x: Operand, stack: Stack, batch: int
) -> Tensor:
    index = batch // stack.repeats % stack.count
    return operand.view(x, shape, stack, range(index, index + 1)).values(torch.float64)[0]
