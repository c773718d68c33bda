"""Small models of transformers' families."""

import torch
from exact import DEVICE
from tiny import transformers

# Each config takes those of these that it has.
SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "word_embed_proj_dim"], 64),
    **dict.fromkeys(["attention_hidden_size", "embedding_size", "pooler_hidden_size"], 64),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "hidden_dim", "ffn_hidden_size"], 128),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "vocab_size"], 128),
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_decoder_layers"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["head_dim", "d_kv", "moe_intermediate_size", "image_size"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "decoder_start_token_id"], 0),
    **{"eos_token_id": 1, "num_experts_per_tok": 2, "patch_size": 8, "rotary_dim": 16},
    "use_mamba_kernels": False,
}
MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 8}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
USUAL = [
    "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi", "phi3", "gpt2",
    "gptj", "gpt_neox", "gpt_bigcode", "opt", "bloom", "mpt", "starcoder2", "olmo2", "granite",
    "cohere", "stablelm", "mixtral", "qwen3_moe", "gpt_oss", "rwkv",
]  # fmt: skip
DECODERS = {name: {} for name in USUAL} | {
    "falcon": {"head_dim": None},
    "deepseek_v3": {
        "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "q_lora_rank": 32,
        "kv_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32,
    },
    "mamba": {"time_step_rank": 16},
    "falcon_mamba": {"time_step_rank": 16},
    "mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 16, "chunk_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 16},
    "bamba": MAMBA_2 | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA_2 | {"mamba_d_ssm": 128},
    "lfm2": {"full_attn_idxs": [1]},
    "qwen3_next": HYBRID | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 64},
}  # fmt: skip


def small(name, **options):
    kind = type(default := transformers.AutoConfig.for_model(name))
    known = {*default.to_dict(), *kind.attribute_map, "pad_token_id", "bos_token_id"}
    sizes = {key: value for key, value in SIZES.items() if key in known} | options
    return kind(**{key: value for key, value in sizes.items() if value is not None})


def small_model(name, seed=0, **options):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(small(name, **options))
    return model.to(DEVICE, torch.bfloat16).eval()
