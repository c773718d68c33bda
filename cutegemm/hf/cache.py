"""A KV cache in FP8 for transformers."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers import Cache, PreTrainedConfig, StaticLayer

from cutegemm.core.checks import can_wait_for
from cutegemm.core.torch_private import assert_on_device, mark_static_address
from cutegemm.formats.numeric import E4M3
from cutegemm.hf.deferred import deferred
from cutegemm.hf.outliers import find_outliers
from cutegemm.ops.attention.decode import append_kv

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
FULL = "The Fp8Cache is full. Raise max_cache_len."
TENSORS = "keys", "values", "k_scale", "v_scale", "offset"


class Fp8States(NamedTuple):
    """The keys or the values that a layer's cache hands to attention."""

    data: Tensor  # [B, S, H, D], as bytes
    scale: Tensor  # [B, S, H, 1]
    offset: Tensor | None  # [B, H, 1, D], which was taken from every key
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """`[B, H, S, D]`, as other caches give them."""
        batch, length, heads, size = self.data.shape
        return batch, heads, length, size

    @property
    def device(self) -> torch.device:
        return self.data.device

    def dense(self) -> Tensor:
        values = (self.data.view(E4M3).float() * self.scale).transpose(1, 2)
        return (values if self.offset is None else values + self.offset).to(self.dtype)

    def to(self, *arguments: object) -> "Fp8States | Tensor":
        """In compiled code, layers that share a cache move it to their own device."""
        return self if arguments == (self.device,) else self.dense().to(*arguments)  # type: ignore[call-overload]


