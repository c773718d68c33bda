"""Named tuples of tensors and options, from which the inputs of every op are built.

A record's annotations say which fields hold values, which are tensors or numbers that may change
between calls, and which hold options. A field may also be an operand, or a tuple of records.
"""

from collections.abc import Callable, Iterator
from operator import itemgetter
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
Getter: TypeAlias = Callable[[tuple], Fields]


class Layout(NamedTuple):
    names: tuple[str, ...]
    value_names: tuple[str, ...]
    # The positions of its fields, by what they hold.
    values: tuple[int, ...]
    options: tuple[int, ...]
    operands: tuple[int, ...]
    lists: tuple[int, ...]  # each is a tuple of records that may hold values
    required: int  # how many operands and tensors it always has


LAYOUTS: dict[type, Layout] = {}
GETTERS: dict[type, tuple[Getter, Getter]] = {}  # of its values, and of its options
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
    names = tuple(hints)
    LAYOUTS[kind] = Layout(
        names,
        tuple(names[index] for index in places["values"]),
        tuple(places["values"]),
        tuple(places["options"]),
        tuple(places["operands"]),
        tuple(places["lists"]),
        sum(hint in (Operand, Tensor) for hint in hints.values()),
    )
    GETTERS[kind] = _getter(places["values"]), _getter(places["options"])
    BY_NAME[kind.__name__] = kind
    return kind


def splitter(kind: type[Record]) -> Callable[[Record], tuple[Fields, Fields]]:
    """What takes an op's inputs apart for the launch cache: into all values, and all options.

    Every warm call runs it. Appending the operands' fields lets one getter pick from them all.
    """
    own, part = LAYOUTS[kind], LAYOUTS[Operand]
    operands, lists = own.operands, own.lists
    if not (operands or lists) and own.values == tuple(range(count := len(own.values))):
        return itemgetter(slice(count), slice(count, None))
    starts = [len(own.names) + i * len(part.names) for i in range(len(operands))]

    def getter(of_operand: tuple[int, ...], of_record: tuple[int, ...]) -> Getter:
        return _getter([*(start + i for start in starts for i in of_operand), *of_record])

    get_values, get_options = getter(part.values, own.values), getter(part.options, own.options)

    def split(inputs: Record) -> tuple[Fields, Fields]:
        fields: Fields = inputs
        for index in operands:
            fields += inputs[index]
        values, options = get_values(fields), get_options(fields)
        for index in lists:
            for item in inputs[index]:
                item_values, item_options = GETTERS[type(item)]
                values += item_values(item)
                options += (type(item), item_options(item))
        return values, options

    return split


def named_tensors(x: object, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor in a record, in order, with a path such as "b.scale" or "after.0.bias"."""
    if isinstance(x, Tensor):
        yield path[1:], x
    elif isinstance(x, tuple):
        for name, item in zip(_names(x), x, strict=True):
            yield from named_tensors(item, f"{path}.{name}")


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


def _getter(indices: list[int]) -> Getter:
    """With one index or none, `itemgetter` would not return a tuple."""
    first = indices[0] if indices else 0
    if indices == list(range(first, first + len(indices))):
        return itemgetter(slice(first, first + len(indices)))
    return cast(Getter, itemgetter(*indices))


record(Operand)
