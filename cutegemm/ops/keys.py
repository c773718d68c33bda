"""Keys under which a warm call finds what its first call worked out."""

from typing import Any

from torch import Tensor

from cutegemm.formats.quantized import Quantized

MAX_CALLS = 16384  # bounds the memory of a server that sees ever new shapes


def key_of(x: Any) -> Any:
    """Everything about an argument that can change how a call is checked or run."""
    if isinstance(x, Tensor):
        place: Any = x.get_device()  # an int is quicker to look up, but is -1 for both CPU and meta
        place = place if place >= 0 else x.device
        return x.shape, x.stride(), x.dtype, place, x.data_ptr() & 15, x.requires_grad
    if isinstance(x, Quantized):
        format, data, scale, global_scale, swizzled = x.parts
        # `module.to` can move a tensor's memory under a Quantized that holds it.
        state = (
            data.data_ptr(),
            isinstance(scale, Tensor) and (scale.data_ptr(), scale.requires_grad),
        )
        if x.memo.get("state") != state:
            tensors = key_of(data), key_of(scale), key_of(global_scale)
            x.memo.update(state=state, key=(format.name, format.group, swizzled, *tensors))
        return x.memo["key"], x.transposed
    return type(x)


def remember(calls: dict[Any, Any], key: Any, call: Any) -> Any:
    if len(calls) >= MAX_CALLS:
        calls.clear()
    calls[key] = call
    return call
