"""NVIDIA's swizzled layout of one-byte scales.

With rows padded to 128 and the C columns to 4, scale (r, c) is byte
`((r // 128) * (C // 4) + c // 4) * 512 + (r % 32) * 16 + (r % 128 // 32) * 4 + c % 4`.
"""

import torch
from torch import Tensor

from cutegemm.formats.descriptors import Format
from cutegemm.formats.numeric import ceil_div

LAYOUTS = ("linear", "swizzled")


def check_layout(layout: str, format: Format) -> None:
    if layout not in LAYOUTS or (layout == "swizzled" and not format.microscaled):
        fits = '"linear" or "swizzled"' if format.microscaled else '"linear"'
        raise ValueError(f"layout={layout!r} does not fit {format.name}. Use {fits}.")


def swizzled_size(rows: int, columns: int) -> int:
    return 512 * ceil_div(rows, 128) * ceil_div(columns, 4)


def swizzle(scale: Tensor) -> Tensor:
    """Reorders a `[rows, columns]` scale into 1-D swizzled bytes, padded with zeros."""
    rows, columns = scale.shape
    padded = torch.nn.functional.pad(scale.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    blocks = padded.reshape(ceil_div(rows, 128), 4, 32, ceil_div(columns, 4), 4)
    return blocks.transpose(1, 3).flatten().view(scale.dtype)


def unswizzle(scale: Tensor, rows: int, columns: int) -> Tensor:
    down, across = ceil_div(rows, 128), ceil_div(columns, 4)
    blocks = scale.view(torch.uint8).reshape(down, across, 32, 4, 4).transpose(1, 3)
    return blocks.reshape(128 * down, 4 * across)[:rows, :columns].view(scale.dtype)


def flatten_swizzled(scale: Tensor, rows: int, columns: int, name: str) -> Tensor:
    """A 1-D view of a swizzled scale, whatever shape its maker gave it."""
    size = swizzled_size(rows, columns)
    if scale.numel() != size:
        raise ValueError(
            f"{name} has {scale.numel()} elements, but the swizzled scale of {rows} rows and "
            f"{columns} groups has {size}: rows are padded to 128 and groups to 4. "
            'If it is not swizzled, give it its 2-D shape and the layout "linear".'
        )
    if scale.dim() == 1:
        return scale
    for dense in (scale, scale.mT):
        if dense.is_contiguous():
            return dense.view(size)
    raise ValueError(
        f"{name} is swizzled, but its strides {scale.stride()} leave the order of its bytes "
        "open. Pass it as its quantiser returned it, or as a 1-D tensor."
    )
