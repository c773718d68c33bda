"""Saving loses nothing, and loading accounts for everything."""

import json
import os
from copy import deepcopy

import pytest
import torch
from architectures import small_model
from exact import relative_error
from safetensors.torch import load_file, save_file
from tiny import (
    edit,
    llama,
    logits,
    logits_without_cutegemm,
    needs_transformers_5,
    saved,
    transformers,
)
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import cutegemm
from cutegemm import export, from_pretrained, quantize, quantize_model, summary
from cutegemm.nn import Linear

pytestmark = needs_transformers_5
FORMATS = ["fp8_tensor", "fp8_row", "fp8_block", "int8_row", "mxfp8", "nvfp4", "int4_group"]


def contents(folder):
    return {x.name: x.read_bytes() if x.is_file() else None for x in folder.iterdir()}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_a_plain_layer_cannot_take_stored_bits_for_values(format, assign):
    state, plain = Linear(128, 128, format=format).state_dict(), torch.nn.Linear(128, 128)
    before = plain.weight.clone()
    with pytest.raises(RuntimeError, match="size mismatch"):
        plain.load_state_dict(state, strict=False, assign=assign)
    assert torch.equal(plain.weight, before)


def test_a_model_that_was_quantised_in_part_is_saved_as_quantised(tmp_path):
    model = llama()
    quantize_model(model.model, "fp8_row")
    saved(model, tmp_path / "model")
    found = from_pretrained(tmp_path / "model").state_dict()
    assert all(torch.equal(found[name], x) for name, x in model.state_dict().items())
    assert logits_without_cutegemm([tmp_path / "model"], tmp_path / "logits") == [None]


@pytest.mark.parametrize("make", [llama, lambda seed: small_model("mixtral", seed)])
def test_a_distributed_checkpoint_has_the_state(make):
    model, other = (quantize_model(make(seed), "nvfp4") for seed in (0, 1))
    state = get_model_state_dict(model)
    assert state.keys() == model.state_dict().keys()
    set_model_state_dict(other, state)
    assert torch.equal(logits(other), logits(model))


@pytest.mark.parametrize(("format", "chosen"), [("int4_group", "fp8_row"), ("fp8_block", None)])
def test_a_state_dict_keeps_the_choice_of_activations(format, chosen, tmp_path):
    model = quantize_model(llama(), format, activations=chosen)
    save_file(
        {k: x.cpu().clone() for k, x in model.state_dict().items()}, tmp_path / "x.safetensors"
    )
    loaded = quantize_model(llama(1), weights=cutegemm.load(tmp_path / "x.safetensors"))
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("options", [{"format": "nvfp4"}, {"fp8_training": True}])
def test_a_given_state_dict_is_what_is_saved(options, tmp_path):
    model, other = (quantize_model(llama(seed), **options) for seed in (0, 1))
    before = logits(model)
    found = from_pretrained(saved(model, tmp_path, state_dict=other.state_dict())).state_dict()
    assert all(torch.equal(found[name].cpu(), x.cpu()) for name, x in other.state_dict().items())
    assert torch.equal(logits(model), before)


@torch.no_grad()
def test_two_models_from_one_load_share_nothing(tmp_path):
    weights = cutegemm.load(saved(quantize_model(llama(), "fp8_row"), tmp_path))
    first, second = (quantize_model(llama(1, "cpu"), weights=weights) for _ in range(2))
    before = deepcopy(second.state_dict())
    for parameter in first.parameters():
        parameter.zero_()
    assert all(torch.equal(x, before[name]) for name, x in second.state_dict().items())


def by_weights(folder):
    return quantize_model(llama(1), weights=cutegemm.load(folder))


def in_fp8(scale_name):
    def change(state):
        for name in [x for x in state if "proj" in x]:
            weight = quantize(state[name], "fp8_block")
            state[name] = weight.data
            state[name.replace(".weight", scale_name)] = weight.scale

    return change


@pytest.mark.parametrize("route", [from_pretrained, by_weights])
@pytest.mark.parametrize("config", [{}, {"quantization_config": {"quant_method": "fp8"}}])
@pytest.mark.parametrize("scale_name", [".factor_scale", ".weight.scale", ".scale_weight"])
def test_codes_with_an_unknown_scale_are_refused(scale_name, config, route, tmp_path):
    edit(saved(llama(), tmp_path), in_fp8(scale_name), **config)
    with pytest.raises(ValueError, match="scale"):
        route(tmp_path)


def without(text):
    return lambda state: [state.pop(x) for x in list(state) if text in x]


def with_a_third_layer(state):
    state |= {k.replace("layers.1", "layers.2"): x for k, x in state.items()}


@pytest.mark.parametrize("route", [from_pretrained, by_weights])
@pytest.mark.parametrize(
    "change", [without("layers.1."), without("0.mlp.up_proj"), without(".norm"), with_a_third_layer]
)
def test_a_checkpoint_that_does_not_fit_its_model_is_refused(change, route, tmp_path):
    edit(saved(llama(), tmp_path), in_fp8(".weight_scale_inv"))
    edit(tmp_path, change, quantization_config={"quant_method": "fp8"})
    with pytest.raises(ValueError, match=r"model\.(layers|norm)\."):
        route(tmp_path)


