"""Loading, saving and exporting through transformers."""

import json
from copy import deepcopy

import pytest
import torch
from exact import DEVICE, relative_error
from tiny import (
    TOKENS,
    edit,
    gpt2,
    llama,
    logits,
    logits_without_cutegemm,
    needs_transformers_5,
    ours,
    saved,
    transformers,
)

import cutegemm
from cutegemm import dequantize_model, export, from_pretrained, quantize, quantize_model, summary
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.quantized import Inputs

pytestmark = needs_transformers_5
SCALED = [name for name, format in FORMATS.items() if format.scale_dtypes]


def by_config(folder, format=None, **options):
    own = {name: options.pop(name) for name in ("skip", "activations") if name in options}
    config, options = cutegemm.hf.Config(format, **own), {"device_map": DEVICE} | options
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, **options
    )


both_routes = pytest.mark.parametrize("route", [from_pretrained, by_config])


def reloaded(model, folder):
    """The plain model as transformers loads it, with its rotary buffers in FP32."""
    return type(model).from_pretrained(saved(model, folder)).to(DEVICE)


@both_routes
@pytest.mark.parametrize(("make", "format"), [*((llama, x) for x in SCALED), (gpt2, "nvfp4")])
def test_quantising_while_loading_then_saving(make, format, route, tmp_path):
    expected = logits(quantize_model(reloaded(make(), tmp_path / "plain"), format))
    model = route(tmp_path / "plain", format)
    assert (model.training, model.device.type) == (False, DEVICE)
    assert torch.equal(logits(model), expected)
    again = route(saved(model, tmp_path / "ours", max_shard_size="100KB"))
    assert summary(again).formats == summary(model).formats == {format: len(ours(model))}
    assert torch.equal(logits(again), expected)


def test_saving_after_quantize_model_keeps_each_layers_options(tmp_path):
    model = reloaded(llama(tied=False), tmp_path / "plain")
    quantize_model(model, "int8_row", activations="int8_row", skip=["mlp"])
    quantize_model(model, "fp8_block", group_size=64, skip=["self_attn", "down_proj"])
    folder = saved(model, tmp_path / "ours")
    for again in (from_pretrained(folder), type(model).from_pretrained(folder).to(DEVICE)):
        assert summary(again).formats == {"int8_row": 8, "fp8_block": 4}
        assert torch.equal(logits(again), logits(model))
    plain = reloaded(dequantize_model(again), tmp_path / "dequantised")
    assert "quantization_config" not in (tmp_path / "dequantised/config.json").read_text()
    assert torch.equal(logits(plain), logits(again))


def test_a_folder_that_the_first_release_saved(tmp_path):
    model = quantize_model(reloaded(llama(tied=False), tmp_path), "nvfp4")
    edit(tmp_path, lambda state: state.update({k: x.cpu() for k, x in model.state_dict().items()}))
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))


def test_without_cutegemm_a_saved_model_is_an_error(tmp_path):
    models = [quantize_model(make(), x) for make in (llama, gpt2) for x in ("fp8_row", "nvfp4")]
    folders = [saved(model, tmp_path / str(i)) for i, model in enumerate(models)]
    assert logits_without_cutegemm(folders, tmp_path / "logits.pt") == [None] * 4


EXPORTED = [x for x in SCALED if x != "fp8_group"]


def test_compressed_tensors_alone_loads_an_export(tmp_path):
    pytest.importorskip("compressed_tensors")
    plain = reloaded(llama(tied=False, kv_heads=4), tmp_path / "plain")
    models = [quantize_model(deepcopy(plain), x, activations=None) for x in EXPORTED]
    mixed = quantize_model(deepcopy(plain), "nvfp4", skip=["self_attn", "down_proj"])
    models.append(quantize_model(mixed, "fp8_row", skip="mlp", activations=None))
    count = len(models)
    for format, activations in ("fp8_block", "fp8_group"), ("int8_row", "int8_row"):
        models.append(quantize_model(deepcopy(plain), format, activations=activations))
    folders = [tmp_path / str(i) for i in range(len(models))]
    for model, folder in zip(models, folders, strict=True):
        export(model, folder)
    found = logits_without_cutegemm(folders, tmp_path / "logits.pt")
    for i, (model, theirs) in enumerate(zip(models, found, strict=True)):
        # compressed-tensors rounds activations in BF16, and so differently.
        assert relative_error(theirs.to(DEVICE), logits(model)) < (0.015 if i < count else 0.06), i


