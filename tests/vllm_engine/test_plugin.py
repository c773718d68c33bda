"""The plugin in the real engine. `.ci/vllm` makes the environment for these."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path
from shutil import copytree, ignore_patterns
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
from architectures import small_model
from checkpoints.test_published import MOE, PUBLISHED, decoder, mxfp4, save, write
from engine import PROMPT, SMALL, distance, engine, formats_in, log_probabilities
from safetensors.torch import load_file
from tiny import llama

import cutegemm

WEIGHTS_ONLY = {"cutegemm": {"activations": None}}


@pytest.fixture
def makers(tmp_path_factory):
    """A copy of the makers' folders. vLLM would read their stored logits as weights."""
    source, folder = Path(__file__).parent.parent / "checkpoints", tmp_path_factory.mktemp("makers")
    return copytree(source, folder / "all", ignore=ignore_patterns("logits.*"))


@pytest.mark.parametrize(
    "name",
    [
        *(f"llmcompressor-{x}" for x in ("FP8", "FP8_DYNAMIC", "W8A8", "W4A16_ASYM", "NVFP4-moe")),
        *("modelopt-NVFP4_DEFAULT_CFG", "gptqmodel-gptq-ordered", "autoawq-gemm", "quark-mxfp4"),
    ],
)
def test_a_makers_checkpoint(name, makers):
    model = cutegemm.from_pretrained(makers / name, dtype=torch.bfloat16, activations=None)
    with engine(makers / name, additional_config=WEIGHTS_ONLY) as llm:
        assert distance(log_probabilities(llm), model) < 0.03
        assert formats_in(llm) - {"plain"}


def test_declared_activations_are_followed(makers):
    folder = makers / "llmcompressor-NVFP4"
    with engine(folder) as llm:
        found = log_probabilities(llm)
    declared, plain = (cutegemm.from_pretrained(folder, activations=x) for x in ("auto", None))
    assert distance(found, declared) < distance(found, plain)


@pytest.mark.parametrize("name", ["DeepSeek-V3.1", "GPTQModel dynamic", "Ministral 3"])
def test_a_published_layout(name, tmp_path):
    """DeepSeek has shared experts, and the projections of latent attention."""
    plain, state = write(name, tmp_path)[0], load_file(tmp_path / "model.safetensors")
    save({k: x for k, x in state.items() if "layers.61" not in k}, tmp_path)  # it has 2 layers
    with engine(tmp_path, additional_config=WEIGHTS_ONLY) as llm:
        assert distance(log_probabilities(llm), plain) < 0.03
        assert PUBLISHED[name][-1].replace("tensor", "row") in formats_in(llm)


@pytest.mark.parametrize("scheme", ["dynamic", "static"])
def test_the_weight_that_latent_attention_absorbs(scheme, tmp_path):
    """vLLM reads it by multiplying an identity matrix, which a calibrated range would clip."""
    from vllm.model_executor.layers.quantization.utils import quant_utils

    plain, state = write("DeepSeek-V3.1", tmp_path)[0], load_file(tmp_path / "model.safetensors")
    state = {k: x for k, x in state.items() if "layers.61" not in k}
    if scheme == "static":
        scaled = [k.removesuffix("weight_scale_inv") for k in state if k.endswith("scale_inv")]
        state |= {f"{name}input_scale": torch.tensor(1e-3) for name in scaled}
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": scheme}
    save(state, tmp_path, config)
    name = "model.layers.0.self_attn.kv_b_proj"

    def absorbed(model):
        return quant_utils.get_and_maybe_dequant_weights(model.get_submodule(name), torch.bfloat16)

    with engine(tmp_path) as llm:
        assert torch.equal(llm.apply_model(absorbed)[0], plain.get_submodule(name).weight)


def test_gpt_oss(tmp_path):
    model = decoder("gpt_oss", sliding_window=128).bfloat16()
    for name, x in model.named_parameters():
        x.data.normal_(0, 0.05 if "experts" in name else 1) if "bias" in name else None
    model.save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    for name in [name for name, x in state.items() if x.dim() == 3]:
        rows = state.pop(name).mT
        tensors = mxfp4(rows.flatten(0, 1), "scales")[0]
        state[f"{name}_blocks"] = tensors["weight"].view(*rows.shape[:2], -1, 16)
        state[f"{name}_scales"] = tensors["scales"].view(*rows.shape[:2], -1)
    save(state, tmp_path, {"quant_method": "mxfp4"})
    with engine(tmp_path) as llm:
        assert distance(log_probabilities(llm), cutegemm.from_pretrained(tmp_path)) < 0.03
        assert "mxfp4" in formats_in(llm)


