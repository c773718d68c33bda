"""PEFT on plain and quantised models, with and without `patch_peft`."""

from copy import deepcopy

import pytest
import torch
from exact import DEVICE, relative_error
from tiny import TOKENS, gpt2, llama, logits, needs_transformers_5, ours, transformers

import cutegemm
from cutegemm import dequantize_model, patch_peft, quantize_model
from cutegemm.nn import LoRALinear
from cutegemm.ops.lora.op import LORA

peft = pytest.importorskip("peft")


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
    assert sum(getattr(node, "plan", [None])[0] is LORA for node in nodes) == 14
    loss.backward()
    assert {x.grad.dtype for x in model.parameters() if x.requires_grad} == {torch.float32}


def test_a_quantised_base_trains_with_dropout():
    model = patch_peft(with_lora(quantize_model(llama(), "nvfp4"), lora_dropout=0.1))
    losses = train(model, 10)
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("format", ["int4_group", "nvfp4", "fp8_block"])
def test_a_merge_keeps_a_small_change_and_an_unmerge_restores_the_bits(format, patched):
    model, _ = pair(format, patched)
    layer = model.get_submodule("base_model.model.model.layers.0.mlp.up_proj")
    before, state = layer.base_layer.weight.float(), deepcopy(model.state_dict())
    layer.scaling["default"] *= 0.02 * float(
        before.norm() / layer.get_delta_weight("default").norm()
    )
    change = layer.get_delta_weight("default").detach().double()
    model.merge_adapter()
    assert relative_error(layer.base_layer.weight.float() - before, change) < 0.15
    model.unmerge_adapter()
    assert all(torch.equal(x, state[name]) for name, x in model.state_dict().items())
    assert cutegemm.summary(model).formats == {format: 14}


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


VARIANTS = {
    "lora": {},
    "dora": {"use_dora": True},
    "rslora": {"use_rslora": True},
    "lora_bias": {"lora_bias": True},
    "modules_to_save": {"target_modules": ["q_proj"], "modules_to_save": ["down_proj", "norm"]},
}


def with_trained_lora(model, **options):
    model = with_lora(model, **options)
    for name, x in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(x, std=0.02)
    return model


def pair(format, patched, make=llama, **options):
    """A PEFT model on a quantised base, and the same one on the dequantised base."""
    base = quantize_model(make(), format, activations=None)
    theirs = with_trained_lora(dequantize_model(deepcopy(base)), **options)
    mine = with_lora(base, **options)
    with torch.no_grad():
        for name, x in trainable(theirs).items():
            mine.get_parameter(name).copy_(x)
    return patch_peft(mine) if patched else mine, theirs


def trainable(model):
    return {name: x for name, x in model.named_parameters() if x.requires_grad}


def gradients(model, labels=TOKENS):
    model.train()(TOKENS, labels=labels, use_cache=False).loss.backward()
    return torch.cat([x.grad.flatten().double() for x in trainable(model).values()])


@pytest.mark.filterwarnings("ignore:`lora_bias=True` was passed")
@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("format", ["fp8_row", "nvfp4"])
def test_a_variant_gives_what_it_gives_on_the_dequantised_base(format, variant, patched):
    mine, theirs = pair(format, patched, **VARIANTS[variant])
    assert list(trainable(mine)) == list(trainable(theirs))
    assert relative_error(logits(mine), logits(theirs)) < 0.015
    assert relative_error(gradients(mine), gradients(theirs)) < 0.03


@pytest.mark.parametrize("patched", [False, True])
def test_a_classification_head_trains(patched):
    def make():
        return llama(kind="LlamaForSequenceClassification")

    mine, theirs = pair("fp8_row", patched, make, task_type="SEQ_CLS")
    labels = torch.tensor([0, 1, 1, 0], device=DEVICE)
    assert relative_error(gradients(mine, labels), gradients(theirs, labels)) < 0.03
    assert any("score" in name and x.grad.any() for name, x in trainable(mine).items())


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, patched):
    mine, _ = pair("nvfp4", patched, lora_dropout=0.1)
    mine.enable_input_require_grads()
    other = deepcopy(mine)
    other.gradient_checkpointing_enable({"use_reentrant": reentrant})
    found = [torch.manual_seed(2) and gradients(model) for model in (mine, other)]
    assert torch.equal(*found)


