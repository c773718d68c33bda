"""The fused decoder layer keeps a model's meaning, and stands aside wherever it could not."""

import io
import sys
from copy import deepcopy

import pytest
import torch
from decoders import FAMILIES, PADDING, PROMPT, decoder, fused_layers, in_fp32
from exact import DEVICE, relative_error
from safetensors.torch import save_model
from tiny import needs_transformers_5, saved, transformers

import cutegemm
from cutegemm.formats.quantized import as_operand
from cutegemm.hf.decoder import layer as fused_layer
from cutegemm.hf.decoder import rotary
from cutegemm.hf.decoder.layer import Attention
from cutegemm.nn.fusion import Fused
from cutegemm.nn.projection import Projection

pytestmark = needs_transformers_5
ERROR = 0.01  # of FP16 logits. Leaving out any one detail of a model costs several times as much


@torch.no_grad()
def logits(model, **options):
    return model(PROMPT, attention_mask=PADDING, **options).logits[PADDING.bool()]


def fused(name="llama", format="fp16", **options):
    return cutegemm.quantize_model(decoder(name, **options), format, activations=None)


def is_joined(model):
    like = model.model.norm.weight
    return all(Attention.of(x.self_attn).joined(like) for x in model.model.layers)


@pytest.fixture
def rotations(monkeypatch):
    """It gains an entry whenever a layer runs fused."""
    calls, rotate = [], fused_layer.rotate
    monkeypatch.setattr(fused_layer, "rotate", lambda *x: calls.append(0) or rotate(*x))
    return calls


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_is_fused_and_right(name, rotations):
    expected, model = logits(in_fp32(decoder(name))), fused(name)
    assert relative_error(logits(model), expected) < ERROR
    assert len(rotations) == 2
    assert is_joined(model)
    assert model.config._attn_implementation == "cutegemm"


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear"},
        {"rope_type": "dynamic"},
        {"rope_type": "yarn"},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": [3.0] * 32},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_each_kind_of_rotary_scaling(scaling, rotations):
    usual = {"factor": 4.0, "rope_theta": 100.0, "original_max_position_embeddings": 4}
    options = {"rope_parameters": usual | scaling, "max_position_embeddings": 8}
    assert relative_error(logits(fused(**options)), logits(in_fp32(decoder(**options)))) < ERROR
    assert rotations


@pytest.mark.parametrize(
    "format", ["fp8_block", "fp8_row", "fp8_tensor", "int8_row", "mxfp4", "nvfp4", "int4_group"]
)
def test_each_format_agrees_with_its_values(format):
    model = fused("qwen2", format, dtype=torch.bfloat16)
    expected = logits(in_fp32(cutegemm.dequantize_model(deepcopy(model))))
    assert relative_error(logits(model), expected) < 3 * ERROR
    assert is_joined(model)


def test_quantised_activations_agree_with_the_unfused_model():
    models = [
        cutegemm.quantize_model(decoder(), "fp8_block", activations="fp8_group", fuse=fuse)
        for fuse in (True, False)
    ]
    tokens = PROMPT.repeat(5, 1)  # enough rows for the gate's tile to quantise its result
    with torch.no_grad():
        assert relative_error(*(x(tokens).logits for x in models)) < 0.08
    assert not fused_layers(models[1])
    assert models[1].config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    "name", ["granite", "olmo", "olmo2", "cohere", "glm", "helium", "smollm3", "stablelm", "phi3"]
)
def test_a_model_that_differs_in_a_detail_keeps_its_meaning(name):
    options = {"granite": {"residual_multiplier": 0.3}, "olmo": {"clip_qkv": 0.1}}.get(name, {})
    options |= {"no_rope_layers": [0, 1]} if name == "smollm3" else {}
    model = fused(name, **options)
    assert not fused_layers(model)
    assert relative_error(logits(model), logits(in_fp32(decoder(name, **options)))) < ERROR


