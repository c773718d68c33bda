"""A product as shape files and tuned tables name it."""

import re
from typing import NamedTuple

from cutegemm.core.gemm import GemmProblem

OPTIONS = (
    "a_column_major",
    "b_row_major",
    "group64",
    "fast_sums",
    "fp16_sums",
    "group32",
    "whole_row",
)
# The words for a grouped product. Only `moe`'s have more than the first.
GROUPED_OPTIONS = ("experts<E>", "top<k>", "unsorted", "gated", "to_fp8_group", "to_mxfp8")
# The format of `a`, where only that of `b` is named.
USUAL_A = {"fp8_block": "fp8_group", "int4_group": "bf16", "int8_group": "bf16"}


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    format_a: str = "bf16"
    format_b: str = "bf16"
    out_dtype: str = "bfloat16"
    bias: bool = False
    options: str = ""  # how it differs from `mm(a, weight.T)`, in words from OPTIONS

    @staticmethod
    def of(problem: GemmProblem) -> "Shape":
        """The tuner and dispatch both name a call by this, so their keys always match."""
        a, b = problem.a, problem.b
        must_promote = a.group or (b.group and not (b.descriptor.microscaled or b.bits == 4))
        fast = problem.accumulate == "fast" and "float8" in a.dtype and not must_promote
        holds = not a.is_k_major, not b.is_k_major, 64 in (a.group, b.group), fast
        sizes = [b.descriptor.has_zero_point and b.group == size for size in (32, 0)]
        words = zip(OPTIONS, (*holds, problem.has_fp16_acc, *sizes), strict=True)
        found = [word for word, held in words if held]
        if experts := problem.experts:
            found += [f"experts{experts.count}", *[f"top{experts.top_k}"] * bool(experts.top_k)]
            found += ["unsorted"] * bool(experts.id_dtype) + ["gated"] * problem.gated
            found += [f"to_{problem.out_format}"] * bool(problem.out_format)
        return Shape(
            problem.m,
            problem.n,
            problem.k,
            a.format,
            b.format,
            problem.out_dtype,
            problem.bias_dtype is not None,
            " ".join(found),
        )

    def number(self, word: str) -> int:
        """The number that follows a word among the options, as in "experts128", or else 0."""
        found = re.search(rf"\b{word}(\d+)", self.options)
        return int(found[1]) if found else 0

    @property
    def formats(self) -> str:
        """As `--formats` names the pair."""
        a, b = self.format_a, self.format_b
        return b if a == USUAL_A.get(b, b) else f"{a}:{b}"

    @property
    def kind(self) -> str:
        """Everything but the sizes, with the defaults left out."""
        output = f"to {self.out_dtype}" * (self.out_dtype != "bfloat16")
        return " ".join(filter(None, (self.formats, output, "bias" * self.bias, self.options)))

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {self.kind}"
