"""`quantize_model`, `dequantize_model` and `summary`."""

import operator
import pickle
from copy import deepcopy

import pytest
import torch
from exact import DEVICE, relative_error
from safetensors.torch import load_file, save_file
from tiny import gpt2, llama, logits, needs_transformers_5, ours, transformers, with_exact_weights

import cutegemm
from cutegemm import dequantize_model, load, quantize, quantize_model, summary
from cutegemm.nn import Linear

accelerate = pytest.importorskip("accelerate")


@pytest.mark.parametrize(("make", "count"), [(llama, 14), (gpt2, 8)])
def test_swapping(make, count):
    model = make()
    before = logits(model)
    assert quantize_model(model, "int8_row") is model
    assert len(ours(model)) == count
    assert 0 < relative_error(logits(model), before) < 0.02


def test_skipping():
    model = quantize_model(llama(tied=False), "fp8_row", skip=["layers.0", "*_attn.o_proj"])
    assert len(ours(model)) == 6
    assert all(".1." in name and "o_proj" not in name for name in ours(model))
    with pytest.raises(ValueError, match="skip='dwon_proj' matches no linear layer"):
        quantize_model(model, "fp8_row", skip="dwon_proj")


def test_an_error_leaves_the_model_as_it_was():
    model = torch.nn.Sequential(torch.nn.Linear(64, 40), torch.nn.Linear(40, 8))
    with pytest.raises(ValueError, match=r"1: mxfp4 needs K to be a multiple of 32.*skip=\['1'\]"):
        quantize_model(model, "mxfp4")
    assert not ours(model)


@pytest.mark.parametrize("format", ["fp8_block", "fp8_tensor", "int8_row", "mxfp4", "nvfp4"])
def test_a_state_dict_goes_through_safetensors(format, tmp_path):
    model, path = quantize_model(llama(tied=False), format), tmp_path / "model.safetensors"
    save_file(model.state_dict(), path)
    for other_format in (format, "fp8_row"):  # the stored format is the one that counts
        other = quantize_model(llama(1, tied=False), other_format)
        other.load_state_dict(load_file(path))
        assert torch.equal(logits(other), logits(model))
    filled = quantize_model(llama(2, tied=False), weights=load(path))
    assert torch.equal(logits(filled), logits(model))


def test_filling_a_meta_model_from_a_published_convention(tmp_path):
    model, tensors = llama(), {}
    for name, x in model.state_dict().items():
        if "proj" in name:
            weight = quantize(x, "fp8_block")
            tensors |= {name: weight.data, f"{name}_scale_inv": weight.scale}
        elif name != "lm_head.weight":
            tensors[name] = x
    save_file(tensors, tmp_path / "model.safetensors")
    empty = llama(device="meta")
    empty.tie_weights()
    empty.model.rotary_emb = model.model.rotary_emb
    filled = quantize_model(empty, weights=load(tmp_path)).to(DEVICE)
    assert torch.equal(logits(filled), logits(quantize_model(model, "fp8_block")))

    state = load(tmp_path)
    with pytest.raises(ValueError, match=r"extra is \[1\], but the model has no place for it"):
        quantize_model(llama(), weights=state | {"extra": torch.ones(1)})
    del state["model.norm.weight"]
    with pytest.raises(ValueError, match=r"lack model\.norm\.weight"):
        quantize_model(llama(), weights=state)


def test_a_layer_holds_one_copy_that_no_cast_changes():
    layer = Linear(256, 128, device=DEVICE, format="nvfp4")
    x = torch.randn(8, 256, device=DEVICE, dtype=torch.bfloat16)
    values = layer.operand.dequantize()
    assert sum(x.nbytes for x in layer.weight.parts.values()) == 128 * (128 + 16) + 4
    assert layer.operand.data.data_ptr() == layer.weight.bits.data_ptr()
    assert torch.equal(deepcopy(layer.half().bfloat16()).operand.dequantize(), values)
    with torch.no_grad():
        assert torch.equal(layer(x), cutegemm.mm(x, layer.operand.T, bias=layer.bias))
        layer.weight.zero_()
        assert torch.equal(layer(x), layer.bias.expand(8, -1))
    with pytest.raises(ValueError, match="weight is not one of ours"):
        layer.load_state_dict(torch.nn.Linear(256, 128).state_dict())


@pytest.mark.parametrize("format", ["fp8_block", "nvfp4"])
@torch.no_grad()
def test_dynamo_traces_one_op_for_a_layer(format):
    layer, graphs = Linear(128, 64, False, DEVICE, torch.bfloat16, format=format), []
    x = torch.ones(2, 3, 128, device=DEVICE, dtype=torch.bfloat16)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert torch.equal(compiled(x), layer(x))
    calls = [node.target for node in graphs[0].graph.nodes if node.op.startswith("call")]
    assert calls == [torch.ops.cutegemm.mm.v2, operator.getitem]


