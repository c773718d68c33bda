"""The one lowering of a call: its kernel fuses the stages that it can, and steps do the rest.

Each step is found by comparing the problem with the part that `Kernel.fused` gives. It allocates
its workspace on each call, so it is safe across streams and inside CUDA graphs.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.common.host.launch import FfiGemm, FfiQuantizeAndGemm
from cutegemm.common.host.memory_bound import QuantizerLaunch
from cutegemm.core.attention import (
    AppendKvProblem,
    DecodeArgs,
    DecodeProblem,
    NewTokens,
    RotateArgs,
    RotateProblem,
)
from cutegemm.core.gemm import GemmArgs, GemmProblem, OperandType, Stack
from cutegemm.core.kernel import Copy, Launch, LayoutLaunch, Problem, ProblemT, copy_of, for_layout
from cutegemm.core.memory_bound import (
    CopyArgs,
    CopyProblem,
    QuantizeArgs,
    QuantizeBothWaysArgs,
    QuantizeBothWaysProblem,
    QuantizeProblem,
)
from cutegemm.core.norm import RmsNormArgs, RmsNormProblem
from cutegemm.core.rotary import Rotary, RotaryKind
from cutegemm.core.torch_private import reinterpret
from cutegemm.core.views import operand_allocator
from cutegemm.dispatch.launch_cache import lazy_step
from cutegemm.formats.descriptors import FORMATS, RAW, fnuz_safe, with_e8m0_scales
from cutegemm.formats.numeric import as_bytes, itemsize
from cutegemm.formats.operand import Operand
from cutegemm.reference.memory_bound import quantized
from cutegemm.stages import FUSABLE, Gate, QuantizeInput

GemmLaunch = Launch[GemmArgs]


class Step(NamedTuple):
    copy: Copy  # for `explain`
    # From the launch that it surrounds and that of its own problem, to the launch of them all.
    wrap: Callable[[Launch, Launch], Launch]
    problem: Problem | None = None
    precedes: bool = False  # it is an input stage


class PlannedStage(NamedTuple):
    name: str  # that of its class, such as "Bias"
    fused: bool  # whether the product's own kernel applies it


def fusable(problem: ProblemT) -> ProblemT:
    """The most that any kernel could do of a problem."""
    if not (isinstance(problem, GemmProblem) and problem.chained):
        return problem
    rest: GemmProblem = problem
    for kind in FUSABLE:
        rest = kind.remove(rest) if kind.__name__ in problem.chained else rest
    return cast(ProblemT, replace(rest, chained=()).with_fp32_out())


def stages_of(problem: Problem, fused: Problem) -> list[PlannedStage]:
    """A product's stages in order, and which of them are in the part that its kernel does."""
    if not (isinstance(problem, GemmProblem) and isinstance(fused, GemmProblem)):
        return []
    before = [PlannedStage(QuantizeInput.__name__, fused.unquantized_a is not None)]
    return before * bool(problem.unquantized_a) + _output_stages(problem, fused)


def steps_of(problem: Problem, fused: Problem) -> list[Step]:
    """They are in order from the kernel outwards."""
    if isinstance(problem, RmsNormProblem) and problem != fused:
        steps = [_quantize_norm(problem)] if problem.format else []
        return [*steps, _post_norm_first(problem)] if problem.post_norm else steps
    if isinstance(problem, QuantizeBothWaysProblem) and problem != fused:
        return [_gate_first()]
    if isinstance(problem, DecodeProblem) and isinstance(fused, DecodeProblem):
        return _decode_steps(problem, fused)
    if not (isinstance(problem, GemmProblem) and isinstance(fused, GemmProblem)):
        return []
    steps = []
    if (problem.a, problem.stacks[0]) != (fused.a, fused.stacks[0]):
        steps.append(_copy("a", problem.m, problem.k, problem.a, problem.stacks[0], fused.a))
    if (problem.b, problem.stacks[1]) != (fused.b, fused.stacks[1]):
        steps.append(_copy("b", problem.n, problem.k, problem.b, problem.stacks[1], fused.b))
    if problem.unquantized_a and not fused.unquantized_a:
        steps.append(_quantize_input(problem, problem.unquantized_a))
    if names := [x.name for x in _output_stages(problem, fused) if not x.fused]:
        steps.append(_chain(problem, fused, names))
    return steps


