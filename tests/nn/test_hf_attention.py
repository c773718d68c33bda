"""`attn_implementation="cutegemm"` and `Fp8Cache`, against transformers' eager attention."""

import inspect
import warnings
from copy import deepcopy
from itertools import pairwise

import pytest
import torch
from architectures import small
from exact import DEVICE, relative_error

transformers = pytest.importorskip("transformers", "5.17")
hf = pytest.importorskip("cutegemm.hf")

SIZES = {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0,
    "initializer_range": 0.1,
}  # fmt: skip
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": 5},
    "gemma2": MIXED | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8},
    "gemma3_text": MIXED,
    "gpt_oss": MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2},
}
SHARED_KV = {
    "num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 5, "global_head_dim": 64,
    "layer_types": 2 * MIXED["layer_types"], "vocab_size_per_layer_input": 128,
    "hidden_size_per_layer_input": 16,
}  # fmt: skip
DEEPSEEK_V4 = {
    "num_key_value_heads": 1, "q_lora_rank": 32, "o_lora_rank": 16, "o_groups": 2,
    "n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
    "sliding_window": 5, "index_n_heads": 2, "index_head_dim": 32, "partial_rotary_factor": 0.5,
    "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
}  # fmt: skip
ROUTED = {
    "moshi": {"ffn_dim": 128},
    "exaone_moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32},
    "phimoe": {"num_local_experts": 2},
    "param2moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32},
}
PROMPT, STEPS = 12, 3
TOKENS = torch.randint(2, 128, (3, PROMPT + STEPS), generator=torch.Generator().manual_seed(0))
TOKENS = TOKENS.to(DEVICE)
PADDED = torch.ones_like(TOKENS)
PADDED[0, :4] = PADDED[1, PROMPT - 3 : PROMPT] = 0  # on the left, and on the right of the prompt
ERROR, FP8_ERROR = 5e-3, 0.06


