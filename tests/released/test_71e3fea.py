"""What version 0.1.0 stored still opens, and what it offered is still there."""

import csv
import io
import json
import re
import warnings
from importlib import import_module
from pathlib import Path

import pytest
import torch
from released_interface import assert_signature_holds, public
from safetensors.torch import load_file

import cutegemm
from cutegemm import tune
from cutegemm.core import settings
from cutegemm.core.gpu import NAMED
from cutegemm.dispatch import choice, record
from cutegemm.migrations.state_dicts import upgrade_state_dict
from cutegemm.tools import precompile
from cutegemm.tools.cases import example

FOLDER = Path(__file__).with_name("71e3fea")
INTERFACE = json.loads((FOLDER / "interface.json").read_text())
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
TENSORS = load_file(FOLDER / "expected.safetensors")
X = TENSORS["x"]
# That release had these, but no release's docs show them.
UNDOCUMENTED = {"memo", "wrap", "fused", "weight_scale", "weight_scale_2", "input_amax"}


def assert_weight(weight, kind, name):
    if isinstance(weight, cutegemm.Quantized):
        declared = weight.inputs and weight.inputs.format
        found = [weight.format, list(weight.shape), weight.layout, weight.group_size, declared]
        values = (weight.T if weight.transposed else weight).dequantize().double()
    else:
        found, values = [str(weight.dtype), list(weight.shape)], weight.double()
    assert found == EXPECTED[kind][name]
    product = TENSORS["probe"].double() @ values.T
    torch.testing.assert_close(product, TENSORS[f"{kind}.{name}.weight"], rtol=1e-12, atol=1e-12)


def has_bits(new, old, key):
    """The notes have a new version, and the data is now 1-D."""
    return key.endswith(".quantization") or torch.equal(new.flatten(), old.flatten())


def small_model(format):
    up, head = torch.nn.Linear(256, 8), torch.nn.Linear(8, 8)
    model = torch.nn.Sequential()
    model.up, model.norm, model.lm_head = up, torch.nn.LayerNorm(8), head
    return cutegemm.quantize_model(model.bfloat16(), format) if format else model.bfloat16()


@torch.no_grad()
@pytest.mark.parametrize("name", EXPECTED["states"])
def test_state_dicts(name):
    path, is_plain = FOLDER / "states" / name, name in ("fp32", "bf16", "fp16")
    models = []
    for state in (torch.load(path.with_suffix(".pt")), load_file(path.with_suffix(".safetensors"))):
        models.append(small_model(name if is_plain else "fp8_row"))
        models[-1].load_state_dict(state)
        upgrade_state_dict(state)
        written = models[-1].state_dict()
        assert written.keys() == state.keys()
        assert all(has_bits(written[key], state[key], key) for key in state)
    weights = cutegemm.load(path.with_suffix(".safetensors"))
    assert_weight(weights["up.weight"], "states", name)
    if not is_plain:
        models.append(cutegemm.quantize_model(small_model(None), weights=weights))
    for model in models:
        assert_weight(model.up.operand, "states", name)
        assert torch.equal(model(X), TENSORS[f"states.{name}.output"])


@pytest.mark.parametrize("name", EXPECTED["quantized"])
def test_pickled_quantized_tensors(name):
    weight = torch.load(FOLDER / "quantized.pt", weights_only=False)[name]
    torch.save(weight, again := io.BytesIO())
    for each in (weight, torch.load(io.BytesIO(again.getvalue()), weights_only=False)):
        assert_weight(each, "quantized", name)
        result = cutegemm.linear(X, each.T if each.transposed else each)
        assert torch.equal(result, TENSORS[f"quantized.{name}.output"])


@torch.no_grad()
def test_pickled_layers():
    layers = torch.load(FOLDER / "module.pt", weights_only=False)
    stored = load_file(FOLDER / "module.safetensors")
    upgrade_state_dict(upgraded := dict(stored))
    assert layers.state_dict().keys() == upgraded.keys()
    assert all(has_bits(x, upgraded[key], key) for key, x in layers.state_dict().items())
    for _ in range(2):
        for name in ("block", "named", "adapted"):
            assert torch.equal(layers[name](X), TENSORS[f"module.{name}.output"])
        layers.load_state_dict(stored)


