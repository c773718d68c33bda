"""What the calls share for `torch.library`, which they use when traced or differentiated."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core import compat  # noqa: F401
from cutegemm.core.torch_private import untraced
from cutegemm.formats.descriptors import find_format
from cutegemm.formats.numeric import FLOATS, dtype_name
from cutegemm.formats.quantized import Quantized
from cutegemm.formats.scaled import Scaled


def traced_as(name: str, fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Any:
    """Register a function as an op, but go through that only under tracing: it costs 60 µs."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        op = torch.library.custom_op(f"cutegemm::{name}", untraced(function), mutates_args=mutates)
        op.register_fake(fake)

        def call(*arguments: Any) -> Any:
            return op(*arguments) if is_compiling() else function(*arguments)

        return call

    return register


def tensors_of(x: Any) -> tuple[Any, Any, Any]:
    """An operand's data, scale and global scale."""
    return x.parts[1:4] if isinstance(x, Quantized) else (x, None, None)


def take_apart(x: Any, scale: Any = None) -> tuple[Any, Any, Any, str]:
    """An operand as an op takes it: three tensors, and a label for the rest.

    Narrow floats travel as bytes: torch's tracing and checking tools lack kernels for them.
    """
    data, global_scale, kind = x, None, "raw"
    if isinstance(x, Quantized):
        if scale is not None:
            raise ValueError("An operand is a Quantized, which has its scale. Leave out the other.")
        format, data, scale, global_scale, _ = x.parts
        groups, order = "64" if format.group == 64 else "usual", "T" if x.transposed else "plain"
        kind = f"{format.name},{groups},{x.layout},{order}"
    elif isinstance(scale, int | float):
        scale = x.new_full((), scale, dtype=torch.float32)
    dtypes = ["none" if part is None else dtype_name(part.dtype) for part in (data, scale)]
    return traceable(data), traceable(scale), global_scale, " ".join([*dtypes, kind])


def put_together(data: Tensor, scale: Any, global_scale: Any, label: str) -> tuple[Any, Any]:
    """The operand, and its scale if that is a raw one."""
    *dtypes, kind = label.split()
    data, scale = (_as_dtype(*pair) for pair in zip((data, scale), dtypes, strict=True))
    if kind == "raw":
        return data, scale
    name, groups, layout, order = kind.split(",")
    format = find_format(name, 64 if groups == "64" else None)
    parts = Scaled(format, data, scale, global_scale, layout == "swizzled")
    return Quantized.wrap(parts, order == "T"), None


def is_plain(label: str) -> bool:
    """Whether an operand is a float tensor, which can have a gradient."""
    return label.endswith(" none raw") and getattr(torch, label.split()[0]) in FLOATS


def traceable(x: Any) -> Any:
    """A narrow float as bytes, unless that would drop a gradient in silence."""
    is_narrow = x is not None and x.is_floating_point() and x.dtype.itemsize == 1
    return x.view(torch.uint8) if is_narrow and not x.requires_grad else x


def _as_dtype(x: Any, name: str) -> Any:
    return x if x is None or x.dtype != torch.uint8 else x.view(getattr(torch, name))


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """Under autocast, float tensors in its dtype, as torch's own products take them."""
    kind = tensors[0].device.type if isinstance(tensors[0], Tensor | Quantized) else "meta"
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return tuple(x.to(dtype) if isinstance(x, Tensor) and x.dtype in FLOATS else x for x in tensors)
