"""For calls that have no backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def needs_gradient(*inputs: Any) -> bool:
    wanted = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
    return wanted and torch.is_grad_enabled()


def without_backward(name: str, run: Callable[[], Tensor], *inputs: Any) -> Tensor:
    """Lets a model run outside `no_grad`, and never drops a gradient in silence."""
    return _Refusal.apply(name, run, *inputs) if needs_gradient(*inputs) else run()


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, run: Callable[[], Tensor], *inputs: Any) -> Tensor:
        ctx.call_name = name
        return run().detach()  # a view made in here could not be changed in place

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError(
            f"cutegemm.{ctx.call_name} has no backward. Detach its inputs, or use torch's own ops."
        )