def test_every_row_of_a_tuned_table_is_chosen(monkeypatch):
    monkeypatch.setenv("CUTEGEMM_TUNED", str(FOLDER / "tuned.csv"))
    tune.main(["--check", str(FOLDER / "tuned.csv")])
    rows = csv.DictReader((FOLDER / "tuned.csv").read_text().splitlines())
    for row, gpu in zip(rows, EXPECTED["tuned"], strict=True):
        formats, shape = f"{row['format_a']}:{row['format_b']}", (int(row[x]) for x in "MNK")
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            plan = cutegemm.explain(*example(formats, *shape, "meta"), gpu=gpu)
        assert (plan.kernel, str(plan.config)) == (row["kernel"], row["config"])
        assert plan.source.startswith("your table")


@pytest.mark.parametrize(
    ("gpu", "formats", "kernel", "config"),
    [
        ("H100", "fp8_block", "triton_fallback.gemm", "128x128x128 warps=8 stages=4"),
        ("MI300X", "bf16", "triton_fallback.gemm", "16x64x64 warps=4 stages=2 split_k=8"),
        ("GB10", "mxfp4", "triton_fallback.gemm", "128x128x256 warps=8 stages=2"),
        ("RTX5090", "mxfp8:mxfp4", "sm120.weight_only", "128x16x128 swapped warps=8x1 stages=6"),
    ],
)
def test_configs_that_dispatch_no_longer_offers_are_translated(gpu, formats, kernel, config):
    usual = cutegemm.explain(*example(formats, 1, 4096, 4096, "meta"), gpu=gpu)
    plan = choice.stored(usual.problem, usual.gpu, kernel, config)
    assert config.startswith(f"{plan.config.tile_m}x{plan.config.tile_n}x")
    assert plan.config.split_k == (8 if "split_k" in config else 1)


def test_a_record_of_calls(capsys):
    tune.main(["--from", str(FOLDER / "calls.jsonl"), "--dry-run"])
    assert list(csv.DictReader(capsys.readouterr().out.splitlines())) == EXPECTED["record"]
    entries = record.read(FOLDER / "calls.jsonl")
    names = [precompile.builds_for_entry(entry, NAMED["H100"])[-1].name for entry in entries]
    assert len(names) == 11
    assert names[-4:] == ["sm90.grouped", "sm90.low_rank", "sm90.skinny", "sm90.skinny"]
    assert "sm90.quantize" in {x.name for x in precompile.builds_for_record(entries, NAMED["H100"])}


def test_names():
    for module, names in INTERFACE["names"].items():
        assert set(names) <= set(import_module(module).__all__)


@pytest.mark.parametrize(
    "name", [x for x in INTERFACE["signatures"] if x.rpartition(".")[2] not in UNDOCUMENTED]
)
def test_signatures(name):
    assert_signature_holds(name, INTERFACE["signatures"][name])


@pytest.mark.parametrize("name", INTERFACE["classes"])
def test_classes(name):
    weight = cutegemm.quantize(X, "nvfp4")
    layer = cutegemm.nn.Linear.from_weight(weight)
    instance = {
        "KernelUnavailableError": cutegemm.KernelUnavailableError("reason"),
        "LoRA": cutegemm.LoRA(X, X, 1.0),
        "Plan": cutegemm.explain(X, X.T),
        "Quantized": weight,
        "nn.Linear": layer,
        "nn.LoRALinear": cutegemm.nn.LoRALinear(layer, 8),
    }[name]
    released = INTERFACE["classes"][name]
    assert set(released["bases"]) <= {base.__name__ for base in public(name).__mro__[1:]}
    assert not [x for x in set(released["members"]) - UNDOCUMENTED if not hasattr(instance, x)]


