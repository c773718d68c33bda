"""The separate steps around a GEMM, for the parts of a problem that its kernel does not fuse.

Each step is found by comparing the problem with the part that `Kernel.fused` gives. It allocates
its workspace on each call, so it is safe across streams and inside CUDA graphs.
"""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.core.gemm import EpilogueInputs, GemmArgs, GemmProblem, Operand, Stack
from cutegemm.core.kernel import Launch, Problem
from cutegemm.core.memory_bound import CopyArgs, CopyProblem, QuantizeArgs, QuantizeProblem
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.numeric import as_bytes, itemsize
from cutegemm.formats.scaled import Scaled
from cutegemm.reference.activations import finish

GemmLaunch = Launch[GemmArgs]


class Step(NamedTuple):
    words: str  # for `explain`
    # From the launch that it surrounds and that of its own problem, to the launch of them all.
    wrap: Callable[[GemmLaunch, Launch], GemmLaunch]
    problem: Problem | None = None


def steps_of(problem: Problem, fused: Problem) -> list[Step]:
    """They are in order from the kernel outwards."""
    if fused is problem or not (
        isinstance(problem, GemmProblem) and isinstance(fused, GemmProblem)
    ):
        return []
    steps = [
        _copy(name, rows, problem.k, old, stack, new)
        for name, rows, old, new, stack, new_stack in zip(
            "ab", (problem.m, problem.n), (problem.a, problem.b), (fused.a, fused.b),
            problem.stacks, fused.stacks, strict=True,
        )
        if (old, stack) != (new, new_stack)
    ]  # fmt: skip
    if problem.unquantized_a and not fused.unquantized_a:
        steps.append(_quantize_a(problem, problem.unquantized_a))
    if problem.activation != fused.activation:
        steps.append(_gate(problem))
    if problem.out_format and not fused.out_format:
        steps.append(_quantize_out(problem, problem.out_format))
    return steps


def _workspace(size: int) -> str:
    return f"a workspace of {size / 2**20:.1f} MiB"


def _copy(name: str, rows: int, k: int, old: Operand, old_stack: Stack, new: Operand) -> Step:
    order = 1 if new.is_k_major else -1  # the copy's contiguous dimension comes last
    shape = old_stack.count, *(rows, k // old.descriptor.packing)[::order]
    strides, padded = (old_stack.stride, *old.strides[::order]), (*shape[:2], new.pitch)

    def wrap(gemm: GemmLaunch, copy: Launch[CopyArgs]) -> GemmLaunch:
        def launch(args: GemmArgs) -> None:
            x: Scaled = getattr(args, name)
            source = as_bytes(x.data).as_strided(shape, strides)
            copy(CopyArgs(data := source.new_empty(padded), source))
            x = x._replace(data=data)
            gemm(args._replace(a=x) if name == "a" else args._replace(b=x))

        return launch

    size = itemsize(old.dtype)
    words = f"{name}, into {_workspace(prod(padded) * size)} with a layout that TMA can read"
    return Step(words, wrap, CopyProblem("uint8" if size == 1 else old.dtype))


def _quantize_a(problem: GemmProblem, source: Operand) -> Step:
    format, shape = problem.a.descriptor, (problem.m, problem.k)

    def wrap(gemm: GemmLaunch, quantize: Launch[QuantizeArgs]) -> GemmLaunch:
        def launch(args: GemmArgs) -> None:
            x = args.a.data.as_strided(shape, source.strides)
            a = Scaled.empty_like(x, format)
            quantize(QuantizeArgs(a, x, cast(Tensor | None, args.a.scale)))
            gemm(args._replace(a=a))

        return launch

    quantizer = QuantizeProblem(source.dtype, format.name, format.group, calibrated=not format.rows)
    return Step(f"a, quantised in a separate step into {_workspace(prod(shape))}", wrap, quantizer)


def _gate(problem: GemmProblem) -> Step:
    shape, layout = replace(problem, activation=None).out_shape, problem.residual

    def wrap(gemm: GemmLaunch, _: object) -> GemmLaunch:
        def launch(args: GemmArgs) -> None:
            bias, residual, _ = args.epilogue
            product = args.out.new_empty(shape, dtype=torch.float32)
            gemm(args._replace(out=product, epilogue=EpilogueInputs(bias)))
            if layout and residual is not None:
                residual = residual.as_strided(problem.out_shape, layout.strides)
            args.out.copy_(finish(product, problem.activation, residual, problem.interleaved))

        return launch

    size = _workspace(4 * prod(shape))
    return Step(f"the FP32 product, in {size}; {problem.activation} is a separate step", wrap)


def _quantize_out(problem: GemmProblem, name: str) -> Step:
    format, shape = FORMATS[name], problem.out_shape

    def wrap(gemm: GemmLaunch, quantize: Launch[QuantizeArgs]) -> GemmLaunch:
        def launch(args: GemmArgs) -> None:
            result = args.out.new_empty(shape, dtype=torch.float32)
            gemm(args._replace(out=result, epilogue=args.epilogue._replace(out_scale=None)))
            scale = cast(Tensor, args.epilogue.out_scale).view(shape[0], -1)
            quantize(QuantizeArgs(Scaled(format, args.out, scale), result))

        return launch

    quantizer = QuantizeProblem("float32", name, format.group, aligned=shape[1] % 16 == 0)
    words = f"the FP32 result, in {_workspace(4 * prod(shape))}; quantising it is a separate step"
    return Step(words, wrap, quantizer)
