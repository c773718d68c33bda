"""Writes the checkpoints in this folder with their makers' packages: `python make.py`.

They were written by llmcompressor 0.15.0, compressed-tensors 0.20.1 and nvidia-modelopt 0.49.0.
Most folders also have the logits that the maker's own simulation of its model gives.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from safetensors.torch import save_file

TOKENS = torch.arange(64).view(4, 16) * 7 % 64
SCHEMES = {
    "llmcompressor": [
        *("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "NVFP4", "NVFP4A16", "MXFP4A16", "MXFP8A16"),
    ],
    "modelopt": ["FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG"],
}


def plain_model(scheme):
    width = 128 if scheme == "FP8_BLOCK" else 64
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=width, intermediate_size=2 * width, num_hidden_layers=1,
        num_attention_heads=2, architectures=["LlamaForCausalLM"],
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    generator = torch.Generator().manual_seed(0)
    for _, x in sorted(model.named_parameters()):
        if x.dim() == 2:  # rows of different sizes, so that a misplaced scale shows
            sizes = torch.rand(len(x), 1, generator=generator) / 8 + 0.02
            x.data.copy_(torch.randn(x.shape, generator=generator) * sizes)
    return model


def llmcompressor(model, scheme, folder):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    data = torch.utils.data.DataLoader([{"input_ids": row} for row in TOKENS])
    oneshot(model=model, recipe=recipe, dataset=data, processor=object())
    logits = model(TOKENS[:1]).logits
    model.save_pretrained(folder, save_compressed=True)
    return logits


def modelopt(model, scheme, folder):
    from modelopt.torch import export, quantization

    quantization.quantize(model, getattr(quantization, scheme), lambda model: model(TOKENS))
    logits = None if "NVFP4" in scheme else model(TOKENS[:1]).logits  # which would need a GPU
    export.export_hf_checkpoint(model, export_dir=folder)
    return logits


if __name__ == "__main__":
    for maker in (llmcompressor, modelopt):
        for scheme in SCHEMES[maker.__name__]:
            folder = Path(__file__).parent / f"{maker.__name__}-{scheme}"
            with torch.no_grad(), TemporaryDirectory() as plain:
                plain_model(scheme).save_pretrained(plain)
                logits = maker(transformers.LlamaForCausalLM.from_pretrained(plain), scheme, folder)
            if logits is not None:
                save_file({"logits": logits}, folder / "logits.safetensors")
            for name in ("generation_config.json", "recipe.yaml"):
                (folder / name).unlink(missing_ok=True)