def models(name, **changes):
    """The model in FP16 with our attention, and in FP32 with transformers' own."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES | MODELS.get(name, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="cutegemm", dtype=torch.float16
    )
    plain = deepcopy(model.to(DEVICE).eval()).float()
    plain.set_attn_implementation("eager")
    return model, plain


def cached(model, cache):
    """The cache as a keyword, whose name depends on the version of transformers."""
    is_new = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if is_new else "past_key_values": cache}


def make_cache(kind, config):
    kinds = {"static": transformers.StaticCache, "fp8": hf.Fp8Cache}
    return kinds[kind](config, 20) if kind in kinds else transformers.DynamicCache(config=config)


def stepwise(forward, mask, **cache):
    parts = pairwise([0, *range(PROMPT, PROMPT + STEPS + 1)])
    return torch.cat([forward(TOKENS[:, i:j], mask[:, :j], **cache).logits for i, j in parts], 1)


@pytest.fixture(autouse=True)
def warnings_start_afresh():
    hf.attention._warn_once.cache_clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "cutegemm's attention")  # so the kernels ran
        yield


@torch.no_grad()
@pytest.mark.parametrize("kind", ["dynamic", "static", "fp8"])
@pytest.mark.parametrize("name", MODELS)
def test_padded_and_unpadded_batches(name, kind):
    model, plain = models(name)
    for mask in (PADDED, torch.ones_like(PADDED)):
        logits = stepwise(model, mask, **cached(model, make_cache(kind, model.config)))
        error = relative_error(logits[mask > 0], plain(TOKENS, mask).logits[mask > 0].double())
        assert (ERROR < error < FP8_ERROR) if kind == "fp8" else error < ERROR


@torch.no_grad()
@pytest.mark.parametrize(("name", "kind"), [("mistral", "static"), ("gemma2", "fp8")])
def test_a_compiled_model_is_one_graph(name, kind):
    model, _ = models(name)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    found, expected = (
        stepwise(x, PADDED, **cached(model, make_cache(kind, model.config)))[PADDED > 0]
        for x in (compiled, model)
    )
    assert relative_error(found, expected.double()) < ERROR


@torch.no_grad()
@pytest.mark.parametrize("back_end", ["cutegemm", "eager"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text"])
def test_beam_search_on_an_fp8_cache(name, back_end):
    """Each beam's score is what the plain model gives its tokens, so the cache was reordered."""
    model, plain = models(name, eos_token_id=None)
    model.set_attn_implementation(back_end)
    found = model.generate(
        TOKENS[:1], attention_mask=PADDED[:1], max_new_tokens=5, num_beams=4, length_penalty=0.0,
        num_return_sequences=4, do_sample=False, disable_compile=True, output_scores=True,
        return_dict_in_generate=True, **cached(model, hf.Fp8Cache(model.config, 20)),
    )  # fmt: skip
    tokens = found.sequences[:, 4:]
    logs = plain(tokens[:, :-1]).logits.log_softmax(2).gather(2, tokens[:, 1:, None])
    torch.testing.assert_close(found.sequences_scores, logs[:, -5:, 0].sum(1), atol=0.25, rtol=0)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_training_goes_to_torch_with_one_warning(name):
    model, plain = models(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for each in (model, model, plain, plain):
            each(TOKENS, PADDED).logits[PADDED > 0].float().square().mean().backward()
    assert sum("do not support gradients" in str(x.message) for x in caught) == 1
    found, expected = (x.model.layers[0].self_attn.k_proj.weight.grad for x in (model, plain))
    assert relative_error(found, expected.double()) < 4 * ERROR


@torch.no_grad()
@pytest.mark.parametrize("name", ["mistral", "gemma2"])
@pytest.mark.parametrize("case", ["packed", "given"])
def test_other_masks_are_never_ignored(name, case):
    model, plain = models(name)
    positions = torch.arange(TOKENS.shape[1], device=DEVICE)[None]
    additive = -9.0 * (positions % 2 == positions.T % 3).expand(3, 1, -1, -1)

    def logits(model):
        mask = {"attention_mask": additive.to(model.dtype)}
        inputs = {"position_ids": positions % 8} if case == "packed" else mask
        return model(TOKENS, use_cache=False, **inputs).logits

    with pytest.warns(UserWarning, match="this mask"):
        assert relative_error(logits(model), logits(plain).double()) < ERROR
    assert relative_error(plain(TOKENS).logits, logits(plain).double()) > 20 * ERROR


@pytest.mark.parametrize("name", hf.attention.UNREAD)
def test_an_argument_that_would_change_the_result_is_refused(name):
    with pytest.raises(NotImplementedError, match=f"does not take {name}"):
        models("llama")[0](TOKENS, **{name: TOKENS})


@torch.no_grad()
def test_what_the_cache_refuses():
    with pytest.raises(ValueError, match="linear_attention"):
        hf.Fp8Cache(transformers.AutoConfig.for_model("qwen3_next"), 8)
    model, plain = models("llama")
    cache = cached(model, hf.Fp8Cache(model.config, 8))
    with pytest.raises(ValueError, match="Raise max_cache_len"):
        model(TOKENS, **cache)
    found = model(TOKENS[:, :8], **cache).logits  # the GPU's context and the cache are unharmed
    assert relative_error(found, plain(TOKENS[:, :8]).logits.double()) < FP8_ERROR


def fp8_error(model, plain, mask=PADDED):
    found = stepwise(model, mask, **cached(model, hf.Fp8Cache(model.config, 20)))
    return relative_error(found[mask > 0], plain(TOKENS, mask).logits[mask > 0].double())


@torch.no_grad()
@pytest.mark.parametrize("back_end", ["cutegemm", "eager"])
@pytest.mark.parametrize("channels", [[0], [5], [9], [15], [31], [14, 47, 63]])
@pytest.mark.parametrize("bias", [8, 30, -200])
def test_a_large_bias_on_the_keys(bias, channels, back_end):
    """A rotary embedding turns the first channels quickly, and the last ones hardly at all."""
    model, plain = models("qwen2")
    model.set_attn_implementation(back_end)
    for layer in (*model.model.layers, *plain.model.layers):
        layer.self_attn.k_proj.bias[channels] = bias
    # In FP16, eager attention overflows where it adds its mask to such scores.
    assert fp8_error(model, plain, PADDED if back_end != "eager" else PADDED | 1) < 0.05


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "changes", "kind"),
    [
        *(("gemma4_text", SHARED_KV, kind) for kind in ("dynamic", "static", "fp8")),
        ("deepseek_v4", DEEPSEEK_V4, "dynamic"),
    ],
)
def test_models_that_use_the_mask_or_the_keys_as_tensors(name, changes, kind):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"needs a transformers that has {name}")
    warnings.filterwarnings("ignore", "cutegemm's attention")
    model, plain = models(name, **changes)
    for key, x in (*model.named_parameters(), *plain.named_parameters()):
        if name == "gemma4_text" and "q_norm" in key:  # it has no other scale for its scores
            x.mul_(0.125)
    for mask in (PADDED, torch.ones_like(PADDED)):
        found = stepwise(model, mask, **cached(model, make_cache(kind, model.config)))
        expected = stepwise(plain, mask, **cached(plain, make_cache("dynamic", plain.config)))
        error = relative_error(found[mask > 0], expected[mask > 0].double())
        assert error < (2 * FP8_ERROR if kind == "fp8" else 2 * ERROR)
    if kind == "fp8" or name == "deepseek_v4":
        torch.compiler.reset()
        compiled = torch.compile(model, backend="eager")
        ours, eager = (
            x(TOKENS, PADDED, **cached(model, make_cache(kind, model.config))).logits[PADDED > 0]
            for x in (compiled, model)
        )
        assert relative_error(ours, eager.double()) < 2 * ERROR