@pytest.mark.parametrize("name", INTERFACE["ops"])
def test_op_schemas(name):
    """An op may gain arguments at the end, if they have defaults."""
    arguments, results = INTERFACE["ops"][name].split(") -> ")
    pattern = rf"{re.escape(arguments)}(, [^,=]+=[^,]+)*\) -> {re.escape(results)}"
    assert re.fullmatch(pattern, str(getattr(torch.ops.cutegemm, name).default._schema))


@pytest.mark.parametrize(
    ("format", "options", "label"),
    [
        ("fp8_block", {}, "float8_e4m3fn float32 fp8_block,usual,linear,T"),
        ("fp8_group", {"group_size": 64}, "float8_e4m3fn float32 fp8_group,64,linear,T"),
        ("nvfp4", {"layout": "swizzled"}, "float4_e2m1fn_x2 float8_e4m3fn nvfp4,usual,swizzled,T"),
        ("fp8_row", {}, "float8_e4m3fn float32 raw"),
    ],
)
def test_ops_take_the_arguments_that_exported_programs_hold(format, options, label):
    weight, x = cutegemm.quantize(X, format, **options), X.clone().requires_grad_()
    data, scale = weight.data.view(torch.uint8), weight.scale
    scale = scale.view(torch.uint8) if scale.itemsize == 1 else scale
    data, scale = (data.T, scale.T) if label.endswith("raw") else (data, scale)
    operands = x, None, None, "bfloat16 none raw", data, scale, weight.global_scale, label
    rest = None, None, None, True, None, torch.bfloat16, "fp32", False, None, None
    results = torch.ops.cutegemm.mm(*operands, *rest), cutegemm.mm(x, weight.T)
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in results))


def test_the_pytree_name_of_quantized():
    leaves, spec = torch.utils._pytree.tree_flatten(cutegemm.quantize(X, "fp8_group"))
    node = json.loads(torch.utils._pytree.treespec_dumps(spec))[1]
    assert (len(leaves), node["type"]) == (4, "cutegemm.Quantized")
    assert json.loads(node["context"]) == ["fp8_group", 128, False, False, None]


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        import_module(f"cutegemm.{command}").main(["--help"])
    assert set(INTERFACE["flags"][command]) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


@pytest.mark.parametrize("name", INTERFACE["kernels"])
def test_kernel_names(name):
    if case := INTERFACE["kernels"][name]:
        gpu, a, b, m = case
        operands = example(f"{a}:{b}", m, 1024, 1024, "meta")
        assert cutegemm.explain(*operands, gpu=gpu, kernel=name).kernel.startswith(name)
    else:
        with pytest.raises(ValueError, match=f"No kernel can serve .* {name}"):
            cutegemm.explain(X, X.T, gpu="H100", kernel=name)


def test_gpu_names():
    for name in INTERFACE["gpus"]:
        assert cutegemm.explain(X, X.T, gpu=name).gpu.name == name


@pytest.mark.parametrize(
    ("name", "value", "setting", "expected"),
    [
        ("CUTEGEMM_CACHE_DIR", "a", settings.cache_dir, Path("a")),
        ("XDG_CACHE_HOME", "a", settings.cache_dir, Path("a/cutegemm")),
        ("CUTEGEMM_RECORD", "a", settings.record_file, Path("a")),
        ("CUTEGEMM_TUNED", "a", settings.tuned_table, Path("a")),
        ("CUTEGEMM_SELF_CHECK", "0", settings.self_check, False),
        ("CUTEGEMM_STRICT", "1", settings.strict, True),
    ],
)
def test_environment_variables(name, value, setting, expected, monkeypatch, capsys):
    for each in INTERFACE["environment"]:
        monkeypatch.delenv(each, raising=False)
    monkeypatch.setenv(name, value)
    assert setting() == expected
    monkeypatch.setenv("CUTEGEMM_LOG", "1")
    settings.log("a message")
    assert "a message" in capsys.readouterr().err
