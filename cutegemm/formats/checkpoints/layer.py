"""One module's tensors in a checkpoint, and errors that name them."""

from math import prod

import torch
from torch import Tensor

from cutegemm.formats.numeric import FLOATS


class Layer:
    """Each tensor that is understood is taken out, so that any other can be refused."""

    def __init__(self, prefix: str, tensors: dict[str, Tensor]) -> None:
        self.prefix, self.tensors = prefix, tensors

    def peek(self, name: str) -> Tensor:
        if name not in self.tensors:
            beside = ", ".join(self.tensors) or "its weight"
            raise self.error(name, f"is missing beside {beside}. Is a shard or a scale lacking?")
        return self.tensors[name]

    def take(self, name: str) -> Tensor:
        self.peek(name)
        return self.tensors.pop(name)

    def number(self, name: str, experts: tuple[int, ...] = ()) -> Tensor:
        """In a stack, each expert may have its own."""
        x = self.take(name)
        is_usable = x.dtype in FLOATS and bool(((x > 0) & (x < torch.inf)).all())
        if not (is_usable and x.numel() in (1, prod(experts))):
            raise self.error(name, "must be one float above zero")
        return x.float().reshape(experts if x.numel() > 1 else ())

    def error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"{self.prefix}{name} {problem}" + "." * (problem[-1] not in ".?"))
