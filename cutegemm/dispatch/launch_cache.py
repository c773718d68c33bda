"""The launch cache of every op. A warm call is one look-up here, its allocations and its launch.

An op has a `prepare` function, which takes the call's values and then its options. It makes the
checks, and returns a function of the values alone. That function serves every later call that has
equal options, and values with the same types, shapes, strides and alignment. So it must not keep
any of the values that it was prepared with.

The values are tensors, Python numbers or None. The shapes of the first two go in the key.
The cache needs no lock, because each change to it is one assignment.
"""

from collections.abc import Callable, Hashable
from typing import TypeAlias, TypeVar, cast

from torch import Tensor, is_grad_enabled, strided

from cutegemm.core.kernel import T
from cutegemm.core.torch_private import (
    dispatch_mode_count,
    forward_ad_level,
    is_plain,
    tensor_guard,
    untraced,
)

# These bound the memory of a server that keeps seeing new shapes.
MAX_KEYS = 8192
MAX_LAYOUTS = 16  # under one key

Call = TypeVar("Call", bound=Callable[..., object])
Values: TypeAlias = tuple[object, ...]
Guard: TypeAlias = tuple[int, Callable[[Tensor], bool], int]  # a value's index, test and alignment

_entries: dict = {}  # prepared calls by their layouts, and launches by their problems
recall = _entries.get


@untraced
def find_call(
    prepare: Callable[..., Call], values: Values, options: Values, inside_op: bool = False,
    differentiable: bool = False,
) -> Call | None:  # fmt: skip
    """Returns the prepared call, or None if the call must go through its `torch.library` op.

    That is so unless its tensors are plain, and either need no gradient or the call is
    `differentiable`. Only a miss tests this, because the key and the guards cover all of it.
    """
    key: Hashable
    try:
        key = (
            prepare, options, inside_op, is_grad_enabled(), forward_ad_level(),
            dispatch_mode_count(), getattr(values[0], "shape", None),
            getattr(values[1], "shape", None), *map(type, values),
        )  # fmt: skip
        layouts = recall(key, ())
    except TypeError:  # something is not hashable, and `prepare` will say whether it is legal
        key, layouts = None, ()
    for guards, call in layouts:
        for index, is_alike, alignment in guards:
            x = values[index]
            if not is_alike(x) or (x.data_ptr() or 1) & 15 != alignment:  # type: ignore[attr-defined]
                break
        else:
            return call
    if not (inside_op or is_plain(values)):
        return None

    guards, call = _guards(values), untraced(prepare(*values, *options))
    if is_grad_enabled() and not (inside_op or differentiable):
        call = None if any(isinstance(x, Tensor) and x.requires_grad for x in values) else call
    if key is not None and guards:
        remember(key, ((guards, call), *layouts[: MAX_LAYOUTS - 1]))
    return call


@untraced
def run_cached(prepare: Callable[..., Callable[..., T]], values: Values, *options: object) -> T:
    """Runs a step of an op, where all that is unusual has been dealt with already."""
    return cast(Callable[..., T], find_call(prepare, values, options, True))(*values)


def lazy_step(prepare: Callable[..., Callable[..., T]], *options: object) -> Callable[..., T]:
    """A step of a prepared call, which needs no look-up because that call's guards cover it."""
    call: Callable[..., T] | None = None

    def step(*values: object) -> T:
        nonlocal call
        if call is None:
            call = prepare(*values, *options)
        return call(*values)

    return step


def _guards(values: Values) -> tuple[Guard, ...]:
    """Meta tensors get none and are not cached, because `explain` must see each of their calls."""
    guards = []
    for index, x in enumerate(values):
        if isinstance(x, Tensor):
            if x.is_meta:
                return ()
            if x.layout != strided:
                raise TypeError(f"A tensor has the layout {x.layout}. Use .to_dense().")
            if x.numel() and not x.untyped_storage().data_ptr():
                raise ValueError(
                    f"A tensor of shape {list(x.shape)} has no memory, as when it is sharded or "
                    "offloaded. Gather or load it before the call."
                )
            guards.append((index, tensor_guard(x), (x.data_ptr() or 1) & 15))
    return tuple(guards)


def remember(key: Hashable, value: T) -> T:
    if len(_entries) >= MAX_KEYS:
        _entries.clear()
    _entries[key] = value
    return value


def clear_caches() -> None:
    """Makes every op choose its kernels again."""
    _entries.clear()