@torch.no_grad()
def test_the_batch_of_a_cache_can_be_repeated_and_picked_from():
    model, plain = models("llama")
    cache, rows = hf.Fp8Cache(model.config, 20), torch.tensor([5, 0], device=DEVICE)
    model(TOKENS[:, :PROMPT], **cached(model, cache))
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(rows)
    found = model(TOKENS[rows // 2, PROMPT:], **cached(model, cache)).logits
    assert relative_error(found, plain(TOKENS[rows // 2]).logits[:, PROMPT:].double()) < FP8_ERROR


@torch.no_grad()
def test_cross_attention_gets_advice_that_works():
    config = small("bart")
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).to(DEVICE).half().eval()

    def logits(cross):
        cache = transformers.EncoderDecoderCache(hf.Fp8Cache(model.config, 20), cross)
        return model(TOKENS, decoder_input_ids=TOKENS, **cached(model, cache)).logits

    with pytest.raises(ValueError, match=r"cross-attention cache.*DynamicCache"):
        logits(hf.Fp8Cache(model.config, 20))
    expected = model(TOKENS, decoder_input_ids=TOKENS).logits.double()
    assert relative_error(logits(transformers.DynamicCache()), expected) < FP8_ERROR


@torch.no_grad()
@pytest.mark.parametrize("name", ROUTED)
def test_models_whose_routing_a_rounding_can_change(name):
    """With every expert chosen, what is left is the rounding of the cache."""
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"needs a transformers that has {name}")
    model, plain = models(name, **ROUTED[name])
    found = stepwise(model, PADDED, **cached(model, make_cache("dynamic", model.config)))
    expected = plain(TOKENS, attention_mask=PADDED).logits
    assert relative_error(found[PADDED > 0], expected[PADDED > 0].double()) < ERROR
    ours = fp8_error(model, plain)
    model.set_attn_implementation("eager")
    assert ours < min(1.2 * fp8_error(model, plain), 1.5 * FP8_ERROR)


@torch.no_grad()
def test_sinks_beside_keys_with_an_offset():
    model, plain = models("gpt_oss")
    for layer in (*model.model.layers, *plain.model.layers):
        layer.self_attn.k_proj.bias[15] = 30
    assert fp8_error(model, plain) < FP8_ERROR
