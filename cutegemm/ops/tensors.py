"""Checks that the calls beside `mm` share."""

from typing import Any

from torch import Tensor

from cutegemm.formats.names import FLOATS, dtype_name


def check_float(name: str, x: Any, shape: dict[str, int | None]) -> None:
    """`shape` gives each dimension's name, and its size unless any will do."""
    if not isinstance(x, Tensor) or x.dtype not in FLOATS:
        came = dtype_name(x.dtype) if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a float32, bfloat16 or float16 tensor, not {came}.")
    sizes = zip(x.shape, shape.values(), strict=False)
    if x.dim() != len(shape) or any(
        wanted is not None and wanted != size for size, wanted in sizes
    ):
        fits = ", ".join(key if size is None else f"{key}={size}" for key, size in shape.items())
        raise ValueError(f"{name} has shape {list(x.shape)}, but must be [{fits}].")


def check_option(name: str, value: Any, allowed: tuple[str | None, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name}={value!r} is not one of {', '.join(map(repr, allowed))}.")


def one_device(**arguments: Any) -> Any:
    """The device of the first argument, which all other tensors must share."""
    first, device = next((name, x.device) for name, x in arguments.items())
    for name, x in arguments.items():
        if isinstance(x, Tensor) and x.device != device:
            raise ValueError(
                f'{name} is on {x.device} but {first} is on {device}. Use .to("{device}").'
            )
    return device
