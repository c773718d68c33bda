"""Random operands in the formats that a command line names."""

from functools import cache
from typing import NamedTuple, TypedDict, cast

import torch
from torch import Tensor

from cutegemm.core.gemm import GemmArgs, GemmProblem, Stage
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Problem
from cutegemm.dispatch.shape import USUAL_A, Shape
from cutegemm.formats.descriptors import FORMATS, WHOLE_ROW, find_format
from cutegemm.formats.numeric import FLOATS, as_bytes, dtype_name
from cutegemm.formats.quantized import Matrix, Quantized, as_operand, as_quantized
from cutegemm.ops.explain import explanation_of
from cutegemm.ops.gemm.arguments import Checked, Product, check
from cutegemm.ops.gemm.grouped import GroupedProduct, check_grouped
from cutegemm.ops.gemm.product import output_stages
from cutegemm.ops.moe.moe import moe
from cutegemm.ops.quantize import quantize

DISTINCT_EXPERTS = 3
GROUP_OPTIONS = {"group32": 32, "group64": 64, "whole_row": WHOLE_ROW}


def format_pair(name: str) -> tuple[str, str]:
    """`bf16:nvfp4` names both operands; `fp8_block` is groups by blocks, and INT4 takes BF16."""
    a, colon, b = name.partition(":")
    return (a, b) if colon else (USUAL_A.get(name, name), name)


def parse_formats(text: str) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower() for name in text.split(",") if name.strip()))
    if not names:
        raise ValueError(f"{text!r} names no format. Write them as in bf16,fp8_block,bf16:nvfp4.")
    for name in names:
        try:
            check_mm(*example(name, 128, 128, 128, "meta"))
        except TypeError as error:
            raise ValueError(f"{name}: {error}") from None
    return names


def example(name: str, m: int, n: int, k: int, device: str) -> tuple[Matrix, Matrix]:
    """`a` and `weight.T`, from random normal data: a GPU runs faster on zeros."""
    format_a, format_b = format_pair(name)
    return _random(format_a, m, k, device), _random(format_b, n, k, device).T


def operand_a(shape: Shape, device: str) -> Matrix:
    return _random(shape.format_a, shape.m, shape.k, device, shape.options, "a_column_major")


def operand_b(shape: Shape, device: str) -> Matrix:
    return _random(shape.format_b, shape.n, shape.k, device, shape.options, "b_row_major").T


class ShapeOptions(TypedDict, total=False):
    """The keyword arguments of `mm` that a `Shape` holds."""

    out_dtype: torch.dtype
    bias: Tensor | None
    accumulate: str


def mm_options(shape: Shape, device: str) -> ShapeOptions:
    dtype = getattr(torch, shape.out_dtype)
    bias = torch.randn(shape.n, device=device).to(dtype if dtype in FLOATS else torch.float32)
    accumulate = next(
        (kind for kind in ("fast", "fp16") if f"{kind}_sums" in shape.options), "fp32"
    )
    return {"out_dtype": dtype, "bias": bias if shape.bias else None, "accumulate": accumulate}


def problem_of(shape: Shape) -> GemmProblem:
    if shape.number("experts"):
        return GroupedCase.of(shape, "meta").problem
    operands = operand_a(shape, "meta"), operand_b(shape, "meta")
    return check_mm(*operands, **mm_options(shape, "meta")).problem


def check_mm(a: Matrix, b: Matrix, bias: Tensor | None = None, **options: object) -> Checked:
    """`options` are fields of a `Product`."""
    product = Product(as_operand(a), as_operand(b), after=output_stages(bias))
    return check(product._replace(**options))  # type: ignore[arg-type]


def gemm_args(out: Tensor, a: Matrix, b: Matrix, bias: Tensor | None = None) -> GemmArgs:
    return GemmArgs(out, as_operand(a), as_operand(b), output_stages(bias))