def test_a_patched_rotation_or_forward_is_followed(monkeypatch):
    model, plain = fused(), in_fp32(decoder())
    before, module = logits(model), sys.modules[type(plain).__module__]
    monkeypatch.setattr(module, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    assert (
        relative_error(logits(model), logits(plain)) < ERROR < relative_error(logits(model), before)
    )
    monkeypatch.undo()
    monkeypatch.setattr(module.LlamaRMSNorm, "forward", lambda self, x: x * self.weight)
    assert relative_error(logits(model), logits(plain)) < ERROR


@pytest.mark.parametrize("name", ["qwen3", "gemma2"])
def test_a_hook_on_any_child_acts(name):
    model, plain = fused(name), in_fp32(decoder(name))

    def hook(module, inputs, output):
        return (output[0] * 0.5, *output[1:]) if isinstance(output, tuple) else output * 0.5

    for child, _ in plain.model.layers[0].named_modules():
        layers = (x.model.layers[0].get_submodule(child) for x in (model, plain))
        handles = [x.register_forward_hook(hook) for x in layers]
        assert relative_error(logits(model), logits(plain)) < ERROR, child
        for handle in handles:
            handle.remove()


def test_hidden_states_and_attentions(rotations):
    model, plain = fused(), in_fp32(decoder())
    with torch.no_grad():
        for name in ("hidden_states", "attentions"):
            ours, theirs = (x(PROMPT, **{f"output_{name}": True})[name] for x in (model, plain))
            assert all(relative_error(*x) < ERROR for x in zip(ours, theirs, strict=True))
    rotations.clear()
    logits(model)
    assert rotations, "transformers' own hooks stay on the model, and must not unfuse it"


@pytest.mark.filterwarnings("error")
def test_training_has_the_plain_gradients():
    models = fused(), in_fp32(decoder())
    for model in models:
        model(PROMPT, labels=PROMPT).loss.backward()
    for ours, theirs in zip(*(x.parameters() for x in models), strict=True):
        assert (ours.grad - theirs.grad).norm() < 0.02 * theirs.grad.norm() + 1e-3


def test_an_adapter_acts_between_the_fused_parts(rotations):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    results = []
    for model in (fused(), in_fp32(decoder())):
        torch.manual_seed(0)
        results.append(logits(peft.get_peft_model(model, config).eval()))
    assert relative_error(*results) < ERROR
    assert rotations


@pytest.mark.parametrize("format", ["fp16", "int8_row", "nvfp4"])
def test_later_edits_of_a_weight_are_seen(format):
    model = fused(format=format)
    attention = model.model.layers[0].self_attn
    for edit in (
        lambda: attention.v_proj.weight.copy_(-3 * attention.v_proj.weight),
        lambda: attention.v_proj.bias.data.add_(1),
        lambda: model.load_state_dict(fused(format=format, seed=1).state_dict()),
        lambda: setattr(attention.v_proj.weight, "data", 2 * attention.k_proj.weight),
    ):
        before = logits(model)
        with torch.no_grad():
            edit()
        expected = logits(in_fp32(cutegemm.dequantize_model(deepcopy(model))))
        assert relative_error(logits(model), expected) < ERROR < relative_error(before, expected)


@pytest.mark.parametrize("format", ["fp16", "int4_group"])
def test_no_weight_is_held_twice_and_copies_stay_fused(format, tmp_path):
    model, file = fused(format=format), io.BytesIO()
    torch.save(model, file)
    state = model.state_dict().values()
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in state)
    assert file.tell() < 1.1 * sum(x.nbytes for x in state)
    attention = Attention.of(model.model.layers[0].self_attn)
    weight = attention.layers()[0].weight
    assert (
        attention.joined(weight)[0].b.data.data_ptr() == getattr(weight, "bits", weight).data_ptr()
    )
    save_model(model, tmp_path / "model.safetensors")
    file.seek(0)
    moved = deepcopy(model).to(torch.float32).to(torch.float16)
    for other in (deepcopy(model), torch.load(file, weights_only=False), moved):
        assert is_joined(other)
        assert relative_error(logits(other), logits(model)) < ERROR