@pytest.mark.parametrize("make", [llama, gpt2])
def test_counts_stay_and_dequantize_model_puts_back_plain_layers(make):
    plain = with_exact_weights(make())
    model = quantize_model(deepcopy(plain), "mxfp4")
    assert (model.num_parameters(), model.dtype) == (plain.num_parameters(), plain.dtype)
    assert dequantize_model(model) is model
    assert repr(model) == repr(plain)
    assert torch.equal(logits(model), logits(plain))
    assert all(type(x) is torch.nn.Parameter and x.requires_grad for x in model.parameters())


def test_torchs_encoder_layer_reads_the_weights_in_eval_mode():
    plain = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, device=DEVICE)
    plain, x = with_exact_weights(plain).eval(), torch.randn(2, 5, 64, device=DEVICE)
    with pytest.warns(UserWarning, match="MultiheadAttention is not a linear layer"):
        layer = quantize_model(deepcopy(plain), "nvfp4")
    assert len(ours(layer)) == 2
    with torch.no_grad():
        assert relative_error(layer(x), plain(x)) < 5e-3


def test_hooks_attributes_and_ties_are_kept():
    first, second = (torch.nn.Linear(64, 64, device=DEVICE) for _ in range(2))
    second.weight, first.note = first.weight, "kept"
    handle = first.register_forward_hook(lambda layer, inputs, y: torch.zeros_like(y))
    model = quantize_model(torch.nn.Sequential(first, second, first).eval(), "nvfp4")
    x = torch.ones(2, 64, device=DEVICE)
    assert not model(x).any()
    handle.remove()
    assert model(x).any()
    assert (model[0].note, model[0].training) == ("kept", False)
    for each in (model, deepcopy(model).half(), pickle.loads(pickle.dumps(model))):
        assert each[0] is each[2]
        assert each[0].weight is each[1].weight
    assert dequantize_model(model)[0].weight is model[1].weight


def test_a_second_format_replaces_the_first():
    model = quantize_model(llama(), "fp8_row")
    with pytest.warns(UserWarning, match="rounded a second time, to mxfp4"):
        quantize_model(model, "mxfp4")
    assert summary(model).formats == {"mxfp4": 14}


@pytest.mark.parametrize("quantize_first", [False, True])
@pytest.mark.parametrize("where", ["cpu", "disk"])
@pytest.mark.parametrize("make", [llama, gpt2])
def test_an_offloaded_model(make, where, quantize_first, tmp_path):
    hooked = quantize_model(make(), "nvfp4")  # offloading's hooks rule the same fusions out
    for module in filter(lambda x: list(x.parameters(recurse=False)), hooked.modules()):
        module.register_forward_hook(lambda *_: None)
    expected = logits(hooked)
    model = quantize_model(make(), "nvfp4") if quantize_first else make()
    if where == "cpu":
        accelerate.cpu_offload(model, torch.device(DEVICE))
    else:
        accelerate.disk_offload(model, tmp_path, torch.device(DEVICE))
    model = model if quantize_first else quantize_model(model, "nvfp4")
    for _ in range(2):
        assert torch.equal(logits(model), expected)
        assert all(model.get_submodule(name).weight.is_meta for name in ours(model))
    assert relative_error(logits(dequantize_model(model)), expected) < 0.02


def test_a_summary_counts_values_and_gives_reasons():
    model = quantize_model(llama(), "nvfp4", skip="layers.0.mlp.up_proj")
    found, linear = summary(model), 2 * (3 * 128 * 128 + 3 * 128 * 256) - 128 * 256
    assert found.quantized_fraction == linear / model.num_parameters()
    assert found.formats == {"nvfp4": 13}
    assert found.nbytes == 2 * (model.num_parameters() - linear) + linear * 9 // 16 + 13 * 4
    assert "named in skip: model.layers.0.mlp.up_proj.weight" in str(found)


@needs_transformers_5
def test_a_warning_names_what_stays_unquantised():
    config = transformers.MixtralConfig(
        vocab_size=128, hidden_size=64, intermediate_size=128, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2,
    )  # fmt: skip
    model = transformers.MixtralForCausalLM(config)
    for block in model.model.layers:
        block.mlp.experts.__class__ = type("Unknown", (type(block.mlp.experts),), {})
    why = r"stays unquantised: .*experts\.gate_up_proj.*Unknown is not a linear layer"
    with pytest.warns(UserWarning, match=why):
        quantize_model(model, "fp8_row")


@needs_transformers_5
def test_a_meta_model_gets_its_rotary_buffers_and_passes_over_cache_scales(tmp_path):
    model = quantize_model(llama(), "fp8_row")
    state = {k: x for k, x in model.state_dict().items() if k != "lm_head.weight"}
    state |= {f"model.layers.0.self_attn.{x}_scale": torch.ones(1) for x in "kv"}
    save_file(state, tmp_path / "model.safetensors")
    with torch.device("meta"):
        empty = llama(device="meta")
    filled = quantize_model(empty, weights=load(tmp_path)).to(DEVICE)
    assert torch.equal(logits(filled), logits(model))