@both_routes
@pytest.mark.parametrize("format", EXPORTED)
def test_an_export_is_read_back(format, route, tmp_path):
    plain = reloaded(llama(kv_heads=4), tmp_path / "plain")
    model = quantize_model(plain, format, skip="layers.0.mlp")
    export(model, tmp_path / "exported")
    assert not hasattr(model.config, "quantization_config")
    again = route(tmp_path / "exported")
    assert ours(again) == ours(model)
    # NVFP4's global scale is stored as its reciprocal.
    assert relative_error(logits(again), logits(model)) <= (0.01 if format == "nvfp4" else 0)


@pytest.mark.parametrize("format", ["fp8_tensor", "nvfp4"])
def test_calibrated_activations_are_exported(format, tmp_path):
    model = quantize_model(llama(), format)
    for name in ours(model):
        weight = (layer := model.get_submodule(name)).operand
        weight.inputs = Inputs(format, torch.tensor(10.5, device=DEVICE))
        layer.set_weight(weight, torch.bfloat16)
    export(model, tmp_path)
    inputs = cutegemm.load(tmp_path)[f"{name}.weight"].inputs
    assert (inputs.format, inputs.amax.item()) == (format, 10.5)


def test_what_cannot_be_exported_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no quantised layer"):
        export(llama(), tmp_path)
    with pytest.raises(ValueError, match="is a Conv1D"):
        export(quantize_model(gpt2(), "fp8_row"), tmp_path)
    for format in ("fp8_group", "fp8_block"):  # K and V have only 64 rows
        with pytest.raises(ValueError, match=r'Servers .* "fp8_row"'):
            export(quantize_model(llama(), format), tmp_path)
    assert not list(tmp_path.iterdir())
    with pytest.warns(UserWarning, match="needs a calibrated scale for nvfp4"):
        export(quantize_model(llama(), "nvfp4", activations="nvfp4"), tmp_path)


CONVENTIONS = {
    "fp8": ("fp8_block", lambda w: {"": w.data, "_scale_inv": w.scale}),
    "modelopt": (
        "nvfp4",
        lambda w: {"": w.data.view(torch.uint8), "_scale": w.scale, "_scale_2": w.global_scale},
    ),
}


def in_convention(method, names="proj"):
    format, tensors = CONVENTIONS[method]

    def change(state):
        for name in [name for name in state if names in name]:
            state |= {name + k: x for k, x in tensors(quantize(state[name], format)).items()}

    return change


@both_routes
@pytest.mark.parametrize("method", CONVENTIONS)
def test_a_published_convention_with_cache_scales(method, route, tmp_path):
    plain = reloaded(llama(), tmp_path)
    format, state = CONVENTIONS[method][0], plain.state_dict()
    weights = {name: quantize(x, format) if "proj" in name else x for name, x in state.items()}
    expected = logits(quantize_model(plain, weights=weights))
    scales = {f"model.layers.0.self_attn.{x}_proj.{x}_scale": torch.ones(1) for x in "kv"}
    edit(tmp_path, in_convention(method), quantization_config={"quant_method": method})
    edit(tmp_path, lambda state: state.update(scales))
    model = route(tmp_path)
    assert torch.equal(logits(model), expected)
    with pytest.raises(ValueError, match="Leave out the format"):
        route(tmp_path, "int8_row")
    file = tmp_path / "model.safetensors"
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert torch.equal(logits(model), expected)


def test_each_layer_has_the_scheme_that_its_group_declares(tmp_path):
    model = quantize_model(reloaded(llama(), tmp_path / "plain"), "fp8_row", activations=None)
    with pytest.warns(UserWarning, match="second time"):
        quantize_model(model, "int8_row", activations="int8_row", skip=["mlp", "o_proj"])
    for layer in model.model.layers:
        layer.self_attn.q_proj.activations = None
    export(model, tmp_path / "exported")
    again = from_pretrained(tmp_path / "exported")
    assert torch.equal(logits(again), logits(model))
    assert again.model.layers[0].mlp.up_proj.operand.inputs.format == "none"
    assert torch.equal(logits(from_pretrained(saved(again, tmp_path / "ours"))), logits(model))


@pytest.mark.parametrize("with_embedding", [False, True])
def test_an_fp8_head_that_is_tied_to_the_embedding(with_embedding, tmp_path):
    model = reloaded(llama(), tmp_path)
    head = quantize(model.lm_head.weight.detach().cpu(), "fp8_block")

    def change(state):
        state |= {"lm_head.weight": head.data, "lm_head.weight_scale_inv": head.scale}
        if not with_embedding:
            del state["model.embed_tokens.weight"]

    edit(tmp_path, change, quantization_config={"quant_method": "fp8"})
    for again in (
        from_pretrained(tmp_path),
        quantize_model(llama(1), weights=cutegemm.load(tmp_path)),
    ):
        assert 0 < relative_error(logits(again), logits(model)) < 0.08


