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
from operator import itemgetter
from typing import TypeAlias, cast

from torch import Tensor, is_grad_enabled, strided

from cutegemm.core.gemm import range_of
from cutegemm.core.kernel import T
from cutegemm.core.records import LAYOUTS, Record, named_tensors, splitter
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
MAX_LAYOUTS = 16  # under one key

Values: TypeAlias = tuple[object, ...]
Pick: TypeAlias = Callable[[Values], tuple[Tensor, ...]]  # gives the tensors among the values
# With their guard, and each one's address modulo 16. Those are None if all are 0.
Layout: TypeAlias = tuple[Pick, Callable[..., bool], list[int] | None]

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
    split, layout_of_kind = splitter(kind), LAYOUTS[kind]
    # The shapes of the first two operands or tensors go in the key.
    first_count = len(LAYOUTS[Operand].value_names) if layout_of_kind.operands else 1
    second = first_count if layout_of_kind.required > 1 else 0

    @untraced
    def find(inputs: Record) -> Callable[[Record], T] | None:
        key: Values | None
        try:
            values, options = split(inputs)
            key = (
                values[0].shape,  # type: ignore[attr-defined]
                values[second].shape,  # type: ignore[attr-defined]
                prepare,
                options,
                is_grad_enabled(),
                forward_ad_level(),
                dispatch_mode_count(),
                *map(type, values),
            )
            layouts = recall(key, ())
        except (AttributeError, KeyError, TypeError):  # `prepare` will say whether this is legal
            values, key, layouts = tuple(x for _, x in named_tensors(inputs)), None, ()
        for (pick, is_alike, offsets), call in layouts:
            if is_alike(*(tensors := pick(values))) and _offsets(tensors) == offsets:
                return call

        if not (key and (entry := _resized(key, values))):
            if only_plain and not is_plain(values):
                return None
            layout, call = _layout(values), prepare(inputs)
            if isinstance(call, Resizable):
                if key and layout:
                    _remember_range(key, values, layout, call)
                call = call.func
            entry = layout, untraced(call)
        if key and entry[0]:
            remember(key, (entry, *layouts[: MAX_LAYOUTS - 1]))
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


def _layout(values: Values) -> Layout | None:
    """Meta tensors get none and are not cached, because `explain` must see each of their calls."""
    indices = [index for index, x in enumerate(values) if isinstance(x, Tensor)]
    if not indices:
        return None
    # With one index, the getter would not return a tuple.
    only = slice(indices[0], indices[0] + 1)
    pick = cast(Pick, itemgetter(*indices) if len(indices) > 1 else itemgetter(only))
    for x in (tensors := pick(values)):
        if x.is_meta:
            return None
        if x.layout != strided:
            raise TypeError(f"A tensor has the layout {x.layout}. Use .to_dense().")
        if x.numel() and not x.untyped_storage().data_ptr():
            raise ValueError(
                f"A tensor of shape {list(x.shape)} has no memory, as when it is sharded or "
                "offloaded. Gather or load it before the call."
            )
    return pick, tensor_guard(*tensors), _offsets(tensors)


def _offsets(tensors: tuple[Tensor, ...]) -> list[int] | None:
    """A tensor whose memory was freed has the address 0, and must not pass for an aligned one."""
    for x in tensors:
        if (x.data_ptr() or 1) & 15:
            return [(x.data_ptr() or 1) & 15 for x in tensors]
    return None


def _range_key(key: Values, x: Tensor) -> tuple[Values, int]:
    """The key that a range of M shares, and this M."""
    *leading, k = x.shape
    m = prod(leading)
    return (range_of(m).stop, k, key[1:]), m


def _remember_range(key: Values, values: Values, layout: Layout, call: Resizable) -> None:
    pick, _, offsets = layout
    range_key, _ = _range_key(key, pick(values)[0])
    entry = (pick, tensor_guard(*pick(values), any_rows=True), offsets), call
    remember(range_key, (entry, *recall(range_key, ())[: MAX_LAYOUTS - 1]))


def _resized(key: Values, values: Values) -> tuple[Layout | None, Callable[..., object]] | None:
    """The entry for a new M, from that of another M which has the same launch."""
    x = values[0]
    if type(x) is not Tensor or not x.dim():
        return None
    range_key, m = _range_key(key, x)
    for (pick, is_alike, offsets), call in recall(range_key, ()):
        if m in call.rows and is_alike(*(tensors := pick(values))):
            if x.is_contiguous() and offsets == _offsets(tensors):
                # For a matrix, the range's guard leaves out only what the key holds.
                guard = is_alike if x.dim() == 2 else tensor_guard(*tensors)
                return (pick, guard, offsets), call.resize(x)
    return None


def remember(key: Hashable, value: T) -> T:
    if len(_entries) >= MAX_KEYS:
        _entries.clear()
    _entries[key] = value
    return value


def clear_caches() -> None:
    """Makes every op choose its kernels again."""
    _entries.clear()
