"""What version 0.1.1 stored still opens, and what its manual showed is still there."""

import copy
import json
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from released_interface import assert_signature_holds
from safetensors.torch import load_file
from tiny import transformers

import cutegemm
import cutegemm.hf
from cutegemm import tune
from cutegemm.core.gpu import NAMED
from cutegemm.dispatch import record
from cutegemm.migrations.tables import RETIRED_TILES
from cutegemm.nn import Linear, QuantizedWeight, fusion
from cutegemm.tools import precompile
from cutegemm.tools.cases import example

FOLDER = Path(__file__).with_name("6590017")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
TENSORS = load_file(FOLDER / "expected.safetensors")
X = TENSORS["x"]


def unpickle(name):
    return torch.load(FOLDER / "pickles" / f"{name}.pt", weights_only=False)


def assert_weight(weight, name):
    declared = weight.inputs and weight.inputs.format
    found = [weight.format, list(weight.shape), weight.layout, weight.group_size, declared]
    assert found == EXPECTED["states"][name]
    assert torch.equal(weight.dequantize(), TENSORS[f"layers.{name}.weight"])


@torch.no_grad()
def assert_layers(layers):
    for name in EXPECTED["states"]:
        assert_weight(layers[name].operand, name)
        x = X[:, : layers[name].in_features]
        assert torch.equal(layers[name](x), TENSORS[f"layers.{name}.output"])


@torch.no_grad()
def assert_model(model, name):
    weights = {k: x for k, x in model.named_parameters() if isinstance(x, QuantizedWeight)}
    assert len(weights) == sum(EXPECTED["folders"][name].values())
    for key, weight in weights.items():
        torch.testing.assert_close(weight.float().double().sum(-1), TENSORS[f"models.{name}.{key}"])
    # torch's own BF16 kernels round differently from one CPU to another.
    fused = model(TENSORS["tokens"]).logits
    fusion.fuse(model)  # the release had no fused decoder layer, which rounds less often
    logits = model(TENSORS["tokens"]).logits
    assert (fused - logits).norm() < 0.04 * logits.norm()
    torch.testing.assert_close(logits, TENSORS[f"models.{name}.logits"], rtol=0.02, atol=0.02)


def layers_to_fill(format):
    sizes = {name: kind[1][::-1] for name, kind in EXPECTED["states"].items()}
    layers = {name: Linear(*size, dtype=X.dtype, format=format) for name, size in sizes.items()}
    # This release's state dicts do not hold the activations that a layer was given.
    weight = cutegemm.quantize(torch.ones(8, 128), "mxfp4")
    layers["int4_fp8_inputs"] = Linear.from_weight(weight, X[0, :8].clone(), activations="fp8_row")
    return torch.nn.ModuleDict(layers)


@pytest.mark.parametrize("format", [None, "fp8_row"])
@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_state_dicts_of_layers(suffix, format):
    read, layers = torch.load if suffix == ".pt" else load_file, layers_to_fill(format)
    layers.load_state_dict(read(FOLDER / f"states/layers{suffix}"))
    assert_layers(layers)
    again = layers_to_fill(format)
    again.load_state_dict(layers.state_dict())
    assert_layers(again)


def test_load_reads_a_state_dict():
    weights = cutegemm.load(FOLDER / "states/layers.safetensors")
    for name in EXPECTED["states"]:
        assert_weight(weights[f"{name}.weight"], name)


@pytest.mark.parametrize("name", EXPECTED["folders"])
def test_state_dicts_of_models(name):
    config = transformers.AutoConfig.from_pretrained(FOLDER / "folders" / name)
    activations = vars(config).pop("quantization_config")["activations"]
    plain = transformers.AutoModelForCausalLM.from_config(config).eval()
    path = FOLDER / f"states/{name}.safetensors"
    filled = cutegemm.quantize_model(
        copy.deepcopy(plain), weights=cutegemm.load(path), activations=activations
    )
    assert_model(filled, name)
    other = cutegemm.quantize_model(plain, "mxfp4", activations=activations)
    other.load_state_dict(load_file(path))
    assert_model(other, name)


@pytest.mark.parametrize("name", EXPECTED["folders"])
def test_saved_folders(name):
    folder = FOLDER / "folders" / name
    for model in (
        cutegemm.from_pretrained(folder, device="cpu"),
        transformers.AutoModelForCausalLM.from_pretrained(folder),
    ):
        assert cutegemm.summary(model).formats == EXPECTED["folders"][name]
        assert_model(model, name)


@torch.no_grad()
def test_pickled_layers():
    for layers in (unpickle("layers"), copy.deepcopy(unpickle("layers"))):
        assert_layers(layers)
        for name in ("trained", "adapted"):
            assert torch.equal(layers[name](X), TENSORS[f"layers.{name}.output"])