@both_routes
@pytest.mark.parametrize("source", ["plain", "ours"])
def test_a_device_map_with_the_disk(source, route, tmp_path):
    model = route(saved(llama(), tmp_path / "plain"), "nvfp4")
    saved(model, tmp_path / "ours")
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], DEVICE)
    places |= {"lm_head": DEVICE, "model.layers.0": "cpu", "model.layers.1": "disk"}
    spread = route(tmp_path / source, "nvfp4", device_map=places, offload_folder=tmp_path / "disk")
    assert spread.model.layers[1].mlp.up_proj.weight.is_meta
    unfused = from_pretrained(tmp_path / "ours", fuse=False)  # offloading's hooks rule fusions out
    unfused.set_attn_implementation("cutegemm")
    unfused.model.norm = model.model.norm  # which is not offloaded, and so stays fused
    assert torch.equal(logits(spread), logits(unfused))
    with pytest.warns(UserWarning, match="offloaded modules"):
        saved(spread, tmp_path / "again")
    export(spread, tmp_path / "exported")
    assert torch.equal(logits(route(tmp_path / "again")), logits(model))
    assert relative_error(logits(route(tmp_path / "exported")), logits(model)) < 0.01


def test_an_automatic_device_map_counts_quantised_bytes(tmp_path):
    folder, place = saved(llama(), tmp_path), 0 if DEVICE == "cuda" else "cpu"
    memory = {place: summary(llama()).nbytes * 2 // 3}
    model = from_pretrained(folder, "nvfp4", device_map="auto", max_memory=memory)
    assert torch.equal(logits(model), logits(from_pretrained(folder, "nvfp4")))


def test_another_head_on_a_saved_model(tmp_path):
    model = from_pretrained(saved(llama(), tmp_path / "plain"), "nvfp4")
    base = transformers.AutoModel.from_pretrained(saved(model, tmp_path / "ours")).to(DEVICE)
    assert torch.equal(base(TOKENS)[0], model.model(TOKENS)[0])
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "ours")
    assert torch.equal(classifier.to(DEVICE).model(TOKENS)[0], base(TOKENS)[0])
    assert classifier.score.weight.requires_grad


def test_bad_input_names_the_fix(tmp_path):
    folder = saved(llama(), tmp_path / "plain", max_shard_size="300KB")
    with pytest.raises(ValueError, match="Unknown format 'fp9'"):
        from_pretrained(folder, "fp9")
    with pytest.raises(ValueError, match="skip='dwon_proj' matches no linear layer"):
        from_pretrained(folder, "fp8_row", skip="dwon_proj")
    with pytest.raises(ValueError, match="does not pair with a weight that is fp8_row"):
        from_pretrained(folder, "fp8_row", activations="int8_row")
    with pytest.warns(UserWarning, match="has no quantised weights. Name a format"):
        assert not ours(from_pretrained(folder))
    index = json.loads((path := folder / "model.safetensors.index.json").read_text())
    index["weight_map"]["absent.weight"] = index["weight_map"]["model.norm.weight"]
    path.write_text(json.dumps(index))
    for load in (cutegemm.load, from_pretrained):
        with pytest.raises(ValueError, match=r"The index names absent\.weight"):
            load(folder)
    path.unlink()
    sorted(folder.glob("*.safetensors"))[1].unlink()
    with pytest.raises(FileNotFoundError, match=r"00002-of-\d+\.safetensors is missing"):
        cutegemm.load(folder)


@pytest.mark.parametrize("lacking", ["weight_scale_inv", "weight"])
def test_a_lacking_tensor_is_an_error(lacking, tmp_path):
    edit(saved(llama(), tmp_path), in_convention("fp8"))
    edit(tmp_path, lambda state: state.pop(f"model.layers.1.mlp.up_proj.{lacking}"))
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight"):
        from_pretrained(tmp_path)


def test_a_layer_whose_k_does_not_fit_stays_in_16_bits(tmp_path):
    model = llama()
    model.config.intermediate_size = 200
    folder = saved(type(model)(model.config), tmp_path)
    with pytest.warns(
        UserWarning, match="down_proj.weight, because mxfp4 needs K to be a multiple"
    ):
        assert summary(from_pretrained(folder, "mxfp4")).formats == {"mxfp4": 12}


def test_a_scheme_that_is_not_read_is_refused(tmp_path):
    edit(saved(llama(), tmp_path), len, quantization_config={"quant_method": "rotated"})
    with pytest.raises(ValueError, match="names the scheme 'rotated', which is not read"):
        from_pretrained(tmp_path, "fp8_row")
