"""A KV cache in FP8 for transformers."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers import Cache, PreTrainedConfig, StaticLayer

from cutegemm.core.torch_private import assert_on_device, mark_static_address
from cutegemm.formats.numeric import E4M3
from cutegemm.ops.decode import append_kv

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class Fp8States(NamedTuple):
    """The keys or the values that a layer's cache hands to attention."""

    data: Tensor  # [B, S, H, D], as bytes
    scale: Tensor  # [B, S, H, 1]

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """`[B, H, S, D]`, as other caches give them."""
        return (self.data.view(E4M3).float() * self.scale).to(dtype).transpose(1, 2)


class Fp8Layer(StaticLayer):
    def __init__(self, config: PreTrainedConfig, max_cache_len: int) -> None:
        super().__init__(max_cache_len)
        if not isinstance(getattr(self, "cumulative_length", None), Tensor):
            raise ImportError("Fp8Cache needs a newer transformers. Upgrade to 5.17 or later.")
        self.config = config

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.device, (self.batch_size, heads, _, _) = key_states.device, key_states.shape
        shape = self.batch_size, self.max_cache_len, heads
        self.keys, self.values = (
            x.new_zeros((*shape, x.shape[3]), dtype=torch.uint8) for x in (key_states, value_states)
        )
        self.k_scale = key_states.new_zeros((*shape, 1), dtype=torch.float32)
        self.v_scale = torch.zeros_like(self.k_scale)
        self.cumulative_length: Tensor = self.cumulative_length.to(self.device)
        if not is_compiling():  # a compiled step's CUDA graph may then write to them
            for x in (self.keys, self.values, self.k_scale, self.v_scale, self.cumulative_length):
                mark_static_address(x)
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: object, **__: object
    ) -> tuple[Fp8States, Fp8States] | tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        length = self.cumulative_length + key_states.shape[2]
        assert_on_device(length <= self.max_cache_len, "The Fp8Cache is full. Raise max_cache_len.")
        append_kv(
            key_states.transpose(1, 2), value_states.transpose(1, 2), self.keys.view(E4M3),
            self.values.view(E4M3), length.int().repeat(self.batch_size), k_scale=self.k_scale,
            v_scale=self.v_scale,
        )  # fmt: skip
        self.cumulative_length.copy_(length)
        k, v = Fp8States(self.keys, self.k_scale), Fp8States(self.values, self.v_scale)
        if self.config._attn_implementation == "cutegemm":
            return k, v
        return k.dequantize(key_states.dtype), v.dequantize(value_states.dtype)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.is_initialized:
            for x in (self.keys, self.values, self.k_scale, self.v_scale):
                x.copy_(x[beam_idx.to(self.device)])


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
        config = config.get_text_config(decoder=True)
        others = set(getattr(config, "layer_types", None) or ()) - ATTENTION_LAYERS
        if others or getattr(config, "kv_lora_rank", None):
            held = min(others, default="latent attention")
            raise ValueError(f"Fp8Cache has no state for {held} layers. Use the model's own cache.")
        layers = [Fp8Layer(config, max_cache_len) for _ in range(config.num_hidden_layers)]
        super().__init__(layers=layers)
