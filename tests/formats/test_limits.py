"""Files that are malformed, too large, or that point outside their folder."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import cutegemm
from cutegemm import tune
from cutegemm.dispatch import record, table
from cutegemm.formats import reading
from cutegemm.tools.sweep import results

INDEX = "model.safetensors.index.json"
NESTED = "[" * 100_000 + "]" * 100_000


def write_weight(path):
    path.parent.mkdir(exist_ok=True)
    weight = cutegemm.quantize(torch.ones(128, 128), "fp8_row")
    save_file({"up_proj.weight": weight.data, "up_proj.weight_scale": weight.scale}, path)
    return path


def write_index(folder, shard):
    folder.mkdir(exist_ok=True)
    names = dict.fromkeys(["up_proj.weight", "up_proj.weight_scale"], shard)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": names}))
    (folder / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 0}')


@pytest.mark.parametrize("read", [cutegemm.load, cutegemm.from_pretrained])
@pytest.mark.parametrize("shard", ["../private/model.safetensors", "a/../../private/x", None])
def test_an_index_cannot_name_a_file_outside_its_folder(shard, read, tmp_path):
    if read is cutegemm.from_pretrained:
        pytest.importorskip("transformers", "5.0")
    private = write_weight(tmp_path / "private/model.safetensors")
    write_index(tmp_path / "model", shard or str(private))
    with pytest.raises(ValueError, match=r"index\.json.*folder"):
        read(tmp_path / "model")


def test_the_links_of_the_hubs_cache_are_followed(tmp_path):
    write_index(tmp_path / "snapshot", "a.safetensors")
    (tmp_path / "snapshot/a.safetensors").symlink_to(write_weight(tmp_path / "blobs/1234"))
    assert cutegemm.load(tmp_path / "snapshot")["up_proj.weight"].format == "fp8_row"


def test_a_name_that_claims_endless_shards(tmp_path):
    write_weight(tmp_path / "model-00001-of-9999999999.safetensors")
    with pytest.raises(ValueError, match="limit of 99,999"):
        cutegemm.load(tmp_path)


def group(targets):
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    groups = {"group_0": {"targets": targets, "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (group(["re:*.up_proj"]), r"targets.*up_proj"),
        (group([f"re:{i}" for i in range(2000)]), "1024 patterns"),
        ({"quant_method": "fp8", "weight_block_size": [0, 0]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
    ],
)
def test_an_error_in_a_config_names_the_file_and_the_key(config, message, tmp_path):
    write_weight(tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    with pytest.raises(ValueError, match=rf"config\.json.*{message}"):
        cutegemm.load(tmp_path)


def load_folder(path):
    write_weight(path.parent / "model.safetensors")
    return cutegemm.load(path.parent)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("config.json", load_folder),
        (INDEX, lambda path: cutegemm.load(path.parent)),
        ("calls.jsonl", record.read),
        ("sweep.json", results.load),
        ("tuned.csv", table.read),
    ],
)
@pytest.mark.parametrize("fault", ["nested", "huge"])
def test_every_reader_names_its_file(name, read, fault, tmp_path):
    with (tmp_path / name).open("w") as file:
        file.write(NESTED) if fault == "nested" else file.truncate(2**40)
    with pytest.raises(ValueError, match=name + ".*limit of" * (fault == "huge")):
        read(tmp_path / name)


def test_a_file_of_just_the_limit_is_read(tmp_path):
    (tmp_path / "file").write_bytes(content := b"x" * 2 * reading.MIB)
    assert reading.read_bytes(tmp_path / "file", len(content)) == content


@pytest.mark.parametrize(
    ("key", "value"), [("m", -1), ("k", "64"), ("n", 1.5), ("out_strides", [1]), ("a", 3)]
)
def test_a_record_with_a_wrong_field(key, value, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTEGEMM_RECORD", str(path := tmp_path / "calls"))
    cutegemm.mm(*torch.empty(2, 64, 64, device="meta"))
    entry = json.loads(path.read_text())
    entry["problem"][key] = value
    path.write_text(json.dumps(entry))
    with pytest.raises(ValueError, match=f"calls, line 1, .*{key} cannot be"):
        record.read(path)


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("--shapes", "\n" * 6_000_000 + "M,N,K\n1,8,8", "limit of 1,049,600 lines"),
        (
            "--model",
            '{"model_type": "mixtral", "num_local_experts": 1000000000}',
            "limit of 16,384",
        ),
        ("--model", '{"text_config": {"num_hidden_layers": 1000000000}}', "limit of 1,024"),
    ],
    ids=["blank lines", "experts", "layers"],
)
def test_the_tuner_names_its_limit(flag, content, message, tmp_path, capsys):
    (tmp_path / "input").write_text(content)
    with pytest.raises(SystemExit, match="1"):
        tune.main([flag, str(tmp_path / "input"), "--dry-run"])
    assert message in capsys.readouterr().err


PROGRAM = """
import faulthandler, os, signal, torch
from torch.nn.modules import module
faulthandler.enable()
hooks = lambda: [bool(x) for name, x in vars(module).items() if name.startswith("_global")]
before = hooks(), dict(os.environ)
import cutegemm, cutegemm.jit.ffi
print((hooks(), dict(os.environ)) == before, flush=True)
os.kill(os.getpid(), signal.SIGSEGV)
"""


def test_the_import_changes_nothing_in_the_process(tmp_path):
    child = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert child.stdout.split() == ["True"]
    assert "Fatal Python error: Segmentation fault" in child.stderr
