"""An op's inputs as `torch.library` takes them: lists of tensors and numbers, and one text.

The text reads as the call that builds the inputs, with a word in the place of each listed item:

    Product(a=Operand(format=Format('raw', 0, False), data=tensor, ...), after=(Bias(bias=tensor),))

Exported programs store it. It names every field, so a record may gain fields that have defaults.
"""

import ast
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from cutegemm.core.records import BY_NAME, LAYOUTS
from cutegemm.dispatch.choice import Plan, as_forced
from cutegemm.formats.descriptors import VARIANTS, Format
from cutegemm.formats.operand import Operand

WORDS = "tensor", "written", "size", "number"
# It takes the next item of a list, by that list's word.
Builder: TypeAlias = Callable[[dict[str, Iterator[object]]], object]


class Flat(NamedTuple):
    tensors: list[Tensor]
    written: list[Tensor]  # those that the op changes
    sizes: list[int]
    numbers: list[float]
    text: str


def flatten(inputs: tuple, writes: tuple[str, ...]) -> Flat:
    """`writes` names the fields that the op changes. It can be traced."""
    lists = Flat([], [], [], [], "")
    text = _text_of(inputs, lists, writes)
    return Flat(lists.tensors, lists.written, lists.sizes, lists.numbers, text)


def unflatten(
    tensors: list[Tensor],
    sizes: list[int] | None,
    numbers: list[float] | None,
    text: str,
    written: list[Tensor] | None = None,
) -> object:
    lists = tensors, written or (), sizes or (), numbers or ()
    return _builder(text)(dict(zip(WORDS, map(iter, lists), strict=True)))  # type: ignore[arg-type]


def _text_of(x: object, lists: Flat, writes: tuple[str, ...] = ()) -> str:
    if isinstance(x, Tensor):
        lists.tensors.append(x)
        return "tensor"
    if isinstance(x, str):
        return f"{x!r}"
    if x is None or isinstance(x, bool | torch.dtype):
        return f"{x}"
    if isinstance(x, int | torch.SymInt):
        lists.sizes.append(x)  # type: ignore[arg-type]
        return "size"
    if isinstance(x, float):
        lists.numbers.append(x)
        return "number"
    if isinstance(x, Format):
        return x.text
    if isinstance(x, Plan):
        return _text_of(as_forced(x), lists)
    if not isinstance(x, tuple | list):
        raise TypeError(f"An argument is {type(x).__name__}, but must be a tensor or an option.")
    if type(x) not in LAYOUTS:
        return "(" + "".join([_text_of(item, lists) + "," for item in x]) + ")"
    layout, fields = LAYOUTS[type(x)], []
    items = x.as_bits() if isinstance(x, Operand) else x
    for index, (name, item) in enumerate(zip(layout.names, items, strict=True)):
        if item is None:
            continue
        if name in writes and isinstance(item, Tensor):
            lists.written.append(item)
            fields.append(f"{name}=written")
            continue
        if index in layout.values and isinstance(item, int | float) and lists.tensors:
            item = lists.tensors[0].new_full((), item, dtype=torch.float32)  # no new graph for each
        fields.append(f"{name}={_text_of(item, lists)}")
    return f"{type(x).__name__}({', '.join(fields)})"


@lru_cache(1024)
def _builder(text: str) -> Builder:
    return _builder_of(ast.parse(text, mode="eval").body)


def _builder_of(node: ast.expr) -> Builder:
    """A part that holds no listed item is built once."""
    build = _parse(node)
    words = {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}
    if words.intersection(WORDS):
        return build
    value = build({})
    return lambda lists: value


def _parse(node: ast.expr) -> Builder:
    match node:
        case ast.Name(word):
            return lambda lists: next(lists[word])
        case ast.Attribute(ast.Name("torch"), dtype):
            return lambda lists: getattr(torch, dtype)
        case ast.Tuple(items):
            builders = list(map(_builder_of, items))
            return lambda lists: tuple([build(lists) for build in builders])
        case ast.Call(ast.Name("Format"), key):
            return lambda lists: VARIANTS[tuple(map(ast.literal_eval, key))]
        case ast.Call(ast.Name(name), _, keywords):
            return _record_builder(name, {str(x.arg): _builder_of(x.value) for x in keywords})
    return lambda lists: ast.literal_eval(node)


def _record_builder(name: str, fields: dict[str, Builder]) -> Builder:
    """A field that the text leaves out has its default, or else None."""
    if name not in BY_NAME or not fields.keys() <= set(LAYOUTS[BY_NAME[name]].names):
        raise ValueError(f"This program's {name} comes from a newer cutegemm, so upgrade.")
    kind = BY_NAME[name]
    names = LAYOUTS[kind].names
    defaults = [kind._field_defaults.get(each) for each in names]  # type: ignore[attr-defined]
    builders = [(names.index(each), build) for each, build in fields.items()]

    def build_record(lists: dict[str, Iterator[object]]) -> object:
        items = defaults.copy()
        for index, build in builders:
            items[index] = build(lists)
        return tuple.__new__(kind, items)

    return build_record
