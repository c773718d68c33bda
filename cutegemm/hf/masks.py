"""The masks of `attn_implementation="cutegemm"`.

transformers describes a mask by a function of the indices. The two that our kernels can express
become a deferred `CausalMask`. Any other becomes the additive tensor that eager attention takes.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers import masking_utils
from transformers.masking_utils import causal_mask_function

from cutegemm.core.checks import can_wait_for
from cutegemm.core.torch_private import constant_when_traced
from cutegemm.hf.cache import ATTENTION_LAYERS
from cutegemm.hf.deferred import deferred, described

MaskFunction = Callable[..., Tensor]

USUAL_LAYERS = *ATTENTION_LAYERS, "linear_attention"
INTERSECTION_CODE = masking_utils.and_masks().__code__
WINDOW_CODE = masking_utils.sliding_window_overlay(1).__code__


class CausalMask(NamedTuple):
    """The queries are the last of each sequence's first `lengths` keys."""

    lengths: Tensor  # [B], all equal
    length: int | None  # the same, where the host knows it and there are several queries
    key_mask: Tensor | None  # [B, keys], which is false for padding
    window: int | None
    queries: int
    keys: int
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.lengths.shape[0], 1, self.queries, self.keys

    @property
    def ndim(self) -> int:
        return 4

    @property
    def device(self) -> torch.device:
        return self.lengths.device

    # Compiled code is given this description itself, and a model may use it as a tensor.

    def __getitem__(self, index: tuple) -> Tensor:  # type: ignore[override]
        return self.dense()[index] if isinstance(index, tuple) else tuple.__getitem__(self, index)

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        return function(*[_as_tensors(x) for x in args], **(kwargs or {}))

    def is_triangle(self) -> bool:
        """Whether it is what `is_causal` means in torch."""
        is_whole = self.key_mask is None and (self.window is None or self.window >= self.keys)
        return is_whole and self.length is not None and self.length == self.queries == self.keys

    def dense(self) -> Tensor:
        """The additive mask that eager attention would get."""
        rows, columns = (torch.arange(n, device=self.device) for n in (self.queries, self.keys))
        distances = self.lengths.view(-1, 1, 1, 1) - self.queries + rows[:, None] - columns
        seen = (distances >= 0) & (distances < (self.window or self.keys))
        seen = seen if self.key_mask is None else seen & self.key_mask[:, None, None]
        return torch.zeros_like(seen, dtype=self.dtype).masked_fill(
            ~seen, torch.finfo(self.dtype).min
        )


def _as_tensors(x: object) -> object:
    if isinstance(x, CausalMask):
        return x.dense()
    return type(x)([_as_tensors(y) for y in x]) if type(x) in (list, tuple) else x  # type: ignore[attr-defined, call-arg]


def make_mask(
    *,
    batch_size: int,
    mask_function: MaskFunction = causal_mask_function,
    attention_mask: Tensor | CausalMask | None = None,
    **others: object,
) -> Tensor | CausalMask | None:
    """It takes the arguments of transformers' `sdpa_mask`."""
    if isinstance(described(attention_mask), CausalMask):
        return attention_mask
    # Dynamo cannot pass on a function that holds tensors, as those with overlays do.
    may_slide = others.get("local_size") and not others.get("use_vmap")
    is_bare = others.get("allow_is_causal_skip", True) or others.get("q_length") == 1
    window = _window_of(mask_function) if may_slide and is_bare else None
    is_causal = "q_length" in others and (window or mask_function is causal_mask_function)
    if is_causal and not (is_compiling() and _may_extend_masks(others.get("config"))):
        return deferred(_causal_mask(batch_size, attention_mask, window, **others))  # type: ignore[arg-type, return-value]
    return masking_utils.eager_mask(
        batch_size=batch_size, mask_function=mask_function, attention_mask=attention_mask, **others
    )


def _may_extend_masks(config: object) -> bool:
    """A kind of attention that adds keys may extend a mask only if that is a real tensor."""
    kinds = getattr(config, "layer_types", None) or ()
    return any(x.endswith("_attention") and x not in USUAL_LAYERS for x in kinds)


def _causal_mask(
    batch: int,
    padding: Tensor | None,
    window: int | None,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    **_: object,
) -> CausalMask:
    end = q_offset + q_length
    if type(end) is int:  # which saves a launch
        lengths = torch.full([batch], end - kv_offset, dtype=torch.int32, device=device)
    else:
        lengths = torch.zeros(batch, dtype=torch.int32, device=device) + (end - kv_offset)
    # The device is read once for all layers, as in transformers' own back ends. A step on a static
    # cache never reads it, so that it can be captured.
    is_eager = can_wait_for(lengths) and not (q_length == 1 and isinstance(end, Tensor))
    if is_eager and padding is not None and padding.shape[1] >= end and padding.all():
        padding = None
    if padding is not None:
        padding = masking_utils.prepare_padding_mask(padding, kv_length, kv_offset)
        padding = padding[:, kv_offset : kv_offset + kv_length].expand(batch, -1).contiguous()
    length = None
    if q_length > 1 and (is_eager or not isinstance(end, Tensor)):
        length = (int(end) if is_eager else end) - kv_offset
    return CausalMask(lengths.int(), length, padding, window, q_length, kv_length, dtype)  # type: ignore[arg-type]


@constant_when_traced
def _window_of(function: MaskFunction) -> int | None:
    """The width, if this is a causal sliding window with nothing laid over it."""
    if function.__code__ is not INTERSECTION_CODE:
        return None
    parts = function.__closure__[0].cell_contents  # type: ignore[index]
    if len(parts) == 2 and parts[1] is causal_mask_function and parts[0].__code__ is WINDOW_CODE:
        return parts[0].__closure__[0].cell_contents
    return None
