"""A tensor whose values are computed only if the model's own code reads them.

Our attention takes a mask as a few numbers, and an FP8 cache as it is stored. Most models only pass
those on, but some pad the mask or join the keys with others. Dynamo cannot make such a tensor, so
compiled code passes the description itself.
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core import torch_private
from cutegemm.core.torch_private import OpOverload, pytree


class Description(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def device(self) -> torch.device: ...

    def dense(self) -> Tensor: ...


class Deferred(Tensor):
    description: Description
    computed: Tensor | None  # once there is one, it stands for the tensor, as it may be written to

    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]

    @classmethod
    @torch_private.untraced
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        x, device = args[0], kwargs.get("device")
        if op is torch.ops.aten._to_copy.default and x.computed is None:
            if kwargs.get("dtype") in (None, x.dtype):  # as between the GPUs of one model
                return deferred(pytree.tree_map_only(Tensor, lambda y: y.to(device), x.description))
        args, kwargs = pytree.tree_map_only(Deferred, dense, (args, kwargs))
        return op(*args, **kwargs)


def deferred(description: Description) -> Tensor | Description:
    if is_compiling():
        return description
    shape, dtype, device = description.shape, description.dtype, description.device
    self = torch_private.make_wrapper(Deferred, shape, dtype=dtype, device=device)
    self.description, self.computed = description, None
    torch_private.trace_as_object(Deferred)
    return self


def described(x: object) -> object:
    """The description of a tensor that nothing has read, or else a plain tensor."""
    if isinstance(x, Deferred):
        return x.description if x.computed is None else x.computed
    return x


def dense(x: Deferred) -> Tensor:
    if x.computed is None:
        x.computed = x.description.dense().contiguous()
    return x.computed
