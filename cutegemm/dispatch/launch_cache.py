"""The launch cache of every op. A warm call is one look-up here, its allocations and its launch.

An op has a `prepare` function, which takes the call's inputs. It makes the checks, and returns a
function of those inputs. That function serves every later call that has equal options, and values
with the same types, shapes, strides and alignment. So it must keep none of the tensors that it was
prepared with. A product can also serve a new M with the launch of a nearby one: see `Resizable`.

The cache needs no lock, because each change to it is one assignment.
"""

from collections.abc import Callable, Hashable
from functools import partial
from math import prod
from typing import NamedTuple, cast

from torch import Tensor, is_grad_enabled, strided

from cutegemm.core.gemm import range_of
from cutegemm.core.kernel import T
from cutegemm.core.records import LAYOUTS, Fields, Getter, Record, getter, named_tensors, spread
from cutegemm.core.torch_private import (
    dispatch_mode_count,
    forward_ad_level,
    is_plain,
    tensor_guard,
    untraced,
)
from cutegemm.formats.operand import Operand

# These bound the memory of a server that keeps seeing new shapes.
MAX_KEYS = 8192
MAX_LAYOUTS = 32  # under one key


class Layout(NamedTuple):
    """What a call's fields must be like, in the order of `spread`, beyond what its key says."""

    constants: Getter  # gives all that is neither a tensor nor a number that may change
    expected: Fields
    tensors: Getter
    is_alike: Callable[..., bool]  # their guard
    offsets: list[int] | None  # their addresses modulo 16, or None if all are 0
    numbers: tuple[tuple[int, type], ...]  # the position and the type of each

    def fits(self, fields: Fields) -> bool:
        tensors = self.tensors(fields)
        return (
            self.constants(fields) == self.expected
            and self.is_alike(*tensors)
            and _offsets(tensors) == self.offsets
            and all(type(fields[index]) is kind for index, kind in self.numbers)
        )


_entries: dict = {}  # prepared calls by their layouts, and launches by their problems
recall = _entries.get


class Resizable(partial):
    """A prepared call that cheaply gives the call for another M, where its first value has M rows.

    `resize` takes that value. It is contiguous, and has one of `rows`. All else is as before.
    """

    rows: range
    resize: Callable[[Tensor], Callable[..., object]]


def call_finder(
    kind: type[Record], prepare: Callable[[Record], Callable[[Record], T]], only_plain: bool
) -> Callable[[Record], Callable[[Record], T] | None]:
    """What looks up the prepared call for inputs of this kind, and prepares it on a miss.

    With `only_plain`, it gives None for tensors that must go through torch's dispatcher. Only a
    miss tests that, because the key and the guards cover all of it.
    """
    own = LAYOUTS[kind]
    operands, lists = own.operands, own.lists
    # The sizes of the first two operands or tensors go in the key.
    data = [len(own.names) + i * len(Operand._fields) + 1 for i in range(len(operands))]
    first, second, *_ = [*data, *own.required] * 2

    @untraced
    def find(inputs: Record) -> Callable[[Record], T] | None:
        """It spells out `spread` and `Layout.fits`, because every warm call runs it."""
        try:
            fields: tuple = inputs
            kinds: object = prepare  # and the type of each item of a list
            for index in operands:
                fields += inputs[index]
            for index in lists:
                if items := inputs[index]:
                    for item in items:
                        fields += item
                        kinds = kinds, type(item)
            key = (
                fields[first].numel(),
                fields[second].numel(),
                kinds,
                is_grad_enabled(),
                forward_ad_level(),
                dispatch_mode_count(),
            )
            for entry in recall(key, ()):
                constants, expected, get_tensors, is_alike, is_usual, layout, call = entry
                if constants(fields) == expected and is_alike(*(tensors := get_tensors(fields))):
                    for x in tensors:
                        if (x.data_ptr() or 1) & 15:
                            break
                    else:
                        if is_usual:
                            return call
                    if layout.fits(fields):
                        return call
        except (AttributeError, TypeError, ValueError, RuntimeError):  # `prepare` gives the error
            return on_a_miss(inputs, None)
        return on_a_miss(inputs, key, fields)

    def on_a_miss(
        inputs: Record, key: Fields | None, fields: Fields = ()
    ) -> Callable[[Record], T] | None:
        if not (key and (entry := _resized(key, fields, cast(Tensor, fields[first])))):
            if only_plain and not is_plain([x for _, x in named_tensors(inputs)]):
                return None
            _check_memory(inputs)
            call = prepare(inputs)
            layout = _layout(inputs) if key else None
            if isinstance(call, Resizable):
                if key and layout:
                    _remember_range(key, fields, cast(Tensor, fields[first]), layout, call)
                call = call.func
            entry = layout, untraced(call)
        if key and (layout := entry[0]):
            # Python unpacks a plain tuple sooner than a named one.
            spelled = *layout[:4], not (layout.offsets or layout.numbers), *entry
            remember(key, (spelled, *recall(key, ())[: MAX_LAYOUTS - 1]))
        return cast(Callable[[Record], T], entry[1])

    return find


