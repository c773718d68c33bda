"""The linear layers in the blocks of a Hugging Face model, as one tensor-parallel rank has them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cutegemm.tools.cases import Request

# Up to 512, each of dispatch's M buckets has a row.
ROWS = [1, 8, *range(16, 129, 16), *range(160, 513, 32), 1024, 4096, 32768]
ALWAYS_BIASED = {"bert", "bloom", "gpt2", "gpt_bigcode", "gpt_neox", "opt", "phi", "starcoder2"}
UNGATED = ALWAYS_BIASED | {"falcon", "gptj", "nemotron"}


class Layer(NamedTuple):
    parts: tuple[int, ...]  # the N of each projection that servers fuse into it
    k: int
    bias: bool = False


class Model:
    def __init__(self, path: Path, ranks: int) -> None:
        self.path, self.ranks = path / "config.json" if path.is_dir() else path, ranks
        try:
            outer = json.loads(self.path.read_bytes())
            self.config = outer | (outer.get("text_config") or {})
        except (ValueError, AttributeError, TypeError) as error:
            raise ValueError(f"{self.path} is not a model's config.json: {error}.") from None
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
        return [
            Request(m, n, layer.k, bias=layer.bias)
            for layer in (*self._attention(), *self._feed_forward())
            for n in ([sum(layer.parts)] if fused else layer.parts)
            for m in rows
        ]

    def size(self, *names: str, default: int | None = None) -> int:
        value = next((self.config[name] for name in names if self.config.get(name)), default)
        if not isinstance(value, int) or value < 0:
            raise ValueError(f"{self.path} gives no {names[0]}. Write a shape file instead.")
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
            yield Layer((heads * width, kv, kv), self.hidden, qkv_bias)
        yield Layer((self.hidden,), heads * width, bias)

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
