"""The linear layers in the blocks of a Hugging Face model, as one tensor-parallel rank has them."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

from torch.nn import Linear, Module

from cutegemm.formats.checkpoints.config import check_types, read_config
from cutegemm.formats.checkpoints.schemes import joined_with
from cutegemm.nn.linear import is_linear, weight_of
from cutegemm.tools.cases import ExpertLayer, Request

# Up to 512, each of dispatch's M buckets has a row.
ROWS = [1, 8, *range(16, 129, 16), *range(160, 513, 32), 1024, 4096, 32768]
MAX_LAYERS, MAX_EXPERTS = 1024, 2**14
LIMITS = {
    r"(n|num)_(\w*_)?layers?|\w*coder_layers": MAX_LAYERS,
    r"(n|num)_\w*experts?": MAX_EXPERTS,
}
TYPES = {
    "text_config": dict,
    "quantization_config": dict,
    "model_type": str,
    "layer_types": [str],
    "hidden_size": int,
}
# Servers give each rank a part of the K of these, all of these, and a part of the N of the others.
ROW_PARALLEL = re.compile(r"(o|out|down|c)_proj|dense(_4h_to_h)?|wo|w2|fc2|fc_out|output_linear")
REPLICATED = re.compile(r"(q|kv)_a_proj\w*|(\w*_)?(gate|router)")
KEYS_OR_VALUES = re.compile(r"[kv]_proj|w?[kv]|key|value")


class Layer(NamedTuple):
    n: int
    k: int
    bias: bool


class Model:
    def __init__(self, path: Path, ranks: int) -> None:
        self.path, self.ranks = path / "config.json" if path.is_dir() else path, ranks
        outer = read_config(self.path)
        check_types(outer, TYPES, self.path)
        check_types(outer.get("text_config"), TYPES, self.path)
        _check_limits(outer, self.path)
        try:
            from cutegemm.hf.skeleton import language_model
        except ImportError:
            raise ValueError('--model needs transformers: pip install "transformers>=5".') from None
        self.module = language_model(self.path)
        self.config = outer | (outer.get("text_config") or {})

    def formats(self) -> str | None:
        """What the config says of them, if it is plain."""
        if scheme := self.config.get("quantization_config"):
            is_block = scheme.get("quant_method") == "fp8" and scheme.get("weight_block_size")
            return "fp8_block" if is_block else None
        dtype = self.config.get("dtype") or self.config.get("torch_dtype")
        return {"bfloat16": "bf16", "float16": "fp16"}.get(str(dtype))

    def requests(self, rows: list[int], fused: bool) -> list[Request]:
        for key in ("vision_config", "audio_config"):
            if self.config.get(key):
                advice = "Record a run, and use --from."
                print(f"note: leaving out the layers of the {key}. {advice}", file=sys.stderr)
        self._share(self.size("num_attention_heads", default=self.ranks), "heads")
        layers: dict[str, Layer] = {}
        for name, module in self.module.named_modules():
            if _multiplies(module) and re.search(r"\.\d+\.", name):
                layer, key = self._layer(name, module), (fused and joined_with(name)) or name
                if key in layers and layers[key].k == layer.k:
                    layers[key] = layers[key]._replace(n=layers[key].n + layer.n)
                else:
                    layers[name if key in layers else key] = layer
        distinct = dict.fromkeys(layers.values())
        return [Request(m, n, k, bias=bias) for n, k, bias in distinct for m in rows]

    def experts(self) -> ExpertLayer:
        """With tensor parallelism, each rank has a part of every expert."""
        count = self.size("n_routed_experts", "num_local_experts", "num_experts")
        inner = self.size("moe_intermediate_size", "intermediate_size")
        top_k = self.size("num_experts_per_tok", "top_k_experts")
        width = self._share(inner, "intermediate values")
        return ExpertLayer(count, top_k, self.size("hidden_size"), width)

    def size(self, *names: str, default: int | None = None) -> int:
        """The first of these that the file gives, or else that the model's class has."""
        found = [(name, self.config.get(name)) for name in names]
        found += [(name, getattr(self.module.config, name, None)) for name in names]
        name, value = next((each for each in found if each[1]), (names[0], default))
        if value is None:
            raise ValueError(f"{self.path} gives no {name}. Write a shape file instead.")
        if not isinstance(value, int) or value < 0:
            raise ValueError(f"{self.path}: {name} is {value!r}, but must be a positive integer.")
        return value

    def _share(self, size: int, what: str) -> int:
        if size % self.ranks:
            raise ValueError(f"--tp {self.ranks} does not divide the {size} {what} of {self.path}.")
        return size // self.ranks

    def _layer(self, name: str, module: Module) -> Layer:
        (n, k), (parent, _, leaf) = weight_of(module).shape, name.rpartition(".")
        bias = getattr(module, "bias", None) is not None
        if self.ranks == 1 or REPLICATED.fullmatch(leaf):
            return Layer(n, k, bias)
        if ROW_PARALLEL.fullmatch(leaf):
            return Layer(n, self._share(k, f"inputs of {name}"), bias)
        # Where there are fewer KV heads than ranks, each rank has a copy of one.
        heads = self.size("num_attention_heads", default=self.ranks)
        usual = 1 if self.config.get("multi_query") else heads
        kv_heads = self.size("num_key_value_heads", default=usual)
        if kv_heads < self.ranks and KEYS_OR_VALUES.fullmatch(leaf):
            return Layer(n // kv_heads, k, bias)
        width = getattr(self.module.get_submodule(parent), "head_dim", 0)
        if kv_heads < self.ranks and n == width * (heads + 2 * kv_heads):
            return Layer(width * (heads // self.ranks + 2), k, bias)
        return Layer(self._share(n, f"outputs of {name}"), k, bias)


def _multiplies(module: Module) -> bool:
    return is_linear(module) or isinstance(module, Linear)


def _check_limits(config: dict, path: Path) -> None:
    """transformers would make a list or a module for each layer and expert."""
    waiting = [config]
    while waiting:
        for key, value in waiting.pop().items():
            if isinstance(value, dict):
                waiting.append(value)
            for names, limit in LIMITS.items() if isinstance(value, int) else ():
                if value > limit and re.fullmatch(names, key[:100]):
                    raise ValueError(f"{path}: {key} is {value:,}, over the limit of {limit:,}.")
