"""The linear layers in the blocks of a Hugging Face model, as one tensor-parallel rank has them."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cutegemm.formats.checkpoints.config import check_types
from cutegemm.tools.cases import ExpertLayer, Request

# Up to 512, each of dispatch's M buckets has a row.
ROWS = [1, 8, *range(16, 129, 16), *range(160, 513, 32), 1024, 4096, 32768]
ALWAYS_BIASED = {"bert", "bloom", "gpt2", "gpt_bigcode", "gpt_neox", "opt", "phi", "starcoder2"}
UNGATED = ALWAYS_BIASED | {"falcon", "gptj", "nemotron"}
ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
# Keys that show layers of a kind whose shapes are not worked out here.
OTHER_LAYERS = (
    "mamba_d_state", "ssm_state_size", "state_size", "conv_L_cache", "lru_width", "index_head_dim",
    "hidden_size_per_layer_input", "vision_config", "audio_config",
)  # fmt: skip
TYPES = {"text_config": dict, "quantization_config": dict, "model_type": str, "layer_types": [str]}


class Layer(NamedTuple):
    parts: tuple[int, ...]  # the N of each projection that servers fuse into it
    k: int
    bias: bool = False


class Model:
    def __init__(self, path: Path, ranks: int) -> None:
        self.path, self.ranks = path / "config.json" if path.is_dir() else path, ranks
        try:
            outer = {**json.loads(self.path.read_bytes())}
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.path} is not a model's config.json: {error}.") from None
        check_types(outer, TYPES, self.path)
        self.config = outer | (outer.get("text_config") or {})
        check_types(self.config, TYPES, self.path)
        self.kind = self.config.get("model_type")
        self.hidden = self.size("hidden_size", "n_embd", "d_model")

    def formats(self) -> str | None:
        """What the config says of them, if it is plain."""
        if scheme := self.config.get("quantization_config"):
            is_block = scheme.get("quant_method") == "fp8" and scheme.get("weight_block_size")
            return "fp8_block" if is_block else None
        dtype = self.config.get("dtype") or self.config.get("torch_dtype")
        return {"bfloat16": "bf16", "float16": "fp16"}.get(str(dtype))

    def requests(self, rows: list[int], fused: bool) -> list[Request]:
        gated_delta = list(self._gated_delta())
        known = ATTENTION | ({"linear_attention"} if gated_delta else set())
        others = sorted(set(self.config.get("layer_types") or ()) - known)
        if others := others + [key for key in OTHER_LAYERS if self.config.get(key)]:
            advice = "Record a run, and use --from."
            print(f"note: leaving out the layers that have {others[0]}. {advice}", file=sys.stderr)
        return [
            Request(m, n, layer.k, bias=layer.bias)
            for layer in (*self._attention(), *gated_delta, *self._feed_forward())
            for n in ([sum(layer.parts)] if fused else layer.parts)
            for m in rows
        ]

    def experts(self) -> ExpertLayer:
        """With tensor parallelism, each rank has a part of every expert."""
        count = self.size("n_routed_experts", "num_local_experts", "num_experts")
        inner = self.size("moe_intermediate_size", "intermediate_size")
        top_k, width = self.size("num_experts_per_tok"), self._share(inner, "intermediate values")
        return ExpertLayer(count, top_k, self.hidden, width)

    def size(self, *names: str, default: int | None = None) -> int:
        name = next((name for name in names if self.config.get(name)), names[0])
        if (value := self.config.get(name) or default) is None:
            raise ValueError(f"{self.path} gives no {name}. Write a shape file instead.")
        if not isinstance(value, int) or value < 0:
            raise ValueError(f"{self.path}: {name} is {value!r}, but must be a positive integer.")
        return value

    def _share(self, size: int, what: str) -> int:
        if size % self.ranks:
            raise ValueError(f"--tp {self.ranks} does not divide the {size} {what} of {self.path}.")
        return size // self.ranks

    def _attention(self) -> Iterator[Layer]:
        all_heads = self.size("num_attention_heads", "n_head")
        heads = self._share(all_heads, "heads")
        bias = self.kind in ALWAYS_BIASED or bool(self.config.get("attention_bias"))
        if kv_rank := self.size("kv_lora_rank", default=0):  # DeepSeek's latent attention
            plain, rotary = self.size("qk_nope_head_dim"), self.size("qk_rope_head_dim")
            q_rank, width = self.size("q_lora_rank", default=0), self.size("v_head_dim")
            yield Layer(tuple(filter(None, (q_rank, kv_rank + rotary))), self.hidden, bias)
            yield Layer((heads * (plain + rotary),), q_rank or self.hidden)
            yield Layer((heads * (plain + width),), kv_rank)
        else:
            width = self.size("head_dim", default=self.hidden // all_heads)
            usual = 1 if self.config.get("multi_query") else all_heads
            kv_heads = max(self.size("num_key_value_heads", default=usual), self.ranks)
            kv = width * self._share(kv_heads, "KV heads")  # too few are repeated on each rank
            qkv_bias = bias or self.kind in ("qwen2", "qwen2_moe")
            is_gated = self.kind == "qwen3_next" or str(self.kind).startswith("qwen3_5")
            yield Layer((heads * width * (1 + is_gated), kv, kv), self.hidden, qkv_bias)
        yield Layer((self.hidden,), heads * width, bias)

    def _gated_delta(self) -> Iterator[Layer]:
        """Qwen3-Next's linear attention. Later models store each of its inputs' layers in two."""
        if all_heads := self.size("linear_num_value_heads", default=0):
            heads = self._share(all_heads, "value heads")
            key_heads = self._share(self.size("linear_num_key_heads"), "key heads")
            keys = key_heads * self.size("linear_key_head_dim")
            values = heads * self.size("linear_value_head_dim")
            for parts in ((2 * keys + values, values), (heads, heads)):
                yield Layer((sum(parts),) if self.kind == "qwen3_next" else parts, self.hidden)
            yield Layer((self.hidden,), values)

    def _feed_forward(self) -> Iterator[Layer]:
        dense = self.size("intermediate_size", "n_inner", "ffn_dim", default=4 * self.hidden)
        expert = self.size("moe_intermediate_size", default=0)
        shared = expert * self.size("n_shared_experts", default=0)
        shared = self.size("shared_expert_intermediate_size", default=shared)
        bias = self.kind in ALWAYS_BIASED or bool(self.config.get("mlp_bias"))
        for size in filter(None, (dense, expert, shared)):
            width = self._share(size, "intermediate values")
            yield Layer((width,) * (1 if self.kind in UNGATED else 2), self.hidden, bias)
            yield Layer((self.hidden,), width, bias)
