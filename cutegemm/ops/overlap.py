"""Whether an output shares memory with an input."""

from typing import Any

from torch import Tensor

NAMES = ("a", "b", "scale_a", "scale_b", "a's global scale", "b's global scale", "bias")


def refuse_overlap(out: Tensor, inputs: tuple[Any, ...], spans: tuple[int, ...]) -> None:
    """`spans` holds the `span` of `out`, then of each input."""
    start = out.data_ptr()
    for name, x, size in zip(NAMES, inputs, spans[1:], strict=True):
        if size and -size < x.data_ptr() - start < spans[0] and not _side_by_side(out, x):
            raise ValueError(f"out overlaps {name}. Pass another buffer, or leave out= out.")


def span(x: Any) -> int:
    """Bytes from a tensor's first element to the end of its last."""
    if not isinstance(x, Tensor) or x.numel() == 0:
        return 0
    return x.itemsize * (1 + sum(s * (n - 1) for s, n in zip(x.stride(), x.shape, strict=True)))


def _side_by_side(x: Tensor, y: Tensor) -> bool:
    """Whether the two are different columns of one wider buffer."""
    pitch = max(x.stride()) * x.itemsize if x.dim() < 3 else x.stride(-2) * x.itemsize
    if pitch == 0:
        return False
    gap = (y.data_ptr() - x.data_ptr()) % pitch
    return _width(x, pitch) <= gap <= pitch - _width(y, pitch)


def _width(x: Tensor, pitch: int) -> int:
    """The span, counted modulo `pitch`."""
    steps = zip(x.stride(), x.shape, strict=True)
    return x.itemsize + sum(stride * x.itemsize % pitch * (size - 1) for stride, size in steps)
