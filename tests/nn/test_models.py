"""`nn.Linear`, `quantize_model` and `patch_peft`, on small transformers models."""

from copy import deepcopy

import pytest
import torch
from exact import DEVICE, relative_error
from safetensors.torch import load_file, save_file

import cutegemm
from cutegemm import load, patch_peft, quantize, quantize_model
from cutegemm.nn import Linear, LoRALinear

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

TOKENS = torch.arange(96, device=DEVICE).view(4, 24) * 7 % 128


def llama(seed=0, device=DEVICE, tied=True):
    config = transformers.LlamaConfig(
        vocab_size=128, hidden_size=128, intermediate_size=256, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=tied,
    )  # fmt: skip
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(config).to(device, torch.bfloat16).eval()


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=128, n_embd=128, n_layer=2, n_head=4)
    return transformers.GPT2LMHeadModel(config).to(DEVICE).eval()


@torch.no_grad()
def logits(model, **options):
    return model(TOKENS, **options).logits.double()


def ours(model, kind=Linear):
    return [name for name, module in model.named_modules() if isinstance(module, kind)]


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
    assert sum(x.nbytes for x in layer.buffers()) == 128 * (128 + 16) + 4
    assert layer.operand.data.data_ptr() == layer.weight.data_ptr()
    assert torch.equal(deepcopy(layer.half().bfloat16()).operand.dequantize(), values)
    with torch.no_grad():
        assert torch.equal(layer(x), cutegemm.mm(x, layer.operand.T, bias=layer.bias))
        layer.weight.zero_()
        assert torch.equal(layer(x), layer.bias.expand(8, -1))
    with pytest.raises(ValueError, match="weight is not one of ours"):
        layer.load_state_dict(torch.nn.Linear(256, 128).state_dict())


def with_lora(model, **options):
    torch.manual_seed(1)
    options = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def train(model, steps):
    optimiser = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 2e-3)
    losses = []
    for _ in range(steps):
        loss = model.train()(TOKENS, labels=TOKENS).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_50_steps_follow_pefts_loss_curve():
    theirs = with_lora(llama())
    mine = patch_peft(deepcopy(theirs))
    assert len(ours(mine, LoRALinear)) == 14
    assert list(mine.state_dict()) == list(theirs.state_dict())
    expected, losses = train(theirs, 50), train(mine, 50)
    assert expected[-1] < 0.75 * expected[0]
    assert (losses / expected - 1).abs().max() < 0.01


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_pefts_defaults_take_the_fused_path(format):
    base = quantize_model(llama(), format) if format else llama()
    model = patch_peft(with_lora(base, lora_dropout=0.1)).train()
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model(TOKENS, labels=TOKENS).loss
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        nodes.add(node := waiting.pop())
        waiting += {x for x, _ in node.next_functions if x is not None} - nodes
    assert sum(node.name() == "LoraFunctionBackward" for node in nodes) == 14
    loss.backward()
    assert {x.grad.dtype for x in model.parameters() if x.requires_grad} == {torch.float32}


@pytest.mark.parametrize("format", ["fp8_block", "nvfp4"])
@torch.no_grad()
def test_dynamo_traces_one_op_for_a_layer(format):
    layer, graphs = Linear(128, 64, False, DEVICE, torch.bfloat16, format=format), []
    x = torch.ones(2, 3, 128, device=DEVICE, dtype=torch.bfloat16)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert torch.equal(compiled(x), layer(x))
    calls = [node.target for node in graphs[0].graph.nodes if node.op.startswith("call")]
    assert [call.namespace for call in calls] == ["cutegemm"]


def test_a_quantised_base_trains_with_dropout():
    model = patch_peft(with_lora(quantize_model(llama(), "nvfp4"), lora_dropout=0.1))
    losses = train(model, 10)
    assert losses[-1] < 0.9 * losses[0]
    with pytest.raises(ValueError, match="cannot take a merge"):
        model.merge_and_unload()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_pefts_own_calls_still_work():
    theirs = with_lora(gpt2(), init_lora_weights=False).eval()
    other = peft.LoraConfig(r=4, target_modules=["c_attn"], init_lora_weights=False)
    theirs.add_adapter("other", other)
    mine = patch_peft(deepcopy(theirs.eval()))
    mixed = {"adapter_names": ["other", "__base__", "default", "default"]}
    assert relative_error(logits(mine, **mixed), logits(theirs, **mixed)) < 1e-4
    with mine.disable_adapter():
        assert torch.equal(logits(mine), logits(gpt2()))
    assert relative_error(logits(mine), logits(theirs)) < 1e-4
    assert relative_error(logits(mine.merge_and_unload()), logits(theirs)) < 1e-4