@pytest.mark.parametrize("patched", [False, True])
def test_several_adapters_are_saved_and_loaded(patched, tmp_path):
    mine, theirs = pair("nvfp4", patched)
    other = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
    theirs.add_adapter("other", other)
    theirs.save_pretrained(tmp_path / "theirs")
    mine.load_adapter(tmp_path / "theirs/other", "other")
    mixed = {"adapter_names": ["other", "__base__", "default", "other"]}
    assert relative_error(logits(mine.eval(), **mixed), logits(theirs.eval(), **mixed)) < 0.015
    mine.save_pretrained(tmp_path / "mine")
    again = peft.PeftModel.from_pretrained(quantize_model(llama(), "nvfp4"), tmp_path / "mine")
    assert torch.equal(logits(patch_peft(again) if patched else again), logits(mine))
    for model in (mine, theirs):
        model.base_model.set_adapter(["default", "other"])
    assert relative_error(logits(mine), logits(theirs)) < 0.015


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize(("make", "dora"), [(llama, False), (llama, True), (gpt2, False)])
def test_a_merge_keeps_the_adapter(make, dora, safe_merge, patched):
    targets = {"target_modules": ["c_attn", "c_proj", "c_fc"]} if make is gpt2 else {}
    mine, theirs = pair("int8_row", patched, make, use_dora=dora, **targets)
    exact = dequantize_model(deepcopy(mine)).merge_and_unload(safe_merge=safe_merge)
    merged = mine.merge_and_unload(safe_merge=safe_merge)
    assert not cutegemm.summary(merged).formats
    assert relative_error(logits(merged), logits(theirs)) < 0.015
    assert relative_error(logits(exact), logits(theirs)) < 0.015
    assert relative_error(logits(make()), logits(theirs)) > 0.05


@pytest.mark.parametrize("patched", [False, True])
def test_trainer(patched, tmp_path):
    options = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=4, max_steps=6, learning_rate=2e-3, save_steps=3,
        gradient_checkpointing=True, report_to=[], disable_tqdm=True, dataloader_pin_memory=False,
    )  # fmt: skip
    rows, losses = [{"input_ids": row, "labels": row} for row in TOKENS.cpu()], []
    for model in pair("nvfp4", patched, task_type="CAUSAL_LM"):
        model.enable_input_require_grads()
        before = model(TOKENS, labels=TOKENS).loss.item()
        transformers.Trainer(model, options, train_dataset=rows).train()
        losses.append(before - model(TOKENS, labels=TOKENS).loss.item())
    assert losses[1] > 0.1
    assert abs(losses[0] / losses[1] - 1) < 0.03


def test_hooks_on_the_inner_layers_still_run():
    mine, _ = pair("nvfp4", True)
    calls, layer = [], mine.get_submodule(ours(mine, LoRALinear)[0])
    for inner in (layer.base_layer, layer.lora_A["default"]):
        with inner.register_forward_hook(lambda module, *_: calls.append(module)):
            logits(mine)
    assert calls == [layer.base_layer, layer.lora_A["default"]]


@pytest.mark.parametrize("patched", [False, True])
def test_a_peft_layer_compiles_to_one_graph(patched):
    mine, _ = pair("nvfp4", patched)
    layer = mine.get_submodule("base_model.model.model.layers.0.mlp.up_proj")
    x = torch.randn(8, 128, device=DEVICE, dtype=torch.bfloat16)
    torch.compiler.reset()
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


@needs_transformers_5
def test_transformers_own_adapters_on_a_loaded_model(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    mine, _ = pair("nvfp4", False)
    mine.save_pretrained(tmp_path / "adapter")
    model = cutegemm.from_pretrained(tmp_path / "base", "nvfp4")
    model.load_adapter(tmp_path / "adapter")
    assert relative_error(logits(model), logits(mine)) < 0.015
    trained = peft.prepare_model_for_kbit_training(
        cutegemm.from_pretrained(tmp_path / "base", "nvfp4")
    )
    assert gradients(with_trained_lora(trained)).any()
    assert cutegemm.summary(trained).formats == {"nvfp4": 14}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("dora", [False, True])
def test_quantising_a_square_conv1d_that_has_an_adapter(dora):
    model = with_trained_lora(gpt2(), target_modules=["attn.c_proj"], use_dora=dora).eval()
    expected = logits(model)
    assert relative_error(logits(quantize_model(model, "int8_row")), expected) < 0.015
    assert relative_error(logits(model.merge_and_unload()), expected) < 0.015
