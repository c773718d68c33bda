"""Builds the language model of a config on the meta device, where only its shapes exist."""

import sys
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, MODEL_MAPPING, AutoModel, PreTrainedConfig, PreTrainedModel


def language_model(path: Path) -> PreTrainedModel:
    """It runs no code that the config names. One of an unknown type is taken for a similar one."""
    return _build(PreTrainedConfig.get_config_dict(path, local_files_only=True)[0], path)


def _build(config: dict, path: Path) -> PreTrainedModel:
    fields = {name: x for name, x in config.items() if name != "quantization_config"}
    if (kind := fields.pop("model_type", None)) not in CONFIG_MAPPING:
        if text := fields.get("text_config"):
            return _build(text, path)
        if not fields.get("hidden_size"):
            raise ValueError(f"{path} gives no known model_type, and no hidden_size. Use --shapes.")
        similar = "deepseek_v3" if fields.get("kv_lora_rank") else "llama"
        print(
            f"note: transformers has no model_type {kind!r}, so the layers are those of {similar}. "
            "To be sure of them, record a run and use --from.",
            file=sys.stderr,
        )
        kind = similar
    try:
        whole = CONFIG_MAPPING[kind].from_dict(fields)
        text = whole.get_text_config(decoder=True)
        is_apart = type(text) in MODEL_MAPPING and not whole.is_encoder_decoder
        with torch.device("meta"):
            return AutoModel.from_config(text if is_apart else whole, trust_remote_code=False)
    except Exception as error:  # a config's values reach every kind of code
        raise ValueError(f"transformers cannot build the model of {path}: {error}") from None
