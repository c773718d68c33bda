"""Whether a call needs a gradient, and what happens where it cannot have one."""

from typing import Any, NoReturn

import torch
from torch import Tensor


def needs_gradient(*inputs: Any) -> bool:
    wanted = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
    return wanted and torch.is_grad_enabled()


def refuse_out(out: Any, *inputs: Any) -> None:
    if out is not None and needs_gradient(out, *inputs):
        raise ValueError("out= cannot be used with gradients. Use torch.no_grad(), or drop it.")


def refuse_backward(name: str, which: str) -> NoReturn:
    """Raised in the backward pass: a model can run outside `no_grad`, and loses no gradient."""
    raise NotImplementedError(f"cutegemm.{name} has no backward for {which}. Detach them.")
