"""Launches the quantiser for a format."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from cutegemm.core.gpu import Gpu
from cutegemm.formats.descriptors import Format
from cutegemm.formats.layouts import swizzled_size
from cutegemm.formats.numeric import as_bytes, ceil_div, dtype_name, next_power_of_two
from cutegemm.formats.scaled import Scaled
from cutegemm.triton_fallback import chips

LONGEST_RUN = 16384  # values of a row that one program holds


def quantize(
    x: Tensor, format: Format, swizzled: bool, gpu: Gpu, amax: Tensor | None = None
) -> Scaled:
    """`x` is not empty, and the format is a narrow one."""
    from cutegemm.triton_fallback import quantize_kernel as kernels

    parts, k = allocate(x, format, swizzled), x.shape[-1]
    matrix = x.reshape(-1, k)
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    height, sizes = len(matrix), (k, matrix.stride(0))
    outputs = [as_bytes(part) if isinstance(part, Tensor) else None for part in parts[1:3]]
    options: dict[str, Any] = {"CONVERTS_FP8": chips.capability(gpu) >= 89}
    dtype = dtype_name(format.dtypes[0])

    if format.rows > 1:
        grid = (prod(format.scale_shape(x.shape)),)
        options |= {"SIDE": format.rows, "num_warps": format.rows // 16}
        kernels.quantize_blocks[grid](matrix, *outputs, x.shape[-2], *sizes, **options)
    elif format.rows and not format.group:
        run = min(next_power_of_two(k), LONGEST_RUN)
        options |= {"DTYPE": dtype, "RUN": run, "num_warps": min(max(run // 1024, 1), 8)}
        kernels.quantize_rows[(height,)](matrix, *outputs, *sizes, **options)
    else:
        kind, overall = _kind(format), None if amax is None else amax.view(torch.int32)
        if kind in ("tensor", "nvfp4") and overall is None:
            overall = x.new_zeros((), dtype=torch.int32)
            grid = (ceil_div(height, 16) * ceil_div(k, 1024),)
            kernels.find_maximum[grid](matrix, overall, height, *sizes, 16, 1024, num_warps=8)
        group = format.group or 128
        options |= {"KIND": kind, "DTYPE": dtype, "GROUP": group, "SWIZZLED": swizzled}
        options |= {"OVERLAPS": chips.overlaps(gpu), **chips.early(chips.overlaps(gpu))}
        # A small input is done soonest in many small programs.
        groups = (1024 if x.numel() <= 2**21 else 4096) // group
        grid = (ceil_div(height * ceil_div(k, group), groups),)
        kernels.quantize_groups[grid](
            matrix, *outputs, overall, parts.global_scale, height, *sizes, GROUPS=groups, **options
        )
    return parts


def _kind(format: Format) -> str:
    if format.microscaled:
        return format.family
    return "group" if format.group else "tensor" if format.scale_dtypes else "plain"


def allocate(x: Tensor, format: Format, swizzled: bool) -> Scaled:
    data = x.new_empty((*x.shape[:-1], x.shape[-1] // format.packing), dtype=format.dtypes[0])
    shape, scale = format.scale_shape(x.shape), None
    if swizzled:
        size = swizzled_size(prod(shape[:-1]), shape[-1])
        make = x.new_zeros if size > prod(shape) else x.new_empty  # the padding is zero
        scale = make(size, dtype=torch.uint8).view(format.scale_dtypes[0])
    elif format.scale_dtypes:
        scale = x.new_empty(shape, dtype=format.scale_dtypes[0])
    global_scale = x.new_empty((), dtype=torch.float32) if format.family == "nvfp4" else None
    return Scaled(format, data, scale, global_scale, swizzled)
