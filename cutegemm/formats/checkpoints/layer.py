"""One module's tensors in a checkpoint, and errors that name them."""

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

    def number(self, name: str) -> Tensor:
        x = self.take(name)
        if x.numel() != 1 or x.dtype not in FLOATS or not 0 < float(x) < torch.inf:
            raise self.error(name, "must be one float above zero")
        return x.float().view(())

    def error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"{self.prefix}{name} {problem}" + "." * (problem[-1] not in ".?"))
