"""Every private torch name that the package uses, so that an upgrade has one file to check."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch._C import _is_any_autocast_enabled as is_any_autocast_enabled
from torch._C._dynamo import eval_frame
from torch.utils import _pytree as pytree

__all__ = [
    "grouped_mm",
    "int_mm",
    "is_any_autocast_enabled",
    "pytree",
    "scaled_grouped_mm",
    "scaled_mm",
    "untraced",
]

Function = TypeVar("Function", bound=Callable[..., object])

# The benchmarks' peers.
int_mm, scaled_mm = torch._int_mm, torch._scaled_mm
grouped_mm, scaled_grouped_mm = torch._grouped_mm, torch._scaled_grouped_mm


def untraced(function: Function) -> Function:
    """Keeps Dynamo out of an eager path. It compiles the callees of a frame that it gives up on.

    `torch.compiler.disable` would import Dynamo, and would slow every call.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
