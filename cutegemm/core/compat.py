"""The names that released versions left in users' files, and what they mean today.

- Pickles name `formats.names.Format`, which is provided here. They also name `Scaled`, `Inputs`,
  `Quantized.wrap`, the layers in `nn` and its `_new_module` functions, so those must stay put.
- Exported programs hold the serialised pytree name of `Quantized`, and calls of
  `torch.ops.cutegemm` with a label for each operand.
- Tuned tables and records of calls hold kernel names and each config's `str`, so those are fixed.

`tests/released` opens files that each release wrote.
"""

import operator
import sys
from collections.abc import Iterable, Iterator
from itertools import product
from types import ModuleType
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.core.torch_private import pytree
from cutegemm.formats.descriptors import FORMATS, Format, find_format, fnuz_safe, with_group
from cutegemm.formats.numeric import dtype_name
from cutegemm.formats.quantized import Inputs, Quantized
from cutegemm.formats.scaled import Scaled


class _PickledFormat:
    """Release 71e3fea pickled a format's fields. Loading them gives today's descriptor."""

    def __setstate__(self, fields: dict[str, object]) -> None:
        format = find_format(str(fields["name"]), cast(int, fields["group"]) or None)
        vars(self).update(vars(format))
        self.__class__ = type(format)  # type: ignore[assignment]


_names = sys.modules["cutegemm.formats.names"] = ModuleType("cutegemm.formats.names")
vars(_names)["Format"] = _PickledFormat


class ReleasedConfigNames:
    """The names that the fields of `Plan.config` had in release 71e3fea."""

    rows = property(operator.attrgetter("tile_m"))
    columns = property(operator.attrgetter("tile_n"))
    depth = property(operator.attrgetter("tile_k"))
    swap = property(operator.attrgetter("swap_ab"))
    resident = property(operator.attrgetter("ctas_per_sm"))


class OperandType(NamedTuple):
    """All of an operand but its tensors. An op's `label` argument is the name of one of these."""

    dtype: torch.dtype | None = None  # None if the tensors have their true dtypes
    scale_dtype: torch.dtype | None = None
    format: Format | None = None  # None for raw tensors, whose shapes decide their format
    swizzled: bool = False
    transposed: bool = False

    @property
    def label(self) -> str:
        assert self.dtype is not None
        scale = "none" if self.scale_dtype is None else dtype_name(self.scale_dtype)
        if self.format is None:
            return f"{dtype_name(self.dtype)} {scale} raw"
        group = (
            "usual" if self.format.group == FORMATS[self.format.name].group else self.format.group
        )
        layout = "swizzled" if self.swizzled else "linear"
        order = "T" if self.transposed else "plain"
        words = f"{self.format.name},{group},{layout},{order}{',fnuz' * self.format.fnuz_safe}"
        return f"{dtype_name(self.dtype)} {scale} {words}"


def _operand_types() -> Iterator[OperandType]:
    data_dtypes = {x for format in FORMATS.values() for x in format.dtypes}
    scale_dtypes = {x for format in FORMATS.values() for x in format.scale_dtypes}
    # Raw tensors are checked inside the op, so they may be in any pair of these dtypes.
    yield from (OperandType(*dtypes) for dtypes in product(data_dtypes, {*scale_dtypes, None}))
    for usual in FORMATS.values():
        formats = [find_format(usual.name, size) for size in usual.group_sizes] or [usual]
        formats += map(fnuz_safe, formats * (usual.family == "scaled fp8"))
        for dtypes in product(usual.dtypes, usual.scale_dtypes or [None]):
            for format, swizzled in product(formats, (False, usual.microscaled)):
                yield OperandType(*dtypes, format, swizzled, transposed=False)
                yield OperandType(*dtypes, format, swizzled, transposed=True)


OPERAND_TYPES = {each.label: each for each in _operand_types()}

# The format's name and group size, whether it is swizzled and transposed, and its activations.
_Context = list[str | int | None]
_LEAVES = "data", "scale", "global_scale", "input_amax"


def _leaves(x: Quantized) -> tuple[str, ...]:
    """Exported programs hold the number of leaves, so only the later formats have more."""
    return (*_LEAVES, "zero_point", "order") if x.parts.format.has_zero_point else _LEAVES


def _flatten(x: Quantized) -> tuple[list[Tensor | None], _Context]:
    format, declared = x.parts.format, None if x.inputs is None else x.inputs.format
    context: _Context = [format.name, format.group, x.parts.swizzled, x.transposed, declared]
    return [getattr(x, name) for name in _leaves(x)], context


def _flatten_with_keys(x: Quantized) -> tuple[list[tuple[pytree.KeyEntry, object]], _Context]:
    return [(pytree.GetAttrKey(name), getattr(x, name)) for name in _leaves(x)], _flatten(x)[1]


def _unflatten(leaves: Iterable[Tensor], context: tuple[str, int, bool, bool, str]) -> Quantized:
    name, group, swizzled, transposed, declared = context
    data, scale, global_scale, amax, *rest = (
        x.mT if transposed and isinstance(x, Tensor) and x.dim() > 1 else x for x in leaves
    )
    parts = Scaled(with_group(name, group), data, scale, global_scale, swizzled, *rest)
    return Quantized.wrap(parts, transposed, Inputs(declared, amax) if declared else None)


# This lets a Quantized be an input or an output of `torch.export`.
pytree.register_pytree_node(
    Quantized, _flatten, _unflatten, serialized_type_name="cutegemm.Quantized",
    flatten_with_keys_fn=_flatten_with_keys,
)  # fmt: skip
