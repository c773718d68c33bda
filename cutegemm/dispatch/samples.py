"""For each op's problem, a small call on the CPU that needs the same build. Self-checks run it.

Inputs are small integers and scales are powers of two, so most results are exact.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import singledispatch
from math import prod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.common.host.decode import MAX_COMBINE_BATCH
from cutegemm.common.host.limits import has_aligned_out, has_tma_scales
from cutegemm.core.attention import (
    AppendKvArgs,
    AppendKvProblem,
    AttentionArgs,
    AttentionProblem,
    DecodeArgs,
    DecodeProblem,
    KvCache,
    NewTokens,
    RotateArgs,
    RotateProblem,
    SoftmaxOptions,
)
from cutegemm.core.gemm import (
    PYTHON_FLOAT,
    Batches,
    Experts,
    GemmArgs,
    GemmProblem,
    LowRankInputs,
    OperandType,
    Stack,
    Stage,
)
from cutegemm.core.kernel import Args, Problem, SelfDescribingArgs
from cutegemm.core.lora import (
    Batch,
    LoraDownArgs,
    LoraDownBackwardArgs,
    LoraDownBackwardProblem,
    LoraDownProblem,
    LoraUpBackwardArgs,
    LoraUpBackwardProblem,
)
from cutegemm.core.memory_bound import (
    Conv1dArgs,
    Conv1dBackwardArgs,
    Conv1dBackwardProblem,
    Conv1dProblem,
    CopyArgs,
    CopyProblem,
    DequantizeArgs,
    DequantizeProblem,
    GatedDeltaArgs,
    GatedDeltaProblem,
    QuantizeArgs,
    QuantizeBothWaysArgs,
    QuantizeBothWaysProblem,
    QuantizeProblem,
)
from cutegemm.core.moe import (
    MoeSortArgs,
    MoeSortProblem,
    MoeSumArgs,
    MoeSumBackwardArgs,
    MoeSumBackwardProblem,
    MoeSumProblem,
)
from cutegemm.core.norm import PostNorm, RmsNormArgs, RmsNormProblem
from cutegemm.core.rotary import Rotary, RotaryKind
from cutegemm.formats.descriptors import FORMATS, RAW, with_group
from cutegemm.formats.layouts import swizzle
from cutegemm.formats.numeric import as_bytes, ceil_div, encode, largest
from cutegemm.formats.operand import Operand
from cutegemm.reference.memory_bound import quantized
from cutegemm.stages import Activation, Bias, Gate, QuantizeOutput, Residual, SumOfPairs

# These sizes are ragged, and span more K tiles or blocks of keys than any kernel has stages.
M, N, K, KEYS = 520, 776, 3424, 650
WHOLE_K = 3456  # TMA loads only whole words of scales
FEW_ROWS = 14
WHOLE_N = 768  # a fused gate or quantiser needs whole blocks of scales
GROUP_ENDS = 130, 130, 500  # one group is empty, and some rows are in none
ROUNDED = 2e-2  # the tolerance for results that no two implementations round alike


class Sample(NamedTuple):
    problem: Problem
    args: Args
    rtol: float = 0.0
    atol: float = 0.0


def sample(problem: Problem) -> Sample:
    torch.manual_seed(0)
    return _sample(problem)


@singledispatch
def _sample(problem: Problem) -> Sample:
    raise NotImplementedError(f"{problem.op} has no sample.")


@_sample.register
def _gemm(like: GemmProblem) -> Sample:
    count = len(GROUP_ENDS)
    m, n = like.m if like.unquantized_a else M, WHOLE_N if like.gated or like.out_format else N
    stacks = [count] * bool(like.batches), [count] * bool(like.experts or like.batches)
    top_k, id_dtype = 2 * bool(like.top_k), like.experts.id_dtype if like.experts else None
    m = FEW_ROWS if id_dtype else m
    m, top_k = (3 * like.pair_weights.top_k, 1) if like.pair_weights else (m, top_k)
    m -= m % count if like.experts and like.experts.masked else 0
    m, k = (min(like.m, m), WHOLE_K) if has_tma_scales(like) else (m, K)
    a, parts_a = _operand(like.a, stacks[0], m, k)
    b, parts_b = _operand(like.b, stacks[1], n, k)
    stack_a, stack_b = (
        Stack(count, 1, *(y.stride(0) if isinstance(y, Tensor) and y.dim() else 0 for y in x[1:4]))
        for x in (parts_a, parts_b)
    )
    if like.ragged_k:
        stack_a, stack_b = (replace(x, stride=0) for x in (stack_a, stack_b))
    masked = bool(like.experts and like.experts.masked)
    strides_b = stack_b.stride, stack_b.scale_stride, n
    problem = replace(
        like,
        m=m,
        n=n,
        k=k,
        a=a,
        b=b,
        bias_stride=1,
        batch_invariant=False,
        experts=like.experts
        and Experts(count, strides_b, top_k, id_dtype, stack_b.global_stride, masked),
        batches=like.batches and Batches(count, stack_a, stack_b),
    )
    rows, columns = problem.out_shape
    strides = columns + (not has_aligned_out(like)), 1
    problem = replace(
        problem,
        out_strides=strides,
        out_aligned=True,
        residual=like.residual and replace(like.residual, strides=(columns, 1)),
        unquantized_a=like.unquantized_a and replace(like.unquantized_a, strides=(K, 1)),
    )
    if like.unquantized_a:  # powers of two keep every scale exact
        x = _integers(like.unquantized_a.dtype, m, K) * (largest(a.dtypes[0]) / 2)
        parts_a = Operand(RAW, x)
        parts_b = parts_b._replace(input_amax=None if a.descriptor.rows else x.max().float())
    out = Operand(FORMATS["fp32"], _output(like.out_dtype, rows, strides[0]))
    if like.out_format:
        out = quantized(torch.ones(rows, columns), FORMATS[like.out_format])
    after: list[Stage] = []
    if like.bias_dtype:
        after.append(Bias(_integers(like.bias_dtype, *[count] * bool(like.experts), n)))
    if like.activation:
        name = like.activation
        after.append(Gate(name, like.interleaved) if like.gated else Activation(name))
    if like.residual:
        after.append(Residual(_integers(like.residual.dtype, rows, columns)))
    if pairs := like.pair_weights:
        after.append(SumOfPairs(_powers_of_two(pairs.dtype, rows, pairs.top_k)))
    if like.out_format:
        after.append(QuantizeOutput(like.out_format))
    offsets = _indices(GROUP_ENDS) if like.experts or like.ragged_k else None
    tokens = torch.randint(m // 2, [m], dtype=torch.int32) if top_k and not id_dtype else None
    if id_dtype:
        offsets = (torch.arange(m) % (count + 2) - 1).to(getattr(torch, id_dtype))
    args = GemmArgs(
        out.data[:, :columns],
        parts_a,
        parts_b,
        tuple(after),
        cast(Tensor | None, out.scale),
        None,
        offsets,
        tokens,
    )
    if like.low_rank:
        rank, masked = like.low_rank.rank, like.low_rank.masked
        up = _integers(a.dtype, n, rank) if b.is_k_major else _integers(a.dtype, rank, n).T
        mask = torch.randint(-(2**31), 2**31, (M, ceil_div(n, 32)), dtype=torch.int32)
        args = args._replace(
            low_rank=LowRankInputs(_integers(a.dtype, M, rank), up, mask if masked else None)
        )
    if like.activation in (None, "relu"):
        return Sample(problem, args)
    return Sample(problem, args, 1e-2, 1 if like.out_format else 1e-3)  # FP8 is compared as bytes


def _operand(like: OperandType, stack: list[int], rows: int, k: int) -> tuple[OperandType, Operand]:
    format = like.descriptor
    if format.has_zero_point:
        data = torch.randint(256, (*stack, rows, k // format.packing), dtype=torch.uint8)
    else:
        data = _integers(like.dtype, *stack, rows, k)
    if not like.is_k_major and format.packing == 1:
        data = data.mT.contiguous().mT
    operand = replace(like, strides=(data.stride(-2), data.stride(-1)))
    parts = Operand(format, data, None, torch.tensor(0.5) if like.global_scale else None)
    if like.global_stride is not None:
        operand = replace(operand, global_stride=1)
        parts = parts._replace(global_scale=_powers_of_two("float32", *stack, rows, 1))
    if like.scale is None or like.scale.dtype == PYTHON_FLOAT:
        return operand, parts._replace(scale=2.0 if like.scale else None)

    scale_rows, columns = format.scale_shape((rows, k)) or (1, 1)
    pitch = 4 * ceil_div(columns, 4)
    scale = _powers_of_two(like.scale.dtype, prod(stack), scale_rows, pitch)
    strides = (pitch, 1) if like.scale.rows else (0, 0)
    if like.scale.swizzled:
        swizzled = torch.stack([as_bytes(swizzle(each)) for each in scale])
        scale, strides = swizzled.view(scale.dtype), (0, 1)
    layout = replace(like.scale, strides=strides, aligned=like.has_aligned_scale_words)
    scale = scale if stack else scale[0]
    zero_point = torch.randint(2 * format.middle, scale.shape).byte() if like.zero_point else None
    return replace(operand, scale=layout), parts._replace(scale=scale, zero_point=zero_point)


@_sample.register
def _moe_sort(like: MoeSortProblem) -> Sample:
    ids = torch.randint(-1, 10, (M, 3), dtype=getattr(torch, like.dtype))
    offsets, tokens, rows = (_output("int32", size) for size in (9, 3 * M, 3 * M))
    return _described(MoeSortArgs(offsets, tokens, rows, ids))


@_sample.register
def _moe_sum(like: MoeSumProblem) -> Sample:
    ids, rows = torch.randint(-1, 10, (FEW_ROWS, 10)), torch.randperm(10 * FEW_ROWS).int()
    out, results = _output(like.dtype, FEW_ROWS, N), _integers(like.dtype, len(rows), N)
    return _described(MoeSumArgs(out, results, rows, ids, _integers("float32", *ids.shape), 9))


@_sample.register
def _moe_sum_backward(like: MoeSumBackwardProblem) -> Sample:
    forward = _moe_sum(MoeSumProblem(like.dtype)).args
    _, results, rows, ids, weights, experts = cast(MoeSumArgs, forward)
    found = _output(like.dtype, *results.shape), _output("float32", *ids.shape)
    inputs = _integers(like.dtype, FEW_ROWS, N), results, cast(Tensor, rows), ids, weights
    return _described(MoeSumBackwardArgs(*found, *inputs, experts))


@_sample.register
def _attention(like: AttentionProblem) -> Sample:
    # A verdict also covers other groups, so query heads must always share their KV head.
    shapes = (1, 400, 2 * (like.group if like.group > 1 else 3)), (1, KEYS, 2)
    q, k, v = _attention_inputs(like.dtype, *shapes, like.head_dim, like.v_dim)
    starts = (_indices([0, 150, x]) if like.packed else None for x in (390, KEYS))
    args = AttentionArgs(
        _output(like.dtype, *q.shape[:3], v.shape[3]),
        q,
        k,
        v,
        4 * like.head_dim**-0.5,
        True,
        like.qk,
        False,
        next(starts),
        next(starts),
        _softmax(like, q, k),
        like.pv,
    )
    return _described(args, 3 * ROUNDED if like.qk or like.pv else ROUNDED)


@_sample.register
def _decode(like: DecodeProblem) -> Sample:
    batch = MAX_COMBINE_BATCH + 2 if like.batch > MAX_COMBINE_BATCH else 2
    sizes = like.head_dim, like.v_dim
    q, k, v = _attention_inputs(like.dtype, (batch, 1, 8), (batch, KEYS, 2), *sizes)
    caches, result = (_cache(k, like.cache_dtype), _cache(v, like.cache_dtype)), None
    lengths = _indices((KEYS - 3, 77) * (batch // 2))
    out = _output(like.dtype, *q.shape[:3], v.shape[3])
    if like.quantizer:
        # Its codes may be off by one. So a channel's values are equal, and the scales are large.
        v = 4096 * v[:, :1].repeat(1, KEYS, 1, 1)
        is_fp8 = like.cache_dtype != like.dtype
        caches = (
            caches[0],
            KvCache((v / 4096).to(caches[1].data.dtype), 4096.0) if is_fp8 else KvCache(v),
        )
        result = _quantized_output(out.flatten(2), like.quantizer)
    scale, softmax, new = 4 * like.head_dim**-0.5, _softmax(like, q, k), None
    if like.appends:
        rotary = _rotary(like.rotary, q) if like.rotary else None
        new = NewTokens(k[:, :1].clone(), v[:, :1].clone(), rotary)
    args = DecodeArgs(out, q, *caches, lengths, None, scale, softmax, new, result)
    return Sample(args.problem(), args, ROUNDED, 1.0 if result else ROUNDED)


def _softmax(like: AttentionProblem | DecodeProblem, q: Tensor, k: Tensor) -> SoftmaxOptions:
    return SoftmaxOptions(
        200 if "window" in like.options else None,
        3.0 if "softcap" in like.options else None,
        _integers(like.sinks_dtype, q.shape[2]) if like.sinks_dtype else None,
        torch.rand(k.shape[:2]) > 0.3 if "key_mask" in like.options else None,
        _output("float32", *q.shape[:3]) if "lse" in like.options else None,
    )


def _rotary(like: RotaryKind, q: Tensor) -> Rotary:
    tables = (_integers(like.table_dtype, *q.shape[:2], q.shape[3]) / 2 for _ in range(2))
    gains = (
        [_integers(like.gain_dtype, q.shape[3]) / 2 for _ in range(2)] if like.gain_dtype else []
    )
    return Rotary(*tables, *gains)  # type: ignore[arg-type]


@_sample.register
def _rotate(like: RotateProblem) -> Sample:
    q, k, _ = _attention_inputs(like.dtype, (2, 5, 6), (2, 5, 3), 96)
    results = _output(like.dtype, *q.shape), _output(like.dtype, *k.shape)
    return _described(RotateArgs(*results, q, k, _rotary(like.rotary, q)), ROUNDED)


@_sample.register
def _rms_norm(like: RmsNormProblem) -> Sample:
    """Every value is 2 or -2, so the mean square is 4 and the result is exact."""
    x = (4.0 * torch.randint(2, (130, 1120)) - 2).to(getattr(torch, like.dtype))
    result = Operand(RAW, _output(like.dtype, *x.shape))
    if like.format:
        result = _quantized_output(x, like.quantizer())
    residual = _integers(like.dtype, *x.shape) if like.residual else None
    gain, post_norm = _integers(like.gain_dtype, 1120), None
    if like.post_norm:  # which turns -x into -2 x, and adds 3 x
        post_norm = PostNorm(-x, 3 * x, torch.full_like(gain, 3), 0.0, 1.0)
        x = _output(like.dtype, *x.shape)
    args = RmsNormArgs(result, x, gain, residual, 0.0, 1.0, post_norm)
    return _described(args, 1e-5)  # a quick division or root may be off in FP32's last bit


@_sample.register
def _append_kv(like: AppendKvProblem) -> Sample:
    new, k, v = _attention_inputs(like.dtype, (2, 5, 2), (2, 40, 2), 128)
    caches = _cache(k, like.cache_dtype), _cache(v, like.cache_dtype)
    return _described(AppendKvArgs(new, 2 * new, *caches, _indices((40, 7)), None))


def _attention_inputs(
    dtype: str, queries: tuple[int, ...], keys: tuple[int, ...], head_dim: int, v_dim: int = 0
) -> list[Tensor]:
    shapes = (*queries, head_dim), (*keys, head_dim), (*keys, v_dim or head_dim)
    return [_integers(dtype, *shape) / 2 for shape in shapes]


def _cache(x: Tensor, dtype: str) -> KvCache:
    scale = _powers_of_two("float32", *x.shape[:3], 1) if "float8" in dtype else None
    return KvCache(x.to(getattr(torch, dtype)), scale)


@_sample.register
def _quantize(like: QuantizeProblem) -> Sample:
    x = torch.randn(130, 352).to(getattr(torch, like.dtype))
    result = Operand.empty_like(x, like.descriptor, like.swizzled, like.symmetric)
    result = result._replace(format=replace(like, out_dtype=None).descriptor)
    if like.has_scale:
        cast(Tensor, result.scale).fill_(0.03)
    result.data.view(torch.uint8).zero_()  # reused memory could hold the right answer
    amax = torch.tensor(3.0) if like.calibrated else None
    return _described(QuantizeArgs(result, x, amax, like.rounding, like.has_scale))


@_sample.register
def _quantize_both_ways(like: QuantizeBothWaysProblem) -> Sample:
    x = torch.randn(130, 512 if like.gate else 352).to(getattr(torch, like.dtype))
    dy = torch.randn_like(x[:, :256]).contiguous() if like.backward else None
    values = Gate(like.gate).values(x, dy) if like.gate else x
    padded = torch.empty(values.shape[1], 160)
    transposed = Operand.empty_like(padded, FORMATS[like.transposed_format])
    transposed.data.view(torch.uint8).zero_()
    result = Operand.empty_like(values, FORMATS[like.format])
    args = QuantizeBothWaysArgs(result, transposed, x, None, like.gate, dy)
    return Sample(args.problem(), args, atol=float(bool(like.gate)))  # FP8 is compared as bytes


@_sample.register
def _copy(like: CopyProblem) -> Sample:
    x = torch.randint(256, (2, 131, 70)).to(getattr(torch, like.dtype)).mT
    return _described(CopyArgs(x.new_ones(2, 70, 192), x, like.as_fnuz))


@_sample.register
def _dequantize(like: DequantizeProblem) -> Sample:
    x = quantized(torch.randn(130, 352), with_group(like.format, like.group), like.swizzled)
    return _described(DequantizeArgs(_output(like.dtype, 130, 352), x), ROUNDED)


@_sample.register
def _conv1d(like: Conv1dProblem) -> Sample:
    shape = 2, 35, 70
    out, dy = _output(like.dtype, *shape), _integers(like.dtype, *shape)
    x, weight, bias = (_integers(like.dtype, *each) for each in (shape, (35, like.width), (35,)))
    if not isinstance(like, Conv1dBackwardProblem):
        return _described(Conv1dArgs(out, x, weight, bias, like.activation), ROUNDED)
    d_parameters = _output("float32", 35, like.width + 1)
    return _described(
        Conv1dBackwardArgs(out, d_parameters, dy, x, weight, bias, like.activation), ROUNDED
    )


@_sample.register
def _gated_delta(like: GatedDeltaProblem) -> Sample:
    q, k, v = (_integers(like.dtype, 2, 70, 3, 32) / 8 for _ in range(3))
    h, g = _integers(like.dtype, 2, 2, 3, 32, 32) / 8, -torch.rand(2, 70, 3).cumsum(1) / 8
    return _described(GatedDeltaArgs(_output(like.dtype, *v.shape), q, k, v, h, g, 0.25), ROUNDED)


@_sample.register
def _lora(like: LoraDownProblem) -> Sample:
    """There is no dropout, because the reference draws other masks than the kernel does."""
    dtype, batch = like.dtype, Batch.make([16], [2.0], [0.0], [0], [M])
    x, s, b = _integers(dtype, M, N), _integers(dtype, M, 16), _integers(dtype, N, 16)
    thin, flat = _output(dtype, M, 16), _output("float32", 16 * N)
    if isinstance(like, LoraUpBackwardProblem):
        return _described(LoraUpBackwardArgs(thin, flat, x, s, b, batch))
    if isinstance(like, LoraDownBackwardProblem):
        return _described(LoraDownBackwardArgs(flat, s, x, None, batch))
    return _described(LoraDownArgs(thin, _output("int32", M, 0), x, b.T.contiguous(), None, batch))


def _described(args: SelfDescribingArgs, tolerance: float = 0.0) -> Sample:
    return Sample(args.problem(), args, tolerance, tolerance)


def _integers(dtype: str, *shape: int) -> Tensor:
    return encode(torch.randint(-2, 3, shape).float(), getattr(torch, dtype))


def _powers_of_two(dtype: str, *shape: int) -> Tensor:
    return (2.0 ** torch.randint(-1, 2, shape)).to(getattr(torch, dtype))


def _output(dtype: str, *shape: int) -> Tensor:
    return torch.full(shape, -1, dtype=getattr(torch, dtype))


def _quantized_output(x: Tensor, like: QuantizeProblem) -> Operand:
    """Reused memory could hold the right answer, so it is cleared."""
    result = Operand.empty_like(x, like.descriptor, like.swizzled)
    for part in result.tensors().values():
        as_bytes(part).zero_()
    return result


def _indices(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)
