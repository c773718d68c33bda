"""A tiny model of each of many transformers architectures is quantised, saved and reloaded."""

from copy import deepcopy

import pytest
import torch
from exact import DEVICE, relative_error
from tiny import TOKENS, needs_transformers_5, ours, transformers

from cutegemm import dequantize_model, from_pretrained, quantize_model, summary

pytestmark = [needs_transformers_5, pytest.mark.filterwarnings("ignore:.*stays unquantised")]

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
ENCODERS = [
    "bert",
    "roberta",
    "distilbert",
    "albert",
    "electra",
    "deberta-v2",
    "modernbert",
    "mpnet",
]
SEQ2SEQ = ["t5", "bart", "pegasus"]
QUICK = {"gpt_neox", "falcon", "mamba", "jamba", "bert", "t5", "vit", "gemma3"}


def small(name, **options):
    kind = type(default := transformers.AutoConfig.for_model(name))
    known = {*default.to_dict(), *kind.attribute_map, "pad_token_id", "bos_token_id"}
    sizes = {key: value for key, value in SIZES.items() if key in known} | options
    return kind(**{key: value for key, value in sizes.items() if value is not None})


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def vision_language(name, text, vision, tokens, **options):
    config = transformers.AutoConfig.for_model(
        name, text_config=small(text), vision_config=small(vision), image_token_index=127, **options
    )
    ids = TOKENS[:2].clamp(max=126)
    ids[:, 1 : 1 + tokens] = 127
    return "ImageTextToText", config, {"input_ids": ids, "pixel_values": noise(2, 3, 32, 32)}


def case(name):
    """The task, the config and the inputs."""
    text, images = {"input_ids": TOKENS}, {"pixel_values": noise(4, 3, 32, 32)}
    if name in DECODERS:
        return "CausalLM", small(name, **DECODERS[name]), text | {"use_cache": False}
    if name in ENCODERS:
        return "MaskedLM", small(name), text
    if name in SEQ2SEQ:
        return "Seq2SeqLM", small(name), text | {"decoder_input_ids": TOKENS}
    if name == "whisper":
        inputs = {"input_features": noise(4, 80, 32), "decoder_input_ids": TOKENS}
        return "SpeechSeq2Seq", small(name, max_source_positions=16), inputs
    if name == "llava":
        return vision_language(name, "llama", "clip_vision_model", 16)
    if name == "gemma3":
        return vision_language(name, "gemma3_text", "siglip_vision_model", 4, mm_tokens_per_image=4)
    return "ImageClassification", small(name, num_labels=16), images


NAMES = [*DECODERS, *ENCODERS, *SEQ2SEQ, "whisper", "vit", "dinov2", "llava", "gemma3"]


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in NAMES]
)
@torch.no_grad()
def test_an_architecture(name, tmp_path):
    task, config, inputs = case(name)
    torch.manual_seed(0)
    built = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    built.save_pretrained(tmp_path / "plain")
    plain = type(built).from_pretrained(tmp_path / "plain").to(DEVICE)

    def run(model):
        return model(**inputs).logits.double()

    model = quantize_model(deepcopy(plain), "int8_row")
    got = run(model)
    assert len(ours(model)) >= 4
    assert model.num_parameters() == plain.num_parameters()
    assert 0 < relative_error(got, run(plain)) < 0.05
    assert relative_error(got, run(dequantize_model(deepcopy(model)))) < 0.02

    loaded = from_pretrained(tmp_path / "plain", "int8_row")
    assert ours(loaded) == ours(model)
    assert torch.equal(run(loaded), got)
    for i, each in enumerate((model, loaded)):
        each.save_pretrained(tmp_path / str(i))
        again = from_pretrained(tmp_path / str(i))
        assert summary(again).formats == summary(model).formats
        assert torch.equal(run(again), got)
