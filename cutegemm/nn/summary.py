"""`summary`, and the warning that much of a model is not quantised."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn import Module, Parameter

from cutegemm.core.checks import has_dtensor
from cutegemm.core.torch_private import local_of
from cutegemm.formats.numeric import dtype_name
from cutegemm.nn import swap
from cutegemm.nn.linear import is_linear
from cutegemm.nn.weight import QuantizedWeight

REASON = "_unquantized_because"  # an attribute, for a reason that the model itself does not show
EMBEDDING, VECTOR, TRAINING = "an embedding", "a norm or a bias", "it trains in FP8"
INTENDED = swap.SKIPPED, swap.HEAD, swap.ROUTER, swap.ADAPTER, EMBEDDING, VECTOR, TRAINING
MUCH = 0.1  # of the values that are quantised or are left out unintentionally


class Entry(NamedTuple):
    """One parameter."""

    name: str
    format: str  # or the dtype, if it is not quantised
    values: int
    nbytes: int
    reason: str | None  # why it is not quantised


@dataclass(frozen=True)
class Summary:
    """What `summary` returns. `entries` has one item for each parameter."""

    entries: tuple[Entry, ...]

    @property
    def quantized_fraction(self) -> float:
        """The share of the model's values that are quantised."""
        return _values([x for x in self.entries if not x.reason]) / max(_values(self.entries), 1)

    @property
    def formats(self) -> dict[str, int]:
        """How many weights each quantised format has."""
        return dict(Counter(x.format for x in self.entries if not x.reason))

    @property
    def nbytes(self) -> int:
        """The memory that the parameters take on this rank, scales included."""
        return sum(x.nbytes for x in self.entries)

    def __str__(self) -> str:
        total = f"{_values(self.entries):,} parameters in {self.nbytes / 2**20:,.1f} MiB"
        lines = [f"{self.quantized_fraction:.1%} of {total} are quantised"]
        for (format, reason), entries in _grouped(self.entries):
            share = _values(entries) / max(_values(self.entries), 1)
            detail = f"{reason}: {_names(entries)}" if reason else _names(entries)
            lines.append(f"  {format:<12}{share:>7.1%}  {detail}")
        return "\n".join(lines)

    __repr__ = __str__


def summary(model: Module) -> Summary:
    """Says how much of a model is quantised, in which formats, and why the rest is not.

    Args:
        model: any module. A tied parameter counts once.

    Returns:
        An object that prints as a table. It has `quantized_fraction`, which counts values, and
        `formats`, `nbytes` and `entries`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(64, 256))
        >>> model = model.append(torch.nn.Linear(256, 192, bias=False))
        >>> cutegemm.summary(cutegemm.quantize_model(model, "nvfp4"))
        75.0% of 65,536 parameters in 0.1 MiB are quantised
          nvfp4         75.0%  1.weight
          float32       25.0%  an embedding: 0.weight
    """
    reasons, entries = swap.left_out(model), []
    for name, x in model.named_parameters():
        own = local_of(x) if has_dtensor(x) else x
        if isinstance(own, QuantizedWeight):
            nbytes = sum(part.nbytes for part in own.parts.values())
            entries.append(Entry(name, own.held().format.name, x.numel(), nbytes, None))
        else:
            owner = name.rpartition(".")[0]
            reason = _reason(model.get_submodule(owner), x, reasons.get(owner))
            nbytes = own.numel() * x.itemsize
            entries.append(Entry(name, dtype_name(x.dtype), x.numel(), nbytes, reason))
    return Summary(tuple(entries))


def _reason(owner: Module, x: Parameter, left_out: str | None) -> str:
    if isinstance(owner, torch.nn.Embedding | torch.nn.EmbeddingBag):
        return EMBEDDING
    if sum(size > 1 for size in x.shape) < 2 and not (is_linear(owner) and x is owner.weight):
        return VECTOR
    if getattr(owner, "fp8_training", False):
        return TRAINING
    if reason := vars(owner).get(REASON, left_out):
        return str(reason)
    if is_linear(owner):
        return "it was not converted"
    if isinstance(owner, torch.nn.Linear):
        return f"{type(owner).__name__} is a subclass of Linear, which may do more than multiply"
    return f"{type(owner).__name__} is not a linear layer"


def warn_of_unquantized(model: Module) -> None:
    entries = summary(model).entries
    left = [x for x in entries if x.reason and x.reason not in INTENDED]
    if _values(left) > MUCH * _values([*left, *(x for x in entries if not x.reason)]):
        why = "; ".join(f"{_names(each)}, because {key[1]}" for key, each in _grouped(left))
        warnings.warn(
            f"{_values(left) / _values(entries):.0%} of the model stays unquantised: {why}. "
            "cutegemm.summary(model) lists all of it.",
            stacklevel=3,
        )


def _values(entries: list[Entry] | tuple[Entry, ...]) -> int:
    return sum(x.values for x in entries)


def _grouped(
    entries: list[Entry] | tuple[Entry, ...],
) -> Iterator[tuple[tuple[str, str | None], list[Entry]]]:
    """By format and reason, with the largest first."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.format, entry.reason].append(entry)
    return iter(sorted(groups.items(), key=lambda item: -_values(item[1])))


def _names(entries: list[Entry]) -> str:
    """The largest few. One pattern stands for the same parameter of every block."""
    patterns = defaultdict(list)
    for entry in sorted(entries, key=lambda x: -x.values):
        patterns[re.sub(r"\b\d+\b", "*", entry.name)].append(entry.name)
    names = [pattern if len(each) > 1 else each[0] for pattern, each in patterns.items()]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