class GroupedCase(NamedTuple):
    """A grouped product's operands. Its experts are copies of a few, which are quicker to make."""

    problem: GemmProblem
    a: Matrix
    b: Matrix
    after: tuple[Stage, ...]

    @staticmethod
    def of(shape: Shape, device: str) -> "GroupedCase":
        count, top_k, words = shape.number("experts"), shape.number("top"), shape.options.split()
        if shape.m % (top_k or 1) or ("unsorted" in words and not top_k):
            raise ValueError("M must be a multiple of top<k>, which unsorted needs too.")
        a = operand_a(shape._replace(m=shape.m // (top_k or 1)), device)
        distinct = [operand_b(shape, device) for _ in range(min(count, DISTINCT_EXPERTS))]
        b, own = _repeated(distinct, count), mm_options(shape._replace(out_dtype="float32"), device)
        bias = None if own["bias"] is None else own["bias"].repeat(count, 1)
        out_format = next((word[3:] for word in words if word.startswith("to_")), None)
        product = GroupedProduct(
            as_operand(a),
            as_operand(b),
            offsets=torch.empty(count, dtype=torch.int32, device=device),
            after=output_stages(bias, "swiglu" if "gated" in words else None, None, out_format),
            out_dtype=None if out_format else getattr(torch, shape.out_dtype),
            top_k=top_k,
            id_dtype="int64" if "unsorted" in words else None,
        )
        return GroupedCase(check_grouped(product).problem, a, b, product.after)


class ExpertLayer(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int

    def problems(self, formats: str, tokens: int, gpu: Gpu) -> list[Problem]:
        """What `moe` launches for this layer, with its default gate and no biases."""
        left, right = format_pair(formats)
        x = torch.empty(tokens, self.hidden, dtype=torch.bfloat16, device="meta")
        x = x.to(FORMATS[left].dtypes[0]) if FORMATS[left].dtypes[0] in FLOATS else x
        gate_up, down = (
            _repeated([_random(right, n, k, "meta")], self.experts)
            for n, k in ((2 * self.inner, self.hidden), (self.hidden, self.inner))
        )
        routing = x.new_empty(tokens, self.top_k).long(), x.new_empty(tokens, self.top_k)
        named = left if FORMATS[left].scale_dtypes else None
        found = explanation_of(moe, gpu, x, gate_up, down, *routing, activations=named)
        return [problem for problem, _ in found.calls]


def _repeated(matrices: list[Matrix], count: int) -> Matrix:
    """A stack of `count` matrices, in the orientation of these."""

    def stack(parts: list[Tensor]) -> Tensor:
        flips = parts[0].dim() == 2 and parts[0].stride(1) > 1
        each = torch.stack([as_bytes(x.T if flips else x) for x in parts])
        whole = each[torch.arange(count) % len(parts)].view(parts[0].dtype)
        return whole.mT if flips else whole

    if not isinstance(first := matrices[0], Quantized):
        return stack(cast(list[Tensor], matrices))
    parts = [cast(Quantized, x).parts for x in matrices]
    data, scale = stack([x.data for x in parts]), stack([cast(Tensor, x.scale) for x in parts])
    whole = first.parts._replace(data=data, scale=scale if scale.dim() == 3 else first.parts.scale)
    return as_quantized(whole)


def values(x: Matrix) -> Tensor:
    return x.dequantize() if isinstance(x, Quantized) else x.float()


def _random(name: str, rows: int, k: int, device: str, options: str = "", flip: str = "") -> Matrix:
    """With the word `flip` among the options, it is contiguous along its rows."""
    format, x = find_format(name), torch.randn(rows, k, device=device)
    sizes = [size for word, size in GROUP_OPTIONS.items() if word in options]
    group = next((size for size in sizes if size in format.group_sizes), None)
    parts = quantize(32 * x if name == "int8" else x, name, group_size=group).parts
    if flip in options.split():
        data = as_bytes(parts.data).T.contiguous().T.view(parts.data.dtype)
        parts = parts._replace(data=data)
    return as_quantized(parts) if format.scale_dtypes else parts.data


class Request(NamedTuple):
    m: int
    n: int
    k: int
    format_a: str | None = None
    format_b: str | None = None
    out_dtype: str | None = None
    bias: bool = False
    options: str = ""

    @property
    def has_gap(self) -> bool:
        return not (self.format_a and self.format_b)

    def shapes(self, formats: list[str]) -> list[Shape]:
        """One for each of the formats that it needs. Raises where `mm` would."""
        found = []
        for name in formats if self.has_gap else formats[:1]:
            a, b = format_pair(name)
            pair = self.format_a or a, self.format_b or b
            kind = _kind(*pair, self.out_dtype, self.bias, self.options)
            for format in pair:
                find_format(format).check_k(self.k)
            found.append(kind._replace(m=self.m, n=self.n, k=self.k))
        return found


@cache
def _kind(a: str, b: str, out_dtype: str | None, bias: bool, options: str) -> Shape:
    try:
        usual = check_mm(*example(f"{a}:{b}", 128, 128, 128, "meta")).dtype
        asked = Shape(128, 256, 128, a, b, out_dtype or dtype_name(usual), bias, options)
        return Shape.of(problem_of(asked._replace(m=128 * (asked.number("top") or 1))))
    except TypeError as error:
        raise ValueError(str(error)) from None
