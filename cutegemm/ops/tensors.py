"""Checks of arguments, which the calls share."""

from typing import Any

import torch
from torch import Tensor

from cutegemm.formats.numeric import FLOATS, dtype_name


def check_is_float(name: str, x: Any) -> None:
    if not isinstance(x, Tensor) or x.dtype not in FLOATS:
        given = dtype_name(x.dtype) if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a float32, bfloat16 or float16 tensor, not {given}.")


def check_float(name: str, x: Any, shape: dict[str, int | None]) -> None:
    """`shape` gives each dimension's name, and its size unless any will do."""
    check_is_float(name, x)
    sizes = zip(x.shape, shape.values(), strict=False)
    if x.dim() != len(shape) or any(
        wanted is not None and wanted != size for size, wanted in sizes
    ):
        fits = ", ".join(key if size is None else f"{key}={size}" for key, size in shape.items())
        raise ValueError(f"{name} has shape {list(x.shape)}, but must be [{fits}].")


def check_tensor(name: str, x: Any, dims: str, dtypes: tuple[torch.dtype, ...]) -> None:
    """`dims` names the dimensions, as in "B, S, H, D"."""
    if not isinstance(x, Tensor) or x.dtype not in dtypes:
        given = dtype_name(x.dtype) if isinstance(x, Tensor) else type(x).__name__
        fits = " or ".join(dtype_name(dtype) for dtype in dtypes)
        raise TypeError(f"{name} must be a tensor of {fits}, not {given}. Convert it with .to().")
    if x.dim() != len(dims.split(",")):
        raise ValueError(f"{name} has shape {list(x.shape)}, but must be [{dims}].")


def check_out(out: Any, shape: tuple[int, ...], dtype: Any) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, not {type(out).__name__}.")
    if out.shape != shape:
        raise ValueError(f"out has shape {list(out.shape)}, but the result is {list(shape)}.")
    if dtype not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype} but out_dtype is {dtype}. Leave out out_dtype.")


def copy_out(result: Tensor, out: Tensor | None, dtype: Any) -> Tensor:
    """An op's result, in `out` if there is one. `copy_` alone would broadcast and convert."""
    if out is None:
        return result
    check_out(out, result.shape, dtype)
    one_device(a=result, out=out)
    return out.copy_(result)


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