def lazy_step(prepare: Callable[..., Callable[..., T]], *options: object) -> Callable[..., T]:
    """A step of a prepared call, which needs no look-up because that call's guards cover it."""
    call: Callable[..., T] | None = None

    def step(*values: object) -> T:
        nonlocal call
        if call is None:
            call = prepare(*values, *options)
        return call(*values)

    return step


def _check_memory(inputs: tuple) -> None:
    for _, x in named_tensors(inputs):
        if x.layout != strided:
            raise TypeError(f"A tensor has the layout {x.layout}. Use .to_dense().")
        if x.numel() and not x.is_meta and not x.untyped_storage().data_ptr():
            raise ValueError(
                f"A tensor of shape {list(x.shape)} has no memory, as when it is sharded or "
                "offloaded. Gather or load it before the call."
            )


def _layout(inputs: tuple) -> Layout | None:
    """Meta tensors get none and are not cached, because `explain` must see each of their calls."""
    fields, is_value = zip(*spread(inputs), strict=True)
    own = LAYOUTS[type(inputs)]
    places = [i for i in range(len(fields)) if i not in own.operands + own.lists]
    tensors = [i for i in places if is_value[i] and isinstance(fields[i], Tensor)]
    if not tensors or any(fields[i].is_meta for i in tensors):
        return None
    numbers = [i for i in places if is_value[i] and fields[i] is not None and i not in tensors]
    constants = getter([i for i in places if i not in tensors and i not in numbers])
    if not _is_immutable(constants(fields)):
        return None
    given = getter(tensors)(fields)
    types = tuple((i, type(fields[i])) for i in numbers)
    guard = tensor_guard(*given)
    return Layout(constants, constants(fields), getter(tensors), guard, _offsets(given), types)


def _is_immutable(x: object) -> bool:
    """An option that could change in place would still equal the one that a layout keeps."""
    if isinstance(x, tuple):
        return all(map(_is_immutable, x))
    return isinstance(x, Hashable) and not isinstance(x, Tensor)


def _offsets(tensors: tuple) -> list[int] | None:
    """A tensor whose memory was freed has the address 0, and must not pass for an aligned one."""
    for x in tensors:
        if (x.data_ptr() or 1) & 15:
            return [(x.data_ptr() or 1) & 15 for x in tensors]
    return None


def _range_key(key: Fields, x: Tensor) -> tuple[Fields, int]:
    """The key that a range of M shares, and this M."""
    *leading, k = x.shape
    m = prod(leading)
    return (range_of(m).stop, k, key[1:]), m


def _remember_range(
    key: Fields, fields: Fields, x: Tensor, layout: Layout, call: Resizable
) -> None:
    tensors = layout.tensors(fields)
    guard = tensor_guard(*tensors, any_rows_in=[y is x for y in tensors].index(True))
    range_key, entry = _range_key(key, x)[0], (layout._replace(is_alike=guard), call)
    remember(range_key, (entry, *recall(range_key, ())[: MAX_LAYOUTS - 1]))


def _resized(
    key: Fields, fields: Fields, x: Tensor
) -> tuple[Layout | None, Callable[..., object]] | None:
    """The entry for a new M, from that of another M which has the same launch."""
    if type(x) is not Tensor or not x.dim():
        return None
    range_key, m = _range_key(key, x)
    for layout, call in recall(range_key, ()):
        if m in call.rows and layout.fits(fields) and x.is_contiguous():
            # For a matrix, the range's guard leaves out only what the key holds.
            if x.dim() != 2:
                layout = layout._replace(is_alike=tensor_guard(*layout.tensors(fields)))
            return layout, call.resize(x)
    return None


def remember(key: Hashable, value: T) -> T:
    if len(_entries) >= MAX_KEYS:
        _entries.clear()
    _entries[key] = value
    return value


def clear_caches() -> None:
    """Makes every op choose its kernels again."""
    _entries.clear()
