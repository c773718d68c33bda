"""Programmatic dependent launch, on Hopper and later."""

import triton
import triton.language as tl
from triton.language import constexpr


@triton.jit
def overlap_launches(OVERLAPS: constexpr) -> None:
    """This kernel may start beside the last. Wait for that one, and let the next start."""
    if OVERLAPS:
        code: constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0"
        tl.inline_asm_elementwise(code, "=r,~{memory}", [], tl.int32, False, 1)
