"""What `attention` and `decode_attention` share: their softmax's options, and their results."""

from collections.abc import Callable, Sequence
from math import inf
from typing import TypeAlias

import torch
from torch import Tensor

from cutegemm.core.attention import SoftmaxOptions
from cutegemm.core.checks import check_tensor, one_device
from cutegemm.core.torch_private import allocator
from cutegemm.formats.numeric import FLOATS

MAX_WINDOW = 2**30  # a longer one changes nothing, and would overflow the kernels' indices

Attended: TypeAlias = Tensor | tuple[Tensor, Tensor]  # the output, with any log-sum-exp


def check_softmax(
    q: Tensor,
    keys: Sequence[int],
    sinks: Tensor | None,
    key_mask: Tensor | None,
    window: int | None,
    softcap: float | None,
) -> None:
    """`keys` is the shape that `key_mask` must have."""
    if window is not None and (not isinstance(window, int) or window < 1):
        raise ValueError(f"window is {window!r}. Pass an integer of at least 1, or None.")
    if softcap is not None and not (isinstance(softcap, int | float) and 0 < softcap < inf):
        raise ValueError(f"softcap is {softcap!r}. Pass a number above 0, or None.")
    if sinks is not None:
        check_tensor("sinks", sinks, "H", FLOATS)
        if sinks.shape[0] != q.shape[-2]:
            raise ValueError(
                f"sinks has {len(sinks)} entries. Give each of {q.shape[-2]} heads one."
            )
    if key_mask is not None:
        check_tensor("key_mask", key_mask, "B, S" if len(keys) == 2 else "T", (torch.bool,))
        if list(key_mask.shape) != list(keys):
            raise ValueError(f"key_mask has shape {list(key_mask.shape)}, but needs {list(keys)}.")
    one_device(q=q, sinks=sinks, key_mask=key_mask)


def prepare_results(
    q: Tensor,
    allocate: Callable[[], Tensor],
    window: int | None,
    softcap: float | None,
    return_lse: bool,
) -> Callable[[Tensor | None, Tensor | None, bool], tuple[Tensor, SoftmaxOptions]]:
    """What allocates a call's results, given its sinks and its key mask.

    Its last argument asks to fill them as for queries that see no key.
    """
    allocate_lse = allocator(q.shape[:-1], torch.float32, q.device) if return_lse else lambda: None
    numbers = window and min(int(window), MAX_WINDOW), softcap and float(softcap)

    def results(
        sinks: Tensor | None, key_mask: Tensor | None, fill: bool
    ) -> tuple[Tensor, SoftmaxOptions]:
        out, lse = allocate(), allocate_lse()
        if fill:
            out.zero_()
            if lse is not None:
                lse[:] = -inf if sinks is None else sinks
        sinks, key_mask = (x if x is None else x.contiguous() for x in (sinks, key_mask))
        return out, SoftmaxOptions(*numbers, sinks, key_mask, lse)

    return results


def attended(out: Tensor, options: SoftmaxOptions) -> Attended:
    return out if options.lse is None else (out, options.lse)


def fake_results(q: Tensor, v: Tensor, return_lse: bool) -> Attended:
    out = q.new_empty((*q.shape[:-1], v.shape[-1]))
    return (out, out.new_empty(q.shape[:-1], dtype=torch.float32)) if return_lse else out