class Fp8Layer(StaticLayer):
    """Its tensors are `[B, S, H, D]`. They are in 16 bits if FP8 cannot hold its keys."""

    def __init__(self, config: PreTrainedConfig, max_cache_len: int) -> None:
        super().__init__(max_cache_len)
        if not isinstance(getattr(self, "cumulative_length", None), Tensor):
            raise ImportError("Fp8Cache needs a newer transformers. Upgrade to 5.17 or later.")
        self.config, self.has_seen_keys = config, False
        self.k_scale: Tensor | None = None
        self.v_scale: Tensor | None = None
        self.offset: Tensor | None = None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self._allocate(key_states, value_states, is_fp8=True)

    def _allocate(self, key_states: Tensor, value_states: Tensor, is_fp8: bool) -> None:
        self.device, (self.batch_size, heads, _, _) = key_states.device, key_states.shape
        shape = self.batch_size, self.max_cache_len, heads
        self.keys, self.values = (
            x.new_zeros((*shape, x.shape[3]), dtype=torch.uint8 if is_fp8 else x.dtype)
            for x in (key_states, value_states)
        )
        self.k_scale, self.v_scale = (
            key_states.new_zeros((*shape, 1), dtype=torch.float32) if is_fp8 else None
            for _ in range(2)
        )
        self.cumulative_length: Tensor = self.cumulative_length.to(self.device)
        self._fix_addresses()
        self.is_initialized = True

    def _fix_addresses(self) -> None:
        """A compiled step's CUDA graph may then write to them."""
        for name in () if is_compiling() else (*TENSORS, "cumulative_length"):
            if (x := getattr(self, name)) is not None:
                mark_static_address(x)

    def _suit_keys(self, key_states: Tensor, value_states: Tensor, can_wait: bool) -> None:
        """The first keys show whether some channels are far larger than the rest."""
        offset, is_too_wide = find_outliers(key_states, self.config, self.max_cache_len)
        if can_wait and is_too_wide:
            self._allocate(key_states, value_states, is_fp8=False)
        elif not can_wait or offset.any():
            self.offset = None if getattr(self.config, "attn_logit_softcapping", None) else offset
            self._fix_addresses()
        self.has_seen_keys = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        can_wait = can_wait_for(key_states)
        length = self.cumulative_length + key_states.shape[2]
        if not can_wait:
            assert_on_device(length <= self.max_cache_len, FULL)
        elif int(length) > self.max_cache_len:
            raise ValueError(f"{FULL} It holds {self.max_cache_len} tokens, not {int(length)}.")
        if not self.has_seen_keys and key_states.numel():
            self._suit_keys(key_states.detach(), value_states, can_wait)
        result = self.append(key_states, value_states, length)
        self.cumulative_length.copy_(length)
        return result

    def caches(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """The keys, the values and their scales, as the attention calls take them."""
        if self.k_scale is None:
            return self.keys, self.values, None, None
        return self.keys.view(E4M3), self.values.view(E4M3), self.k_scale, self.v_scale

    def append(
        self, key_states: Tensor, value_states: Tensor, length: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Writes them to just before `length`, and returns all that the layer holds."""
        keys = key_states if self.offset is None else key_states - self.offset
        k_cache, v_cache, k_scale, v_scale = self.caches()
        new, lengths = (keys.transpose(1, 2), value_states.transpose(1, 2)), length.int()
        append_kv(
            *new,
            k_cache,
            v_cache,
            lengths.repeat(self.batch_size),
            k_scale=k_scale,
            v_scale=v_scale,
        )
        if k_scale is None:
            return self.keys.transpose(1, 2), self.values.transpose(1, 2)
        k = Fp8States(self.keys, k_scale, self.offset, key_states.dtype)
        v = Fp8States(self.values, cast(Tensor, self.v_scale), None, value_states.dtype)
        if self.config._attn_implementation == "cutegemm":
            return cast(Tensor, deferred(k)), cast(Tensor, deferred(v))
        return k.dense(), v.dense()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for name in TENSORS if self.is_initialized else ():
            if (x := getattr(self, name)) is not None:
                x.copy_(x[beam_idx.to(self.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change_batch(lambda x: x.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change_batch(lambda x: x[torch.as_tensor(indices, device=x.device)])

    def _change_batch(self, change: Callable[[Tensor], Tensor]) -> None:
        if self.is_initialized:
            for name in TENSORS:
                if (x := getattr(self, name)) is not None:
                    setattr(self, name, change(x))
            self.batch_size = len(self.keys)
            self._fix_addresses()


class Fp8Cache(Cache):
    """A static KV cache in E4M3, with a scale for each token of each head.

    `attn_implementation="cutegemm"` reads it as it is. Any other gets a dequantised copy.

    Args:
        config: the model's own `config`.
        max_cache_len: the most tokens of a sequence. Each layer takes `[B, max_cache_len, Hkv, D]`
            bytes for its keys and as many for its values, when it is first used.

    Example:
        >>> import transformers, cutegemm.hf
        >>> len(cutegemm.hf.Fp8Cache(transformers.LlamaConfig(num_hidden_layers=2), 4096))
        2
    """

    def __init__(self, config: PreTrainedConfig, max_cache_len: int) -> None:
        # A decoder asks its own cache for the size of its mask, and never a cross-attention cache.
        self.may_be_for_cross_attention = bool(getattr(config, "is_encoder_decoder", False))
        config = config.get_text_config(decoder=True)
        others = set(getattr(config, "layer_types", None) or ()) - ATTENTION_LAYERS
        if others or getattr(config, "kv_lora_rank", None):
            held = min(others, default="latent attention")
            raise ValueError(f"Fp8Cache has no state for {held} layers. Use the model's own cache.")
        count = config.num_hidden_layers - (getattr(config, "num_kv_shared_layers", None) or 0)
        super().__init__(layers=[Fp8Layer(config, max_cache_len) for _ in range(count)])

    def get_mask_sizes(self, *arguments: object, **options: object) -> tuple[int, int]:
        self.may_be_for_cross_attention = False
        return super().get_mask_sizes(*arguments, **options)

    def update(self, *arguments: object, **options: object) -> tuple[Tensor, Tensor]:
        if self.may_be_for_cross_attention:
            raise ValueError(
                "Fp8Cache cannot be a cross-attention cache, because the model reads that one's "
                "keys as floats. Pass EncoderDecoderCache(Fp8Cache(...), DynamicCache())."
            )
        return super().update(*arguments, **options)
