"""What `export` writes, through vLLM's own parser, and through its loader into the plugin."""

import json

import pytest
import torch
from checkpoints.test_published import MOE
from engine import distance, engine, log_probabilities
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors

import cutegemm

# The format, its activations, and the end of the name of vLLM's scheme for a dense layer.
SCHEMES = [
    ("fp8_tensor", "auto", "W8A8Fp8"),
    ("fp8_row", "auto", "W8A8Fp8"),
    ("fp8_block", "auto", "W8A8Fp8"),
    ("int8_row", "auto", "WNA16"),
    ("int8_row", "int8_row", "W8A8Int8"),
    ("int8_group", "auto", "WNA16"),
    ("int4_group", "auto", "WNA16"),
    ("mxfp8", "auto", "W8A8Mxfp8"),
    ("mxfp4", "auto", "W4A4Mxfp4"),
    ("nvfp4", "auto", "W4A4Fp4"),
]


@pytest.mark.parametrize(("format", "activations", "scheme"), SCHEMES)
def test_vllm_has_a_scheme_for_it(format, activations, scheme, tmp_path, monkeypatch):
    torch.manual_seed(0)
    model = cutegemm.quantize_model(MOE().bfloat16(), format, activations=activations)
    cutegemm.export(model, tmp_path)
    parser = compressed_tensors.CompressedTensorsConfig
    # A scheme looks for its GPU kernel as it is made, which is left out here.
    monkeypatch.setattr(parser, "_check_scheme_supported", staticmethod(lambda *_, **__: True))
    kind = getattr(compressed_tensors, f"CompressedTensors{scheme}")
    monkeypatch.setattr(kind, "__init__", lambda *_, **__: None)
    config = parser.from_config(
        json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    )
    layer = torch.nn.Linear(1, 1)
    dense, expert = (
        config.get_scheme_dict(layer, f"model.layers.0.{name}")
        for name in ("self_attn.o_proj", "mlp.experts.0.up_proj")
    )
    parts = dense["weights"], dense["input_activations"]
    assert type(config._get_scheme_from_parts(*parts, format=dense["format"])) is kind
    if scheme == "W8A8Fp8":  # the pairs that vLLM's FP8 experts take
        pair = expert["weights"].strategy, expert["input_activations"].strategy
        assert pair in (("channel", "token"), ("block", "group"))
    monkeypatch.undo()
    with engine(tmp_path) as llm:
        assert distance(log_probabilities(llm), cutegemm.from_pretrained(tmp_path)) < 0.06
