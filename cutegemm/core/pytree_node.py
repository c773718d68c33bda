"""Lets a `Quantized` be an input or an output of `torch.export`, whose programs store this form."""

from collections.abc import Iterable

from torch import Tensor

from cutegemm.core.torch_private import pytree
from cutegemm.formats.descriptors import with_group
from cutegemm.formats.operand import Operand
from cutegemm.formats.quantized import Quantized, as_quantized

# The format's name and group size, whether it is swizzled and transposed, and its activations.
Context = list[str | int | None]
LEAVES = "data", "scale", "global_scale", "input_amax"


def _leaves(has_zero_point: bool) -> tuple[str, ...]:
    return (*LEAVES, "zero_point", "order") if has_zero_point else LEAVES


def _flatten_with_keys(x: Quantized) -> tuple[list[tuple[pytree.KeyEntry, object]], Context]:
    parts, format = x.parts, x.parts.format
    context: Context = [format.name, format.group, parts.swizzled, x.transposed, parts.input_format]
    names = _leaves(format.has_zero_point)
    return [(pytree.GetAttrKey(name), getattr(x, name)) for name in names], context


def _flatten(x: Quantized) -> tuple[list[object], Context]:
    leaves, context = _flatten_with_keys(x)
    return [leaf for _, leaf in leaves], context


def _unflatten(leaves: Iterable[Tensor], context: tuple[str, int, bool, bool, str]) -> Quantized:
    name, group, swizzled, transposed, declared = context
    format = with_group(name, group)
    stored = (x.mT if transposed and isinstance(x, Tensor) and x.dim() > 1 else x for x in leaves)
    parts: dict = dict(zip(_leaves(format.has_zero_point), stored, strict=True))
    options: dict = {"swizzled": swizzled, "input_format": declared, "transposed": transposed}
    return as_quantized(Operand(format, **parts, **options))


pytree.register_pytree_node(
    Quantized,
    _flatten,
    _unflatten,
    serialized_type_name="cutegemm.Quantized",
    flatten_with_keys_fn=_flatten_with_keys,
)
