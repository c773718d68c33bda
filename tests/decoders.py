"""Small models whose decoder layers can be fused, and what their tests measure."""

from copy import deepcopy

import torch
from architectures import small_model
from exact import DEVICE

from cutegemm.hf.decoder.install import FusedLayer

SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "initializer_range": 0.05}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 6},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts_per_tok": 4},  # so that no rounding changes a token's experts
    "mixtral": {"num_experts_per_tok": 4},
    "gemma2": WINDOW | {"attn_logit_softcapping": 0.5},
    "gemma3_text": WINDOW,
    "gpt_oss": WINDOW | {"num_experts_per_tok": 4},
}
PROMPT = torch.arange(33, device=DEVICE).view(3, 11) * 7 % 120 + 2
PADDING = (torch.arange(11, device=DEVICE) >= torch.tensor([[0], [4], [9]], device=DEVICE)).long()


def decoder(name="llama", dtype=torch.float16, **options):
    """Its gains, biases and sinks are random too."""
    model = small_model(name, **SIZES | FAMILIES.get(name, {}) | options).to(dtype)
    for x in model.parameters():
        if x.dim() == 1:
            x.data += 0.2 * torch.randn_like(x)
    return model


def in_fp32(model):
    """transformers' own arithmetic, with the attention that follows every option."""
    plain = deepcopy(model).float()
    plain.set_attn_implementation("eager")
    return plain


def fused_layers(model):
    return [x for x in model.modules() if isinstance(x, FusedLayer)]
