"""What every op gives to dispatch, and what every back end offers to it.

An op describes a call twice. Its `Problem` holds all that can decide the kernel, and no tensors.
Its `Args` hold the tensors, with the output already allocated.
"""

import reprlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import is_dataclass
from functools import cache
from itertools import repeat
from math import inf
from operator import itemgetter
from types import UnionType
from typing import (
    ClassVar,
    Generic,
    Protocol,
    TypeAlias,
    TypeVar,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

from torch import Tensor

from cutegemm.core.build import Build
from cutegemm.core.gpu import Gpu

Json: TypeAlias = bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"] | None


class Problem:
    """The base class of each op's frozen dataclass. Dtypes are names, so it converts to JSON."""

    op: ClassVar[str]

    @classmethod
    def from_dict(cls, fields: Mapping[str, Json]) -> "Problem":
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        return _from_dict(cls, fields)

    def bare(self: "ProblemT") -> "ProblemT":
        """What is left of it for a kernel that fuses nothing. The lowering chains the rest."""
        return self

    def __str__(self) -> str:
        return f"{self.op}({', '.join(f'{name}={value}' for name, value in vars(self).items())})"


class Args(Protocol):
    @property
    def out(self) -> Tensor:
        """The first tensor that the kernel writes. The kernel runs on its device."""


class SelfDescribingArgs(Args, Protocol):
    """The arguments of any op but the GEMM, whose problem takes too long to derive on each call."""

    def problem(self) -> Problem: ...


T = TypeVar("T")
ProblemT = TypeVar("ProblemT", bound=Problem)
ConfigT = TypeVar("ConfigT", bound=Hashable)
ArgsT = TypeVar("ArgsT", bound=Args)
Launch: TypeAlias = Callable[[ArgsT], None]


class LayoutLaunch(Generic[ArgsT]):
    """A launch that needs sizes and strides which its problem does not hold.

    `prepare` reads them once, and returns a quicker launch for arguments with the same layout.
    """

    def __init__(self, prepare: Callable[[ArgsT], Launch[ArgsT]]) -> None:
        self.prepare = prepare

    def __call__(self, args: ArgsT) -> None:
        self.prepare(args)(args)


def for_layout(launch: Launch[ArgsT], args: ArgsT) -> Launch[ArgsT]:
    return launch.prepare(args) if isinstance(launch, LayoutLaunch) else launch


class Copy(str):
    """A copy or a workspace that a call makes, in words and as data."""

    of: str  # an argument's name, "partial sums" or "product"
    nbytes: int | None  # of a workspace


def copy_of(name: str, how: str = "", nbytes: int | None = None) -> Copy:
    size = "" if nbytes is None else f"in a workspace of {nbytes / 2**20:.1f} MiB"
    copy = Copy(", ".join(filter(None, (name, how, size))))
    copy.of, copy.nbytes = name, nbytes
    return copy


class Kernel(Generic[ProblemT, ConfigT, ArgsT]):
    """A kernel's host side. It is plain Python, and imports no compiler before `bind` needs one."""

    name: str  # "<back end>.<kernel>"
    problem_type: type[ProblemT]
    is_fallback: ClassVar[bool] = False  # it serves only where no CuTe kernel can

    @property
    def back_end(self) -> str:
        return self.name.split(".")[0]

    def refusal(self, problem: ProblemT, gpu: Gpu) -> str | None:
        """Why this kernel cannot serve the problem, or None if it can."""
        raise NotImplementedError

    def bind(self, problem: ProblemT, config: ConfigT, gpu: Gpu) -> Launch[ArgsT]:
        """Loads or builds the code, and fixes all that the problem decides."""
        raise NotImplementedError

    def candidates(self, problem: ProblemT, gpu: Gpu) -> Sequence[ConfigT]:
        """The configs that can serve a problem that was not refused. Earlier ones win ties."""
        return [cast(ConfigT, None)]

    def estimate_us(self, problem: ProblemT, config: ConfigT, gpu: Gpu) -> float:
        """Kernels with no estimate are tried last, in the order of the registry."""
        return inf

    def best(self, problem: ProblemT, gpu: Gpu) -> tuple[float, ConfigT]:
        """The lowest estimate, and the candidate that has it."""
        configs = self.candidates(problem, gpu)
        return min(((self.estimate_us(problem, x, gpu), x) for x in configs), key=itemgetter(0))

    def named(self, problem: ProblemT, text: str, gpu: Gpu) -> Sequence[ConfigT]:
        """The candidate whose `str` is `text`, if there is one."""
        return [config for config in self.candidates(problem, gpu) if str(config) == text]

    def fused(self, problem: ProblemT, config: ConfigT, gpu: Gpu) -> ProblemT:
        """The part of the problem that the kernel does itself. The lowering chains the rest.

        `bind`, `builds`, `copies` and `family` are given this part.
        """
        return problem

    def builds(self, problem: ProblemT, config: ConfigT, gpu: Gpu) -> Sequence[Build]:
        """What `bind` will ask the kernel cache for."""
        return []

    def copies(self, problem: ProblemT, config: ConfigT, gpu: Gpu) -> Sequence[Copy]:
        """Any copy or repacking that each call makes."""
        return []

    def is_first_choice(self, problem: ProblemT, gpu: Gpu) -> bool:
        """If not, it runs only where it is named, or where no first choice can serve."""
        return self.is_native(gpu) and not self.is_fallback

    def is_native(self, gpu: Gpu) -> bool:
        """Whether it was written for this GPU. If not, the GPU's own kernels are preferred."""
        return True

    def family(self, problem: ProblemT, config: ConfigT) -> str | None:
        """The name of the builds that one self-check covers, or None if they need no check."""
        return None


def _from_dict(kind: type[T], fields: Mapping[str, Json]) -> T:
    hints = _type_hints(kind)
    return kind(**{name: _from_json(name, hints[name], value) for name, value in fields.items()})


_type_hints: Callable[[type], dict[str, type]] = cache(get_type_hints)


def _from_json(name: str, hint: type, value: Json) -> object:
    """Raises unless it has the field's type. Every integer is a size, a count or a stride."""
    for kind in get_args(hint) if isinstance(hint, UnionType) else (hint,):
        if get_origin(kind) is tuple and isinstance(value, list | tuple):
            items = get_args(kind)
            items = items[:1] * len(value) if ... in items else items
            if len(items) == len(value):
                return tuple(map(_from_json, repeat(name), items, value))
        elif is_dataclass(kind) and isinstance(value, dict):
            return _from_dict(cast(type, kind), value)
        elif type(value) is kind or (kind is float and type(value) is int):
            if kind is not int or 0 <= cast(int, value) < 2**63:
                return value
    raise ValueError(f"{name} cannot be {reprlib.repr(value)}")