def test_pickled_tensors():
    found, values = unpickle("tensors"), TENSORS["layers.int4_zero_points.weight"].bfloat16()
    for name, weight in found["quantized"].items():
        assert_weight(weight, name)
    assert_weight(found["transposed"].T, "mxfp4")
    views = {"": values, ".T": values.T, "[2:6]": values[2:6], "[::2, 3]": values[::2, 3]}
    for view, expected in views.items():
        assert isinstance(found[f"weight{view}"], QuantizedWeight)
        assert torch.equal(found[f"weight{view}"].clone(), expected)


@torch.no_grad()
def test_a_pickled_model_keeps_its_fusions():
    model = unpickle("llama")
    mlp, saved = model.model.layers[0].mlp, cutegemm.from_pretrained(FOLDER / "folders/llama")
    assert type(mlp) is type(saved.model.layers[0].mlp)
    assert type(mlp) is not transformers.models.llama.modeling_llama.LlamaMLP
    assert torch.equal(mlp(X[:, :32]), TENSORS["programs.fused_mlp.0"])
    for key, parameter in saved.cpu().named_parameters():
        assert torch.equal(model.get_parameter(key), parameter)


@torch.no_grad()
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_pickled_experts(name):
    result = unpickle(f"{name}_experts")(X[:, :32], TENSORS["ids"], TENSORS["gates"])
    assert torch.equal(result, TENSORS[f"experts.{name}.output"])


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("name", EXPECTED["programs"])
def test_exported_programs(name):
    program = torch.export.load(FOLDER / f"programs/{name}.pt2")
    gradient = TENSORS.get(f"programs.{name}.gradient")
    x = X.clone().requires_grad_(gradient is not None)
    more = [unpickle("tensors")["quantized"]["int4_zero_points"]] * (name == "quantized_input")
    with torch.set_grad_enabled(x.requires_grad):
        results = program.module()(x, *more)
    for index, result in enumerate(results):
        assert torch.equal(result, TENSORS[f"programs.{name}.{index}"]), index
    if gradient is not None:
        total = sum(y.float().sum() for y in results if y.requires_grad)
        assert torch.equal(torch.autograd.grad(total, x)[0], gradient)


def test_every_row_of_a_tuned_table_is_chosen(monkeypatch):
    monkeypatch.setenv("CUTEGEMM_TUNED", str(FOLDER / "tuned.csv"))
    tune.main(["--check", str(FOLDER / "tuned.csv")])
    for gpu, formats, m, kernel, config in EXPECTED["tuned"]:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            plan = cutegemm.explain(*example(formats, m, 4096, 4096, "meta"), gpu=gpu)
        assert (plan.kernel, str(plan.config)) == (kernel, config)


@pytest.mark.parametrize("tile", sorted(RETIRED_TILES))
def test_a_row_with_a_retired_tile_gets_the_cost_models_choice(tile, tmp_path, monkeypatch):
    operands = example("fp8_block", 160, 4096, 4096, "meta")
    usual, table = cutegemm.explain(*operands, gpu="H100"), tmp_path / "tuned.csv"
    header = (FOLDER / "tuned.csv").read_text().splitlines()[0]
    key = "1,sm90,132,160,4096,4096,fp8_group,fp8_block,bfloat16,False,"
    table.write_text(f"{header}\n{key},sm90.skinny,{tile} split_k=2,1,1,1,0,improved,2,\n")
    monkeypatch.setenv("CUTEGEMM_TUNED", str(table))
    tune.main(["--check", str(table)])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert cutegemm.explain(*operands, gpu="H100").config == usual.config


def test_a_record_of_calls(capsys):
    tune.main(["--from", str(FOLDER / "calls.jsonl"), "--dry-run"])
    assert capsys.readouterr().out.splitlines() == EXPECTED["record"]["shapes"]
    entries = record.read(FOLDER / "calls.jsonl")
    assert [entry.problem.op for entry in entries] == EXPECTED["record"]["ops"]
    names = {build.name for build in precompile.builds_for_record(entries, NAMED["H100"])}
    assert names >= {"sm90.quantize", "sm90.weight_only", "sm90.grouped_weight_only"}


@pytest.mark.parametrize("heads", [3, 6, 12])
def test_recorded_attention_is_built_for_any_number_of_heads(heads):
    (entry,) = (x for x in record.read(FOLDER / "calls.jsonl") if x.problem.op == "attention")
    wide = entry._replace(problem=replace(entry.problem, head_dim=256))
    q, k = (torch.empty(1, 9, x, 256, dtype=torch.bfloat16, device="meta") for x in (heads, 1))
    plan = cutegemm.explain(cutegemm.attention, q, k, k, causal=True, window=4, gpu="H100")
    assert plan.builds()[-1] in precompile.builds_for_record([wide], NAMED["H100"])


@pytest.mark.parametrize("name", EXPECTED["signatures"])
def test_signatures(name):
    assert_signature_holds(name, EXPECTED["signatures"][name])
