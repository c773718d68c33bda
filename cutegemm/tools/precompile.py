"""Every plan that dispatch can choose for a pair of formats or for an op, whatever the shape."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import cast

import torch

from cutegemm.core.attention import AppendKvProblem, AttentionProblem, DecodeProblem, RotateProblem
from cutegemm.core.build import Build
from cutegemm.core.gemm import MAX_INPUT_ROWS, Experts, GemmProblem, LowRank, OperandType
from cutegemm.core.gpu import NAMED, Gpu
from cutegemm.core.kernel import Problem
from cutegemm.core.lora import LoraDownBackwardProblem, LoraDownProblem, LoraUpBackwardProblem
from cutegemm.core.memory_bound import (
    FUSED_GATES,
    Conv1dBackwardProblem,
    Conv1dProblem,
    CopyProblem,
    DequantizeProblem,
    GatedDeltaProblem,
    QuantizeBothWaysProblem,
    QuantizeProblem,
)
from cutegemm.core.moe import MoeSumBackwardProblem
from cutegemm.core.norm import RmsNormProblem
from cutegemm.core.rotary import RotaryKind
from cutegemm.dispatch import choice, record, tuned
from cutegemm.dispatch.choice import Plan
from cutegemm.dispatch.registry import KERNELS
from cutegemm.dispatch.shape import Shape
from cutegemm.formats.descriptors import FORMATS, Format
from cutegemm.formats.numeric import FLOATS, dtype_name
from cutegemm.formats.quantized import as_operand
from cutegemm.ops.gemm.both_ways import RECIPES
from cutegemm.ops.gemm.ragged import RaggedProduct, check_ragged
from cutegemm.tools.cases import ExpertLayer, check_mm, example, format_pair, problem_of

# Some kernels take only a few rows. Others differ where a row of scales ends inside a word.
SHAPES = [(m, n, k) for m, n in ((4096, 4096), (1, 128)) for k in (4096, 4096 + 32)]
HALVES, HEAD_SIZES, HEAD_GROUPS = ("bfloat16", "float16"), (64, 128, 256), (1, 2, 4)


def gemm_plans(formats: str, gpu: Gpu) -> list[Plan]:
    """The plans of `mm(a, weight.T)`. The best for a large square comes first."""
    found = []
    for problem in _gemms(formats):
        found += choice.plans(problem, gpu)
        for name in _in_tables(Shape.of(problem).kind, gpu):
            found += choice.plans(problem, gpu, name)
    return found


def quantizer_plans(formats: str, gpu: Gpu) -> list[Plan]:
    """The plans that `quantize` and `linear` can run on the way to a product of these formats."""
    gemms = _gemms(formats)
    inside = [plan for gemm in gemms for x in _quantizing(gemm) for plan in choice.plans(x, gpu)]
    found = [choice.choose(problem, gpu) for problem in _quantizers_before(gemms)]
    return found + [plan for plan in inside if plan.fused.unquantized_a]


def op_plans(op: str, formats: list[str], gpu: Gpu) -> list[Plan]:
    """The plans of one of `OPS`. Only the products depend on the formats."""
    return [plan for problem in OPS[op](formats) for plan in choice.plans(problem, gpu)]


def parse_ops(text: str | None) -> list[str]:
    names = [] if text is None else [name.strip().lower() for name in text.split(",")]
    if not set(names) <= {*OPS, "all"}:
        raise ValueError(f"--ops takes all, or any of {','.join(OPS)}, not {text!r}.")
    return [name for name in OPS if name in names or "all" in names]


def builds_of(plans: Iterable[Plan]) -> list[Build]:
    return [build for plan in plans for build in plan.builds()]


def builds_for_record(entries: list[record.Entry], gpu: Gpu) -> list[Build]:
    """An older record's GEMMs get each quantiser that it left out, before them or inside them.

    Its attention gets a kernel for each number of query heads that may share a KV head.
    """
    entries = entries + [
        entry._replace(problem=problem, version=record.VERSION)
        for entry in entries
        if entry.version < 3 and isinstance(entry.problem, GemmProblem)
        for problem in _quantizing(entry.problem)
    ]
    entries += [
        entry._replace(problem=replace(entry.problem, group=group))
        for entry in entries
        if entry.version < 4 and isinstance(entry.problem, AttentionProblem)
        for group in HEAD_GROUPS
    ]
    unlisted = _quantizers_before([cast(GemmProblem, x.problem) for x in entries if x.version == 1])
    builds = [build for entry in entries for build in builds_for_entry(entry, gpu)]
    return builds + builds_of(choice.choose(problem, gpu) for problem in unlisted)


def builds_for_entry(entry: record.Entry, gpu: Gpu) -> list[Build]:
    """What a recorded call would ask for on this GPU."""
    if entry.kernel and entry.config:
        plan = choice.stored(entry.problem, gpu, entry.kernel, entry.config)
        return plan.builds() if plan else []
    can_serve = choice.plans(entry.problem, gpu, entry.kernel)
    return choice.choose(entry.problem, gpu, entry.kernel).builds() if can_serve else []


def _gemms(formats: str) -> list[GemmProblem]:
    return [check_mm(*example(formats, *shape, "meta")).problem for shape in SHAPES]


def _quantizing(gemm: GemmProblem) -> list[GemmProblem]:
    """The same product as `linear` has it for a few rows, whose dtype is that of its result."""
    format = gemm.a.descriptor
    if gemm.m > MAX_INPUT_ROWS or gemm.extension or format.routine != "float" or format.rows > 1:
        return []
    name, dtype = ("fp16", "float16") if gemm.out_dtype == "float16" else ("bf16", "bfloat16")
    return [replace(gemm, unquantized_a=OperandType(name, dtype, (gemm.k, 1)))]


def _in_tables(kind: str, gpu: Gpu) -> list[str]:
    """A table may name a kernel that was written for another GPU."""
    named: set[str] = set()
    for path in tuned.tables(gpu):
        for layer, rows in tuned.rows_by_layer(path, gpu).items():
            named |= {row.kernel for row in rows if layer.kind == kind}
    return [name for name in KERNELS if name in named]


def _grouped(formats: list[str]) -> Iterator[Problem]:
    for problem in (problem for name in formats for problem in _gemms(name)):
        yield replace(problem, experts=Experts(8, (problem.n * problem.b.pitch, 0, 0)))
    yield from _weight_gradients()


def _moe(formats: list[str]) -> Iterator[Problem]:
    """Sorted and not, with the default gate and no biases, and the gradients."""
    for name, tokens in product(formats, (1, 4096)):
        if format_pair(name)[1] not in ("int8", "fp8"):  # with no scales, these are no weights
            yield from ExpertLayer(64, 8, 4096, 4096).problems(name, tokens, NAMED["H100"])
    yield MoeSumBackwardProblem("bfloat16")
    yield from _weight_gradients()


def _weight_gradients() -> Iterator[Problem]:
    for dtype in (torch.bfloat16, torch.float16):
        x, offsets = (torch.empty(256, 256, dtype=y, device="meta") for y in (dtype, torch.int32))
        yield check_ragged(RaggedProduct(as_operand(x.T), as_operand(x), offsets[0])).problem


def _lora(formats: list[str]) -> Iterator[Problem]:
    """The forward pass reads the weight along K, and the backward pass reads it along N."""
    for format, options in product(("bf16", "fp16"), ("", "b_row_major")):
        problem = problem_of(
            Shape(4096, 4096, 4096, format, format, HALVES[format == "fp16"], options=options)
        )
        yield from (
            replace(problem, low_rank=LowRank(16, masked))
            for masked in (False, True)[: 1 + bool(options)]
        )
    for kind in (LoraDownProblem, LoraUpBackwardProblem, LoraDownBackwardProblem):
        yield kind("bfloat16")


def _attention(formats: list[str]) -> Iterator[Problem]:
    for dtype in HALVES:
        for size, packed, group in product(HEAD_SIZES, (False, True), HEAD_GROUPS):
            yield AttentionProblem(dtype, size, packed=packed, group=group)
        for qk, pv in product(("int8", "fp8"), (None, "fp8")):
            yield AttentionProblem(dtype, 128, qk, pv=pv)


def _decode(formats: list[str]) -> Iterator[Problem]:
    for dtype in HALVES:
        for cache in (dtype, "float8_e4m3fn", "float8_e5m2"):
            yield from (DecodeProblem(dtype, cache, size, 1, 1, 8) for size in HEAD_SIZES[:2])
            yield AppendKvProblem(dtype, cache)


def _norms(formats: list[str]) -> Iterator[Problem]:
    for dtype in HALVES:
        yield RmsNormProblem(dtype, dtype)
        for format in (FORMATS[name] for name in ("fp8_group", "fp8_row", "int8_row", "mxfp8")):
            yield RmsNormProblem(dtype, dtype, False, format.name, format.group)
        for rotary in (RotaryKind(dtype), RotaryKind(dtype, dtype)):
            yield RotateProblem(dtype, rotary)
            yield DecodeProblem(dtype, dtype, 128, 1, 1, 8, appends=True, rotary=rotary)


def _quantizers(formats: list[str]) -> Iterator[Problem]:
    for format in filter(lambda format: format.scale_dtypes, FORMATS.values()):
        yield from _quantizers_to(format)
        yield DequantizeProblem("bfloat16", format.name, format.group)
    pairs = dict.fromkeys((x.name, y.name) for each in RECIPES.values() for x, y in each.values())
    yield from (QuantizeBothWaysProblem(dtype_name(x), *pair) for x in FLOATS for pair in pairs)
    for recipe, gate, role in product(RECIPES.values(), FUSED_GATES, ("x", "dy")):
        first, second = (format.name for format in recipe[role])
        yield QuantizeBothWaysProblem("bfloat16", first, second, True, gate, role == "dy")
    yield CopyProblem("bfloat16")


def _quantizers_before(gemms: list[GemmProblem]) -> list[Problem]:
    names = [x for y in gemms for x in (y.a.format, y.b.format, y.b.descriptor.auto_activations)]
    scaled = [FORMATS[x] for x in dict.fromkeys(names) if x and FORMATS[x].scale_dtypes]
    return [problem for format in scaled for problem in _quantizers_to(format)]


def _quantizers_to(usual: Format) -> Iterator[Problem]:
    for dtype, group, swizzled, calibrated in product(
        map(dtype_name, FLOATS),
        [max(x, 0) for x in usual.group_sizes] or [usual.group],
        {False, usual.microscaled},
        {False, not usual.rows},
    ):
        yield QuantizeProblem(dtype, usual.name, group, swizzled, calibrated)


def _sequence(formats: list[str]) -> Iterator[Problem]:
    yield from (kind("float32", 4, "silu") for kind in (Conv1dProblem, Conv1dBackwardProblem))
    yield GatedDeltaProblem("bfloat16")


OPS: dict[str, Callable[[list[str]], Iterator[Problem]]] = {
    "grouped": _grouped,
    "moe": _moe,
    "lora": _lora,
    "attention": _attention,
    "decode": _decode,
    "norm": _norms,
    "quantize": _quantizers,
    "sequence": _sequence,
}
