"""Mixtures of experts through transformers."""

import pickle
from copy import deepcopy

import pytest
import torch
from architectures import DECODERS, small
from exact import DEVICE, relative_error
from safetensors.torch import load_file
from tiny import (
    TOKENS,
    logits,
    logits_without_cutegemm,
    needs_transformers_5,
    ours,
    replace_weights,
    transformers,
)

import cutegemm
from cutegemm import dequantize_model, export, from_pretrained, quantize, quantize_model, summary
from cutegemm.nn.experts import Experts

pytestmark = [needs_transformers_5, pytest.mark.filterwarnings("ignore:.*stays unquantised")]

OPTIONS = DECODERS | {"llama4_text": {"intermediate_size_mlp": 128, "num_experts_per_tok": 1}}
MODELS = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text"]


def plain_model(name, folder, **sizes):
    """Its experts matter to the logits, and each token takes all of them, so no routing flips."""
    torch.manual_seed(0)
    config = small(name, **{"num_experts_per_tok": 4} | OPTIONS[name] | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, x in model.named_parameters():
        if "experts" in key:
            x.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder).to(DEVICE)


def stacks(model):
    return {k: x for k, x in model.named_parameters() if x.dim() == 3}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_experts_are_quantised_saved_and_restored(name, tmp_path):
    plain = plain_model(name, tmp_path / "plain")
    model = quantize_model(deepcopy(plain), "mxfp4")
    got = logits(model)
    assert ours(model, Experts)
    assert summary(model).quantized_fraction > 0.7
    for key, x in stacks(model).items():
        assert isinstance(x, cutegemm.nn.QuantizedWeight)
        assert relative_error(x.dequantize(), plain.get_parameter(key)) < 0.13

    restored = dequantize_model(deepcopy(model))
    assert [type(x) for x in restored.modules()] == [type(x) for x in plain.modules()]
    assert relative_error(got, logits(restored)) < 0.02

    model.save_pretrained(tmp_path / "saved")
    other = quantize_model(deepcopy(plain), "int8_row")
    other.load_state_dict(model.state_dict())
    for each in (
        from_pretrained(tmp_path / "plain", "mxfp4"),
        from_pretrained(tmp_path / "saved"),
        quantize_model(deepcopy(plain), weights=cutegemm.load(tmp_path / "saved")),
        pickle.loads(pickle.dumps(model)).to("cpu").to(DEVICE),
        other,
    ):
        assert summary(each).formats == summary(model).formats
        assert torch.equal(logits(each), got)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
@torch.no_grad()
def test_a_module_of_experts_compiles_to_one_graph(name, tmp_path):
    model = quantize_model(plain_model(name, tmp_path), "fp8_row").bfloat16()
    module, x = model.get_submodule(ours(model, Experts)[0]), torch.randn(24, 64, device=DEVICE)
    inputs = x.bfloat16(), TOKENS[:2].T % 4, x[:, :2]
    torch.compiler.reset()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*inputs), module(*inputs))