def _output_stages(problem: GemmProblem, fused: GemmProblem) -> list[PlannedStage]:
    known = [x for x in FUSABLE if x.is_in(problem) and x.__name__ not in problem.chained]
    found = [PlannedStage(kind.__name__, kind.is_in(fused)) for kind in known]
    return found + [PlannedStage(name, False) for name in problem.chained]


def _with_first_layout(launch: Launch) -> Launch:
    return lazy_step(partial(for_layout, launch))


def _copy(
    name: str, rows: int, k: int, old: OperandType, old_stack: Stack, new: OperandType
) -> Step:
    order = 1 if new.is_k_major else -1  # the copy's contiguous dimension comes last
    shape = old_stack.count, *(rows, k // old.descriptor.packing)[::order]
    strides, padded = (old_stack.stride, *old.strides[::order]), (*shape[:2], new.pitch)
    as_fnuz = new.fnuz_safe and not old.fnuz_safe

    def wrap(gemm: GemmLaunch, own: Launch[CopyArgs]) -> GemmLaunch:
        copy = _with_first_layout(own)

        def launch(args: GemmArgs) -> None:
            x: Operand = getattr(args, name)
            source = as_bytes(x.data).as_strided(shape, strides)
            copy(CopyArgs(data := source.new_empty(padded), source, as_fnuz))
            x = x._replace(data=data)
            gemm(args._replace(a=x) if name == "a" else args._replace(b=x))

        return launch

    size = itemsize(old.dtype)
    how = "converted to fnuz" if as_fnuz else "with a layout that TMA can read"
    own = CopyProblem("uint8" if size == 1 else old.dtype, as_fnuz)
    return Step(copy_of(name, how, prod(padded) * size), wrap, own)


def _quantize_input(problem: GemmProblem, source: OperandType) -> Step:
    format = fnuz_safe(problem.a.descriptor) if problem.a.fnuz_safe else problem.a.descriptor
    if problem.a.has_e8m0_scales:
        format = with_e8m0_scales(format)
    shape = problem.m // (problem.top_k or 1), problem.k
    swizzled = problem.a.scale is not None and problem.a.scale.swizzled
    calibrated = format.needs_tensor_amax and not problem.finds_amax

    def wrap(gemm: GemmLaunch, own: Launch[QuantizeArgs]) -> GemmLaunch:
        like = Operand.empty_like(torch.empty(shape, device="meta"), format, swizzled)
        if isinstance(gemm, FfiGemm) and isinstance(own, QuantizerLaunch):
            return FfiQuantizeAndGemm(own.library, gemm, like, source.strides[0], calibrated)
        quantize, allocator = _with_first_layout(own), cache(partial(operand_allocator, like))

        def launch(args: GemmArgs) -> None:
            x = reinterpret(args.a.data, shape, source.strides)
            amax = args.b.input_amax if calibrated else None
            if 0 in shape:
                a = quantized(x, format, swizzled)
            else:
                quantize(QuantizeArgs(a := allocator(x.device)(), x, amax))
            gemm(GemmArgs(args.out, a, *args[2:]))

        return launch

    quantizer = QuantizeProblem(
        source.dtype,
        format.name,
        format.group,
        swizzled,
        calibrated,
        problem.has_aligned_input,
        rounding=format.required_rounding,
    )
    made = copy_of("a", "quantised in a separate step", prod(shape) // format.packing)
    return Step(made, wrap, None if 0 in shape else quantizer, precedes=True)


def _chain(problem: GemmProblem, fused: GemmProblem, names: list[str]) -> Step:
    """The kernel writes FP32, and the stages that it left out run on that."""
    shape, format = fused.out_shape, FORMATS[problem.out_format] if problem.out_format else None

    def wrap(gemm: GemmLaunch, own: Launch[QuantizeArgs]) -> GemmLaunch:
        quantize = _with_first_layout(own)

        def launch(args: GemmArgs) -> None:
            x, count = args.out.new_empty(shape, dtype=torch.float32), len(args.after) - len(names)
            if problem.experts and problem.experts.masked:  # the kernel leaves some rows alone
                x.zero_()
            gemm(args._replace(out=x, after=args.after[:count], out_scale=None))
            for stage in args.after[count:]:
                x = stage.reference(x)
            if format is None:
                args.out.copy_(x)
            else:
                scale = cast(Tensor, args.out_scale).view(shape[0], -1)
                quantize(QuantizeArgs(Operand(format, args.out, scale), x.contiguous()))

        return launch

    aligned = problem.out_shape[1] % 16 == 0
    quantizer = None
    if format:
        quantizer = QuantizeProblem("float32", format.name, format.group, aligned=aligned)
    how = f"in FP32 for {' and '.join(names)} as a separate step"
    return Step(copy_of("product", how, 4 * prod(shape)), wrap, quantizer)


def _by_layout(run: Callable[..., None]) -> Callable[[Launch, Launch], Launch]:
    """A step's `wrap`, where a problem holds no sizes. `run` takes both launches, then the args."""

    def wrap(inner: Launch, own: Launch) -> Launch:
        return LayoutLaunch(lambda _: partial(run, *map(_with_first_layout, (inner, own))))

    return wrap


def _quantize_norm(problem: RmsNormProblem) -> Step:
    def run(norm: Launch, quantize: Launch, args: RmsNormArgs) -> None:
        norm(args._replace(result=Operand(RAW, x := args.x.new_empty(args.x.shape))))
        quantize(QuantizeArgs(args.result, x))

    made = copy_of("result", "quantised in a separate step")
    return Step(made, _by_layout(run), problem.quantizer())


def _post_norm_first(problem: RmsNormProblem) -> Step:
    def run(norm: Launch, first: Launch, args: RmsNormArgs) -> None:
        first(args.post_norm_alone())
        norm(args._replace(post_norm=None))

    own = replace(problem.bare(), residual=True)
    return Step(copy_of("x", "written by a separate norm"), _by_layout(run), own, precedes=True)


def _gate_first() -> Step:
    def wrap(inner: Launch, _: Launch) -> Launch:
        def run(quantize: Launch, args: QuantizeBothWaysArgs) -> None:
            x = Gate(str(args.gate)).values(args.x, args.dy)
            quantize(args._replace(x=x, gate=None, dy=None))

        return LayoutLaunch(lambda _: partial(run, _with_first_layout(inner)))

    return Step(copy_of("x", "gated in a separate step"), wrap)


def _decode_steps(problem: DecodeProblem, fused: DecodeProblem) -> list[Step]:
    steps = []
    if problem.quantizer and not fused.quantizer:
        steps.append(_quantize_attended(problem.quantizer))
    if problem.appends and not fused.appends:
        steps.append(_append(problem))
    if problem.rotary and not fused.rotary:
        steps.append(_rotate(problem, problem.rotary))
    return steps


def _quantize_attended(quantizer: QuantizeProblem) -> Step:
    def run(decode: Launch, quantize: Launch, args: DecodeArgs) -> None:
        decode(args._replace(quantized=None))
        quantize(args.quantizing())

    return Step(copy_of("result", "quantised in a separate step"), _by_layout(run), quantizer)


def _append(problem: DecodeProblem) -> Step:
    def run(decode: Launch, append: Launch, args: DecodeArgs) -> None:
        append(args.appending())
        decode(args._replace(new=None))

    dtypes = problem.dtype, problem.cache_dtype
    own = AppendKvProblem(*dtypes, problem.fp32_scales_only, problem.aligned)
    return Step(copy_of("k and v", "appended in a separate step"), _by_layout(run), own, True)


def _rotate(problem: DecodeProblem, kind: RotaryKind) -> Step:
    def run(decode: Launch, rotate: Launch, args: DecodeArgs) -> None:
        k, v, rotary = cast(NewTokens, args.new)
        results = args.q.new_empty(args.q.shape), k.new_empty(k.shape)
        rotate(RotateArgs(*results, args.q, k, cast(Rotary, rotary)))
        decode(args._replace(q=results[0], new=NewTokens(results[1], v)))

    own = RotateProblem(problem.dtype, kind, problem.aligned)
    return Step(copy_of("q and k", "rotated in a separate step"), _by_layout(run), own, True)