def test_experts_under_names_that_the_model_lacks_are_refused(tmp_path):
    def rename(state):
        for name in [x for x in state if ".experts." in x]:
            start, number, leaf, end = name.rsplit(".", 3)
            state[f"{start}.{leaf}_{number}.{end}"] = state.pop(name)

    export(quantize_model(small_model("qwen3_moe"), "fp8_row"), tmp_path)
    edit(tmp_path, rename)
    with pytest.raises(ValueError, match="experts"):
        from_pretrained(tmp_path)


def test_a_new_task_may_have_a_new_head(tmp_path):
    saved(quantize_model(llama(tied=False), "fp8_row"), tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert summary(model).formats == {"fp8_row": 14}


@torch.no_grad()
def test_layers_that_servers_join_are_exported_with_one_global_scale(tmp_path):
    model = llama()
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.mul_(0.13)
        layer.mlp.up_proj.weight.mul_(2.7)
    export(quantize_model(model, "nvfp4"), tmp_path)
    state, weights = load_file(tmp_path / "model.safetensors"), cutegemm.load(tmp_path)
    for parent, names in (("self_attn", "qkv"), ("mlp", ("gate", "up"))):
        names = [f"model.layers.1.{parent}.{x}_proj" for x in names]
        assert len({state[f"{x}.weight_global_scale"].item() for x in names}) == 1
        for name in names:
            values = model.get_submodule(name).operand.dequantize().cpu()
            torch.testing.assert_close(
                weights[f"{name}.weight"].dequantize(), values, atol=0, rtol=1e-6
            )


@torch.no_grad()
def test_fp8_layers_that_a_server_joins_can_all_take_the_largest_scale(tmp_path):
    model = llama()
    model.model.layers[0].self_attn.v_proj.weight.mul_(0.13)
    export(quantize_model(model, "fp8_tensor"), tmp_path)
    weights = [cutegemm.load(tmp_path)[f"model.layers.0.self_attn.{x}_proj.weight"] for x in "qkv"]
    scale = max(weight.scale for weight in weights)
    for values in (weight.dequantize() for weight in weights):
        again = (values / scale).to(torch.float8_e4m3fn).float() * scale
        assert relative_error(again, values.double()) < 1e-4  # only subnormal values can move


@pytest.mark.filterwarnings("ignore:compressed-tensors has no layout")
@pytest.mark.parametrize("skip", [[], ["experts"]])
@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text"])
def test_experts_in_16_bits_are_declared_so(name, skip, tmp_path):
    model = quantize_model(small_model(name), "fp8_row", skip=skip)
    export(model, tmp_path)
    ignore = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    state = load_file(tmp_path / "model.safetensors")
    stacks = {key.rpartition(".")[0] for key, x in state.items() if x.dim() == 3}
    assert stacks
    assert stacks <= set(ignore)


WRITERS = {"save": lambda model, path: model.save_pretrained(path), "export": export}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@pytest.mark.parametrize("sizes", [("1GB", "40KB"), ("40KB", "1GB"), ("20KB", "80KB")])
def test_a_save_replaces_the_model_that_was_there(sizes, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for seed, size in enumerate(sizes):
        saved(model := quantize_model(llama(seed), "nvfp4"), tmp_path, max_shard_size=size)
    assert relative_error(logits(from_pretrained(tmp_path)), logits(model)) < 0.01
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_an_export_leaves_the_source_alone(tmp_path):
    before = contents(saved(llama(), tmp_path, max_shard_size="100KB"))
    with pytest.raises(ValueError, match="another folder"):
        export(from_pretrained(tmp_path, "fp8_row"), tmp_path)
    assert contents(tmp_path) == before


@each_writer
def test_a_full_disk_leaves_the_folder_as_it_was(write, tmp_path):
    resource = pytest.importorskip("resource")
    before, model = contents(saved(llama(), tmp_path)), quantize_model(llama(1), "fp8_row")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(Exception, match="too large"):
            write(model, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


@each_writer
@pytest.mark.parametrize("failing", range(5))
def test_a_failure_among_the_renames_is_undone(write, failing, tmp_path, monkeypatch):
    before, calls, replace = contents(saved(llama(), tmp_path)), [], os.replace

    def flaky(source, target):
        calls.append(source)
        if len(calls) == failing + 1:
            raise KeyboardInterrupt
        replace(source, target)

    model = quantize_model(llama(1), "fp8_row")
    monkeypatch.setattr(os, "replace", flaky)
    with pytest.raises(KeyboardInterrupt):
        write(model, tmp_path)
    assert contents(tmp_path) == before


@each_writer
def test_a_path_that_is_a_file_is_refused(write, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(NotADirectoryError, match="Name a folder"):
        write(quantize_model(llama(), "fp8_row"), tmp_path / "file")
    assert contents(tmp_path) == {"file": b"mine"}
