"""A shape as it was asked for, with gaps that `--formats` and `mm`'s defaults fill."""

from functools import cache
from typing import NamedTuple

from cutegemm.dispatch.shape import Shape
from cutegemm.formats.names import check_whole_groups, dtype_name, find_format
from cutegemm.measure.cases import example, format_pair, problem_of
from cutegemm.ops.arguments import check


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
                check_whole_groups(find_format(format), self.k)
            found.append(kind._replace(m=self.m, n=self.n, k=self.k))
        return found


@cache
def _kind(a: str, b: str, out_dtype: str | None, bias: bool, options: str) -> Shape:
    try:
        usual = check(*example(f"{a}:{b}", 128, 128, 128, "meta")).dtype
        asked = Shape(128, 128, 128, a, b, out_dtype or dtype_name(usual), bias, options)
        return Shape.of(problem_of(asked))
    except TypeError as error:
        raise ValueError(str(error)) from None
