"""Named tuples of tensors and options, from which the inputs of every op are built.

A record's annotations say which fields hold values, which are tensors or numbers that may change
between calls, and which hold options. A field may also be an operand, or a tuple of records.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, itemgetter
from typing import (
    NamedTuple,
    Protocol,
    TypeAlias,
    TypeVar,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

from torch import Tensor

from cutegemm.formats.operand import Operand

Record = TypeVar("Record", bound=tuple)
Fields: TypeAlias = tuple[object, ...]
Getter: TypeAlias = Callable[[tuple], tuple]


class Layout(NamedTuple):
    names: tuple[str, ...]
    # The positions of its fields, by what they hold.
    values: tuple[int, ...]
    options: tuple[int, ...]
    operands: tuple[int, ...]
    lists: tuple[int, ...]  # each is a tuple of records that may hold values
    required: tuple[int, ...]  # the tensors that are never None


LAYOUTS: dict[type, Layout] = {}
BY_NAME: dict[str, type] = {}  # exported programs hold these names, and those of the fields


def record(kind: type[Record]) -> type[Record]:
    """Registers a named tuple."""
    places: dict[str, list[int]] = {"values": [], "options": [], "operands": [], "lists": []}
    hints = get_type_hints(kind)
    for index, hint in enumerate(hints.values()):
        if get_origin(hint) is tuple and _may_hold_values(get_args(hint)[0]):
            places["lists"].append(index)
        elif hint is Operand:
            places["operands"].append(index)
        else:
            places["values" if Tensor in (hint, *get_args(hint)) else "options"].append(index)
    LAYOUTS[kind] = Layout(
        tuple(hints),
        tuple(places["values"]),
        tuple(places["options"]),
        tuple(places["operands"]),
        tuple(places["lists"]),
        tuple(index for index, hint in enumerate(hints.values()) if hint is Tensor),
    )
    BY_NAME[kind.__name__] = kind
    return kind


def spread(inputs: tuple) -> Iterator[tuple[object, bool]]:
    """A record's fields, then those of its operands and lists. Each says whether it is a value."""
    own = LAYOUTS[type(inputs)]
    inner = [inputs[i] for i in own.operands] + [x for i in own.lists for x in inputs[i]]
    for each in (inputs, *inner):
        values = LAYOUTS[type(each)].values
        yield from ((x, index in values) for index, x in enumerate(each))


def getter(indices: Sequence[int]) -> Getter:
    """With one index or none, `itemgetter` would not return a tuple."""
    first = indices[0] if indices else 0
    if list(indices) == list(range(first, first + len(indices))):
        return itemgetter(slice(first, first + len(indices)))
    return cast(Getter, itemgetter(*indices))


def named_tensors(x: object, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor in a record, in order, with a path such as "b.scale" or "after.0.bias"."""
    if isinstance(x, Tensor):
        yield path[1:], x
    elif isinstance(x, tuple):
        for name, item in zip(_names(x), x, strict=True):
            yield from named_tensors(item, f"{path}.{name}")


def tensor_getter(path: str) -> Callable[[tuple], Tensor]:
    """What gives the tensor at this path of a record."""
    owner, _, part = path.rpartition(".")
    if "." not in owner:
        return attrgetter(path)
    items, index = owner.split(".")
    position = int(index)
    return lambda inputs: getattr(getattr(inputs, items)[position], part)


def map_tensors(x: Record, function: Callable[[str, Tensor], object], path: str = "") -> Record:
    """The same record with `function(path, tensor)` in the place of each tensor."""
    items = [
        function(f"{path}{name}", item)
        if isinstance(item, Tensor)
        else map_tensors(item, function, f"{path}{name}.")
        if isinstance(item, tuple)
        else item
        for name, item in zip(_names(x), x, strict=True)
    ]
    return cast(Record, tuple.__new__(type(x), items))


def _names(x: tuple) -> tuple[str, ...] | range:
    return getattr(x, "_fields", None) or range(len(x))


def _may_hold_values(hint: object) -> bool:
    """A protocol, such as `Stage`, stands for any record that has its methods."""
    return (hint in LAYOUTS and bool(LAYOUTS[cast(type, hint)].values)) or Protocol in getattr(
        hint, "__bases__", ()
    )


record(Operand)
