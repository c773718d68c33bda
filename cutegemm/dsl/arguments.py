"""The run-time arguments that describe one operand to a kernel."""

from typing import Any, NamedTuple

from cutlass import Int32, Int64


class Extent(NamedTuple):
    """What stays the same from call to call. Strides count elements."""

    rows: Int32
    pitch: Int64
    scale_row_stride: Int64
    scale_k_stride: Int64
    bias_stride: Int64


class Source(NamedTuple):
    extent: Extent
    scale: Any  # an address, or the value of a Python float
    global_scale: Int64
    bias: Int64
