"""Checkpoints that their makers' own packages wrote. `make.py` makes them."""

import re
from pathlib import Path

import pytest
import torch
from exact import DEVICE, relative_error
from safetensors.torch import load_file
from tiny import needs_transformers_5, ours

import cutegemm

# The weights' format, the activations' format, and the rounding error of the weights.
DECLARED = {
    "llmcompressor-FP8": ("fp8_tensor", "fp8_tensor", 0.03),
    "llmcompressor-FP8_DYNAMIC": ("fp8_row", None, 0.03),
    "llmcompressor-FP8_BLOCK": ("fp8_block", None, 0.03),
    "llmcompressor-W8A8": ("int8_row", "int8_row", 0.01),
    "llmcompressor-NVFP4": ("nvfp4", "nvfp4", 0.1),
    "llmcompressor-NVFP4A16": ("nvfp4", None, 0.1),
    "llmcompressor-MXFP4A16": ("mxfp4", None, 0.13),
    "llmcompressor-MXFP8A16": ("mxfp8", "none", 0.03),
    "llmcompressor-W4A16": ("int4_group", None, 0.13),
    "llmcompressor-W4A16_ASYM": ("int4_group", None, 0.11),
    "llmcompressor-W4AFP8": ("int4_group", "fp8_row", 0.13),
    "llmcompressor-W8A16": ("int8_group", None, 0.01),
    "autoround-4-symmetric": ("int4_group", None, 0.11),
    "autoround-8-symmetric": ("int8_group", None, 0.01),
    "quark-mxfp4": ("mxfp4", "mxfp4", 0.13),
    "modelopt-FP8_DEFAULT_CFG": ("fp8_tensor", "fp8_tensor", 0.03),
    "modelopt-NVFP4_DEFAULT_CFG": ("nvfp4", "nvfp4", 0.1),
}


@needs_transformers_5
@pytest.mark.parametrize("name", DECLARED)
@torch.no_grad()
def test_a_checkpoint_gives_its_makers_weights_and_logits(name):
    from make import TOKENS, plain_model

    folder, (format, activations, rounding) = Path(__file__).parent / name, DECLARED[name]
    plain, tokens = plain_model(name.split("-")[1]).to(DEVICE), TOKENS[:1].to(DEVICE)
    model = cutegemm.from_pretrained(folder)
    assert len(ours(model)) == 7
    for layer in ours(model):
        weight = model.get_submodule(layer).operand
        is_one_block = format == "fp8_block" and weight.shape == (128, 128)
        assert weight.format == ("fp8_tensor" if is_one_block else format)
        assert (weight.inputs and weight.inputs.format) == activations
        assert relative_error(weight.dequantize(), plain.get_submodule(layer).weight) < rounding
    got, unquantized = model(tokens).logits, plain(tokens).logits
    # Activations that the checkpoint does not declare are rounded on some GPUs, and not on others.
    as_declared = model if activations else cutegemm.from_pretrained(folder, activations=None)
    assert relative_error(as_declared(tokens).logits, unquantized) < 3 * rounding
    if (file := folder / "logits.safetensors").exists():
        theirs = load_file(file, DEVICE)["logits"]
        # Quantised activations turn any difference in rounding into a whole step.
        assert relative_error(got, theirs) < (
            0.015 if re.search("A16|round", name) else min(4 * rounding, 0.2)
        )


@needs_transformers_5
@pytest.mark.parametrize(
    "name",
    ["autoawq-gemm", "gptqmodel-gptq", *(f"gptqmodel-gptq{x}-ordered" for x in ("", "_v2", "-8"))],
)
@torch.no_grad()
def test_gptq_and_awq_give_their_makers_logits(name, tmp_path):
    """Both methods move the weights away from the originals, so only the logits are compared."""
    from make import TOKENS

    folder, tokens = Path(__file__).parent / name, TOKENS[:1].to(DEVICE)
    model = cutegemm.from_pretrained(folder)
    assert len(ours(model)) == 7
    for weight in (model.get_submodule(layer).operand for layer in ours(model)):
        assert (weight.format, weight.group_size) == (
            "int8_group" if "8" in name else "int4_group",
            32,
        )
        assert (weight.order is not None) == ("ordered" in name)
        assert (weight.zero_point is None) == (name == "gptqmodel-gptq")
    logits = model(tokens).logits
    assert (
        relative_error(logits, load_file(folder / "logits.safetensors", DEVICE)["logits"]) < 0.015
    )
    model.save_pretrained(tmp_path)
    assert torch.equal(cutegemm.from_pretrained(tmp_path)(tokens).logits, logits)


@needs_transformers_5
@pytest.mark.parametrize(("scheme", "limit"), [("FP8", 0.1), ("NVFP4", 0.3)])
@torch.no_grad()
def test_calibrated_experts_stay_quantised(scheme, limit):
    from make import TOKENS

    folder = Path(__file__).parent / f"llmcompressor-{scheme}-moe"
    model = cutegemm.from_pretrained(folder)
    experts = model.model.layers[0].mlp.experts
    for weight in (experts.gate_up_proj, experts.down_proj):
        assert weight.whole().input_amax.shape == (3,)
    theirs = load_file(folder / "logits.safetensors", DEVICE)["logits"]
    assert relative_error(model(TOKENS[:1].to(DEVICE)).logits, theirs) < limit
