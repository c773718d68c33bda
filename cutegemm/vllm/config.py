"""The quantisation method as vLLM sees it, which gives each layer its way to load and run."""

from pathlib import Path

import torch
import vllm
from torch.nn import Module
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)
from vllm.model_executor.models.utils import WeightsMapper

from cutegemm.formats.checkpoints.config import Config
from cutegemm.vllm import NAME, TESTED
from cutegemm.vllm.source import Source

# vLLM writes its own names for these methods into a model's config.
METHODS = {"gpt_oss_mxfp4": "mxfp4", "deepseek_v4_fp8": "fp8", "modelopt_mixed": "modelopt"}
METHODS |= {"modelopt_mxfp8": "modelopt", "modelopt_int8": "modelopt"}


class CutegemmConfig(QuantizationConfig):
    def __init__(self, scheme: dict | None = None) -> None:
        super().__init__()
        self.scheme = dict(scheme or {})
        if (method := self.scheme.get("quant_method")) == NAME:
            raise ValueError(
                "vLLM cannot shard the folders that save_pretrained writes. Load this one with "
                "cutegemm.from_pretrained, and write it again with cutegemm.export."
            )
        if method in METHODS:
            self.scheme["quant_method"] = METHODS[method]
        Config(self.scheme, "config.json").check()
        self.source: Source | None = None

    @classmethod
    def from_config(cls, config: dict) -> "CutegemmConfig":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict, user_quant: str | None, hf_config: object = None
    ) -> str | None:
        """It claims a checkpoint only when it is named."""
        return NAME if user_quant == NAME else None

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @staticmethod
    def get_checkpoint_weight_mapper() -> WeightsMapper:
        """vLLM's own drops `g_idx`, which activation ordering needs."""
        return WeightsMapper()

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    def maybe_update_config(self, model_name: str, *others: object, **named: object) -> None:
        """Early GPTQ and AWQ models have their config in a file of its own."""
        if not self.scheme and Path(model_name).is_dir():
            (found := Config.read(Path(model_name))).check()
            self.scheme = found.scheme

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        """The layers that a config names take vLLM's names."""
        groups = dict(self.scheme.get("config_groups") or {})
        for key, group in groups.items():
            if isinstance(group, dict) and (targets := group.get("targets")):
                renamed = hf_to_vllm_mapper.apply_list([x for x in targets if "re:" not in x])
                groups[key] = group | {"targets": list(dict.fromkeys([*targets, *renamed]))}
        self.scheme |= {"config_groups": groups} if groups else {}

    def get_quant_method(self, layer: Module, prefix: str) -> QuantizeMethodBase | None:
        """These imports are slow, and only a model that uses the plugin needs them."""
        try:
            from vllm.config import get_current_vllm_config
            from vllm.model_executor.layers.attention import Attention
            from vllm.model_executor.layers.fused_moe import RoutedExperts
            from vllm.model_executor.layers.linear import LinearBase
            from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

            from cutegemm.vllm.experts import CutegemmMoEMethod
            from cutegemm.vllm.linear import CutegemmLinearMethod
        except ImportError as error:
            raise ImportError(
                f"vLLM {vllm.__version__} lacks a hook that cutegemm uses ({error}). Install "
                f"vllm=={TESTED}, or upgrade cutegemm."
            ) from error
        if self.source is None:
            engine = get_current_vllm_config()
            options = engine.additional_config.get(NAME, {})
            is_dummy = engine.load_config.load_format == "dummy"
            most_rows = engine.scheduler_config.max_num_batched_tokens
            self.source = Source(Config(self.scheme, "config.json"), options, is_dummy, most_rows)
        if isinstance(layer, LinearBase):
            names = self.packed_modules_mapping.get(prefix.rpartition(".")[2], [])
            return CutegemmLinearMethod(self.source, prefix, names)
        if isinstance(layer, RoutedExperts):
            return CutegemmMoEMethod(layer.moe_config, self.source, prefix)
        return BaseKVCacheMethod(self) if isinstance(layer, Attention) else None
