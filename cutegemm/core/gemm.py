"""A checked matrix product, described without its tensors.

Both operands are seen as `[rows, K]`: `a` has M rows and `b` has N. Dtypes go by
their torch names, so a problem can be hashed, printed and saved as JSON.
"""

from dataclasses import dataclass
from typing import Any

PYTHON_FLOAT = "python"  # the dtype of a scale that is passed by value

BITS = {
    "float32": 32,
    "int32": 32,
    "bfloat16": 16,
    "float16": 16,
    "float8_e4m3fn": 8,
    "float8_e5m2": 8,
    "float8_e4m3fnuz": 8,
    "float8_e5m2fnuz": 8,
    "float8_e8m0fnu": 8,
    "int8": 8,
    "float4_e2m1fn_x2": 4,
}


@dataclass(frozen=True)
class Scale:
    """One scale covers `rows` rows by `group` values of K. 0 means all of them."""

    dtype: str
    rows: int
    group: int
    strides: tuple[int, int] = (0, 0)  # of a swizzled scale: (0, its one stride)
    swizzled: bool = False
    aligned: bool = True  # starts on a 4-byte boundary


@dataclass(frozen=True)
class Operand:
    format: str
    dtype: str
    strides: tuple[int, int]  # in torch's elements, which for FP4 are bytes
    aligned: bool = True  # starts on a 16-byte boundary
    scale: Scale | None = None
    global_scale: bool = False

    @property
    def bits(self) -> int:
        return BITS[self.dtype]

    @property
    def group(self) -> int:
        """How many values of K share a scale; 0 if no scale changes along K."""
        return self.scale.group if self.scale else 0


@dataclass(frozen=True)
class LowRank:
    """`s @ up` is added to the product, where a mask's bits are set if there is one.

    `s` is `[M, rank]` and contiguous. `up` is `[N, rank]`, and dense in the order of `b`.
    The mask is `[M, ceil(N / 32)]` words. A launch takes the three after its other tensors.
    """

    rank: int  # a multiple of 8
    masked: bool = False


@dataclass(frozen=True)
class Experts:
    """Each group of rows has its own `b`, scale and bias, these strides apart.

    A launch takes the row that each group ends before, after its other tensors.
    """

    count: int
    strides: tuple[int, int, int]


@dataclass(frozen=True)
class GemmProblem:
    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    out_dtype: str
    out_strides: tuple[int, int]
    out_aligned: bool = True
    bias_dtype: str | None = None
    bias_stride: int = 1
    activation: str | None = None
    accumulate: str = "fp32"
    batch_invariant: bool = False
    low_rank: LowRank | None = None
    experts: Experts | None = None

    @property
    def extension(self) -> str | None:
        """What it has beyond a plain product."""
        return "low_rank" if self.low_rank else "grouped" if self.experts else None

    def __str__(self) -> str:
        formats = f"{self.a.format} x {self.b.format} -> {self.out_dtype}"
        return f"M={self.m} N={self.n} K={self.k}, {formats}"

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> "GemmProblem":
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""

        def tuples(part: dict[str, Any]) -> Any:
            return {k: tuple(v) if isinstance(v, list) else v for k, v in part.items()}

        def operand(part: dict[str, Any]) -> Operand:
            scale = part["scale"] and Scale(**tuples(part["scale"]))
            return Operand(**tuples(part) | {"scale": scale})

        parts: dict[str, Any] = {"a": operand(fields["a"]), "b": operand(fields["b"])}
        for name, kind in (("low_rank", LowRank), ("experts", Experts)):
            parts[name] = fields.get(name) and kind(**tuples(fields[name]))
        return GemmProblem(**tuples(fields) | parts)