@pytest.mark.parametrize("route", ["cpu_offload", "disk"])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_offloaded_experts(name, route, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = quantize_model(plain_model(name, tmp_path / "plain"), "int4_group")
    expected = logits(model)
    if route == "cpu_offload":
        model = accelerate.cpu_offload(model, torch.device(DEVICE))
    else:
        parts = "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"
        places = dict.fromkeys(parts, DEVICE if DEVICE == "cpu" else 0) | {"model.layers.1": "disk"}
        model = from_pretrained(
            tmp_path / "plain", "int4_group", device_map=places, offload_folder=tmp_path / "away"
        )
    assert any(x.is_meta for x in stacks(model).values())
    assert torch.equal(logits(model), expected)


def test_skip_and_a_k_that_does_not_fit(tmp_path):
    plain = plain_model("mixtral", tmp_path)
    for model in (
        quantize_model(deepcopy(plain), "nvfp4", skip="layers.0.mlp.experts"),
        from_pretrained(tmp_path, "nvfp4", skip="layers.0.mlp.experts"),
    ):
        assert ours(model, Experts) == ["model.layers.1.mlp.experts"]
        assert "named in skip: model.layers.0.mlp.experts.gate_up_proj" in str(summary(model))
    odd = transformers.AutoModelForCausalLM.from_config(small("mixtral", intermediate_size=40))
    assert "nvfp4 needs K to be a multiple of 16" in str(summary(quantize_model(odd, "nvfp4")))


@pytest.mark.parametrize(
    ("name", "format"),
    [
        *(("mixtral", x) for x in ("fp8_tensor", "fp8_block", "nvfp4", "int4_group")),
        *(("deepseek_v3", "fp8_block"), ("qwen3_moe", "mxfp4")),
    ],
)
def test_an_export_has_a_tensor_for_each_expert(name, format, tmp_path):
    blocks = {"mixtral": {"head_dim": 64}}.get(
        name, {"q_lora_rank": 128, "moe_intermediate_size": 128}
    )
    plain = plain_model(name, tmp_path / "plain", **blocks if format == "fp8_block" else {})
    if "fp8" in format:
        with pytest.raises(ValueError, match='activations="auto"'):
            export(quantize_model(deepcopy(plain), format, activations=None), tmp_path / "refused")
    model = quantize_model(plain, format, group_size=32 if "int4" in format else None)
    export(model, tmp_path / "exported")
    before, after = (load_file(tmp_path / x / "model.safetensors") for x in ("plain", "exported"))
    layers = [
        {k.rpartition(".")[0] for k in state if ".experts." in k} for state in (before, after)
    ]
    assert layers[0] == layers[1]
    again = from_pretrained(tmp_path / "exported")
    assert ours(again, Experts) == ours(model, Experts)
    for key, x in stacks(again).items():
        assert relative_error(x.float(), model.get_parameter(key).float()) < 1e-6


def test_compressed_tensors_alone_loads_exported_experts(tmp_path):
    pytest.importorskip("compressed_tensors")
    pytest.importorskip("transformers", "5.17")  # 5.12 does not read quantised experts
    models, folders = [], [tmp_path / x for x in ("mixtral", "qwen3_moe", "gpt_oss")]
    for folder, format in zip(folders, ("int4_group", "int8_row", "fp8_row"), strict=True):
        plain = plain_model(folder.name, tmp_path / "plain" / folder.name)
        group = 32 if "int4" in format else None
        models.append(quantize_model(plain, format, activations=None, group_size=group))
    export(models[0], folders[0])
    export(models[1], folders[1])
    with pytest.warns(UserWarning, match="exported in 16 bits"):
        export(models[2], folders[2])
    found = logits_without_cutegemm(folders, tmp_path / "logits.pt")
    for model, theirs in zip(models, found, strict=True):
        assert relative_error(theirs.to(DEVICE), logits(model)) < 0.02


def rewritten(folder, change, config):
    """Replaces each expert's weight in a folder by the tensors that `change` gives for it."""
    state = load_file(folder / "model.safetensors")
    for key in [key for key in state if ".experts." in key and not key.endswith("bias")]:
        state |= change(key, state.pop(key))
    replace_weights(folder, state)
    stored = transformers.AutoConfig.from_pretrained(folder)
    stored.quantization_config = config
    stored.save_pretrained(folder)


@torch.no_grad()
def test_gpt_oss_keeps_its_mxfp4_blocks(tmp_path):
    plain = plain_model("gpt_oss", tmp_path)

    def as_blocks(key, x):
        weight = quantize(x.mT, "mxfp4")
        plain.get_parameter(key).copy_(weight.dequantize().mT)
        blocks = weight.data.view(torch.uint8).unflatten(-1, (-1, 16))
        return {f"{key}_blocks": blocks, f"{key}_scales": weight.scale.view(torch.uint8)}

    rewritten(tmp_path, as_blocks, {"quant_method": "mxfp4"})
    model = from_pretrained(tmp_path)
    assert summary(model).formats == {"mxfp4": 4}
    assert relative_error(logits(model), logits(plain)) < 0.02


def test_experts_with_global_scales_of_their_own_keep_their_values(tmp_path):
    plain = plain_model("mixtral", tmp_path)

    def as_modelopt(key, x):
        weight = quantize(x, "nvfp4")
        parts = weight.data.view(torch.uint8), weight.scale, weight.global_scale
        return dict(zip((key, f"{key}_scale", f"{key}_scale_2"), parts, strict=True))

    rewritten(tmp_path, as_modelopt, {"quant_method": "modelopt"})
    model = from_pretrained(tmp_path)
    assert summary(model).formats == {"nvfp4": 4}
    for key, x in stacks(model).items():
        assert 0.05 < relative_error(x.detach(), plain.get_parameter(key).detach()) < 0.1


def test_warmup_covers_experts(tmp_path, monkeypatch):
    monkeypatch.setattr("cutegemm.models.warmup.build_all", lambda *_, **__: None)
    monkeypatch.setattr("cutegemm.models.warmup.MOST_ROWS", 64)
    for name, format in (("mixtral", "fp8_block"), ("gpt_oss", "mxfp4")):
        model = quantize_model(plain_model(name, tmp_path / name), format)
        kernels = {plan.kernel for plan in cutegemm.warmup(model, gpu="H100")}
        assert ("sm90.grouped" if "fp8" in format else "sm90.grouped_weight_only") in kernels


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("adapts_first", [False, True])
def test_lora_on_quantised_experts_keeps_no_16_bit_stack(name, adapts_first, tmp_path):
    peft = pytest.importorskip("peft")
    model = plain_model(name, tmp_path).bfloat16()
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False)
    model = model if adapts_first else quantize_model(model, "int8_row", fuse=False)
    model = peft.get_peft_model(model, config)
    model.add_adapter("second", config)
    model.base_model.set_adapter(["default", "second"])
    model = quantize_model(model, "int8_row", fuse=False) if adapts_first else model
    sizes, saved = {x.numel() for x in stacks(model).values()}, []

    def note(x):
        saved.append(x.dim() == 3 and x.is_floating_point() and x.numel() in sizes)
        return x

    def gradients(model):
        adapters = [x for key, x in model.named_parameters() if "lora_" in key]
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            loss = model(TOKENS[:3, :7], labels=TOKENS[:3, :7]).loss
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, adapters)]).double()

    found = gradients(model)
    assert not any(saved)
    assert relative_error(found, gradients(dequantize_model(model))) < 0.05
    assert any(saved)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("recipe", [True, "mxfp8"])
def test_experts_train_in_fp8(name, recipe, tmp_path):
    def gradients(model):
        loss = model(TOKENS, labels=TOKENS).loss
        return torch.autograd.grad(loss, list(stacks(model).values()))

    plain = plain_model(name, tmp_path)
    converted = quantize_model(deepcopy(plain), fp8_training=recipe, skip="self_attn")
    loaded = from_pretrained(tmp_path, fp8_training=recipe, skip="self_attn")
    for right, found, same in zip(*map(gradients, (plain, converted, loaded)), strict=True):
        assert 0.01 < relative_error(found, right.double()) < 0.15
        assert torch.equal(found, same)
    assert converted.state_dict().keys() == plain.state_dict().keys()
    assert torch.equal(logits(dequantize_model(converted)), logits(plain))