def test_loading_fuses_a_16_bit_model_and_keeps_a_named_attention(tmp_path):
    folder = saved(decoder(), tmp_path)
    with pytest.warns(match="no quantised weights"):
        model = cutegemm.from_pretrained(folder)
    assert is_joined(model)
    assert model.config._attn_implementation == "cutegemm"
    for name in ("sdpa", "eager"):
        named = cutegemm.from_pretrained(folder, "int8_row", attn_implementation=name)
        assert named.config._attn_implementation == name
        assert fused_layers(named)
        assert relative_error(logits(named), logits(model)) < 4 * ERROR
    cutegemm.dequantize_model(model)
    assert not fused_layers(model)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_is_quantised_and_saved(tied, tmp_path):
    plain = decoder(tie_word_embeddings=tied)
    loaded = cutegemm.from_pretrained(saved(plain, tmp_path / "plain"), "fp8_row", head=True)
    model = cutegemm.quantize_model(deepcopy(plain), "fp8_row", head=True)
    again = cutegemm.from_pretrained(saved(model, tmp_path / "ours"))
    for each in (model, loaded, again):
        each.tie_weights()
        assert (each.lm_head.operand.format, each.lm_head.activations) == ("int8_row", None)
        assert torch.equal(each.model.embed_tokens.weight, plain.model.embed_tokens.weight)
        assert relative_error(logits(each), logits(model)) < 4 * ERROR
    assert torch.equal(logits(again), logits(loaded))
    only_head = cutegemm.quantize_model(deepcopy(plain), head=True)
    assert relative_error(logits(only_head), logits(plain)) < 1.5 * ERROR
    with pytest.raises(ValueError, match="needs an output head"):
        cutegemm.quantize_model(transformers.LlamaModel(plain.config).to(DEVICE), head=True)


@pytest.mark.parametrize(
    "kind", [{}, {"rope_type": "yarn", "factor": 4.0}, {"rope_type": "dynamic", "factor": 2.0}]
)
@torch.no_grad()
def test_the_fused_rotary_embedding_has_the_same_bits(kind):
    options = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | kind}
    plain = decoder("llama", torch.bfloat16, **options)
    fused = cutegemm.quantize_model(deepcopy(plain), "bf16")
    assert isinstance(fused.model.rotary_emb, Fused)
    x = torch.zeros(1, dtype=torch.bfloat16, device=DEVICE)
    positions = torch.tensor([[0, 1, 77], [4095, 100000, 3]], device=DEVICE)
    ours, theirs = (each.model.rotary_emb(x, position_ids=positions) for each in (fused, plain))
    assert all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize(
    ("rows", "activations", "expected"),
    [(8, "auto", "auto"), (12, "auto", None), (12, "fp8_group", "fp8_group"), (17, "auto", "auto")],
)
@torch.no_grad()
def test_a_few_rows_skip_a_quantiser_unless_it_was_named(rows, activations, expected):
    x, weight = torch.randn(rows + 256, 256, device=DEVICE).bfloat16().split([rows, 256])
    weight = cutegemm.quantize(weight, "fp8_block")
    layer = cutegemm.nn.Linear.from_weight(weight, activations=activations, dtype=x.dtype)
    result = Projection.of(layer, x).after_kernel(as_operand(x), x.dtype, None)
    assert torch.equal(result, cutegemm.linear(x, weight, activations=expected))


def test_a_rotary_embedding_under_no_grad_is_fused():
    """Some releases of transformers have that decorator."""
    module = decoder("llama", torch.bfloat16).model.rotary_emb
    kind = type(module)
    module.__class__ = type(kind.__name__, (kind,), {"forward": torch.no_grad()(kind.forward)})
    rotary.fuse(module)
    assert isinstance(module, Fused)
