"""The argument checks that the calls share."""

import inspect
from traceback import walk_stack
from typing import NoReturn, cast

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling

from cutegemm.core.torch_private import forward_ad_level, is_below_autograd
from cutegemm.formats.numeric import FLOATS, dtype_name

MAX_HEAD_DIM = 256


def check_is_float(name: str, x: object) -> Tensor:
    if not isinstance(x, Tensor) or x.dtype not in FLOATS:
        given = dtype_name(x.dtype) if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a float32, bfloat16 or float16 tensor, not {given}.")
    return x


def check_float(name: str, x: object, shape: dict[str, int | None]) -> None:
    """`shape` gives each dimension's name, and its size unless any will do."""
    x = check_is_float(name, x)
    sizes = zip(x.shape, shape.values(), strict=False)
    if x.dim() != len(shape) or any(
        wanted is not None and wanted != size for size, wanted in sizes
    ):
        fits = ", ".join(key if size is None else f"{key}={size}" for key, size in shape.items())
        raise ValueError(f"{name} has shape {list(x.shape)}, but must be [{fits}].")


def check_tensor(name: str, x: object, dims: str, dtypes: tuple[torch.dtype, ...]) -> None:
    """`dims` names the dimensions, as in "B, S, H, D"."""
    if not isinstance(x, Tensor) or x.dtype not in dtypes:
        given = dtype_name(x.dtype) if isinstance(x, Tensor) else type(x).__name__
        fits = " or ".join(dtype_name(dtype) for dtype in dtypes)
        raise TypeError(f"{name} must be a tensor of {fits}, not {given}. Convert it with .to().")
    if x.dim() != len(dims.split(",")):
        raise ValueError(f"{name} has shape {list(x.shape)}, but must be [{dims}].")


def check_out(out: object, shape: tuple[int, ...], dtype: torch.dtype | None) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, not {type(out).__name__}.")
    if out.shape != shape:
        raise ValueError(f"out has shape {list(out.shape)}, but the result is {list(shape)}.")
    if dtype not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype} but out_dtype is {dtype}. Leave out out_dtype.")


def copy_out(result: Tensor, out: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    """An op's result, in `out` if there is one. `copy_` alone would broadcast and convert."""
    if out is None:
        return result
    check_out(out, result.shape, dtype)
    one_device(a=result, out=out)
    return out.copy_(result)


def check_numbers(**arguments: object) -> None:
    for name, x in arguments.items():
        if not isinstance(x, int | float):
            raise TypeError(f"{name} must be a Python number, not {type(x).__name__}. Use float().")


def check_option(name: str, value: object, allowed: tuple[str | bool | None, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name}={value!r} is not one of {', '.join(map(repr, allowed))}.")


def one_device(**arguments: object) -> torch.device:
    """The device of the first argument, which all other tensors must share."""
    first, device = next((name, cast(Tensor, x).device) for name, x in arguments.items())
    for name, x in arguments.items():
        if isinstance(x, Tensor) and x.device != device:
            fix = "Load its values first" if x.is_meta else f'Use .to("{device}")'
            raise ValueError(f"{name} is on {x.device} but {first} is on {device}. {fix}.")
    return device


def check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    given = "q, k and v have shapes"
    if k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1]:
        raise ValueError(
            f"{given} {_shapes(q, k, v)}. k and v must match in all but D, and q must have k's D."
        )
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(
            f"{given} {_shapes(q, k, v)}, but the KV heads must divide the query heads. "
            "Heads come after positions: for [B, H, S, D], pass .transpose(1, 2)."
        )
    for size in (k.shape[-1], v.shape[-1]):
        if not 0 < size <= MAX_HEAD_DIM:
            raise ValueError(f"The head size is {size}, but must be from 1 to {MAX_HEAD_DIM}.")


def softmax_scale(scale: object, size: int) -> float:
    scale = size**-0.5 if scale is None else scale
    check_numbers(scale=scale)
    return float(cast(float, scale))


def _shapes(*tensors: Tensor) -> str:
    return ", ".join(str(list(x.shape)) for x in tensors)


def needs_gradient(*inputs: object) -> bool:
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        return True
    return has_tangent(*inputs)


def has_tangent(*inputs: object) -> bool:
    """Whether any of them carries a forward-mode gradient."""
    if is_compiling() or forward_ad_level() < 0 or is_below_autograd():
        return False
    return any(isinstance(x, Tensor) and unpack_dual(x).tangent is not None for x in inputs)


def refuse_out(out: object, *inputs: object) -> None:
    if out is not None and needs_gradient(out, *inputs):
        raise ValueError("out= cannot be used with gradients. Use torch.no_grad(), or drop it.")


def refuse_backward(name: str, which: str) -> NoReturn:
    """This raises in the backward pass, so that a model can still run outside `no_grad`."""
    raise NotImplementedError(f"cutegemm.{name} has no backward for {which}. Detach them.")


def refuse_gradients(name: str, *inputs: object) -> None:
    if needs_gradient(*inputs):
        raise ValueError(
            f"cutegemm.{name} has no backward, but an input needs a gradient. Use torch.no_grad(), "
            "or torch's scaled_dot_product_attention for training."
        )


def can_wait_for(x: Tensor) -> bool:
    """Whether the host may read its values, which neither a traced nor a captured call can."""
    is_traced = torch.compiler.is_compiling()
    return not (is_traced or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


def has_dtensor(*values: object) -> bool:
    """It goes by the name, because importing the class takes a second."""
    return any(type(x).__name__ == "DTensor" for x in values)


def is_inside(function: str) -> bool:
    """Whether `torch.distributed` is running its function of this name, which has no hook."""
    return any(
        frame.f_code.co_name == function
        and frame.f_globals.get("__name__", "").startswith("torch.distributed")
        for frame, _ in walk_stack(inspect.currentframe())
    )