@pytest.mark.parametrize("make", [llama, MOE], ids=["transformers' class", "vLLM's class"])
def test_a_16_bit_checkpoint_is_quantised_as_it_loads(make, tmp_path):
    (plain := make().bfloat16()).save_pretrained(tmp_path)
    with engine(tmp_path, additional_config={"cutegemm": {"format": "int8_row"}}) as llm:
        assert distance(log_probabilities(llm), plain) < 0.05
        assert "int8_row" in formats_in(llm)


def test_random_weights_take_the_named_format(tmp_path):
    MOE().save_pretrained(tmp_path)
    options = {"cutegemm": {"format": "int4_group", "skip": ["qkv_proj"]}}
    with engine(tmp_path, load_format="dummy", additional_config=options) as llm:
        assert log_probabilities(llm).isfinite().all()
        assert formats_in(llm) == {"int4_group", "plain"}


def test_vllms_compiler(tmp_path, monkeypatch):
    """The second engine reads what the first one cached."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    plain = write("experts in two groups", tmp_path)[0]
    for _ in range(2):
        with engine(
            tmp_path, enforce_eager=False, compilation_config={"mode": 3, "compile_sizes": []}
        ) as llm:
            assert distance(log_probabilities(llm), plain) < 0.03
        assert list((tmp_path / "cache/torch_compile_cache").iterdir())


def test_activation_ordering_on_two_ranks(makers):
    folder = makers / "gptqmodel-gptq-ordered"
    with engine(folder, tensor_parallel_size=2) as llm:
        assert distance(log_probabilities(llm), cutegemm.from_pretrained(folder)) < 0.03


@pytest.mark.parametrize("by_expert", [False, True])
def test_experts_on_two_ranks(by_expert, tmp_path):
    plain = write("ModelOpt NVFP4 MoE", tmp_path)[0]
    options = {"enable_expert_parallel": by_expert, "additional_config": WEIGHTS_ONLY}
    with engine(tmp_path, tensor_parallel_size=2, **options) as llm:
        assert distance(log_probabilities(llm), plain) < 0.03


def test_a_shard_that_cuts_a_block_names_the_fix():
    from cutegemm.vllm.source import part_of

    with pytest.raises(ValueError, match="smaller --tensor-parallel-size"):
        part_of("layer", cutegemm.quantize(torch.ones(128, 128), "fp8_block"), slice(64))


def test_bad_input_names_the_fix(makers, tmp_path):
    cutegemm.quantize_model(small_model("qwen3"), "fp8_row").save_pretrained(tmp_path)
    quantized = makers / "llmcompressor-FP8"
    for folder, options, message in [
        (tmp_path, {}, "cutegemm.export"),
        (quantized, {"format": "nvfp4"}, "Leave out the format"),
        (quantized, {"fromat": "nvfp4"}, "--additional-config"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine(folder, additional_config={"cutegemm": options}).__enter__()


def test_registering_starts_nothing():
    program = """
import sys, torch, cutegemm
assert "vllm" not in sys.modules
from vllm.plugins import load_general_plugins
load_general_plugins()
from vllm.model_executor.layers.quantization import get_quantization_config
assert get_quantization_config("cutegemm").override_quantization_method({}, None) is None
assert not torch.cuda.is_initialized()
assert not {"cutegemm.vllm.linear", "cutegemm.hf", "cutlass"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_request_to_vllm_serve(makers):
    folder = makers / "llmcompressor-W4A16"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder]
    for name, value in (SMALL | {"host": "127.0.0.1", "port": port}).items():
        text = value if isinstance(value, str) else json.dumps(value)
        command += [f"--{name.replace('_', '-')}", *[text] * (value is not True)]
    body = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
    headers, opener = {"Content-Type": "application/json"}, build_opener(ProxyHandler({}))
    request = Request(f"http://127.0.0.1:{port}/v1/completions", json.dumps(body).encode(), headers)
    with subprocess.Popen(command) as server:
        try:
            reply, deadline = None, time.monotonic() + 300
            while reply is None:
                assert server.poll() is None
                assert time.monotonic() < deadline
                try:
                    reply = json.load(opener.open(request, timeout=120))
                except URLError as error:
                    assert isinstance(error.reason, ConnectionError), error  # noqa: PT017
                    time.sleep(1)
        finally:
            server.terminate()
    logits = cutegemm.from_pretrained(folder)(torch.tensor([PROMPT])).logits[0, -1]
    assert logits[reply["choices"][0]["token_ids"][0]] > logits.max() - 0.05
