"""Sends a call to its kernel or its reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cutegemm.core.gpu import gpu_of


def run_on(
    x: Tensor, reference: Callable[..., Any], kernel: Callable[..., Any], *inputs: Any
) -> Any:
    """By where `x` is. A kernel also takes the GPU, and never an empty `x`."""
    if not (has_kernels(x) and x.numel()):
        return reference(*inputs)
    with torch.cuda.device_of(x):
        return kernel(*inputs, gpu_of(x.device))


def has_kernels(x: Tensor) -> bool:
    return x.is_cuda
